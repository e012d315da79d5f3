"""Which GPU device files a process has open. Reading the links in /proc asks nothing of a driver."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from gputop_tests.sources.gpus.files import read_text

MAX_DESCRIPTORS = 20_000
# Not anchored at the start: a process in a chroot shows its root's path before /dev.
_DEVICE = re.compile(
    r"/dev/(?:dri/|accel/)?(kfd|dxg|(?:renderD|card|nvidia|accel|mali)\d+|nvidiactl|nvidia-uvm|nvhost-gpu|nvgpu|kgsl-3d0)"
    r"(?:/[\w/-]+)?(?: \(deleted\))?$"
)
_FORKED_WITHOUT_EXEC = 0x40
# A link costs about 5 microseconds, so this keeps scanning near 0.2% of a core.
_LINKS_PER_S = 400


@dataclass(frozen=True, slots=True)
class Identity:
    name: str
    parent: int
    forked: bool
    started: str


def identify(pid: int) -> Identity | None:
    """None when there is no such process, or no /proc."""
    head, _, tail = read_text(f"/proc/{pid}/stat").rpartition(")")
    fields = tail.split()
    if len(fields) < 20:
        return None
    return Identity(head.partition("(")[2], int(fields[1]), bool(int(fields[6]) & _FORKED_WITHOUT_EXEC), fields[19])


@dataclass(slots=True)
class OpenFiles:
    # As (descriptor, node), like (7, "renderD128"). None when we may not look.
    files: tuple[tuple[int, str], ...] | None
    descriptors: int
    scanned_at: float
    asked_at: float


class DeviceFiles:
    """Scans the processes that are asked about, and less often the more descriptors they have in all."""

    def __init__(self, interval_s: float) -> None:
        self.known: dict[int, OpenFiles] = {}
        self._interval_s = interval_s
        self._period_s = 2 * interval_s
        self._now = 0.0

    def advance(self, now: float) -> None:
        self._now = now
        forget_before = now - max(5 * self._interval_s, 3.0)
        self.known = {pid: found for pid, found in self.known.items() if found.asked_at >= forget_before}
        affordable_s = sum(found.descriptors for found in self.known.values()) / _LINKS_PER_S
        self._period_s = min(max(2 * self._interval_s, affordable_s), 20 * self._interval_s)

    def of(self, pid: int) -> tuple[tuple[int, str], ...] | None:
        found = self.known.get(pid)
        # The pid spreads the scans of processes that started together over several ticks.
        if found is None or self._now - found.scanned_at >= self._period_s * (1 - pid % 16 / 40):
            found = self.known[pid] = self._scan(pid)
        found.asked_at = self._now
        return found.files

    def _scan(self, pid: int) -> OpenFiles:
        folder = f"/proc/{pid}/fd"
        files, names = [], []
        try:
            names = os.listdir(folder)[:MAX_DESCRIPTORS]
            for name in names:
                try:
                    target = os.readlink(f"{folder}/{name}")
                except FileNotFoundError:
                    continue
                if "/dev/" in target and (device := _DEVICE.search(target)):
                    files.append((int(name), device[1]))
        except PermissionError:
            # A zombie's folder belongs to root, but holds nothing.
            gone = read_text(f"/proc/{pid}/stat").rpartition(") ")[2][:1] in ("", "Z", "X")
            return OpenFiles(() if gone else None, 1, self._now, self._now)
        except OSError:
            pass
        return OpenFiles(tuple(files), len(names), self._now, self._now)
