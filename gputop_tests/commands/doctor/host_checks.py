"""Checks of the machine around the GPUs: its kernel log, device files, limits and shared memory."""

from __future__ import annotations

import grp
import os
import resource
import shutil
import sys
import time
from collections.abc import Sequence

from gputop_tests.commands.doctor.findings import Check, some_of
from gputop_tests.model.text import duration, plural, size
from gputop_tests.sources.gpus.readings import AMD, NVIDIA, Device
from gputop_tests.sources.host.kernel_log import KernelLog, harms_the_gpu

RECENT_S = 3600.0
# IREE's HIP driver is reported to use up 1,024 descriptors with 30 devices, and 128 with 2.
_BASE_DESCRIPTORS, _DESCRIPTORS_PER_DEVICE = 96, 32
_ENOUGH_SHARED_MEMORY = 512 * 2**20
_LOG_BUDGET_S = 1.0


def check_kernel_log(log: KernelLog) -> Check:
    messages, end = log.poll(), time.monotonic() + _LOG_BUDGET_S
    while not log.caught_up and time.monotonic() < end:
        messages += log.poll()
    if log.unavailable:
        return Check("warn" if sys.platform == "linux" else "ok", log.unavailable)
    if not messages and not log.caught_up:
        return Check("warn", "The kernel log is too long to read to its end; something is flooding it.")
    if not messages:
        return Check("ok", "No GPU fault, OOM kill or hung task in the last hour.")
    messages.sort(key=lambda message: (not harms_the_gpu(message), -message.time))
    latest = {message.summary: message for message in reversed(messages)}
    items = [
        f"{duration(time.time() - each.time)} ago: {each.summary}" for each in messages if latest[each.summary] is each
    ]
    advice = " The card may need a reset before it is trusted." if harms_the_gpu(messages[0]) else ""
    return Check("warn", some_of(items, " ") + advice)


def check_permissions(devices: Sequence[Device], dev: str = "/dev") -> Check:
    needs = [files for device in devices if (files := _device_files(device, dev))]
    paths = list(dict.fromkeys(path for files in needs for path in files))
    missing = [path for path in paths if not os.path.exists(path)]
    # os.access does not wake a card or start a context, as opening the file would.
    denied = [path for path in paths if path not in missing and not os.access(path, os.R_OK | os.W_OK)]
    if denied:
        group = _group(denied[0])
        return Check(
            "fail" if all(set(files) & set(denied) for files in needs) else "warn",
            f"This user may not open {some_of(denied, ', ')}. Run 'sudo usermod -aG {group} $USER' and log in again; "
            f"in Docker, add --group-add {os.stat(denied[0]).st_gid}.",
        )
    if missing:
        option = "--gpus all" if "nvidia" in missing[0] else "--device /dev/kfd --device /dev/dri"
        return Check(
            "warn", f"Missing: {some_of(missing, ', ')}. Tests cannot use those GPUs. In Docker, add {option}."
        )
    return Check("ok", f"This user may open all {len(paths)} device files." if paths else "No device file to check.")


def _device_files(device: Device, dev: str) -> list[str]:
    if device.vendor == AMD:
        render = [f"{dev}/dri/{node}" for node in device.nodes if node.startswith("renderD")]
        return render if device.ordinal is None else [f"{dev}/kfd", *render]
    if device.vendor == NVIDIA:
        # WSL has one file for all GPUs.
        return [
            f"{dev}/{node}" for node in (("dxg",) if os.path.exists(f"{dev}/dxg") else ("nvidiactl", *device.nodes))
        ]
    return []


def _group(path: str) -> str:
    number = os.stat(path).st_gid
    try:
        # Joining the root group is no remedy: such a file lacks the group that udev should have given it.
        return grp.getgrgid(number).gr_name if number else "render"
    except KeyError:
        return str(number)


def check_descriptors(device_count: int) -> Check:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _BASE_DESCRIPTORS + _DESCRIPTORS_PER_DEVICE * device_count
    if soft == resource.RLIM_INFINITY:
        return Check("ok", "Open files are unlimited.")
    limit = f"The limit on open files is {soft}"
    if soft >= 1.5 * needed:
        return Check("ok", f"{limit}, enough for {plural(device_count, 'GPU')}." if device_count else f"{limit}.")
    advised = max(4096, 1 << (2 * needed).bit_length())
    remedy = f"Run 'ulimit -n {advised}' first"
    if hard != resource.RLIM_INFINITY and hard < advised:
        remedy = f"Raise the hard limit of {hard} (limits.conf or LimitNOFILE), then run 'ulimit -n {advised}'"
    who = f"a process that opens {plural(device_count, 'GPU')}" if device_count else "a test process"
    return Check(
        "fail" if soft < needed and device_count else "warn",
        f"{limit}, and {who} can need {needed} descriptors. Running out can crash it with an unrelated error. "
        f"{remedy}; in Docker, add --ulimit nofile={advised}.",
    )


def check_shared_memory(path: str = "/dev/shm") -> Check:
    if sys.platform != "linux":
        return Check("ok", f"{path} is needed only on Linux.")
    risk = "Data loaders, NCCL and RCCL can crash or hang without it."
    if not os.access(path, os.W_OK | os.X_OK):
        return Check("warn", f"{path} is {'not writable' if os.path.exists(path) else 'missing'}. {risk}")
    total, _, free = shutil.disk_usage(path)
    if not total:
        return Check("ok", f"{path} has no size limit.")
    state = f"{path} has {size(free)} free of {size(total)}."
    if free >= _ENOUGH_SHARED_MEMORY:
        return Check("ok", state)
    remedy = (
        "In Docker, add --shm-size 8g or --ipc host."
        if total < 2 * _ENOUGH_SHARED_MEMORY
        else "Remove what earlier runs left there."
    )
    return Check("warn", f"{state} Data loaders, NCCL and RCCL can crash or hang when it fills. {remedy}")
