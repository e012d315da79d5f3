"""What became of each attempt at a test. ``RunState`` builds these, and every command reads them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gputop_tests.model import events as ev
from gputop_tests.model.gpus import IDLE_BELOW_PCT

RUNNING, SKIPPED, UNFINISHED = "running", "skipped", "unfinished"
HUNG, CRASHED, TIMED_OUT = "hung", "crashed", "timed out"
PASSING = ("passed", "xpassed")
# From best to worst. An outcome that this version does not know ranks as "unknown".
ORDER = (SKIPPED, "unknown", "xfailed", "xpassed", "passed", UNFINISHED, "error", "failed", TIMED_OUT, CRASHED, HUNG)

# A sample stands for the time since the one before it, but not across a longer gap than this.
MAX_SAMPLE_GAP_S = 30.0
# A GPU's readings may be this old, so in a younger test they may be those of the test before.
READING_LAG_S = 2.0

_BADNESS = {outcome: position for position, outcome in enumerate(ORDER)}
_KILLED_AS = {"hang": HUNG, "suspect": HUNG, "test-timeout": TIMED_OUT}
# A test that fails this soon after its verdict is withdrawn did not recover: its wait was broken, as by pytest-timeout.
_FAILS_AT_ONCE_S = 10.0
# What pytest-timeout says with its signal method, and with its thread method.
_PYTEST_TIMEOUT = re.compile(r"\bFailed: Timeout \(?>[\d.]+s|^\++ Timeout \++\s*\Z", re.MULTILINE)


def badness(outcome: str) -> int:
    """The outcome's position in ``ORDER``."""
    return _BADNESS.get(outcome, 1)


@dataclass
class Incident:
    """A verdict, a crash or a kill without a verdict, and what became of it."""

    event: ev.Verdict | ev.Crash | ev.Kill
    # open, cleared, replaced by a later verdict, killed, or ended: the worker went away by itself.
    outcome: str
    closed_at: float | None = None
    # Its test failed while the verdict held, or just after, as by a timeout of its own.
    failed: bool = False
    # The step that ended its test: interrupt or kill.
    how: str = "kill"


@dataclass(slots=True)
class Mean:
    total: float = 0.0
    weight_s: float = 0.0

    def add(self, value: float, weight_s: float) -> None:
        self.total += value * weight_s
        self.weight_s += weight_s

    @property
    def value(self) -> float | None:
        return self.total / self.weight_s if self.weight_s else None


@dataclass(slots=True)
class Use:
    """What the samples show of one test. The ranks of a job share one."""

    sampled_at: float
    cpu_pct: Mean = field(default_factory=Mean)
    # The GPUs that it has held, and the time for which it held any.
    gpus: tuple[int, ...] = ()
    held_s: float = 0.0
    holds_now: bool = False
    # The most that its worker, or any one rank, held. None if that could not be read.
    peak_vram: int | None = None
    # These count the time of each GPU, while its load could be read.
    busy_pct: Mean = field(default_factory=Mean)
    idle_s: float = 0.0

    def add(self, at: float, rows: Sequence[ev.WorkerSample], loads: Mapping[int, float]) -> None:
        gpus = {index for row in rows for index in row.gpus}
        self.holds_now = bool(gpus)
        weight_s = self.extend(at)
        self.cpu_pct.add(min(max(*(row.cpu_pct for row in rows), 0.0), 1e6), weight_s)
        self.gpus = tuple(sorted(gpus.union(self.gpus)))
        if held := [row.vram_bytes for row in rows if row.gpus and row.vram_bytes is not None]:
            self.peak_vram = max(*held, self.peak_vram or 0)
        for index in gpus & loads.keys():
            self.busy_pct.add(loads[index], weight_s)
            self.idle_s += weight_s if loads[index] < IDLE_BELOW_PCT else 0.0

    def extend(self, until: float) -> float:
        """Let the latest sample stand until then. Returns the time that this adds."""
        seconds, self.sampled_at = min(max(until - self.sampled_at, 0.0), MAX_SAMPLE_GAP_S), max(until, self.sampled_at)
        self.held_s += seconds if self.holds_now else 0.0
        return seconds

    @property
    def size(self) -> tuple[int, float]:
        """A key to sort tests by. Unknown memory comes below any known amount."""
        return -1 if self.peak_vram is None else self.peak_vram, self.held_s


@dataclass(slots=True)
class Span:
    """A test on a timeline, or ``count`` short ones in a row under the worst one's name."""

    start: float
    # None while it runs.
    end: float | None
    test: str
    # What the runner reported, RUNNING until then, or UNFINISHED if it never did.
    outcome: str = RUNNING
    count: int = 1


