"""The interface between the engine and a test runner. Diagnosis and the UI know no runner by name."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from gputop_tests.model.events import Event
from gputop_tests.probe.launchers import Membership


class ProcessTree(Protocol):
    """The processes of the run, as of this tick."""

    root: int
    # Each live process of the run, the root and orphans included, and its parent.
    parents: dict[int, int]

    def command(self, pid: int) -> tuple[str, ...]:
        """The process's arguments, or nothing if it is gone."""

    def age_s(self, pid: int) -> float: ...

    def adopt(self, pid: int) -> bool:
        """Whether this is a live process of the run, even one that is newer than this tick."""


@dataclass(slots=True)
class WorkerInfo:
    """A worker and what it is doing. Its runner keeps it up to date, and the engine only reads it."""

    # The engine adds a suffix when two workers ask for one name.
    name: str
    pid: int
    runner: str
    # What follows from killing it, in a sentence.
    on_kill: str
    # A coordinator hands out tests and runs none, so it is judged only while no other worker has anything to do.
    coordinator: bool = False
    # A stand-in represents a whole command, until a runner finds a real worker in that command.
    stand_in: bool = False
    # For a rank: its place in its job, and its tests in order if they are known.
    membership: Membership | None = None
    collected: tuple[str, ...] = ()
    # Equal for ranks that have the same test functions. Their parameters may differ, as when they hold the rank.
    order: int | None = None
    test: str | None = None
    # collection, setup, call, teardown or exit.
    phase: str = "collection"
    # The worker waits for a test to run, which is never a hang.
    idle: bool = False
    # The worker is at a debugger's prompt.
    debugging: bool = False
    # Add one at each test or phase boundary: a change is progress.
    steps: int = 0
    # The thread that runs the tests; None for the main thread.
    tid: int | None = None
    # Set by a marker on the current test.
    timeout_s: float | None = None
    hang_after_s: float | None = None
    patience_s: float | None = None
    exempt: bool = False
    # The test may have a marker that its runner cannot read. Only the deadline or a person ends such a test.
    markers_unseen: bool = False
    # In Unix time, when its start-up and each shared fixture's setup ran, and last the current test. Empty if unknown.
    spans: list[tuple[float, float]] = field(default_factory=list)
    # The shared fixture that is being set up, and how long this test has spent setting up shared fixtures.
    fixture: str | None = None
    shared_setup_s: float = 0.0
    # The runner's own timer for each test, which reports a hang and cannot end one.
    watchdog_s: float | None = None
    # pytest-timeout's: the time into the test at which its running timer expires, and the seconds in the test's marker.
    timer_s: float | None = None
    timeout_marker_s: float | None = None
    # The signal that raises in its test. The test has taken the exception, and the exception has left the test.
    interrupt_signal: int | None = None
    is_interrupted: bool = False
    is_unwound: bool = False
    # The worker's SIGALRM handler is the runner's own, for a timeout.
    has_alarm: bool = False
    # The runner's goodbye was seen, so the process may end without that being a crash.
    finished: bool = False
    # It has said that all its tests passed, so only its exit remains.
    all_passed: bool = False
    # A signal that makes the worker print its stacks. It is sent before SIGTERM.
    stack_signal: int | None = None
    # The file to which that signal writes, in faulthandler's format. It is used when py-spy cannot read the stacks.
    stack_file: str | None = None
    # Our descriptors for the files that hold the worker's output. The engine closes them. If there are none, it
    # looks at the worker's standard output and error.
    output_files: tuple[int, ...] = ()
    # Where the runner will write its JUnit file.
    junit_path: str | None = None
    # What its probe has said or asked about GPUs. The engine takes these out.
    gpu_news: deque[dict[str, Any]] = field(default_factory=deque)
    # Each shared fixture's setup so far, as (began, ended, its name), in Unix time.
    fixtures: list[tuple[float, float, str]] = field(default_factory=list)
    # What its probe has seen that may explain a later hang, each with its Unix time. None of it is progress.
    clues: deque[tuple[float, dict[str, Any]]] = field(default_factory=lambda: deque(maxlen=50))


