"""Reads that may never return. Even a command line blocks while a wedged driver holds its process's memory map."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


def start(name: str, work: Callable[[], object], wait_s: float = 0.0) -> threading.Thread | None:
    """Do the work on a thread that nothing joins at exit, and wait up to ``wait_s`` for it.

    Returns None if no thread can be started, as when the run has used up the limit on processes.
    """
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    thread.join(wait_s)
    return thread


class SideThreads:
    """Side threads of one kind. While ``most`` of them are blocked, further work is dropped."""

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._most = most
        self._threads: list[threading.Thread] = []

    def start(self, work: Callable[[], object], wait_s: float = 0.0) -> None:
        self._threads = [each for each in self._threads if each.is_alive()]
        if len(self._threads) < self._most and (thread := start(self._name, work, wait_s)):
            self._threads.append(thread)


class Background(Generic[_Value]):
    """Steps through ``readings`` on a thread of its own, and keeps the latest. To stop it, drop the object."""

    def __init__(self, readings: Iterator[_Value], every_s: float = 0.0) -> None:
        self.latest: _Value | None = None
        self._readings = readings
        self._thread = start("runner", partial(Background._read, weakref.proxy(self), every_s))

    @classmethod
    def once(cls, read: Callable[[], _Value], wait_s: float = 0.0) -> Background[_Value]:
        background = cls(each() for each in (read,))
        if background._thread:
            background._thread.join(wait_s)
        return background

    @property
    def done(self) -> bool:
        return not (self._thread and self._thread.is_alive())

    def _read(self, every_s: float) -> None:
        # ``self`` is a weak proxy here, which raises ReferenceError once the object has been dropped.
        with contextlib.suppress(StopIteration, ReferenceError):
            while True:
                self.latest = next(self._readings)
                time.sleep(every_s)
