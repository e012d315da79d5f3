"""One pytest run in a log, and what can be said if it stopped short."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from gputop_tests.commands.explain.dumps import Dump
from gputop_tests.commands.explain.logbook import CRASHED, RUNNING, Logbook, Started
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import plural


@dataclass
class Session:
    # The session's first line is in the log, so counts start from its first test.
    whole: bool
    # The test files that the command line named, in order.
    arguments: list[str] = field(default_factory=list)
    root: str = ""
    xdist: bool = False
    # The output is in pytest-sugar's format.
    sugar: bool = False
    collected: int | None = None
    signal_timeout_s: float | None = None
    # What verbose output shows.
    running: dict[str, Started] = field(default_factory=dict)
    last_result: str = ""
    # What rows of dots show.
    dots: bool = False
    file: str = ""
    file_ended: bool = False
    done_in_file: int = 0
    # The count is inexact: the tests printed something among the dots, or an error may have given one test two marks.
    rough: bool = False
    done: int = 0
    percent: int | None = None
    # The dumps since the last result; under xdist, all of them.
    dumps: list[tuple[int, Dump]] = field(default_factory=list)
    # The tests are over, and pytest is printing their reports.
    reporting: bool = False
    interrupted: bool = False

    def read_gauge(self, gauge: re.Match[str] | None) -> None:
        if gauge:
            self.percent = int(gauge["percent"] or int(gauge["done"]) * 100 // int(gauge["of"]))

    def stopped_short(self, logbook: Logbook) -> None:
        if self.sugar and self.collected and self.percent and abs(100 * self.done / self.collected - self.percent) >= 1:
            # The log holds only the last state of each row.
            self.done, self.rough = round(self.percent * self.collected / 100), self.collected > 100
        elif logbook.resumed and self.dots:
            self.whole, self.done, self.file, self.collected = False, 0, "", None
        running = list(self.running.values())
        if not self.xdist:
            running = running[-1:]
        for line, dump in self.dumps:
            test = self._dumped(dump, running)
            if test is None and dump.function and not self.running:
                test = Started(f"{self._relative(dump.file)}::{dump.function}", line, from_stack=True)
                running.append(test)
            if test is not None:
                test.fate = dump.fate
                test.place = f"{self._relative(dump.file)}:{dump.line}" if dump.function else dump.own_place
                test.remark = dump.remark
        for test in running:
            logbook.never_finished(test)
        if not running or running[0].from_stack:
            logbook.stalls.append(self._position(named=bool(running)))
        if self.signal_timeout_s and all(dump.fate == RUNNING for _, dump in self.dumps):
            logbook.unfired_timeout = (
                self.signal_timeout_s,
                f"pytest-timeout ({self.signal_timeout_s:g} s, signal method) printed nothing: "
                "its handler cannot run while a test waits in native code.",
            )

    def _dumped(self, dump: Dump, running: list[Started]) -> Started | None:
        matching = [test for test in running if TestId(test.name).function == dump.function]
        candidates = matching if self.xdist or not self.running else running
        return candidates[0] if len(candidates) == 1 else None

    def _relative(self, path: str) -> str:
        if self.file and re.search(rf"(?:^|[/\\]){re.escape(self.file)}$", path):
            return self.file
        return path.removeprefix(self.root + "/") if self.root else path

    def _position(self, named: bool) -> str:
        stopped = "crashed" if any(dump.fate == CRASHED for _, dump in self.dumps) and not self.xdist else "stopped"
        if self.whole and self.collected is None and not (self.dots or self.done):
            return f"pytest {stopped} during collection, before any test began."
        if self.percent == 100 or (self.collected and self.done == self.collected and not self.rough):
            return f"pytest {stopped} after its last test, in a teardown or at exit, and printed no summary."
        if self.collected and not (self.dots or self.done):
            return (
                f"pytest {stopped} after collecting {plural(self.collected, 'test')}. Either none finished, "
                "or a plugin printed the results in a format that explain does not know."
            )
        sentences = [f"pytest {stopped}{self._count()}.", self._whereabouts()]
        if named and self.xdist and self.dots:
            sentences.append("Under xdist, dots do not show whether a test went on after its stack was dumped.")
        elif not named and self.dots:
            sentences.append("Dots do not name the test; -v would.")
        elif not named and self.sugar:
            sentences.append("pytest-sugar names a test only once it has ended; -v with -p no:sugar names it first.")
        return " ".join(filter(None, sentences))

    def _count(self) -> str:
        about = "about " if self.rough and self.done else ""
        if self.whole and self.collected:
            return f" with {about}{min(self.done, self.collected)} of {plural(self.collected, 'test')} finished"
        if self.percent is not None:
            return f" after reaching {self.percent}%"
        return f" after {about}{plural(self.done, 'result')}" if self.done else ""

    def _whereabouts(self) -> str:
        if self.xdist or self.sugar:
            last = self.last_result or (self.sugar and self.file)
            return f"The last result was for {last}." if last else ""
        if self.last_result:
            return (
                f"The last result was for {self.last_result}, so it was in that test's teardown, "
                "or in the next test if the CI service dropped an unfinished line."
            )
        if self.file and self.file_ended:
            later = self.arguments[self.arguments.index(self.file) + 1 :] if self.file in self.arguments else []
            following = f"; the command names {later[0]} next" if later else ""
            return f"It had finished {self.file}, and the line for the next file is missing{following}."
        if self.file and self.rough:
            return f"It was in {self.file}."
        if self.file:
            teardown = f", or the teardown of test {self.done_in_file}" if self.done_in_file else ""
            return f"It was in {self.file}, at test {self.done_in_file + 1} of that file{teardown}."
        return ""
