"""The line of input that takes the footer's place: for a filter, a search or a debugger."""

from __future__ import annotations

from collections.abc import Callable

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Input, Label


class Prompt(Horizontal):
    def __init__(self, refresh_screen: Callable[[], None]) -> None:
        super().__init__()
        self.display = False
        self._refresh_screen = refresh_screen
        self._label = Label(markup=False)
        self._input = Input(compact=True, select_on_focus=False)
        self._input.cursor_blink = False
        self._change: Callable[[str], None] | None = None
        self._submit: Callable[[str], None] | None = None

    def compose(self) -> ComposeResult:
        yield from (self._label, self._input, Label("esc closes", classes="hint"))

    def ask(
        self, label: str, change: Callable[[str], None] | None = None, submit: Callable[[str], None] | None = None
    ) -> None:
        """Open the prompt.

        ``change`` gets the text as it is typed; Enter keeps it and Escape drops it. ``submit`` gets a line at each
        Enter, and the prompt stays open.
        """
        self._change, self._submit = change, submit
        self._label.update(label)
        self._input.value = ""
        self.display = True
        self.screen.set_focus(self._input, scroll_visible=False)

    def close(self, keep: bool = False) -> None:
        if self._change:
            self._change(self._input.value if keep else "")
        self._change = self._submit = None
        self.display = False
        self._refresh_screen()

    def on_input_changed(self, message: Input.Changed) -> None:
        if self._change:
            self._change(message.value)
            self._refresh_screen()

    def on_input_submitted(self, message: Input.Submitted) -> None:
        if self._submit:
            self._submit(message.value)
            self._input.value = ""
        else:
            self.close(keep=True)
