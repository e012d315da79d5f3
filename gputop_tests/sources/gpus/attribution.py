"""Works out which GPUs a family of processes uses.

The driver's process lists come first, then open device files and *_VISIBLE_DEVICES.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from gputop_tests.model.gpus import IDLE_BELOW_PCT, Gpu, GpuUse
from gputop_tests.model.text import one_line
from gputop_tests.sources.gpus.clients import ClientList, DeviceFiles, Files, card_of, is_alive
from gputop_tests.sources.gpus.readings import AMD, APPLE, NVIDIA, Client, Device, Interest, Watched
from gputop_tests.sources.gpus.visibility import Selection, select
from gputop_tests.sources.proc import procfs

MAX_NEIGHBOURS = 8
_INDEX = attrgetter("gpu.index")
# These open a driver as a whole, and name no one device.
_CONTROL_NODES = {"kfd": AMD, "nvidiactl": NVIDIA, "nvidia-uvm": NVIDIA, "dxg": NVIDIA}


@dataclass(frozen=True, slots=True)
class _Reach:
    """What a process's open files let it use."""

    files: Files
    keys: frozenset[str]
    # Open nodes that belong to no GPU that we can read.
    unreadable: tuple[str, ...]
    # The process has these files only because it was forked from one that opened them.
    inherited: bool
    rocm: bool = False


