"""Timers that end a wait although its system call was given no timeout."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import struct
from collections.abc import Iterable, Iterator

from gputop_tests.model.processes import Call
from gputop_tests.sources.proc import procfs, ptrace

_PIDFD_GETFD = 438
_SOCKET_TIMEOUTS = {Call.READ: socket.SO_RCVTIMEO, Call.ACCEPT: socket.SO_RCVTIMEO, Call.WRITE: socket.SO_SNDTIMEO}
_TIMEVAL = struct.Struct("ll")
_TIMEOUT_PROGRAM = "timeout"
# timeout [OPTION]... DURATION COMMAND, where -k and -s take a value.
_TIMEOUT_COMMAND = re.compile(
    r"(?:[^\0]*/)?timeout\0(?:(?:-[a-z]*[ks]|--kill-after|--signal)\0[^\0]+\0|-[^\0]*\0)*(\d*\.?\d+)([smhd]?)\0"
)
_KILL_AFTER = re.compile(r"\0(-[a-z]*k|--kill-after)")
_WALL_CLOCK_TIMER = re.compile(r"^ClockID: [017]$", re.MULTILINE)
_UNITS_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def times_left_s(pid: int, call: Call, files: Iterable[tuple[int, bool, str]]) -> Iterator[float | None]:
    """For each timerfd, socket timeout or timeout(1) that can end the wait, the longest until it does.

    That is 0 for one that is not set, and None for one that cannot be read. ``files`` are those that the wait is on, as
    (descriptor, writing, target).
    """
    if call in (Call.SIGNAL, Call.CHILD):
        yield _of_timeout_command(pid)
    for fd, _, target in files:
        if "timerfd" in target:
            yield _of_timerfd(pid, fd)
        elif target.startswith("socket:[") and call in _SOCKET_TIMEOUTS:
            yield _of_socket(pid, fd, _SOCKET_TIMEOUTS[call])


def can_read_socket_timeouts() -> bool:
    with socket.socket(socket.AF_UNIX) as ours:
        return _of_socket(os.getpid(), ours.fileno(), socket.SO_RCVTIMEO) is not None


def may_have_timer(pid: int, stat: list[str], is_worker: bool) -> bool:
    """Whether the process has a wall-clock POSIX timer or handles SIGALRM. When either is due cannot be seen."""
    if stat[procfs.NAME] == _TIMEOUT_PROGRAM:
        # ``times_left_s`` works out when timeout(1) is due.
        return False
    if _WALL_CLOCK_TIMER.search(procfs.read(f"/proc/{pid}/timers")):
        return True
    # A worker's handler is pytest-timeout's, and a fork inherits a handler without its alarm.
    if is_worker or procfs.is_fork(stat):
        return False
    # bash and Go catch every signal.
    return procfs.caught_signals(pid) & {signal.SIGALRM, signal.SIGVTALRM} == {signal.SIGALRM}


def timeout_in(command_line: str) -> float | None:
    """The duration that was given to timeout(1). The words of ``command_line`` end in NULs."""
    found = _TIMEOUT_COMMAND.match(command_line)
    return float(found[1]) * _UNITS_S[found[2]] if found else None


def _of_timeout_command(pid: int) -> float | None:
    """The time until a timeout(1) process fires, from its arguments and age, since /proc does not give it."""
    fields = procfs.stat(f"/proc/{pid}")
    if fields[:1] != [_TIMEOUT_PROGRAM]:
        return 0
    command_line = procfs.read(f"/proc/{pid}/cmdline")
    if not (duration_s := timeout_in(command_line)):
        return duration_s
    left_s = duration_s + 1 - procfs.age_s(fields[procfs.STARTED])
    # Once it has fired, a command that ignores the signal is waited for without end, or until --kill-after.
    return left_s if left_s > 0 else None if _KILL_AFTER.search(command_line) else 0


def _of_timerfd(pid: int, fd: int) -> float | None:
    parts = re.findall(r"\d+", procfs.field(procfs.read(f"/proc/{pid}/fdinfo/{fd}"), "it_value"))
    return int(parts[0]) + int(parts[1]) / 1e9 if len(parts) == 2 else None


def _of_socket(pid: int, fd: int, option: int) -> float | None:
    """A socket's timeout, read from a copy of its descriptor. That needs no pause.

    It needs Linux 5.6 and ptrace, and Docker refuses it without CAP_SYS_PTRACE even though it allows ptrace itself.
    """
    with contextlib.suppress(OSError, ImportError), contextlib.ExitStack() as cleanup:
        import ctypes

        cleanup.callback(os.close, process := ptrace.open_pidfd(pid))
        if (copy := ptrace.call("syscall", _PIDFD_GETFD, process, fd, 0)) >= 0:
            cleanup.callback(os.close, copy)
            # A socket object could change the flags that it shares with the original.
            value, size = ctypes.create_string_buffer(_TIMEVAL.size), ctypes.c_int(_TIMEVAL.size)
            if not ptrace.call("getsockopt", copy, socket.SOL_SOCKET, option, *map(ctypes.addressof, (value, size))):
                seconds, microseconds = _TIMEVAL.unpack(value.raw)
                return float(seconds + microseconds / 1e6)
    return None
