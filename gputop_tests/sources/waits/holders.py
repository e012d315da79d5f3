"""Who, on the whole machine, has a pipe, socket, lock or mapping open. Scans are shared between workers."""

from __future__ import annotations

import os
import stat
import threading
import time
from collections import defaultdict

from gputop_tests.sources import procfs
from gputop_tests.sources.waits.sockets import Socket, read_sockets

_FRESH_S, _STALE_S = 0.2, 10.0


class Holders:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: dict[str, list[tuple[int, int]]] = {}
        self._files_at = -_STALE_S
        self._sockets: dict[int, Socket] = {}
        self._sockets_at = -_STALE_S

    def socket(self, inode: int) -> Socket | None:
        with self._lock:
            if time.monotonic() - self._sockets_at > _FRESH_S:
                self._sockets, self._sockets_at = read_sockets(), time.monotonic()
            return self._sockets.get(inode)

    def of_file(self, target: str) -> list[tuple[int, int]]:
        """Each (pid, descriptor) whose /proc link reads ``target``."""
        entries = self._scan(_STALE_S).get(target, [])
        if not entries or any(procfs.link(f"/proc/{pid}/fd/{fd}") != target for pid, fd in entries):
            entries = self._scan(_FRESH_S).get(target, [])
        return entries

    def of_pipe_end(self, target: str, writers: bool) -> tuple[int, ...]:
        wanted = stat.S_IWUSR if writers else stat.S_IRUSR
        return _distinct([pid for pid, fd in self.of_file(target) if _link_mode(pid, fd) & wanted])

    def of_socket(self, inode: int) -> tuple[int, ...]:
        return _distinct([pid for pid, _ in self.of_file(f"socket:[{inode}]")])

    def of_lock(self, pid: int, fd: int) -> tuple[int, ...]:
        """/proc/locks names the process that took a lock, which may be gone; fdinfo shows who holds it now."""
        try:
            inode = os.stat(f"/proc/{pid}/fd/{fd}").st_ino
        except OSError:
            return ()
        # A holder may know the file by another path, as in another container.
        name = os.path.basename(procfs.link(f"/proc/{pid}/fd/{fd}"))
        files = self._scan(_FRESH_S)
        candidates = [entry for target, entries in files.items() if target.endswith(name) for entry in entries]
        locks = {entry: procfs.field(procfs.read("/proc/{}/fdinfo/{}".format(*entry)), "lock") for entry in candidates}
        return _distinct([holder for (holder, _), lock in locks.items() if f":{inode} " in lock])

    def of_mapping(self, device_and_inode: str) -> tuple[int, ...]:
        pids = procfs.listing("/proc")
        return tuple(pid for pid in pids if f" {device_and_inode} " in procfs.read_all(f"/proc/{pid}/maps"))

    def lock_files(self) -> dict[str, tuple[int, ...]]:
        """The open files that are named like locks."""
        return {
            target: _distinct([pid for pid, _ in entries])
            for target, entries in self._scan(_FRESH_S).items()
            if target.startswith("/") and any(word in os.path.basename(target).lower() for word in ("lock", ".lck"))
        }

    def _scan(self, max_age_s: float) -> dict[str, list[tuple[int, int]]]:
        with self._lock:
            if time.monotonic() - self._files_at > max_age_s:
                files = defaultdict(list)
                for pid in procfs.listing("/proc"):
                    for fd, target in procfs.open_files(pid).items():
                        files[target].append((pid, fd))
                self._files, self._files_at = dict(files), time.monotonic()
            return self._files


def _link_mode(pid: int, fd: int) -> int:
    """The link's permissions show how the file was opened."""
    try:
        return os.lstat(f"/proc/{pid}/fd/{fd}").st_mode
    except OSError:
        return 0


def _distinct(pids: list[int]) -> tuple[int, ...]:
    return tuple(sorted(set(pids)))
