"""A verdict is worded once, when it is raised. These bring its words up to date, and fit them into a banner."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from gputop_tests.model import events as ev
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.state import RunState
from gputop_tests.model.text import duration

_TIME = r"(?:\d+ h \d+ min|\d+ min|[\d.]+ s)"
_IN_HEADLINE = re.compile(rf"( for ){_TIME}(?=,|$)")
_IN_SENTENCE = re.compile(rf"((?:No (?:visible )?progress|no test boundary|memory growth) for ){_TIME}")
# In a headline and in a summary, the readings follow the quiet time.
_READINGS = re.compile(rf"( for {_TIME}), GPU .*?(?=\.(?: |$)|$)")
_STANDSTILL = re.compile(r" ?No (?:visible )?progress for ")
_SENTENCE_GAP = re.compile(r"(?<=\.) (?=[A-Z])")
_FOLDERS = re.compile(r"(?<![^ (])[\w./+-]*/(?=[\w.-]+:\d)")
# A busy GPU's load never reads the same twice, so a smaller change than this is ignored.
_SAME_LOAD_PCT = 10


def as_of_now(verdict: ev.Verdict, state: RunState) -> ev.Verdict:
    """Update an open verdict's words with the latest quiet time and, for a suspect, any GPU load that has changed."""
    sample = state.workers[verdict.worker].sample
    if sample is None or sample.quiet_s <= verdict.quiet_s:
        return after(verdict, verdict.quiet_s)
    verdict = after(verdict, sample.quiet_s)
    # Only a suspect's load is updated, since a hang that rests on idle GPUs lasts only while they stay idle.
    if isinstance(verdict, ev.Suspect) and (loads := _changed_loads(verdict.gpus, state.gpus)):
        headline, summary = (_READINGS.sub(rf"\1, {loads}", text) for text in (verdict.headline, verdict.summary))
        return replace(verdict, headline=headline, summary=summary)
    return verdict


def after(verdict: ev.Verdict, quiet_s: float) -> ev.Verdict:
    """The verdict as it would read after ``quiet_s`` without progress."""
    # Seconds are rounded down, to match the quiet column in the table of workers.
    figure = rf"\g<1>{duration(quiet_s // 1 or quiet_s)}"
    return replace(
        verdict,
        headline=_IN_HEADLINE.sub(figure, verdict.headline, count=1),
        summary=_IN_SENTENCE.sub(figure, verdict.summary),
        facts=tuple(_IN_SENTENCE.sub(figure, fact) for fact in verdict.facts),
    )


def gist(verdict: ev.Verdict, room: int) -> str:
    """The summary without the test's name. If it does not fit in ``room``, the cause is put before the wait."""
    summary = without_paths(verdict.summary, verdict.test)
    if name := verdict.test and (verdict.test.partition("::")[2] or verdict.test):
        subject = rf"{re.escape(name)}(?: at \S+:\d+)?"
        summary = re.sub(rf"^{subject}(?= )", "It", summary)
        summary = re.sub(rf"^(The \w+) of {subject}(?= )", r"\1", summary)
    cut = found.start() if (found := _STANDSTILL.search(summary)) else len(summary)
    wait, *causes = _SENTENCE_GAP.split(summary[:cut], maxsplit=1)
    if len(verdict.ranks) > 1:
        # The culprit is the cause; one rank's own wait is left to the diagnosis.
        return summary[:cut].partition(" On rank ")[0] + summary[cut:]
    # A wait for a lock names its own cause: the holder.
    if causes and cut > room and "held by" not in wait:
        return f"{causes[0]} {wait}{summary[cut:]}"
    return summary


def without_paths(text: str, test: str | None) -> str:
    """Shorten a text by dropping the folders from its places, and the file from test ids that share ``test``'s file."""
    file, mark, _ = (test or "").partition("::")
    return _FOLDERS.sub("", text.replace(file + mark, "") if mark else text)


def _changed_loads(then: Sequence[Gpu], now: Sequence[Gpu]) -> str:
    before = {gpu.index: gpu.busy_pct for gpu in then if gpu.busy_pct is not None}
    loads = {gpu.index: gpu.busy_pct for gpu in now if gpu.index in before and gpu.busy_pct is not None}
    changed = [index for index, load in loads.items() if abs(load - before[index]) >= _SAME_LOAD_PCT]
    return ", ".join(f"GPU {index} now at {loads[index]}%" for index in changed[:2])
