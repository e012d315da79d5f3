"""Lines of styled text as plain tuples, which are cheap to build and compare. No text is ever read as markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from rich import cells

from gputop_tests.model.text import one_line, shorten

# Text, and its style in the words of ``palette``.
Piece = tuple[str, str]
Line = list[Piece]

cell_len = lru_cache(2048)(cells.cell_len)


def width_of(line: Iterable[Piece]) -> int:
    return sum([len(text) if text.isascii() else cell_len(text) for text, _ in line])


def clean(text: str, width: int = 1000) -> str:
    """Text from the run, safe for one line and cut in the middle to ``width`` cells."""
    return _clean(shorten(text, 4000), max(width, 0))


@lru_cache(2048)
def _clean(text: str, width: int) -> str:
    text = one_line(text, 4000)
    count = width
    while (excess := cell_len(short := shorten(text, count, "…")) - width) > 0:
        count = min(count, len(text)) - (excess + 1) // 2
    return short


def fit(line: Sequence[Piece], width: int, fill: str = "") -> Line:
    """Make a line exactly ``width`` cells wide, by padding it in the style ``fill`` or cutting its end."""
    spare = width - width_of(line)
    if spare >= 0:
        return [*line, (" " * spare, fill)] if spare else list(line)
    fitted: Line = []
    room = width - 1
    for text, style in line if width > 0 else ():
        if cell_len(text) > room:
            return [*fitted, (cells.set_cell_size(text, room) + "…", style)]
        fitted.append((text, style))
        room -= cell_len(text)
    return fitted


def spread(left: Line, right: Line, width: int) -> Line:
    """Put ``left`` and ``right`` at the two ends of a line. The left part is cut to make room."""
    room = width - width_of(right)
    return [*fit(left, room - 1), (" ", ""), *right] if right and room > 1 else fit(left, width)


def centred(line: Line, width: int) -> Line:
    return fit([(" " * ((width - width_of(line)) // 2), ""), *line], width)


def under(style: str, line: Iterable[Piece]) -> Line:
    """Lay ``style`` under a line, so that each piece's own style overrides it."""
    return [(text, f"{style} {own}") for text, own in line]


def joined(parts: Iterable[Line], gap: Piece = ("  ", "")) -> Line:
    line: Line = []
    for part in filter(None, parts):
        line += [gap, *part] if line else part
    return line


def first_that_fits(width: int, *choices: Line) -> Line:
    return next((line for line in choices if width_of(line) <= width), choices[-1])


def folded(line: Line, width: int) -> list[Line]:
    """Break a line into rows at exactly ``width`` cells, as a terminal does."""
    rows: list[Line] = [[]]
    room = width = max(width, 2)
    for text, style in line:
        while cell_len(text) > room:
            count = min(room, len(text))
            while cell_len(text[:count]) > room:
                count -= 1
            rows[-1].append((text[:count], style))
            rows.append([])
            text, room = text[count:], width
        rows[-1].append((text, style))
        room -= cell_len(text)
    return rows


def paragraph(text: str, width: int, style: str = "", lead: Piece = ("", "")) -> list[Line]:
    """Wrap text from the run between words. ``lead`` starts the first row, and the others are indented to match."""
    indent = cell_len(lead[0])
    room = max(width - indent, 8)
    rows = [""]
    for word in clean(text, 4000).split():
        if rows[-1] and cell_len(rows[-1]) + 1 + cell_len(word) <= room:
            rows[-1] += f" {word}"
        else:
            rows[len(rows) - (not rows[-1]) :] = [row[0][0] for row in folded([(word, "")], room)]
    return [[(" " * indent, "") if number else lead, (row, style)] for number, row in enumerate(rows)]


def in_rows(text: str, width: int, count: int, style: str = "") -> list[Line]:
    """A paragraph of exactly ``count`` full rows. The last is cut at its end."""
    rest, rows = " ".join(clean(text, 4000).split()), []
    for number in range(1, count + 1):
        head = rest if number == count else paragraph(rest, width)[0][1][0]
        rows.append(fit([(head, style)], width))
        rest = rest[len(head) :].lstrip()
    return rows


def as_text(lines: Iterable[Line]) -> str:
    return "".join("".join(text for text, _ in line).rstrip() + "\n" for line in lines)


def key_hint(key: str, label: str, action: str = "") -> Line:
    click = f" @{action}" if action else ""
    return [(f" {key} ", f"bold back on:accent{click}"), (f" {label}", f"text{click}")]
