"""Warnings about the machine's GPUs, each given once."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence

from gputop_tests.model.gpus import Gpu
from gputop_tests.model.text import size
from gputop_tests.sources.gpus.readings import Device, Problem, Sensors

_NEARLY_FULL = 0.95


def name_gpus(indices: Sequence[int]) -> str:
    """Like "GPU 3" or "GPUs 0-7, 12"."""
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and index == runs[-1][-1] + 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"GPU{'s' if len(indices) > 1 else ''} {listed}"


def bad_sysfs(path: str) -> Problem | None:
    if os.path.isdir(path) or (path == "/sys" and sys.platform != "linux"):
        return None
    reason = "is not a folder" if os.path.exists(path) else "does not exist"
    return Problem(
        "bad-sysfs", f"{path} {reason}, so AMD GPUs cannot be read. Give --sysfs the place where sysfs is mounted."
    )


def no_gpu(sysfs: str) -> Problem:
    if sys.platform == "darwin":
        return Problem("no-gpu", "No GPU found: ioreg lists no accelerator.")
    return Problem(
        "no-gpu",
        f"No GPU found: no AMD card under {sysfs} and no NVIDIA driver. In Docker, add --device /dev/kfd "
        "--device /dev/dri (AMD) or --gpus all (NVIDIA); if sysfs is mounted elsewhere, give --sysfs.",
    )


def faults(gpus: Sequence[Gpu]) -> Iterator[Problem]:
    """Yield one problem for each faulty card, however many partitions it has."""
    cards: dict[tuple[object, str], list[Gpu]] = {}
    for gpu in gpus:
        if gpu.fault:
            cards.setdefault((gpu.card or gpu.index, gpu.fault), []).append(gpu)
    for (_, fault), members in cards.items():
        first = members[0]
        yield Problem(
            "gpu-fault",
            f"{name_gpus([gpu.index for gpu in members])} ({', '.join(filter(None, (first.name, first.card)))}) "
            f"{'are' if len(members) > 1 else 'is'} {fault}. See the kernel log; the card may need a reset.",
        )


def full_memory(device: Device, gpu: Gpu, sensors: Sensors) -> Iterator[tuple[str, str]]:
    """Yield a warning for each pool of VRAM that is nearly full, with a key that names the pool.

    An APU is left out, because its small VRAM is always full and spills into system memory.
    """
    pools = [(f"GPU {gpu.index}", gpu.vram_used, gpu.vram_total)]
    pools += [
        (f"MIG instance {each.id} of GPU {gpu.index}", each.vram_used, each.vram_total) for each in sensors.instances
    ]
    for name, used, total in () if device.integrated else pools:
        if used and total and used >= _NEARLY_FULL * total:
            summary = (
                f"The VRAM of {name} is nearly full: {size(used)} of {size(total)}. Allocations may fail or stall."
            )
            # Partitions that report their card's memory fill up together.
            yield (device.card if device.partition else name), summary
