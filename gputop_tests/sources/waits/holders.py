"""Who, on the whole machine, has a pipe, socket, lock or mapping open. Scans are shared between workers."""

from __future__ import annotations

import os
import re
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable

from gputop_tests.sources.proc import procfs
from gputop_tests.sources.waits.sockets import Socket, read_sockets

_FRESH_S, _STALE_S = 0.2, 10.0
_SECONDS_PER_HOLDER, _MAX_ANSWERS = 0.005, 10_000
# A "block" or a "clock" is no lock.
_LOCK_NAME = re.compile(r"(?<![bc])lock|\.lck\b", re.IGNORECASE)


class Holders:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: dict[str, list[tuple[int, int]]] = {}
        self._files_at, self._scan_took_s = -_STALE_S, 0.0
        self._oldest_at = 0.0
        self._sockets: dict[int, Socket] = {}
        self._sockets_at = -_STALE_S
        self._answers: dict[Hashable, tuple[float, tuple[int, ...]]] = {}

    def distrust(self, older_than_s: float) -> None:
        """Answer no more from a scan that began this long ago, however slow the next may be."""
        self._oldest_at = max(self._oldest_at, time.monotonic() - older_than_s)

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

    def of_end(self, target: str, writers: bool) -> tuple[int, ...]:
        """The processes that have a pipe or file open for writing, or else those that have it open for reading."""
        wanted = stat.S_IWUSR if writers else stat.S_IRUSR
        return self._shared(
            (target, writers), lambda: [pid for pid, fd in self.of_file(target) if _link_mode(pid, fd) & wanted]
        )

    def of_socket(self, inode: int) -> tuple[int, ...]:
        return self._shared(inode, lambda: [pid for pid, _ in self.of_file(f"socket:[{inode}]")])

    def of_lock(self, pid: int, fd: int) -> tuple[int, ...]:
        """The holders of this file's lock, from fdinfo. /proc/locks names only its taker, which may be gone."""
        try:
            inode = os.stat(f"/proc/{pid}/fd/{fd}").st_ino
        except OSError:
            return ()
        return self.of_locked_file(os.path.basename(procfs.link(f"/proc/{pid}/fd/{fd}")), inode)

    def of_locked_file(self, name: str, inode: int) -> tuple[int, ...]:
        """The lock's holders, found by base name and inode, because another container may use another path."""
        return self._shared((name, inode), lambda: self._lockers(name, inode))

    def _lockers(self, name: str, inode: int) -> list[int]:
        files = self._scan(_FRESH_S)
        candidates = [entry for target, entries in files.items() if target.endswith(name) for entry in entries]
        locks = {entry: procfs.field(procfs.read("/proc/{}/fdinfo/{}".format(*entry)), "lock") for entry in candidates}
        return [holder for (holder, _), lock in locks.items() if f":{inode} " in lock]

    def of_mapping(self, device_and_inode: str) -> tuple[int, ...]:
        def find() -> list[int]:
            pids = procfs.listing("/proc")
            return [pid for pid in pids if f" {device_and_inode} " in procfs.read_all(f"/proc/{pid}/maps")]

        return self._shared(device_and_inode, find)

    def lock_files(self) -> dict[str, tuple[int, ...]]:
        """The open files that are named like locks."""
        return {
            target: _distinct([pid for pid, _ in entries])
            for target, entries in self._scan(_FRESH_S).items()
            if target.startswith("/") and is_named_like_a_lock(target)
        }

    def _shared(self, question: Hashable, find: Callable[[], list[int]]) -> tuple[int, ...]:
        """Cache an answer, since a pool's processes all ask the same. The more pids it has, the longer it is kept."""
        began = time.monotonic()
        good_until, answer = self._answers.get(question, (0.0, ()))
        if began > good_until:
            answer = _distinct(find())
            if len(self._answers) > _MAX_ANSWERS:
                self._answers = {}
            self._answers[question] = time.monotonic() + min(len(answer) * _SECONDS_PER_HOLDER, _STALE_S), answer
        return answer

    def _scan(self, max_age_s: float) -> dict[str, list[tuple[int, int]]]:
        with self._lock:
            # A slow scan is kept for longer, or the next would be due as soon as it was done.
            is_due = time.monotonic() - self._files_at > max(max_age_s, 5 * self._scan_took_s)
            if is_due or self._files_at - self._scan_took_s < self._oldest_at:
                began = time.monotonic()
                files = defaultdict(list)
                for pid in procfs.listing("/proc"):
                    for fd, target in procfs.open_files(pid).items():
                        files[target].append((pid, fd))
                self._files, self._files_at = dict(files), time.monotonic()
                self._scan_took_s = self._files_at - began
            return self._files


def is_named_like_a_lock(path: str) -> bool:
    return bool(_LOCK_NAME.search(os.path.basename(path)))


def _link_mode(pid: int, fd: int) -> int:
    """The mode of a descriptor's /proc link, which shows whether the file is open for reading or writing."""
    try:
        return os.lstat(f"/proc/{pid}/fd/{fd}").st_mode
    except OSError:
        return 0


def _distinct(pids: list[int]) -> tuple[int, ...]:
    return tuple(sorted(set(pids)))
