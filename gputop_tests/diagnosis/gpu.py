"""What a GPU's readings say about the family that uses it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise

from gputop_tests.model.events import Notice
from gputop_tests.model.gpus import IDLE_BELOW_PCT, GpuUse
from gputop_tests.model.text import plural, size

_PINNED_FROM_PCT = 95
# Idle cards draw a tenth to a quarter of their cap, and a spinning kernel adds little.
_IDLE_SHARE_OF_CAP = 1 / 3
_IDLE_POWER_MARGIN = 1.5
_NEIGHBOURS_NAMED = 3
# A leak is this many rises and no fall within the last few test boundaries. One rise is just a bigger test.
_LEAK_RISES, _LEAK_WINDOW, _LEAK_BYTES = 4, 8, 256 * 2**20


class GpuActivity(Enum):
    # It counts as this family's progress.
    WORKING = "working"
    # Nothing of this family's is running on it. Only this allows a hang verdict.
    IDLE = "idle"
    # Near 100% at idle power: a stuck collective or a spinning kernel.
    PINNED = "pinned"
    # Busy, but the load may be a neighbour's or another partition's.
    SHARED = "shared"
    UNKNOWN = "unknown"
    FAULTY = "faulty"


def activity(use: GpuUse) -> GpuActivity:
    gpu = use.gpu
    if gpu.fault:
        return GpuActivity.FAULTY
    if use.own_busy_pct == 0:
        return GpuActivity.IDLE
    if use.own_busy_pct:
        return GpuActivity.PINNED if _pinned(use) else GpuActivity.WORKING
    if gpu.busy_pct is None:
        return GpuActivity.UNKNOWN
    if gpu.busy_pct < IDLE_BELOW_PCT:
        return GpuActivity.IDLE
    if _pinned(use):
        return GpuActivity.PINNED
    if use.neighbours or gpu.shared_load or not use.confirmed:
        return GpuActivity.SHARED
    return GpuActivity.WORKING


def _pinned(use: GpuUse) -> bool:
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
    if state is GpuActivity.IDLE and (gpu.busy_pct or 0) >= IDLE_BELOW_PCT:
        return f"GPU {gpu.index} at 0% for this worker{held} ({gpu.busy_pct}% from {_others(use) or 'others'})"
    load = f"GPU {gpu.index} at {use.own_busy_pct if gpu.busy_pct is None else gpu.busy_pct}%"
    if state is GpuActivity.PINNED:
        cap = f" of {gpu.power_cap_w:.0f} W" if gpu.power_cap_w else ""
        load += f" but idle power ({gpu.power_w:.0f} W{cap})"
    if state is GpuActivity.IDLE:
        return load + held
    if use.own_busy_pct and use.neighbours:
        return f"{load}{held}, {use.own_busy_pct}% its own, shared with {_others(use)}"
    if use.neighbours:
        return f"{load}{held}, shared with {_others(use)}"
    if state is GpuActivity.SHARED:
        doubt = (
            "a load shared by all of its card's partitions"
            if gpu.shared_load
            else "a load that may be another process's"
        )
        return f"{load}{held}, {doubt}"
    return load + held


def _others(use: GpuUse) -> str:
    more = " and others" if len(use.neighbours) > _NEIGHBOURS_NAMED else ""
    return ", ".join(use.neighbours[:_NEIGHBOURS_NAMED]) + more


@dataclass
class _Habits:
    # (tests finished, bytes held) at the latest test boundaries, since the last fall.
    held: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=_LEAK_WINDOW + 1))
    leak_reported: bool = False
    strayed_to: set[int] = field(default_factory=set)


class GpuWarnings:
    """Warnings about how a worker treats its GPUs, each given once."""

    def __init__(self) -> None:
        self._workers: dict[str, _Habits] = {}

    def check(self, worker: str, tests_finished: int, uses: Sequence[GpuUse]) -> list[Notice]:
        if not uses and worker not in self._workers:
            return []
        history = self._workers.get(worker) or self._workers.setdefault(worker, _Habits())
        notices = []
        for use in uses:
            if use.excluded_by and use.gpu.index not in history.strayed_to:
                history.strayed_to.add(use.gpu.index)
                summary = (
                    f"{worker} uses GPU {use.gpu.index}, outside its visible set ({use.excluded_by}). The variable may "
                    "have been set after the GPU runtime started, or not passed to a child process."
                )
                notices.append(Notice(kind="gpu-outside-visible-set", summary=summary, worker=worker))
        if growth := self._growth(history, tests_finished, uses):
            summary = f"The VRAM that {worker} holds {growth}. A leak or an allocator's cache may starve later tests."
            notices.append(Notice(kind="vram-growth", summary=summary, worker=worker))
        return notices

    def forget(self, worker: str) -> None:
        self._workers.pop(worker, None)

    @staticmethod
    def _growth(history: _Habits, tests_finished: int, uses: Sequence[GpuUse]) -> str | None:
        points = history.held
        if history.leak_reported or (points and points[-1][0] == tests_finished):
            return None
        if any(use.confirmed and use.held_bytes is None for use in uses):
            return None
        held = sum(use.held_bytes or 0 for use in uses)
        if points and held < points[-1][1]:
            points.clear()
        if held:
            points.append((tests_finished, held))
        rises = sum(after > before for (_, before), (_, after) in pairwise(points))
        if rises < _LEAK_RISES or held - points[0][1] < _LEAK_BYTES:
            return None
        history.leak_reported = True
        tests = plural(tests_finished - points[0][0], "test")
        return f"grew from {size(points[0][1])} to {size(held)} over {tests}, and never fell"
