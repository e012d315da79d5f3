"""Stacks, innermost frame first. They are tuples so that they can be hashed and compared."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile


@dataclass(frozen=True, slots=True)
class Frame:
    function: str
    # The source file, or for a native frame without one, the library.
    file: str = ""
    line: int = 0
    native: bool = False
    # In the user's own code: not the standard library, an installed package or a native library.
    own: bool = False
    source: str = ""


@dataclass(frozen=True, slots=True)
class ThreadStack:
    pid: int
    tid: int | None
    name: str
    frames: tuple[Frame, ...]
    owns_gil: bool = False
    # Its own code holds a call that releases other threads, such as Event.set, or has more to do after this wait.
    may_wake: bool = False
    # Its own code waits on an object that the same file releases somewhere.
    has_waker: bool = False
    # Its own code makes this wait inside a loop that does other things too, so the wait only paces a retry.
    retries: bool = False
    # The first line of the loop around that wait.
    loop: str = ""
    # The longest alarm that its own code sets: 0 for none, and infinite where the code does not say.
    alarm_s: float = 0.0
    running: bool = False
    # The process's rank in a distributed job.
    rank: int | None = None

    @property
    def own_frame(self) -> Frame | None:
        return next((frame for frame in self.frames if frame.own), None)

    def is_inside(self, file: str, function: str) -> bool:
        """``function`` is without its class, which frames name only from Python 3.11 on."""
        return any(frame.file == file and frame.function.rpartition(".")[2] == function for frame in self.frames)

    @property
    def frames_since_fork(self) -> tuple[Frame, ...]:
        """A forked child's stack goes on into its parent's."""
        return tuple(takewhile(lambda frame: not starts_child(frame), self.frames))


@dataclass(frozen=True, slots=True)
class StackGroup:
    """Threads that have the same stack, ready to show: the test runner's frames are folded into one."""

    # Each like "gw2 (pid 4121) MainThread".
    members: tuple[str, ...]
    frames: tuple[Frame, ...]
    # What the kernel says they are doing, like "futex wait".
    wait: str = ""


def starts_child(frame: Frame) -> bool:
    return frame.file == "multiprocessing/process.py" and frame.function.endswith(("run", "_bootstrap"))
