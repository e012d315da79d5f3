"""The lines in which ctest says that a test began or ended."""

from __future__ import annotations

import re
from dataclasses import dataclass

# A longer line is a test's own output.
MAX_LINE = 4096

_STARTED = re.compile(r"\s*Start +(\d{1,9}): (\S.*?)\s*$")
# With --repeat, only a test's last result has the count.
_RESULT = re.compile(
    r"\s*(?:(\d{0,9})/(\d{1,9}) +|\d* +)?(?:Test|MemCheck) +#(\d{1,9}): (\S.*?) \.+ *(?:\*\*\*)?([A-Z].*)"
)
_SECONDS = re.compile(r"(\d{1,9}\.\d{1,9}) sec$")
_SPEAKER = re.compile(r"(\d{1,9}): ")


@dataclass(frozen=True, slots=True)
class Start:
    number: int
    name: str


@dataclass(frozen=True, slots=True)
class Result:
    number: int
    name: str
    # passed, failed or skipped.
    outcome: str
    # In ctest's words: Passed, Timeout, Exception: SegFault and so on.
    status: str
    duration_s: float
    done: int | None
    total: int | None

    @property
    def timed_out(self) -> bool:
        return self.status.startswith("Timeout")

    @property
    def crashed(self) -> bool:
        return "Exception" in self.status


def started(line: str) -> Start | None:
    found = _STARTED.match(line) if len(line) <= MAX_LINE else None
    return Start(int(found[1]), found[2]) if found else None


def result(line: str) -> Result | None:
    if len(line) > MAX_LINE or not (found := _RESULT.match(line.rstrip())):
        return None
    done, total, number, name, status = found.groups()
    seconds = _SECONDS.search(status)
    # The reason for a failure can push the time onto another line.
    if not seconds and "***" not in line:
        return None
    status = status[: seconds.start()].strip() if seconds else status
    skipped = status.startswith("Skipped") or "Disabled" in status
    outcome = "passed" if status.startswith("Passed") else "skipped" if skipped else "failed"
    duration_s = float(seconds[1]) if seconds else 0.0
    return Result(int(number), name, outcome, status, duration_s, int(done) if done else None, int(total or 0) or None)


def speaker(line: str) -> int | None:
    """The number of the test that printed a line, under ctest -V."""
    found = _SPEAKER.match(line)
    return int(found[1]) if found else None
