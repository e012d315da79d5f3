"""Follow the output of ``bazel test``, in which each target counts as one test."""

from __future__ import annotations

import re

from gputop_tests.commands.explain.inner_run import InnerRun
from gputop_tests.commands.explain.logbook import MAX_TEXT, TIMED_OUT, Logbook, Started, put

_LABEL = r"(?:@{1,2}[\w.~+-]{0,200})?//[^\s:]{0,500}:[^\s;]{1,500}"
# The line that Bazel prints as a test ends, unless the test simply passed.
_ATTEMPT = re.compile(rf"(FAIL|FAILED|TIMEOUT|FLAKY|PASS|PASSED): ({_LABEL}) (?:\(.*\) )?\((?:see |Summary\))")
# A row of the closing table. A target may be followed by its configuration, and a status may be cached.
_ROW = re.compile(
    rf"({_LABEL}) +(?:\([^)]{{1,80}}\) +){{0,2}}"
    r"(PASSED|FLAKY|TIMEOUT|FAILED TO BUILD|FAILED|INCOMPLETE|NO STATUS|SKIPPED|REMOTE FAILURE)(?:$|,| in )"
)
_PROGRESS = re.compile(r"\[[\d,]+ / [\d,]+\] (?:(\d{1,9}) / (\d{1,9}) tests)?")
# A test that only waits for its turn has [Sched] before it. On a narrow terminal, the start of a label is cut off.
_RUNNING = re.compile(rf"(?:^ +|[\d]\] |; )Testing ({_LABEL}|\.\.\.[^\s;]{{1,500}})")
_OUTPUT = re.compile(rf"={{20}} Test output for ({_LABEL})(?: \(.*\))?:$")
_END_OF_OUTPUT = "=" * 80
_FOUND = re.compile(r"INFO: Found (?:\d+ targets? and )?[1-9]\d* test targets?")
_TOTALS = re.compile(r"Executed \d+ out of \d+ tests?: ")
_INTERRUPTED = re.compile(r"Bazel (?:received an interrupt|caught \w+ signal)|ERROR: build interrupted")


class BazelLog:
    def __init__(self, logbook: Logbook) -> None:
        self._logbook = logbook
        self._reset()

    def _reset(self) -> None:
        self._active = self._interrupted = False
        # The tests that the last progress report showed.
        self._running: dict[str, Started] = {}
        # The tests that have failed or timed out so far. A later attempt may still pass.
        self._troubled: dict[str, Started] = {}
        # How many tests have finished, like "2 of 3".
        self._count = ""

    def wants(self, block: str) -> bool:
        return self._active or "//" in block or " test target" in block or "Executed " in block

    def take(self, text: str) -> None:
        if text[0] == "[" and (progress := _PROGRESS.match(text)) and (self._active or "Testing " in text):
            self._take_progress(progress)
        elif text[0] == "I" and _FOUND.match(text):
            self.close()
            self._note()
        elif text[0] == "E" and _TOTALS.match(text):
            self._active = self._interrupted and not self._running
            self._running = self._running if self._interrupted else {}
            self.close()
            self._logbook.run_ended("Bazel", text)
        elif self._active and _INTERRUPTED.search(text):
            self._interrupted = True
        if self._active and "Testing " in text and (running := _RUNNING.search(text)):
            put(self._running, running[1], self._logbook.start(running[1]))
        elif "//" in text:
            self._take_result(text)

    def close(self) -> None:
        for test in self._troubled.values():
            (self._logbook.never_finished if test.fate == TIMED_OUT else self._logbook.fail)(test)
        for test in self._running.values():
            self._logbook.never_finished(self._troubled.get(test.name, test))
        if self._active and (self._count or not self._running):
            count = f" with {self._count} tests finished" if self._count else ""
            self._logbook.stalls.append(
                f"Bazel stopped{count}{'' if self._running else ', and shows no test running'}."
            )
        self._reset()

    def _note(self) -> None:
        self._active = True
        self._logbook.progress("Bazel")

    def _take_progress(self, progress: re.Match[str]) -> None:
        self._note()
        # What Bazel reports while it shuts down says nothing about what held it up.
        if not self._interrupted:
            self._running = {}
            self._count = f"{progress[1]} of {progress[2]}" if progress[1] else self._count

    def _take_result(self, text: str) -> None:
        if output := _OUTPUT.match(text):
            test = self._troubled.get(output[1]) or self._logbook.start(output[1])
            self._logbook.inner_run = InnerRun(self._logbook, test, _printed_by_test)
            return
        if attempt := _ATTEMPT.match(text):
            status, label = attempt.groups()
        elif row := _ROW.match(text):
            label, status = row.groups()
        else:
            return
        self._note()
        shown = next((each for each in self._running if label.endswith(each.removeprefix("..."))), "")
        was_running = self._running.pop(shown, None)
        if status == "INCOMPLETE":
            self._logbook.never_finished(self._logbook.start(label))
        elif status == "NO STATUS" and was_running:
            was_running.name = label[:MAX_TEXT]
            self._running[label] = was_running
        elif status in ("FAIL", "FAILED", "TIMEOUT"):
            test = self._troubled.get(label) or self._logbook.start(label)
            test.fate = TIMED_OUT if status == "TIMEOUT" else test.fate
            put(self._troubled, label, test)
        elif status != "PASS":
            self._troubled.pop(label, None)


def _printed_by_test(text: str) -> str | None:
    return None if text == _END_OF_OUTPUT or _ROW.match(text) else text
