"""The strips below every page: a replay's position, and the keys that work now."""

from __future__ import annotations

from itertools import groupby

from textual import events

from gputop_tests.model import events as ev
from gputop_tests.model.text import clock
from gputop_tests.widgets.canvas import Canvas
from gputop_tests.widgets.labels import label_of
from gputop_tests.widgets.lines import Line, fit, joined, spread, under, width_of

_LABEL_WIDTH = 11
# These stay at the right end however narrow the terminal is.
_ALWAYS = ("help", "quit")


class Scrubber(Canvas):
    _track = 1

    async def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.x < _LABEL_WIDTH:
            await self.run_action("screen.play")
        else:
            await self.run_action(f"screen.seek_share({(event.x - _LABEL_WIDTH) / max(self._track - 1, 1)})")

    def draw(self, width: int, height: int) -> list[Line]:
        playback, timeline = self.view.playback, self.view.history.timeline
        if playback is None or timeline.start is None:
            return []
        start, length = timeline.start, max(timeline.end - timeline.start, 1e-3)
        label = f"▶ {playback.speed:g}x" if playback.speed else "● live" if playback.growing and playback.at_end else ""
        label = "… loading" if playback.loading else label
        total = clock(length)
        figures: Line = [(f"  {clock(self.view.elapsed_s):>{len(total)}}", "bold"), (f" / {total} ", "faint")]
        track = self._track = max(width - _LABEL_WIDTH - width_of(figures), 2)

        def column(at: float) -> int:
            return round(min(max((at - start) / length, 0), 1) * (track - 1))

        here = column(self.view.state.now)
        cells = [("━", "violet")] * here + [("─", "line")] * (track - here)
        for mark in sorted(timeline.marks, key=lambda mark: isinstance(mark.event, ev.Hang)):
            cells[column(mark.event.time)] = (label_of(mark.event).glyph, label_of(mark.event).style)
        cells[here] = ("●", "bold text")
        runs = [(glyph * len(list(run)), style) for (glyph, style), run in groupby(cells)]
        return [[*fit([(f" {label or '■ replay'}", "bold violet")], _LABEL_WIDTH), *runs, *figures]]


class KeyBar(Canvas):
    def draw(self, width: int, height: int) -> list[Line]:
        hints: dict[str, Line] = {}
        # The screen's own keys, such as dump and kill, matter most and come first.
        for active in sorted(self.screen.active_bindings.values(), key=lambda each: each.node is not self.screen):
            binding = active.binding
            if binding.show and active.enabled and binding.description not in hints:
                key = binding.key_display or self.app.get_key_display(binding)
                hint = [(key, "bold accent"), (f" {binding.description}", "muted")]
                hints[binding.description] = under(f"@app.simulate_key('{binding.key}')", hint)
        right = [*joined([hints.pop(name) for name in _ALWAYS if name in hints]), (" ", "")]
        shown = list(hints.values())
        while shown and width_of(joined(shown) + right) + 3 > width:
            shown.pop()
        return [under("on:text/6", fit(spread([(" ", ""), *joined(shown)], right, width), width))]
