"""A first look at a long recording, which leaves the uneventful tests undecoded."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

from gputop_tests.model import codec
from gputop_tests.model.events import Event, TestEnd, TestStart, WorkerStart
from gputop_tests.recording import layout

_UNEVENTFUL = (b"passed", b"skipped", b"xfailed", b"xpassed", b"unknown")


class Skim:
    """A recording's events, less the tests that did not fail and saw no other kind of event. Those are only counted."""

    def __init__(self, folder: Path) -> None:
        self.events: list[Event] = []
        # For each place in ``events``, the outcomes that were left out just before it.
        self._gaps: defaultdict[int, Counter[bytes]] = defaultdict(Counter)
        self._starts: dict[bytes, bytes] = {}
        # Their tests are all kept, since the reducer must merge them.
        self._ranks: set[bytes] = set()
        # The workers with a kept test that has not ended. If its end is lost, only the next one's lines replace it.
        self._running: set[bytes] = set()
        with contextlib.suppress(OSError), (folder / layout.EVENTS).open("rb") as file:
            for line in iter(partial(file.readline, codec.MAX_LINE_BYTES), b""):
                self._take(line)
        self._keep(*self._starts.values())

    def left_out(self, start: int, stop: int) -> Counter[str]:
        """The outcomes that a reader of ``events[start:stop]`` misses."""
        total: Counter[str] = Counter()
        for place, gap in self._gaps.items():
            # What follows the last event goes with it.
            if start <= min(place, len(self.events) - 1) < stop:
                total.update({outcome.decode(): count for outcome, count in gap.items()})
        return total

    def _take(self, line: bytes) -> None:
        found = codec.TEST_LINE.match(line) if line.endswith(b"}\n") else None
        if found is None or found[3] in self._ranks:
            self._keep(*self._starts.values(), line)
            self._starts.clear()
            return
        worker, outcome = found[3], found[6]
        start = self._starts.pop(worker, None)
        if start and outcome in _UNEVENTFUL:
            self._gaps[len(self.events)][outcome] += 1
            return
        self._keep(start)
        if outcome or worker in self._running:
            self._keep(line)
        else:
            self._starts[worker] = line

    def _keep(self, *lines: bytes | None) -> None:
        for line in filter(None, lines):
            with contextlib.suppress(codec.BadLine):
                if event := codec.decode(line):
                    self.events.append(event)
                if isinstance(event, WorkerStart) and event.rank is not None:
                    self._ranks.add(event.worker.encode(errors="replace"))
                elif isinstance(event, TestStart | TestEnd):
                    change = self._running.add if isinstance(event, TestStart) else self._running.discard
                    change(event.worker.encode(errors="replace"))
