"""The screen beneath all others: the list of runs, or how to start one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from gputop_tests.tui.base_screen import BaseScreen
from gputop_tests.tui.follower import Follower
from gputop_tests.tui.keys import key, moving
from gputop_tests.tui.run_screen import RunScreen
from gputop_tests.widgets.footer import KeyBar
from gputop_tests.widgets.runs import Brand, RunList, Waiting


class RunsScreen(BaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [key("enter", "open", "open", "Open the run", "enter"), *moving("select")]

    def __init__(self, runs: Callable[[], Sequence[Follower]], waiting: str) -> None:
        super().__init__()
        self._runs = runs
        self._waiting = Waiting(waiting)
        self._list = RunList(lambda: [run.view for run in runs()])
        self._keys = KeyBar()

    def compose(self) -> ComposeResult:
        yield from (Brand(), self._waiting, self._list, self._keys)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("open", "move", "page") or bool(self._runs())

    def action_redraw(self) -> None:
        self._list.display = bool(self._runs())
        self._waiting.display = not self._list.display
        self._list.redraw()
        self._keys.redraw()

    def action_move(self, step: int) -> None:
        self._list.action_move(step)

    def action_page(self, step: int) -> None:
        self._list.action_move(step * max(self._list.size.height // 3, 1))

    def action_open(self) -> None:
        chosen = self._list.chosen()
        for run in self._runs():
            if run.view is chosen:
                self.app.push_screen(RunScreen(run, self._runs, owns_run=False))
