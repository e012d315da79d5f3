"""What the pages have in common."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from textual.widget import Widget

from gputop_tests.model.text import natural
from gputop_tests.recording.writer import open_private
from gputop_tests.tui.base_screen import BaseScreen
from gputop_tests.tui.keys import key
from gputop_tests.tui.prompt import Prompt
from gputop_tests.tui.selection import Selection
from gputop_tests.widgets.canvas import Canvas
from gputop_tests.widgets.scene import Scene

SHARING = [key("c", "copy", "copy", "Copy this text"), key("s", "save", "save", "Save this text to a file")]
SWITCHING = [key("left", "worker(-1)", "worker", display="←→"), key("right", "worker(1)")]


class Page(Widget, can_focus=True):
    # What ``text`` is called in the name of a saved file.
    NOUN = ""

    def __init__(self, scene: Scene, selection: Selection, prompt: Prompt) -> None:
        super().__init__()
        self.scene, self.selection, self.prompt = scene, selection, prompt
        self.canvases: Sequence[Canvas] = self.build()

    def build(self) -> Sequence[Canvas]:
        raise NotImplementedError

    def lay_out(self, width: int, height: int) -> None:
        """Divide the space among the page's widgets. This is called before every redraw."""

    def enter(self) -> None:
        """Called when the page is about to be shown, or when the selected worker has changed."""

    @property
    def is_narrowed(self) -> bool:
        """Whether a filter, a search or a pause is in force, which Escape undoes by calling ``widen``."""
        return False

    def widen(self) -> None:
        raise NotImplementedError

    def text(self) -> str:
        raise NotImplementedError

    def redraw(self) -> None:
        assert isinstance(self.screen, BaseScreen)
        self.screen.action_redraw()

    def action_move(self, step: int) -> None:
        raise NotImplementedError

    def action_page(self, step: int) -> None:
        self.action_move(step * max(self.size.height - 4, 1))

    def action_worker(self, step: int) -> None:
        if names := sorted(self.scene.state.workers, key=natural):
            at = names.index(self.scene.selected) + step if self.scene.selected in names else 0
            self.selection.choose(names[at % len(names)])
            self.enter()
            self.redraw()

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(self.text())
        self.notify("Copied, if this terminal lets programs set the clipboard.", timeout=3)

    def action_save(self) -> None:
        names = (f"gputop-{self.NOUN}-{number}.txt" for number in itertools.count(1))
        name = next(name for name in names if not os.path.lexists(name))
        try:
            with open(open_private(Path(name), os.O_EXCL), "w", encoding="utf-8") as file:
                file.write(self.text())
        except OSError as error:
            self.notify(f"Cannot write {name} in this folder: {error.strerror}.", severity="error", markup=False)
        else:
            self.notify(f"Saved as {name}", markup=False)
