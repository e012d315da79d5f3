"""What Julia's workers print, and the table of tests that Julia's own suite and the JuliaGPU packages print."""

from __future__ import annotations

import re
from dataclasses import dataclass

MAX_NAME = 300

_ROW = re.compile(r" \((\d{1,6})\) *[|\u2502] *(?:(started|failed|crashed) at |(\d{1,9}\.\d{1,9}) *[|\u2502])")
# The master writes this message and its newline separately, so other output can follow on the same line.
_AFTER_A_DEATH = re.compile(r"^Worker \d+ terminated\.")
_RELAYED = re.compile(r"\s*From worker (\d{1,6}):\s?")


@dataclass(frozen=True, slots=True)
class Row:
    test: str
    worker: int
    # None when the test begins. A row of timings is "unknown": failed assertions show only in the final summary.
    outcome: str | None
    crashed: bool
    duration_s: float | None


def row(line: str) -> Row | None:
    line = _AFTER_A_DEATH.sub("", line)
    if not (found := _ROW.search(line)) or not (name := line[: found.start()].strip()[-MAX_NAME:]):
        return None
    worker, word, seconds = found.groups()
    outcome = None if word == "started" else "failed" if word else "unknown"
    return Row(name, int(worker), outcome, word == "crashed", float(seconds) if seconds else None)


def relayed(line: str) -> tuple[int, str] | None:
    """The worker and what it printed, for a line that Distributed passed on."""
    line = _AFTER_A_DEATH.sub("", line)
    found = _RELAYED.match(line)
    return (int(found[1]), line[found.end() :]) if found else None
