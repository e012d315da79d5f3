"""Keeps what pytest's plugins have gathered or written when one process takes another's place.

Few of them have a public way to say this, so a change in their internals must cost no more than what it would keep.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Generator
from typing import Any

import pytest

from .. import protocol
from ..channel import Channel
from ..hooks import first, outermost, unseen
from ..tracker import Tracker
from . import coverage, notes

__tracebackhide__ = True
# The options that empty a folder when pytest starts: pytest's own, and Allure's.
_CLEANING_OPTIONS = ("cacheclear", "clean_alluredir")
# The fixtures that do so: pytest-playwright's.
_CLEANING_FIXTURES = ("delete_output_dir",)
# syrupy rewrites a whole file to add a snapshot, so that may take only so much of a run: a start, and a share.
_SNAPSHOTS_FREE_S, _SNAPSHOTS_SHARE = 0.5, 0.02


class CarryOver:
    """In every process that may be ended."""

    def __init__(self, channel: Channel, session: int, tracker: Tracker) -> None:
        self._channel, self._session, self._tracker = channel, session, tracker

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config: Any = session.config
        if collector := coverage.current_collector():
            with contextlib.suppress(AttributeError, OSError):
                self._tracker.savers.append(coverage.Log(self._channel, self._session, collector).save)
        snapshots = getattr(config, "_syrupy", None)
        workers = getattr(config, "workerinput", {}).get("workercount", 1)
        # Without its lock, which older versions lack, workers that write to one file overwrite each other.
        is_safe = workers == 1 or getattr(snapshots, "snapshot_file_lock", False)
        if is_safe and getattr(snapshots, "update_snapshots", False):
            self._tracker.savers.append(_snapshot_writer(snapshots))
        self._tracker.save()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        if error is not None:
            _keep_snapshots()

    @pytest.hookimpl(optionalhook=True)
    def pytest_gputop_retire(self) -> None:
        self._tracker.save()

    @first
    def pytest_keyboard_interrupt(self) -> None:
        """The suite has taken the monitor's SIGTERM for Ctrl-C. The run is not over, so there must be no report."""
        kind, note = notes.on(self._channel, self._channel.pid)
        if kind == protocol.ENDED and note and note["test"]:
            try:
                self._pytest_session._setupstate.teardown_exact(None)
            finally:
                os.kill(self._channel.pid, signal.SIGKILL)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._pytest_session = session


class Successor:
    """In a process that takes another's place."""

    def __init__(self, channel: Channel, session: int) -> None:
        self._channel, self._session = channel, session
        self._log_file = ""

    @outermost
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, Any]:
        # pytest-cov erased the last run's data when this run began. What is there now is this run's.
        early_config.known_args_namespace.cov_append = True
        with unseen:
            return (yield)

    @outermost
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        for name in _CLEANING_OPTIONS:
            if hasattr(config.option, name):
                setattr(config.option, name, False)
        if not hasattr(config, "workerinput"):
            coverage.restore(self._channel, self._session)
        with unseen:
            return (yield)

    def pytest_configure(self, config: pytest.Config) -> None:
        """Point the log file at /dev/null for now, so that the logging plugin does not empty it.

        This hook runs after the conftests' and before that plugin's.
        """
        with contextlib.suppress(AttributeError, ValueError):
            self._log_file = config.option.log_file or config.getini("log_file")
            # The mode is for set_log_path. Before pytest 8.1 there is none, so the file is opened below.
            config.option.log_file, config.option.log_file_mode = os.devnull, "a"

    @first
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._pytest_session: Any = session
        config: Any = session.config
        config.option.log_file = self._log_file or None
        with contextlib.suppress(AttributeError, OSError):
            if self._log_file:
                handler = config.pluginmanager.get_plugin("logging-plugin").log_file_handler
                handler.setStream(open(self._log_file, "a", encoding="utf-8")).close()  # noqa: SIM115
        _keep_snapshots()

    def pytest_collectreport(self) -> None:
        """A test that the command line names was found before. If it is not now, the others can still run."""
        getattr(self._pytest_session, "_notfound", []).clear()

    @first
    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        if fixturedef.argname in _CLEANING_FIXTURES and fixturedef.func.__module__.startswith("pytest_"):
            fixturedef.func = lambda **_: None


def _keep_snapshots() -> None:
    """syrupy has not seen the earlier tests use their snapshots, and would delete them or fail the run for them."""
    with contextlib.suppress(AttributeError, KeyError):
        report: Any = sys.modules["syrupy.report"]
        nothing = report.SnapshotCollections
        report.SnapshotReport.unused = property(lambda _: nothing())


def _snapshot_writer(snapshots: Any) -> Callable[[], None]:
    """syrupy keeps new snapshots in memory until the end."""
    now = time.perf_counter
    began, spent_s = now(), 0.0

    def write() -> None:
        nonlocal spent_s
        start = now()
        if spent_s < _SNAPSHOTS_FREE_S + _SNAPSHOTS_SHARE * (start - began):
            snapshots.flush_snapshot_write_queue()
            spent_s += now() - start

    return write
