"""Work that can block, kept off the engine's thread."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from gputop_tests.engine.journal import Journal

_T = TypeVar("_T")
_LONGEST_HOLD_S = 15.0


class Pool:
    """Runs up to ``width`` jobs at a time.

    A job that outlasts ``patience_s`` may be stuck in the kernel, so it no longer counts towards that limit.
    """

    def __init__(self, name: str, journal: Journal, width: int, patience_s: float, give_up_s: float) -> None:
        self._name = name
        self._journal = journal
        self._width = width
        self._patience_s = patience_s
        self._give_up_s = give_up_s
        # While this returns true, jobs that are not urgent wait, each for a limited time.
        self.is_held: Callable[[], bool] = lambda: False
        # Each job's start, and until when it may be held.
        self._waiting: deque[tuple[Callable[[], None], float]] = deque()
        self._running: dict[object, float] = {}

    @property
    def is_swamped(self) -> bool:
        return len(self._waiting) > 2 * self._width

    def submit(self, work: Callable[[], _T], done: Callable[[_T | None], None], urgent: bool = False) -> None:
        """Queue ``work``, and pass its result to ``done`` on the engine's thread.

        ``done`` is called once, with None if the work raised or was given up on.
        """
        finished = False

        def start() -> None:
            threading.Thread(target=run, name=self._name, daemon=True).start()
            self._journal.call_later(self._give_up_s, lambda: finish(None))

        def run() -> None:
            result = None
            with self._journal.guard(self._name):
                result = work()
            self._journal.call(lambda: finish(result))

        def finish(result: _T | None) -> None:
            nonlocal finished
            if not finished:
                finished = True
                del self._running[start]
                self.pump()
                done(result)

        if urgent:
            self._waiting.appendleft((start, 0.0))
        else:
            self._waiting.append((start, time.monotonic() + _LONGEST_HOLD_S))
        self.pump()

    def pump(self) -> None:
        now = time.monotonic()
        while self._waiting and sum(now - at < self._patience_s for at in self._running.values()) < self._width:
            start, held_until = self._waiting[0]
            if now < held_until and self.is_held():
                return
            try:
                start()
            except RuntimeError:
                # The run may have used up the limit on processes; try again on the next pass.
                return
            self._running[self._waiting.popleft()[0]] = now
