"""Carries out one ``repro`` command, from its introduction to its result."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gputop_tests.attach.signals import on_signals
from gputop_tests.commands.repro import recorded as recordings
from gputop_tests.commands.repro import stage as stages
from gputop_tests.commands.repro.invocation import Invocation, join, missing_secrets, quote
from gputop_tests.commands.repro.recorded import Recorded
from gputop_tests.commands.repro.referee import Rules, rules_for_any_hang, rules_for_recorded
from gputop_tests.commands.repro.result import Result
from gputop_tests.commands.repro.session import Session
from gputop_tests.commands.repro.trials import Progress, Series, Stopped, Trials
from gputop_tests.model import exit_codes
from gputop_tests.model.errors import UserError
from gputop_tests.model.project import project_folder
from gputop_tests.model.text import location, plural
from gputop_tests.recording import home
from gputop_tests.recording.downloads import Downloads
from gputop_tests.recording.writer import default_folder


@dataclass(frozen=True)
class Request:
    folder: Path | None
    command: list[str]
    test: str | None
    repeat: int
    jobs: int
    budget: float | None
    hang_after: float | None
    sysfs: Path
    out: Path | None
    json: bool


def reproduce(request: Request) -> int:
    progress = Progress(sys.stderr if request.json else sys.stdout)

    work: Callable[[Trials], Result]
    if request.folder is None:
        invocation, rules = Invocation(tuple(request.command), os.getcwd()), rules_for_any_hang(request.hang_after)
        progress.say(f"Command    {join(request.command)}")
        work = partial(_hunt, invocation, rules, request.repeat)
    else:
        work = _from_recording(request.folder, request, progress)
    progress.say()

    with _workplace(request.out) as folder:
        trials = Trials(folder, request.jobs, request.budget, request.sysfs, progress)
        on_signals(trials.signals.append)
        try:
            result = work(trials)
        finally:
            progress.say()
    result.trials = trials.count
    if trials.survivors:
        result.notes.append(f"Still there after SIGKILL: pid {', '.join(map(str, trials.survivors))}.")
    if request.json:
        # The escape keeps a CI service from taking a test's "##[" for a command, and JSON reads it back as it was.
        print(json.dumps(result.to_json(), indent=2).replace("##", "#\\u0023"), flush=True)
    for line in result.lines():
        progress.say(line)
    return exit_codes.for_signal(trials.signals[0]) if trials.signals else 0 if result.hit else exit_codes.FAILED


def _from_recording(given: Path, request: Request, progress: Progress) -> Callable[[Trials], Result]:
    command, repeat, hang_after_s = request.command, request.repeat, request.hang_after
    with Downloads() as downloads:
        found = downloads.recordings(given)[0]
        if Path(found.name) != given:
            progress.say(f"Recording  {quote(found.name)} (the newest there)")
        recorded = recordings.load(found.folder, request.test)
        for flaw in downloads.flaws:
            progress.say(f"Passed over {flaw}.")
    for line in _introduction(recorded, command):
        progress.say(line)
    stage = stages.prepare(recorded, command)
    if stage.pytest and stage.pytest.program != stage.whole.words[: len(stage.pytest.program)]:
        progress.say(f"Its pytest {join((*stage.pytest.program, *stage.pytest.args))}, in {quote(stage.pytest.cwd)}")
    if not command and recorded.start.host != socket.gethostname():
        _ask_before_running(recorded.start.host)
    rules, confirm_s = rules_for_recorded(recorded, hang_after_s)

    def work(trials: Trials) -> Result:
        if stage.can_order and (recorded.spot.test or recorded.earlier):
            result = Session(recorded, stage, rules, confirm_s, repeat, trials).run()
        else:
            # No later trial confirms this search's first hit, so each waits in full.
            result = _hunt(stage.whole, replace(rules, hold_s=confirm_s), repeat, trials)
            if result.tests:
                result.notes.append("Only the tests of a pytest run can be reordered, so nothing was shrunk.")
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
    if names := missing_secrets([spot.test or "", *recorded.earlier]):
        yield f"Note       Test ids held {' and '.join(names)}. If the tests take that from the environment, set it."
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
    # The folder is held, and so safe from pruning, until this process ends.
    home.hold(folder, disposable=out is None)
    try:
        yield folder
    finally:
        if out is None and not any(folder.glob("trial-*")):
            with contextlib.suppress(OSError):
                (folder / home.DISPOSABLE).unlink()
                folder.rmdir()


def _hunt(invocation: Invocation, rules: Rules, times: int, trials: Trials) -> Result:
    series, result = Series(), Result()
    try:
        trials.repeat("the command", invocation, rules, series, times)
    except Stopped as stop:
        result.stopped = str(stop)
    if series.tries:
        trials.progress.step(f"the command: {series}")
    result.hit, result.tally = series.hit, series
    if series.hit and series.hit.sighting.test:
        result.tests = (series.hit.sighting.test,)
        if rules.spot is None and len(series.hit.outcome.started) > 1:
            result.notes.append(f"To find the tests that it needs: gputop-tests repro {quote(str(series.hit.folder))}")
    return result
