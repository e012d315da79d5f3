"""--quarantine: skips the listed tests, and says so in pytest's summary."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import pytest

from .channel import Channel
from .hooks import first

_REASON = "quarantined in "


class Quarantine:
    def __init__(self, channel: Channel, file: str, entries: list[str]) -> None:
        self._channel = channel
        self._file = file
        self._entries = set(entries)

    @first
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        matched: set[str] = set()
        for item in items:
            if found := self._entries.intersection(_names(item.nodeid)):
                matched |= found
                item.add_marker(pytest.mark.skip(reason=_REASON + self._file), append=False)
        self._channel.send("quarantined", sorted(matched))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        skipped = terminalreporter.stats.get("skipped", ())
        if tests := sorted({report.nodeid for report in skipped if _REASON in str(report.longrepr)}):
            terminalreporter.section(f"{len(tests)} skipped: {_REASON}{self._file}", yellow=True)
            for test in tests:
                terminalreporter.line(test)


def _names(test: str) -> Iterator[str]:
    """The names by which a quarantine can list a test: its id, and those of its function, its class and its file."""
    yield test
    for boundary in re.finditer(r"::|\[|@", test):
        yield test[: boundary.start()]
