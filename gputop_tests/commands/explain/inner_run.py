"""Reads one test's output, which lit or Bazel prints once the test is over. It may hold a whole run of tests."""

from __future__ import annotations

from collections.abc import Callable

from gputop_tests.commands.explain.ctest_log import CtestLog
from gputop_tests.commands.explain.dumps import LastDump
from gputop_tests.commands.explain.logbook import Logbook, Reader, Started
from gputop_tests.commands.explain.pytest_log import PytestLog
from gputop_tests.commands.explain.unittest_log import UnittestLog


class InnerRun(Reader):
    """``printed`` gives the part of a line that the test printed, or None for the first line after its output."""

    def __init__(self, outer: Logbook, test: Started, printed: Callable[[str], str | None]) -> None:
        self._outer = outer
        self._test = test
        self._printed = printed
        self._logbook = logbook = Logbook()
        self._dumps = LastDump(logbook)
        self._readers: list[Reader] = [PytestLog(logbook), CtestLog(logbook), UnittestLog(logbook), self._dumps]

    def take(self, text: str) -> None:
        self._logbook.line = self._outer.line
        if (printed := self._printed(text)) is None:
            self.close()
        elif printed:
            for reader in self._readers:
                reader.take(printed)

    def close(self) -> None:
        """Record on the outer test where the run inside it stopped."""
        self._outer.inner_run = None
        for reader in self._readers:
            reader.close()
        test, logbook = self._test, self._logbook
        if inner := next(iter(logbook.unfinished.values()), None):
            test.within, test.place, test.remark = inner.name, inner.place, inner.remark
        elif dump := self._dumps.unanswered:
            test.place, test.remark = dump.own_place, dump.remark
        elif logbook.stalls:
            test.remark = logbook.stalls[-1]
        elif logbook.totals and logbook.totals.line >= logbook.progress_line:
            test.remark = f"{logbook.totals.runner} had printed its totals in it, so it probably never exited."
