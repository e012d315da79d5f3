"""Reads one feed's events, and keeps the view that is drawn from them."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field

from gputop_tests.model import events as ev
from gputop_tests.model.ports import Feed
from gputop_tests.widgets.history.run_story import RunStory
from gputop_tests.widgets.view import View

# A backlog, such as a run's first hours, is read in slices of this length, so that keys are answered meanwhile.
SLICE_S = 0.03
_ROUTINE = (ev.Output, ev.Stack, ev.TestStart, ev.TestEnd)


@dataclass
class News:
    changed: bool = False
    # The screen should not wait for its next regular redraw.
    pressing: bool = False
    # What has just happened that a person should be told of.
    notable: list[ev.Event] = field(default_factory=list)


class Follower:
    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.view = View(feed.label)
        self._backlog: deque[ev.Event] = deque()
        self._caught_up = False
        self._lost_at: float | None = None

    @property
    def is_behind(self) -> bool:
        return bool(self._backlog)

    def pump(self) -> News:
        view, news = self.view, News()
        self._backlog.extend(self.feed.poll())
        give_up_at = time.monotonic() + SLICE_S
        while self._backlog and time.monotonic() < give_up_at:
            self._take(self._backlog.popleft(), news)
        # Of what happened before we looked, only the verdicts that still hold are news.
        if not self._caught_up:
            self._caught_up = view.state.start is not None and not self._backlog
            news.notable = [incident.event for incident in view.state.open_incidents] if self._caught_up else []
        view.label, view.can_act = self.feed.label, self.feed.can_act
        view.stale_s = None if self._lost_at is None else time.monotonic() - self._lost_at
        news.changed |= view.stale_s is not None
        return news

    def _take(self, event: ev.Event, news: News) -> None:
        view = self.view
        news.changed = True
        if isinstance(event, ev.RunStart) and view.state.start is not None:
            # A feed that reconnects sends the run's events again from the start.
            view.history, self._caught_up = RunStory(), False
        view.history.apply(event)
        if isinstance(event, _ROUTINE):
            return
        news.pressing = True
        if isinstance(event, ev.Link):
            self._lost_at = None if event.connected else self._lost_at or time.monotonic()
        elif isinstance(event, ev.Verdict | ev.Crash | ev.Kill | ev.Dump | ev.Notice):
            news.notable.append(event)
        match event:
            # A verdict's late native stacks are a dump too, but not the one that was asked for.
            case ev.Dump(reason="user") | ev.WorkerEnd() | ev.Notice() if event.worker == view.dumping:
                view.dumping = None
