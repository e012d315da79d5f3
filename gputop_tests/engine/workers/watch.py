"""All that the engine remembers about one worker. Only the engine's thread touches it."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field

import psutil

from gputop_tests.diagnosis.case import Case, Finding, Level
from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.diagnosis.policy.limits import Known, Limits, limits_of
from gputop_tests.diagnosis.policy.states import State
from gputop_tests.diagnosis.progress.clocks import Progress
from gputop_tests.diagnosis.progress.repeats import RepeatingOutput
from gputop_tests.diagnosis.ranks.job import Member
from gputop_tests.model import events as ev
from gputop_tests.model.gpus import GpuUse
from gputop_tests.model.results import PastTimes
from gputop_tests.model.settings import Settings
from gputop_tests.model.stacks import ThreadStack
from gputop_tests.sources.proc.capture import Capture
from gputop_tests.sources.runners.base import Runner, WorkerInfo

LAST_OUTPUT_CHARACTERS = 8192


@dataclass
class TestLog:
    """A worker's tests and their output. The roster writes it."""

    __test__ = False
    capture: Capture
    # The test that has a start event and no end event yet.
    running: ev.TestStart | None = None
    began_at: float = 0.0
    # The part of its time that does not count against its budget, as at a debugger's prompt.
    excused_s: float = 0.0
    # The longest that it has gone without progress.
    longest_quiet_s: float = 0.0
    past: PastTimes = field(default_factory=PastTimes)
    earlier: deque[ev.TestEnd] = field(default_factory=lambda: deque(maxlen=10))
    finished: int = 0
    # An interrupted test may have waited for a shared fixture's process, and none has passed since.
    doubts_shared_processes: bool = False
    # The end of every test so far. Only a rank keeps these.
    all_ends: list[ev.TestEnd] = field(default_factory=list)
    last_output: str = ""
    # The wall-clock time of the last read of its capture files that gave any text, and that text.
    last_read: tuple[float, str] = (0.0, "")
    repeats: RepeatingOutput = field(default_factory=RepeatingOutput)

    def begin(self, test: ev.TestStart, now: float) -> None:
        """Start a test's log. Its first output can be read before we hear of its start, so that output is kept."""
        read_at, text = self.last_read
        self.running, self.began_at, self.excused_s, self.longest_quiet_s = test, now, 0.0, 0.0
        self.repeats = RepeatingOutput()
        self.last_output = text[-LAST_OUTPUT_CHARACTERS:] if read_at >= test.time else ""

    def printed(self, text: str, now: float) -> None:
        self.last_output = (self.last_output + text[-LAST_OUTPUT_CHARACTERS:])[-LAST_OUTPUT_CHARACTERS:]
        self.repeats.feed(text, now)


@dataclass
class Readings:
    """What ticks have read of a worker. The sampler writes it."""

    # The worker has something to do and is not exempt, so it can get a verdict.
    judged: bool = False
    # The pulse of the test's own thread, and when it was last seen to change.
    pulse: object = None
    pulsed_at: float = -math.inf
    cpu_pct: float = 0.0
    rss_bytes: int = 0
    gpus: tuple[GpuUse, ...] = ()
    # One of them has stopped responding for good. ``GpuFallout`` writes this.
    gpu_is_dead: bool = False
    file_limit: int | None = None
    warnings: set[str] = field(default_factory=set)
    # When it last used CPU, and when its limits were last read.
    ran_at: float = 0.0
    limits_at: float = -math.inf


@dataclass
class Seen:
    """What looks have shown, beside the worker's progress. ``Looks`` writes it."""

    case: Case | None = None
    # The processes outside its family that the worker waits for, with their descendants.
    dependencies: frozenset[int] = frozenset()
    bystanders: frozenset[int] = frozenset()
    # The worker's latest stacks, which are shown but never judged.
    stacks: tuple[ThreadStack, ...] = ()
    stacks_at: float = 0.0
    stacks_test: ev.TestStart | None = None


@dataclass(eq=False)
class RankJob:
    """The ranks of one launch on this machine, including those that have ended."""

    size: int
    members: list[Watch] = field(default_factory=list)


