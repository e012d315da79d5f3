"""The lines in which gtest says that a case began or ended."""

from __future__ import annotations

import re
from dataclasses import dataclass

# The mark may be anywhere in the line, because a case may have left output of its own before it.
_MARK = re.compile(r"\[ {1,7}(RUN|OK|FAILED|SKIPPED) {1,6}\] ([\w/]{1,500}\.[\w/]{1,500})")
_MILLISECONDS = re.compile(r"\((\d{1,12}) ms\)\s*$")
_OUTCOMES = {"RUN": None, "OK": "passed", "FAILED": "failed", "SKIPPED": "skipped"}


@dataclass(frozen=True, slots=True)
class Mark:
    case: str
    # None when the case begins.
    outcome: str | None
    # None in the list of failures at the end of a run, and under --gtest_print_time=0.
    duration_s: float | None


def mark(line: str) -> Mark | None:
    if not (found := _MARK.search(line)):
        return None
    took = _MILLISECONDS.search(line[-40:])
    return Mark(found[2], _OUTCOMES[found[1]], int(took[1]) / 1000 if took else None)
