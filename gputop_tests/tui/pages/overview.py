"""The first page: GPUs, workers, and the selected worker's stack and output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal

from gputop_tests.tui.keys import key, moving
from gputop_tests.tui.pages.page import Page
from gputop_tests.widgets.canvas import Canvas
from gputop_tests.widgets.gpus import GpuPanel
from gputop_tests.widgets.output import OutputTail
from gputop_tests.widgets.stacks import StackPanel
from gputop_tests.widgets.timeline import TimelinePanel
from gputop_tests.widgets.workers import SORTS, WorkerTable


class OverviewPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "screen.show('diagnosis')", "diagnosis", display="enter"),
        *moving("select"),
        key("slash", "filter", "filter", "Filter the workers"),
        key("full_stop", "sort", "sort", "Sort the workers by the next column"),
    ]

    def build(self) -> Sequence[Canvas]:
        self._gpus, self.table = GpuPanel(self.scene), WorkerTable(self.scene)
        self._timeline = TimelinePanel(self.scene, compact=True)
        self._stack, self._output = StackPanel(self.scene), OutputTail(self.scene)
        return (self._gpus, self.table, self._timeline, self._stack, self._output)

    def compose(self) -> ComposeResult:
        yield from (self._gpus, self.table, self._timeline, Horizontal(self._stack, self._output))

    def lay_out(self, width: int, height: int) -> None:
        details = 0 if height < 15 else max(height // 5, 6)
        gpus = self._gpus.wanted_height(width, max(height // 5 + (height >= 26), 4)) if height >= 10 else 0
        wanted = self.table.wanted_height(height - gpus - details)
        table = max(min(wanted, height - gpus - details), 0) if details else max(height - gpus, 0)
        spare, lanes = height - gpus - table - max(details, 7), len(self._timeline.lanes())
        airy = 2 * lanes + 2
        self._gpus.set_height(gpus)
        self.table.set_height(table)
        self._timeline.set_height(0 if not lanes or spare < lanes + 3 else airy if spare >= airy + 3 else lanes + 3)

    @property
    def is_narrowed(self) -> bool:
        return bool(self.table.filter)

    def widen(self) -> None:
        self._filter("")

    def action_move(self, step: int) -> None:
        self.selection.choose(self.table.neighbour(step) or self.scene.selected)
        self.redraw()

    def action_page(self, step: int) -> None:
        self.action_move(step * max(self.table.size.height - 4, 1))

    def action_sort(self) -> None:
        self.table.action_sort(SORTS[(SORTS.index(self.table.sort) + 1) % len(SORTS)])

    def action_filter(self) -> None:
        self.prompt.ask("filter", change=self._filter)

    def _filter(self, text: str) -> None:
        self.table.filter = text
        if text:
            self.action_move(0)
        else:
            self.redraw()
