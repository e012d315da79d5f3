"""What the readers of each runner's output have found so far."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from gputop_tests.logformats.ci_prefixes import Line
from gputop_tests.model.text import one_line

# No table of tests grows past this; the oldest entry makes room.
MAX_TESTS = 2000
# Test names and remembered lines are cut to this length.
MAX_TEXT = 1000
RECENT_LINES = 200

RUNNING = "never finished"
TIMED_OUT = "timed out"
CRASHED = "crashed"
ENDED = "was ended by gputop-tests"

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


@dataclass(slots=True)
class Started:
    """A test that the log names, with the line on which it was first named."""

    name: str
    line: int
    fate: str = RUNNING
    # Like "gtest case Fence.Waits" or "worker 7".
    within: str = ""
    # Where a stack dump shows it, like "test_ring.py:8".
    place: str = ""
    # Only a stack named it, so a class or parameters may be missing from the name.
    from_stack: bool = False
    # One more sentence about the test, such as its dump's innermost frame.
    remark: str = ""


@dataclass(slots=True)
class Totals:
    """The lines with which a runner closes its run."""

    runner: str
    line: int
    text: str


@dataclass
class Logbook:
    # The number of the line being read.
    line: int = 0
    # The latest lines before this one that were not blank.
    recent: deque[Line] = field(default_factory=lambda: deque(maxlen=RECENT_LINES))
    # The last line on which a test began or ended.
    progress_line: int = 0
    # The last command that a shell or the CI service echoed.
    step: str = ""
    step_line: int = 0
    # The totals of the last run that printed any.
    totals: Totals | None = None
    # The run inside a test whose output is being printed. While there is one, no other reader gets a line.
    inner_run: Reader | None = None
    # The monitor has ended a test. pytest may then print its dots anew, so they cannot be counted.
    resumed: bool = False
    runners: set[str] = field(default_factory=set)
    unfinished: dict[str, Started] = field(default_factory=dict)
    # More tests were unfinished than the table holds.
    overflowed: bool = False
    failed: dict[str, Started] = field(default_factory=dict)
    # What is known of runs that stopped without naming a test.
    stalls: deque[str] = field(default_factory=lambda: deque(maxlen=3))
    # A pytest-timeout limit that never fired, and a sentence that says why. The sentence is shown only if the CI
    # service ended the job and, where the log has times, a silence outlasted the limit.
    unfired_timeout: tuple[float, str] | None = None

    @property
    def stopped_short(self) -> bool:
        return bool(self.unfinished or self.stalls)

    def start(self, name: str, fate: str = RUNNING, within: str = "") -> Started:
        return Started(name[:MAX_TEXT], self.line, fate, within)

    def progress(self, runner: str) -> None:
        self.runners.add(runner)
        self.progress_line = self.line

    def run_ended(self, runner: str, text: str) -> None:
        self.progress(runner)
        self.totals = Totals(runner, self.line, text[:MAX_TEXT].strip("= "))

    def never_finished(self, test: Started) -> None:
        self.overflowed |= put(self.unfinished, test.name, self.unfinished.get(test.name, test))

    def fail(self, test: Started) -> None:
        put(self.failed, test.name, test)


class Reader(Protocol):
    """Follows one runner's output."""

    def wants(self, block: str) -> bool:
        """Whether any line in this block can matter. If not, ``take`` is skipped for the whole block."""
        return True

    def take(self, text: str) -> None:
        """Read the next line that is not blank."""

    def close(self) -> None:
        """Record what was still running, since the log is over."""


def put(table: dict[_Key, _Value], key: _Key, value: _Value, most: int = MAX_TESTS) -> bool:
    """Add an entry as the table's newest. Returns whether the oldest was dropped to make room."""
    table.pop(key, None)
    table[key] = value
    if len(table) <= most:
        return False
    del table[next(iter(table))]
    return True


def quoted(text: str, width: int = 200) -> str:
    return f'"{one_line(text.strip(), width)}"'
