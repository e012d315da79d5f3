"""The lines that LLVM's lit prints. It names a test only once that has ended."""

from __future__ import annotations

import re
from typing import NamedTuple

_OUTCOMES = {
    **dict.fromkeys(("PASS", "FLAKYPASS", "FIXED"), "passed"),
    **dict.fromkeys(("FAIL", "XPASS", "UNRESOLVED", "TIMEOUT"), "failed"),
    **dict.fromkeys(("UNSUPPORTED", "SKIPPED", "EXCLUDED"), "skipped"),
    "XFAIL": "xfailed",
}
_HEADER = re.compile(r"-- Testing: (\d{1,9})(?: of \d+)? tests, (?:\d+ (?:workers|threads)|single process) --")
_RESULT = re.compile(rf"({'|'.join(_OUTCOMES)}): (.+) \((\d{{1,9}}) of (\d{{1,9}})(?:, \d+ of \d+ attempts)?\)")


class Result(NamedTuple):
    test: str
    # lit's own word, such as TIMEOUT.
    code: str
    # How many tests have ended with this one, and how many there are.
    number: int
    total: int

    @property
    def outcome(self) -> str:
        return _OUTCOMES[self.code]


def total(line: str) -> int | None:
    """How many tests will run, if this is the line that opens a run."""
    found = _HEADER.match(line.lstrip())
    return int(found[1]) if found else None


def result(line: str) -> Result | None:
    found = _RESULT.fullmatch(line.strip()) if " :: " in line and line.rstrip().endswith(")") else None
    return Result(found[2], found[1], int(found[3]), int(found[4])) if found else None
