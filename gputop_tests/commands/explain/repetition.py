"""Find retry loops: lines that say so, and a log that ends by repeating itself."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from gputop_tests.alerts import wording
from gputop_tests.commands.explain.logbook import MAX_TEXT, Logbook, put, quoted
from gputop_tests.commands.explain.messages import RETRY_LOOP, Cause
from gputop_tests.diagnosis.progress.repeats import shape, weight
from gputop_tests.logformats.ci_prefixes import Line
from gputop_tests.model.text import duration

# A quick filter for lines about retrying. The words lack their first letters, which may be capitals.
CUES = ("etry", "etries", "ttempt", "rying", "econnect", "aiting for", "RETRY")
_RETRYING = re.compile(r"(?i)\b(?:retry(?:ing)?|attempt|trying again|reconnect(?:ing)?|waiting for)\b")
_MIN_RETRIES = 3
# A line that does not mention retrying needs more repeats to count as a loop.
_MIN_REPEATS = 5
# Between two attempts there may be a traceback.
_MAX_LINES_BETWEEN = 100
_MAX_LOOPS = 16
_MAX_CYCLE = 20
# A dying job may print up to this many lines after the loop.
_MAX_LAST_WORDS = 5


@dataclass(slots=True)
class _Loop:
    text: str
    step: str
    first_line: int
    first_s: float | None
    last_line: int
    last_s: float | None
    count: int = 1
    # The loop may have begun before the remembered lines, so ``count`` is a lower bound.
    at_least: bool = False
    # The shapes of its lines.
    shapes: frozenset[str] = frozenset()


class Loops:
    def __init__(self, logbook: Logbook) -> None:
        self._logbook = logbook
        self._open: dict[str, _Loop] = {}
        # Only the latest loop is reported, since it is the nearest to the job's end.
        self._last: _Loop | None = None

    def take(self, text: str, at_s: float | None) -> None:
        logbook, text = self._logbook, text[:MAX_TEXT]
        if logbook.progress_line == logbook.line or not _RETRYING.search(text) or text.lstrip().startswith("File "):
            return
        key = shape(text)
        loop = self._open.get(key)
        if loop is None or loop.last_line < max(logbook.progress_line, logbook.line - _MAX_LINES_BETWEEN):
            loop = _Loop(text, logbook.step, logbook.line, at_s, logbook.line, at_s, shapes=frozenset([key]))
        else:
            loop.count, loop.last_line, loop.last_s = loop.count + 1, logbook.line, at_s
        put(self._open, key, loop, _MAX_LOOPS)
        if loop.count >= _MIN_RETRIES:
            self._last = loop

    def look_back(self) -> None:
        """See whether the lines just read are a cycle, whatever they say."""
        lines = [line for line in self._logbook.recent if line[0] > self._logbook.progress_line]
        shapes = [shape(text) for _, _, text in lines]
        for end in range(len(lines), max(len(lines) - _MAX_LAST_WORDS, 1) - 1, -1):
            for period in range(1, _MAX_CYCLE + 1):
                start = end - period
                while start > 0 and shapes[start - 1] == shapes[start - 1 + period]:
                    start -= 1
                if start < 0 or (end - start) // period < _MIN_REPEATS:
                    continue
                number, first_s, text = max(lines[start : start + period], key=lambda line: weight(line[2]))
                last_line, last_s, _ = lines[end - 1]
                # Lines that came all at once are a table or a stack.
                at_once = first_s is not None and last_s is not None and last_s - first_s < 1
                known = self._last is not None and self._last.last_line >= number
                if not at_once and not known and re.search("[a-z]{3}", shape(text)) and not text[0].isspace():
                    cut = start == 0 and len(lines) == self._logbook.recent.maxlen
                    count = (end - start) // period
                    cycle = frozenset(shapes[start : start + period])
                    self._last = _Loop(text, self._logbook.step, number, first_s, last_line, last_s, count, cut, cycle)
                return

    def line_before(self, blocks: Iterable[list[Line]]) -> Line | None:
        """Read the log again for the last line before the loop, which may have hidden it for hours."""
        assert self._last
        first_line, shapes, found = self._last.first_line, self._last.shapes, None
        for block in takewhile(lambda block: not block or block[0][0] < first_line, blocks):
            earlier = (each for each in reversed(block) if each[0] < first_line and each[2][:1].strip())
            news = (each for each in earlier if shape(each[2].rstrip()[:MAX_TEXT]) not in shapes)
            found = next((each for each in news if not each[2].startswith(wording.PROGRAM)), found)
        return found

    def cause(self, job_ended: bool) -> Cause | None:
        loop = self._last
        # If tests went on after the loop, it did not hold the job up for good.
        if loop is None or loop.last_line < self._logbook.progress_line:
            return None
        retrying = _RETRYING.search(loop.text)
        # After the tests, repeated lines are more likely an upload's progress counter than a loop.
        if not retrying and not job_ended and self._logbook.runners and not self._logbook.stopped_short:
            return None
        detail = "" if retrying else " or other output that only repeats"
        detail += f", printed {'at least ' if loop.at_least else ''}{loop.count} times"
        if loop.first_s is not None and loop.last_s is not None and loop.last_s > loop.first_s:
            detail += f" over {duration(loop.last_s - loop.first_s)}"
        if loop.step:
            detail += f" in the step {quoted(loop.step, 120)}"
        return Cause(RETRY_LOOP, loop.first_line, loop.text, detail)
