"""What passes between the monitor and a helper. Named tuples, since dataclasses would double a helper's start-up."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from typing import NamedTuple

AMD, NVIDIA, APPLE = "AMD", "NVIDIA", "Apple"
NOT_RESPONDING, LOST = "not responding", "lost"
_HEADER_BYTES = 4


class Device(NamedTuple):
    key: str
    name: str
    vendor: str
    card: str = ""
    # The device's number in ROCm or NVML; None for a card that the runtime does not list.
    ordinal: int | None = None
    # What a *_VISIBLE_DEVICES entry may call it: "GPU-..." and any "MIG-...".
    uuids: tuple[str, ...] = ()
    # Its device files, like "renderD128" or "nvidia0".
    nodes: tuple[str, ...] = ()
    partition: bool = False
    integrated: bool = False
    # sysfs lacks its name or a main sensor, and pyamdgpuinfo can ask without waking anything.
    wants_library: bool = False


class Problem(NamedTuple):
    kind: str
    summary: str


class Inventory(NamedTuple):
    """A helper's first message."""

    devices: tuple[Device, ...] = ()
    versions: tuple[tuple[str, str], ...] = ()
    problem: Problem | None = None
    # The number of reports that make one whole reading.
    topics: int = 0


class Instance(NamedTuple):
    """A MIG slice of a card."""

    id: int | None
    vram_used: int | None
    vram_total: int | None


class Sensors(NamedTuple):
    """All but ``instances`` become the fields of that name in a ``Gpu``."""

    busy_pct: int | None = None
    vram_used: int | None = None
    vram_total: int | None = None
    power_w: float | None = None
    power_cap_w: float | None = None
    temperature_c: float | None = None
    fault: str | None = None
    instances: tuple[Instance, ...] = ()
    memory_busy_pct: int | None = None
    copying: bool | None = None


class Client(NamedTuple):
    """One process on one device."""

    pid: int
    # Empty when the process has opened the driver and uses no device yet.
    device: str
    held_bytes: int | None = None
    busy_pct: int | None = None
    # "driver": from the driver's list, where the pid may be the host's. "matched": the same, with our own pid for it.
    # "fdinfo": from the process's own open files.
    origin: str = "driver"
    # Its time on the copy engines has risen since the last reading.
    copying: bool = False


class Report(NamedTuple):
    """One round of one task. It replaces the last report on its topic."""

    sensors: tuple[tuple[str, Sensors], ...] = ()
    clients: tuple[Client, ...] = ()
    # By pid, the variables that choose devices.
    variables: tuple[tuple[int, dict[str, str]], ...] = ()
    # Devices that were too slow to describe themselves for the inventory.
    devices: tuple[Device, ...] = ()


class Watched(NamedTuple):
    """A process that the monitor wants to know more about."""

    # Its GPU device files, as (descriptor, node).
    files: tuple[tuple[int, str], ...] = ()
    # The driver's list does not tell which GPU it uses.
    unplaced: bool = False


Interest = Mapping[int, Watched]
# Each task has its own thread, so one that blocks holds up no other.
Tasks = dict[str, Callable[[Interest], Report]]


def pack(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(_HEADER_BYTES, "little") + body


def unpack(buffer: bytearray) -> list[object]:
    """Take the whole messages off the front. Both ends of the pipe are this package, so pickle is safe."""
    messages = []
    while len(buffer) >= (end := _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES], "little")):
        messages.append(pickle.loads(buffer[_HEADER_BYTES:end]))
        del buffer[:end]
    return messages
