"""Puts what a log showed into words."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from gputop_tests.commands.explain.dumps import Dump
from gputop_tests.commands.explain.logbook import CRASHED, MAX_TESTS, RUNNING, Started, quoted
from gputop_tests.commands.explain.messages import ABORT, JOB_ENDED, MESSAGES, RETRY_LOOP, Cause
from gputop_tests.commands.explain.scan import LogReport
from gputop_tests.logformats.faulthandler import parse_line
from gputop_tests.model.text import duration, one_line, plain, plural

_NAMED_IN_SUMMARY = 3
_NOTABLE_SILENCE_S = 60.0
_EXHAUSTION = ("descriptors", "out-of-memory", "disk-full")
# What a shell or a CI service says of a command that `timeout` or a signal ended.
_KILLED = re.compile(r"\b(?:Terminated|Killed)\b|exit (?:code|status) (?:124|137|143)\b")
# What follows a runner's totals without showing that anything else has begun: indented lists, and warnings.
_CLOSING_WORDS = re.compile(
    r"\s|OK\b|FAILED |\[ +[A-Z]+ +\] |Generat\w+ XML|Total (?:Test time|Discovered)|The following tests"
    r"|There were tests whose|Extension modules: |Exception ignored"
    r"|Errors while running CTest|Label Time Summary|.{0,200}(?i:warning)"
)
# After more lines than this, something else has plainly been running.
_MAX_DOUBTFUL_LINES = 10
_NEVER_EXITED = "Look for a thread or a child process that was left running, or a GPU runtime that hung on its way out."


def as_json(jobs: Sequence[LogReport], notes: Sequence[str] = ()) -> dict[str, Any]:
    """``notes`` are for an input of several files. With any, each finding is given with its log's name."""

    def where(job: LogReport) -> dict[str, str]:
        return {"log": job.log.name} if notes else {}

    summaries = (" ".join([f"In {job.log.name}:", *_sentences(job)] if notes else _sentences(job)) for job in jobs)
    return {
        "summary": " ".join([*summaries, *notes]),
        "tests": list(dict.fromkeys(test.name for job in jobs for test in _unfinished(job))),
        "causes": [
            {"kind": cause.kind.name, "line": cause.line, "text": cause.text} | where(job)
            for job in jobs
            for cause in _in_order(job)
        ],
        "silences": [
            {"seconds": each.seconds, "line": each.line} | where(job) for job in jobs for each in job.silences
        ],
    }


def as_text(jobs: Sequence[LogReport], notes: Sequence[str] = ()) -> str:
    sections = [f"In {one_line(job.log.name)}:\n{_section(job)}" if notes else _section(job) for job in jobs]
    return "\n\n".join([*sections, *map(one_line, notes)])


def input_notes(logs: int, shown: int, passed_over: Sequence[str]) -> list[str]:
    """What to say of an input that held more than one log."""
    rest = f"; {logs - shown} had less to tell" if logs > shown else ""
    unread = [f"{plural(len(passed_over), 'file')} could not be used. {passed_over[0]}"] if passed_over else []
    return [f"Read {plural(logs, 'log')}{rest}.", *unread] if logs > 1 or unread else []


def _section(report: LogReport) -> str:
    lines = list(_sentences(report))
    if tests := _unfinished(report):
        lines += ["", "Tests that never finished:"]
        lines += [f"  {test.name}  (line {test.line}, {test.fate}{_whereabouts(test)})" for test in tests]
    if report.silences:
        lines += ["", "Longest silences:"]
        for silence in report.silences:
            lines.append(f"  {duration(silence.seconds)} after line {silence.line}: {quoted(silence.before, 120)}")
            if silence.after:
                lines.append(f"    ended by {quoted(silence.after, 120)}")
    elif report.last_words and not report.timed:
        lines += ["", "The lines have no times, so silences cannot be measured."]
    if advice := [cause.kind.advice for cause in _in_order(report) if cause.kind.advice]:
        lines += ["", "What to try:", *(f"  {line}" for line in advice)]
    return plain("\n".join(lines))


def _unfinished(report: LogReport) -> list[Started]:
    """The tests that never finished. Any still running come first, since they held the job up."""
    return sorted(report.logbook.unfinished.values(), key=lambda test: (test.fate != RUNNING, test.line))


def _in_order(report: LogReport) -> list[Cause]:
    return [report.causes[kind] for kind in MESSAGES if kind in report.causes]


