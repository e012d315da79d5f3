"""What a GPU's readings say about the family that uses it."""

from __future__ import annotations

from enum import Enum

from gputop_tests.model.gpus import GpuUse
from gputop_tests.model.text import size

_PINNED_FROM_PCT = 95
# Idle cards draw a tenth to a quarter of their cap, and a spinning kernel adds little.
_IDLE_SHARE_OF_CAP = 1 / 3
_IDLE_POWER_MARGIN = 1.5
_NEIGHBOURS_NAMED = 3


class GpuActivity(Enum):
    # Nothing of this family's is running or being copied. Only this allows a hang verdict.
    IDLE = "idle"
    # Busy with this family's work or with its stuck collective. The readings cannot tell which.
    BUSY = "busy"
    # Busy, but the load may be a neighbour's or another partition's.
    SHARED = "shared"
    UNKNOWN = "unknown"
    FAULTY = "faulty"


def activity(use: GpuUse) -> GpuActivity:
    gpu = use.gpu
    if gpu.fault:
        return GpuActivity.FAULTY
    if use.own_copying or use.own_busy_pct:
        return GpuActivity.BUSY if use.confirmed else GpuActivity.SHARED
    if not gpu.copying and (use.own_busy_pct == 0 or (gpu.busy_pct == 0 and not gpu.memory_busy_pct)):
        return GpuActivity.IDLE
    if gpu.busy_pct is None:
        return GpuActivity.UNKNOWN
    return GpuActivity.SHARED if use.neighbours or gpu.shared_load or not use.confirmed else GpuActivity.BUSY


def may_be_own_work(use: GpuUse) -> bool:
    return activity(use) not in (GpuActivity.IDLE, GpuActivity.FAULTY)


def at_idle_power(use: GpuUse) -> bool:
    """Whether the GPU reads full load but draws idle power, as it does for a spinning kernel.

    This affects only the kind and the wording, because light work draws as little and some cards idle above the limit.
    """
    gpu = use.gpu
    if gpu.busy_pct is None or gpu.busy_pct < _PINNED_FROM_PCT or not gpu.power_w:
        return False
    if gpu.power_cap_w:
        return gpu.power_w <= _IDLE_SHARE_OF_CAP * gpu.power_cap_w
    return use.idle_power_w is not None and gpu.power_w <= _IDLE_POWER_MARGIN * use.idle_power_w


def describe(use: GpuUse) -> str:
    """Like "GPU 0 at 0% with 2.0 GiB held"."""
    gpu, state = use.gpu, activity(use)
    held = f" with {size(use.held_bytes)} held" if use.held_bytes else ""
    if state is GpuActivity.FAULTY:
        return f"GPU {gpu.index} {gpu.fault}"
    if state is GpuActivity.UNKNOWN:
        # A GPU that no driver lists is known by its device file alone.
        name = gpu.name if gpu.name.startswith("/dev/") else gpu.index
        return f"GPU {name} at an unknown load{held}"
    if state is GpuActivity.IDLE and gpu.busy_pct:
        return f"GPU {gpu.index} at 0% for this worker{held} ({gpu.busy_pct}% from {_others(use) or 'others'})"
    load = f"GPU {gpu.index} at {use.own_busy_pct or 0 if gpu.busy_pct is None else gpu.busy_pct}%"
    if state is GpuActivity.IDLE:
        return load + held
    if not gpu.busy_pct and (gpu.copying or use.own_copying or gpu.memory_busy_pct):
        load += f" but its memory at {gpu.memory_busy_pct}%" if gpu.memory_busy_pct else " but copying"
    elif gpu.power_w:
        watts = f"{gpu.power_w:.0f} W" + (f" of {gpu.power_cap_w:.0f} W" if gpu.power_cap_w else "")
        load += f" but idle power ({watts})" if at_idle_power(use) else f" ({watts})"
    if use.own_busy_pct and use.neighbours:
        return f"{load}{held}, {use.own_busy_pct}% its own, shared with {_others(use)}"
    if use.neighbours:
        return f"{load}{held}, shared with {_others(use)}"
    if state is GpuActivity.SHARED:
        doubt = "shared by all of its card's partitions" if gpu.shared_load else "that may be another process's"
        return f"{load}{held}, a load {doubt}"
    return load + held


def _others(use: GpuUse) -> str:
    more = " and others" if len(use.neighbours) > _NEIGHBOURS_NAMED else ""
    return ", ".join(use.neighbours[:_NEIGHBOURS_NAMED]) + more
