"""Keeps one file of metrics, for node_exporter's textfile collector, for all the runs that this process watches."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections import Counter
from pathlib import Path
from typing import ClassVar

from gputop_tests.alerts import Warn, metrics
from gputop_tests.model import events as ev
from gputop_tests.model.files import replacing
from gputop_tests.model.state import RunState

REFRESH_EVERY_S = 5.0
# An ended run stays in the file long enough for an alert on its last incident to be seen.
KEEP_ENDED_RUNS_S = 900.0
CLOSE_WITHIN_S = 1.5

_URGENT = (ev.RunStart, ev.Verdict, ev.Cleared, ev.Kill, ev.Crash, ev.Slow, ev.Link, ev.RunEnd)


def kept_fresh(path: Path | None, warn: Warn) -> contextlib.AbstractContextManager[object]:
    """Keep the metrics file, if there is one, up to date between runs."""
    return contextlib.closing(MetricsFile.hold(path, warn)) if path else contextlib.nullcontext()


class MetricsFile:
    """The file and the thread that writes it, shared by everyone who holds the same path."""

    _held: ClassVar[dict[Path, MetricsFile]] = {}
    _lock: ClassVar[threading.Lock] = threading.Lock()

    @classmethod
    def hold(cls, path: Path, warn: Warn) -> MetricsFile:
        path = Path(os.path.abspath(path))
        with cls._lock:
            file = cls._held.setdefault(path, cls(path))
            file._holders += 1
            file._warn = warn
            if file._thread is None:
                file._thread = threading.Thread(target=file._work, name="metrics", daemon=True)
                file._thread.start()
        return file

    def __init__(self, path: Path) -> None:
        self._path = path
        self._holders = 0
        self._warn: Warn | None = None
        self._thread: threading.Thread | None = None
        self._changed = threading.Event()
        # Each run's series, and when they expire.
        self._runs: dict[object, tuple[list[metrics.Series], float]] = {}

    def publish(self, run: object, series: list[metrics.Series], *, ended: bool) -> None:
        with self._lock:
            self._runs[run] = series, time.monotonic() + KEEP_ENDED_RUNS_S if ended else math.inf
        self._changed.set()

    def close(self) -> None:
        """End one hold. The last one waits for the final write."""
        with self._lock:
            self._holders -= 1
            last_writer = None if self._holders else self._thread
        self._changed.set()
        if last_writer:
            last_writer.join(CLOSE_WITHIN_S)

    def _work(self) -> None:
        while True:
            self._changed.clear()
            with self._lock:
                running = self._holders > 0
                self._runs = {run: each for run, each in self._runs.items() if each[1] > time.monotonic()}
                # Live runs go last, so that one which was attached again wins over its earlier self.
                series = [one for listed, _ in sorted(self._runs.values(), key=lambda each: each[1]) for one in listed]
            self._write(series, running)
            with self._lock:
                if not running and not self._holders and not self._changed.is_set():
                    self._thread = None
                    return
            self._changed.wait(REFRESH_EVERY_S)

    def _write(self, series: list[metrics.Series], running: bool) -> None:
        # Two monitors may share a folder, and node_exporter refuses a series that two files have.
        own = metrics.labels(file=self._path.name)
        series += ("gputop_last_update_timestamp_seconds", own, time.time()), ("gputop_monitor_running", own, running)
        try:
            with replacing(self._path) as file:
                # node_exporter runs as another user.
                os.fchmod(file.fileno(), 0o644)
                file.write(metrics.exposition(series))
        except OSError as error:
            warn, self._warn = self._warn, None
            if warn:
                warn("metrics", f"Cannot write the metrics in {self._path}: {error.strerror}. The run continues.")


class MetricsSink:
    def __init__(self, path: Path, warn: Warn) -> None:
        self._path, self._warn = path, warn
        self._file: MetricsFile | None = None
        self._key = object()
        self._state = RunState()
        self._counts: Counter[str] = Counter()
        self._latest: dict[str, float] = {}
        self._published_at = -math.inf

    def handle(self, event: ev.Event, state: RunState) -> None:
        self._state = state
        if isinstance(event, ev.Sample):
            if time.monotonic() - self._published_at >= REFRESH_EVERY_S:
                self._publish(active=state.end is None)
        elif isinstance(event, _URGENT):
            if event.type in metrics.INCIDENT_TYPES:
                self._counts[event.type] += 1
                self._latest[event.type] = event.time
            self._publish(active=state.end is None)
            # The readings that go with this event arrive in the next sample, so publish that one at once.
            self._published_at = -math.inf

    def close(self) -> None:
        if self._file:
            self._publish(active=False)
            self._file.close()
            self._file = None

    def _publish(self, *, active: bool) -> None:
        self._file = self._file or MetricsFile.hold(self._path, self._warn)
        series = list(metrics.run_series(self._state, self._counts, self._latest, active=active))
        self._file.publish(self._key, series, ended=not active)
        self._published_at = time.monotonic()
