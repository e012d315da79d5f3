"""Follow ctest's output, and gtest's, alone or inside it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gputop_tests.commands.explain import unittest_log
from gputop_tests.commands.explain.logbook import CRASHED, MAX_TEXT, TIMED_OUT, Logbook, Started, put
from gputop_tests.logformats import ctest, gtest
from gputop_tests.model.text import duration, plural

_FAILED_LIST = "The following tests FAILED:"
# A row of that list. The test's labels may follow.
_FAILED_ROW = re.compile(r"\s*\d{1,9} - (.{1,1000}?) \((Timeout|Failed|[A-Z_]{3,20}|\w+ aborted|\w+ killed)\)(?:\s|$)")
# absltest marks its cases as gtest does, and ends as unittest does.
_ABSL_OPENING = "Running tests under Python "


@dataclass(slots=True)
class _Pace:
    """How a ctest test spent its time."""

    cases: int = 0
    in_cases_s: float = 0.0
    longest_s: float = 0.0
    timed_out_at_s: float = 0.0

    @property
    def remark(self) -> str:
        rest_s = self.timed_out_at_s - self.in_cases_s
        if not self.timed_out_at_s or rest_s > min(2 * self.longest_s, self.timed_out_at_s / 4):
            return ""
        return (
            f"It was probably slow, not stuck: {plural(self.cases, 'finished case')} "
            f"took {duration(self.in_cases_s)} of its {duration(self.timed_out_at_s)}."
        )


class CtestLog:
    def __init__(self, logbook: Logbook) -> None:
        self._logbook = logbook
        self._running: dict[int, Started] = {}
        # The failed test whose output ctest is now printing.
        self._reprinted: Started | None = None
        self._cases: dict[str, Started] = {}
        # How many tests have finished, like "3 of 5". It is cleared when ctest prints its totals.
        self._count = ""
        # The last case of a bare gtest binary, until it prints its totals.
        self._last_case = ""
        self._framework = "gtest"
        self._paces: dict[str, _Pace] = {}
        self._in_failed_list = False

    def wants(self, block: str) -> bool:
        cues = ("Start", "Test", "MemCheck", " ] ", "==] ", "% tests passed", _FAILED_LIST, _ABSL_OPENING)
        return self._in_failed_list or bool(self._last_case) or any(cue in block for cue in cues)

    def take(self, text: str) -> None:
        if self._in_failed_list and (row := _FAILED_ROW.match(text)):
            self._take_failed_row(*row.groups())
        elif "Start" in text and (start := ctest.started(text)):
            # A number that starts twice belongs to a new run.
            if start.number in self._running:
                self.close()
            self._logbook.overflowed |= put(self._running, start.number, self._logbook.start(start.name))
            self._paces.pop(start.name, None)
            self._reprinted, self._in_failed_list = None, False
            self._logbook.progress("ctest")
        elif " #" in text and (result := ctest.result(text)):
            self._take_result(result)
        elif " ] " in text and (mark := gtest.mark(text)):
            self._take_case(mark, ctest.speaker(text))
        elif "==] " in text:
            if self._last_case and " ran." in text:
                self._logbook.run_ended("gtest", text.partition("==] ")[2])
            self._last_case, self._framework = "", "gtest"
        elif text.startswith(_ABSL_OPENING):
            self._framework = "absltest"
        elif self._last_case and unittest_log.TOTALS.match(text):
            self._last_case = ""
        elif text.endswith(_FAILED_LIST):
            self._in_failed_list = True
            if "ctest" not in self._logbook.runners:
                self._logbook.run_ended("ctest", text)
        elif "% tests passed" in text:
            self._logbook.run_ended("ctest", text)
            self._count = ""
            self.close()
        elif text.startswith("Test project "):
            self.close()

    def close(self) -> None:
        if self._count and not self._running:
            self._logbook.stalls.append(
                f"ctest's output stops with {self._count} tests finished, and shows no test still running."
            )
        if self._last_case and not self._cases:
            self._logbook.stalls.append(
                f"{self._framework}'s output stops after the case {self._last_case} finished: it was setting up or "
                "tearing down a suite, and printed no totals."
            )
        for test in [*self._running.values(), *self._cases.values()]:
            self._logbook.never_finished(test)
        self._running, self._cases, self._reprinted = {}, {}, None
        self._count = self._last_case = ""

    def _take_result(self, result: ctest.Result) -> None:
        test = self._running.pop(result.number, None) or self._logbook.start(result.name)
        self._last_case = ""
        self._reprinted = test if result.outcome == "failed" else None
        if result.timed_out or result.crashed:
            test.fate = TIMED_OUT if result.timed_out else CRASHED
            self._logbook.never_finished(test)
            pace = self._pace(test)
            pace.timed_out_at_s = result.duration_s if result.timed_out else 0.0
            test.remark = pace.remark
        elif result.outcome == "failed":
            self._logbook.fail(test)
        if result.total:
            self._count = f"{result.done} of {result.total}" if result.done != result.total else ""
        self._logbook.progress("ctest")

    def _take_failed_row(self, name: str, status: str) -> None:
        """The list repeats the results, which a log that was cut may lack."""
        logbook = self._logbook
        if status not in ("Failed", "BAD_COMMAND"):
            logbook.never_finished(logbook.start(name, TIMED_OUT if status == "Timeout" else CRASHED))
        elif name not in logbook.failed and name not in logbook.unfinished:
            logbook.fail(logbook.start(name))

    def _pace(self, test: Started) -> _Pace:
        put(self._paces, test.name, self._paces.get(test.name) or _Pace())
        return self._paces[test.name]

    def _take_case(self, mark: gtest.Mark, speaker: int | None) -> None:
        name = mark.case[:MAX_TEXT]
        owner = self._reprinted if speaker is None else self._running.get(speaker)
        # No known ctest test owns the case: gtest runs alone, or under ctest -V the test began before the log does.
        if owner is None:
            if mark.outcome is None:
                self._logbook.overflowed |= put(self._cases, name, self._logbook.start(name))
            elif case := self._cases.pop(name, None):
                self._last_case = name
                if mark.outcome == "failed":
                    self._logbook.fail(case)
            self._logbook.progress("gtest")
            return
        if mark.duration_s is not None:
            pace = self._pace(owner)
            pace.cases, pace.in_cases_s = pace.cases + 1, pace.in_cases_s + mark.duration_s
            pace.longest_s = max(pace.longest_s, mark.duration_s)
            owner.remark = pace.remark
        # A test that failed is described by its failed case, any other by the case that it was left in.
        if owner.name in self._logbook.failed:
            owner.within = f"gtest case {name}" if mark.outcome == "failed" else owner.within
        else:
            owner.within = f"gtest case {name}" if mark.outcome is None else ""
        self._logbook.progress("ctest")
