"""Follow the output of unittest -v."""

from __future__ import annotations

import re

from gputop_tests.commands.explain.logbook import Logbook, Started

# Python 3.11 added the method's name to the part in brackets. A docstring moves the dots to the next line.
_STARTED = re.compile(r"\s*(test\w{0,400}) \((\w[\w.]{0,500})\)(?: \.\.\.|$)")
_RESULT = re.compile(
    r"(?:^\s*|\.\.\. )(ok|FAIL|ERROR|skip(?:ped)?\b.*|expected failure|unexpected success)(?: \(.*s\))?$"
)
TOTALS = re.compile(r"\s*Ran \d+ tests? in ")


class UnittestLog:
    def __init__(self, logbook: Logbook) -> None:
        self._logbook = logbook
        self._running: Started | None = None
        # The last test that finished, until the totals come.
        self._last = ""

    def wants(self, block: str) -> bool:
        return self._running is not None or " (" in block or "Ran " in block

    def take(self, text: str) -> None:
        if " (" in text and (started := _STARTED.match(text)):
            method, owner = started.groups()
            self._running = self._logbook.start(owner if owner.endswith(f".{method}") else f"{owner}.{method}")
            self._logbook.progress("unittest")
        if "Ran " in text and TOTALS.match(text):
            self._running, self._last = None, ""
            self._logbook.run_ended("unittest", text)
        elif self._running is not None and (result := _RESULT.search(text[-500:])):
            if result[1] in ("FAIL", "ERROR"):
                self._logbook.fail(self._running)
            self._last, self._running = self._running.name, None
            self._logbook.progress("unittest")

    def close(self) -> None:
        if self._running is not None:
            self._logbook.never_finished(self._running)
        elif self._last:
            self._logbook.stalls.append(
                f"unittest's output stops after {self._last} finished, with no totals. It was in a fixture, "
                "or in the next test if the CI service dropped an unfinished line."
            )
