"""``gputop-tests report``: summarise a recording."""

from __future__ import annotations

import json
import shlex
from pathlib import Path

from gputop_tests.cli.options import Parser
from gputop_tests.model.codec import to_plain
from gputop_tests.model.text import one_line
from gputop_tests.recording import home
from gputop_tests.reporters.report import data, page, text
from gputop_tests.reporters.report.digest import Digest
from gputop_tests.reporters.report.saving import write_page
from gputop_tests.reporters.streams import to_stderr

_EXAMPLES = """\
gputop-tests report .gputop
gputop-tests report recording --html report.html"""


def main(arguments: list[str]) -> int:
    parser = Parser("report", "Summarise a recording: its incidents, slowest tests and idle GPU time.", _EXAMPLES)
    parser.add_argument("folder", metavar="DIR", type=Path, help="a recording, or a folder of them for the newest")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one self-contained page")
    flags = parser.parse_args(arguments)
    folder = home.itself_or_newest(flags.folder)
    digest = Digest(folder)
    if flags.html:
        write_page(page.render(digest), flags.html)
    choice = _choice(flags.folder, folder)
    if flags.json:
        print(json.dumps(data.render(digest), default=to_plain, indent=2), flush=True)
        for line in choice:
            to_stderr(line)
    else:
        print(text.render(digest, choice), end="", flush=True)
    if flags.html:
        to_stderr(f"Wrote {one_line(str(flags.html))}")
    return 0


def _choice(given: Path, read: Path) -> list[str]:
    if read == given:
        return []
    count = len(home.recordings(given))
    if count == 1:
        return [one_line(f"This is {read}, the only recording there.")]
    return [
        one_line(f"This is {read}, the newest of {count} recordings."),
        one_line(f"For all of them: gputop-tests trends {shlex.quote(str(given))}"),
    ]
