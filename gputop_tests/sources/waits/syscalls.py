"""Decodes the system call that a thread is blocked in."""

from __future__ import annotations

import platform
import select
import struct
import time
from dataclasses import dataclass
from functools import lru_cache

from gputop_tests.model.processes import Call
from gputop_tests.sources.proc import memory, procfs, ptrace

MAX_POLLED_FILES = 1024

# The system calls of each kind, with their numbers on x86-64 and aarch64.
_NUMBERS: dict[Call, dict[str, tuple[int, int | None]]] = {
    Call.READ: {
        "read": (0, 63), "readv": (19, 65), "recvfrom": (45, 207), "recvmsg": (47, 212), "recvmmsg": (299, 243),
    },
    Call.WRITE: {"write": (1, 64), "writev": (20, 66), "sendto": (44, 206), "sendmsg": (46, 211), "sendfile": (40, 71)},
    Call.ACCEPT: {"accept": (43, 202), "accept4": (288, 242)},
    Call.CONNECT: {"connect": (42, 203)},
    Call.POLL: {"poll": (7, None), "ppoll": (271, 73), "select": (23, None), "pselect6": (270, 72)},
    Call.EVENT_LOOP: {
        "epoll_wait": (232, None), "epoll_pwait": (281, 22), "epoll_pwait2": (441, 441), "io_uring_enter": (426, 426),
    },
    Call.SLEEP: {"nanosleep": (35, 101), "clock_nanosleep": (230, 115)},
    Call.FUTEX: {"futex": (202, 98)},
    Call.CHILD: {
        "wait4": (61, 260), "waitid": (247, 95), "vfork": (58, None), "clone": (56, 220), "clone3": (435, 435),
    },
    Call.FILE_LOCK: {"flock": (73, 32), "fcntl": (72, 25)},
    Call.SIGNAL: {"pause": (34, None), "rt_sigsuspend": (130, 133), "rt_sigtimedwait": (128, 137)},
    # The name alone does not say what these wait for.
    Call.UNKNOWN: {"ioctl": (16, 29), "open": (2, None), "openat": (257, 56), "restart_syscall": (219, 128)},
}  # fmt: skip
_CALLS = {name: call for call, names in _NUMBERS.items() for name in names}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_NAMES = {} if _COLUMN is None else {_NUMBERS[call][name][_COLUMN]: name for name, call in _CALLS.items()}
_ON_ONE_FILE = (Call.READ, Call.WRITE, Call.ACCEPT, Call.CONNECT, Call.EVENT_LOOP, Call.FILE_LOCK)

# Fragments of kernel function names, which vary between versions. The first match counts.
_KERNEL_CALLS = {
    Call.GPU: ("kfd_", "dma_fence", "amdgpu", "drm_", "ttm_", "uvm_", "nv_", "os_acquire_", "nvidia"),
    Call.SUSPENDED: ("refrigerator", "freezer"),
    Call.FUTEX: ("futex",),
    Call.SLEEP: ("nanosleep",),
    Call.EVENT_LOOP: ("ep_poll", "epoll", "io_cqring", "io_uring"),
    Call.POLL: ("poll", "select"),
    Call.CHILD: ("do_wait", "kernel_wait", "vfork", "kernel_clone", "do_fork"),
    Call.FILE_LOCK: ("locks_", "flock", "setlk"),
    Call.FIFO_OPEN: ("wait_for_partner", "fifo_open"),
    Call.WRITE: ("pipe_write", "sock_alloc_send", "sk_stream_wait_memory"),
    Call.READ: ("pipe_read", "sk_wait_data", "unix_stream", "tty_read"),
    Call.ACCEPT: ("accept",),
    Call.SIGNAL: ("sigsuspend", "pause", "sigtimedwait"),
}

# From kfd_ioctl.h. The request's upper half holds a size, which can grow. ROCr waits for ever with 0xFFFFFFFE ms,
# in whose place the kernel stores what is left of 0x7FFFFFFF ms after a pause.
_KFD_WAIT_EVENTS, _KFD_TIMEOUT_AT, _KFD_FOR_EVER = 0x4B0C, 16, 0x70000000
# From drm.h: where the syncobj and timeline waits keep their deadline, and the requests that each driver defines.
_DRM_DEADLINE_AT, _DRM_FOR_EVER, _DRM_DRIVER_REQUESTS = {0x64C3: 8, 0x64CA: 16}, 2**62, range(0x6440, 0x64A0)
_URING_EXTENDED_ARGUMENT, _URING_ABSOLUTE = 8, 32
FUTEX_PRIVATE, _FUTEX_REALTIME = 128, 256
FUTEX_WAIT, FUTEX_LOCK_PI, FUTEX_LOCK_PI2 = 0, 6, 13


