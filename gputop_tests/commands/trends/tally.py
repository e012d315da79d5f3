"""Adds runs up test by test. Of each run it keeps only the summary and one byte for each test."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median_high, median_low

from gputop_tests.model import events as ev
from gputop_tests.model.results import CRASHED, HUNG, ORDER, PASSING, SKIPPED, TIMED_OUT, UNFINISHED, badness, name_of
from gputop_tests.recording.history.losses import Loss
from gputop_tests.recording.history.summary import Held, Result, Summary

# A test is getting slower when its latest passes take this many times as long as its first, and this much longer.
SLOWER_FACTOR, SLOWER_BY_S = 1.5, 1.0
COMPARED_PASSES = 5
# A test wastes a GPU when it leaves it idle for this share of the time that it holds it, and this long in each run.
IDLE_SHARE, IDLE_PER_RUN_S = 0.8, 1.0

# 0 stands for a test that the run did not have.
_OUTCOMES = (None, *ORDER)
_CODES = {outcome: badness(outcome) + 1 for outcome in ORDER}


@dataclass(slots=True, eq=False)
class TestTrend:
    __test__ = False
    test: str
    number: int
    runs: int = 0
    hangs: int = 0
    crashes: int = 0
    timeouts: int = 0
    # Runs that a deadline, a cancel or a person stopped while it ran. That need not be its fault.
    unfinished: int = 0
    failures: int = 0
    lost_s: float = 0.0
    lost_gpu_s: float = 0.0
    # The durations of its first passes and its latest.
    passes_s: array[float] = field(default_factory=lambda: array("f"))
    held: Held | None = None
    # This entry is no test: it stands for the hangs and crashes of a phase such as collection.
    is_phase: bool = False

    @property
    def incidents(self) -> int:
        return self.hangs + self.crashes + self.timeouts

    @property
    def slowdown_s(self) -> tuple[float, float] | None:
        """What the test took at first and what it takes now, if it is getting slower."""
        count = len(self.passes_s) // 2
        if count < 2:
            return None
        before_s, now_s = median_high(self.passes_s[:count]), median_low(self.passes_s[-count:])
        return (before_s, now_s) if now_s >= max(SLOWER_FACTOR * before_s, before_s + SLOWER_BY_S) else None

    @property
    def wasted(self) -> Held | None:
        """Its GPU time, if it leaves most of that idle."""
        held, least_s = self.held, IDLE_PER_RUN_S * max(self.runs, 1)
        return held if held and held.idle_s >= max(IDLE_SHARE * held.held_s, least_s) else None


@dataclass(eq=False)
class Run:
    summary: Summary
    # Each test's outcome as an index into _OUTCOMES, by the test's number.
    codes: bytearray
    # The GPU of each test that was seen to hold exactly one.
    sole_gpus: dict[TestTrend, int] = field(default_factory=dict)

    def outcome(self, test: TestTrend) -> str | None:
        return _OUTCOMES[self.codes[test.number]] if test.number < len(self.codes) else None

    def note_gpus(self, test: TestTrend, gpus: tuple[int, ...]) -> None:
        if len(gpus) == 1:
            self.sole_gpus[test] = gpus[0]

    def ran(self, test: TestTrend) -> bool:
        return test.is_phase or self.outcome(test) not in (None, SKIPPED)


@dataclass(frozen=True)
class Incident:
    run: Run
    test: TestTrend
    loss: Loss


class Tally:
    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.incidents: list[Incident] = []
        # In the order of their numbers.
        self.tests: dict[str, TestTrend] = {}

    def add(self, summary: Summary, results: Iterable[Result]) -> None:
        """Count one run. Runs must be added oldest first."""
        run = Run(summary, bytearray(len(self.tests)))
        self.runs.append(run)
        passes_s: dict[str, float] = {}
        for name, outcome, duration_s in results:
            self._note(run, name, outcome)
            if outcome in PASSING:
                passes_s[name] = duration_s
        cut_off: set[TestTrend] = set()
        for loss in summary.losses:
            test = self._note(run, name_of(loss.test, loss.phase), loss.outcome)
            test.is_phase = not loss.test or loss.phase == "collection"
            test.lost_s += loss.lost_s
            test.lost_gpu_s += loss.lost_s * len(loss.gpus)
            run.note_gpus(test, loss.gpus)
            if loss.outcome == UNFINISHED:
                cut_off.add(test)
            else:
                self.incidents.append(Incident(run, test, loss))
        for test in cut_off:
            test.unfinished += 1
        for test, code in zip(self.tests.values(), run.codes, strict=True):
            if code > _CODES[SKIPPED]:
                _count(test, _OUTCOMES[code], passes_s.get(test.test))
        for name in summary.held.keys() & self.tests.keys():
            test, more = self.tests[name], summary.held[name]
            run.note_gpus(test, more.gpus)
            known = test.held or Held()
            test.held = Held(known.held_s + more.held_s, known.idle_s + more.idle_s)
        summary.held = {}

    def _note(self, run: Run, name: str, outcome: str) -> TestTrend:
        test = self.tests.get(name)
        if test is None:
            test = self.tests[name] = TestTrend(name, len(self.tests))
            run.codes.append(0)
        run.codes[test.number] = max(run.codes[test.number], _CODES.get(outcome) or _CODES["unknown"])
        return test


def _count(test: TestTrend, outcome: str | None, pass_s: float | None) -> None:
    test.runs += 1
    if outcome in PASSING and pass_s is not None:
        test.passes_s.append(pass_s)
        if len(test.passes_s) > 2 * COMPARED_PASSES:
            del test.passes_s[COMPARED_PASSES]
    else:
        test.hangs += outcome == HUNG
        test.crashes += outcome == CRASHED
        test.timeouts += outcome == TIMED_OUT
        test.failures += outcome in ev.FAILING
