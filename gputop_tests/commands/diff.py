"""What changed between two runs: their environments, and how each test fared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gputop_tests.commands.report.phrases import moment, rest
from gputop_tests.model import events as ev
from gputop_tests.model.errors import UserError
from gputop_tests.model.results import CRASHED, HUNG, SKIPPED, TIMED_OUT, UNFINISHED, badness, name_of
from gputop_tests.model.text import duration, one_line, plural
from gputop_tests.recording.downloads import Found
from gputop_tests.recording.history import changes
from gputop_tests.recording.history.summary import Summary, summarise

MAX_LISTED_TESTS = 30
# A test is much slower when it takes both this many times as long and this much longer.
SLOWER_FACTOR, SLOWER_BY_S = 2.0, 1.0

_STUCK = (HUNG, CRASHED, TIMED_OUT, UNFINISHED)
_RAN_THROUGH = ("passed", "xpassed", "xfailed", "unknown")


@dataclass(frozen=True, slots=True)
class Result:
    # The outcome that the runner reported, or one of _STUCK.
    outcome: str
    duration_s: float


@dataclass(frozen=True, slots=True)
class TestChange:
    __test__ = False
    test: str
    # None when the test did not run.
    before: Result | None
    after: Result

    @property
    def slower_by_s(self) -> float:
        """How much longer the test takes now, or 0 unless it is much slower."""
        old_s, new_s = self.before.duration_s if self.before else 0.0, self.after.duration_s
        return new_s - old_s if new_s >= max(SLOWER_FACTOR * old_s, old_s + SLOWER_BY_S) else 0.0


@dataclass
class Comparison:
    changes: list[changes.Change]
    # Sections that only one of the runs recorded.
    not_compared: list[str]
    newly_stuck: list[TestChange] = field(default_factory=list)
    slower: list[TestChange] = field(default_factory=list)
    newly_failing: list[TestChange] = field(default_factory=list)
    no_longer_stuck: list[TestChange] = field(default_factory=list)


class Run:
    def __init__(self, found: Found) -> None:
        self.summary = Summary(folder=found.name)
        results = sorted(summarise(found.folder, self.summary), key=lambda each: badness(each[1]))
        outside = (each for each in self.summary.losses if not each.test)
        results += [(name_of(None, each.phase), each.outcome, each.lost_s) for each in outside]
        # Each test's worst result is the last.
        self.tests = {test: Result(outcome, duration_s) for test, outcome, duration_s in results}
        if not self.summary.started:
            raise UserError(f"Cannot compare the recording in {found.name}: {'; '.join(self.summary.flaws)}.")


def compare(before: Run, after: Run) -> Comparison:
    then, now = before.summary.environment, after.summary.environment
    lopsided = [name for name in changes.SECTIONS if (name in then) != (name in now)]
    found = Comparison(changes.compare(then, now), lopsided)
    for test, new in after.tests.items():
        old = before.tests.get(test)
        was, change = old.outcome if old else None, TestChange(test, old, new)
        if new.outcome in _STUCK:
            if was not in _STUCK or (was == UNFINISHED and new.outcome != UNFINISHED):
                found.newly_stuck.append(change)
        elif was in _STUCK and was != UNFINISHED and new.outcome != SKIPPED:
            found.no_longer_stuck.append(change)
        elif was not in ev.FAILING and new.outcome in ev.FAILING:
            found.newly_failing.append(change)
        elif was in _RAN_THROUGH and new.outcome in _RAN_THROUGH and change.slower_by_s:
            found.slower.append(change)
    found.newly_stuck.sort(key=lambda change: _STUCK.index(change.after.outcome))
    found.slower.sort(key=lambda change: -change.slower_by_s)
    return found


def diff_lines(before: Run, after: Run, found: Comparison) -> Iterator[str]:
    for label, run in (("A", before), ("B", after)):
        summary, tests = run.summary, plural(len(run.tests), "test")
        yield one_line(f"{label}  {summary.folder}: {moment(summary.started)} UTC on {summary.host}, {tests}")
    sections = {
        "GPU-related changes": [str(change) for change in found.changes if change.gpu_related],
        "Tests that newly hang or crash": _tests(found.newly_stuck),
        "Tests that became much slower": _tests(found.slower),
        "Tests that newly fail": _tests(found.newly_failing),
        "Tests that no longer hang or crash": _tests(found.no_longer_stuck),
        "Other changes": [str(change) for change in found.changes if not change.gpu_related],
    }
    for heading, lines in sections.items():
        if lines:
            yield from ("", heading, *(f"  {line}" for line in lines))
    if not any(sections.values()):
        yield from ("", "No recorded version or setting changed, and no test newly hangs, fails or is much slower.")
    if found.not_compared:
        yield from ("", f"Not compared, since only one of the runs recorded them: {', '.join(found.not_compared)}.")


def _tests(changes: Sequence[TestChange]) -> list[str]:
    lines = [
        f"{one_line(change.test, 300)}: {_result(change.before)} -> {_result(change.after)}"
        for change in changes[:MAX_LISTED_TESTS]
    ]
    return [*lines, *rest(len(changes), MAX_LISTED_TESTS, in_json=True)]


def _result(result: Result | None) -> str:
    if result is None:
        return "not run"
    if result.outcome in ("passed", "unknown"):
        return f"{'passed in' if result.outcome == 'passed' else 'ran for'} {duration(result.duration_s)}"
    return one_line(result.outcome, 40)
