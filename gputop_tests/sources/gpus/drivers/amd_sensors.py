"""One AMD card's load, memory, power and temperature, from sysfs."""

from __future__ import annotations

import contextlib
import errno
import os
import struct

from gputop_tests.sources.gpus.drivers.amd_topology import Card, Unit
from gputop_tests.sources.gpus.drivers.sleep import SleepGuard
from gputop_tests.sources.gpus.readings import LOST, NOT_RESPONDING, Sensors
from gputop_tests.sources.gpus.sysfs import numbers_in, read_bytes, read_count, to_count, to_text

# EPERM is the driver's answer during a reset.
_FAULTS = dict.fromkeys((errno.EPERM, errno.EBUSY, errno.EIO, errno.ETIME, errno.ETIMEDOUT), NOT_RESPONDING)
_FAULTS[errno.ENODEV] = LOST
# By version of gpu_metrics: (offset, divisor) of the load, the power and the temperature.
_METRICS = {
    (1, 3): ((16, 1), (22, 1), (4, 1)),
    (2, 1): ((28, 100), (40, 1000), (4, 100)),
    (3, 0): ((42, 1), None, (4, 100)),
}
_UNUSED = 0xFFFF
_AUTOSUSPEND_S = 5.0


def parse_metrics(data: bytes) -> Sensors:
    layout = _METRICS.get((data[2], data[3])) if len(data) >= 44 else None
    if layout is None:
        return Sensors()
    raw = [struct.unpack_from("<H", data, field[0])[0] if field else _UNUSED for field in layout]
    busy, power, temperature = (
        value / field[1] if field and value != _UNUSED else None for value, field in zip(raw, layout, strict=True)
    )
    return Sensors(_percent(None if busy is None else round(busy)), power_w=power, temperature_c=temperature)


class CardSensors:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.guard = SleepGuard(card.folder, _AUTOSUSPEND_S)
        self.latest = Sensors()

    def read(self, in_use: bool) -> tuple[tuple[str, Sensors], ...]:
        if self.card.folder:
            self.latest = self._read_card(in_use)
        return tuple((unit.device.key, self._for_unit(unit)) for unit in self.card.units)

    def _read_card(self, in_use: bool) -> Sensors:
        folder = self.card.folder
        if not os.path.isdir(folder):
            return Sensors(fault=LOST)
        # These come from the driver's own accounts, without asking the card.
        memory = Sensors(
            vram_used=read_count(f"{folder}/mem_info_vram_used"), vram_total=read_count(f"{folder}/mem_info_vram_total")
        )
        if self.guard.asleep():
            return memory._replace(busy_pct=0)
        if not in_use and self.guard.resting():
            return self.latest
        try:
            busy = _percent(to_count(to_text(read_bytes(f"{folder}/gpu_busy_percent"))))
        except OSError as error:
            if self.guard.asleep():
                return memory._replace(busy_pct=0)
            if error.errno in _FAULTS:
                return Sensors(fault=_FAULTS[error.errno])
            busy = None
        monitors = [f"{folder}/hwmon/hwmon{number}" for number in numbers_in(f"{folder}/hwmon", "hwmon")]
        power = _first(monitors, ("power1_average", "power1_input"), 1e6)
        temperature = _first(monitors, ("temp1_input", "temp2_input", "temp3_input"), 1e3)
        metrics = Sensors()
        if None in (busy, power, temperature):
            with contextlib.suppress(OSError):
                metrics = parse_metrics(read_bytes(f"{folder}/gpu_metrics"))
        if not in_use and not busy:
            self.guard.rest()
        return memory._replace(
            busy_pct=metrics.busy_pct if busy is None else busy,
            power_w=metrics.power_w if power is None else power,
            memory_busy_pct=_percent(read_count(f"{folder}/mem_busy_percent")),
            power_cap_w=_first(monitors, ("power1_cap",), 1e6) or None,
            temperature_c=metrics.temperature_c if temperature is None else temperature,
        )

    def _for_unit(self, unit: Unit) -> Sensors:
        card, size = self.latest, unit.bank_bytes
        if card.fault or size is None or (card.vram_total is not None and not unit.device.partition):
            return card
        used = read_count(f"{unit.node_folder}/mem_banks/0/used_memory")
        if used is None and card.vram_total is not None:
            # The card's use must not be set against one partition's size.
            return card
        if used is None and not unit.device.partition:
            used = card.vram_used
        return card._replace(vram_used=used, vram_total=size)


def _first(folders: list[str], names: tuple[str, ...], divisor: float) -> float | None:
    values = (read_count(f"{folder}/{name}") for name in names for folder in folders)
    return next((value / divisor for value in values if value is not None), None)


def _percent(value: int | None) -> int | None:
    return value if value is not None and value <= 100 else None
