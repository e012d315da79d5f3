"""What explains a wait and does not show in it: who has died, what the coroutines await, and what a loop retries."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from gputop_tests.model.stacks import Frame


class Victim(Enum):
    THREAD = "thread"
    POOL_TASK = "pool task"
    ASYNC_TASK = "task"
    CHILD = "child"
    # Only its traceback was seen, in the test's output.
    UNNAMED = "unnamed"


@dataclass(frozen=True, slots=True)
class Death:
    victim: Victim
    name: str = ""
    # The exception's type and message, and where it was raised.
    error: str = ""
    place: Frame | None = None
    pid: int = 0
    # A child's exit code, or minus its signal.
    code: int = 0
    # Its parent has not asked what became of it.
    unreaped: bool = False
    # It belongs to the time before this test.
    earlier: bool = False
    # Nothing sets it apart from the many helper programs that fail as a matter of course.
    routine: bool = False


@dataclass(frozen=True, slots=True)
class Task:
    """A pending asyncio task."""

    name: str
    frames: tuple[Frame, ...]
    # The names of the tasks that it awaits directly.
    awaits: tuple[str, ...] = ()
    loop_runs: bool = True
    # Its loop was started for it.
    is_main: bool = False

    @property
    def own_frame(self) -> Frame | None:
        return next((frame for frame in self.frames if frame.own), None)


class Attempt(Enum):
    """What a loop tries over and over, the most telling first."""

    TAKE_LOCK = "take lock"
    # Where the lock is the file's or folder's being there.
    OUTLAST_LOCK = "outlast lock"
    CONNECT = "connect"
    FIND_FILE = "find file"
    CHECK_FILE = "check file"


@dataclass(frozen=True, slots=True)
class Holder:
    pid: int
    name: str


@dataclass(frozen=True, slots=True)
class Retry:
    tid: int
    attempt: Attempt
    # A path or an address.
    name: str
    # The live processes that hold the lock.
    holders: tuple[Holder, ...] = ()
    # The process whose id is written in the lock, if there is none such now.
    dead_owner: int = 0
    # It is proven that nothing listens there.
    refused: bool = False


@dataclass(frozen=True, slots=True)
class Clues:
    # Oldest first.
    deaths: tuple[Death, ...] = ()
    tasks: tuple[Task, ...] = ()
    # How many more tasks there are than are listed.
    more_tasks: int = 0
    retry: Retry | None = None
