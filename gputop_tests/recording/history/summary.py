"""Boils a recording down to what is worth knowing of it months later. ``trends`` and the history both keep this."""

from __future__ import annotations

import marshal
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from heapq import nlargest
from pathlib import Path

from gputop_tests.model.errors import UserError
from gputop_tests.model.results import PASSING, Attempt
from gputop_tests.model.state import RunState
from gputop_tests.model.text import plural
from gputop_tests.recording import layout
from gputop_tests.recording.history import changes
from gputop_tests.recording.history.losses import Loss, loss_of
from gputop_tests.recording.reader import Recording

# A test's id, its outcome and its duration in seconds. A run may have several for one test; the worst counts.
Result = tuple[str, str, float]

_MAX_HELD_TESTS, _BATCH = 2000, 1000
_LEAST_QUIET_S = 1.0


@dataclass(slots=True)
class Held:
    # GPU time, counted only while the load could be read.
    held_s: float = 0.0
    idle_s: float = 0.0
    gpus: tuple[int, ...] = ()


@dataclass
class Summary:
    started: float = 0.0
    pid: int = 0
    host: str = ""
    folder: str = ""
    environment: dict[str, dict[str, str]] = field(default_factory=dict)
    losses: tuple[Loss, ...] = ()
    # GPU time by test, for the tests that held a GPU longest.
    held: dict[str, Held] = field(default_factory=dict)
    # For each test that passed after a noticeable time without progress, that time.
    quiet_s: dict[str, float] = field(default_factory=dict)
    # What is wrong with the recording, as one phrase for each flaw.
    flaws: tuple[str, ...] = ()
    # Of two copies of a run, the larger is the more complete.
    recording_bytes: int = 0
    # The summary was rebuilt from an old history, which kept nothing but each test's last passes.
    passes_only: bool = False


def baseline(run: Summary, good_runs: Iterable[Summary]) -> Summary | None:
    """Choose the run to compare ``run`` with, from earlier ones given newest first.

    A run on the same host is preferred, since another host differs in many harmless ways.
    """
    newest = None
    for each in good_runs:
        if each.environment and each.host == run.host:
            return each
        newest = newest or (each if each.environment else None)
    return newest


def summarise(folder: Path, summary: Summary) -> Iterator[Result]:
    """Yield a recording's results as they come. ``summary`` is filled in by the time the last has been read."""
    attempts: list[Attempt] = []
    state = RunState(on_result=attempts.append)
    try:
        events = Recording(folder, [layout.EVENTS, layout.SAMPLES])
        summary.recording_bytes = (events.folder / layout.EVENTS).stat().st_size
        for event in events.read():
            state.apply(event)
            if len(attempts) > _BATCH:
                yield from _take(attempts, summary)
        state.finish()
        yield from _take(attempts, summary)
    except (OSError, UserError) as error:
        summary.flaws = (f"it cannot be read ({getattr(error, 'strerror', error)})",)
        return
    _conclude(summary, state)
    flaws = {
        "it is cut off in the middle of a line": events.torn,
        f"{plural(events.damaged_lines, 'line')} could not be read": events.damaged_lines,
        "its start is missing": not state.start,
        "it has no end": not state.end,
    }
    summary.flaws = tuple(flaw for flaw, holds in flaws.items() if holds)


class LiveSummary:
    """Summarises a run as it goes, so that the exit need not wait for the recording to be read again."""

    def __init__(self, state: RunState) -> None:
        self._state, self._summary = state, Summary()
        self._attempts: list[Attempt] = []
        self._batches: list[bytes] = []
        state.on_result = self._add

    def summarise(self, folder: Path, summary: Summary) -> Iterator[Result]:
        """Stands in for ``summarise`` once the run has ended."""
        self._pack()
        summary.losses, summary.held, summary.quiet_s = self._summary.losses, self._summary.held, self._summary.quiet_s
        summary.recording_bytes = (folder / layout.EVENTS).stat().st_size
        _conclude(summary, self._state)
        return (result for batch in self._batches for result in marshal.loads(zlib.decompress(batch)))

    def _add(self, attempt: Attempt) -> None:
        if len(self._attempts) > _BATCH:
            self._pack()
        self._attempts.append(attempt)

    def _pack(self) -> None:
        self._batches.append(zlib.compress(marshal.dumps(_take(self._attempts, self._summary)), 1))


def _take(attempts: list[Attempt], summary: Summary) -> list[Result]:
    """Empty ``attempts`` into the summary, and return their results."""
    summary.losses += tuple(loss_of(each) for each in attempts if each.fate)
    results = []
    for each in attempts:
        if not each.fate and (use := each.use) and use.gpus:
            summary.held[each.test] = Held(use.busy_pct.weight_s, use.idle_s, use.gpus)
        if each.quiet_s >= _LEAST_QUIET_S and each.result in PASSING:
            summary.quiet_s[each.test] = max(each.quiet_s, summary.quiet_s.get(each.test, 0.0))
        if each.test or each.outcome:
            results.append((each.test, each.result, each.lost_s if each.fate else each.duration_s))
    attempts.clear()
    return results


def _conclude(summary: Summary, state: RunState) -> None:
    if state.start:
        summary.started, summary.pid, summary.host = state.start.time, state.start.pid, state.start.host
    summary.environment = {name: facts for name, facts in state.environment.items() if name in changes.SECTIONS}
    summary.held = dict(nlargest(_MAX_HELD_TESTS, summary.held.items(), key=lambda each: each[1].held_s))
