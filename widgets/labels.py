"""How states, times and places are put into words and colours, the same in every widget."""

from __future__ import annotations

import re
from typing import NamedTuple

from gputop_tests.model import events as ev
from gputop_tests.model.stacks import Frame, shortened
from gputop_tests.model.state import Incident, RunState, Worker
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import duration
from gputop_tests.widgets.lines import Line, cell_len, clean


class Badge(NamedTuple):
    glyph: str
    word: str
    style: str
    meaning: str = ""


# Worst first.
STATUSES = {
    "hang": Badge("■", "hung", "bad", "nothing visible can end its wait"),
    "suspect": Badge("▲", "suspect", "warn", "no visible progress; may be working"),
    # These two are a rank's part in its job's verdict, and take that verdict's colour.
    "culprit": Badge("▶", "culprit", "bad"),
    "held": Badge("○", "held up", "bad"),
    "debugger": Badge("◆", "debugger", "violet", "at a prompt; never judged"),
    "ending": Badge("✕", "ending", "bad", "its test is being ended"),
    "suspended": Badge("◆", "stopped", "violet", "the run is suspended"),
    "waiting": Badge("○", "waiting", "accent", "quiet, with no verdict yet"),
    "working": Badge("●", "working", "good", "making progress"),
    "idle": Badge("·", "idle", "faint", "no test to run"),
    "starting": Badge("·", "starting", "faint"),
    "ended": Badge("·", "ended", "faint"),
}
OUTCOMES = {
    "passed": Badge("✓", "passed", "good"),
    "failed": Badge("✗", "failed", "bad"),
    "error": Badge("✗", "error", "bad"),
    "skipped": Badge("○", "skipped", "muted"),
    "xfailed": Badge("○", "xfailed", "muted"),
    "xpassed": Badge("✓", "xpassed", "muted"),
    "unknown": Badge("·", "finished", "accent"),
    "running": Badge("●", "running", "accent"),
    "unfinished": Badge("✕", "unfinished", "warn"),
}
_EVENTS = {
    ev.Suspect: Badge("▲", "suspect", "warn"),
    ev.Ending: Badge("◆", "retired", "warn"),
    ev.Slow: Badge("●", "slow", "accent"),
    ev.Crash: Badge("✕", "crash", "bad"),
    ev.KernelMessage: Badge("◆", "kernel", "violet"),
    ev.Notice: Badge("▲", "warning", "warn"),
    ev.Dump: Badge("●", "dump", "accent"),
    ev.Cancel: Badge("✕", "cancelled", "warn"),
}
# The steps of ending a test.
STEPS = {
    "interrupt": "It is being interrupted; if it does not yield, its process is killed.",
    "teardown": "It has been interrupted, and is tearing down.",
    "kill": "Its process is being killed.",
    "retire": "Its process is making way for a new one.",
}
_ABI_TAG = re.compile(r"\.cpython-[\w-]+(?=\.so$)")


def outcome_badge(outcome: str) -> Badge:
    return OUTCOMES.get(outcome, OUTCOMES["unknown"])


def outcome_of(incident: Incident) -> str:
    if incident.outcome == "killed" and incident.how == "interrupt":
        return "interrupted"
    return "failed" if incident.outcome == "cleared" and incident.failed else incident.outcome


def verdict_of(worker: Worker) -> ev.Verdict | None:
    event = worker.incident and worker.incident.event
    return event if isinstance(event, ev.Verdict) else None


def has_moved_on(worker: Worker) -> bool:
    """Whether the worker has begun another test since its latest sample."""
    return bool(worker.running and worker.sample and worker.sample.test != worker.running.test)


def status_of(worker: Worker) -> str:
    """The worker's key in STATUSES. Verdicts are taken from events, which may be newer than the latest sample."""
    if worker.ended:
        return "ended"
    if verdict := verdict_of(worker):
        return "hang" if isinstance(verdict, ev.Hang) else "suspect"
    if worker.sample is None:
        return "working" if worker.running else "starting"
    status = worker.sample.status
    if status in ("idle", "waiting") and has_moved_on(worker):
        return "working"
    return "waiting" if status in ("hang", "suspect") or status not in STATUSES else status