class Attribution:
    def __init__(self, sysfs: str, interval_s: float) -> None:
        self.roster = ClientList()
        self._sysfs = sysfs
        self._files = DeviceFiles(interval_s)
        self._devices: dict[str, Device] = {}
        # macOS does not tell who has the GPU open.
        self._open_to_all: set[str] = set()
        self._gpus: Mapping[str, Gpu] = {}
        self._idle_power_w: dict[str, float] = {}
        self._clients: Sequence[Client] = ()
        self._variables: Mapping[int, dict[str, str]] = {}
        self._selections: dict[tuple[object, ...], Selection] = {}
        self._reaches: dict[int, _Reach] = {}
        # For each process that uses a GPU: itself, then its ancestors within its family.
        self._lineages: dict[int, tuple[int, ...]] = {}
        self._candidates: dict[int, frozenset[str]] = {}
        # By device key, the number of processes in any family that may be an unidentified client of it.
        self._contenders: Counter[str] | None = None
        self._bystander_uses: dict[str, GpuUse] = {}
        # By card: its clients that may be causing its load, each with its pid here, if it has one, and its label.
        self._rivals: dict[str, list[tuple[Client, int | None, str]]] = {}
        self._unreadable: dict[str, Gpu] = {}

    def update(
        self,
        now: float,
        devices: Sequence[Device],
        gpus: Sequence[Gpu],
        clients: Sequence[Client],
        variables: Mapping[int, dict[str, str]],
    ) -> None:
        if list(self._devices.values()) != list(devices):
            self._devices = {device.key: device for device in devices}
            self._selections, self._reaches, self._unreadable = {}, {}, {}
            self._open_to_all = {device.key for device in devices if device.vendor == APPLE}
        self._gpus = {device.key: gpu for device, gpu in zip(devices, gpus, strict=True)}
        for key, gpu in self._gpus.items():
            if gpu.power_w and gpu.busy_pct is not None and gpu.busy_pct < IDLE_BELOW_PCT:
                self._idle_power_w[key] = min(gpu.power_w, self._idle_power_w.get(key, gpu.power_w))
        if clients != self._clients:
            self.roster.update(clients, self._devices)
        self._clients, self._variables = clients, variables
        self._files.advance(now)
        known = self._files.known
        self._reaches = {pid: reach for pid, reach in self._reaches.items() if pid in known}
        self._lineages = {pid: lineage for pid, lineage in self._lineages.items() if pid in known}
        self._candidates, self._contenders, self._bystander_uses, self._rivals = {}, None, {}, {}

    def interest(self) -> Interest:
        interest = {ancestor: Watched() for lineage in self._lineages.values() for ancestor in lineage}
        for pid, reach in self._reaches.items():
            if reach.files and not reach.inherited:
                placed = any(client.device and client.origin != "fdinfo" for client in self.roster.by_pid.get(pid, ()))
                interest[pid] = Watched(reach.files, unplaced=not placed)
        return interest

    def uses(self, pids: Collection[int]) -> tuple[GpuUse, ...]:
        own: dict[str, list[Client]] = defaultdict(list)
        # By device key, the family's processes that may be using it without the driver's list saying so.
        openers: dict[str, list[int]] = defaultdict(list)
        reachable: set[str] = set()
        unreadable: set[str] = set()
        for pid in pids:
            clients = self.roster.by_pid.get(pid, ())
            reach = self._reach(pid, is_listed=bool(clients))
            if (reach or clients) and pid not in self._lineages:
                self._lineages[pid] = _lineage(pid, pids)
            for client in clients:
                if client.device in self._devices:
                    own[client.device].append(client)
            if reach:
                unreadable.update(reach.unreadable)
                reachable.update(reach.keys if reach.files else ())
                for key in self._candidate_keys(pid):
                    openers[key].append(pid)
        doubtful = self._claim_strangers(own, openers) if openers else set()
        keys = own.keys() | doubtful
        if openers:
            keys |= {key for key in openers.keys() - keys if self._may_be_their_load(key, openers[key])}
        if not keys:
            keys = {key for key, found in openers.items() if self._seen_open(found) and self._unlisted(key, found)}
            keys |= {key for key in reachable if self._gpus[key].fault}
        if pids:
            keys |= self._open_to_all
        if own:
            uses = [self._use(key, own.get(key, []), key in doubtful, pids) for key in keys]
        else:
            uses = [self._bystander_use(key) for key in keys]
        if unreadable:
            uses += [GpuUse(self._stand_in_for(node), confirmed=False) for node in sorted(unreadable)]
        return tuple(sorted(uses, key=_INDEX))

    def _reach(self, pid: int, is_listed: bool) -> _Reach | None:
        files = self._files.of(pid, is_listed)
        if files == ():
            self._reaches.pop(pid, None)
            return None
        reach = self._reaches.get(pid)
        if reach is None or (reach.files is not files and reach.files != files):
            reach = self._reaches[pid] = self._resolve(pid, files)
            self._contenders = None
        return reach

    def _resolve(self, pid: int, files: Files) -> _Reach:
        devices = self._devices.values()
        if files is None:
            return _Reach(None, frozenset(self._devices), (), inherited=False)
        nodes = {node for _, node in files}
        found = [device for device in devices if not nodes.isdisjoint(device.nodes)]
        unreadable = []
        for node in sorted(nodes - _CONTROL_NODES.keys() - {node for device in found for node in device.nodes}):
            # NVIDIA cards have render nodes too.
            address = os.path.basename(os.path.realpath(f"{self._sysfs}/class/drm/{node}/device"))
            same = [
                d for d in devices if d.card == address or (node[:6] == "nvidia" and d.vendor == NVIDIA and not d.nodes)
            ]
            found += same
            unreadable += [] if same else [node]
        for node in sorted(nodes & _CONTROL_NODES.keys()):
            vendor = _CONTROL_NODES[node]
            if not any(device.vendor == vendor for device in found):
                same = [device for device in devices if device.vendor == vendor]
                found += same
                unreadable += [] if same or unreadable else [node]
        fields = procfs.stat(f"/proc/{pid}")
        parent = self._files.of(int(fields[procfs.PARENT])) if fields and procfs.is_fork(fields) else None
        inherited = bool(parent) and set(files) <= set(parent or ())
        return _Reach(files, frozenset(device.key for device in found), tuple(unreadable), inherited, "kfd" in nodes)

    def _candidate_keys(self, pid: int) -> frozenset[str]:
        """The devices that the process may be using although the driver does not list it under its pid."""
        if pid not in self._candidates:
            reach, clients = self._reaches[pid], self.roster.by_pid.get(pid, ())
            if reach.inherited or any(client.origin != "fdinfo" for client in clients):
                keys: frozenset[str] = frozenset()
            elif clients:
                keys = frozenset(client.device for client in clients if client.device in self._devices)
            else:
                keys = self._narrow_to_visible(pid, reach.keys)
            self._candidates[pid] = keys
        return self._candidates[pid]

    def _narrow_to_visible(self, pid: int, keys: frozenset[str]) -> frozenset[str]:
        visible = keys
        for vendor in (AMD, NVIDIA):
            selection = self._selection(pid, vendor)
            if selection.settings and selection.exact:
                shown = {device.key for device in selection.devices}
                visible = frozenset(key for key in visible if key in shown or self._devices[key].vendor != vendor)
        # The process may have changed its variables since we read them, so they hold only where the driver agrees.
        return visible if visible & self.roster.stranger_keys(pid) else keys

    def _claim_strangers(self, own: dict[str, list[Client]], openers: Mapping[str, list[int]]) -> set[str]:
        """Add to ``own`` the unidentified clients that can be nobody else's. Return the devices left in doubt."""
        processes = set[int]().union(*openers.values())
        doubtful = {key for pid in processes for key in self._candidate_keys(pid) & self.roster.stranger_keys(pid)}
        if not doubtful:
            return doubtful
        if self._contenders is None:
            self._contenders = Counter(key for pid in self._reaches for key in self._candidate_keys(pid))
        unrivalled = {key for key in doubtful if self._contenders[key] <= len(openers[key])}
        if unrivalled:
            # Each process is one client at most, however many devices it uses.
            clients = {client.pid for key in doubtful for client in self.roster.strangers(key, openers[key])}
            unrivalled = unrivalled if len(clients) <= len(self._seen_open(processes)) else set()
        for key in doubtful & (unrivalled | own.keys()):
            found = self.roster.strangers(key, openers[key])
            if len(found) <= len(self._seen_open(openers[key])):
                own[key] += found
                doubtful.remove(key)
        return doubtful

    def _seen_open(self, pids: Collection[int]) -> list[int]:
        """The processes that were seen to have a GPU open, which leaves out any whose files we may not read."""
        return [pid for pid in pids if self._reaches[pid].files]

    def _may_be_their_load(self, key: str, pids: Collection[int]) -> bool:
        busy_pct = self._gpus[key].busy_pct
        return (busy_pct is None or busy_pct >= IDLE_BELOW_PCT) and self._unlisted(key, pids)

    def _unlisted(self, key: str, pids: Collection[int]) -> bool:
        """Whether the driver's list could be missing these processes.

        It could if it is empty, if it is KFD's and they do not use ROCm, or if it is NVML's, which may list an MPS
        server in place of its clients.
        """
        device = self._devices[key]
        if not self.roster.by_card.get(card_of(device)):
            return True
        if device.vendor == NVIDIA:
            return bool(self._seen_open(pids))
        return device.vendor == AMD and not all(self._reaches[pid].rocm for pid in self._seen_open(pids))

    def _bystander_use(self, key: str) -> GpuUse:
        """The device's use by a family that has no known client on it.

        This is the same for all such families, and a container can hold hundreds, so it is cached.
        """
        if key not in self._bystander_uses:
            self._bystander_uses[key] = self._use(key, [], True, ())
        return self._bystander_uses[key]

    def _use(self, key: str, own: list[Client], doubtful: bool, pids: Collection[int]) -> GpuUse:
        # The driver's list and fdinfo describe the same memory.
        sizes = [client.held_bytes for client in own if client.origin != "fdinfo" and client.held_bytes is not None]
        sizes = sizes or [client.held_bytes for client in own if client.held_bytes is not None]
        load = min(100, sum(client.busy_pct or 0 for client in own))
        load_known = load > 0 or (bool(own) and not doubtful and all(client.busy_pct == 0 for client in own))
        gpu = self._gpus[key]
        return GpuUse(
            gpu,
            held_bytes=sum(sizes) if sizes else None,
            own_busy_pct=load if load_known and not gpu.fault else None,
            neighbours=self._neighbours(key, own, pids),
            # A client that is the family's only by elimination may be another container's.
            confirmed=any(client.pid in pids for client in own),
            own_copying=any(client.copying for client in own),
            host_pids=tuple(client.pid for client in own if client.pid not in pids),
            idle_power_w=self._idle_power_w.get(key),
            excluded_by=self._excluded_by(key, own),
        )

    def _neighbours(self, key: str, own: list[Client], pids: Collection[int]) -> tuple[str, ...]:
        card = card_of(self._devices[key])
        if card not in self._rivals:
            users = ((each, self.roster.user(each)) for each in self.roster.by_card.get(card, ()) if each.busy_pct != 0)
            # A driver lists a process for a while after its death.
            self._rivals[card] = [
                (client, client.pid if user.local else None, user.label)
                for client, user in users
                if not user.local or is_alive(client.pid)
            ]
        labels: dict[str, None] = {}
        for client, pid, label in self._rivals[card]:
            if pid not in pids and client not in own:
                labels[label] = None
                if len(labels) == MAX_NEIGHBOURS:
                    break
        return tuple(labels)

    def _excluded_by(self, key: str, own: list[Client]) -> str | None:
        device = self._devices[key]
        for client in own:
            # Vulkan and OpenGL do not heed these variables.
            if client.origin == "fdinfo" or device.ordinal is None:
                continue
            # A child that was started with a clean environment is still meant to stay on its parent's GPUs.
            for pid in self._lineages.get(client.pid, ()):
                selection = self._selection(pid, device.vendor)
                if selection.settings:
                    if selection.exact and device not in selection.devices:
                        return one_line(" ".join(selection.settings), 200)
                    break
        return None

    def _selection(self, pid: int, vendor: str) -> Selection:
        variables = self._variables.get(pid, {})
        question = (vendor, *variables.items())
        if question not in self._selections:
            if len(self._selections) > 1000:
                self._selections.clear()
            self._selections[question] = select(list(self._devices.values()), vendor, variables)
        return self._selections[question]

    def _stand_in_for(self, node: str) -> Gpu:
        """A GPU known only by its device file. It is numbered after the rest, and has no vendor and no readings."""
        folder = "dri/" if node.startswith(("renderD", "card")) else "accel/" if node.startswith("accel") else ""
        return self._unreadable.setdefault(
            node, Gpu(len(self._devices) + len(self._unreadable), f"/dev/{folder}{node}")
        )


def _lineage(pid: int, family: Collection[int]) -> tuple[int, ...]:
    lineage = [pid]
    while fields := procfs.stat(f"/proc/{lineage[-1]}"):
        parent = int(fields[procfs.PARENT])
        if parent not in family or parent in lineage:
            break
        lineage.append(parent)
    return tuple(lineage)
