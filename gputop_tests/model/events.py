"""The events of a run: all that the TUI, the alerts and a recording ever see of it.

Class and field names are the stored format (docs/reference/recording.md): add to them, never rename them.
Every string that came from the run is untrusted; pass it through ``model.text`` before showing it.
"""

from __future__ import annotations

import time as clock
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gputop_tests.model.gpus import Gpu
from gputop_tests.model.ranks import Rank
from gputop_tests.model.stacks import Frame, StackGroup

EVENT_TYPES: dict[str, type[Event]] = {}
FAILING = ("failed", "error")


@dataclass(kw_only=True)
class Event:
    type: ClassVar[str]
    time: float = field(default_factory=clock.time)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "type" in vars(cls):
            EVENT_TYPES[cls.type] = cls


@dataclass(kw_only=True)
class RunStart(Event):
    type = "run_start"
    command: tuple[str, ...]
    pid: int
    host: str
    gpus: tuple[Gpu, ...] = ()
    cwd: str = ""
    # "run" or "attach".
    mode: str = "run"
    hang_after_s: float = 60.0
    on_hang: str = "dump"
    # Null in recordings made before --patience existed.
    patience_s: float | None = None
    on_suspect: str = "dump"
    readonly: bool = False
    # The recording's folder on that host; empty when it could not be made.
    out: str = ""
    version: str = ""


@dataclass(kw_only=True)
class Collected(Event):
    """A runner found this many tests. A command that starts several runners gives one event each."""

    type = "collected"
    tests: int


@dataclass(kw_only=True)
class WorkerStart(Event):
    type = "worker_start"
    worker: str
    pid: int
    runner: str = ""
    # The worker hands out tests and runs none, like xdist's controller.
    coordinator: bool = False
    # What follows from killing it, in a sentence.
    on_kill: str = ""
    # For a rank: its number, and how many the job has on all machines.
    rank: int | None = None
    job_size: int | None = None


@dataclass(kw_only=True)
class WorkerEnd(Event):
    type = "worker_end"
    worker: str


@dataclass(kw_only=True)
class TestStart(Event):
    type = "test_start"
    __test__ = False
    worker: str
    test: str
    # Its duration in earlier runs.
    usual_s: float | None = None


@dataclass(kw_only=True)
class TestEnd(Event):
    type = "test_end"
    __test__ = False
    worker: str
    test: str
    # passed, failed, error, skipped, xfailed, xpassed, or unknown when it was only seen from outside.
    outcome: str
    duration_s: float
    # The failure's report.
    detail: str | None = None
    # The longest that it went without progress, if that was half of --hang-after or more.
    quiet_s: float | None = None


@dataclass(frozen=True, slots=True)
class Telling:
    """The parts of a verdict's summary and headline, so that a viewer can join them with newer figures."""

    # What the headline starts with, like "futex wait".
    label: str
    # The summary's sentences before and after the one that gives the quiet time.
    story: str
    outlook: str = ""
    # One for each GPU, like "GPU 0 at 0% with 2.0 GiB held".
    readings: tuple[str, ...] = ()
    # The story without the test's name or any folder: the wait, then what may have caused it.
    brief_wait: str = ""
    brief_causes: str = ""
    # The facts that only back the verdict up and say nothing of its cause, which a log leaves out.
    grounds: tuple[str, ...] = ()


@dataclass(kw_only=True)
class Verdict(Event):
    id: int
    worker: str
    pid: int
    test: str | None
    phase: str
    kind: str
    quiet_s: float
    summary: str
    gpus: tuple[Gpu, ...] = ()
    evidence: str | None = None
    # The name of the rule that decided.
    rule: str = ""
    # A few words for a table row: "futex wait for 62 s, GPU 0 at 0% with 2.0 GiB held".
    headline: str = ""
    # Null in older recordings, whose sentences are shown as they were stored.
    telling: Telling | None = None
    facts: tuple[str, ...] = ()
    # Who waits for whom, one link a line, starting at the test.
    chain: tuple[str, ...] = ()
    remedy: str | None = None
    # The innermost line of the user's own code.
    place: Frame | None = None
    stacks: tuple[StackGroup, ...] = ()
    # The ranks of a distributed job, which share this one verdict.
    ranks: tuple[Rank, ...] = ()


@dataclass(kw_only=True)
class Hang(Verdict):
    type = "hang"
    # "certain" or "likely".
    confidence: str


@dataclass(kw_only=True)
class Suspect(Verdict):
    type = "suspect"


@dataclass(kw_only=True)
class Cleared(Event):
    """The verdict no longer holds, because the test moved on. A newer verdict on a worker replaces one without this."""

    type = "cleared"
    id: int


