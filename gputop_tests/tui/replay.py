"""Shows a recording as a feed, with seeking and playback."""

from __future__ import annotations

import time
from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command
from gputop_tests.model.text import plural
from gputop_tests.model.timeline import Timeline
from gputop_tests.recording.reader import Recording
from gputop_tests.recording.skim import Skim
from gputop_tests.tui.follower import SLICE_S, Follower, News
from gputop_tests.widgets.history.run_story import RunStory
from gputop_tests.widgets.view import Playback, stepped

SPEEDS = (1.0, 4.0, 15.0, 60.0, 240.0)
# A recording gets a sample at least every ten seconds while its monitor lives.
_GROWING_S = 30.0
_TIME = attrgetter("time")


class RecordingFeed:
    can_act = False

    def __init__(self, folder: Path) -> None:
        self.recording = Recording(folder)
        self.label = self.recording.folder.resolve().name

    def poll(self) -> Sequence[ev.Event]:
        return sorted(self.recording.read(), key=_TIME)

    def send(self, command: Command) -> None:
        """A recording takes no commands."""

    def close(self) -> None:
        """There is nothing to close, since a recording holds no file open."""


class Replay(Follower):
    """Plays a recording. It opens at the end, and stays there while the recording grows, until someone seeks.

    A skim with the incidents is shown first, and the whole recording loads behind it.
    """

    def __init__(self, feed: RecordingFeed) -> None:
        super().__init__(feed)
        self._recording = feed.recording
        self._skim = Skim(feed.recording.folder)
        self._unread = feed.recording.read()
        self._whole: list[ev.Event] = []
        self._whole_timeline = Timeline()
        self._events: list[ev.Event] = []
        # The latest time up to each event: unlike the events' own times, these never step back.
        self._times: list[float] = []
        self._applied = 0
        self._timeline = Timeline()
        self._pumped_at = time.monotonic()
        self._read_at = float("-inf")
        self.playback = self.view.playback = Playback(loading=True)
        self.view.history = RunStory(self._timeline)
        self._add(self._skim.events)

    @property
    def is_behind(self) -> bool:
        return self.playback.loading

    @property
    def length_s(self) -> float:
        return self._times[-1] - self._times[0] if self._times else 0.0

    def pump(self) -> News:
        news, now = News(), time.monotonic()
        if self.playback.loading:
            news.changed = news.pressing = self._load()
        elif now - self._read_at >= 1:
            self._read_at, before = now, (len(self._events), self.playback.growing, self.playback.damage)
            self._add(self.feed.poll())
            news.changed = news.pressing = before != (len(self._events), self.playback.growing, self.playback.damage)
        if self.playback.speed:
            self.seek(self.view.state.now + (now - self._pumped_at) * self.playback.speed)
            news.changed = news.pressing = True
        elif self.playback.at_end:
            self._apply(len(self._events))
        self._pumped_at = now
        return news

    def seek(self, to: float) -> None:
        if not self._times:
            return
        to = min(max(to, self._times[0]), self._times[-1])
        self._apply(bisect_right(self._times, to))
        self.view.state.now = to
        self.playback.at_end = self._applied == len(self._events)
        if self.playback.at_end:
            self.playback.speed = 0.0

    def seek_share(self, share: float) -> None:
        if self._times:
            self.seek(self._times[0] + share * self.length_s)

    def seek_incident(self, step: int) -> ev.Event | None:
        """Pause at the next incident or the previous one, wrapping round at the ends. Returns its event."""
        marks = self._timeline.marks
        judged = {(mark.event.worker, mark.end) for mark in marks if isinstance(mark.event, ev.Verdict)}
        stops = [
            mark.event
            for mark in marks
            if not (isinstance(mark.event, ev.Kill) and (mark.event.worker, mark.event.time) in judged)
        ]
        if not stops:
            return None
        places = {id(event): number for number, event in enumerate(self._events)}
        ends = [(self._after_its_stacks(places[id(event)]), event) for event in stops][::step]
        end, event = next((each for each in ends if (each[0] - self._applied) * step > 0), ends[0])
        self._apply(end)
        self.view.state.now = self._times[end - 1]
        self.playback.speed, self.playback.at_end = 0.0, end == len(self._events)
        return event

    def toggle_play(self) -> None:
        if self.playback.speed:
            self.playback.speed = 0.0
            return
        if self.playback.at_end:
            self.seek_share(0)
        self.playback.speed = next((speed for speed in SPEEDS if self.length_s / speed <= 120), SPEEDS[-1])

    def change_speed(self, step: int) -> None:
        self.playback.speed = stepped(SPEEDS, self.playback.speed, step)

    def _after_its_stacks(self, place: int) -> int:
        """How many events to apply to show the incident at index ``place``.

        Native stacks follow a verdict by a moment, so they are included, unless something else happens first.
        So is the test's captured output, which is recorded with the incident's own time.
        """
        verdict, end = self._events[place], place + 1
        for number in range(place + 1, bisect_right(self._times, self._times[place] + 30)):
            event = self._events[number]
            if isinstance(event, ev.Dump) and event.reason == "verdict" and event.pid == getattr(verdict, "pid", None):
                return number + 1
            if isinstance(event, ev.Output) and event.time == verdict.time:
                end = number + 1
            elif isinstance(event, ev.Verdict | ev.Kill | ev.Crash | ev.Cleared | ev.KernelMessage | ev.RunEnd):
                break
        return end

    def _apply(self, count: int) -> None:
        if count < self._applied:
            self.view.history, self._applied = RunStory(self._timeline), 0
        self.view.history.catch_up(self._events[self._applied : count])
        if self.playback.loading and count > self._applied:
            self.view.state.outcomes += self._skim.left_out(self._applied, count)
        self._applied = count

    def _load(self) -> bool:
        """Read one more slice of the recording. Returns True once all of it is loaded."""
        give_up_at = time.monotonic() + SLICE_S
        for event in self._unread:
            self._whole.append(event)
            self._whole_timeline.apply(event)
            if time.monotonic() > give_up_at:
                return False
        position = self.view.state.now
        self._events, self._timeline = sorted(self._whole, key=_TIME), self._whole_timeline
        self._times = list(map(_TIME, self._events))
        self.view.history, self._applied = RunStory(self._timeline), 0
        self.playback.loading = False
        self._add([])
        if not self.playback.at_end:
            self.seek(position)
        return True

    def _add(self, events: Sequence[ev.Event]) -> None:
        for event in events:
            self._timeline.apply(event)
            self._events.append(event)
            self._times.append(self._timeline.end)
        playback, damaged, torn = self.playback, self._recording.damaged_lines, self._recording.torn
        playback.growing = not self._timeline.state.end and abs(time.time() - self._timeline.end) < _GROWING_S
        flaws = [f"{plural(damaged, 'line')} could not be read"] if damaged else []
        flaws += ["it stops in the middle of a line"] if torn and not playback.growing else []
        playback.damage = f"This recording is damaged: {' and '.join(flaws)}. The rest is shown." if flaws else ""
