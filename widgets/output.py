"""A program's output, in its colours: a tail for the overview, and a pager that follows, pauses and searches."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from rich.ansi import AnsiDecoder
from rich.color import Color
from rich.style import Style

from gputop_tests.model.text import COLOUR, colours_only, plain
from gputop_tests.widgets.canvas import Panel, placeholder
from gputop_tests.widgets.history.scrollback import Scrollback, as_last_drawn
from gputop_tests.widgets.lines import Line, Piece, clean, folded, joined
from gputop_tests.widgets.view import View

# The sixteen basic colours follow the theme, so that they can be read on its background.
_BASIC = ("faint", "bad", "good", "warn", "accent", "violet", "teal", "text")
# How far back to look for a colour that an earlier line left switched on.
LOOK_BACK = 30
SCOPES = ("worker", "workers", "run")
_FILLER = re.compile(r"([=_ -])\1{11,}")


def styled(lines: Sequence[str]) -> list[Line]:
    """Style consecutive lines, carrying colours from one to the next.

    In the merged output of all workers, each line starts with its worker's name and a NUL.
    """
    result = []
    styles: dict[str, Style] = {}
    for raw in lines:
        label, text = _split_label(raw)
        pieces, styles[label] = _decode(text, styles.get(label) or Style.null())
        result.append([(f"{label} ", "accent/70"), *pieces] if label else list(pieces))
    return result


def _split_label(raw: str) -> tuple[str, str]:
    label, mark, text = raw.partition("\0")
    return (plain(label), text) if mark and len(label) <= 20 else ("", raw)


@lru_cache(1024)
def _decode(raw: str, style: Style) -> tuple[tuple[Piece, ...], Style]:
    first, *rest = COLOUR.split(colours_only(as_last_drawn(raw)))
    pieces = [(first, _words(style))]
    for sequence, text in zip(rest[::2], rest[1::2], strict=True):
        style = _after(sequence, style)
        pieces.append((text, _words(style)))
    return tuple((text.expandtabs(), words) for text, words in pieces if text), style


@lru_cache(1024)
def _after(sequence: str, before: Style) -> Style:
    decoder = AnsiDecoder()
    decoder.style = before
    decoder.decode_line(sequence.replace("[m", "[0m"))
    return decoder.style


@lru_cache(1024)
def _words(style: Style) -> str:
    words = [name for name in ("bold", "italic", "underline", "reverse") if getattr(style, name)]
    words += ["faint"] if style.dim else []
    words += [_colour(style.color)] if style.color and not style.color.is_default else []
    words += [f"on:{_colour(style.bgcolor)}/40"] if style.bgcolor and not style.bgcolor.is_default else []
    return " ".join(words)


def _colour(colour: Color) -> str:
    if colour.number is not None and colour.number < 16:
        return _BASIC[colour.number % 8]
    return colour.get_truecolor().hex


def _last_rows(raw: Sequence[str], width: int, height: int, needle: str = "", current: bool = False) -> list[Line]:
    """The last ``height`` rows of ``raw``. With ``current``, a match in its last line is marked as the chosen one."""
    rows: list[Line] = []
    for line in reversed(styled(raw[-height - LOOK_BACK :])):
        rows[:0] = folded(_highlighted(line, needle, current and not rows) if needle else line, width)
        if len(rows) >= height:
            break
    return rows[-height:]


def _highlighted(line: Line, needle: str, current: bool) -> Line:
    text = "".join(piece for piece, _ in line)
    hits = {at for found in re.finditer(re.escape(needle), text, re.IGNORECASE) for at in range(*found.span())}
    if not hits:
        return line
    mark = "bold back on:warn" if current else "text on:warn/35"
    letters = ((letter, style) for piece, style in line for letter in piece)
    return [(letter, mark if at in hits else style) for at, (letter, style) in enumerate(letters)]


class OutputTail(Panel):
    """The selected worker's last output, or the whole run's until that worker has printed something."""

    def body(self, width: int, height: int) -> list[Line]:
        past = self.view.history.workers.get(self.view.selected or "")
        own = past.output if past and len(past.output) else None
        whose = clean(self.view.selected or "", 16) if own else "run"
        self.heading = [("Output", "bold @screen.show('output')"), (f" {whose}", "accent")]
        raw = (own or self.view.history.run_output).tail(height + LOOK_BACK)
        # The run draws its rules and padding for the whole terminal's width, so they are shortened to fit.
        rows = _last_rows([_FILLER.sub(r"\1" * 4, line) if len(line) > width else line for line in raw], width, height)
        return rows or placeholder("Nothing has been printed.", width, height)


class OutputPager(Panel):
    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.scope = SCOPES[0]
        self._needle = ""
        # While paused: a copy of the lines, which a flood cannot push away, and how many lie above the bottom edge.
        self._frozen: list[str] | None = None
        self._end = 0
        self._matches: list[int] = []
        self._match = 0

    @property
    def is_following(self) -> bool:
        return self._frozen is None

    @property
    def has_matches(self) -> bool:
        return bool(self._matches)

    def follow(self) -> None:
        self._frozen, self._needle, self._matches = None, "", []

    def pause(self) -> list[str]:
        if self._frozen is None:
            self._frozen = self._source().tail(len(self._source()))
            self._end = len(self._frozen)
        return self._frozen

    def action_scope(self, scope: str) -> None:
        self.scope = scope
        self.follow()

    def search(self, needle: str) -> None:
        """Go to the latest line that holds ``needle``, in any case."""
        lines, self._needle, wanted = self.pause(), needle, needle.lower()
        self._matches = [
            number
            for number, line in enumerate(lines if needle else ())
            if wanted in (line if line.rstrip("\r").isprintable() else plain(as_last_drawn(line))).lower()
        ]
        self._match = len(self._matches) - 1
        self.step_match(0)

    def step_match(self, step: int) -> None:
        if self._matches:
            self._match = (self._match + step) % len(self._matches)
            self._end = self._matches[self._match] + 1
            below = self.pause()[self._end : self._end + self.size.height // 3]
            # Show what follows the match too, unless long lines would push it off the top.
            self._end += len(below) if all(len(line) < self.size.width for line in below) else 0

    def action_move(self, step: int) -> None:
        if step >= 0 and self.is_following:
            return
        lines = self.pause()
        if step > 0 and self._end >= len(lines) and not self._needle:
            self.follow()
        else:
            self._end = min(max(self._end + step, self._screenful(lines)), len(lines))

    def body(self, width: int, height: int) -> list[Line]:
        self._describe()
        if self._frozen is None:
            rows = _last_rows(self._source().tail(height + LOOK_BACK), width, height)
            return rows or placeholder("Nothing has been printed here. Press a for other output.", width, height)
        end = max(self._end, self._screenful(self._frozen))
        self.hidden = (max(end - height, 0), len(self._frozen) - height)
        cut = min(self._matches[self._match] + 1, end) if self._matches else end
        cut = cut if end - cut < height else end
        chosen = bool(self._matches) and cut == self._matches[self._match] + 1
        above = _last_rows(self._frozen[max(cut - height - LOOK_BACK, 0) : cut], width, height, self._needle, chosen)
        return (above + _last_rows(self._frozen[cut:end], width, height, self._needle))[-height:]

    def _screenful(self, lines: list[str]) -> int:
        """How many lines, from the first, the panel holds."""
        rows, width, height = 0, self.size.width - 4, self.size.height - 2
        for count, line in enumerate(styled(lines[:height])):
            rows += len(folded(line, width))
            if rows > height:
                return max(count, 1)
        return min(len(lines), height)

    def _source(self) -> Scrollback:
        history = self.view.history
        if self.scope == "worker":
            past = history.workers.get(self.view.selected or "")
            return past.output if past else Scrollback(0)
        return history.workers_output if self.scope == "workers" else history.run_output

    def _describe(self) -> None:
        names = (clean(self.view.selected or "one worker", 16), "all workers", "run")
        choices = [
            [(f" {name} ", f"{'bold text on:accent/28' if scope == self.scope else 'muted'} @scope('{scope}')")]
            for scope, name in zip(SCOPES, names, strict=True)
        ]
        self.heading = [("Output ", "bold"), *joined(choices, ("", ""))]
        self.corner = [("● following", "good")] if self.is_following else [("paused", "bold warn")]
        found = f"{self._match + 1} of {len(self._matches)}" if self._matches else "no match"
        self.footnote = [(f"/{clean(self._needle, 30)}", "warn"), (f"  {found}", "muted")] if self._needle else []
