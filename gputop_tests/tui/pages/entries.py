"""The failures page and the events page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from gputop_tests.tui.keys import FAR, key
from gputop_tests.tui.pages.page import SHARING, Page
from gputop_tests.widgets.canvas import Canvas
from gputop_tests.widgets.entries import EntryDetail, EntryList, events_of, failures_of


class EntriesPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("up", "move(-1)", "select", display="↑↓"),
        key("down", "move(1)"),
        key("home", f"move(-{FAR})"),
        key("end", f"move({FAR})"),
        key("pageup,left", "page(-1)", "scroll", display="pgup pgdn"),
        key("pagedown,right", "page(1)"),
        *SHARING,
    ]

    def entries(self) -> EntryList:
        raise NotImplementedError

    def build(self) -> Sequence[Canvas]:
        self._list = self.entries()
        self._detail = EntryDetail(self._list)
        return (self._list, self._detail)

    def compose(self) -> ComposeResult:
        yield from self.canvases

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self._list.chosen() is not None

    def lay_out(self, width: int, height: int) -> None:
        self._list.set_height(min(max(self._list.count(), 1), max(height // 4, 3)) + 2)

    def enter(self) -> None:
        self._list.reset()

    def text(self) -> str:
        return self._detail.text()

    def action_move(self, step: int) -> None:
        self._list.step(step)
        self.redraw()

    def action_page(self, step: int) -> None:
        self._detail.scroll_lines(step * max(self._detail.size.height - 4, 1))


class FailuresPage(EntriesPage):
    NOUN = "failure"

    def entries(self) -> EntryList:
        return EntryList(self.scene, "Failures", failures_of, "No test has failed.")


class EventsPage(EntriesPage):
    NOUN = "event"

    def entries(self) -> EntryList:
        return EntryList(self.scene, "Events", events_of, "Nothing has happened.")
