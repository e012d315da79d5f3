"""Checks of the GPUs themselves. They judge one reading, and do no I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gputop_tests.commands.doctor.findings import Check, some_of
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.text import plural, shorten, size
from gputop_tests.sources.gpus.notices import faults, name_gpus
from gputop_tests.sources.gpus.readings import AMD, APPLE, NVIDIA, Client, Device, Problem
from gputop_tests.sources.gpus.visibility import CUDA, HIP, ROCR, Selection, select

# A desktop's own drawing stays below these thresholds.
_BUSY_FROM_PCT = 10
_HELD_FROM_BYTES = 128 * 2**20
_UNCLAIMED_SHARE = 0.25
_FATAL = ("gpu-driver-mismatch", "gpu-driver-failed")

Users = Sequence[tuple[int, str, Client]]


def check_responding(gpus: Sequence[Gpu], problems: Sequence[Problem]) -> Check:
    broken = list(faults(gpus))
    summaries = [problem.summary for problem in (*broken, *problems)]
    if broken or any(problem.kind in _FATAL for problem in problems):
        return Check("fail", some_of(summaries, " "))
    if not gpus:
        return Check("warn", " ".join(summaries) or "No GPU found.")
    answer = f"{plural(len(gpus), 'GPU')} {'responds' if len(gpus) == 1 else 'respond'}."
    return Check("warn" if problems else "ok", " ".join([answer, *summaries]))


def check_count(gpus: Sequence[Gpu], required: int | None) -> Check | None:
    if required is None:
        return None
    count = sum(not gpu.fault for gpu in gpus)
    found = f"{plural(count, 'GPU')} responding, {required} required."
    if count >= required:
        return Check("ok", found)
    return Check("fail", f"{found} A card may have dropped off the bus, or is not passed to this container.")


def check_free(gpus: Sequence[Gpu], users: Users) -> Check:
    busy: dict[object, list[Gpu]] = {}
    for gpu in gpus:
        if (gpu.busy_pct or 0) >= _BUSY_FROM_PCT:
            busy.setdefault(gpu.card if gpu.shared_load else gpu.index, []).append(gpu)
    items = []
    for members in busy.values():
        indices = [gpu.index for gpu in members]
        who = list(dict.fromkeys(label for index, label, client in users if index in indices and client.busy_pct != 0))
        items.append(
            f"{name_gpus(indices)} at {members[0].busy_pct}%" + (f", used by {some_of(who, ', ')}" if who else "")
        )
    if items:
        return Check("warn", f"Already busy: {some_of(items)}. Tests will compete with that load.")
    if unknown := [gpu.index for gpu in gpus if gpu.busy_pct is None]:
        detail = f"The load of {name_gpus(unknown)} cannot be read, so a test that waits there is at most a suspect."
        return Check("warn", detail)
    return Check("ok", "No GPU is busy." if gpus else "No GPU to check.")


def check_vram(gpus: Sequence[Gpu], devices: Sequence[Device], users: Users) -> Check:
    holders = sorted(((client.held_bytes or 0, index, label) for index, label, client in users), reverse=True)
    items = [f"{label} holds {size(held)} on GPU {index}" for held, index, label in holders if held >= _HELD_FROM_BYTES]
    remedy = " If they are left from an earlier run, end them first." if items else ""
    for gpu, device in zip(gpus, devices, strict=True):
        # A partition's figure may be its card's, and an APU's VRAM is always full.
        if gpu.vram_used and gpu.vram_total and not device.integrated and not device.partition:
            unclaimed = gpu.vram_used - sum(held for held, index, _ in holders if index == gpu.index)
            if unclaimed >= _UNCLAIMED_SHARE * gpu.vram_total:
                items.append(
                    f"{size(unclaimed)} of GPU {gpu.index}'s {size(gpu.vram_total)} is in use by no listed process"
                )
    if items:
        return Check("warn", f"{some_of(items)}.{remedy}")
    return Check("ok", "No listed process holds much VRAM." if gpus else "No GPU to check.")


def _selections(devices: Sequence[Device], environment: Mapping[str, str]) -> dict[str, Selection]:
    vendors = {device.vendor for device in devices if device.ordinal is not None} - {APPLE}
    # Beside an NVIDIA card, CUDA_VISIBLE_DEVICES is meant for that card, although HIP reads the variable too.
    without_cuda = {name: value for name, value in environment.items() if name != CUDA}
    return {
        vendor: select(devices, vendor, without_cuda if vendor == AMD and NVIDIA in vendors else environment)
        for vendor in sorted(vendors)
    }


def count_visible(devices: Sequence[Device], environment: Mapping[str, str]) -> int:
    return sum(len(selection.devices) for selection in _selections(devices, environment).values())


def check_visible(devices: Sequence[Device], environment: Mapping[str, str]) -> Check:
    settings = {each: f"{each}={shorten(environment[each], 80)}" for each in (ROCR, HIP, CUDA) if each in environment}
    if not settings:
        return Check("ok", "No *_VISIBLE_DEVICES variable is set.")
    selections = _selections(devices, environment)
    for vendor, selection in selections.items():
        for variable, entry in selection.rejected:
            # The usual way to hide every GPU on purpose.
            if entry == "-1":
                continue
            count = sum(device.vendor == vendor and device.ordinal is not None for device in devices)
            scope = f"There {'is' if count == 1 else 'are'} {plural(count, f'{vendor} GPU')}, numbered from 0"
            if vendor == AMD and variable != ROCR and ROCR in settings:
                scope = f"Its numbers count from 0 within {settings[ROCR]}"
            detail = f"{settings[variable]}: '{shorten(entry, 60)}' names no device, or one already named. {scope}."
            return Check("fail", f"{detail} The runtime drops that entry and all after it.")
    listed = " ".join(settings.values())
    visible = [devices.index(device) for selection in selections.values() for device in selection.devices]
    if not visible:
        reason = "every GPU is hidden" if selections else "there is no device for it to name"
        return Check("warn", f"{listed}: {reason}. GPU tests may skip or fail.")
    if AMD in selections and environment.get(HIP) == "":
        return Check("warn", f"{listed}: an empty {HIP} may hide every GPU. Unset it.")
    exact = all(selection.exact for selection in selections.values())
    return Check("ok", f"{listed}: tests see {name_gpus(visible) if exact else plural(len(visible), 'GPU')}.")


def check_versions(versions: Mapping[str, str]) -> Check:
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    toolkit, driver = (versions.get(name, "").partition(".")[0] for name in ("CUDA", "CUDA driver"))
    if toolkit.isdecimal() and driver.isdecimal() and int(toolkit) > int(driver):
        detail = f"{listed}. The CUDA toolkit is a major version ahead of the driver, so what it builds may not start."
        return Check("warn", detail)
    return Check("ok", f"{listed}." if listed else "No GPU driver or toolkit found.")
