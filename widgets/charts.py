"""Bars, sparklines and graphs made of characters. An unknown reading is left blank, never drawn as 0."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise

from gputop_tests.widgets.lines import Line

_BLOCKS = "▁▂▃▄▅▆▇█"
# The dots of a braille cell's two columns, filled from the bottom.
_LEFT, _RIGHT = (0, 0x40, 0x44, 0x46, 0x47), (0, 0x80, 0xA0, 0xB0, 0xB8)


def heat(pct: float) -> str:
    return f"heat{min(max(round(pct / 10), 0), 10) * 10}"


def bar(fraction: float, width: int, style: str) -> Line:
    filled = round(min(max(fraction, 0.0), 1.0) * width)
    return [("━" * filled, style), ("─" * (width - filled), "line")]


def stacked_bar(parts: Sequence[tuple[int, str]], total: int, width: int) -> Line:
    """A bar with a segment for each count, in that count's style. A count that is not zero gets at least a cell."""
    total = max(total, sum(count for count, _ in parts), 1)
    cells = [max(count * width // total, count > 0) for count, _ in parts]
    target = width if sum(count for count, _ in parts) == total else min(sum(cells), width)
    cells[cells.index(max(cells))] += target - sum(cells)
    return [*(("━" * n, style) for n, (_, style) in zip(cells, parts, strict=True)), ("─" * (width - target), "line")]


def sparkline(percents: Sequence[float | None], width: int, top: float = 100.0) -> str:
    """A one-line chart of the latest ``width`` values, with the newest at the right."""
    # The tallest glyph stops short of a full block, so that neighbouring rows stay apart.
    glyphs = [" " if pct is None else _BLOCKS[min(max(round(pct / top * 5), 0), 5)] for pct in percents[-width:]]
    return "".join(glyphs).rjust(width) if width else ""


def graph(percents: Sequence[float | None], height: int) -> list[Line]:
    """An area graph of braille dots, two values to a cell, coloured by height."""
    dots = [0 if pct is None else max(round(pct / 100 * height * 4), 1) for pct in percents]
    rows = []
    for row in reversed(range(height)):
        levels = [min(max(count - row * 4, 0), 4) for count in dots]
        cells = [_LEFT[left] | _RIGHT[right] for left, right in zip(levels[::2], levels[1::2], strict=False)]
        text = "".join([chr(0x2800 + cell) if cell else " " for cell in cells])
        rows.append([(text, heat((row + 0.5) / height * 100))])
    return rows


def resample(
    points: Iterable[tuple[float, float | None]], start: float, end: float, count: int, hold_s: float
) -> list[float | None]:
    """``count`` means from ``start`` to ``end``. A reading holds until the next, if that comes within ``hold_s``."""
    sums, weights = [0.0] * count, [0] * count
    scale = count / max(end - start, 1e-6)
    for (at, value), (next_at, _) in pairwise([*points, (end, None)]):
        if value is None or next_at < start or at > end:
            continue
        first = min(int((at - start) * scale), count - 1)
        last = int((min(next_at, at + hold_s) - start) * scale)
        for column in range(max(first, 0), min(max(last, first + 1), count)):
            sums[column] += value
            weights[column] += 1
    return [total / weight if weight else None for total, weight in zip(sums, weights, strict=True)]