def _sentences(report: LogReport) -> Iterator[str]:
    logbook = report.logbook
    if report.last_words is None and not (report.causes or logbook.runners):
        yield "The log is empty, so it has no tests."
        return
    tests = _unfinished(report)
    running = [test for test in tests if test.fate == RUNNING]
    for test in tests[:_NAMED_IN_SUMMARY]:
        yield f"{test.name} {test.fate}{_whereabouts(test)}."
        yield from filter(None, [test.remark])
    if more := tests[_NAMED_IN_SUMMARY:]:
        yield f"{plural(len(more), 'more test')} did not finish."
    if logbook.overflowed:
        yield f"Only the last {MAX_TESTS} of them are kept."
    if any(test.from_stack for test in tests):
        yield "A name taken from a stack dump lacks the test's class and parameters, if it has any."
    yield from logbook.stalls
    if report.pace_s and logbook.stopped_short and all(test.line >= logbook.progress_line for test in running):
        since, longest_gap = map(duration, report.pace_s)
        yield (
            f"The run may have been slow, not stuck: a test began or ended {since} before the job was ended, "
            f"and earlier gaps were as long as {longest_gap}."
        )
    if (dump := report.dump) and not any(dump.innermost in test.remark for test in tests):
        caller = f", called from {dump.own_place}" if dump.own_place not in ("", dump.innermost) else ""
        yield f"The innermost frame of the last stack dump is {dump.innermost}{caller}."
    if not logbook.runners:
        yield "The log shows no tests from pytest, unittest, ctest, gtest, lit, Bazel or Julia."
        yield "If tests ran, explain does not know their format, and cannot tell whether they finished."
        if report.last_words and re.fullmatch(r"\.[.sFExX]*", dots := report.last_words[2]):
            yield f"If its last row of dots is from pytest -q, {plural(len(dots), 'test')} had finished."
    elif not logbook.stalls and not running:
        yield from _aftermath(report)
    if not tests and logbook.failed:
        yield _failures(list(logbook.failed.values()))
    yield from _causes(report)
    yield from _ending(report)


def _ending(report: LogReport) -> Iterator[str]:
    logbook, ended = report.logbook, JOB_ENDED in report.causes
    longest = report.silences[0] if report.silences else None
    notable = longest if longest and longest.seconds >= _NOTABLE_SILENCE_S else None
    if notable:
        length = duration(notable.seconds)
        yield f"The longest silence, {length}, follows line {notable.line}: {quoted(notable.before)}."
    is_placed = logbook.stopped_short or report.before_loop
    if report.last_words and not is_placed and (ended or not (report.causes or logbook.runners)):
        line, _, text = report.last_words
        if report.last_step:
            yield f"The last step was {quoted(report.last_step, 120)}."
        if not (notable and notable.line == line):
            yield f"The last output is on line {line}: {quoted(text)}."
    if ended and logbook.unfired_timeout:
        timeout_s, sentence = logbook.unfired_timeout
        if not report.timed or (longest and longest.seconds > timeout_s):
            yield sentence
    if report.log.damaged:
        yield "The compressed data is cut short or damaged, so the job may have gone on past this point."


def _whereabouts(test: Started) -> str:
    return (f", in {test.within}" if test.within else "") + (f", at {test.place}" if test.place else "")


def _failures(failed: Sequence[Started]) -> str:
    names = [f"{test.name} ({test.within})" if test.within else test.name for test in failed[:_NAMED_IN_SUMMARY]]
    count = f"{'At least ' if len(failed) == MAX_TESTS else ''}{plural(len(failed), 'test')}"
    return f"{count} failed: {', '.join(names)}{' and others' if len(failed) > len(names) else ''}."


def _causes(report: LogReport) -> Iterator[str]:
    causes, before_loop = _in_order(report), report.before_loop
    for cause in causes:
        yield f"Line {cause.line} shows {cause.kind.meaning}{cause.detail}: {quoted(cause.text, 330)}."
        if cause.kind is RETRY_LOOP and before_loop:
            yield f"The last new output before it is on line {before_loop[0]}: {quoted(before_loop[2])}."
        if cause.kind is ABORT and any(c.kind.name in _EXHAUSTION and 0 <= cause.line - c.line < 200 for c in causes):
            yield "The crash came just after that shortage, and is probably its result."


def _aftermath(report: LogReport) -> Iterator[str]:
    """What became of the job after its last run of tests. The rest of the log may hold others, in an unknown format."""
    totals, logbook, dump = report.logbook.totals, report.logbook, report.dump
    if totals is None or logbook.progress_line > totals.line:
        if not logbook.unfinished:
            yield "No test is shown to be still running, but the last run printed no totals."
        return
    yield f"{totals.runner} printed its totals on line {totals.line}: {quoted(totals.text)}."
    lines = report.after_totals or []
    foreign = [text for text in lines if not _is_part_of_an_exit(text)]
    cut_off = JOB_ENDED in report.causes and report.causes[JOB_ENDED].line > totals.line
    waited = not report.timed or any(silence.line >= totals.line for silence in report.silences)
    lingered = (cut_off or dump or any(map(_KILLED.search, lines))) and waited
    if report.after_totals is None or len(foreign) > _MAX_DOUBTFUL_LINES or (foreign and not lingered):
        yield "If more tests ran after that, explain does not know their format."
    elif dump and dump.fate == CRASHED and not foreign:
        yield "It then crashed while exiting."
    elif lingered and foreign:
        yield "Either it never exited, or what ran next hung. explain does not know the format of that output."
    elif lingered:
        yield f"Nothing else began after that, so it probably never exited. {_NEVER_EXITED}"


def _is_part_of_an_exit(text: str) -> bool:
    return bool(_CLOSING_WORDS.match(text) or _KILLED.search(text) or parse_line(text) or Dump.opened_by(text))
