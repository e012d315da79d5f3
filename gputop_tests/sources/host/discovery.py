"""Finds the test runs on this machine, and the run that a pid belongs to."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import psutil

from gputop_tests.logformats import command_lines
from gputop_tests.model.errors import UserError
from gputop_tests.sources.proc import procfs, side_threads
from gputop_tests.sources.proc.live_environment import LiveEnvironment
from gputop_tests.sources.runners.lit import is_lit

_MONITOR = ("gputop-tests", "gputop_tests")
_JULIA_TESTS = re.compile(r"runtests\.jl|Pkg\.test|julia-runtest")
# A process is looked at again after this share of its age: a young one may yet call exec, or pytest.main.
_AGAIN_SHARE, _AGAIN_AT_MOST_S = 0.5, 20.0
_STUCK_S = 1.0


@dataclass(frozen=True)
class Found:
    """The process at the top of a run."""

    handle: psutil.Process
    command: tuple[str, ...]
    cwd: str
    # Unix seconds.
    started: float

    @property
    def pid(self) -> int:
        return int(self.handle.pid)

    def is_alive(self) -> bool:
        return _is_alive(self.handle)


def run_of(pid: int, climb: bool = True) -> Found:
    """The run at ``pid``, or with ``climb``, at a worker's controller. Raises UserError if it cannot be watched."""
    try:
        handle = psutil.Process(pid)
        if not _is_alive(handle):
            raise UserError(f"Process {pid} has ended; only its exit code is left, for its parent to collect.")
        _check(handle)
        if climb and (parent := handle.parent()) and _works_for(handle, parent) and parent.pid not in our_line():
            handle = parent
        return _found(handle)
    except psutil.AccessDenied:
        raise UserError(f"Process {pid} is not yours to read. Run this as its user, or with sudo.") from None
    except (psutil.Error, ValueError, OverflowError):
        raise UserError(
            f"There is no process {pid}: it has ended, or the number comes from inside a container. "
            "With no PID, gputop-tests finds the test runs on this machine."
        ) from None


def has_runner(run: Found) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(_is_runner(each, _command(each)) for each in (run.handle, *run.handle.children(recursive=True)))
    return False


def contains(run: Found, pids: Collection[int]) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(pids) and any(each.pid in pids for each in run.handle.children(recursive=True))
    return False


def is_monitor(command: Sequence[str]) -> bool:
    return command_lines.python_program(command) in _MONITOR


def our_line() -> set[int]:
    """This process and its ancestors."""
    line = {os.getpid()}
    with contextlib.suppress(psutil.Error):
        line |= {each.pid for each in psutil.Process().parents()}
    return line


class Discovery:
    """Finds test runs by repeated scans, which examine new processes at once and older ones less often."""

    def __init__(self) -> None:
        self._ours = our_line()
        self._due: dict[int, float] = {}
        self._runners: dict[int, Found] = {}
        # Test runs of other users, from the last scan.
        self.unreadable: list[int] = []

    def scan(self, also: Collection[int] = ()) -> list[Found]:
        """The readable top-level runs. ``also`` are pids that are known to be runs, whatever their commands."""
        now, pids = time.monotonic(), set(psutil.pids()) - self._ours
        for pid in self._due.copy().keys() - pids:
            del self._due[pid]
        for pid in [pid for pid, run in self._runners.copy().items() if not run.is_alive()]:
            del self._runners[pid]
        due = {pid for pid in pids if self._due.get(pid, now) <= now}
        due |= {pid for pid in pids.intersection(also) if self._due.get(pid) != math.inf}
        self._look_at_all(deque(sorted(due - self._runners.keys())), also)
        runners, runs, unreadable = self._runners.copy(), [], []
        for pid, run in runners.items():
            with contextlib.suppress(psutil.Error, OSError):
                if runners.keys().isdisjoint(each.pid for each in run.handle.parents()):
                    if _is_readable(run.handle):
                        runs.append(run)
                    else:
                        unreadable.append(pid)
        self.unreadable = unreadable
        return runs

    def _look_at_all(self, pids: deque[int], also: Collection[int]) -> None:
        """Examine the processes on a thread, and start another thread whenever one gets stuck.

        Even reading a command line blocks while a wedged driver holds the process.
        """

        def look() -> None:
            with contextlib.suppress(IndexError):
                while True:
                    pid = pids.popleft()
                    self._due[pid] = math.inf
                    again_s = _AGAIN_AT_MOST_S
                    with contextlib.suppress(psutil.Error, OSError):
                        again_s = min(again_s, _AGAIN_SHARE * self._look(pid, pid in also))
                        if run := self._runners.get(pid):
                            pids.extend(self._above(run))
                    self._due[pid] = time.monotonic() + again_s

        while pids and (thread := side_threads.start("discovery", look)):
            left = -1
            while thread.is_alive() and left != len(pids):
                left = len(pids)
                thread.join(_STUCK_S)

    def _above(self, run: Found) -> list[int]:
        """A new runner's ancestors are due at once: an old shell may just have become the pytest that it works for."""
        pids = {each.pid for each in run.handle.parents()} - self._ours - self._runners.keys()
        return [pid for pid in pids if self._due.get(pid) != math.inf]

    def _look(self, pid: int, is_run: bool) -> float:
        """Record the process if it is a runner. Return its age, less the second by which psutil can overstate it."""
        if _is_kernel_thread(pid):
            return math.inf
        handle = psutil.Process(pid)
        if is_run or _is_runner(handle, _command(handle)):
            self._runners[pid] = _found(handle)
        return float(time.time() - handle.create_time() - 1)


