"""A replay's position, with its incidents marked. A click seeks."""

from __future__ import annotations

from itertools import groupby

from textual import events

from gputop_tests.model import events as ev
from gputop_tests.model.text import clock
from gputop_tests.widgets.canvas import Canvas
from gputop_tests.widgets.lines import Line, fit, width_of
from gputop_tests.widgets.scene import Scene
from gputop_tests.widgets.words import label_of

_LABEL_WIDTH = 11


class Scrubber(Canvas):
    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self.scene = scene
        self._track = 1

    async def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.x < _LABEL_WIDTH:
            await self.run_action("screen.play")
        else:
            await self.run_action(f"screen.seek_share({(event.x - _LABEL_WIDTH) / max(self._track - 1, 1)})")

    def draw(self, width: int, height: int) -> list[Line]:
        playback, timeline = self.scene.playback, self.scene.history.timeline
        if playback is None or timeline.start is None:
            return []
        start, length = timeline.start, max(timeline.end - timeline.start, 1e-3)
        label = f"▶ {playback.speed:g}x" if playback.speed else "● live" if playback.growing and playback.at_end else ""
        label = "… loading" if playback.loading else label
        total = clock(length)
        figures: Line = [(f"  {clock(self.scene.elapsed_s):>{len(total)}}", "bold"), (f" / {total} ", "faint")]
        track = self._track = max(width - _LABEL_WIDTH - width_of(figures), 2)

        def column(at: float) -> int:
            return round(min(max((at - start) / length, 0), 1) * (track - 1))

        here = column(self.scene.state.now)
        cells = [("━", "violet")] * here + [("─", "line")] * (track - here)
        for mark in sorted(timeline.marks, key=lambda mark: isinstance(mark.event, ev.Hang)):
            cells[column(mark.event.time)] = (label_of(mark.event).glyph, label_of(mark.event).style)
        cells[here] = ("●", "bold text")
        runs = [(glyph * len(list(run)), style) for (glyph, style), run in groupby(cells)]
        return [[*fit([(f" {label or '■ replay'}", "bold violet")], _LABEL_WIDTH), *runs, *figures]]
