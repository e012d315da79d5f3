"""``gputop-tests trends``: which tests hang, crash and fail across recordings."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from gputop_tests.alerts import ci, streams
from gputop_tests.cli.options import Parser
from gputop_tests.commands.report.markup import spare_recordings, write_page
from gputop_tests.commands.trends import data, page, phrases, quarantine, text
from gputop_tests.commands.trends.survey import Survey
from gputop_tests.model.codec import to_plain
from gputop_tests.model.project import project_folder
from gputop_tests.recording import layout

_EXAMPLES = """\
gputop-tests trends
gputop-tests trends artifacts --html trends.html
gputop-tests trends artifacts --quarantine quarantine.txt"""


def main(arguments: list[str]) -> int:
    parser = Parser("trends", "Say which tests hang, crash and fail across runs, and what that costs.", _EXAMPLES)
    about = f"a folder or archive with recordings or a history, at any depth (default: the project's {layout.HOME}/)"
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="*", help=about)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one self-contained page")
    parser.add_argument("--quarantine", metavar="FILE", type=Path, help="add the tests that hung or crashed to FILE")
    flags = parser.parse_intermixed_args(arguments)
    if flags.quarantine:
        spare_recordings("--quarantine", flags.quarantine)
        if flags.html and os.path.realpath(flags.html) == os.path.realpath(flags.quarantine):
            parser.error("--html and --quarantine name the same file")
    found = Survey(flags.folders or [project_folder() / layout.HOME])
    notes = [f"warning: {caveat}" for caveat in phrases.caveats(found)]
    if flags.html:
        write_page(page.render(found), flags.html)
        notes.append(f"Wrote {flags.html}")
    if flags.quarantine:
        notes += quarantine.extend(flags.quarantine, found)
    if flags.json:
        json.dump(data.render(found), sys.stdout, default=to_plain, indent=2)
    print("\n" if flags.json else text.render(found), end="", flush=True)
    for note in notes:
        streams.say(ci.harmless(note))
    return 0