@dataclass(kw_only=True)
class Dump(Event):
    """Evidence saved without a new verdict, or completed after one."""

    type = "dump"
    worker: str
    pid: int
    test: str | None
    phase: str
    # user, cancel, suspect, test-timeout, deadline, or verdict when native stacks came after the verdict did.
    reason: str
    summary: str
    evidence: str | None = None
    facts: tuple[str, ...] = ()
    chain: tuple[str, ...] = ()
    place: Frame | None = None
    stacks: tuple[StackGroup, ...] = ()


@dataclass(kw_only=True)
class Slow(Event):
    """A test has worked for a long time. It is told of once, and nothing is ended for it."""

    type = "slow"
    worker: str
    pid: int
    test: str | None
    phase: str
    running_s: float
    # Its duration in earlier runs.
    usual_s: float | None
    summary: str
    evidence: str | None = None
    place: Frame | None = None
    stacks: tuple[StackGroup, ...] = ()


@dataclass(kw_only=True)
class Ending(Event):
    """A step in ending a test begins."""

    type = "ending"
    worker: str
    test: str | None
    # interrupt (raising in the test), teardown (it has failed), kill, or retire (its process makes way for a new one).
    step: str
    why: str = ""


@dataclass(kw_only=True)
class Kill(Event):
    """A test was ended."""

    type = "kill"
    worker: str
    test: str | None
    # After an interrupt the worker lives on, so these are only the children that were ended with the test.
    pids: tuple[int, ...]
    # hang, suspect, test-timeout, deadline or user.
    reason: str
    # The step that ended the test: interrupt or kill.
    how: str = "kill"
    # Outside a test, what the worker was in, such as collection or exit.
    phase: str = "call"
    summary: str = ""
    evidence: str | None = None
    place: Frame | None = None


@dataclass(kw_only=True)
class Crash(Event):
    type = "crash"
    worker: str
    pid: int
    test: str | None
    # The signal's number; null when only the worker's parent could see it.
    signal: int | None
    summary: str
    phase: str = "call"
    output: str = ""
    evidence: str | None = None
    place: Frame | None = None


@dataclass(kw_only=True)
class Cancel(Event):
    """The monitor got SIGINT, SIGTERM or SIGHUP. A dump of each busy worker follows."""

    type = "cancel"
    signal: int


@dataclass(kw_only=True)
class Notice(Event):
    type = "warning"
    kind: str
    summary: str
    worker: str | None = None
    # The GPUs that it is about, where a hook needs them.
    gpus: tuple[Gpu, ...] = ()


@dataclass(kw_only=True)
class KernelMessage(Event):
    type = "kernel"
    kind: str
    summary: str
    pid: int | None = None


@dataclass(kw_only=True)
class Environment(Event):
    """Facts that may explain a difference between runs, as section -> name -> value. Later events add to earlier."""

    type = "environment"
    facts: dict[str, dict[str, str]]


@dataclass(kw_only=True)
class RunEnd(Event):
    type = "run_end"
    # Null after an attach, since only a parent learns the code.
    exit_code: int | None


@dataclass(slots=True)
class WorkerSample:
    worker: str
    # working, waiting (quiet, no verdict), idle (no test to run), debugger, suspended, suspect, hang or ending.
    status: str
    phase: str
    test: str | None = None
    in_test_s: float = 0.0
    quiet_s: float = 0.0
    # The quiet time at which this worker is judged; null when a marker exempts its test.
    hang_after_s: float | None = None
    # The share of one core that the worker and its descendants use.
    cpu_pct: float = 0.0
    rss_bytes: int = 0
    gpus: tuple[int, ...] = ()
    vram_bytes: int | None = None
    # What it is blocked in, like "futex" or "child 4121".
    wait: str = ""
    # What becomes of its verdict when the patience is up, "hang" or "kill", and the quiet time left until then.
    next_step: str | None = None
    next_step_in_s: float | None = None
    # Why it counts as working. Only the worker that a person is viewing has this.
    reason: str = ""


@dataclass(kw_only=True)
class Sample(Event):
    """Every worker and GPU at one moment."""

    type = "sample"
    workers: tuple[WorkerSample, ...] = ()
    gpus: tuple[Gpu, ...] = ()


@dataclass(kw_only=True)
class Stack(Event):
    """The Python stack of the thread that runs a worker's test, read without a pause. Runner frames are folded."""

    type = "stack"
    worker: str
    test: str | None
    frames: tuple[Frame, ...]


@dataclass(kw_only=True)
class Output(Event):
    """Raw output, escape sequences included. It may start or stop in the middle of a line."""

    type = "output"
    # Null for the run's own output.
    worker: str | None
    text: str
    # Bytes dropped before this text, because they came faster than anyone could read.
    skipped: int = 0


@dataclass(kw_only=True)
class Link(Event):
    """The state of a viewer's connection to the engine. Feeds make these; they are not recorded."""

    type = "link"
    connected: bool
    detail: str = ""
