"""Stacks, innermost frame first. They are tuples so that they can be hashed and compared."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import takewhile

_PLUMBING = (
    "threading.py", "queue.py", "selectors.py", "socket.py", "logging/", "<frozen ",
    "multiprocessing/connection.py", "multiprocessing/queues.py", "multiprocessing/synchronize.py",
    # These are frozen from Python 3.11 on.
    "codecs.py", "os.py", "genericpath.py", "posixpath.py", "_collections_abc.py",
)  # fmt: skip
_INSTALLED = re.compile(r".*[/\\](?:(?:site|dist)-packages|lib(?:64)?/(?:python|pypy)[\d.]+t?|Lib(?=\\))[/\\](.+)")
# Files that are neither the user's nor a package's: generated code, and the scripts that start a tool.
_NOBODYS = re.compile(r"<.*|.*[/\\](?:bin[/\\][\w-]+|pytest|py\.test)")


@dataclass(frozen=True, slots=True)
class Frame:
    function: str
    # The source file, or for a native frame without one, the library.
    file: str = ""
    line: int = 0
    native: bool = False
    # In the user's own code: not the standard library or an installed package. A native frame counts only if its source
    # file is on this machine, outside /usr.
    own: bool = False
    source: str = ""
    # How many frames this one stands for: the test runner's or, if it is native, a library's that have no symbols.
    folded: int = 0


@dataclass(frozen=True, slots=True)
class ThreadStack:
    pid: int
    tid: int | None
    name: str
    frames: tuple[Frame, ...]
    owns_gil: bool = False
    # The first line of the loop around its wait, to quote.
    loop: str = ""
    # That loop is a heartbeat: it provably only sleeps and logs, until another thread tells it to stop.
    only_beats: bool = False
    # A digest of its functions and their variables, which is only good for comparing; None if they were not read.
    state: int | None = None
    running: bool = False
    # The process's rank in a distributed job.
    rank: int | None = None
    # Digests of which functions it waits in, and of how far their loops have got; None if that was not read.
    mark: tuple[int, int] | None = None

    @property
    def own_frame(self) -> Frame | None:
        return next((frame for frame in self.frames if frame.own), None)

    @property
    def is_in_plumbing(self) -> bool:
        return bool(self.frames) and is_plumbing(self.frames[0].file)

    @property
    def caller(self) -> Frame | None:
        """The innermost Python frame outside the standard library's code for waiting and logging."""
        return next((frame for frame in self.frames if not frame.native and not is_plumbing(frame.file)), None)

    def is_inside(self, file: str, function: str) -> bool:
        """Whether the stack has this frame. Give ``function`` without its class, which only Python 3.11+ reports."""
        return any(frame.file == file and frame.function.rpartition(".")[2] == function for frame in self.frames)

    @property
    def frames_since_fork(self) -> tuple[Frame, ...]:
        """The frames without those that a multiprocessing child inherited from its parent."""
        return tuple(takewhile(lambda frame: not starts_child(frame), self.frames))


@dataclass(frozen=True, slots=True)
class StackGroup:
    """Threads that have the same stack, ready to show: the test runner's frames are folded into one."""

    # Each like "gw2 (pid 4121) MainThread".
    members: tuple[str, ...]
    frames: tuple[Frame, ...]
    # What the kernel says they are doing, like "futex wait".
    wait: str = ""
    # The members' processes, their ranks in a job and their threads' names, each given once. Empty in older recordings.
    pids: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    threads: tuple[str, ...] = ()
    # The test's wait leads to one of them, or one of them is running.
    involved: bool = False


def starts_child(frame: Frame) -> bool:
    return frame.file == "multiprocessing/process.py" and frame.function.endswith(("run", "_bootstrap"))


def is_event_loop(file: str) -> bool:
    return file.startswith(("asyncio/", "trio/"))


def is_plumbing(file: str) -> bool:
    """Whether the file is standard-library code for waiting or logging, which does not say why a thread waits."""
    return file.startswith(_PLUMBING)


def is_own_code(path: str) -> bool:
    """Whether a source file is the user's, and not the standard library's or an installed package's."""
    return not (_INSTALLED.fullmatch(path) or _NOBODYS.fullmatch(path))


def shortened(path: str) -> str:
    """An installed file's path from its package on, like "torch/cuda/streams.py". Other paths are unchanged."""
    installed = _INSTALLED.fullmatch(path)
    return installed[1] if installed else path
