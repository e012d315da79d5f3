"""One screen with every key and state."""

from __future__ import annotations

from itertools import zip_longest
from typing import ClassVar

from textual.binding import BindingType

from gputop_tests.tui.dialogs import Dialog
from gputop_tests.tui.keys import key
from gputop_tests.widgets.lines import Line, fit
from gputop_tests.widgets.words import STATUSES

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


def _column(groups: dict[str, dict[str, str]]) -> list[Line]:
    lines: list[Line] = []
    for title, keys in groups.items():
        lines += [
            [(title.upper(), "bold faint")],
            *([(f"{k:10}", "bold accent"), (v, "")] for k, v in keys.items()),
            [],
        ]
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
        looks = [STATUSES[name] for name in _LEGEND]
        legend = [[(f"{look.glyph} {look.word:10}", look.style), (look.meaning, "")] for look in looks]
        return [*(keys if width >= 70 else left + right), [("STATES", "bold faint")], *legend]

    def action_move(self, step: int) -> None:
        self.sheet.scroll_lines(step)
