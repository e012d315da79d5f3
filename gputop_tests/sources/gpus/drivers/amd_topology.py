"""Find AMD GPUs in sysfs, in ROCm's order: KFD's nodes first, then the cards that only DRM lists."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import NamedTuple

from gputop_tests.sources.gpus.readings import AMD, Device
from gputop_tests.sources.gpus.sysfs import numbers_in, read_bytes, read_count, read_text, to_count, to_fields, to_text

NODES = "class/kfd/kfd/topology/nodes"
_APU_TARGETS = {90002, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110501, 110502, 110503}

_ID_FILES = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")
_MAX_ID_FILE_BYTES = 1024 * 1024
# Containers often lack libdrm's list, and a distribution's copy is older than the cards in a GPU runner.
_BY_DEVICE_ID = {
    0x738C: "AMD Instinct MI100",
    0x7408: "AMD Instinct MI250X",
    0x740C: "AMD Instinct MI250X / MI250",
    0x740F: "AMD Instinct MI210",
    0x7448: "AMD Radeon PRO W7900",
    0x745E: "AMD Radeon PRO W7800",
    0x74A0: "AMD Instinct MI300A",
    0x74A1: "AMD Instinct MI300X",
    0x74A2: "AMD Instinct MI308X",
    0x74A5: "AMD Instinct MI325X",
}


class Unit(NamedTuple):
    """A device, and where KFD keeps its facts."""

    device: Device
    named: bool
    node_folder: str = ""
    gpu_id: int | None = None
    compute_units: int | None = None
    # The size of its memory, which for a partition is a part of the card's.
    bank_bytes: int | None = None


class Card(NamedTuple):
    # The PCI device's folder, with the sensors; empty if there is none.
    folder: str
    units: tuple[Unit, ...]


class Topology(NamedTuple):
    cards: tuple[Card, ...]
    # The nodes that a device cgroup keeps from us.
    denied: int


class _Node(NamedTuple):
    ordinal: int
    folder: str
    properties: dict[str, int]
    # Only a card's first partition has a PCI device behind its render node.
    pci_folder: str


def parse_properties(text: str) -> dict[str, int]:
    numbers = ((name, to_count(value)) for name, value in to_fields(text, " ").items())
    return {name: number for name, number in numbers if number is not None}


def read_topology(sysfs: str) -> Topology:
    nodes, denied = _gpu_nodes(sysfs)
    drm_cards = _drm_cards(sysfs)
    groups: dict[str, list[_Node]] = {}
    for node in nodes:
        # The function's bits hold a partition's index, unless there really is such a PCI function.
        exact = _address(node.properties)
        own = _uevent(node.pci_folder).get("PCI_SLOT_NAME") == exact
        address = exact if own else f"{exact[:-1]}0"
        groups.setdefault(address if "location_id" in node.properties else node.folder, []).append(node)
    by_address = {_uevent(folder).get("PCI_SLOT_NAME"): folder for folder in drm_cards}
    cards = []
    for address, members in groups.items():
        folder = next((node.pci_folder for node in members if node.pci_folder), by_address.get(address, ""))
        cards.append(_kfd_card(address, folder, members, drm_cards.get(folder, ()), denied))
    taken = {card.folder for card in cards}
    # A denied node hides its address, so any other card that DRM shows may be one that we cannot use.
    for folder, names in () if denied else drm_cards.items():
        if folder not in taken and _uevent(folder).get("PCI_SLOT_NAME") not in groups:
            cards.append(_drm_card(folder, names))
    return Topology(tuple(cards), denied)


def _gpu_nodes(sysfs: str) -> tuple[list[_Node], int]:
    nodes: list[_Node] = []
    denied = 0
    # A rootless container has no device cgroup, but ROCm also skips a node whose device file is not there.
    needs_file = os.path.ismount(sysfs) and os.path.exists("/dev/kfd")
    for number in numbers_in(f"{sysfs}/{NODES}"):
        folder = f"{sysfs}/{NODES}/{number}"
        try:
            properties = parse_properties(to_text(read_bytes(f"{folder}/properties")))
        except OSError as error:
            denied += isinstance(error, PermissionError)
            continue
        render = f"renderD{properties.get('drm_render_minor')}"
        if properties.get("simd_count") and needs_file and not os.path.exists(f"/dev/dri/{render}"):
            denied += 1
        elif properties.get("simd_count"):
            behind = os.path.realpath(f"{sysfs}/class/drm/{render}/device")
            is_card = "PCI_SLOT_NAME" in _uevent(behind) or os.path.exists(f"{behind}/gpu_busy_percent")
            nodes.append(_Node(len(nodes), folder, properties, behind if is_card else ""))
    return nodes, denied


def _drm_cards(sysfs: str) -> dict[str, tuple[str, ...]]:
    """Each AMD card's folder, with the names of its device files."""
    cards: dict[str, tuple[str, ...]] = {}
    for prefix in ("card", "renderD"):
        for number in numbers_in(f"{sysfs}/class/drm", prefix):
            folder = os.path.realpath(f"{sysfs}/class/drm/{prefix}{number}/device")
            if _uevent(folder).get("DRIVER") in ("amdgpu", "radeon") or read_text(f"{folder}/vendor") == "0x1002":
                cards[folder] = (*cards.get(folder, ()), f"{prefix}{number}")
    return cards


