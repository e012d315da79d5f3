"""Joins the events that successive connections send for one run into one stream, in which nothing happens twice.

After a reconnection the far side starts again from ``RunStart``. Either it repeats the events of a monitor that owns
the run there, or a new engine finds the same workers, tests and hangs afresh.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from gputop_tests.model import events as ev
from gputop_tests.model.state import RunState

# The time that a new engine gets to find the workers again, and then to reach the same verdict.
FIND_WORKERS_S = 10.0
REPEAT_VERDICT_FACTOR = 1.5


class Stitcher:
    """Filters one run's events. The caller must apply those that ``take`` returns to ``state`` before the next call."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._ids = itertools.count(1)
        # The start time of the engine that is now sending, which tells one engine from another.
        self.origin: float | None = None
        self._local_ids: dict[int, int] = {}
        # The time of the latest event, and the time up to which this connection only repeats what we have.
        self._latest = self._told_until = -math.inf
        self._is_successor = False
        # What an earlier engine reported and this one has yet to confirm: workers, and workers with a verdict.
        self._unseen: set[str] = set()
        self._carried: set[str] = set()
        # By this engine's id, the workers that it suspects where an earlier one had already reached a hang.
        self._suspected: dict[int, str] = {}
        self._said: set[tuple[str, str]] = set()

    def take(self, event: ev.Event) -> list[ev.Event]:
        if isinstance(event, ev.RunStart):
            return self._start(event)
        if self.origin is None or self._state.end or event.time <= self._told_until:
            return []
        if not isinstance(event, ev.Link):
            self._latest = max(self._latest, event.time)
        match event:
            case ev.Verdict():
                return self._verdict(event)
            case ev.Notice() | ev.KernelMessage() if (event.kind, event.summary) in self._said:
                self._said.discard((event.kind, event.summary))
                return []
            case ev.Cleared():
                self._suspected.pop(event.id, None)
                known = self._local_ids.pop(event.id, None)
                return [] if known is None else [replace(event, id=known)]
        return self._continue(event) if self._is_successor else [event]

    def _start(self, event: ev.RunStart) -> list[ev.Event]:
        is_first, is_repeat, self.origin = self.origin is None, event.time == self.origin, event.time
        self._told_until = self._latest if is_repeat else -math.inf
        state = self._state
        # A notice about a worker answers a key press and may rightly come twice, so it is not filtered.
        self._said = {(each.kind, each.summary) for each in state.notices if each.worker is None}
        self._said |= {(each.kind, each.summary) for each in state.kernel if not is_repeat}
        if not is_first and not is_repeat:
            self._is_successor, self._local_ids, self._suspected, self._latest = True, {}, {}, -math.inf
            self._unseen = {name for name, worker in state.workers.items() if not worker.ended}
            self._carried = {name for name, worker in state.workers.items() if worker.incident}
        return [event] if is_first else []

    def _verdict(self, event: ev.Verdict) -> list[ev.Event]:
        old = self._carried_verdict(event.worker)
        if old and (old.type, old.pid, old.test) == (event.type, event.pid, event.test):
            self._carried.discard(event.worker)
            self._local_ids[event.id] = old.id
            return []
        if isinstance(old, ev.Hang) and (old.pid, old.test, old.place) == (event.pid, event.test, event.place):
            # Some hangs are only suspects until the patience runs out, and this engine's clock has started afresh.
            self._suspected[event.id] = event.worker
            return []
        self._local_ids[event.id] = next(self._ids)
        return [*self._withdraw(event.worker, event.time), replace(event, id=self._local_ids[event.id])]

    def _continue(self, event: ev.Event) -> list[ev.Event]:
        """Fit a new engine's event to what an earlier engine reported, leaving out what is known already."""
        workers = self._state.workers
        match event:
            case ev.WorkerStart() if event.worker in self._unseen:
                self._unseen.discard(event.worker)
                if (worker := workers.get(event.worker)) and worker.start.pid == event.pid:
                    return []
                return [ev.WorkerEnd(time=event.time, worker=event.worker), event]
            case ev.TestStart():
                if (worker := workers.get(event.worker)) and worker.running and worker.running.test == event.test:
                    return []
                return [*self._withdraw(event.worker, event.time), event]
            case ev.TestEnd():
                return [*self._withdraw(event.worker, event.time), event]
            case ev.Collected() if self._state.total_tests:
                return []
            case ev.Sample():
                return self._sample(event)
        return [event]

    def _sample(self, event: ev.Sample) -> list[ev.Event]:
        assert self.origin is not None and self._state.start
        watched_s, news = event.time - self.origin, list[ev.Event]()
        if watched_s > FIND_WORKERS_S:
            news += [ev.WorkerEnd(time=event.time, worker=name) for name in sorted(self._unseen)]
            self._unseen.clear()
        samples = []
        for sample in event.workers:
            hang_after_s = sample.hang_after_s or self._state.start.hang_after_s
            is_overdue = watched_s > FIND_WORKERS_S + REPEAT_VERDICT_FACTOR * hang_after_s
            if is_overdue and sample.worker not in self._suspected.values():
                news += self._withdraw(sample.worker, event.time)
            elif old := self._carried_verdict(sample.worker):
                sample = replace(sample, status=old.type, quiet_s=old.quiet_s + max(event.time - old.time, 0.0))
            samples.append(sample)
        return [*news, replace(event, workers=tuple(samples))]

    def _withdraw(self, name: str, time: float) -> list[ev.Event]:
        """Clear the worker's verdict, if it comes from an earlier engine and this one has not confirmed it."""
        old = self._carried_verdict(name)
        self._carried.discard(name)
        return [ev.Cleared(time=time, id=old.id)] if old else []

    def _carried_verdict(self, name: str) -> ev.Verdict | None:
        worker = self._state.workers.get(name) if name in self._carried else None
        verdict = worker.incident.event if worker and worker.incident else None
        return verdict if isinstance(verdict, ev.Verdict) else None