@dataclass(eq=False)
class Watch:
    """One worker. All times are on the monotonic clock."""

    name: str
    info: WorkerInfo
    runner: Runner
    # None if the process was gone before it was first seen.
    handle: psutil.Process | None
    settings: Settings
    tests: TestLog
    # Its progress since the boundary that ``steps`` counts.
    progress: Progress
    steps: int
    family: frozenset[int]
    state: State = field(default_factory=State)
    verdict: ev.Verdict | None = None
    readings: Readings = field(default_factory=Readings)
    seen: Seen = field(default_factory=Seen)
    job: RankJob | None = None
    # A script stands between this rank and its launcher.
    has_wrapper: bool = False
    # It may be the first worker after a kill, which pays for a warm-up.
    is_replacement: bool = False
    # How many gatherings of evidence may be pausing it.
    gatherings: int = 0
    gone_at: float | None = None
    death: tuple[int | None] | None = None
    ending: bool = False
    # When the run was cancelled, if this worker has not moved since.
    cancelled_at: float = -math.inf

    @property
    def lead_tid(self) -> int:
        return self.info.tid or self.info.pid

    @property
    def test(self) -> str | None:
        return self.info.test or (self.tests.running.test if self.tests.running else None)

    @property
    def rank(self) -> int:
        return self.info.membership.rank if self.info.membership else 0

    @property
    def limits(self) -> Limits:
        info, running = self.info, self.tests.running
        # Which test pays for a shared fixture, or for a new worker's warm-up, changes from run to run.
        is_unusual = info.fixture or info.phase == "teardown" or (self.is_replacement and not self.tests.finished)
        known = Known(
            info.timeout_s,
            info.hang_after_s,
            info.patience_s,
            info.exempt,
            info.markers_unseen,
            info.timer_s,
            info.timeout_marker_s,
            usual_s=None if is_unusual or not running else running.usual_s,
            longest_quiet_s=self.tests.past.longest_quiet_s if running else None,
            shared_setup_s=info.shared_setup_s,
            is_proven=bool(self.progress.finding and self.progress.finding.certain),
            gpu_is_dead=self.readings.gpu_is_dead,
            cancelled=self.cancelled_at >= self.progress.proven_at,
        )
        return limits_of(self.settings, known)

    @property
    def excuse(self) -> Kind | None:
        """The reason why the worker is healthy even if it does nothing, such as a debugger."""
        finding = self.progress.finding
        if self.info.debugging:
            return Kind.DEBUGGER
        return finding.kind if finding and finding.level is Level.HEALTHY else None

    @property
    def stuck(self) -> tuple[Case, Finding] | None:
        case, finding = self.seen.case, self.progress.finding
        return (case, finding) if case and finding and finding.is_stuck else None

    @property
    def living_ranks(self) -> list[Watch]:
        """The ranks of its job that are still alive, always including itself."""
        return [each for each in self.job.members if each.gone_at is None or each is self] if self.job else [self]

    def restart(self, now: float) -> None:
        """Start its clocks again, and forget what its waits were."""
        self.steps, self.progress, self.seen.case = self.info.steps, Progress(now), None
        self.seen.dependencies = self.seen.bystanders = frozenset()

    def quiet_s(self, now: float) -> float:
        """Who waits for whom inside a collective cannot be seen, so any rank's progress counts for all."""
        since = self.progress.quiet_since
        if self.job:
            since = max(each.gone_at or each.progress.quiet_since for each in self.job.members)
        return max(0.0, now - since)

    def in_test_s(self, now: float) -> float:
        return max(0.0, now - self.tests.began_at - self.tests.excused_s) if self.tests.running else 0.0

    def members(self, asked_by: Watch | None = None) -> list[Member]:
        """How each rank of its job stands. The last look of ``asked_by`` counts although it is not yet confirmed."""
        return [each.as_member(each is asked_by) for each in (self.job.members if self.job else ())]

    def as_member(self, is_trusted: bool = False) -> Member:
        info, tests = self.info, self.tests
        return Member(
            self.rank,
            info.pid,
            info.test,
            info.collected,
            info.order,
            tests.all_ends,
            tests.running is not None,
            self.gone_at is not None,
            info.finished,
            self.verdict is not None,
            self.stuck if self.readings.judged and (is_trusted or self.state.is_confirmed) else None,
        )