@dataclass(slots=True)
class TestBegan:
    __test__ = False
    info: WorkerInfo
    test: str
    time: float


@dataclass(slots=True)
class TestFinished:
    __test__ = False
    info: WorkerInfo
    test: str
    time: float
    outcome: str
    duration_s: float
    detail: str | None = None


@dataclass(slots=True)
class Printed:
    """Output of the run that belongs to one worker."""

    info: WorkerInfo
    text: str


@dataclass(slots=True)
class Died:
    """How a worker ended, for a runner that can know. The engine notices the exit itself in any case."""

    info: WorkerInfo
    signal: int | None


@dataclass(slots=True)
class Retired:
    """The process lives on, but is no longer a worker."""

    info: WorkerInfo


@dataclass(slots=True)
class Leaving:
    """The worker is unfit for another test. It tears its session down, and a new process goes on."""

    info: WorkerInfo
    why: str


# A WorkerInfo announces a new worker. An Event, such as Collected, is recorded as it is.
Update = WorkerInfo | TestBegan | TestFinished | Printed | Died | Retired | Leaving | Event


class Runner:
    """Finds one kind of worker. The engine asks the runners in order, and the first to claim a process keeps it."""

    def poll(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo], output: str) -> Iterable[Update]:
        """What happened since the last call. ``output`` is the lines that the run has finished printing since then.

        It is called several times a second, so it must be cheap and must not block. Processes in ``claimed``
        are some runner's workers already. A test that is still running when its worker is killed or dies is
        recorded as failed by the engine.
        """
        raise NotImplementedError

    def step_to_end(
        self, info: WorkerInfo, tree: ProcessTree, family: Collection[int], awaited: Sequence[int]
    ) -> Collection[int]:
        """Return the processes to end, with their descendants, if the worker can go on without them.

        An empty result ends the whole worker. ``awaited`` are the processes that its verdict says it waits for.
        A worker that is spared is forgotten, and its runner announces it again.
        """
        return ()

    def before_kill(self, info: WorkerInfo, report: str) -> None:
        """Pass the evidence on to whatever will report the failure."""

    def claim(self, info: WorkerInfo, report: str, variables: str) -> bool:
        """As ``before_kill``, unless the worker may have left its test. Then do nothing, and return False."""
        self.before_kill(info, report)
        return True

    def before_interrupt(self, info: WorkerInfo, report: str, variables: str) -> None:
        """Say which test the worker's ``interrupt_signal`` is meant for, and what its failure is to say."""

    def release(self, info: WorkerInfo, retire: str | None, ended: Iterable[int] = ()) -> None:
        """The interrupt is over, and has ended those pids. The worker goes on, unless ``retire`` says why not."""

    def variables(self, info: WorkerInfo) -> str:
        """The test's variables, not yet masked, if the user has asked the runner to show them."""
        return ""

    def after_crash(self, info: WorkerInfo, report: str) -> None:
        """Pass the evidence on, as ``before_kill`` does, for a worker that has died by itself."""

    def answer(self, info: WorkerInfo, note: Mapping[str, object]) -> None:
        """Answer a question from ``info.gpu_news``."""

    def wind_down(self, reason: str) -> bool:
        """Ask the runner to start no further test and to write its report. Return False if that is not possible."""
        return False

    def start_again(self, done: Mapping[int, Sequence[str]]) -> bool:
        """Ask a job's launcher for a fresh group, in which each rank skips its ``done`` tests. False if it cannot."""
        return False

    def last_words(self) -> Iterable[Event]:
        """Return the events to record when the run ends."""
        return ()

    def abandon(self, info: WorkerInfo) -> tuple[int, int] | None:
        """The (pid, signal) that makes a killed worker's parent stop waiting for it, if there is one.

        The worker may have survived SIGKILL, or a process that outlives it may hold its pipes open.
        """
        return None

    def forget(self, info: WorkerInfo) -> None:
        """The engine is done with this worker: it has ended, or another runner has taken it over."""

    def close(self) -> None:
        """Release files and folders."""
