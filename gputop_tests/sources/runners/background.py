"""Keep slow readings out of ``poll``. Even reading a process's memory blocks while a wedged driver holds its lock."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Background(Generic[_Value]):
    """Steps through ``readings`` on a thread of its own, and keeps the latest."""

    def __init__(self, readings: Iterator[_Value], every_s: float = 0.0) -> None:
        self.latest: _Value | None = None
        self.done = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._read, args=(readings, every_s), name="runner", daemon=True)
        self._thread.start()

    @classmethod
    def once(cls, read: Callable[[], _Value]) -> Background[_Value]:
        return cls(each() for each in (read,))

    def wait(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def stop(self) -> None:
        self._stop.set()

    def _read(self, readings: Iterator[_Value], every_s: float) -> None:
        try:
            for self.latest in readings:
                if self._stop.wait(every_s):
                    break
        finally:
            self.done = True
