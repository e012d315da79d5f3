"""The plugin's entry point. Unless a monitor started this pytest or ``--gputop`` asks for one, it only adds names.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator
from typing import Any

import pytest

from . import protocol, relaunch
from .hooks import first, outermost


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # Named in PYTEST_PLUGINS or -p, a second copy can be registered beside the first.
    with contextlib.suppress(Exception):
        parser.addoption("--gputop", action="store_true", help="watch this run for hangs with gputop-tests")
    parser.addini("gputop", "always watch runs with gputop-tests", type="bool", default=False)
    for option in relaunch.INI_OPTIONS:
        parser.addini(relaunch.ini_key(option), f"gputop-tests --{option}")
    parser.addini(relaunch.ini_key("housekeeping"), "gputop-tests --housekeeping, one a line", type="linelist")
    # This is the earliest hook: other plugins have not yet started threads or imported anything that can hang.
    if os.environ.get(protocol.FOLDER_VARIABLE):
        # If the probe cannot work, the tests still must. The monitor then watches from outside.
        with contextlib.suppress(Exception):
            from .activation import activate

            activate(pluginmanager)


@outermost
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, Any, Any]:
    if relaunch.is_wanted(early_config):
        relaunch.replace_this_process(early_config)
    return (yield)


@first
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    return relaunch.run_as_child(config) if relaunch.is_wanted(config) else None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "gputop(timeout=T, hang_after=T, patience=T, exempt=False): this test's limits in gputop-tests"
    )
