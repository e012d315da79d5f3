"""``gputop-tests repro``: make a recorded hang or crash happen again, or look for a rare one."""

from __future__ import annotations

from pathlib import Path

from gputop_tests.cli.options import Parser, positive
from gputop_tests.commands.repro.reproduce import Request, reproduce
from gputop_tests.model.durations import seconds
from gputop_tests.model.errors import UserError

MAX_JOBS = 256

_PARSERS = {"repeat": positive, "jobs": positive, "budget": seconds, "hang_after": seconds}
_EXAMPLES = """\
gputop-tests repro .gputop/20260114-093012-4121
gputop-tests repro ci-artifact --budget 30m -- pytest --with-flux-data
gputop-tests repro --repeat 100 --jobs 2 -- julia --project test/metal.jl"""


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser, command = _parser(), arguments[split + 1 :]
    flags = parser.parse_args(arguments[:split])
    if flags.folder is None and not (command and command[0]):
        raise UserError("Give a recording, or a command after --. See 'gputop-tests repro --help'.")
    if flags.folder is None and flags.test:
        raise UserError("--test chooses among a recording's hangs, so it needs a recording.")
    for name, parse in _PARSERS.items():
        if (text := getattr(flags, name)) is not None:
            try:
                setattr(flags, name, parse(text))
            except ValueError as error:
                raise UserError(f"--{name.replace('_', '-')}: {error}") from None
    if flags.jobs > MAX_JOBS:
        raise UserError(f"--jobs: at most {MAX_JOBS} trials can run at once.")
    flags.sysfs = parser.settings(flags).sysfs
    return reproduce(Request(command=command, **vars(flags)))


def _parser() -> Parser:
    parser = Parser(
        "repro",
        "Run a recording's command again, to find the shortest test order that sticks in the same place.\n"
        "With only a command, repeat it until it hangs or crashes. With both, the command replaces the recorded one.\n"
        "It exits with 0 if it reproduced one, and 1 if not.",
        _EXAMPLES,
        ["sysfs"],
    )
    parser.usage = "%(prog)s [OPTIONS] [DIR] [-- CMD...]"
    parser.add_argument(
        "folder", metavar="DIR", type=Path, nargs="?", help="a recording, or a folder of them for the newest"
    )
    parser.add_argument("--test", metavar="TEXT", help="take the hang whose test id holds this (default: the first)")
    parser.add_argument("--repeat", metavar="N", default="40", help="try up to N times for a first hang (default 40)")
    parser.add_argument("--jobs", metavar="J", default="1", help="repeat J trials at once (default 1)")
    parser.add_argument("--budget", metavar="T", help="stop after this long, with the best result so far")
    parser.add_argument(
        "--hang-after", metavar="T", help="a trial's time without progress (default 3s; 10s without DIR)"
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="for the evidence (default: a new folder under .gputop/)"
    )
    parser.add_argument(
        "--json", action="store_true", help="print the result as one JSON object; the rest goes to stderr"
    )
    return parser
