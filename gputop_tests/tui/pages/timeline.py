"""The timeline page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal

from gputop_tests.tui.keys import key, moving
from gputop_tests.tui.pages.page import Page
from gputop_tests.widgets.canvas import Canvas
from gputop_tests.widgets.timeline import TimelinePanel
from gputop_tests.widgets.timeline_lists import Predecessors, Slowest


class TimelinePage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        *moving("lane"),
        key("left", "test(-1)", "test", display="←→"),
        key("right", "test(1)"),
        key("plus,equals_sign", "zoom(2)", "zoom", "Zoom in", "+ -"),
        key("minus", "zoom(0.5)", command="Zoom out"),
        key("enter", "seek", "seek here", display="enter"),
    ]

    def build(self) -> Sequence[Canvas]:
        self._timeline = TimelinePanel(self.scene)
        self._before, self._slowest = Predecessors(self._timeline), Slowest(self.scene)
        return (self._timeline, self._before, self._slowest)

    def compose(self) -> ComposeResult:
        yield from (self._timeline, Horizontal(self._before, self._slowest))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "seek" or self.scene.playback is not None

    def lay_out(self, width: int, height: int) -> None:
        timeline = self._timeline
        timeline.set_height(timeline.wanted_height(max(height - max(height // 4, 6), 6)))
        self._slowest.display = width >= 110
        # Dump and kill must act on the lane under the cursor, and on no other worker.
        if timeline.lane_name not in (None, self.scene.selected):
            self.selection.choose(timeline.lane_name)
        if timeline.lane_name in self.scene.state.workers:
            timeline.lane_name = None

    def enter(self) -> None:
        self._timeline.lane_name = self._timeline.cursor_at = None

    def action_move(self, step: int) -> None:
        self._timeline.step_lane(step)
        self.redraw()

    def action_test(self, step: int) -> None:
        self._timeline.step_test(step)
        self.redraw()

    def action_zoom(self, factor: float) -> None:
        self._timeline.zoom(factor)
        self.redraw()

    async def action_seek(self) -> None:
        whole, chosen = self.scene.history.timeline, self._timeline.chosen()
        if chosen and chosen[0].spans and whole.start is not None:
            span = chosen[0].spans[chosen[1]]
            middle = (span.start + (span.end or whole.end)) / 2
            await self.run_action(f"screen.seek_share({(middle - whole.start) / max(whole.end - whole.start, 1e-3)})")
