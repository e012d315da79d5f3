"""Makes the one pass over a log, handing its lines to every runner's reader."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from gputop_tests.commands.explain import repetition
from gputop_tests.commands.explain.bazel_log import BazelLog
from gputop_tests.commands.explain.ctest_log import CtestLog
from gputop_tests.commands.explain.dumps import Dump, LastDump
from gputop_tests.commands.explain.julia_log import JuliaLog
from gputop_tests.commands.explain.lit_log import LitLog
from gputop_tests.commands.explain.logbook import MAX_TEXT, Logbook, Reader
from gputop_tests.commands.explain.messages import JOB_ENDED, RETRY_LOOP, Cause, Message, causes_in, signs_in
from gputop_tests.commands.explain.monitor_log import MonitorLog
from gputop_tests.commands.explain.pytest_log import PytestLog
from gputop_tests.commands.explain.reading import LogFile
from gputop_tests.commands.explain.unittest_log import UnittestLog
from gputop_tests.logformats.ci_prefixes import Line, without_prefixes
from gputop_tests.model import durations

MIN_SILENCE_S = 10.0
SILENCES = 3

# A command as echoed by sh -x, by GitLab and Buildkite, and by GitHub Actions.
_STEP = re.compile(r"(?:\+{1,2} |\$ |##\[group\]Run )(\S.*)")
# CircleCI's own lines have no time, but this one says how long the silence was.
_NO_OUTPUT = re.compile(r"Too long with no output \(exceeded ((?:\d{1,6}[hms]){1,3})\)")


@dataclass(frozen=True, slots=True)
class Silence:
    seconds: float
    # The number and text of the line before the silence, and the text of the line after it.
    line: int
    before: str
    after: str


@dataclass
class LogReport:
    log: LogFile
    logbook: Logbook = field(default_factory=Logbook)
    # The first line that shows each kind of cause.
    causes: dict[Message, Cause] = field(default_factory=dict)
    # Longest first.
    silences: list[Silence] = field(default_factory=list)
    timed: bool = False
    # The last line before the CI service ended the job, or else the log's last; None in an empty log.
    last_words: Line | None = None
    last_step: str = ""
    # What was printed from the last run's totals to ``last_words``, if no test or step began in between.
    after_totals: list[str] | None = None
    # The last stack dump, if no test began or ended after it.
    dump: Dump | None = None
    # The last line before a loop in which the log ends.
    before_loop: Line | None = None
    # If tests kept their pace until the job was ended: the time since the last began or ended, and the longest such.
    pace_s: tuple[float, float] | None = None


def scan(log: LogFile) -> LogReport:
    report = LogReport(log)
    scanner = _Scanner(report)
    for lines in without_prefixes(log.blocks()):
        scanner.take(lines)
    scanner.close()
    return report


class _Scanner:
    """Fills in a report."""

    def __init__(self, report: LogReport) -> None:
        self._report = report
        self._logbook = logbook = report.logbook
        self._monitor, self._dumps = MonitorLog(logbook), LastDump(logbook)
        kinds = (PytestLog, CtestLog, JuliaLog, UnittestLog, LitLog, BazelLog)
        self._readers: list[Reader] = [*(kind(logbook) for kind in kinds), self._dumps]
        self._loops = repetition.Loops(logbook)
        self._last_s: float | None = None
        # When a test of the current run last began or ended, and the longest time between two such lines.
        self._progress_s: float | None = None
        self._longest_gap_s = 0.0

    def take(self, lines: list[Line]) -> None:
        block = "\n".join(line[2] for line in lines)
        signs, causes = signs_in(block), self._report.causes
        loop_cues = [cue for cue in repetition.CUES if cue in block]
        logbook, takers = self._logbook, [reader.take for reader in self._readers if reader.wants(block)]
        has_ours = self._monitor.wants(block)
        for number, at_s, text in lines:
            logbook.line, text = number, text.rstrip()
            # The monitor's lines are not the run's: they end no silence and make no loop.
            if has_ours and not logbook.inner_run and self._monitor.take(text):
                for cause in causes_in(number, text, signs):
                    causes.setdefault(cause.kind, cause)
                continue
            if signs and (quiet := _NO_OUTPUT.search(text)):
                self._silence(durations.seconds(quiet[1]), text)
            elif at_s is not None:
                self._report.timed = True
                if self._last_s is not None and at_s - self._last_s >= MIN_SILENCE_S:
                    self._silence(at_s - self._last_s, text)
            # A line without a time may have come at any moment, so no silence is known around it.
            if text or at_s is not None:
                self._last_s = at_s
            if not text:
                continue
            if logbook.inner_run:
                logbook.inner_run.take(text)
            # The line that ends an inner run is the outer runner's again.
            if not logbook.inner_run:
                for take in takers:
                    take(text)
            if text[0] in "+$#" and (step := _STEP.match(text)):
                logbook.step, logbook.step_line = step[1][:MAX_TEXT], number
            if logbook.progress_line == number:
                self._note_progress(at_s)
            for cause in causes_in(number, text, signs) if signs else ():
                if cause.kind is JOB_ENDED and JOB_ENDED not in causes:
                    self._note_the_end(at_s)
                causes.setdefault(cause.kind, cause)
            for cue in loop_cues:
                if cue in text:
                    self._loops.take(text, at_s)
                    break
            logbook.recent.append((number, at_s, text[:MAX_TEXT]))

    def close(self) -> None:
        report, job_ended = self._report, JOB_ENDED in self._report.causes
        if not job_ended:
            self._note_the_end(None)
        for reader in filter(None, [self._logbook.inner_run, *self._readers]):
            reader.close()
        # The monitor's reader closes last, since what it says of a test overrides the other readers.
        self._monitor.close()
        report.dump = self._dumps.unanswered
        if loop := self._loops.cause(job_ended):
            report.causes[RETRY_LOOP] = loop
            report.before_loop = self._loops.line_before(without_prefixes(report.log.blocks()))

    def _note_the_end(self, at_s: float | None) -> None:
        report, logbook, totals = self._report, self._logbook, self._logbook.totals
        self._loops.look_back()
        report.last_words = logbook.recent[-1] if logbook.recent else None
        report.last_step = logbook.step
        if totals and max(logbook.progress_line, logbook.step_line) <= totals.line:
            report.after_totals = [text for number, _, text in logbook.recent if number > totals.line]
        if at_s is not None and self._progress_s is not None and 0 <= at_s - self._progress_s < self._longest_gap_s:
            report.pace_s = at_s - self._progress_s, self._longest_gap_s

    def _note_progress(self, at_s: float | None) -> None:
        totals = self._logbook.totals
        if totals and totals.line == self._logbook.line:
            at_s, self._longest_gap_s = None, 0.0
        elif at_s is not None and self._progress_s is not None:
            self._longest_gap_s = max(self._longest_gap_s, at_s - self._progress_s)
        self._progress_s = at_s

    def _silence(self, seconds: float, after: str) -> None:
        silences = self._report.silences
        if self._logbook.recent and (len(silences) < SILENCES or seconds > silences[-1].seconds):
            line, _, before = self._logbook.recent[-1]
            silences.append(Silence(round(seconds, 3), line, before, after[:MAX_TEXT]))
            self._report.silences = sorted(silences, key=lambda silence: -silence.seconds)[:SILENCES]


def most_telling(logs: Iterable[LogFile]) -> list[LogReport]:
    """The reports on the jobs that stalled or died; if none did, of those that come nearest."""

    def nearness(found: LogReport) -> tuple[bool, ...]:
        logbook = found.logbook
        if logbook.stopped_short or JOB_ENDED in found.causes:
            return (True,)
        return False, bool(logbook.failed or found.causes), bool(logbook.runners), found.last_words is not None

    best: list[LogReport] = []
    for found in map(scan, logs):
        if not best or nearness(found) > nearness(best[0]):
            best = [found]
        elif nearness(found) == nearness(best[0]):
            best.append(found)
    return best if any(nearness(best[0])[:3]) else best[:1]
