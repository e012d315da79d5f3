"""Without xdist, keeps a process for pytest's caller to wait on while the one that runs the tests is replaced.

The fork comes before any conftest is loaded. Each new child starts from that point with the same arguments, files
and limits, so a wrapper script sees one pytest, with pytest's own exit code, and none of its steps runs twice.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
import threading
from typing import NoReturn

from .access import prctl
from .channel import Channel
from .group_signal import GroupSignalDetector

_PR_SET_PDEATHSIG = 1
_FORWARDED = [getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "ABRT", "USR1", "USR2", "ALRM")]


def can_fork() -> bool:
    """A fork would lose threads, children and a debugger."""
    if sys.platform != "linux":
        # macOS system libraries that an embedding script has used may not survive a fork.
        return threading.active_count() == 1 and "pytest" in sys.argv[0]
    try:
        with open("/proc/self/status") as file:
            status = file.read()
    except OSError:
        return False
    if "\nThreads:\t1\n" not in status or "\nTracerPid:\t0\n" not in status:
        return False
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return True
    # Children that a shell left before its exec are nothing to pytest; an embedding script may wait for its own.
    return "pytest" in sys.argv[0]


def supervise(channel: Channel, journal: str) -> int | None:
    """Returns only in a child: the pid of the killed child that it replaces, if any."""
    parent, replaced = os.getpid(), None
    while True:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        try:
            child = os.fork()
        except OSError:
            if replaced:
                os._exit(1)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            raise
        if child == 0:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                os._exit(1)
            channel.pid = os.getpid()
            return replaced
        code = _wait(channel, child, mask)
        note = channel.ended(child)
        if note is None:
            channel.send("died", child, code)
        if note is None or note["test"] is None or not os.path.exists(journal):
            _exit_like(code)
        replaced = child


def _wait(channel: Channel, child: int, mask: set[int]) -> int:
    """The child's exit code, negative for a signal."""

    def forward(number: int, _frame: object) -> None:
        if not detector.saw_it_too():
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, number)

    def give_up(_number: int, _frame: object) -> None:
        if channel.ended(child):
            raise TimeoutError

    handlers = {number: signal.getsignal(number) for number in (*_FORWARDED, signal.SIGURG)}
    # The detector must start with these signals unblocked; any that come meanwhile are handled once it is there.
    early: list[int] = []
    for number in _FORWARDED:
        signal.signal(number, lambda number, _frame: early.append(number))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    detector = GroupSignalDetector()
    try:
        for number in _FORWARDED:
            signal.signal(number, forward)
        # The monitor's word that the child survived SIGKILL.
        signal.signal(signal.SIGURG, give_up)
        for number in early:
            forward(number, None)
        status = os.waitpid(child, 0)[1]
    except TimeoutError:
        return 1
    finally:
        detector.close()
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _exit_like(code: int) -> NoReturn:
    if code < 0:
        # The child's core dump is the one that matters.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)