@dataclass(slots=True)
class Attempt(Span):
    """One worker's run of one test.

    Trouble outside any test is an attempt too, with an empty ``outcome``. Its ``test`` is the file that was being
    collected, or is empty.
    """

    worker: str = ""
    is_rank: bool = False
    usual_s: float | None = None
    duration_s: float = 0.0
    detail: str = ""
    # HUNG, CRASHED, TIMED_OUT, or UNFINISHED if a deadline, a cancel or a person cut it off. Otherwise empty.
    fate: str = ""
    lost_s: float = 0.0
    # Its latest verdict and dump, and the kill or crash that ended it.
    incident: Incident | None = None
    dump: ev.Dump | None = None
    ending: ev.Kill | ev.Crash | None = None
    # None if it was too short to be sampled.
    use: Use | None = None
    # The GPUs that its worker was last seen with. Only an attempt with a fate has them.
    lost_gpus: tuple[int, ...] = ()
    # Its longest time without progress.
    quiet_s: float = 0.0

    @property
    def result(self) -> str:
        return self.fate or self.outcome

    @property
    def verdict(self) -> ev.Verdict | None:
        """The verdict that still held when the attempt ended."""
        incident = self.incident
        if incident is None or not isinstance(incident.event, ev.Verdict) or self.outcome in PASSING:
            return None
        failed_at_once = self.outcome in ev.FAILING and (self.end or 0) - (incident.closed_at or 0) <= _FAILS_AT_ONCE_S
        return incident.event if incident.outcome != "cleared" or failed_at_once else None

    @property
    def phase(self) -> str:
        seen = (self.verdict, self.ending, self.dump)
        return next((each.phase for each in seen if each and not isinstance(each, ev.Kill)), "call")

    def settle(self, at: float, patience_s: float, cut_off: bool = False) -> None:
        """Decide the fate of an attempt that is over, unless it has one. ``cut_off`` says that the run was stopped."""
        if self.fate:
            return
        verdict, ending = self.verdict, self.ending
        stuck_s = verdict.quiet_s + at - verdict.time if verdict else 0.0
        if verdict and (isinstance(verdict, ev.Hang) or stuck_s >= patience_s):
            self.fate = HUNG
        elif isinstance(ending, ev.Kill):
            self.fate = _KILLED_AS.get(ending.reason, UNFINISHED)
        elif _PYTEST_TIMEOUT.search(ending.output if ending else self.detail):
            self.fate = TIMED_OUT
        elif ending:
            self.fate = CRASHED
        elif cut_off and self.outcome in (UNFINISHED, "unknown", *ev.FAILING):
            self.fate = UNFINISHED
        if self.fate:
            self.lost_s = max(at - self.start, stuck_s, 0.0)


class PastTimes(NamedTuple):
    """What earlier runs say of a test. Each time is None if there is none."""

    # The median duration of its last five passes, and its longest pass.
    usual_s: float | None = None
    longest_pass_s: float | None = None
    # The longest time without progress after which it has passed.
    longest_quiet_s: float | None = None


def name_of(test: str | None, phase: str) -> str:
    return test or f"(outside any test, in {phase})"


class RankResults:
    """A test that several ranks run counts once, by the worst that happened to it on any of them."""

    def __init__(self) -> None:
        # Of the attempts that went well, one for each test is enough.
        self._sound: dict[str, Attempt | None] = {}
        self._troubled: dict[str, dict[str, Attempt]] = {}
        self.uses: dict[str, Use] = {}

    def add(self, attempt: Attempt) -> None:
        """Take a rank's attempt in place of its earlier one, since a restarted job runs some tests again.

        A hang, crash or timeout is never replaced.
        """
        test, sound = attempt.test, self._sound.setdefault(attempt.test, None)
        troubled = self._troubled.get(test, {})
        if (earlier := troubled.get(attempt.worker)) and earlier.fate not in ("", UNFINISHED):
            return
        if badness(attempt.result) >= badness(UNFINISHED):
            self._troubled.setdefault(test, {})[attempt.worker] = attempt
        else:
            troubled.pop(attempt.worker, None)
            kept = self._sound[test] = max(attempt, sound or attempt, key=_severity)
            kept.quiet_s = max(attempt.quiet_s, sound.quiet_s if sound else 0.0)

    def outcome(self, test: str) -> str:
        """The worst outcome that a rank has reported, or UNFINISHED. Empty if the test is unknown."""
        return max((each.outcome for each in self._attempts(test)), key=badness, default="")

    def __iter__(self) -> Iterator[Attempt]:
        for test in self._sound:
            attempts = self._attempts(test)
            yield replace(
                max(attempts, key=_severity),
                outcome=self.outcome(test),
                lost_s=max(each.lost_s for each in attempts),
                use=self.uses.get(test),
                detail="\n\n".join(f"{each.worker}: {each.detail}" for each in attempts if each.detail),
            )

    def _attempts(self, test: str) -> list[Attempt]:
        return list(self._troubled.get(test, {}).values() or filter(None, [self._sound.get(test)]))


def _severity(attempt: Attempt) -> tuple[int, bool, float]:
    return badness(attempt.result), bool(attempt.incident or attempt.dump), attempt.duration_s
