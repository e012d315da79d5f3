"""Turns the words that style a piece of text into colours from the app's theme.

A style is words apart by spaces, of which later ones win:

- a colour: one of the theme's roles (``good``, ``bad``...), ``heat0`` to ``heat100``, or ``#rrggbb``;
  ``bad/20`` is 20% of it over the background;
- ``on:`` and a colour, for the background;
- ``bold``, ``italic``, ``underline`` or ``reverse``; ``cursor`` marks the selected row;
- ``@`` and the action that a click runs.
"""

from __future__ import annotations

from functools import lru_cache

from rich.style import Style
from textual.color import Color
from textual.theme import Theme

DARK = Theme(
    name="gputop-dark",
    primary="#5fb4ff",
    secondary="#b99aff",
    accent="#5fe3d9",
    success="#6fdc8c",
    warning="#ffc857",
    error="#ff5f6d",
    foreground="#dbe1ee",
    background="#11131a",
    surface="#181b25",
    panel="#232836",
)
LIGHT = Theme(
    name="gputop-light",
    primary="#0b63c5",
    secondary="#7445d1",
    accent="#00807a",
    success="#17793a",
    warning="#9a6200",
    error="#cc1f36",
    foreground="#1d2330",
    background="#fbfbfd",
    surface="#f0f2f6",
    panel="#e2e6ee",
    dark=False,
)
_ATTRIBUTES = ("bold", "italic", "underline", "reverse")
# Without colour, a background at least this strong is shown as reverse video.
_STRONG_PCT = 25


class Palette:
    def __init__(self, theme: Theme, colourless: bool) -> None:
        self._colourless = colourless
        variables = theme.to_color_system().generate()
        names = {"text": "foreground", "back": "background", "accent": "primary", "violet": "secondary"}
        names |= {"teal": "accent", "good": "success", "warn": "warning", "bad": "error"}
        self._roles = {role: Color.parse(getattr(theme, name) or variables[name]) for role, name in names.items()}
        for role, strength in (("muted", 0.72), ("faint", 0.52), ("line", 0.22)):
            self._roles[role] = self._roles["back"].blend(self._roles["text"], strength)
        self.style = lru_cache(4096)(self._style)

    def _style(self, words: str) -> Style:
        fore, back, attributes = "text", "back", set()
        for word in words.split():
            if word in _ATTRIBUTES:
                attributes.add(word)
            elif word == "cursor":
                back = "accent/20"
                attributes |= {"reverse"} if self._colourless else set()
            elif word.startswith("on:"):
                back = word[3:]
            elif not word.startswith("@"):
                fore = word
        if not self._colourless:
            colours = Style.from_color(self._colour(fore).rich_color, self._colour(back).rich_color)
            return colours + Style.parse(" ".join(attributes))
        if back != "back" and int(back.partition("/")[2] or 100) >= _STRONG_PCT:
            attributes.add("reverse")
        if fore in ("faint", "line") and "reverse" not in attributes:
            attributes.add("dim")
        return Style.parse(" ".join(attributes))

    def _colour(self, word: str) -> Color:
        name, _, strength = word.partition("/")
        if name.startswith("#"):
            colour = Color.parse(name)
        elif name.startswith("heat"):
            # Load is never red or yellow: those belong to verdicts.
            level = int(name[4:]) / 50
            low, high = ("violet", "accent") if level < 1 else ("accent", "teal")
            colour = self._roles[low].blend(self._roles[high], level - (level >= 1))
        else:
            colour = self._roles[name]
        return self._roles["back"].blend(colour, int(strength) / 100) if strength else colour


_palettes: dict[tuple[str, bool], Palette] = {}


def palette_for(theme: Theme, colourless: bool) -> Palette:
    if (theme.name, colourless) not in _palettes:
        _palettes[theme.name, colourless] = Palette(theme, colourless)
    return _palettes[theme.name, colourless]
