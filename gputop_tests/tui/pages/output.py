"""The output page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from gputop_tests.tui.keys import FAR, key, moving
from gputop_tests.tui.pages.page import SWITCHING, Page
from gputop_tests.widgets.canvas import Canvas
from gputop_tests.widgets.output import SCOPES, OutputPager


class OutputPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("a", "source", "source", "Show the next source of output"),
        key("f", "follow", "follow/pause", "Follow or pause the output"),
        key("slash", "search", "search", "Search the output"),
        key("n", "match(-1)", "match", display="n N"),
        key("N", "match(1)"),
        *moving(),
        *SWITCHING,
    ]

    def build(self) -> Sequence[Canvas]:
        self._pager = OutputPager(self.scene)
        return (self._pager,)

    def compose(self) -> ComposeResult:
        yield self._pager

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "match" or self._pager.has_matches

    def enter(self) -> None:
        past = self.scene.history.workers.get(self.scene.selected or "")
        self._pager.action_scope("worker" if self.has_focus or (past and len(past.output)) else "run")

    def show_run(self) -> None:
        self._pager.action_scope("run")

    @property
    def is_narrowed(self) -> bool:
        return not self._pager.is_following

    def widen(self) -> None:
        self._pager.follow()

    def action_move(self, step: int) -> None:
        if step == FAR:
            self._pager.follow()
        else:
            self._pager.scroll_lines(step)

    def action_source(self) -> None:
        self._pager.action_scope(SCOPES[(SCOPES.index(self._pager.scope) + 1) % len(SCOPES)])

    def action_follow(self) -> None:
        if self._pager.is_following:
            self._pager.pause()
        else:
            self._pager.follow()
        self.redraw()

    def action_search(self) -> None:
        self.prompt.ask("search", change=self._pager.search)

    def action_match(self, step: int) -> None:
        self._pager.step_match(step)
