"""``gputop-tests repro``: make a recorded hang or crash happen again, or look for a rare one."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from gputop_tests.cli import exit_codes
from gputop_tests.cli.options import Parser, count, project_folder
from gputop_tests.cli.signals import on_signals
from gputop_tests.model.durations import seconds
from gputop_tests.model.errors import UserError
from gputop_tests.model.text import location, plural
from gputop_tests.recording import home
from gputop_tests.recording.writer import default_folder
from gputop_tests.repro import recorded as recordings
from gputop_tests.repro import stage as stages
from gputop_tests.repro import timing
from gputop_tests.repro.hunt import hunt
from gputop_tests.repro.invocation import Invocation, join, quote
from gputop_tests.repro.progress import Progress
from gputop_tests.repro.recorded import Recorded
from gputop_tests.repro.result import Result
from gputop_tests.repro.session import Session
from gputop_tests.repro.trials import Trials

REPEAT, MAX_JOBS = 40, 256

_T = TypeVar("_T")
_EXAMPLES = """\
gputop-tests repro .gputop/20260114-093012-4121
gputop-tests repro ci-artifact --budget 30m -- pytest --with-flux-data
gputop-tests repro --repeat 100 --jobs 2 -- julia --project test/metal.jl"""


def main(arguments: Sequence[str]) -> int:
    words = list(arguments)
    split = words.index("--") if "--" in words else len(words)
    parser, command = _parser(), words[split + 1 :]
    flags = parser.parse_args(words[:split])
    if flags.folder is None and not (command and command[0]):
        raise UserError("Give a recording, or a command after --. See 'gputop-tests repro --help'.")
    if flags.folder is None and flags.test:
        raise UserError("--test chooses among a recording's hangs, so it needs a recording.")
    repeat, jobs = _value("--repeat", _positive, flags.repeat), _value("--jobs", _positive, flags.jobs)
    budget_s, hang_after_s = (
        _value("--budget", seconds, flags.budget),
        _value("--hang-after", seconds, flags.hang_after),
    )
    if jobs and jobs > MAX_JOBS:
        raise UserError(f"--jobs: at most {MAX_JOBS} trials can run at once.")
    sysfs = parser.settings(flags).sysfs
    progress = Progress(sys.stderr if flags.json else sys.stdout)

    work: Callable[[Trials], Result]
    if flags.folder is None:
        invocation, rules = Invocation(tuple(command), os.getcwd()), timing.for_any_hang(hang_after_s)
        progress.say(f"Command    {join(command)}")
        work = partial(hunt, invocation, rules, repeat or REPEAT, progress=progress)
    else:
        work = _from_recording(flags, command, repeat or REPEAT, hang_after_s, progress)
    progress.say()

    with _workplace(flags.out) as folder:
        trials = Trials(folder, jobs or 1, budget_s, sysfs, progress.tick)
        signals = _stop_on_signals(trials)
        try:
            result = work(trials)
        finally:
            progress.say()
    if trials.survivors:
        result.notes.append(f"Still there after SIGKILL: pid {', '.join(map(str, trials.survivors))}.")
    if flags.json:
        print(json.dumps(result.to_json(), indent=2), flush=True)
    for line in result.lines():
        progress.say(line)
    return exit_codes.for_signal(signals[0]) if signals else 0 if result.hit else exit_codes.FAILED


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
    parser.add_argument("--repeat", metavar="N", help=f"try up to N times for a first hang (default {REPEAT})")
    parser.add_argument("--jobs", metavar="J", help="repeat J trials at once (default 1)")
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


def _from_recording(
    flags: argparse.Namespace, command: list[str], repeat: int, hang_after_s: float | None, progress: Progress
) -> Callable[[Trials], Result]:
    if (folder := home.itself_or_newest(flags.folder)) != flags.folder:
        progress.say(f"Recording  {quote(str(folder))} (the newest there)")
    recorded = recordings.load(folder, flags.test)
    for line in _introduction(recorded, command):
        progress.say(line)
    stage = stages.prepare(recorded, command)
    if stage.pytest and stage.pytest.program != stage.whole.words[: len(stage.pytest.program)]:
        progress.say(f"Its pytest {join((*stage.pytest.program, *stage.pytest.args))}, in {quote(stage.pytest.cwd)}")
    if not command and recorded.start.host != socket.gethostname():
        _ask_before_running(recorded.start.host)
    rules, confirm_s = timing.for_recorded(recorded, hang_after_s)

    def work(trials: Trials) -> Result:
        if stage.can_order and (recorded.spot.test or recorded.earlier):
            result = Session(recorded, stage, rules, confirm_s, repeat, trials, progress).run()
        else:
            result = hunt(stage.whole, timing.patient(rules, confirm_s), repeat, trials, progress)
            result.notes += ["Only the tests of a pytest run can be reordered, so nothing was shrunk."] * bool(
                result.tests
            )
        if result.hit is None:
            result.notes += recordings.differences(recorded, trials.environment)
        return result

    return work


def _introduction(recorded: Recorded, command: list[str]) -> Iterator[str]:
    spot, start = recorded.spot, recorded.start
    yield f"Command    {join(command or start.command)}"
    yield f"Directory  {quote(os.getcwd() if command else start.cwd)}"
    after = f", after {plural(len(recorded.earlier), 'other test')}" if recorded.earlier else ""
    label = "Crashed" if spot.kind == "crash" else "Stuck"
    yield f"{label:11}{spot.test or 'outside any test'} ({spot.phase}), on {recorded.worker}{after}"
    if spot.frames:
        yield f"At         {location(spot.frames[0])} in {spot.frames[0].function}"
    if recorded.others:
        yield f"Also       {', '.join(recorded.others[:5])}{' ...' * (len(recorded.others) > 5)} (choose with --test)"
    if start.mode == "attach":
        yield "Note       This recording comes from attach, so it may lack some of the earlier tests."


def _ask_before_running(host: str) -> None:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return
    print(f"This recording was made on {quote(host[:100])}. Run its command here? [y/N] ", end="", file=sys.stderr)
    sys.stderr.flush()
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UserError("Nothing was run.")


@contextlib.contextmanager
def _workplace(out: Path | None) -> Iterator[Path]:
    folder = out.absolute() if out else Path(f"{default_folder(project_folder())}-repro")
    try:
        if out is None:
            home.prepare(folder.parent)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make {folder}: {error.strerror}. Choose another folder with --out.") from None
    # It is held until this process ends.
    home.hold(folder, disposable=out is None)
    try:
        yield folder
    finally:
        if out is None and not any(folder.glob("trial-*")):
            with contextlib.suppress(OSError):
                (folder / home.DISPOSABLE).unlink()
                folder.rmdir()


def _stop_on_signals(trials: Trials) -> list[int]:
    received: list[int] = []

    def stop(number: int) -> None:
        received.append(number)
        trials.stop_reason = "interrupted"

    on_signals(stop)
    return received


def _positive(text: str) -> int:
    if not count(text):
        raise ValueError("it must be at least 1.")
    return count(text)


def _value(flag: str, parse: Callable[[str], _T], text: str | None) -> _T | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None
