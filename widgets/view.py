"""What the widgets of one run's screen draw from."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from gputop_tests.model.state import RunState, Worker
from gputop_tests.widgets.history.run_story import RunStory
from gputop_tests.widgets.jobs import Part, parts_of
from gputop_tests.widgets.labels import STEPS

_Item = TypeVar("_Item")


@dataclass
class Playback:
    """Where a replay stands."""

    # Recorded seconds for each real one; 0 when paused.
    speed: float = 0.0
    at_end: bool = True
    # The recording has been written to lately.
    growing: bool = False
    # Samples, output and uneventful tests are still being read.
    loading: bool = False
    damage: str = ""


@dataclass(eq=False)
class View:
    label: str
    history: RunStory = field(default_factory=RunStory)
    can_act: bool = False
    # How long the link has been down.
    stale_s: float | None = None
    playback: Playback | None = None
    selected: str | None = None
    # When a person last chose the selected worker.
    chosen_at: float | None = None
    # The worker whose dump has been asked for and has not come.
    dumping: str | None = None

    def choose(self, name: str | None) -> None:
        self.selected, self.chosen_at = name, time.monotonic()

    @property
    def state(self) -> RunState:
        return self.history.state

    @property
    def worker(self) -> Worker | None:
        return self.state.workers.get(self.selected or "")

    @property
    def part(self) -> Part | None:
        return parts_of(self.state).get(self.selected or "")

    @property
    def subject(self) -> Worker | None:
        """The worker that the keys act on. In a stuck job it is the verdict's rank, which is in the stuck test."""
        return self.state.workers[part.verdict.worker] if (part := self.part) else self.worker

    def ending_step(self, name: str) -> str:
        """A sentence on how far the ending of a worker's test has come; empty if none is under way."""
        worker, past = self.state.workers.get(name), self.history.workers.get(name)
        ending = past.ending if past and worker and not worker.ended else None
        return STEPS.get(ending.step, "") if worker and ending and (worker.running or ending.step == "retire") else ""

    @property
    def elapsed_s(self) -> float:
        return self.state.now - (self.history.timeline.start or self.state.now)

    @property
    def is_live(self) -> bool:
        return self.can_act and self.state.start is not None and self.state.end is None and self.stale_s is None

    @property
    def can_dump(self) -> bool:
        return self.is_live and (worker := self.subject) is not None and not worker.ended

    @property
    def can_kill(self) -> bool:
        return self.can_dump and self.state.start is not None and not self.state.start.readonly


def stepped(items: Sequence[_Item], current: _Item | None, step: int, wrap: bool = False) -> _Item:
    """The item ``step`` places from ``current``, or the first if that is not among them. There must be one."""
    at = items.index(current) + step if current in items else 0
    return items[at % len(items) if wrap else min(max(at, 0), len(items) - 1)]
