"""Tells the monitor which test and phase this process is in."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Generator
from itertools import cycle
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

import pytest

from . import access, protocol
from .channel import Channel
from .deaths import Deaths
from .hooks import first, outermost, unseen
from .protocol import CALL, SETUP, TEARDOWN
from .tasks import offer_tasks

__tracebackhide__ = True
MAX_DETAIL_CHARACTERS = 16_000


class _SlotOfLines:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __setitem__(self, _position: int, mark: int) -> None:
        self._channel.send("phase", mark)


class Tracker:
    def __init__(self, channel: Channel, slot: memoryview | None) -> None:
        self._channel = channel
        # A test's usual messages are made here, since each call between them and the file would cost every test.
        self._write, self._now_ns = channel.file.append, channel.now_ns
        self._start, self._pass = channel.template("start", 1), channel.template("end", 1).replace(b"%b", b'"passed"')
        self._slot, self._count = slot or _SlotOfLines(channel), cycle(protocol.MARK_COUNTS).__next__
        self._file: str | None = None
        self.outcome = ""
        self._failure: pytest.TestReport | None = None
        self.item: pytest.Item | None = None
        # The shared fixture that is being set up, where that is tracked.
        self.fixture: Callable[[], str | None] = lambda: None
        # Listeners get each report before other plugins do. A pytest hook for each would cost more than their work.
        self.listeners: list[Callable[[pytest.TestReport], None]] = []
        self.on_start: list[Callable[[pytest.Item], None]] = []
        # These keep what a plugin holds in memory, after each test.
        self.savers: list[Callable[[], None]] = []
        # These get each failure and xfail first, with the id of the test that this process ran before.
        self.on_failure: list[Callable[[pytest.TestReport, Any], None]] = []
        self._previous: pytest.Item | None = None
        self.after_end: Callable[[], None] | None = None
        self._deaths = Deaths(channel, lambda: None if self.fixture() else self.item)

    @first
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        access.share_capture(self._channel, early_config)
        self._deaths.install()
        early_config.add_cleanup(self._deaths.patches.remove)
        offer_tasks(self._channel, early_config)

    def pytest_configure(self, config: pytest.Config) -> None:
        self._plugins = config.pluginmanager
        allure = getattr(config.option, "allure_report_dir", None)
        junit = getattr(config.option, "xmlpath", None)
        try:
            watchdog_s = float(config.getini("faulthandler_timeout") or 0)
        except (ValueError, TypeError):
            watchdog_s = 0
        facts = {
            "junit": junit and os.path.abspath(os.path.expanduser(os.path.expandvars(junit))),
            "watchdog_s": watchdog_s,
            "allure": allure and os.path.abspath(allure),
            "showlocals": getattr(config.option, "showlocals", False),
            "executable": sys.executable,
            "python": sys.version.split()[0],
            "path": sys.path,
            "cwd": str(config.invocation_params.dir),
            "rootdir": str(config.rootpath),
            "args": config.invocation_params.args,
            "targets": config.args,
        }
        self._channel.send("configured", facts)

    @first
    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        file = next((node for node in reversed(collector.listchain()) if isinstance(node, pytest.File)), None)
        self._collecting(None if file is None else file.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._channel.send("uncollected", report.nodeid.partition("::")[0] or ".", detail_of(report))

    @first
    def pytest_collection_modifyitems(self) -> None:
        self._collecting(None)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        ramp_s = getattr(session.config, "workerinput", {}).get("rampdelay", 0)
        self._channel.send("collected", len(session.items), threading.get_native_id(), ramp_s)

    @outermost
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        for listener in self.on_start:
            listener(item)
        self._previous = self.item
        self.item, self.outcome, self._failure = item, "unknown", None
        self._deaths.counts.clear()
        self._slot[0] = self._count() + SETUP
        marker = _our_marker(item)
        if marker is None:
            self._write(self._start % (self._now_ns(), quoted(item.nodeid).encode()))
        else:
            self._channel.send("start", item.nodeid, dict(marker.kwargs, **({"args": 1} if marker.args else {})))
        try:
            return (yield)
        except BaseException:
            # A `with` would cost every test.
            unseen.__exit__(*sys.exc_info())
            raise
        finally:
            if self.savers:
                self.save()
            if self.outcome == "passed":
                self._write(self._pass % self._now_ns())
            elif self._failure is not None:
                self._channel.send("end", self.outcome, detail_of(self._failure))
            elif self.outcome != "unknown":
                # A test with no outcome was interrupted. It gets no end, so that a cancelled job still names it.
                self._channel.send("end", self.outcome)
            if self.after_end:
                self.after_end()

    def save(self) -> None:
        for saver in self.savers:
            try:
                saver()
            except Exception:
                self.savers = [each for each in self.savers if each is not saver]

    # These hooks mark the phases, not the reports: pytest-rerunfailures holds reports back until the test is over.
    @first
    def pytest_runtest_call(self) -> None:
        self._slot[0] = self._count() + CALL

    @first
    def pytest_runtest_teardown(self) -> None:
        self._slot[0] = self._count() + TEARDOWN

    @first
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        outcome: str = report.outcome
        if outcome != "passed" and (outcome == "failed" or hasattr(report, "wasxfail")):
            for on_failure in self.on_failure:
                on_failure(report, self._previous and self._previous.nodeid)
        for listener in self.listeners:
            listener(report)
        if outcome == "passed" and report.when != "call":
            return
        if outcome == "failed" and hasattr(report, "gputop_withdraws") and not self._channel.is_xdist_worker:
            withdraw_pass(self._plugins, report)
        if self.outcome in ("failed", "error") or not self.outcome:
            return
        if outcome == "failed":
            self.outcome, self._failure = "failed" if report.when == "call" else "error", report
        elif hasattr(report, "wasxfail"):
            self.outcome = "xpassed" if outcome == "passed" else "xfailed"
        else:
            self.outcome = outcome
        if outcome == "rerun":
            self._slot[0] = self._count() + SETUP

    def pytest_enter_pdb(self) -> None:
        self._channel.send("debugger", True)

    def pytest_leave_pdb(self) -> None:
        self._channel.send("debugger", False)

    @outermost
    def pytest_sessionfinish(self) -> Generator[None, Any, Any]:
        self._channel.send("exit")
        # The monitor has printed each hang's details already, and JUnit has read them.
        stats = getattr(self._plugins.getplugin("terminalreporter"), "stats", {})
        for report in (*stats.get("failed", ()), *stats.get("error", ())):
            if isinstance(report.longrepr, str) and "gputop-tests: " in report.longrepr:
                report.longrepr = report.longrepr.partition(protocol.DETAILS)[0]
        with unseen:
            return (yield)

    def _collecting(self, file: str | None) -> None:
        if file != self._file:
            self._file = file
            self._channel.send("collecting", file)


def withdraw_pass(plugins: pytest.PytestPluginManager, failure: Any) -> bool:
    """Take back the pass that pytest has counted for a test that then hung in teardown, if there is one."""
    stats = getattr(plugins.getplugin("terminalreporter"), "stats", {})
    passes = stats.get("passed", [])
    for earlier in reversed(passes):
        if (earlier.nodeid, getattr(earlier, "node", None)) == (failure.nodeid, getattr(failure, "node", None)):
            passes.remove(earlier)
            if not passes:
                del stats["passed"]
            for junit in (each for each in plugins.get_plugins() if type(each).__name__ == "LogXML"):
                vars(junit)["stats"]["passed"] -= 1
            return True
    return False


def _our_marker(node: Any) -> Any:
    """The same as ``get_closest_marker``, which costs several times as much."""
    while node is not None:
        for marker in node.own_markers:
            if getattr(marker, "name", None) == "gputop":
                return marker
        node = node.parent
    return None


def detail_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    try:
        return report.longreprtext[-MAX_DETAIL_CHARACTERS:]
    except Exception:
        # Another plugin's report that cannot render itself is not ours to fail on.
        return ""
