"""The diagnosis page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal

from gputop_tests.tui.keys import moving
from gputop_tests.tui.pages.page import SHARING, SWITCHING, Page
from gputop_tests.widgets.canvas import Canvas
from gputop_tests.widgets.diagnosis import Explanation, Stacks, diagnosis_text


class DiagnosisPage(Page):
    NOUN = "diagnosis"
    BINDINGS: ClassVar[list[BindingType]] = [*SHARING, *moving("scroll"), *SWITCHING]

    def build(self) -> Sequence[Canvas]:
        self._explanation, self._stacks = Explanation(self.scene), Stacks(self.scene)
        return (self._explanation, self._stacks)

    def compose(self) -> ComposeResult:
        yield Horizontal(self._explanation, self._stacks)

    def lay_out(self, width: int, height: int) -> None:
        self._explanation.alone = width < 110
        self._stacks.display = not self._explanation.alone

    def enter(self) -> None:
        self._explanation.first_line = self._stacks.first_line = 0

    def text(self) -> str:
        return diagnosis_text(self.scene)

    def action_move(self, step: int) -> None:
        self._explanation.scroll_lines(step)
        self._stacks.scroll_lines(step)
