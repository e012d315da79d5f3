"""Follow Julia's parallel test runners: their table of results, and what Distributed relays from workers."""

from __future__ import annotations

import re

from gputop_tests.commands.explain.logbook import CRASHED, MAX_TEXT, TIMED_OUT, Logbook, Started, put, quoted
from gputop_tests.logformats import julia
from gputop_tests.model.text import plural

# A log pasted into a web page may have lost its line breaks.
_LONGEST_ROW = 400
_LOST_BREAK = re.compile(r" (?=From worker \d|[\u250c\u2514] )|(?<=\d \|) (?=[A-Za-z])")
_TIMED_OUT = re.compile(r"Test timed out: (.{1,300})")
_SIGNAL = re.compile(r"\bsignal \(?\d+[\d.)]*(?: \(-?\d+\))?: ")
_EXPRESSION = re.compile(r"in expression starting at (\S{1,500}:[1-9]\d*)")
_TERMINATED = re.compile(r"Worker (\d{1,6}) terminated|ProcessExitedException\((\d{1,6})\)")
_BEGUN = re.compile(r"Testing Running tests|Test +\(Worker\)")
_OVER = re.compile(r"Testing finished in |Testing \S+ tests passed|errored during testing|^\s*(?:SUCCESS|FAILURE)$")
_CUES = re.compile(r"orker|Test|signal|in expression|SUCCESS|FAILURE|Exited")


class JuliaLog:
    def __init__(self, logbook: Logbook) -> None:
        self._logbook = logbook
        self._reset()

    def _reset(self) -> None:
        self._active = False
        self._running: dict[int, Started] = {}
        self._timed_out: dict[str, Started] = {}
        # Each worker's last result or line, oldest first.
        self._last_words: dict[int, str] = {}
        # By worker, the expression that it was in when a signal came. Worker 1 is the main process.
        self._places: dict[int, str] = {}
        self._signalled = False
        self._done = 0

    def wants(self, block: str) -> bool:
        followed = self._active or self._signalled
        return followed or "orker" in block or "Test" in block or "signal" in block or "|" in block or "\u2502" in block

    def take(self, text: str) -> None:
        if self.wants(text):
            for line in _LOST_BREAK.split(text) if len(text) > _LONGEST_ROW else (text,):
                self._take(line)

    def _take(self, text: str) -> None:
        cued = _CUES.search(text) is not None
        if cued:
            self._take_remarks(text)
        if row := julia.row(text):
            self._take_row(row)
        if not cued:
            return
        for ended in _TERMINATED.finditer(text):
            worker = int(ended[1] or ended[2])
            if test := self._running.pop(worker, None):
                self._lose(test, worker)
        if self._active and (over := _OVER.search(text)):
            self._logbook.run_ended("Julia", text[over.start() :][:80])
            self._active = False
            self.close()
        elif "Test Summary:" in text:
            # A serial run prints one for each top-level test set, so it ends nothing but the workers' part.
            self._done, self._last_words = 0, {}
            self._logbook.progress("Julia")

    def close(self) -> None:
        for worker, test in self._running.items():
            test.place = self._places.get(worker, "")
            self._logbook.never_finished(test)
        if self._active and not self._running and (self._last_words or self._places or not self._timed_out):
            self._logbook.runners.add("Julia")
            self._logbook.stalls.append(self._position())
        self._reset()

    def _take_remarks(self, text: str) -> None:
        if _BEGUN.search(text):
            self._active = True
        if timeout := _TIMED_OUT.search(text):
            test = next((t for t in self._running.values() if t.name == timeout[1]), self._logbook.start(timeout[1]))
            test.fate = TIMED_OUT
            put(self._timed_out, test.name, test)
            self._logbook.never_finished(test)
            self._logbook.progress("Julia")
        worker, said = julia.relayed(text) or (1, text)
        signalled, self._signalled = self._signalled, bool(_SIGNAL.search(said))
        if signalled and (expression := _EXPRESSION.search(said)):
            put(self._places, worker, expression[1])
            self._active = True
        elif worker != 1 and said:
            put(self._last_words, worker, f"printed {quoted(said, 120)} on line {self._logbook.line}")
            self._active = True

    def _take_row(self, row: julia.Row) -> None:
        self._active = True
        self._logbook.progress("Julia")
        name = next((known for known in self._timed_out if row.test.endswith(known)), row.test[:MAX_TEXT])
        if row.outcome is None:
            put(self._running, row.worker, self._logbook.start(name, within=f"worker {row.worker}"))
            return
        test = self._running.pop(row.worker, None) or self._logbook.start(name)
        self._done += 1
        put(self._last_words, row.worker, f"finished {name} on line {self._logbook.line}")
        if name in self._timed_out:
            self._lose(self._timed_out[name], row.worker)
        elif row.crashed or row.worker in self._places:
            self._lose(test, row.worker)
        elif row.outcome == "failed":
            self._logbook.fail(test)

    def _lose(self, test: Started, worker: int) -> None:
        test.fate = TIMED_OUT if test.name in self._timed_out else CRASHED
        test.within, test.place = f"worker {worker}", self._places.pop(worker, test.place)
        self._logbook.never_finished(test)

    def _position(self) -> str:
        count = f" after {plural(self._done, 'result')}" if self._done else ""
        sentences = [f"Julia's output stops{count} and names no test that was still running."]
        for worker, place in list(self._places.items())[:3]:
            who = "the main process" if worker == 1 else f"worker {worker}"
            sentences.append(f"A signal found {who} in the expression at {place}.")
        if self._last_words and not self._places:
            worker, words = next(iter(self._last_words.items()))
            sentences.append(f"Worker {worker} has been silent the longest: it {words}.")
        return " ".join(sentences)
