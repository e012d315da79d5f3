"""Without xdist: the pytest that starts after a kill reports the earlier results, and runs only what is left."""

from __future__ import annotations

import contextlib
import io
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import pytest

from ..hooks import first, outermost, unseen
from . import reports
from .ledger import Entry, Ledger, names_of

__tracebackhide__ = True
_LOST_TRACK = "gputop-tests cannot resume: the test that was ended is not among those that pytest collected"


class Resume:
    """``ended`` is the note on the last process that did not survive a test, or retired."""

    def __init__(self, ledger: Ledger, ended: dict[str, Any] | None) -> None:
        self.ledger = ledger
        self._ended = ended
        self._getpid, self._pid = os.getpid, os.getpid()
        self._is_collecting = self._has_replayed = False
        self._set_aside: list[pytest.Item] = []
        self._not_collected: list[str] = []
        self._last_report: Any = None

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self.ledger.warnings.append(warning_message)

    @first
    def pytest_collectstart(self) -> None:
        if not self._is_collecting:
            self._is_collecting = True
            self.ledger.list_tests([])

    @first
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if not self._ended:
            # In pytest 7, an xdist controller's session has no items at all.
            if getattr(session, "items", None):
                self.ledger.list_tests(session.items)
            return
        self._replay(session)
        # pytest would take the failures so far for errors in collection.
        session.config.option.continue_on_collection_errors = True
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)

    @outermost
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        if self._getpid() == self._pid:
            if self._ended and not self._has_replayed:
                # This process gave up before its first test.
                self._replay(session)
                self._not_collected.clear()
                if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
                    session.exitstatus = pytest.ExitCode.INTERRUPTED
            for test in self._not_collected:
                reports.announce(session.config.hook, reports.not_collected(test, self._last_report))
            if self._set_aside:
                session.items[:0] = self._set_aside
            self.ledger.close()
        with unseen:
            return (yield)

    def _replay(self, session: pytest.Session) -> None:
        """Report the earlier results, and leave the session the rest of the first process's tests, in order."""
        assert self._ended
        self._has_replayed, session.items = True, getattr(session, "items", [])
        tests, entries = self.ledger.read()
        found = reports.recognise(tests, list(zip(*names_of(session.items))))
        left = {at: None if index is None else session.items[index] for at, index in enumerate(found)}
        places = defaultdict(list)
        for at in reversed(left):
            places[tests[at][0]].append(at)

        def take(test: str) -> pytest.Item | None:
            item = left.pop(places[test].pop()) if places[test] else None
            self._set_aside += [item] if item else []
            return item

        with _muted(session.config):
            for entry in entries[:-1]:
                self._replay_entry(session.config, entry, take(entry.test))
        self.ledger.forget()
        # The last test to begin has no results yet. It is the one that was ended, unless it had only just begun.
        if entries and self._ended["test"] and (test := entries[-1].test).startswith(self._ended["test"]):
            if not places[test]:
                session.shouldfail = _LOST_TRACK
            item = take(test)
            _announce(session.config, item, reports.failure(test, self._ended, self._last_report, item))
        session.items[:] = filter(None, left.values())
        session.testscollected = len(tests)
        self._not_collected = [tests[at][0] for at, item in left.items() if item is None]

    def _replay_entry(self, config: pytest.Config, entry: Entry, item: pytest.Item | None) -> None:
        location = item.location if item else reports.location_of(entry.test)
        phases = list(entry.restored_reports(config, location, dict.fromkeys(item.keywords if item else (), 1)))
        self._last_report = phases[-1]
        _announce(config, item, phases)
        for warning in entry.restored_warnings():
            about = {"warning_message": warning, "when": "runtest", "nodeid": entry.test, "location": None}
            config.hook.pytest_warning_recorded.call_historic(kwargs=about)


def _announce(config: pytest.Config, item: pytest.Item | None, phases: list[Any]) -> None:
    for report in phases if item else ():
        _tell_dependency_plugin(item, report)
    reports.announce(item.ihook if item else config.hook, phases)


def _tell_dependency_plugin(item: Any, report: pytest.TestReport) -> None:
    """Replay a report to pytest-dependency, which learns results in pytest_runtest_makereport.

    Other plugins are left out, because they expect live fixtures in that hook.
    """

    class MadeReport:
        def pytest_runtest_makereport(self) -> pytest.TestReport:
            return report

    plugins = item.config.pluginmanager
    listener = plugins.get_plugin("dependency") or plugins.get_plugin("pytest_dependency")
    if listener is not None:
        others = plugins.get_plugins() - {listener}
        maker = MadeReport()
        plugins.register(maker)
        plugins.subset_hook_caller("pytest_runtest_makereport", others)(item=item, call=None)
        plugins.unregister(maker)


@contextlib.contextmanager
def _muted(config: pytest.Config) -> Iterator[None]:
    """Silence the terminal reporter, which must count the earlier results but not print them again."""
    terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None:
        yield
        return
    real, terminal._tw._file = terminal._tw._file, io.StringIO()
    try:
        yield
    finally:
        terminal.ensure_newline()
        terminal._tw._file = real


class SameRun:
    """Keeps a resumed pytest from starting its clock and its --basetemp afresh.

    pytest has no public way to say either, so a change in its internals must only cost the nicety.
    """

    def __init__(self, began: float) -> None:
        self._began = began
        self._spent_s = time.time() - began

    @first
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config: Any = session.config
        with contextlib.suppress(AttributeError, OSError):
            # pytest empties --basetemp when it first uses it. Prevent that, unless the folder is from before this run.
            basetemp = config._tmp_path_factory._given_basetemp
            if basetemp.stat().st_mtime >= self._began:
                config._tmp_path_factory._basetemp = basetemp.resolve()
                config._tmp_path_factory.mktemp = partial(
                    _make_anew, config._tmp_path_factory, set(os.listdir(basetemp))
                )

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for plugin in session.config.pluginmanager.get_plugins():
            for name, value in list(getattr(plugin, "__dict__", {}).items()):
                if name in ("_sessionstarttime", "suite_start_time"):
                    setattr(plugin, name, value - self._spent_s)
                elif name in ("_session_start", "suite_start") and hasattr(value, "perf_count"):
                    for clock in ("time", "perf_count"):
                        object.__setattr__(value, clock, getattr(value, clock) - self._spent_s)


def _make_anew(factory: Any, old: set[str], basename: str, numbered: bool = True) -> Any:
    """A fixture that runs again may ask for the very folder that it made before. That one is moved aside."""
    if not numbered and basename in old:
        old.remove(basename)
        with contextlib.suppress(OSError):
            os.rename(factory.getbasetemp() / basename, type(factory).mktemp(factory, f"{basename}-before-"))
    return type(factory).mktemp(factory, basename, numbered)
