"""What can be seen of processes from outside: their counters, and what each thread waits for.

A *family* is a worker and its descendants. A *tick* is one cheap reading of every process's counters. A *look* is one
closer inspection of a family that seems to make no progress, and it produces a ``Scene``.
"""

from __future__ import annotations

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from gputop_tests.model.stacks import Frame, ThreadStack

# What ``Thread.library`` calls the Python interpreter and its standard modules.
INTERPRETER = "python"


class Usage(NamedTuple):
    """What some processes did between two ticks."""

    cpu_s: float = 0.0
    io_bytes: int = 0
    io_calls: int = 0
    disk_read_bytes: int = 0


class Packets(NamedTuple):
    """Totals over a process's GPU queues. A packet is a kernel, a copy or a barrier."""

    finished: int
    queued: int


class Call(Enum):
    """What a thread is doing. The values are stored in saved cases."""

    RUNNING = "running"
    FUTEX = "futex wait"
    SLEEP = "sleep"
    POLL = "poll"
    EVENT_LOOP = "event loop wait"
    READ = "read"
    WRITE = "write"
    ACCEPT = "accept"
    CONNECT = "connect"
    CHILD = "child wait"
    FILE_LOCK = "file lock wait"
    FIFO_OPEN = "FIFO open"
    SIGNAL = "signal wait"
    GPU = "GPU driver wait"
    # No source reports this: diagnosis gives it to a running thread that its native frames show to be waiting.
    DEVICE = "device wait"
    DISK = "uninterruptible wait"
    STOPPED = "stopped"
    SUSPENDED = "suspended"
    DEBUGGER = "held by a debugger"
    UNKNOWN = "unknown wait"


class Thing(Enum):
    """What a wait is on."""

    MUTEX = "mutex"
    THREAD = "thread"
    CHILD = "child"
    PIPE_DATA = "pipe data"
    PIPE_ROOM = "pipe room"
    SOCKET = "socket"
    LISTENER = "listener"
    REMOTE = "remote"
    FILE_LOCK = "file lock"
    SHARED_MEMORY = "shared memory"
    TERMINAL = "terminal"
    FILE_WATCH = "file watch"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Awaited:
    """One thing that can end a wait, and who is at its other end."""

    thing: Thing
    # A path or an address.
    name: str = ""
    pids: tuple[int, ...] = ()
    tid: int | None = None
    # The other end is proven to be gone.
    dead: bool = False
    # There is another end, but it cannot be seen.
    hidden: bool = False
    # The inode, if the thing is a socket.
    inode: int = 0


@dataclass(frozen=True, slots=True)
class Wait:
    call: Call
    # Where in the program the call was made.
    site: tuple[int, ...] = ()
    # None when that cannot be read.
    timed: bool | None = False
    # When the wait times out, on the monotonic clock. Unless ``exact``, this is the latest possible time.
    expires_s: float | None = None
    exact: bool = False
    awaited: tuple[Awaited, ...] = ()
    # The kernel function, such as futex_wait_queue.
    kernel: str = ""
    # Pausing the thread would make this call fail with EINTR, or return early.
    fragile: bool = False
    # The kernel restarted the call after a stop, so this is the same wait as before.
    resumed: bool = False

    @property
    def hides_only_its_timeout(self) -> bool:
        """The call and its arguments were read, but not whether it times out, as for a socket in a container."""
        return self.timed is None and bool(self.site)


@dataclass(frozen=True, slots=True)
class Motion:
    """What changes in a busy thread while it is watched."""

    # How many words of its stack memory changed.
    changed: int = 0
    # Its native frames when it was last paused, innermost first; empty if it has not been.
    frames: tuple[Frame, ...] = ()
    # Counts of ``frames``, from the outermost: how many the thread has stayed inside since the last look, and how many
    # it was seen inside at least once.
    held: int = 0
    visited: int = 0
    # Words that changed well below those frames, where only a deeper call would write.
    deeper: int = 0
    # The share of samples in which its registers held a value not seen before; None if they were not read.
    novelty: float | None = None
    # The library whose code it was running at each of those samples.
    caught_in: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Traffic:
    """One TCP connection's running totals."""

    inode: int
    # The other end's inode, if that is on this machine.
    peer: int | None
    received_bytes: int
    sent_bytes: int
    received_segments: int
    sent_segments: int


@dataclass(frozen=True, slots=True)
class Thread:
    pid: int
    tid: int
    name: str
    wait: Wait
    uninterruptible: bool = False
    # How often it has been given a CPU; None where the kernel does not count.
    runs: int | None = None
    # Time on a CPU or in line for one.
    demand_s: float = 0.0
    read_bytes: int = 0
    # Time on a CPU, and the part of it in the kernel.
    cpu_s: float = 0.0
    kernel_s: float = 0.0
    # How often it has blocked, and how often it has touched a new page.
    sleeps: int = 0
    faults: int = 0
    # The libraries of its outermost and innermost frames, skipping system ones such as libc; empty if unknown.
    library: str = ""
    inner_library: str = ""
    motion: Motion | None = None
    # When the thread started, in clock ticks since boot.
    started: int = 0


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    parent: int
    name: str
    threads: tuple[Thread, ...]
    # The start of its command line, as far as that cannot hold a secret: "pip install".
    step: str = ""
    # Its Python stacks; empty if it is not Python, or if they were not asked for or could not be read.
    stacks: tuple[ThreadStack, ...] = ()
    # The process is, or may be, Python, but its stacks were not read.
    stacks_failed: bool = False
    connections: tuple[Traffic, ...] = ()
    # CPU time, including that of its threads and children that have ended.
    cpu_s: float = 0.0
    # It was paused or signalled by the monitor since it was last seen, so its threads' wake-ups mean nothing.
    disturbed: bool = False
    # A timer whose due time cannot be read may interrupt its waits.
    may_have_timer: bool = False
    # Of the signals with which a program is told to go on (SIGALRM, SIGUSR1, SIGUSR2), those that it handles.
    handled_signals: tuple[str, ...] = ()
    # It has not called exec since it was forked.
    forked: bool = False
    # None if no queue was found, as with any runtime but ROCm's.
    packets: Packets | None = None

    def stack_of(self, tid: int) -> ThreadStack | None:
        return next((stack for stack in self.stacks if stack.tid == tid), None)


@dataclass(frozen=True)
class Scene:
    """A family that makes no progress and the processes that it waits for, at one moment of the monotonic clock."""

    at_s: float
    processes: Mapping[int, Process] = field(default_factory=dict)
    # Lock files that a polling test may be waiting for, with their holders.
    lock_files: tuple[Awaited, ...] = ()

    @cached_property
    def threads(self) -> Mapping[int, Thread]:
        return {thread.tid: thread for each in self.processes.values() for thread in each.threads}

    @cached_property
    def stacks(self) -> Mapping[int | None, ThreadStack]:
        return {stack.tid: stack for each in self.processes.values() for stack in each.stacks}

    def is_as(self, before: Scene) -> bool:
        """Whether every thread is in the very wait that it was in then."""
        is_blocked = all(each.runs and each.wait.call is not Call.RUNNING for each in self.threads.values())
        return is_blocked and self.threads == before.threads

    def has_finished_packets_since(self, before: Scene) -> bool:
        pairs = (
            (each.packets, was.packets) for pid, each in self.processes.items() if (was := before.processes.get(pid))
        )
        return any(now and then and now.finished != then.finished for now, then in pairs)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
