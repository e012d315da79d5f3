"""``gputop-tests report``: summarise a recording."""

from __future__ import annotations

import sys
from pathlib import Path

from gputop_tests.cli.options import Parser
from gputop_tests.model.text import one_line
from gputop_tests.recording import home
from gputop_tests.reporters.report import text
from gputop_tests.reporters.report.digest import Digest
from gputop_tests.reporters.report.saving import write_page

_EXAMPLES = """\
gputop-tests report .gputop
gputop-tests report recording --html report.html"""


def main(arguments: list[str]) -> int:
    parser = Parser("report", "Summarise a recording: its incidents, slowest tests and idle GPU time.", _EXAMPLES)
    parser.add_argument("folder", metavar="DIR", type=Path, help="a recording, or a folder of them for the newest")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one self-contained page")
    flags = parser.parse_args(arguments)
    if (folder := home.itself_or_newest(flags.folder)) != flags.folder:
        print(f"Reading the newest recording there: {one_line(str(folder))}", file=sys.stderr)
    digest = Digest(folder)
    if flags.html:
        write_page(digest, flags.html)
    print(text.render(digest), end="", flush=True)
    if flags.html:
        print(f"Wrote {one_line(str(flags.html))}", file=sys.stderr)
    return 0
