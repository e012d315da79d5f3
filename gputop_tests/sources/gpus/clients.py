"""Who uses the GPUs: the device files that a process has open, and the drivers' clients.

Reading the links in /proc asks nothing of a driver. In a container a driver gives the host's pids, which name nobody.
"""

from __future__ import annotations

import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import psutil

from gputop_tests.model.text import one_line
from gputop_tests.sources.gpus.readings import Client, Device
from gputop_tests.sources.proc import procfs

MAX_DESCRIPTORS = 20_000
# Not anchored at the start: a process in a chroot shows its root's path before /dev.
_DEVICE = re.compile(
    r"/dev/(?:dri/|accel/)?(kfd|dxg|(?:renderD|card|nvidia|accel|mali)\d+|nvidiactl|nvidia-uvm|nvhost-gpu|nvgpu|kgsl-3d0)"
    r"(?:/[\w/-]+)?(?: \(deleted\))?$"
)
# A link costs about 5 microseconds, so this keeps scanning near 0.2% of a core.
_LINKS_PER_S = 400

# As (descriptor, node), like (7, "renderD128"). None when we may not look.
Files = tuple[tuple[int, str], ...] | None

# The kernel gives the first namespace a fixed number.
_HOST_NAMESPACE = "pid:[4026531836]"


@dataclass(slots=True)
class OpenFiles:
    files: Files
    descriptors: int
    scanned_at: float
    asked_at: float
    was_listed: bool


class DeviceFiles:
    """Scans the processes that are asked about, and less often the more descriptors they have in all."""

    def __init__(self, interval_s: float) -> None:
        self.known: dict[int, OpenFiles] = {}
        self._interval_s = interval_s
        self._period_s, self._longest_period_s = 4 * interval_s, 20 * interval_s
        self._now = 0.0

    def advance(self, now: float) -> None:
        self._now = now
        # A worker that keeps passing boundaries is asked about only for the recording's samples.
        forget_before = now - 15 * self._interval_s
        self.known = {pid: found for pid, found in self.known.items() if found.asked_at >= forget_before}
        affordable_s = sum(found.descriptors for found in self.known.values() if not found.was_listed) / _LINKS_PER_S
        self._period_s = min(max(4 * self._interval_s, affordable_s), self._longest_period_s)

    def of(self, pid: int, is_listed: bool = False) -> Files:
        """The process's GPU device files.

        Once a driver lists the process they add little, so they are scanned rarely.
        """
        found = self.known.get(pid)
        period_s = self._longest_period_s if found and found.was_listed and is_listed else self._period_s
        # The pid spreads the scans of processes that started together over several ticks.
        if found is None or self._now - found.scanned_at >= period_s * (1 - pid % 16 / 40):
            found = self.known[pid] = OpenFiles(*scan(pid), self._now, self._now, is_listed)
        found.asked_at = self._now
        return found.files


def scan(pid: int) -> tuple[Files, int]:
    """The process's GPU device files, and the number of descriptors looked at."""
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
        return (() if procfs.state(pid, pid) in ("", "Z", "X") else None), 1
    except OSError:
        pass
    return tuple(files), len(names)


@dataclass(frozen=True, slots=True)
class User:
    """A client of a driver, as it was when first listed."""

    label: str
    # False when no process here had that pid. One that takes the number later is somebody else.
    local: bool
    # Where the pid may be the host's: the processes here that are old enough to be it.
    candidates: frozenset[int] = frozenset()


class ClientList:
    def __init__(self) -> None:
        self.by_pid: dict[int, list[Client]] = {}
        # By device key: the clients whose pid may be the host's.
        self._strangers: dict[str, list[Client]] = {}
        # By card, busiest first.
        self.by_card: dict[str, list[Client]] = {}
        self._users: dict[tuple[int, bool], User] = {}
        # Clients that were first listed together have the same candidates.
        self._cohorts: dict[frozenset[int], set[str]] = {}

    def user(self, client: Client) -> User:
        return self._users[client.pid, client.origin == "driver"]

    def strangers(self, key: str, pids: Collection[int]) -> list[Client]:
        """The device's clients that may be among these processes, under a host's pid."""
        return [each for each in self._strangers.get(key, ()) if not self.user(each).candidates.isdisjoint(pids)]

    def stranger_keys(self, pid: int) -> frozenset[str]:
        """The devices that have a client which may be this process under a host's pid."""
        return frozenset().union(*(keys for candidates, keys in self._cohorts.items() if pid in candidates))

    def update(self, clients: Iterable[Client], devices: Mapping[str, Device]) -> None:
        known, self._users = self._users, {}
        self.by_pid, self._strangers, self.by_card = defaultdict(list), defaultdict(list), defaultdict(list)
        self._cohorts = defaultdict(set)
        present: frozenset[int] | None = None
        for client in sorted(clients, key=lambda client: (-(client.busy_pct or 0), -(client.held_bytes or 0))):
            identity = client.pid, client.origin == "driver"
            user = self._users.get(identity) or known.get(identity)
            if user is None:
                present = present or frozenset(procfs.listing("/proc"))
                user = _meet(client, present)
            self._users[identity] = user
            if user.local:
                self.by_pid[client.pid].append(client)
            if user.candidates:
                self._strangers[client.device].append(client)
                self._cohorts[user.candidates].add(client.device)
            if device := devices.get(client.device):
                self.by_card[card_of(device)].append(client)


def _meet(client: Client, present: frozenset[int]) -> User:
    # The list leaves out threads, whose ids also have folders in /proc.
    name = _name(client.pid) if client.pid in present or not present else None
    if name is None:
        return User(f"pid {client.pid} (not visible from here)", local=False, candidates=present)
    # In a container, a process that has no GPU open may just happen to have the same number.
    coincidence = client.origin == "driver" and in_pid_namespace() and not scan(client.pid)[0]
    return User(f"pid {client.pid} ({one_line(name, 40)})", True, present if coincidence else frozenset())


def in_pid_namespace() -> bool:
    return procfs.link("/proc/self/ns/pid") not in ("", _HOST_NAMESPACE)


def card_of(device: Device) -> str:
    """A key for the devices that share one load figure: the card for a partition, or else the device itself."""
    return device.card if device.partition else device.key


def is_alive(pid: int) -> bool:
    try:
        os.getsid(pid)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _name(pid: int) -> str | None:
    if sys.platform == "linux":
        # psutil may read the command line, which blocks on a wedged process.
        fields = procfs.stat(f"/proc/{pid}")
        return fields[procfs.NAME] if fields else None
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return None
