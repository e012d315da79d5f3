"""The bases of every widget: they draw only visible lines, and send the terminal only those that changed."""

from __future__ import annotations

import re

from rich.cells import cell_len
from rich.segment import Segment
from textual import events
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gputop_tests.widgets.lines import Line, centred, fit, paragraph, width_of
from gputop_tests.widgets.palette import palette_for
from gputop_tests.widgets.view import View

# Control characters are removed here as a last guard. Widgets clean the run's text first, since they need its width.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, view: View | None = None) -> None:
        super().__init__()
        # A widget that shows no single run has an empty view.
        self.view = view or View("")
        self._drawn: list[Line] = []
        self._strips: dict[int, Strip] = {}
        self._drawn_for: tuple[int, int, str] | None = None

    def draw(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def redraw(self) -> None:
        if self.display and (changed := self._update()):
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def set_height(self, height: int) -> None:
        """Set the height in rows. A height of 0 hides the widget."""
        if self.display != (height > 0):
            self.display = height > 0
        if height > 0 and (self.styles.height is None or self.styles.height.cells != height):
            self.styles.height = height

    def render_lines(self, crop: Region) -> list[Strip]:
        width, height = self.size
        if self._drawn_for != (width, height, self.app.theme):
            self._update()
        strips = [self._strips.get(y) or self._strip(y, width) for y in crop.line_range]
        return strips if crop.column_span == (0, width) else [strip.crop(*crop.column_span) for strip in strips]

    async def on_click(self, event: events.Click) -> None:
        x = event.x
        for text, style in self._drawn[event.y] if 0 <= event.y < len(self._drawn) else ():
            x -= cell_len(text)
            if x < 0:
                if "@" in style:
                    event.stop()
                    await self.run_action(style.rpartition("@")[2].split()[0])
                return

    def _update(self) -> list[int]:
        width, height = self.size
        if self._drawn_for != (width, height, self.app.theme):
            self._drawn_for = (width, height, self.app.theme)
            self._drawn, self._strips = [], {}
        lines = self.draw(width, height)[:height] if width and height else []
        lines += [[]] * (height - len(lines))
        changed = [y for y, line in enumerate(lines) if y >= len(self._drawn) or line != self._drawn[y]]
        self._drawn = lines
        for y in changed:
            self._strips.pop(y, None)
        return changed

    def _strip(self, y: int, width: int) -> Strip:
        style = palette_for(self.app.current_theme, self.app.no_color).style
        line = fit(self._drawn[y] if y < len(self._drawn) else [], width)
        segments = [
            Segment(text if text.isprintable() else _CONTROL.sub("", text), style(words))
            for text, words in line
            if text
        ]
        strip = Strip(segments, width)
        for line_filter in self.app.get_line_filters():
            strip = strip.apply_filter(line_filter, self.background_colors[1])
        self._strips[y] = strip
        return strip


class Panel(Canvas):
    """A canvas in a frame. ``body`` may set the frame's texts, and show part of a longer list through ``window``."""

    WHEEL_STEP = 3

    def __init__(self, view: View | None = None) -> None:
        super().__init__(view)
        self.heading: Line = []
        self.corner: Line = []
        self.footnote: Line = []
        self.frame_style = "line"
        self.first = 0
        # For the scroll bar: how many lines lie above the panel, and how many are out of view in all.
        self.hidden = (0, 0)

    def body(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def action_move(self, step: int) -> None:
        """Scroll, or move the cursor, for the mouse wheel or a key that the page passes on."""

    def window(self, cursor: range, total: int, room: int) -> range:
        """The part of a list to show, moved as little as possible to keep ``cursor`` in view."""
        self.first = max(min(max(self.first, cursor.stop - room), cursor.start, total - room), 0)
        self.hidden = (self.first, total - room)
        return range(self.first, min(self.first + room, total))

    def draw(self, width: int, height: int) -> list[Line]:
        if width < 12 or height < 3:
            return []
        self.hidden, inner, thumb = (0, 0), height - 2, range(0)
        rows = self.body(width - 4, inner)
        above, hidden = self.hidden
        if hidden > 0:
            length = max(inner * inner // (inner + hidden), 1)
            top = min(round(above / hidden * (inner - length)), inner - length)
            thumb = range(top, top + length)
        return framed(rows, width, height, self.heading, self.corner, self.footnote, self.frame_style, thumb)

    async def on_mouse_scroll_down(self) -> None:
        await self.run_action(f"move({self.WHEEL_STEP})")

    async def on_mouse_scroll_up(self) -> None:
        await self.run_action(f"move({-self.WHEEL_STEP})")


class Document(Panel):
    """A panel of lines that scroll."""

    def content(self, width: int) -> list[Line]:
        raise NotImplementedError

    def body(self, width: int, height: int) -> list[Line]:
        lines = self.content(width)
        shown = self.window(range(self.first, self.first), len(lines), height)
        below = len(lines) - shown.stop
        self.footnote = [(f"↓ {below} more", "faint")] if below else []
        return lines[shown.start : shown.stop]

    def action_move(self, step: int) -> None:
        self.first += step


def framed(
    rows: list[Line],
    width: int,
    height: int,
    heading: Line,
    corner: Line,
    footnote: Line,
    style: str = "line",
    thumb: range = range(0),
) -> list[Line]:
    rows = rows[: height - 2] + [[]] * (height - 2 - len(rows))
    return [
        _edge("╭╮", heading, corner, width, style),
        *(
            [("│ ", style), *fit(row, width - 4), (" ┃", "faint") if y in thumb else (" │", style)]
            for y, row in enumerate(rows)
        ),
        _edge("╰╯", [], footnote, width, style),
    ]


def _edge(corners: str, left: Line, right: Line, width: int, style: str) -> Line:
    left = [(" ", ""), *fit(left, min(width_of(left), width - 6)), (" ", "")] if left else []
    right = [(" ", ""), *right, (" ", "")] if right and width_of(left + right) + 7 <= width else []
    rule = "─" * (width - 4 - width_of(left + right))
    return [(f"{corners[0]}─", style), *left, (rule, style), *right, (f"─{corners[1]}", style)]


def placeholder(text: str, width: int, height: int) -> list[Line]:
    """What a panel says when it has nothing to show."""
    rows = [centred(row, width) for row in paragraph(text, min(width, 70), "faint")]
    return [*[[] for _ in range((height - len(rows)) // 2)], *rows]
