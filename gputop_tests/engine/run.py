"""What the parts of the engine share."""

from __future__ import annotations

from collections import deque

from gputop_tests.diagnosis.policy import pace
from gputop_tests.engine.journal import Journal
from gputop_tests.engine.looks.observer import Observer
from gputop_tests.engine.target import Target
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.engine.world import World
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.results import PastTimes
from gputop_tests.model.settings import Settings
from gputop_tests.model.stacks import Frame
from gputop_tests.model.state import RunState


class PastRuns:
    """What earlier runs can tell about a test. This base class knows of no earlier run."""

    def times(self, test: str) -> PastTimes:
        return PastTimes()

    def changes(self, test: str, state: RunState) -> tuple[str, ...]:
        """What differs from the last run in which the test passed, a line each. It may block briefly."""
        return ()

    def precedent(self, test: str, place: Frame | None, state: RunState) -> str | None:
        """A sentence on how often the test has hung before. It may block briefly."""
        return None


class Run:
    def __init__(self, target: Target, settings: Settings, journal: Journal, world: World, past_runs: PastRuns) -> None:
        self.target = target
        self.settings = settings
        self.journal = journal
        self.now = journal.clock.now
        self.world = world
        self.sources = world.sources
        self.table = world.sources.table
        self.past_runs = past_runs
        # By pid.
        self.watches: dict[int, Watch] = {}
        self.gpu_history: deque[tuple[float, tuple[Gpu, ...]]] = deque(maxlen=30)
        # The families that are being ended. Once its parent has gone, a forked child looks like a worker of its own.
        self.dying: set[int] = set()
        self.ended_a_test = False
        # pytest's own results lack a test, or differ from ours.
        self.results_are_lost = False
        # The end of the run's own output.
        self.last_output = ""
        # The kinds of limit that the run has come near.
        self.warnings: set[str] = set()

    @property
    def poll_s(self) -> float:
        """The runners are polled this often, so news of a test can be this late."""
        return self.world.poll_s * pace.slowing(len(self.watches))

    def observer(self, shallow: bool = False) -> Observer:
        return Observer(self.world, self.journal, shallow)

    def last_output_of(self, watch: Watch) -> str:
        """The end of the worker's output, or of the run's if the worker has none of its own."""
        return watch.tests.last_output if watch.tests.capture or watch.tests.last_output else self.last_output

    def find(self, name: str) -> Watch | None:
        return next((watch for watch in self.watches.values() if watch.name == name), None)
