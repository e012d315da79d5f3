"""The monitor's view of the GPUs, put together from its helpers' reports."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Collection, Container, Iterator
from importlib.util import find_spec
from pathlib import Path

from gputop_tests.model.events import Notice
from gputop_tests.model.gpus import Gpu, GpuUse, Holder
from gputop_tests.model.text import one_line
from gputop_tests.sources.gpus import notices
from gputop_tests.sources.gpus.attribution import Attribution
from gputop_tests.sources.gpus.clients import card_of, is_alive
from gputop_tests.sources.gpus.drivers.apple import find_ioreg
from gputop_tests.sources.gpus.helper_channel import Channel
from gputop_tests.sources.gpus.readings import AMD, NOT_RESPONDING, Client, Device, Problem, Sensors
from gputop_tests.sources.gpus.sysfs import names_in
from gputop_tests.sources.gpus.toolkits import toolkit_versions
from gputop_tests.sources.proc import procfs

# Without persistence mode, NVML takes seconds to start.
DRIVER_START_S = 15.0
_LIBRARY = "amd_library"
_VENDORS = {"amd": "AMD", "nvidia": "NVIDIA", "apple": "Apple"}
_CRASHES_TO_GIVE_UP = 3
_FIRST_POLL_S = 0.005
_UNREAD = Sensors()


class GpuWatcher:
    def __init__(self, sysfs: Path, interval_s: float, patience_s: float | None = None) -> None:
        """A GPU is not responding once it has been silent for ``patience_s``."""
        self.gpus: tuple[Gpu, ...] = ()
        # The device and the raw readings for each of ``gpus``.
        self.details: tuple[tuple[Device, Sensors], ...] = ()
        self._sysfs = os.path.abspath(sysfs)
        self._interval_s = interval_s
        # What has happened shows in the readings after this long.
        self.fresh_after_s = interval_s + 0.1
        self._patience_s = patience_s or max(3.0, 3 * interval_s)
        # This clock leaves out the time for which the monitor was stopped or the helpers were paused, so that such time
        # does not count as a GPU's silence.
        self._now, self._ticked_at = 0.0, time.monotonic()
        self._is_paused = False
        self._attribution = Attribution(self._sysfs, interval_s)
        self._bad_sysfs = notices.bad_sysfs(self._sysfs)
        self._read_at: dict[str, float] = {}
        self._warned: set[object] = set()
        # By card, as of the last readings. All of a card's partitions have the same.
        self._holders: dict[str, list[Holder]] = {}
        self._channels: dict[str, Channel] = {}
        self._has_library = find_spec("pyamdgpuinfo") is not None
        if names_in(f"{self._sysfs}/class/drm") or os.path.isdir(f"{self._sysfs}/class/kfd"):
            self._open("amd")
        elif self._sysfs == "/sys" and os.path.isdir("/dev/dri") and self._has_library:
            # Some sandboxes pass the devices through and hide sysfs.
            self._open(_LIBRARY)
        if sys.platform == "linux":
            self._open("nvidia")
        if find_ioreg():
            self._open("apple")

    @property
    def pids(self) -> Collection[int]:
        return {process.pid for channel in self._channels.values() for process in channel.living}

    def first(self, timeout_s: float) -> tuple[Gpu, ...]:
        end = time.monotonic() + timeout_s
        self._refresh()
        while time.monotonic() < end and not all(map(self._settled, self._channels.values())):
            time.sleep(_FIRST_POLL_S)
            self._refresh()
        return self.gpus

    def pause(self, is_paused: bool) -> None:
        """While paused, the helpers leave the drivers alone, and the last readings stand."""
        if is_paused != self._is_paused:
            self._is_paused, self._ticked_at = is_paused, time.monotonic()
            self._tell_helpers()

    def poll(self, name_holders: Callable[[int], str] = lambda index: "") -> list[Notice]:
        if self._is_paused:
            return []
        self._refresh()
        self._tell_helpers()
        found = (*self.problems(), *notices.faults(self.gpus))
        fresh: dict[object, Problem] = {each: each for each in found if each not in self._warned}
        for gpu, (device, sensors) in zip(self.gpus, self.details, strict=True):
            for pool, summary in notices.full_memory(device, gpu, sensors):
                if pool not in self._warned:
                    fresh[pool] = Problem("vram-full", f"{summary} {name_holders(gpu.index)}".strip())
        self._warned.update(fresh)
        return [Notice(kind=problem.kind, summary=one_line(problem.summary, 2000)) for problem in fresh.values()]

    def uses(self, pids: Collection[int]) -> tuple[GpuUse, ...]:
        return self._attribution.uses(pids)

    def users(self) -> list[tuple[int, str, Client]]:
        """Every process that a driver lists on a GPU, as (the GPU's index, who it is, its use)."""
        roster = self._attribution.roster
        indices = {device.key: index for index, (device, _) in enumerate(self.details)}
        clients = (client for clients in roster.by_card.values() for client in clients)
        return [(indices[client.device], roster.user(client).label, client) for client in clients]

    def holders(self, index: int, alive: Container[int] = ()) -> list[Holder]:
        """The live processes that the driver lists on that GPU. Those in ``alive`` need no check."""
        roster, found = self._attribution.roster, dict[int, Holder]()
        clients = roster.by_card.get(card_of(self.details[index][0]), ()) if index < len(self.details) else ()
        # The driver's list and fdinfo describe the same memory.
        listed = {each.pid for each in clients if each.origin != "fdinfo"}
        for client in (each for each in clients if each.origin != "fdinfo" or each.pid not in listed):
            user, known = roster.user(client), found.get(client.pid)
            # A driver lists a process for a while after its death, and its parent may never reap it.
            pid = client.pid
            if not user.local or pid in alive or (is_alive(pid) and procfs.state(pid, pid) != "Z"):
                held = (known.held_bytes or 0) + (client.held_bytes or 0) if known else client.held_bytes
                found[pid] = Holder(pid, user.label, held, user.local)
        return list(found.values())

    def unclaimed_bytes(self, index: int, dead: Collection[int] = (), alive: Container[int] = ()) -> int | None:
        """The memory in use on that GPU which no live process is listed as holding; None if that cannot be told."""
        if index >= len(self.gpus) or (used := self.gpus[index].vram_used) is None:
            return None
        card = card_of(self.details[index][0])
        if card not in self._holders:
            self._holders[card] = self.holders(index, alive)
        held = [each.held_bytes for each in self._holders[card] if each.pid not in dead]
        return None if None in held else max(0, used - sum(filter(None, held)))

    def silent_s(self, index: int) -> float:
        """The age of that GPU's reading. A wedged card's last one stands for some seconds before it is a fault."""
        return self._now - self._read_at.get(self.details[index][0].key, self._now)

    def freshen(self) -> None:
        """Block until the helpers have had the time for a new reading."""
        self.pause(False)
        time.sleep(self.fresh_after_s)
        self._refresh()

    def problems(self) -> list[Problem]:
        """What keeps GPUs from being found."""
        problems = [self._bad_sysfs] if self._bad_sysfs else []
        for backend, channel in self._channels.items():
            if channel.inventory and channel.inventory.problem:
                problems.append(channel.inventory.problem)
            elif channel.inventory is None and backend in _VENDORS and self._settled(channel):
                what = "crashes its reader" if channel.crashes else "is not responding"
                summary = f"The {_VENDORS[backend]} driver {what}, so its GPUs cannot be listed. See the kernel log."
                problems.append(Problem("gpu-driver-failed", summary))
        if not problems and not self.gpus and all(map(self._settled, self._channels.values())):
            problems.append(notices.no_gpu(self._sysfs))
        return problems

    def versions(self) -> dict[str, str]:
        inventories = (channel.inventory for channel in self._channels.values() if channel.inventory)
        drivers = {name: one_line(version, 100) for each in inventories for name, version in each.versions}
        return drivers | toolkit_versions()

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def _tell_helpers(self) -> None:
        interest = None if self._is_paused else self._attribution.interest()
        for channel in self._channels.values():
            channel.tell(interest)

    def _open(self, backend: str) -> None:
        self._channels[backend] = Channel(backend, self._sysfs, self._interval_s, self._now)

    def _settled(self, channel: Channel) -> bool:
        """Whether the helper has given a whole reading, or has had enough time to."""
        if channel.inventory is not None:
            return channel.complete or self._now - channel.listed_at > self._patience_s
        limit_s = self._patience_s if channel.backend == _LIBRARY else DRIVER_START_S
        return channel.crashes >= _CRASHES_TO_GIVE_UP or self._now - channel.started_at > limit_s

    def _refresh(self) -> None:
        moment = time.monotonic()
        self._now += min(moment - self._ticked_at, self._patience_s / 2)
        self._ticked_at, self._holders = moment, {}
        sensors: dict[str, Sensors] = {}
        clients: list[Client] = []
        variables: dict[int, dict[str, str]] = {}
        for channel in self._channels.values():
            channel.receive(self._now)
            for report, heard_at in channel.reports.values():
                variables.update(report.variables)
                self._read_at.update((key, heard_at) for key, _ in report.sensors)
                if self._now - heard_at <= self._patience_s:
                    sensors.update(report.sensors)
                    clients += report.clients
                else:
                    # A stale report is still the best guess at who uses the GPU, but not at what they are doing.
                    clients += (Client(each.pid, each.device, origin=each.origin) for each in report.clients)
        details = _in_order(list(self._merge(sensors)))
        if details != self.details:
            self.details = details
            self.gpus = tuple(_gpu(index, *pair) for index, pair in enumerate(details))
        self._attribution.update(self._now, [device for device, _ in details], self.gpus, clients, variables)

    def _merge(self, sensors: dict[str, Sensors]) -> Iterator[tuple[Device, Sensors]]:
        library = self._channels.get(_LIBRARY)
        extras = {each.card: each for each in library.inventory.devices} if library and library.inventory else {}
        for backend, channel in list(self._channels.items()):
            if channel.inventory is None or (backend == _LIBRARY and "amd" in self._channels):
                continue
            overdue = self._now - channel.listed_at > self._patience_s
            for device in channel.inventory.devices:
                found = sensors.get(device.key) or (Sensors(fault=NOT_RESPONDING) if overdue else _UNREAD)
                if device.wants_library and _LIBRARY not in self._channels and self._has_library:
                    self._open(_LIBRARY)
                if device.wants_library and (extra := extras.get(device.card)):
                    device = device._replace(name=extra.name or device.name)
                    if not found.fault:
                        spare = sensors.get(extra.key, _UNREAD)
                        found = Sensors._make(b if a is None else a for a, b in zip(found, spare, strict=True))
                yield device, found


def _in_order(details: list[tuple[Device, Sensors]]) -> tuple[tuple[Device, Sensors], ...]:
    """ROCm's GPUs come first, unless they are just a desktop's built-in graphics beside its NVIDIA cards."""
    rocm_first = any(each.vendor == AMD and each.ordinal is not None and not each.integrated for each, _ in details)
    return tuple(details if rocm_first else sorted(details, key=lambda pair: pair[0].vendor == AMD))


def _gpu(index: int, device: Device, sensors: Sensors) -> Gpu:
    readings = sensors._asdict()
    del readings["instances"]
    name, card = one_line(device.name, 100) or f"{device.vendor} GPU", one_line(device.card, 40)
    return Gpu(index, name, vendor=device.vendor, card=card, shared_load=device.partition, **readings)
