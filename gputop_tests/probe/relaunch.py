"""``pytest --gputop``: runs the same pytest command again, under the headless monitor."""

from __future__ import annotations

import os
import subprocess
import sys

import pytest

from . import protocol

INI_OPTIONS = (
    "hang-after",
    "on-hang",
    "patience",
    "on-suspect",
    "test-timeout",
    "deadline",
    "max-hangs",
    "quarantine",
    "out",
)


def ini_key(option: str) -> str:
    return f"gputop_{option.replace('-', '_')}"


def is_wanted(config: pytest.Config) -> bool:
    if any(name in os.environ for name in (protocol.MONITOR_VARIABLE, "PYTEST_XDIST_WORKER")):
        return False
    options = config.known_args_namespace
    return bool(options.gputop or config.getini("gputop")) and not (options.help or options.version)


def replace_this_process(config: pytest.Config) -> None:
    """Replace this process with the monitor.

    This does nothing if a script called pytest, since the script's earlier steps must not run again.
    """
    program = os.path.basename(sys.argv[0].replace(f"{os.sep}__main__.py", ""))
    if program in ("pytest", "py.test") and tuple(sys.argv[1:]) == config.invocation_params.args:
        sys.stdout.flush()
        os.execv(sys.executable, [*_monitor(config), sys.executable, *sys.orig_argv[1:]])


def run_as_child(config: pytest.Config) -> int:
    return subprocess.call([*_monitor(config), sys.executable, "-m", "pytest", *config.invocation_params.args])


def _monitor(config: pytest.Config) -> list[str]:
    flags = []
    for option in INI_OPTIONS:
        value = config.getini(ini_key(option))
        # As everywhere, the environment beats a file.
        if value and not os.environ.get(ini_key(option).upper()):
            flags.append(f"--{option}={value}")
    if not os.environ.get("GPUTOP_HOUSEKEEPING"):
        flags += [f"--housekeeping={each}" for each in config.getini(ini_key("housekeeping"))]
    return [sys.executable, "-m", "gputop_tests", "run", "--headless", *flags, "--"]
