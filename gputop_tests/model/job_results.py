"""A test that several ranks run counts once, and fails if it failed on any of them."""

from __future__ import annotations

from collections.abc import Iterator

from gputop_tests.model.events import FAILING, TestEnd


class JobResults:
    def __init__(self) -> None:
        self._sound: dict[str, TestEnd] = {}
        self._failures: dict[str, dict[str, TestEnd]] = {}

    def add(self, end: TestEnd) -> None:
        """Record a rank's result in place of any older one, because a restarted job runs some tests again."""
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
        """The test's failures in the order in which they came, or one rank's result if it failed on none."""
        return list(self._failures.get(test, {}).values()) or [self._sound[test]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sound)
