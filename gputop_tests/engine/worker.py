"""All that the engine remembers about one worker."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field

import psutil

from gputop_tests.diagnosis.case import Finding, Level
from gputop_tests.diagnosis.gpu import GpuActivity, activity
from gputop_tests.diagnosis.progress import Meter
from gputop_tests.diagnosis.repeats import RepeatingOutput
from gputop_tests.diagnosis.spin import SpinTracker
from gputop_tests.diagnosis.trails import Trails
from gputop_tests.engine.actions import disturbed_at
from gputop_tests.engine.observer import Observer
from gputop_tests.model import events as ev
from gputop_tests.model.gpus import GpuUse
from gputop_tests.model.processes import Usage
from gputop_tests.model.settings import Settings
from gputop_tests.model.stacks import ThreadStack
from gputop_tests.sources.capture import Capture
from gputop_tests.sources.runners.base import Job, Runner

LAST_OUTPUT_CHARACTERS = 8192
# After a cancel, a worker on which the signal has had no effect is judged this soon.
CANCELLED_HANG_AFTER_S = 2.0
# A spin allocates nothing.
_MEMORY_CHANGE_BYTES = 1 << 20
_SPIN_FROM_CPU_PCT = 10


@dataclass(eq=False)
class Watch:
    name: str
    job: Job
    runner: Runner
    # None if it was gone before it was first seen.
    handle: psutil.Process | None
    observer: Observer
    capture: Capture
    # On the monotonic clock, as are all times here.
    progress_at: float
    family: frozenset[int] = frozenset()

    # The test that has a start event and no end event yet.
    running: ev.TestStart | None = None
    test_began_at: float = 0.0
    phase_began_at: float = 0.0
    earlier_tests: deque[ev.TestEnd] = field(default_factory=lambda: deque(maxlen=10))
    tests_finished: int = 0
    last_output: str = ""
    # The wall-clock time of the last read of its capture files that gave any text, and that text.
    last_read: tuple[float, str] = (0.0, "")
    repeats: RepeatingOutput = field(default_factory=RepeatingOutput)

    cpu_pct: float = 0.0
    rss_bytes: int = 0
    gpus: tuple[GpuUse, ...] = ()
    file_limit: int | None = None
    warnings: set[str] = field(default_factory=set)
    stacks: tuple[ThreadStack, ...] = ()
    stacks_at: float = 0.0
    stacks_test: ev.TestStart | None = None
    # The last tick at which it had used CPU, and at which its limits and its GPUs were looked up.
    ran_at: float = 0.0
    limits_at: float = -math.inf
    gpus_at: float = -math.inf

    history: Trails = field(default_factory=Trails)
    finding: Finding | None = None
    # What it waits for beyond its family, with their descendants.
    dependencies: frozenset[int] = frozenset()
    bystanders: frozenset[int] = frozenset()
    gpu_doubt: tuple[float, GpuUse] | None = None
    spinner: int | None = None
    # The start and the end of its last inspection.
    inspecting_from: float = -math.inf
    inspected_at: float = 0.0
    # Background jobs are looking at it.
    inspecting: bool = False
    sampling: bool = False
    collecting: bool = False
    # It has something to do and is not exempt.
    judged: bool = False

    verdict: ev.Verdict | None = None
    # The verdict's evidence, once it is complete and the hook has run.
    report: str | None = None
    # The run was cancelled, and it has made no progress since.
    cancelled: bool = False
    # Evidence is being saved for a kill.
    doomed: bool = False
    ending: bool = False
    gone_at: float | None = None
    death: tuple[int | None] | None = None

    def __post_init__(self) -> None:
        self.meter, self.bystander_meter = Meter(self.progress_at), Meter(float("-inf"))
        self.spin = SpinTracker(self.progress_at)
        self.steps = self.job.steps
        self._settled_rss, self._weighed_at = 0, self.progress_at

    @property
    def lead_tid(self) -> int:
        return self.job.tid or self.job.pid

    @property
    def lead_stack(self) -> ThreadStack | None:
        return next((stack for stack in self.stacks if stack.tid == self.lead_tid), None)

    def hang_after_s(self, default_s: float) -> float:
        wanted_s = self.job.hang_after_s or default_s
        return min(wanted_s, CANCELLED_HANG_AFTER_S) if self.cancelled else wanted_s

    def awaits_kill(self, settings: Settings) -> bool:
        """Its evidence is complete, and one more look that finds it hung will end it."""
        return self.report is not None and (settings.on_hang == "kill" or self.cancelled)

    def begin_test(self, now: float, started: float) -> None:
        """The test's first words can be read before its start is heard of."""
        read_at, text = self.last_read
        self.test_began_at, self.last_output = now, text[-LAST_OUTPUT_CHARACTERS:] if read_at >= started else ""

    def printed(self, text: str, now: float) -> None:
        self.last_output = (self.last_output + text[-LAST_OUTPUT_CHARACTERS:])[-LAST_OUTPUT_CHARACTERS:]
        self.repeats.feed(text, now)

    def restart(self, now: float) -> None:
        """It is on to something new, so nothing that was learnt about its waits still holds."""
        self.progress_at, self.steps, self.cancelled = now, self.job.steps, False
        self.spin.reset(now)
        if self.history.scene or self.finding or self.gpu_doubt:
            self.history, self.finding, self.gpu_doubt = Trails(), None, None
            self.dependencies = self.bystanders = frozenset()

    def weigh(
        self, now: float, usage: Usage, printed_bytes: int, gpus: tuple[GpuUse, ...], hang_after_s: float
    ) -> None:
        """One tick's readings, of the family and of what it depends on."""
        # Our own reading of its stacks pauses it, which cuts a blocked write short and pages its libraries in.
        disturbed = any(disturbed_at.get(pid, -math.inf) > self._weighed_at for pid in self.family)
        self._weighed_at = now
        self.meter.add(now, Usage(usage.cpu_s) if disturbed else usage, printed_bytes, hang_after_s)
        states = [(activity(use), use) for use in gpus]
        if doubts := [use for state, use in states if state not in (GpuActivity.IDLE, GpuActivity.WORKING)]:
            self.gpu_doubt = now, doubts[0]
        visible = self.meter.moved_data_at == now or any(state is GpuActivity.WORKING for state, _ in states)
        if visible or self.meter.computed_at == now:
            self.progress_at, self.cancelled = now, False
            if self.history.scene and not self.is_spinning(now, hang_after_s):
                self.history = Trails()
            if self.finding and self.finding.level is Level.HEALTHY:
                self.finding = None
        if disturbed:
            self._settled_rss = self.rss_bytes
        grew = abs(self.rss_bytes - self._settled_rss) > _MEMORY_CHANGE_BYTES
        if visible or grew or (self.cpu_pct < _SPIN_FROM_CPU_PCT and not disturbed):
            self._settled_rss = self.rss_bytes
            self.spin.reset(now)

    def skip(self, seconds: float, now: float) -> None:
        """Time that must not count against it: the machine slept, or the run was suspended."""
        self.progress_at = min(now, self.progress_at + seconds)
        self.test_began_at = min(now, self.test_began_at + seconds)
        self.history = Trails()
        self.spin.reset(now)

    def is_spinning(self, now: float, hang_after_s: float) -> bool:
        return bool(self.spin.confirmed(now, hang_after_s))

    def quiet_s(self, now: float, hang_after_s: float) -> float:
        return max(0.0, now - (self.spin.moved_at if self.is_spinning(now, hang_after_s) else self.progress_at))

    @property
    def excuse(self) -> str | None:
        """Why it is rightly doing nothing."""
        if self.job.debugging:
            return "debugger"
        return self.finding.kind if self.finding and self.finding.level is Level.HEALTHY else None
