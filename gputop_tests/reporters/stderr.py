"""Writes to stderr from a thread of its own, so that a reader who has stopped reading holds up nobody."""

from __future__ import annotations

import contextlib
import os
import queue
import select
import threading
from collections.abc import Callable

MAX_WAITING = 2000
CLOSE_WITHIN_S = 2.0

# Consoles of several runs share the stream. A long write would otherwise be cut into by another.
_turn = threading.Lock()


class BackgroundWriter:
    """Runs jobs in order. Each returns the text to write; what may block, such as reading a file, goes inside."""

    def __init__(self, descriptor: int = 2) -> None:
        self._descriptor = descriptor
        self._jobs: queue.SimpleQueue[Callable[[], str] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], str]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="console", daemon=True)
            self._thread.start()
        # What is dropped here is still in the recording.
        if self._jobs.qsize() < MAX_WAITING:
            self._jobs.put(job)

    def close(self) -> None:
        if self._thread:
            self._jobs.put(None)
            self._thread.join(CLOSE_WITHIN_S)
            self._thread = None

    def _work(self) -> None:
        while job := self._jobs.get():
            with _turn, contextlib.suppress(OSError):
                self._write(job().encode(errors="replace"))

    def _write(self, data: bytes) -> None:
        # Not sys.stderr: a thread that is blocked while holding its lock makes Python abort at exit.
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(self._descriptor, view) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
