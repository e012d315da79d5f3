"""A test that several ranks run counts once, and fails if it failed on any of them."""

from __future__ import annotations

from collections.abc import Iterator

from gputop_tests.model.events import FAILING, TestEnd


class JobResults:
    def __init__(self) -> None:
        self._sound: dict[str, TestEnd] = {}
        self._failures: dict[str, dict[str, TestEnd]] = {}

    def add(self, end: TestEnd) -> None:
        """A rank's newer result replaces its older one: a fresh group runs again what came after a stuck test."""
        if end.outcome in FAILING:
            self._failures.setdefault(end.test, {})[end.worker] = end
        else:
            self._failures.get(end.test, {}).pop(end.worker, None)
        known = self._sound.setdefault(end.test, end)
        if end.outcome not in FAILING and (end.outcome == "passed" or known.outcome in FAILING):
            self._sound[end.test] = end

    def outcome(self, test: str) -> str | None:
        return self.ends(test)[0].outcome if test in self._sound else None

    def ends(self, test: str) -> list[TestEnd]:
        """Its failures in the order in which they came, or else one rank's result."""
        return list(self._failures.get(test, {}).values()) or [self._sound[test]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sound)
