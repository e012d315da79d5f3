"""Watches the system calls of one turn of a polling loop. Between turns, nothing shows what the loop is waiting for.

The tracing is done by a short-lived thread, whose exit releases the traced thread without interrupting it again.
A thread that is released as it enters a call would see that call fail with EINTR, so tracing never ends there.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import signal
import socket
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gputop_tests.sources.proc import memory, procfs, ptrace, side_threads
from gputop_tests.sources.waits import syscalls

_MARK_SYSCALLS, _SYSCALL_STOP = 1, signal.SIGTRAP | 0x80
# struct ptrace_syscall_info, of Linux 5.3, as a call is entered and as it is left.
_ENTRY, _EXIT = struct.Struct("24xQ6Q"), struct.Struct("24xq")
_TURN_S, _MAX_STOPS, _PATH_BYTES, _AT_CWD = 0.3, 1000, 4096, -100
_GRACE_S, _RELEASE_S = 0.05, 2.0
_SET_LOCK = (6, 37)

# Each row is a call's action, whether a folder's descriptor precedes its path, and its x86-64 and aarch64 numbers.
_CALLS = (
    ("open", False, 2, None), ("open", True, 257, 56), ("mkdir", False, 83, None), ("mkdir", True, 258, 34),
    ("stat", False, 4, None), ("stat", False, 6, None), ("stat", False, 21, None), ("stat", True, 262, 79),
    ("stat", True, 332, 291), ("stat", True, 269, 48), ("stat", True, 439, 439),
    ("flock", False, 73, 32), ("fcntl", False, 72, 25), ("connect", False, 42, 203),
)  # fmt: skip
_COLUMN = {"x86_64": 2, "aarch64": 3}.get(platform.machine())
_BY_NUMBER = {row[_COLUMN]: (row[0], row[1]) for row in _CALLS} if _COLUMN else {}


@dataclass(frozen=True, slots=True)
class Made:
    """One system call that the loop made."""

    # open, mkdir, stat, lock or connect.
    action: str
    # A full path, or an address.
    name: str
    errno: int = 0


def watch_turn(pid: int, tid: int, nap_s: float) -> list[Made]:
    """The calls that a thread makes when it wakes, which it is due to within ``nap_s``. Empty if it is not traced."""
    calls: list[Made] = []

    def trace() -> None:
        with contextlib.suppress(OSError):
            calls.extend(_trace(pid, tid, time.monotonic() + nap_s + _TURN_S))

    if tracer := side_threads.start("tracer", trace):
        tracer.join()
        # The join returns before the kernel's thread is gone, and until then nobody else may trace the other.
        while os.path.exists(f"/proc/self/task/{tracer.native_id}"):
            time.sleep(0.001)
    return calls


def _trace(pid: int, tid: int, give_up_at: float) -> Iterator[Made]:
    import ctypes

    info = ctypes.create_string_buffer(_ENTRY.size)
    # The thread may have moved on since it was last seen, to a call that a stop would cut short.
    while not syscalls.survives_a_stop(syscalls.of_thread(pid, tid)):
        if time.monotonic() > give_up_at:
            return
        time.sleep(0.001)
    if not _BY_NUMBER or not ptrace.interrupt(tid, _MARK_SYSCALLS):
        return
    entered, in_call, is_leaving = None, False, False
    for stops in itertools.count():
        status = _next_stop(tid, max(give_up_at, time.monotonic() + (_RELEASE_S if is_leaving else _GRACE_S)))
        if status is None and not (in_call or is_leaving):
            # It could enter a call just as it is released.
            is_leaving = True
            ptrace.request(ptrace.INTERRUPT, tid)
            continue
        if status is None or not os.WIFSTOPPED(status):
            return
        number, is_event = os.WSTOPSIG(status), bool(status >> 16)
        if is_event and number != signal.SIGTRAP:
            # Somebody else has stopped the process, and it must stay stopped.
            return
        at_call = number == _SYSCALL_STOP
        in_call = at_call and not in_call
        if at_call and ptrace.request(ptrace.GET_SYSCALL_INFO, tid, len(info), ctypes.addressof(info)):
            if in_call:
                call, *arguments = _ENTRY.unpack(info)
                entered = _describe(pid, call, arguments)
            elif entered:
                yield replace(entered, errno=max(0, -_EXIT.unpack_from(info)[0]))
        signal_to_pass = 0 if is_event or at_call else number
        is_over = not (in_call or signal_to_pass) and (stops >= _MAX_STOPS or time.monotonic() > give_up_at)
        if is_over or not at_call:
            ptrace.restart_failed_call(tid)
        if is_over:
            return
        ptrace.request(ptrace.SYSCALL, tid, data=signal_to_pass)


def _next_stop(tid: int, give_up_at: float) -> int | None:
    nap_s = 0.00005
    while (status := ptrace.next_stop(tid, block=False)) is None and time.monotonic() < give_up_at:
        time.sleep(nap_s)
        nap_s = min(2 * nap_s, 0.005)
    return status


def _describe(pid: int, number: int, arguments: list[int]) -> Made | None:
    action, has_folder = _BY_NUMBER.get(number, ("", False))
    fd = syscalls.signed(arguments[0])
    if action == "flock" or (action == "fcntl" and arguments[1] in _SET_LOCK):
        return Made("lock", procfs.link(f"/proc/{pid}/fd/{fd}"))
    if action == "connect":
        address = _address(pid, memory.read(pid, arguments[1], min(arguments[2], 128)))
        return Made(action, address) if address else None
    if action in ("open", "mkdir", "stat") and (path := _text(pid, arguments[has_folder])):
        return Made(action, _full_path(pid, path, fd if has_folder else _AT_CWD))
    return None


def _full_path(pid: int, path: str, folder_fd: int = _AT_CWD) -> str:
    folder = procfs.link(f"/proc/{pid}/cwd" if folder_fd == _AT_CWD else f"/proc/{pid}/fd/{folder_fd}")
    return os.path.normpath(os.path.join(folder, path))


def _text(pid: int, address: int) -> str:
    with contextlib.suppress(*memory.UNREADABLE), contextlib.closing(memory.Memory(pid)) as theirs:
        return os.fsdecode(theirs.string(address, _PATH_BYTES))
    return ""


def _address(pid: int, packed: bytes) -> str:
    family, port = struct.unpack("H", packed[:2].ljust(2))[0], int.from_bytes(packed[2:4], "big")
    if family == socket.AF_INET and len(packed) >= 8 and port:
        return f"{socket.inet_ntop(family, packed[4:8])}:{port}"
    if family == socket.AF_INET6 and len(packed) >= 24 and port:
        return f"[{socket.inet_ntop(family, packed[8:24])}]:{port}"
    path = os.fsdecode(packed[2:].partition(b"\0")[0])
    return _full_path(pid, path) if family == socket.AF_UNIX and path else ""