@dataclass(frozen=True, slots=True)
class Syscall:
    call: Call
    name: str = ""
    arguments: tuple[int, ...] = ()
    # The stack pointer and program counter.
    site: tuple[int, ...] = ()
    timed: bool | None = False
    expires_s: float | None = None
    exact: bool = False
    # Each descriptor that it waits on, and whether it waits to write.
    files: tuple[tuple[int, bool], ...] = ()
    resumed: bool = False


@lru_cache(maxsize=256)
def call_in_kernel(function: str) -> Call:
    found = (call for call, parts in _KERNEL_CALLS.items() if any(part in function for part in parts))
    return next(found, Call.UNKNOWN)


def decode(pid: int, line: str, kernel: str) -> Syscall:
    """Decode ``line`` from /proc/PID/task/TID/syscall, which needs ptrace. ``kernel`` is the thread's wchan."""
    if line.startswith("running"):
        return Syscall(Call.RUNNING)
    guess = call_in_kernel(kernel)
    try:
        number, *rest = (int(word, 0) for word in line.split())
    except ValueError:
        number, rest = -1, []
    name = _NAMES.get(number, "") if len(rest) == 8 else ""
    if resumed := name == "restart_syscall":
        # A pause interrupted the call. Its arguments are still in the registers.
        sleep = "clock_nanosleep" if rest[0] < 16 else "nanosleep"
        # Only futex, poll and the sleeps are restarted this way, and recent kernels name no function for a sleep.
        name = {Call.FUTEX: "futex", Call.POLL: "poll"}.get(guess, sleep if kernel or rest[0] < 16 else "")
    if not name:
        can_time_out = guess not in (Call.CHILD, Call.FILE_LOCK, Call.FIFO_OPEN)
        return Syscall(guess, timed=True if guess is Call.SLEEP else None if can_time_out else False)
    arguments = tuple(rest[:6])
    call, files = _call_and_files(pid, name, arguments, guess)
    timed, left_s, exact = _timeout(pid, name, arguments)
    if call is Call.POLL and not files:
        call = Call.SIGNAL if timed is False else Call.SLEEP
    expires_s = None if left_s is None else time.monotonic() + left_s
    return Syscall(call, name, arguments, tuple(rest[6:]), timed, expires_s, exact, files, resumed)


def of_thread(pid: int, tid: int) -> Syscall:
    folder = f"/proc/{pid}/task/{tid}"
    kernel = procfs.read(f"{folder}/wchan").strip("0\n")
    return decode(pid, procfs.read(f"{folder}/syscall"), kernel)


def survives_a_stop(syscall: Syscall) -> bool:
    """Whether the thread is blocked in a call that goes on unharmed after one of our own stops."""
    is_restarted = syscall.name.startswith("epoll") and ptrace.CAN_RESTART_CALLS
    return is_restarted or (bool(syscall.name) and syscall.call in (Call.SLEEP, Call.POLL, Call.FUTEX, Call.CHILD))


def signed(value: int) -> int:
    """A C int from its register."""
    return (value + 2**31) % 2**32 - 2**31