def test_of(worker: Worker) -> str | None:
    if worker.running:
        return worker.running.test
    if verdict := verdict_of(worker):
        return verdict.test
    return worker.sample.test if worker.sample and worker.sample.phase == "collection" and not worker.ended else None


def time_in_test_s(worker: Worker, now: float) -> float | None:
    test = test_of(worker)
    if test and worker.sample and worker.sample.test == test:
        return worker.sample.in_test_s
    return max(now - worker.running.time, 0.0) if worker.running else None


def label_of(event: ev.Event) -> Badge:
    """What to call an incident or another entry in the list of events."""
    match event:
        case ev.Hang():
            return Badge("■", "certain hang" if event.confidence == "certain" else "likely hang", "bad")
        case ev.Kill():
            return Badge("✕", "interrupted" if event.how == "interrupt" else "killed", "bad")
        case ev.TestEnd():
            return outcome_badge(event.outcome)
    return _EVENTS.get(type(event), Badge("·", "run", "muted"))


def brief(seconds: float) -> str:
    """A duration like "12m05", in at most five characters up to four days."""
    whole = int(min(max(seconds, 0), 1e9))
    if whole < 100:
        return f"{whole}s"
    return f"{whole // 60}m{whole % 60:02}" if whole < 3600 else f"{whole // 3600}h{whole // 60 % 60:02}"


def rough(seconds: float) -> str:
    """A rounded duration for an estimate, which should not look exact."""
    return "1 min" if 55 <= seconds < 90 else duration(max(seconds, 120) if seconds >= 90 else -(-seconds // 5) * 5)


def brief_size(count: float | None) -> str:
    if count is None:
        return "?"
    return f"{count / 2**30:.{int(count < 99 * 2**30)}f}G" if count >= 1000 * 2**20 else f"{count / 2**20:.0f}M"


def percent(value: float | None) -> str:
    return "?" if value is None else f"{value:.0f}%"


def test_id(test: str, width: int, style: str = "") -> Line:
    """Fit a test's id into ``width``, dropping its folder and then its file. The test's name stands out."""
    whole = TestId(clean(test))
    name, room = whole.name, width - cell_len(whole.name)
    if name == whole:
        return [(clean(test, width), style)]
    for file in (f"{whole.file}::", f"{whole.file.rpartition('/')[2]}::"):
        if cell_len(file) <= room:
            return [(file, "muted" if style else "faint"), (name, style)]
    return [(clean(name if room >= 0 else name.removeprefix("test_"), width), style)]


def short_path(path: str, state: RunState) -> str:
    """A path relative to the library folder that holds it, or else to the run's folder."""
    path = shortened(clean(path))
    return path.removeprefix(f"{state.start.cwd}/") if state.start and state.start.cwd else path


def place_of(frame: Frame, state: RunState) -> str:
    file = _ABI_TAG.sub("", clean(frame.file).rpartition("/")[2]) if frame.native else short_path(frame.file, state)
    return f"{file}:{frame.line}" if frame.line else file


def evidence_path(name: str, state: RunState) -> str:
    return short_path(f"{state.start.out}/{name}" if state.start and state.start.out else name, state)


def why_working(worker: Worker | None) -> str:
    """Why the worker's test counts as working. Only the selected worker's sample says."""
    is_current = worker and worker.running and not (worker.incident or has_moved_on(worker))
    return worker.sample.reason if is_current and worker and worker.sample else ""


def time_left(worker: Worker) -> str:
    """Say what the end of the patience will do to a verdict, like "a hang in 8m00". It is empty if nothing will."""
    sample = worker.sample
    if not worker.incident or sample is None or sample.next_step is None or sample.next_step_in_s is None:
        return ""
    return f"{'ends' if sample.next_step == 'kill' else 'a hang'} in {brief(sample.next_step_in_s)}"
