"""Carries the probe into the commands of a tox environment, which tox starts with a fresh set of variables."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import pluggy

from . import protocol

_hook = pluggy.HookimplMarker("tox")


# tox 3 has no such hook.
@_hook(optionalhook=True)
def tox_before_run_commands(tox_env: Any) -> None:
    with contextlib.suppress(AttributeError, KeyError):
        variables = tox_env.environment_variables
        variables[protocol.MONITOR_VARIABLE] = os.environ[protocol.MONITOR_VARIABLE]
        protocol.inject(variables, os.environ[protocol.FOLDER_VARIABLE])
