"""``gputop-tests replay``: open a recording in the TUI."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from gputop_tests import tui
from gputop_tests.cli.options import Parser
from gputop_tests.model.errors import UserError
from gputop_tests.recording.reader import Recording


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        "replay",
        "Open a finished, killed or still growing recording in the TUI. Press i to go to each incident.",
        "gputop-tests replay .gputop/20260114-093012-4121\ngputop-tests replay ci-artifact/",
    )
    parser.add_argument("folder", metavar="DIR", type=Path, help="the recording")
    folder = Recording(parser.parse_args(arguments).folder).folder
    if not sys.stdout.isatty():
        raise UserError("replay needs a terminal. For a summary as text, use: gputop-tests report DIR")
    from gputop_tests.tui.replay import RecordingFeed

    feed = RecordingFeed(folder)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: tui.close())
    tui.show(lambda: [feed])
    return 0
