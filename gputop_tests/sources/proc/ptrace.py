"""The system calls on another process that Python does not offer. ctypes is loaded only when one is first made."""

from __future__ import annotations

import errno
import os
import platform
import sys
from functools import cache
from typing import Any

DETACH, SYSCALL, GET_REGISTERS, INTERRUPT, GET_SYSCALL_INFO = 17, 24, 0x4204, 0x4207, 0x420E
_SEIZE, _ANY_THREAD = 0x4206, 0x40000000
_PIDFD_OPEN = 434
_TGKILL = {"x86_64": 234, "aarch64": 131}.get(platform.machine()) if sys.platform == "linux" else None
# On aarch64 the kernel has decided against a restart by the time the thread stops.
CAN_RESTART_CALLS = platform.machine() == "x86_64"
_PEEK, _POKE, _RESULT_AT, _CALL_AT, _RESTART_UNLESS_HANDLED = 3, 6, 80, 120, 514
# These fail with EINTR after a stop, having done nothing: reads and writes of a socket that has a timeout, accept,
# semop, sigtimedwait and the epoll waits.
_RESTARTABLE = (0, 1, 19, 20, 43, 44, 45, 46, 47, 65, 128, 220, 232, 281, 288, 441)


def call(function: str, *arguments: int) -> int:
    """Call a function of the C library with numbers and addresses. The result is negative if it failed."""
    import ctypes

    return int(getattr(_libc(), function)(*map(ctypes.c_long, arguments)))


def open_pidfd(pid: int) -> int:
    """Like os.pidfd_open, which conda's Python lacks."""
    if sys.platform != "linux" or (fd := call("syscall", _PIDFD_OPEN, pid, 0)) < 0:
        raise OSError(f"no pidfd for pid {pid}")
    return fd


def signal_main_thread(pid: int, number: int) -> bool:
    return _TGKILL is not None and call("syscall", _TGKILL, pid, pid, number) == 0


def request(number: int, tid: int, address: int = 0, data: int = 0) -> bool:
    return call("ptrace", number, tid, address, data) >= 0


def interrupt(tid: int, options: int = 0) -> bool:
    """Start to trace a thread and ask it to stop. No signal is involved, so it runs on if the monitor dies."""
    return request(_SEIZE, tid, data=options) and request(INTERRUPT, tid)


def next_stop(tid: int, block: bool = True) -> int | None:
    """The wait status of the traced thread's next stop or of its exit, or None if there is none yet."""
    stopped, status = os.waitpid(tid, _ANY_THREAD | (0 if block else os.WNOHANG))
    return status if stopped else None


def restart_failed_call(tid: int) -> None:
    """If our stop has made the thread's system call fail, have the kernel make it again, as it does most calls.

    A signal that the program ignores does the same while it is traced. The call still fails if a handler runs.
    """
    number, result = (call("ptrace", _PEEK, tid, place, 0) for place in (_CALL_AT, _RESULT_AT))
    if CAN_RESTART_CALLS and number in _RESTARTABLE and result == -errno.EINTR:
        request(_POKE, tid, _RESULT_AT, -_RESTART_UNLESS_HANDLED)


@cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)
