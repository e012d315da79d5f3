"""Decides how long a trial waits, and from its events whether it has stuck in the place that is looked for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from gputop_tests.commands.repro.recorded import Recorded
from gputop_tests.commands.repro.spot import BUSY, Sighting, Spot
from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command
from gputop_tests.model.settings import PATIENCE_FACTOR, Settings
from gputop_tests.model.state import RunState, Worker
from gputop_tests.model.text import location, one_line

# Native stacks can follow their verdict by a moment.
_NATIVE_PATIENCE_S = 3.0
_DUMP_EVERY_S = 2.0
_OUTPUT_CHARACTERS = 4000
_VERBS = {ev.Hang: "hung", ev.Crash: "crashed"}

TRIAL_HANG_AFTER_S, ANY_HANG_AFTER_S = 3.0, 10.0
LONGEST_CONFIRMATION_S = 300.0


@dataclass(frozen=True)
class Rules:
    # None when any hang or crash will do.
    spot: Spot | None
    hang_after_s: float
    # How long the test must stay stuck at the spot, unless the hang is certain.
    hold_s: float
    # How long a test may stand still anywhere else. With a short hang_after_s, a healthy test can get a verdict.
    give_up_s: float
    patience_s: float | None = None


@dataclass
class Outcome:
    # Where the command stuck or died. None if it ended by itself.
    sighting: Sighting | None = None
    # That is the place that was looked for.
    hit: bool = False
    # The test stood in that place for about this long, and then went on.
    recovered_s: float | None = None
    exit_code: int | None = None
    started: list[str] = field(default_factory=list)
    # The end of the command's output, which is shown if the command never runs the test.
    output: str = ""
    environment: dict[str, dict[str, str]] = field(default_factory=dict)
    survivors: tuple[int, ...] = ()

    @property
    def place(self) -> str:
        frame = self.sighting.place if self.sighting else None
        return f"{location(frame)} in {frame.function}" if frame else ""

    def __str__(self) -> str:
        if self.sighting is None:
            return "ran through" if self.exit_code == 0 else f"ended with exit code {self.exit_code}"
        verb = _VERBS.get(type(self.sighting), "stuck")
        where = self.place or self.sighting.test or "no test"
        return verb if self.hit else one_line(f"{verb} in another place ({where})", 200)


class Referee:
    """A sink that judges one trial, and calls ``stop`` once the trial is decided."""

    def __init__(self, rules: Rules, send: Callable[[Command], None], stop: Callable[[], None]) -> None:
        self._rules = rules
        self._send = send
        self._stop = stop
        self._asked_at = 0.0
        self._last_test_s = 0.0
        # The test was seen at the spot, though perhaps not for long enough to be a hit.
        self._seen_there = False
        self.outcome = Outcome()

    def handle(self, event: ev.Event, state: RunState) -> None:
        spot, outcome = self._rules.spot, self.outcome
        if outcome.sighting:
            return
        if isinstance(event, ev.TestStart):
            outcome.started.append(event.test)
        elif isinstance(event, ev.Output) and event.worker is None:
            outcome.output = (outcome.output + event.text)[-_OUTPUT_CHARACTERS:]
        elif isinstance(event, ev.TestEnd) and spot and spot.is_test_of(event.test, "call"):
            self._last_test_s = event.duration_s
        elif isinstance(event, ev.Crash):
            self._decide(event, spot is None or spot.matches(event))
        elif isinstance(event, ev.Dump) and event.reason == "user" and spot:
            self._judge_dump(event, spot, state.workers[event.worker])
        elif isinstance(event, ev.Sample | ev.Verdict | ev.Dump):
            for worker in state.workers.values():
                if worker.incident and isinstance(worker.incident.event, ev.Verdict):
                    self._judge_verdict(worker.incident.event, worker, event.time)
                else:
                    self._watch_overrun(worker, event.time)

    def close(self) -> None:
        if self._seen_there and not self.outcome.sighting:
            self.outcome.recovered_s = max(self._last_test_s, self._rules.hang_after_s)

    def _judge_verdict(self, verdict: ev.Verdict, worker: Worker, now: float) -> None:
        rules = self._rules
        completed = worker.dump if worker.dump and worker.dump.time >= verdict.time else None
        quiet_s = verdict.quiet_s + now - verdict.time
        has_native = any(frame.native for group in verdict.stacks for frame in group.frames)
        if not (completed or has_native or now - verdict.time > _NATIVE_PATIENCE_S):
            return
        if rules.spot is None:
            if isinstance(verdict, ev.Hang) or quiet_s >= rules.give_up_s:
                self._decide(verdict, True)
        elif rules.spot.matches(completed or verdict):
            self._seen_there = True
            if is_certain(verdict) or quiet_s >= rules.hold_s:
                self._decide(verdict, True)
        elif is_certain(verdict) or quiet_s >= rules.give_up_s:
            self._decide(verdict, False)

    def _watch_overrun(self, worker: Worker, now: float) -> None:
        """Ask for dumps of a test that runs too long, because a loop that does real work never gets a verdict."""
        spot, running = self._rules.spot, worker.running
        if not spot or spot.kind != BUSY or not running or not spot.is_test_of(running.test, "call"):
            return
        self._seen_there |= now - running.time >= self._rules.hang_after_s
        if now - running.time >= self._rules.hold_s and now - self._asked_at >= _DUMP_EVERY_S:
            self._asked_at = now
            self._send(Command("dump", worker.start.worker))

    def _judge_dump(self, dump: ev.Dump, spot: Spot, worker: Worker) -> None:
        if worker.running and spot.matches(dump):
            self._decide(dump, True)
        elif worker.running and dump.time - worker.running.time >= self._rules.hold_s + self._rules.give_up_s:
            self._decide(dump, False)

    def _decide(self, event: Sighting, hit: bool) -> None:
        if self.outcome.sighting is None:
            self.outcome.sighting, self.outcome.hit = event, hit
            self._stop()


def is_certain(sighting: Sighting) -> bool:
    return isinstance(sighting, ev.Crash) or (isinstance(sighting, ev.Hang) and sighting.confidence == "certain")


def rules_for_recorded(recorded: Recorded, hang_after_s: float | None) -> tuple[Rules, float]:
    """Return the trials' rules, and how long the last trial must stay stuck.

    If the user gave ``hang_after_s``, the last trial waits no longer than the others.
    """
    original_s = min(max(recorded.start.hang_after_s, 1.0), 3600.0)
    quick_s = hang_after_s or min(TRIAL_HANG_AFTER_S, original_s)
    stuck_s = min(max(recorded.lasted_s if recorded.spot.kind == BUSY else 0.0, original_s), LONGEST_CONFIRMATION_S)
    # A test that usually takes a while may spend it all in that very place.
    hold_s = max(quick_s, min(2 * (recorded.usual_s or 0.0), stuck_s))
    give_up_s = max(min(original_s, ANY_HANG_AFTER_S), quick_s, 2 * recorded.longest_s)
    rules = Rules(recorded.spot, quick_s, hold_s, give_up_s, PATIENCE_FACTOR * max(original_s, quick_s))
    # A second more or less is not worth another trial.
    return rules, hold_s if hang_after_s or stuck_s < hold_s + 1 else stuck_s


def rules_for_any_hang(hang_after_s: float | None) -> Rules:
    quick_s = hang_after_s or ANY_HANG_AFTER_S
    return Rules(
        None, quick_s, quick_s, PATIENCE_FACTOR * quick_s, PATIENCE_FACTOR * (hang_after_s or Settings().hang_after)
    )
