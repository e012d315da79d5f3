"""The process that reads one driver. It takes interests on stdin, reports on stdout, and ends when stdin does."""

from __future__ import annotations

import importlib
import os
import threading
import time
from collections.abc import Callable
from typing import NoReturn, cast

from gputop_tests.sources.gpus.readings import Interest, Inventory, Problem, Report, Tasks, pack, unpack

_TURN_PATIENCE_S = 0.05


class _Helper:
    def __init__(self, interval_s: float) -> None:
        self.interest: Interest = {}
        self.is_wanted = threading.Event()
        self.is_wanted.set()
        self._interval_s = interval_s
        self._working, self._sending = threading.Lock(), threading.Lock()
        # A driver's library may print, and must not do so into our messages.
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)

    def start(self, backend: str, sysfs: str) -> None:
        tasks: Tasks = {}
        try:
            inventory, tasks = importlib.import_module(f"{__package__}.{backend}").discover(sysfs)
        except Exception as error:
            inventory = Inventory(problem=Problem("gpu-unreadable", f"The {backend} GPU reader failed: {error!r}."))
        if tasks:
            # Most helpers find no GPU, and should end without paying for this import.
            from gputop_tests.sources.gpus.visibility import VariableReader

            tasks["variables"] = VariableReader()
        self._send(inventory._replace(topics=len(tasks)))
        if not tasks:
            os._exit(0)
        for topic, task in tasks.items():
            threading.Thread(target=self._repeat, args=(topic, task), daemon=True).start()

    def _repeat(self, topic: str, task: Callable[[Interest], Report]) -> None:
        previous = None
        while True:
            if (report := self._take_turn(task)) is not None:
                # Sensor and client readings go stale, so they are always sent. Other reports are sent only on a change.
                if report.sensors or report.clients or report != previous:
                    self._send((topic, report))
                previous = report
            # All tasks wake together, so that their readings are of one moment.
            time.sleep(self._interval_s - time.monotonic() % self._interval_s)
            # After a pause one round comes at once. Its counters span the pause, and the next round replaces it.
            self.is_wanted.wait()

    def _take_turn(self, task: Callable[[Interest], Report]) -> Report | None:
        """Let one task run at a time, but wait only briefly for a task that may have blocked.

        Tasks that run at once pass the GIL about at every read, which doubles their cost.
        """
        has_turn = self._working.acquire(timeout=_TURN_PATIENCE_S)
        try:
            return task(self.interest)
        except Exception:
            # The monitor takes the silence as "not responding".
            return None
        finally:
            if has_turn:
                self._working.release()

    def _send(self, message: object) -> None:
        data = pack(message)
        with self._sending:
            try:
                self._out.write(data)
                self._out.flush()
            except OSError:
                os._exit(0)


def main(backend: str, sysfs: str, interval: str) -> NoReturn:
    helper = _Helper(float(interval))
    # Even discovery can block, and this thread must stay free to see the monitor go.
    threading.Thread(target=helper.start, args=(backend, sysfs), daemon=True).start()
    buffer = bytearray()
    while data := os.read(0, 65536):
        buffer += data
        for message in unpack(buffer):
            if message is None:
                helper.is_wanted.clear()
            else:
                helper.interest = cast(Interest, message)
                helper.is_wanted.set()
    os._exit(0)
