"""What diagnosis is given, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from gputop_tests.diagnosis.spin import Spin
from gputop_tests.diagnosis.trails import Trails
from gputop_tests.model.gpus import GpuUse
from gputop_tests.model.processes import Scene, Thread
from gputop_tests.model.stacks import Frame

# A timed wait is left to expire if it will within this many times --hang-after.
TIMER_HORIZON = 10


@dataclass(frozen=True)
class Case:
    worker: str
    pid: int
    # The thread that runs the test.
    tid: int
    test: str | None
    phase: str
    family: frozenset[int]
    quiet_s: float
    hang_after_s: float
    timer_horizon_s: float
    history: Trails
    cpu_pct: float = 0.0
    gpus: tuple[GpuUse, ...] = ()
    # A reading from the quiet time that showed a GPU neither idle nor working.
    doubtful_gpu: GpuUse | None = None
    spin: Spin | None = None
    repeated_line: str | None = None
    # The run's other workers that have something to do, and so get verdicts of their own.
    colleagues: Mapping[int, str] = field(default_factory=dict)
    # The processes with which the runner's own threads talk: the controller for a worker, and the reverse.
    harness: frozenset[int] = frozenset()
    # The monitor's processes, which read the run's output.
    monitor: frozenset[int] = frozenset()
    # When the runner's own timer for this test fires.
    watchdog_at_s: float | None = None
    # Something that a background thread waits for has been working.
    bystander_works: bool = False

    @property
    def scene(self) -> Scene:
        return self.history.scene or Scene(0.0)

    def still_for_s(self, thread: Thread) -> float:
        return self.scene.at_s - self.history.trails[thread.tid].still_since_s


class Level(Enum):
    # This counts as progress: the quiet time starts again.
    HEALTHY = "healthy"
    # Nothing can be said yet. A verdict that is open stays open, but is not acted on.
    WAITING = "waiting"
    SUSPECT = "suspect"
    HANG = "hang"


@dataclass(frozen=True)
class Finding:
    level: Level
    kind: str
    certain: bool = False
    summary: str = ""
    headline: str = ""
    # What the test is blocked in, in a word or two.
    wait: str = ""
    facts: tuple[str, ...] = ()
    chain: tuple[str, ...] = ()
    remedy: str | None = None
    place: Frame | None = None
    # Processes beyond the family whose work is the family's progress, and those whose work only might be.
    dependencies: frozenset[int] = frozenset()
    bystanders: frozenset[int] = frozenset()