def _kfd_card(address: str, folder: str, nodes: list[_Node], drm_names: tuple[str, ...], denied: int) -> Card:
    # A container may be given just one of a card's partitions.
    partitioned = len(nodes) > 1 or (address != _address(nodes[0].properties) and not nodes[0].pci_folder)
    if denied and folder and not partitioned:
        # Only as a last resort, since this file asks the card itself.
        partitioned = read_text(f"{folder}/current_compute_partition") not in ("", "SPX")
    first = nodes[0].properties
    name = _name(folder, first.get("device_id"))
    target = first.get("gfx_target_version")
    units = []
    for node in nodes:
        facts = node.properties
        device = Device(
            key=f"kfd{os.path.basename(node.folder)}",
            name=name or (f"AMD {gfx_name(target)}" if target else "AMD GPU"),
            vendor=AMD,
            card=address if "location_id" in facts else "",
            ordinal=node.ordinal,
            uuids=(f"GPU-{facts['unique_id']:016x}",) if facts.get("unique_id") else (),
            nodes=(f"renderD{facts.get('drm_render_minor')}", *(n for n in drm_names if n.startswith("card"))),
            partition=partitioned,
            integrated=target in _APU_TARGETS or bool(facts.get("cpu_cores_count")) or _has_northbridge(folder),
        )
        compute_units = facts["simd_count"] // facts["simd_per_cu"] if facts.get("simd_per_cu") else None
        gpu_id = read_count(f"{node.folder}/gpu_id")
        bank = parse_properties(read_text(f"{node.folder}/mem_banks/0/properties"))
        units.append(Unit(device, bool(name), node.folder, gpu_id, compute_units, bank.get("size_in_bytes") or None))
    return Card(folder, tuple(units))


def _drm_card(folder: str, names: tuple[str, ...]) -> Card:
    uevent = _uevent(folder)
    device_id = _hex(uevent.get("PCI_ID", "").partition(":")[2]) or _hex(read_text(f"{folder}/device"))
    name = _name(folder, device_id)
    device = Device(
        key=names[0],
        name=name or (f"AMD GPU 1002:{device_id:04x}" if device_id else "AMD GPU"),
        vendor=AMD,
        card=uevent.get("PCI_SLOT_NAME", ""),
        nodes=names,
        integrated=_has_northbridge(folder),
    )
    return Card(folder, (Unit(device, bool(name)),))


def _address(properties: dict[str, int]) -> str:
    location = properties.get("location_id", 0)
    return f"{properties.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}"


def _name(folder: str, device_id: int | None) -> str | None:
    """The name under which the card is sold."""
    if device_id in _BY_DEVICE_ID:
        return _BY_DEVICE_ID[device_id]
    if not folder:
        return None
    # One chip is sold under several names, which only the revision tells apart.
    revision = _hex(read_text(f"{folder}/revision"))
    return _installed_ids().get((device_id, revision)) or read_text(f"{folder}/product_name")


def _has_northbridge(folder: str) -> bool:
    """Whether the card has a northbridge voltage sensor, which only APUs have."""
    monitors = numbers_in(f"{folder}/hwmon", "hwmon") if folder else ()
    return any(read_text(f"{folder}/hwmon/hwmon{number}/in1_label") == "vddnb" for number in monitors)


def _uevent(folder: str) -> dict[str, str]:
    return to_fields(read_text(f"{folder}/uevent"), "=") if folder else {}


def _hex(text: str) -> int | None:
    try:
        return int(text[:10], 16)
    except ValueError:
        return None


def parse_ids(text: str) -> dict[tuple[int | None, int | None], str]:
    """libdrm's lines of "device, revision, name", as (device, revision) -> name."""
    rows = re.findall(r"^([0-9A-Fa-f]+),[ \t]*([0-9A-Fa-f]+),(.*)", text, re.MULTILINE)
    return {(int(device, 16), int(revision, 16)): name.strip() for device, revision, name in rows}


@cache
def _installed_ids() -> dict[tuple[int | None, int | None], str]:
    return parse_ids(next(filter(None, (read_text(path, _MAX_ID_FILE_BYTES) for path in _ID_FILES)), ""))


def gfx_name(target_version: int) -> str:
    """Turn KFD's target version into an architecture's name: 90010 is gfx90a."""
    return f"gfx{target_version // 10000}{target_version // 100 % 100:x}{target_version % 100:x}"
