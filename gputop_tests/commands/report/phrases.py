"""What the text and the page both say of a run."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator

from gputop_tests.alerts import wording
from gputop_tests.commands.report.digest import Digest
from gputop_tests.model import events as ev
from gputop_tests.model.gpus import IDLE_BELOW_PCT
from gputop_tests.model.results import CRASHED, HUNG, TIMED_OUT, UNFINISHED, Attempt, Use, name_of
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import duration, one_line, plural, size

_NOUNS = {HUNG: "hang", CRASHED: "crash", TIMED_OUT: "timeout", UNFINISHED: "unfinished test"}
_DUMP_REASONS = {"cancel": "when the run was cancelled", "deadline": "at the deadline", "user": "when a person asked"}


def headline(digest: Digest) -> tuple[str, str]:
    """The run in a few words, and their tone: bad, warn or good."""
    state = digest.state
    lasting = [incident for incident in state.incidents if incident.outcome != "cleared"]
    if grave := [each for each in digest.lost if each.fate != UNFINISHED]:
        if len(grave) == 1 and grave[0].test:
            return f"{_short_name(grave[0])} {grave[0].fate}", "bad"
        return counted(Counter(each.fate for each in grave)), "bad"
    if digest.lost and (state.cancel or state.end):
        others = f" and {plural(len(digest.lost) - 1, 'other test')}" if len(digest.lost) > 1 else ""
        where = f"in {_short_name(digest.lost[0])}{others}"
        return (f"Cancelled {where}", "warn") if state.cancel else (f"Stopped {where}", "bad")
    if state.cancel:
        return "Cancelled", "warn"
    if failed := state.failed_tests:
        hangs = [incident for incident in state.incidents if isinstance(incident.event, ev.Hang)]
        rest = f"after {wording.tally(hangs)} that cleared" if hangs else "none hung"
        return f"{plural(failed, 'test')} failed, {rest}", "bad"
    if state.end and state.end.exit_code:
        return f"Exit code {state.end.exit_code}", "bad"
    if lasting:
        return wording.tally(lasting), "warn"
    if state.end is None:
        return "Unfinished", "warn"
    ending = "Passed" if state.end.exit_code == 0 else "Ended"
    if state.incidents:
        return f"{ending}, after {wording.tally(list(state.incidents))} that cleared", "warn"
    return f"{ending}, no hangs", "good"


def _short_name(attempt: Attempt) -> str:
    return one_line(TestId(name_of(attempt.test, attempt.phase)).name, 60)


def counted(fates: Counter[str]) -> str:
    """Like "2 hangs, 1 timeout"."""
    return ", ".join(plural(fates[fate], noun) for fate, noun in _NOUNS.items() if fates[fate])


def command(digest: Digest) -> str:
    return one_line(shlex.join(digest.state.start.command), 600) if digest.state.start else ""


def whereabouts(digest: Digest) -> str:
    started = f"started {wording.timestamp(digest.began_at or 0)[:19].replace('T', ' ')} UTC"
    start = digest.state.start
    return f"{one_line(start.host, 80)}, pid {start.pid}, {started}" if start else started


def gpu_idle(digest: Digest) -> str:
    if not digest.gpus:
        return "No GPU was seen."
    if not digest.gpu_measured_s:
        return "GPU load could not be read, so idle time is unknown."
    return (
        f"{duration(digest.gpu_idle_s)} of {duration(digest.gpu_measured_s)} of measured GPU time was left idle "
        f"({digest.gpu_idle_s / digest.gpu_measured_s:.0%}; idle means a load below {IDLE_BELOW_PCT}%)."
    )


def use_figures(use: Use) -> tuple[str, str, str]:
    """A test's peak GPU memory, mean load and time held."""
    load = use.busy_pct.value
    memory = "unknown" if use.peak_vram is None else size(use.peak_vram)
    return memory, "unknown" if load is None else percent(load), precise(use.held_s)


def unsampled(digest: Digest) -> str:
    count = digest.unsampled_tests if digest.gpus else 0
    return f"Too short to be sampled, so of unknown GPU use: {plural(count, 'test')}." if count else ""


def dump_occasion(dump: ev.Dump) -> str:
    return _DUMP_REASONS.get(dump.reason) or one_line(dump.reason, 40)


def rest(total: int, shown: int, in_json: bool = False) -> Iterator[str]:
    """The line that ends a list which was cut short, if it was."""
    if total > shown:
        yield f"... and {total - shown} more" + ("; --json lists them all" if in_json else "")


def moment(time: float) -> str:
    return wording.timestamp(time)[:16].replace("T", " ")


def precise(seconds: float) -> str:
    """Finer than ``duration``, so that tests in a ranking can be told apart."""
    if seconds < 120:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return f"{int(seconds // 60)} min {int(seconds % 60):02} s" if seconds < 3600 else duration(seconds)


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"
