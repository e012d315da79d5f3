"""Check the GPUs, limits and permissions before a run."""

from __future__ import annotations

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from gputop_tests.commands.doctor import gpu_checks, host_checks
from gputop_tests.commands.doctor.findings import Findings, as_text
from gputop_tests.commands.doctor.libraries import check_libraries
from gputop_tests.commands.doctor.stack_check import check_stacks
from gputop_tests.model.errors import UserError
from gputop_tests.model.settings import Settings
from gputop_tests.sources.gpus.notices import bad_sysfs
from gputop_tests.sources.gpus.watcher import DRIVER_START_S, GpuWatcher
from gputop_tests.sources.host.kernel_log import KernelLog

# A healthy card answers in milliseconds.
_PATIENCE_S = 1.0
# Preflight waits longer, because refusing a run over a card that was only slow costs more than the wait.
_PREFLIGHT_PATIENCE_S = 3.0
_INTERVAL_S = 0.2


def examine(settings: Settings, patience_s: float = _PATIENCE_S) -> Findings:
    if settings.sysfs != Path("/sys") and (problem := bad_sysfs(str(settings.sysfs))):
        raise UserError(problem.summary)
    with closing(GpuWatcher(settings.sysfs, _INTERVAL_S, patience_s)) as watcher, ThreadPoolExecutor(1) as pool:
        stacks = pool.submit(check_stacks)
        libraries = check_libraries(os.environ)
        with closing(KernelLog(since_s=host_checks.RECENT_S)) as log:
            kernel = host_checks.check_kernel_log(log)
        gpus = watcher.first(DRIVER_START_S + 2 * patience_s)
        devices = [device for device, _ in watcher.details]
        checks = {
            "gpus": gpu_checks.check_responding(gpus, watcher.problems()),
            "require-gpus": gpu_checks.check_count(gpus, settings.require_gpus),
            "gpus-free": gpu_checks.check_free(gpus, watcher.users()),
            "leftover-vram": gpu_checks.check_vram(gpus, devices, watcher.users()),
            "kernel-log": kernel,
            "device-permissions": host_checks.check_permissions(devices),
            "visible-devices": gpu_checks.check_visible(devices, os.environ),
            "file-descriptors": host_checks.check_descriptors(gpu_checks.count_visible(devices, os.environ)),
            "shared-memory": host_checks.check_shared_memory(),
            "stacks": stacks.result(),
            "versions": gpu_checks.check_versions(watcher.versions()),
            "libraries": libraries,
        }
        slices = tuple(sensors.instances for _, sensors in watcher.details)
        return Findings(gpus, slices, {name: check for name, check in checks.items() if check})


def preflight(settings: Settings) -> bool:
    """Print the checks to stderr, and say whether the run may start."""
    findings = examine(settings, _PREFLIGHT_PATIENCE_S)
    print(as_text(findings, sys.stderr), file=sys.stderr, flush=True)
    return findings.passed
