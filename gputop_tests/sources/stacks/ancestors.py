"""Reads stacks where Yama lets only a process's ancestors do that, which is Ubuntu's default.

py-spy and our other tools are the monitor's children, so they are refused. The monitor is not, but a reader can crash
or block. So a few idle processes stand between it and the run, and read with pystack and its libdw. The outermost
does the work, and if that has to be killed, the next one is still an ancestor.

This module loads before the command starts.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from gputop_tests.sources.proc import own_code, procfs

COUNT = 4

_CAP_SYS_PTRACE = 19
# A reading that pauses nothing may outlast its caller's timeout, as on a crowded machine. After this long, its ancestor
# is killed.
_STUCK_S = 30.0


class _Ancestor:
    def __init__(self, line: socket.socket) -> None:
        self._line = line
        self._received = bytearray()
        self._pid: int | None = None
        # When the unanswered request was sent, if there is one.
        self.asked_at: float | None = None

    def ask(self, arguments: list[Any], until: float) -> None:
        self._pid = self._pid or int(self._read_line(until))
        self._line.sendall(json.dumps([own_code.search_path(), arguments]).encode() + b"\n")
        self.asked_at = time.monotonic()

    def answer(self, until: float) -> Any:
        line = self._read_line(until)
        self.asked_at = None
        return json.loads(line)

    def dismiss(self) -> None:
        """Let the ancestor go, killing it if it is busy. The kernel then detaches it, and its target runs on."""
        if self._pid and self.asked_at is not None:
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
        self._line.close()

    def _read_line(self, until: float) -> bytes:
        while (end := self._received.find(b"\n")) < 0:
            self._line.settimeout(max(until - time.monotonic(), 0.001))
            if not (more := self._line.recv(1 << 20)):
                self.asked_at = None
                raise ConnectionError("pystack crashed")
            self._received += more
        line, self._received = bytes(self._received[:end]), self._received[end + 1 :]
        return line


# Outermost first.
_ancestors: list[_Ancestor] = []
_turn = threading.Lock()


def are_needed() -> bool:
    if procfs.read("/proc/sys/kernel/yama/ptrace_scope").strip() != "1":
        return False
    capabilities = procfs.field(procfs.read_all("/proc/self/status"), "CapEff")
    return not int(capabilities or "0", 16) >> _CAP_SYS_PTRACE & 1


def can_read() -> bool:
    return find_spec("pystack") is not None


def stand_by() -> bool:
    """Whether any ancestors are left to ask."""
    return bool(_ancestors)


@contextlib.contextmanager
def above(program: list[str]) -> Iterator[list[str]]:
    """Yield the command to start in place of ``program``. Start it inside the block, and let it inherit descriptors."""
    if not (are_needed() and can_read()):
        yield program
        return
    ours, theirs = zip(*(socket.socketpair() for _ in range(COUNT)), strict=True)
    _ancestors[:] = map(_Ancestor, ours)
    try:
        for line in theirs:
            line.set_inheritable(True)
        script = os.path.join(os.path.dirname(__file__), "ancestor_main.py")
        yield [sys.executable, "-I", "-S", script, ",".join(str(line.fileno()) for line in theirs), *program]
    finally:
        for line in theirs:
            line.close()


def ask(arguments: list[Any], pauses: bool, timeout_s: float) -> Any:
    """What ``pystack_dump.reply`` gives for these arguments. Raises OSError."""
    until = time.monotonic() + timeout_s
    if not _turn.acquire(timeout=timeout_s):
        raise TimeoutError
    try:
        return _ask_outermost(arguments, pauses, until, timeout_s)
    finally:
        _turn.release()


def _ask_outermost(arguments: list[Any], pauses: bool, until: float, timeout_s: float) -> Any:
    if not _ancestors:
        raise PermissionError
    ancestor, longest_s = _ancestors[0], _STUCK_S
    try:
        if ancestor.asked_at is not None:
            # Discard the answer to an earlier request that timed out.
            ancestor.answer(until)
        ancestor.ask(arguments, until)
        longest_s = 0 if pauses else _STUCK_S
        return ancestor.answer(time.monotonic() + timeout_s)
    except OSError as error:
        busy_s = -1.0 if ancestor.asked_at is None else time.monotonic() - ancestor.asked_at
        if busy_s >= longest_s or not isinstance(error, TimeoutError):
            ancestor.dismiss()
            del _ancestors[:1]
        raise


@atexit.register
def dismiss() -> None:
    """Dismiss every ancestor, after giving a reading in progress a moment to release its target."""
    is_our_turn = _turn.acquire(timeout=0.5)
    while _ancestors:
        _ancestors.pop().dismiss()
    if is_our_turn:
        _turn.release()
