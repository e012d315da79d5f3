"""What depends on the terminal's abilities: colour, Unicode, the bell and desktop notifications."""

from __future__ import annotations

import os
import sys

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter

from gputop_tests.model import events as ev
from gputop_tests.model.text import one_line
from gputop_tests.widgets.labels import label_of

_STAND_INS = {
    "─╌▔": "-",
    "━": "=",
    "│▏▕▎▊▌": "|",
    "┃■█▇": "#",
    "╭╮╰╯┌┐└┘├┤┏┓┗┛┣┳✓": "+",
    "▁": "_",
    "▂·…": ".",
    "▃": ":",
    "▄": "=",
    "▅▆": "#",
    "●◆•": "*",
    "○": "o",
    "▲": "!",
    "✗✕": "x",
    "▶→": ">",
    "←": "<",
    "↑": "^",
    "↓▼": "v",
    "▀°╻╹╺╸": " ",
}
_TO_ASCII = {ord(glyph): plain for glyphs, plain in _STAND_INS.items() for glyph in glyphs}
_TO_ASCII |= {0x2800 + dots: " ..::::##"[dots.bit_count()] for dots in range(256)}


def lacks_unicode() -> bool:
    """Whether to draw in ASCII. An unset locale counts as UTF-8, since it suggests a container in a modern terminal."""
    # Python itself sets LC_CTYPE when it finds the C locale.
    names = ("LC_ALL", "LANG") if sys.flags.utf8_mode else ("LC_ALL", "LC_CTYPE", "LANG")
    locale = next(filter(None, map(os.environ.get, names)), "utf8").lower().replace("-", "")
    encoding = (getattr(sys.__stdout__, "encoding", None) or "utf").lower()
    old_terminal = os.environ.get("TERM", "").startswith(("linux", "vt", "dumb"))
    return (
        old_terminal
        or not encoding.startswith("utf")
        or locale in ("c", "posix")
        or ("." in locale and "utf8" not in locale)
    )


class AsciiOnly(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [each if each.text.isascii() else Segment(_ascii(each.text), each.style) for each in segments]


def _ascii(text: str) -> str:
    text = text.translate(_TO_ASCII)
    return text if text.isascii() else "".join(each if each.isascii() else "?" * cell_len(each) for each in text)


class Colourless(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return list(Segment.remove_color(segments))


def alert_sequence(event: ev.Verdict | ev.Crash) -> str:
    """The bell and two kinds of desktop notification. A terminal ignores a kind that it does not know."""
    title = f"gputop-tests: {label_of(event).word}"
    about = event.headline if isinstance(event, ev.Verdict) and event.headline else event.summary
    body = one_line(f"{event.test or event.worker}: {about}", 240).replace(";", ",")
    notifications = [f"\x1b]9;{title}: {body}\x1b\\", f"\x1b]777;notify;{title};{body}\x1b\\"]
    if os.environ.get("TMUX"):
        notifications = ["\x1bPtmux;" + each.replace("\x1b", "\x1b\x1b") + "\x1b\\" for each in notifications]
    return "".join(notifications) + "\a"
