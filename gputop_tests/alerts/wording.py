"""The phrases that logs, alerts and reports share. Each is one line, safe to show."""

from __future__ import annotations

import os
from collections import Counter
from datetime import datetime, timezone

from gputop_tests.model import events as ev
from gputop_tests.model.processes import signal_name as signal_name
from gputop_tests.model.state import Incident, RunState
from gputop_tests.model.text import duration, one_line, plural

IncidentEvent = ev.Verdict | ev.Crash | ev.Kill
# All that an alert can be about.
Told = IncidentEvent | ev.Dump | ev.Slow
# A time late in the year 9999, the last year that a date can have.
LATEST_TIME = 253_402_000_000

# ``explain`` reads these in saved logs, those of earlier releases included.
PROGRAM = "gputop-tests"
TITLE = "{label} on {worker}: {subject}"
CLEARED = "cleared after {time}: {title}"
FAILED = "failed by itself after {time}: {title}"
KILLED = "killed {worker} because {reason}"
INTERRUPTED = "interrupted the test on {worker} because {reason}"
WAS_IN = "{worker} (pid {pid}) was in {subject}"
CUT_SHORT = "Cut short on {worker}: {subject}"
NO_OUTPUT = "no output for {time}"
NO_TEST = {"collection": "test collection", "exit": "shutdown", "call": "no named test"}

_KILL_LABELS = {"test-timeout": "TIMEOUT", "deadline": "DEADLINE"}
_KILL_REASONS = {
    "hang": "it hung",
    "suspect": "it made no progress for the whole patience",
    "test-timeout": "it ran past its time budget",
    "deadline": "the run passed its deadline",
    "user": "a person asked for it",
}
_OUTCOME_ORDER = ("failed", "error", "passed", "skipped", "xfailed", "xpassed")


def label(event: Told) -> str:
    if isinstance(event, ev.Kill):
        return _KILL_LABELS.get(event.reason, ended(event.how).upper())
    return event.type.upper()


def ended(how: str) -> str:
    return "interrupted" if how == "interrupt" else "killed"


def subject(event: Told) -> str:
    """The test, or what the worker was doing in place of one."""
    phase = one_line(event.phase, 20)
    if not event.test:
        return NO_TEST.get(phase, NO_TEST["call"])
    return one_line(event.test, 300) + (f" (in {phase})" if phase not in ("call", "") else "")


def title(event: Told) -> str:
    return TITLE.format(label=label(event), worker=one_line(event.worker, 60), subject=subject(event))


def summary(event: Told) -> str:
    if isinstance(event, ev.Kill) and not event.summary:
        return f"Ended because {kill_reason(event)}."
    return one_line(event.summary, 2000)


def kill_reason(event: ev.Kill) -> str:
    return _KILL_REASONS.get(event.reason) or one_line(event.reason, 60)


def fate(incident: Incident) -> str:
    """What became of an incident, like "killed after 2 min"."""
    event = incident.event
    if isinstance(event, ev.Crash):
        return f"died of {signal_name(event.signal)}" if event.signal else "died"
    if isinstance(event, ev.Kill):
        return ended(event.how)
    if incident.closed_at is None:
        return "still stuck" if isinstance(event, ev.Hang) else "still quiet"
    stuck_for = duration(event.quiet_s + max(incident.closed_at - event.time, 0))
    cleared = "failed by itself" if incident.failed else "cleared"
    verbs = {"cleared": cleared, "killed": ended(incident.how), "replaced": "judged again"}
    return f"{verbs.get(incident.outcome, 'its worker exited')} after {stuck_for}"


def tally(incidents: list[Incident]) -> str:
    """Count incidents by kind, like "2 hangs, 1 crash"."""
    nouns = {"DEADLINE": "deadline kill", "KILLED": "kill", "INTERRUPTED": "interrupt"}
    counts = Counter(label(incident.event) for incident in incidents)
    return ", ".join(plural(count, nouns.get(name, name.lower())) for name, count in counts.items())


def progress(state: RunState) -> str:
    """Like "12 of 40 tests done (1 failed, 11 passed)". Empty for a command whose tests cannot be seen."""
    done = state.finished_tests
    if state.total_tests and done <= state.total_tests:
        text = f"{done} of {plural(state.total_tests, 'test')} done"
    elif done:
        text = f"{plural(done, 'test')} done"
    else:
        return ""
    known = ", ".join(f"{state.outcomes[name]} {name}" for name in _OUTCOME_ORDER if state.outcomes[name])
    return f"{text} ({known})" if known else text


def against_usual(event: Told, state: RunState) -> str:
    """Like "usually 4 s, now 9 min". Empty when the test has no history."""
    worker = state.workers.get(event.worker)
    running = worker and worker.running
    if not running or running.test != event.test or running.usual_s is None:
        return ""
    return f"usually {duration(running.usual_s)}, now {duration(max(event.time - running.time, 0))}"


def evidence_path(name: str | None, state: RunState) -> str:
    return one_line(os.path.join(state.start.out, name)) if name and state.start and state.start.out else ""


def timestamp(seconds: float) -> str:
    """RFC 3339, in UTC."""
    return datetime.fromtimestamp(min(max(seconds, 0), LATEST_TIME), timezone.utc).isoformat(timespec="milliseconds")
