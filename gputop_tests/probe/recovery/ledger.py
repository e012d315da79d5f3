"""The file in which each test's results outlive the pytest process that ran it."""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any
from warnings import WarningMessage

import pytest

from ..channel import PrivateFile
from .reports import Named

# Later versions of marshal look for repeated objects, which takes longer than the rest of the encoding.
# It pays only for captured output, which each phase's report repeats.
_MARSHAL_VERSION = 2
_REPORT = pytest.TestReport
# Before pytest 7.3, reports have only the first two.
_TIMING = "when", "duration", "start", "stop"


class Entry:
    def __init__(self, test: str) -> None:
        self.test = test
        # Each is a report's fields or, for a plain pass, its phase and times.
        self.reports: list[Any] = []
        self.warnings: list[tuple[str, str, str, str, int]] = []

    def restored_reports(self, config: pytest.Config, location: Any, keywords: Any) -> Iterator[Any]:
        for fields in self.reports:
            if isinstance(fields, dict):
                yield config.hook.pytest_report_from_serializable(config=config, data=fields)
                continue
            yield pytest.TestReport(self.test, location, keywords, "passed", None, **dict(zip(_TIMING, fields)))

    def restored_warnings(self) -> Iterator[WarningMessage]:
        for text, module, name, file, line in self.warnings:
            category = getattr(sys.modules.get(module), name, None) or type(name, (Warning,), {})
            yield WarningMessage(text, category, file, line)


class Ledger:
    """Most records hold the results of the test before, and the name of the test that begins.

    One lists the run's tests, and an empty such list says only that a process has begun to collect.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = PrivateFile(path, os.O_CREAT)
        # With a gap in the file, a test would run twice. Without the file, nothing is resumed.
        self._file.on_gap = partial(os.unlink, path)
        plain = vars(pytest.TestReport("", ("", 0, ""), {}, "passed", None, "call"))
        self._plain_size, self._timing = len(plain), itemgetter(*(name for name in _TIMING if name in plain))
        # The caller adds these as they come.
        self.reports: list[pytest.TestReport] = []
        self.warnings: list[WarningMessage] = []

    def list_tests(self, items: list[pytest.Item]) -> None:
        self._file.append(marshal.dumps(names_of(items), _MARSHAL_VERSION))

    def close(self) -> None:
        """Say that there is nothing left to resume."""
        self._file.give_up()

    def begin(self, item: pytest.Item) -> None:
        try:
            reports, version, timing = [], _MARSHAL_VERSION, self._timing
            for report in self.reports:
                fields = report.__dict__
                if (
                    report.outcome == "passed"
                    and len(fields) == self._plain_size
                    and not (report.sections or report.user_properties)
                    and report.longrepr is None
                    and type(report) is _REPORT
                ):
                    reports.append(timing(fields))
                else:
                    reports.append(_all_fields(item.config, report))
                    version = marshal.version
            self.reports.clear()
            warned = [*map(_warning_fields, self.warnings)] if self.warnings else ()
            self.warnings.clear()
            record = reports, warned, item.nodeid
            try:
                data = marshal.dumps(record, version)
            except ValueError:
                data = marshal.dumps(_plain(record))
            self._file.append(data)
        except Exception:
            self.forget()
            self._file.give_up()

    def forget(self) -> None:
        self.reports.clear()
        self.warnings.clear()

    def read(self) -> tuple[list[Named], list[Entry]]:
        """The run's tests, and those that have begun. A record that a kill has cut short is removed."""
        tests: list[Named] = []
        entries: list[Entry] = []
        with contextlib.suppress(OSError), open(self._path, "r+b") as file:
            while True:
                whole_bytes = file.tell()
                try:
                    record = marshal.load(file)
                except (EOFError, ValueError, TypeError):
                    file.truncate(whole_bytes)
                    break
                if isinstance(record, list):
                    tests = tests or list(zip(*record))
                    continue
                reports, warned, test = record
                if entries and reports:
                    entries[-1].reports, entries[-1].warnings = reports, warned
                elif entries:
                    # A test that began and left no results never ran, and begins again later.
                    entries.pop()
                entries.append(Entry(test))
        return tests, entries


def _all_fields(config: pytest.Config, report: pytest.TestReport) -> dict[str, Any]:
    if report.longrepr is not None or type(report) is not pytest.TestReport:
        return dict(config.hook.pytest_report_to_serializable(config=config, report=report))
    # This gives the same fields as pytest_report_to_serializable, at a fraction of its cost.
    fields = {**vars(report), "nodeid": report.nodeid, "$report_type": "TestReport"}
    fields.pop("_id", None)
    return fields


def names_of(items: list[Any]) -> list[list[Any]]:
    """The ids, and digests of the parameters' positions, which unlike the ids are the same at every collection.

    A pair for each test would bring on a garbage collection.
    """
    places = [hash((*each.callspec.indices.values(),)) if hasattr(each, "callspec") else 0 for each in items]
    return [[each.nodeid for each in items], places]


def _warning_fields(warning: WarningMessage) -> tuple[str, str, str, str, int]:
    category = warning.category
    return str(warning.message), category.__module__, category.__name__, warning.filename, warning.lineno


def _plain(value: Any) -> Any:
    """Turn what marshal cannot write into strings. Plugins and ``record_property`` can put any object on a report."""
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value if value is None or type(value) in (str, bytes, int, float, bool) else str(value)
