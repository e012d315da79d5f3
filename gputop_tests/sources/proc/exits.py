"""How a process ended, for one that is not our child."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from dataclasses import dataclass

from gputop_tests.sources.proc import procfs, ptrace

# From linux/pidfd.h. Since Linux 6.15, struct pidfd_info has the status of a process that has been reaped.
_GET_INFO, _INFO_EXIT, _INFO = 0xC040FF0B, 8, struct.Struct("Q52xi")
_MAX_HANDLES = 128


@dataclass(frozen=True, slots=True)
class Exit:
    pid: int
    name: str
    # The exit code, or minus the signal.
    code: int
    # The processes that it descends from, the nearest first.
    ancestors: tuple[int, ...]
    # Unix times. It was noticed up to a tick after it ended.
    started_at: float
    noticed_at: float


class ExitCodes:
    """Keeps a pidfd for each of the newest processes, which gives its exit status even after it has been reaped."""

    def __init__(self) -> None:
        self._handles: dict[int, int] = {}

    def __del__(self) -> None:
        for handle in self._handles.values():
            os.close(handle)

    def follow(self, pid: int) -> None:
        if pid not in self._handles:
            with contextlib.suppress(OSError, ImportError):
                self._handles[pid] = ptrace.open_pidfd(pid)
        if len(self._handles) > _MAX_HANDLES:
            os.close(self._handles.pop(next(iter(self._handles))))

    def take(self, pid: int) -> int | None:
        """Stop following the process, and return its exit code or minus its signal; None if that is not known."""
        status = zombie_status(pid)
        if (handle := self._handles.pop(pid, None)) is not None:
            with contextlib.suppress(OSError):
                mask, reaped = _INFO.unpack(fcntl.ioctl(handle, _GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
                status = reaped if mask & _INFO_EXIT else status
            os.close(handle)
        return None if status is None else -os.WTERMSIG(status) or os.WEXITSTATUS(status)


def zombie_status(pid: int) -> int | None:
    fields = procfs.stat(f"/proc/{pid}")
    return int(fields[procfs.EXIT_CODE]) if len(fields) > procfs.EXIT_CODE and fields[procfs.STATE] == "Z" else None