def _is_runner(handle: psutil.Process, command: Sequence[str]) -> bool:
    program, script = os.path.basename(command[0]) if command else "", command_lines.python_program(command)
    if is_monitor(command):
        return False
    if command_lines.is_pytest(command) or script == "unittest" or program == "ctest" or is_lit(command):
        return True
    if program == "julia":
        return any(map(_JULIA_TESTS.search, command))
    if command_lines.is_python(command):
        # A script that calls pytest.main, or a worker whose controller is gone.
        variables = LiveEnvironment(handle.pid).read(inherited=False) or {}
        return not variables.keys().isdisjoint(("PYTEST_VERSION", "PYTEST_CURRENT_TEST"))
    # A wrapper may carry the same arguments, and stands for the run just as well.
    return any(word.startswith("--gtest_") for word in command[1:])


def _works_for(handle: psutil.Process, parent: psutil.Process) -> bool:
    command, above = _command(handle), _command(parent)
    if not above or not _is_readable(parent):
        return False
    if command_lines.is_xdist_worker(command):
        return command_lines.is_python(above)
    if is_lit(above):
        return True
    program = os.path.basename(above[0])
    return program == "ctest" or (program == "julia" and any(word.startswith("--worker") for word in command))


def _check(handle: psutil.Process) -> None:
    pid = handle.pid
    if _is_kernel_thread(pid):
        raise UserError(f"Process {pid} ({handle.name()}) is a kernel thread, not a test run.")
    # In a container, pid 1 may well be pytest itself.
    if pid == 1 and not _is_runner(handle, _command(handle)):
        raise UserError("Process 1 is the system's init, not a test run. With no PID, gputop-tests finds the runs.")
    if pid in our_line():
        raise UserError(f"Process {pid} ({handle.name()}) started this monitor, which cannot watch itself.")
    if not _is_readable(handle):
        owner = handle.username()
        raise UserError(
            f"Process {pid} is not yours to read: it belongs to {owner}. Run this as {owner}, or with sudo."
        )
    leader = procfs.field(procfs.read(f"/proc/{pid}/status"), "Tgid")
    if leader and int(leader) != pid:
        raise UserError(f"{pid} is a thread of process {leader}. Give that number instead.")


def _found(handle: psutil.Process) -> Found:
    cwd = ""
    with contextlib.suppress(psutil.AccessDenied, OSError):
        cwd = handle.cwd()
    return Found(handle, _command(handle) or (handle.name(),), cwd, handle.create_time())


def _command(handle: psutil.Process) -> tuple[str, ...]:
    try:
        return tuple(handle.cmdline())
    except (psutil.Error, OSError):
        return ()


def _is_alive(handle: psutil.Process) -> bool:
    try:
        return bool(handle.is_running() and (handle.status() != psutil.STATUS_ZOMBIE or handle.num_threads() > 1))
    except psutil.Error:
        return False


def _is_readable(handle: psutil.Process) -> bool:
    return os.geteuid() in (0, handle.uids().real)


def _is_kernel_thread(pid: int) -> bool:
    if sys.platform != "linux":
        return pid == 0
    fields = procfs.stat(f"/proc/{pid}")
    return bool(fields) and procfs.is_kernel_thread(fields)
