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

# The consoles of several runs share stderr. This lock keeps one from cutting into another's long write.
_turn = threading.Lock()


class BackgroundWriter:
    """Calls each piece in order and writes the text that it returns. Work that may block belongs inside a piece."""

    def __init__(self) -> None:
        self._pieces: queue.SimpleQueue[Callable[[], str] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, piece: Callable[[], str]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="console", daemon=True)
            self._thread.start()
        # What is dropped here is still in the recording.
        if self._pieces.qsize() < MAX_WAITING:
            self._pieces.put(piece)

    def close(self) -> None:
        if self._thread:
            self._pieces.put(None)
            self._thread.join(CLOSE_WITHIN_S)
            self._thread = None

    def _work(self) -> None:
        while piece := self._pieces.get():
            with _turn, contextlib.suppress(OSError):
                self._write(piece().encode(errors="replace"))

    def _write(self, data: bytes) -> None:
        # This avoids sys.stderr, since a thread that is blocked while holding its lock makes Python abort at exit.
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(2, view) :]
            except BlockingIOError:
                select.select([], [2], [])