def _call_and_files(
    pid: int, name: str, arguments: tuple[int, ...], guess: Call
) -> tuple[Call, tuple[tuple[int, bool], ...]]:
    fd = signed(arguments[0])
    if guess in (Call.GPU, Call.SUSPENDED):
        return guess, ()
    match name:
        case "poll" | "ppoll":
            if (count := signed(arguments[1])) > MAX_POLLED_FILES:
                return Call.UNKNOWN, ()
            entries = list(struct.iter_unpack("ihh", memory.read(pid, arguments[0], 8 * count) if count > 0 else b""))
            files = tuple((each, bool(events & select.POLLOUT)) for each, events, _ in entries if each >= 0)
            return Call.POLL if entries or count <= 0 else Call.UNKNOWN, files
        case "select" | "pselect6":
            selected = _selected(pid, fd, arguments[1], arguments[2]) if fd <= MAX_POLLED_FILES else None
            return (Call.UNKNOWN, ()) if selected is None else (Call.POLL, selected)
        case "ioctl":
            return Call.GPU if is_gpu_device(procfs.link(f"/proc/{pid}/fd/{fd}")) else Call.UNKNOWN, ()
        case "open" | "openat" if guess is Call.FIFO_OPEN:
            return guess, ()
    call = _CALLS[name]
    return call, ((fd, call in (Call.WRITE, Call.CONNECT)),) if call in _ON_ONE_FILE else ()


def is_gpu_device(path: str) -> bool:
    return path.startswith(("/dev/kfd", "/dev/dri/", "/dev/nvidia", "/dev/dxg"))


def _selected(pid: int, count: int, readers: int, writers: int) -> tuple[tuple[int, bool], ...] | None:
    """The descriptors in a select's two sets; None if they cannot be read."""
    files = []
    for address, writing in ((readers, False), (writers, True)):
        if address and count > 0:
            if not (data := memory.read(pid, address, (count + 7) // 8)):
                return None
            bits = int.from_bytes(data, "little")
            files += [(fd, writing) for fd in range(count) if bits >> fd & 1]
    return tuple(files)


def _timeout(pid: int, name: str, arguments: tuple[int, ...]) -> tuple[bool | None, float | None, bool]:
    """Whether the call has a timeout, the most time that is left, and whether that is exact."""
    if name in ("poll", "epoll_wait", "epoll_pwait"):
        milliseconds = signed(arguments[2 if name == "poll" else 3])
        return (True, milliseconds / 1000, False) if milliseconds >= 0 else (False, None, False)
    if name == "ioctl":
        return _ioctl_timeout(pid, arguments[1] & 0xFFFF, arguments[2])
    position = {
        "nanosleep": 0, "ppoll": 2, "clock_nanosleep": 2, "rt_sigtimedwait": 2,
        "futex": 3, "epoll_pwait2": 3, "select": 4, "pselect6": 4,
    }.get(name)  # fmt: skip
    address = 0 if position is None else arguments[position]
    if name == "io_uring_enter" and arguments[3] & _URING_EXTENDED_ARGUMENT:
        if not (pointer := memory.words(pid, arguments[4] + 16, 1)):
            return None, None, False
        (address,) = pointer
    if not address:
        return False, None, False
    data = memory.read(pid, address, 16)
    if not data:
        return True, None, False
    whole, fraction = struct.unpack("qq", data)
    seconds = whole + fraction / (1e6 if name == "select" else 1e9)
    clock = None
    if name == "futex" and arguments[1] & 127 != FUTEX_WAIT:
        realtime = arguments[1] & _FUTEX_REALTIME or arguments[1] & 127 == FUTEX_LOCK_PI
        clock = time.CLOCK_REALTIME if realtime else time.CLOCK_MONOTONIC
    elif name == "io_uring_enter" and arguments[3] & _URING_ABSOLUTE:
        clock = time.CLOCK_MONOTONIC
    elif name == "clock_nanosleep" and arguments[1] & 1:
        clock = signed(arguments[0])
    try:
        return (True, seconds, False) if clock is None else (True, seconds - time.clock_gettime(clock), True)
    except OSError:
        return True, None, False


def _ioctl_timeout(pid: int, request: int, argument: int) -> tuple[bool | None, float | None, bool]:
    if request == _KFD_WAIT_EVENTS:
        if data := memory.read(pid, argument + _KFD_TIMEOUT_AT, 4):
            milliseconds = int.from_bytes(data, "little")
            return (True, milliseconds / 1000, False) if milliseconds < _KFD_FOR_EVER else (False, None, False)
    elif request in _DRM_DEADLINE_AT:
        for due_ns in memory.words(pid, argument + _DRM_DEADLINE_AT[request], 1):
            return (True, due_ns / 1e9 - time.monotonic(), True) if due_ns < _DRM_FOR_EVER else (False, None, False)
    elif request not in _DRM_DRIVER_REQUESTS:
        return False, None, False
    return None, None, False
