"""Without xdist: journals each report, so that the pytest started after a kill gives one summary and JUnit file."""

from __future__ import annotations

import contextlib
import marshal
import os
from collections import defaultdict, deque
from collections.abc import Generator
from typing import Any

import pytest

from .hooks import first, outermost

# A list of a test's reports, each as its fields or, for a plain pass, as its phase and times.
_Entry = Any


class Resume:
    def __init__(self, journal: str, killed: dict[str, Any] | None, spent_s: float) -> None:
        self._spent_s = spent_s if killed else 0.0
        self._journal = journal
        self._killed = killed if killed and killed["phase"] != "collection" else None
        # Tests that ran before a kill, and are only reported again.
        self.replayed: set[pytest.Item] = set()
        self._write, self._unlink = os.write, os.unlink
        self._fd = os.open(journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._earlier = _read(journal)
        # The caller adds each report as it comes.
        self.reports: list[pytest.TestReport] = []
        self._plain_size = len(vars(pytest.TestReport("", ("", 0, ""), {}, "passed", None, "call")))
        self._plan: dict[pytest.Item, _Entry | None] = {}

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config

    @first
    def pytest_runtestloop(self) -> None:
        """The summary and the JUnit file should give the whole run's time. pytest has no public way to say so."""
        for plugin in self._config.pluginmanager.get_plugins() if self._spent_s else ():
            for name, value in list(getattr(plugin, "__dict__", {}).items()):
                if name in ("_sessionstarttime", "suite_start_time"):
                    setattr(plugin, name, value - self._spent_s)
                elif name in ("_session_start", "suite_start") and hasattr(value, "perf_count"):
                    for clock in ("time", "perf_count"):
                        object.__setattr__(value, clock, getattr(value, clock) - self._spent_s)

    @outermost
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        result = yield
        for item in items:
            if self._earlier.get(item.nodeid):
                self._plan[item] = self._earlier[item.nodeid].popleft()
            elif self._killed and self._killed["test"] == item.nodeid and None not in self._plan.values():
                self._plan[item] = None
        if self._plan:
            # Fixtures are torn down by looking at the next test, so those that really run must be together,
            # even if a plugin has shuffled them anew.
            items.sort(key=lambda item: (item not in self._plan, self._plan.get(item, ()) is None))
            self.replayed.update(self._plan)
        return result

    @first
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if self.reports:
            self._save()
        if item not in self._plan:
            return None
        earlier = self._plan[item]
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._failure(item) if earlier is None else (self._restore(item, each) for each in earlier):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        if earlier is not None:
            self.reports.clear()
        return True

    def _failure(self, item: pytest.Item) -> list[pytest.TestReport]:
        assert self._killed
        about = _about(item)
        return [
            pytest.TestReport(*about, "passed", None, "setup"),
            pytest.TestReport(*about, "failed", self._killed["report"], "call", duration=self._killed["seconds"]),
            pytest.TestReport(*about, "passed", None, "teardown"),
        ]

    def _save(self) -> None:
        reports = self.reports[:]
        self.reports.clear()
        try:
            fields = reports[0].nodeid, [self._fields(report) for report in reports]
            try:
                entry = marshal.dumps(fields)
            except ValueError:
                entry = marshal.dumps(_plain(fields))
            if self._write(self._fd, entry) == len(entry):
                return
        except Exception:
            pass
        # With a gap in the journal, a test would run twice. Without the journal, nothing is resumed.
        with contextlib.suppress(OSError):
            self._unlink(self._journal)

    def _fields(self, report: pytest.TestReport) -> object:
        if report.longrepr is not None or type(report) is not pytest.TestReport:
            return dict(self._config.hook.pytest_report_to_serializable(config=self._config, report=report))
        fields = vars(report)
        has_extras = len(fields) != self._plain_size or report.sections or report.user_properties
        if report.outcome == "passed" and not has_extras:
            return report.when, report.duration, fields.get("start"), fields.get("stop")
        # The same as the hook gives, at a fraction of its cost.
        fields = {**fields, "nodeid": report.nodeid, "$report_type": "TestReport"}
        fields.pop("_id", None)
        return fields

    def _restore(self, item: pytest.Item, fields: Any) -> Any:
        if isinstance(fields, dict):
            return self._config.hook.pytest_report_from_serializable(config=self._config, data=fields)
        when, duration, start, stop = fields
        report = pytest.TestReport(*_about(item), "passed", None, when, duration=duration)
        if start is not None:
            report.start, report.stop = start, stop
        return report


def _about(item: pytest.Item) -> tuple[str, Any, Any]:
    return item.nodeid, item.location, dict.fromkeys(item.keywords, 1)


def _read(journal: str) -> dict[str, deque[_Entry]]:
    entries: dict[str, deque[_Entry]] = defaultdict(deque)
    with open(journal, "rb") as file, contextlib.suppress(EOFError):
        while True:
            test, entry = marshal.load(file)
            entries[test].append(entry)
    return entries


def _plain(value: Any) -> Any:
    """Plugins and ``record_property`` put any object on a report."""
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value if value is None or type(value) in (str, bytes, int, float, bool) else str(value)
