"""The single stream of events: into the state, the recording and every sink."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import queue
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from gputop_tests.engine.censor import Censor
from gputop_tests.model import events as ev
from gputop_tests.model.ports import Sink
from gputop_tests.model.state import RunState
from gputop_tests.recording.writer import Recorder


class Clock:
    now: Callable[[], float] = staticmethod(time.monotonic)

    def wait(self, inbox: queue.SimpleQueue[Callable[[], None]], timeout_s: float) -> Callable[[], None]:
        """Return the next request, or raise ``queue.Empty`` if none comes in time."""
        return inbox.get(timeout=timeout_s)


class Journal:
    """Other threads and signal handlers may use only ``call``, ``guard`` and the warnings."""

    def __init__(self, folder: Path | None, clock: Clock | None = None, censor: Censor | None = None) -> None:
        self.clock = clock or Clock()
        self.state = RunState()
        self.sinks: list[Sink] = []
        # The sinks that a person is watching, which makes frequent samples worth their cost.
        self.viewers: list[Sink] = []
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._warned: set[object] = set()
        self._censor = censor or Censor()
        self.secrets = self._censor.secrets
        self.recorder = Recorder(folder, lambda summary: self.warn("recording", summary), self.secrets)

    def emit(self, event: ev.Event) -> None:
        """Mask the event's secrets, and pass it to the state and the sinks."""
        for masked in self._censor.masked(event, self.state):
            self._publish(masked)

    def _publish(self, event: ev.Event) -> None:
        self.state.apply(event)
        for sink in (self.recorder, *self.sinks, *self.viewers):
            try:
                sink.handle(event, self.state)
            except Exception as error:
                self.report_bug(type(sink).__name__, error)

    def call(self, action: Callable[[], None]) -> None:
        self._inbox.put(action)

    def warn(self, kind: str, summary: str, worker: str | None = None) -> None:
        self.call(partial(self.emit, ev.Notice(kind=kind, summary=summary, worker=worker)))

    def call_later(self, delay_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.clock.now() + delay_s, next(self._order), action))

    def warn_once(self, kind: str, summary: str, key: object = None, worker: str | None = None) -> None:
        if (kind, key) not in self._warned:
            self._warned.add((kind, key))
            self.warn(kind, summary, worker)

    def serve(self, wait_s: float) -> None:
        """Do what other threads have asked for, waiting this long for a first request."""
        self.recorder.flush()
        while self._timers and self._timers[0][0] <= self.clock.now():
            self.call(heapq.heappop(self._timers)[2])
        if self._timers:
            wait_s = min(wait_s, self._timers[0][0] - self.clock.now())
        with contextlib.suppress(queue.Empty):
            action = self.clock.wait(self._inbox, wait_s) if wait_s > 0 else self._inbox.get_nowait()
            while True:
                with self.guard("a request"):
                    action()
                action = self._inbox.get_nowait()

    @contextlib.contextmanager
    def guard(self, part: str) -> Iterator[None]:
        """Turn an exception into a warning, because a bug of ours must not end the tests."""
        try:
            yield
        except Exception as error:
            self.report_bug(part, error)

    def report_bug(self, part: str, error: BaseException) -> None:
        last = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(last.filename)}:{last.lineno}"
        summary = f"gputop-tests hit a bug of its own in {part} ({error!r} at {where}). The run is not affected."
        self.warn_once("internal-error", summary, part)

    def close(self) -> None:
        """Close the sinks from last to first, so that the first still gets the others' closing warnings."""
        while self.sinks or self.viewers:
            sink = (self.viewers or self.sinks).pop()
            with self.guard(type(sink).__name__):
                sink.close()
            self.serve(0)
        self.recorder.close()
