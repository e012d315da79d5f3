"""One process's running totals."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Container
from typing import NamedTuple

import psutil

from gputop_tests.model.processes import Usage
from gputop_tests.sources.proc import procfs

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Counters(NamedTuple):
    name: str
    parent: int
    rss_bytes: int
    cpu_s: float
    # Children too brief to be seen show only here.
    reaped_cpu_s: float
    io_bytes: int = 0
    io_calls: int = 0
    disk_read_bytes: int = 0
    started: str = ""
    # The page faults of reaped children, kept only because the figure changes whenever a child is reaped.
    reaped_faults: str = ""

    @property
    def total_cpu_s(self) -> float:
        return self.cpu_s + self.reaped_cpu_s

    def since(self, before: Counters, counted_cpu_s: float) -> Usage:
        """The usage since ``before``.

        ``counted_cpu_s`` is what dead children were already seen to use while they lived.
        """
        cpu_s = self.cpu_s - before.cpu_s + max(0.0, self.reaped_cpu_s - before.reaped_cpu_s - counted_cpu_s)
        if self.reaped_faults != before.reaped_faults:
            # A reaped child's reads are added to its parent's, and merely loading a program reads plenty.
            return Usage(cpu_s)
        return Usage(
            cpu_s,
            max(0, self.io_bytes - before.io_bytes),
            max(0, self.io_calls - before.io_calls),
            max(0, self.disk_read_bytes - before.disk_read_bytes),
        )

    def age_s(self) -> float | None:
        return procfs.age_s(self.started) if self.started else None


class Pulses:
    """Keeps a file open for each thread that is asked about, since opening it costs far more than reading it."""

    def __init__(self, living: Container[int]) -> None:
        self._living = living
        self._files: dict[tuple[int, int], int] = {}

    def read(self, pid: int, tid: int) -> object:
        """A value that changes whenever the thread runs, or None if the kernel does not tell."""
        try:
            if (pid, tid) not in self._files:
                self.close(keep=self._living)
                self._files[pid, tid] = os.open(f"/proc/{pid}/task/{tid}/schedstat", os.O_RDONLY)
            times = os.pread(self._files[pid, tid], 128, 0)
        except OSError:
            if (pid, tid) in self._files:
                os.close(self._files.pop((pid, tid)))
            return None
        return None if times[:1] in b"0" else times

    def close(self, keep: Container[int] = ()) -> None:
        for pid, tid in [each for each in self._files if each[0] not in keep]:
            os.close(self._files.pop((pid, tid)))


def cpu_clock_s(pid: int) -> float | None:
    """A Linux process's CPU time to the nanosecond. While it stands still, nothing in the process has changed."""
    try:
        return time.clock_gettime((~pid << 3) | 2) if sys.platform == "linux" else None
    except OSError:
        return None


def cpu_time_s(pid: int) -> float | None:
    """A process's CPU time on any system, as exactly as it can be read."""
    with contextlib.suppress(psutil.Error, OSError):
        return cpu_clock_s(pid) or float(sum(psutil.Process(pid).cpu_times()[:2]))
    return None


def read_counters(process: psutil.Process, before: Counters | None) -> Counters | None:
    """Read the process's counters. Returns ``before`` itself if it has not run since, and None if it is gone."""
    cpu_s = cpu_clock_s(process.pid)
    if cpu_s is None:
        return _read_with_psutil(process)
    if before and 0 < cpu_s == before.cpu_s:
        return before
    # psutil takes five times as long over this, which matters with hundreds of workers.
    fields = procfs.stat(f"/proc/{process.pid}")
    if not fields or (before and before.started and fields[procfs.STARTED] != before.started):
        return None
    if fields[procfs.STATE] in "ZX" and int(fields[procfs.THREADS]) <= 1:
        return None
    io = [int(count) for count in procfs.read(f"/proc/{process.pid}/io").split()[1:10:2]] or [0] * 5
    return Counters(
        fields[procfs.NAME],
        int(fields[procfs.PARENT]),
        int(fields[procfs.RSS_PAGES]) * _PAGE_BYTES,
        cpu_s,
        (int(fields[procfs.REAPED_USER]) + int(fields[procfs.REAPED_SYSTEM])) / procfs.TICKS_PER_S,
        io[0] + io[1],
        io[2] + io[3],
        io[4],
        fields[procfs.STARTED],
        fields[procfs.REAPED_FAULTS],
    )


def _read_with_psutil(process: psutil.Process) -> Counters | None:
    try:
        with process.oneshot():
            if process.status() == psutil.STATUS_ZOMBIE or not process.is_running():
                return None
            counters = Counters(process.name(), process.ppid(), 0, 0.0, 0.0)
            with contextlib.suppress(psutil.AccessDenied):
                cpu = process.cpu_times()
                counters = counters._replace(
                    rss_bytes=process.memory_info().rss,
                    cpu_s=cpu.user + cpu.system,
                    reaped_cpu_s=cpu.children_user + cpu.children_system,
                )
            return counters
    except psutil.Error:
        return None
