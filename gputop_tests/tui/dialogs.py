"""The help, and the questions asked before a kill and before quitting."""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.geometry import Size
from textual.screen import ModalScreen

from gputop_tests.model.state import Worker
from gputop_tests.tui.keys import key
from gputop_tests.widgets.canvas import Document
from gputop_tests.widgets.jobs import is_in_job
from gputop_tests.widgets.labels import STATUSES, status_of, test_of
from gputop_tests.widgets.lines import Line, clean, fit, folded, joined, key_hint, paragraph

_LEFT = {
    "Act": {
        "d": "dump stacks, save evidence",
        "k F9": "kill; asks unless hung",
        "i I": "next, previous incident",
        ":": "type to a debugger",
    },
    "Look": {
        "1-6 tab": "page; also t, o, e",
        "↑↓ ←→": "select or scroll",
        "enter esc": "diagnosis; back",
        "/ .": "filter or search; sort",
        "c s": "copy, save this page",
        "a f n N": "output: source, follow, match",
        "+ -": "timeline: zoom",
    },
}
_RIGHT = {
    "Replay": {"space < >": "play; slower, faster", "[ ] { }": "seek 1%, 10%", "g G": "start, end"},
    "App": {"T": "light or dark", "ctrl+p": "command palette", "? h F1": "this help", "q F10": "quit"},
}
_LEGEND = ("hang", "suspect", "waiting", "working", "debugger", "idle")


class Sheet(Document):
    """As tall as what its dialog has to say."""

    def __init__(self, heading: str, tone: str, lines: Callable[[int], list[Line]]) -> None:
        super().__init__()
        self.heading, self.frame_style = [(heading, f"bold {tone}")], tone
        self._lines = lines

    def content(self, width: int) -> list[Line]:
        return self._lines(width)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return min(len(self.content(width - 4)) + 2, viewport.height)


class Dialog(ModalScreen[str]):
    BINDINGS: ClassVar[list[BindingType]] = [key("escape", "answer('')")]

    def __init__(self, heading: str, tone: str = "accent") -> None:
        super().__init__()
        self.sheet = Sheet(heading, tone, self.lines)

    def lines(self, width: int) -> list[Line]:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield self.sheet

    def action_redraw(self) -> None:
        self.sheet.redraw()

    def action_answer(self, answer: str) -> None:
        if self.is_active:
            self.dismiss(answer)


class KillDialog(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [key("y", "answer('kill')"), key("n,q,ctrl+c", "answer('')")]

    def __init__(self, worker: Worker) -> None:
        self._is_job = is_in_job(worker)
        super().__init__("Kill the whole job?" if self._is_job else f"Kill {clean(worker.start.worker, 20)}?", "bad")
        self._start, self._test, self._status = worker.start, test_of(worker), status_of(worker)

    def lines(self, width: int) -> list[Line]:
        badge = STATUSES[self._status]
        judged = "" if self._status == "hang" else ", not judged hung"
        who = f"{self._start.job_size} ranks" if self._is_job else f"pid {self._start.pid}"
        # A rank's own sentence says that every rank ends.
        extent = "" if self._is_job else "The test and every process that it started will be ended."
        return [
            [],
            *folded([(clean(self._test or "No test is running.", 3 * width), "bold")], width),
            [(f"{who}  ", "muted"), (f"{badge.glyph} {badge.word}", badge.style), (judged, "muted")],
            [],
            *paragraph(f"{extent} {self._start.on_kill}", width),
            [],
            joined([key_hint("y", "kill", "screen.answer('kill')"), key_hint("n", "cancel", "screen.answer('')")]),
        ]


class QuitDialog(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("s,ctrl+c", "answer('stop')"),
        key("l", "answer('leave')"),
        key("c,n", "answer('')"),
    ]

    def __init__(self) -> None:
        super().__init__("The run is still going")

    def lines(self, width: int) -> list[Line]:
        return [
            [],
            [*key_hint("s", "Stop the run", "screen.answer('stop')"), (", as Ctrl-C would", "muted")],
            [],
            [*key_hint("l", "Leave it running", "screen.answer('leave')"), (" here, without the TUI", "muted")],
            [],
            key_hint("c", "Cancel", "screen.answer('')"),
            [],
        ]


def _column(groups: dict[str, dict[str, str]]) -> list[Line]:
    lines: list[Line] = []
    for title, keys in groups.items():
        rows = [[(f"{names:10}", "bold accent"), (meaning, "")] for names, meaning in keys.items()]
        lines += [[(title.upper(), "bold faint")], *rows, []]
    return lines


class HelpDialog(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("question_mark,h,f1,q,enter,space", "answer('')"),
        key("up,pageup", "move(-3)"),
        key("down,pagedown", "move(3)"),
    ]

    def __init__(self) -> None:
        super().__init__("Help")
        self.sheet.corner = [("esc", "bold accent"), (" close", "muted")]

    def lines(self, width: int) -> list[Line]:
        left, right = _column(_LEFT), _column(_RIGHT)
        keys = [fit(one or [], 41) + (other or []) for one, other in zip_longest(left, right)]
        badges = [STATUSES[name] for name in _LEGEND]
        legend = [[(f"{badge.glyph} {badge.word:10}", badge.style), (badge.meaning, "")] for badge in badges]
        return [*(keys if width >= 70 else left + right), [("STATES", "bold faint")], *legend]

    def action_move(self, step: int) -> None:
        self.sheet.action_move(step)
