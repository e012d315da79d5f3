"""How close a worker and its run are to the limits that end in a misleading crash."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from gputop_tests.sources.proc import procfs

NEAR = 0.9
# Each limit's kind, the files with its value and its use, and how the lines of memory.stat begin.
_CGROUP_LIMITS = (
    ("memory-limit", "memory.max", "memory.current", ""),
    ("memory-limit", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ("process-limit", "pids.max", "pids.current", ""),
)


@dataclass(frozen=True, slots=True)
class Pressure:
    # file-limit, memory-limit, process-limit or shm-full.
    kind: str
    used: int
    limit: int


def open_files(pid: int) -> Pressure | None:
    if sys.platform != "linux":
        return None
    try:
        # Newer kernels give the count as the folder's size.
        count = os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))
        return Pressure("file-limit", count, resource.prlimit(pid, resource.RLIMIT_NOFILE)[0])
    except OSError:
        return None


class RunLimits:
    def __init__(self, pid: int, cgroups: str = "/sys/fs/cgroup") -> None:
        self._shm = f"/proc/{pid}/root/dev/shm"
        # Each limit's kind, its value, the file with its use, and the memory.stat line with what can be reclaimed.
        self._limits: list[tuple[str, int, str, str]] = []
        for line in procfs.read(f"/proc/{pid}/cgroup").splitlines():
            _, controller, path = line.split(":", 2)
            # An ancestor's limit binds too, and a container sees its own group as the root.
            for group in (path, *PurePath(path).parents):
                folder = f"{cgroups}/{controller}{group}"
                for kind, limit_file, use_file, prefix in _CGROUP_LIMITS:
                    limit = procfs.read(f"{folder}/{limit_file}").strip()
                    # The first version of cgroups writes "no limit" as a huge number.
                    if limit.isdecimal() and int(limit) < 2**60:
                        self._limits.append((kind, int(limit), f"{folder}/{use_file}", prefix))

    def read(self) -> Iterator[Pressure]:
        """Yield the limits on memory, processes and /dev/shm that the run has nearly reached."""
        for kind, limit, path, prefix in self._limits:
            used = int(procfs.read(path) or 0)
            if kind == "memory-limit" and used >= NEAR * limit:
                details = procfs.read_all(f"{os.path.dirname(path)}/memory.stat")
                used -= sum(map(int, re.findall(rf"^{prefix}(?:in)?active_file (\d+)", details, re.MULTILINE)))
            if used >= NEAR * limit:
                yield Pressure(kind, used, limit)
        with contextlib.suppress(OSError):
            shm = os.statvfs(self._shm)
            if shm.f_blocks and shm.f_blocks - shm.f_bavail >= NEAR * shm.f_blocks:
                yield Pressure("shm-full", (shm.f_blocks - shm.f_bavail) * shm.f_frsize, shm.f_blocks * shm.f_frsize)
