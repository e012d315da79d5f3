"""Tells the monitor of pytest-timeout's limits, which it can enforce where pytest-timeout cannot."""

from __future__ import annotations

import contextlib
import sys
from functools import partial
from typing import Any

import pytest

from .channel import Channel
from .hooks import first

_if_installed = pytest.hookimpl(tryfirst=True, optionalhook=True)


class Timeouts:
    """pytest-timeout calls these hooks as it sets and cancels its timer, whatever the limit's source and scope."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._cancelled = partial(channel.file.append, channel.line("timer"))

    def pytest_configure(self, config: pytest.Config) -> None:
        if hasattr(config.hook, "pytest_timeout_set_timer") and "pytest_timeout" in sys.modules:
            config.pluginmanager.register(_Markers(self._channel))

    @_if_installed
    def pytest_timeout_set_timer(self, settings: Any) -> None:
        with contextlib.suppress(AttributeError, KeyError):
            is_lifted = not getattr(settings, "disable_debugger_detection", False) and _is_debugging()
            self._channel.send("timer", None if is_lifted else settings.timeout, settings.method)

    @_if_installed
    def pytest_timeout_cancel_timer(self) -> None:
        self._cancelled()

    def pytest_enter_pdb(self) -> None:
        self._cancelled()


class _Markers:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @first
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Under func_only the timer is set only after the setup, but the marker counts from the test's start."""
        if marker := item.get_closest_marker("timeout"):
            with contextlib.suppress(LookupError, TypeError, ValueError):
                self._channel.send("timeout_marker", float(marker.args[0] if marker.args else marker.kwargs["timeout"]))


def _is_debugging() -> bool:
    return bool(sys.modules["pytest_timeout"].is_debugging())
