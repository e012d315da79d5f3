"""``gputop-tests report``: summarise a recording."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gputop_tests.cli.options import Parser
from gputop_tests.model.errors import UserError
from gputop_tests.model.text import one_line
from gputop_tests.recording import home, layout
from gputop_tests.recording.reader import ALL_FILES
from gputop_tests.reporters.files import replacing
from gputop_tests.reporters.report import page, text
from gputop_tests.reporters.report.digest import Digest

_EXAMPLES = """\
gputop-tests report .gputop
gputop-tests report recording --html report.html"""


def main(arguments: Sequence[str]) -> int:
    parser = Parser("report", "Summarise a recording: its incidents, slowest tests and idle GPU time.", _EXAMPLES)
    parser.add_argument("folder", metavar="DIR", type=Path, help="a recording, or a folder of them for the newest")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one self-contained page")
    flags = parser.parse_args(arguments)
    if (folder := home.itself_or_newest(flags.folder)) != flags.folder:
        print(f"Reading the newest recording there: {one_line(str(folder))}", file=sys.stderr)
    digest = Digest(folder)
    if flags.html:
        _write_page(digest, flags.html)
    print(text.render(digest), end="", flush=True)
    if flags.html:
        print(f"Wrote {one_line(str(flags.html))}", file=sys.stderr)
    return 0


def _write_page(digest: Digest, path: Path) -> None:
    own_files = (digest.recording.folder / name for name in (*ALL_FILES, layout.TERMINAL_LOG, layout.JUNIT))
    if os.path.realpath(path) in map(os.path.realpath, own_files):
        raise UserError(f"--html would overwrite {path}, which is part of the recording. Name another file.")
    try:
        with replacing(path) as file:
            file.write(page.render(digest))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
