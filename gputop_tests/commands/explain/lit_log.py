"""Follow the output of LLVM's lit."""

from __future__ import annotations

import re

from gputop_tests.commands.explain.inner_run import InnerRun
from gputop_tests.commands.explain.logbook import MAX_TEXT, TIMED_OUT, Logbook, Started
from gputop_tests.logformats import lit
from gputop_tests.model.text import plural

_RULE = "*" * 20
_OUTPUT_MARK = re.compile(r"^# \| ?")
_GROUP = re.compile(r"(Timed Out|Failed|Failing) Tests \(\d+\):$")
_TOTALS = re.compile(r"Testing Time: |Total Discovered Tests: ")
_CUT_SHORT = re.compile(r"(?:interrupted by user|reached timeout), skipping remaining tests")


class LitLog:
    def __init__(self, logbook: Logbook) -> None:
        self._logbook = logbook
        self._reset(None)

    def _reset(self, total: int | None) -> None:
        # How many tests the run has, or None outside a run.
        self._total = total
        self._last: lit.Result | None = None
        self._test: Started | None = None
        self._results = 0
        # The heading of the list of tests that is being printed.
        self._group = ""
        # In succinct mode lit draws a progress bar, and prints no line for a test that passes.
        self._succinct = False
        self._cut_short = False

    def wants(self, block: str) -> bool:
        return self._total is not None or " :: " in block or "Test" in block

    def take(self, text: str) -> None:
        if "Testing" in text and (total := lit.total(text)) is not None:
            self.close()
            self._reset(total)
            self._logbook.progress("lit")
        elif result := lit.result(text):
            self._take_result(result)
        elif self._group and text[0] == " " and " :: " in text:
            self._record(text.strip(), timed_out=self._group == "Timed Out")
        elif text[-2:] == "):" and (group := _GROUP.match(text)):
            self._group = group[1]
        elif (self._total is not None or self._group) and _TOTALS.match(text):
            if self._cut_short:
                self.close()
            self._reset(None)
            self._logbook.run_ended("lit", text)
        elif self._total is not None:
            self._take_other(text)

    def close(self) -> None:
        if self._total is not None:
            self._logbook.stalls.append(self._position(self._total))

    def _take_result(self, result: lit.Result) -> None:
        self._total, self._last, self._test = result.total, result, None
        self._results += 1
        self._succinct |= self._results != result.number and result.outcome == "failed"
        if result.outcome == "failed":
            self._test = self._record(result.test, timed_out=result.code == "TIMEOUT")
        self._logbook.progress("lit")

    def _take_other(self, text: str) -> None:
        if self._test and text.startswith(f"{_RULE} TEST '"):
            self._logbook.inner_run = InnerRun(self._logbook, self._test, _printed_by_test)
        self._succinct |= text.startswith("Testing: ")
        self._cut_short |= bool(_CUT_SHORT.search(text))

    def _record(self, name: str, timed_out: bool) -> Started:
        logbook = self._logbook
        test = logbook.failed.get(name[:MAX_TEXT]) or logbook.start(name)
        logbook.runners.add("lit")
        logbook.fail(test)
        if timed_out:
            test.fate = TIMED_OUT
            logbook.never_finished(test)
        return test

    def _position(self, total: int) -> str:
        done = self._last.number if self._last else 0
        if done == total:
            return "lit stopped after its last test, and printed no totals."
        if self._succinct and not done:
            count = f"before the end of its {plural(total, 'test')}"
        else:
            count = f"with {'at least ' * self._succinct}{done} of {plural(total, 'test')} finished"
        last = f" The last result was for {self._last.test}." if self._last else ""
        return f"lit stopped {count}.{last} lit names a test only once it has ended; --timeout would end a stuck one."


def _printed_by_test(text: str) -> str | None:
    return None if text == _RULE or lit.result(text) else _OUTPUT_MARK.sub("", text)
