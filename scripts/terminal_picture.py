"""Draws a terminal screen, given as text with colour sequences, as a PNG. It needs rsvg-convert.

Lines, blocks and braille are drawn as shapes that fill their cells, as most current terminals do.
"""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from html import escape
from pathlib import Path

from rich.ansi import AnsiDecoder
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style

WIDTH, HEIGHT, MARGIN, TITLE_HEIGHT = 9, 20, 14, 34
FONT = "font-family='Fira Code, DejaVu Sans Mono, monospace' font-size='14.6'"
# Each as (left, top, right, bottom), in shares of a cell.
BLOCKS = {chr(0x2580 + n): (0, 1 - n / 8, 1, 1) for n in range(1, 9)} | {
    "▀": (0, 0, 1, 0.5),
    "▌": (0, 0, 0.5, 1),
    "▏": (0, 0, 0.14, 1),
}
# The arms that leave a cell's centre: left, right, up, down. Capitals are heavy.
ARMS = {"─": "lr", "│": "ud", "━": "LR", "┃": "UD", "┏": "RD", "┓": "LD", "┗": "RU", "┛": "LU"}
ARMS |= {"┣": "UDR", "┳": "LRD", "╻": "D", "╹": "U", "╺": "R", "╸": "L"}
CORNERS = {"╭": (1, 1), "╮": (-1, 1), "╰": (1, -1), "╯": (-1, -1)}
BRAILLE_DOTS = ((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3))


def save_png(screen: str, path: Path, title: str = "gputop-tests", zoom: float = 2) -> None:
    command = ["rsvg-convert", "--zoom", str(zoom), "--output", str(path)]
    subprocess.run(command, input=as_svg(screen, title).encode(), check=True)


def as_svg(screen: str, title: str) -> str:
    cells = list(_cells(screen))
    columns, rows = max(cell[0] for cell in cells) + 1, max(cell[1] for cell in cells) + 1
    backs = [cell[4] for cell in cells]
    ground = max(set(backs), key=backs.count)
    width, height = columns * WIDTH + 2 * MARGIN, rows * HEIGHT + MARGIN + TITLE_HEIGHT
    fills = [_rectangle(x, y, WIDTH, HEIGHT, back) for x, y, _, _, back, _ in map(_placed, cells) if back != ground]
    marks = [_glyph(x, y, glyph, fore, bold) for x, y, glyph, fore, _, bold in map(_placed, cells) if glyph != " "]
    lights = [
        f"<circle cx='{22 + 20 * number}' cy='17' r='6' fill='{colour}'/>"
        for number, colour in enumerate(("#ff5f57", "#febc2e", "#28c840"))
    ]
    return (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' {FONT}>"
        f"<rect x='.5' y='.5' width='{width - 1}' height='{height - 1}' rx='10' fill='{ground}' stroke='#80808066'/>"
        f"{''.join(lights)}<text x='{width / 2}' y='22' text-anchor='middle' fill='#8890a0'>{escape(title)}</text>"
        f"<g transform='translate({MARGIN} {TITLE_HEIGHT})'>{''.join(fills + marks)}</g></svg>"
    )


Cell = tuple[int, int, str, str, str, bool]


def _cells(screen: str) -> Iterator[Cell]:
    console = Console()
    for row, line in enumerate(AnsiDecoder().decode(screen.rstrip("\n"))):
        column = 0
        for text, style, _ in line.render(console):
            style = style or Style.null()
            fore = style.color.get_truecolor().hex if style.color and not style.color.is_default else "#d0d0d0"
            back = style.bgcolor.get_truecolor().hex if style.bgcolor and not style.bgcolor.is_default else "#101010"
            fore = fore + "88" if style.dim else fore
            for glyph in text:
                yield (column, row, glyph, *((back, fore) if style.reverse else (fore, back)), bool(style.bold))
                column += cell_len(glyph)


def _placed(cell: Cell) -> Cell:
    return (cell[0] * WIDTH, cell[1] * HEIGHT, *cell[2:])


def _rectangle(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f"<rect x='{x}' y='{y}' width='{width}' height='{height}' fill='{colour}' shape-rendering='crispEdges'/>"


def _glyph(x: int, y: int, glyph: str, colour: str, bold: bool) -> str:
    middle_x, middle_y = x + WIDTH / 2, y + HEIGHT / 2 + 0.5
    if glyph in BLOCKS:
        left, top, right, bottom = BLOCKS[glyph]
        return _rectangle(x + left * WIDTH, y + top * HEIGHT, (right - left) * WIDTH, (bottom - top) * HEIGHT, colour)
    if glyph in ARMS:
        half = 1.5 if ARMS[glyph].isupper() else 0.5
        arms = {
            "l": (x, middle_y - half, WIDTH / 2 + half, 2 * half),
            "r": (middle_x - half, middle_y - half, WIDTH / 2 + half, 2 * half),
            "u": (middle_x - half, y, 2 * half, middle_y - y + half),
            "d": (middle_x - half, middle_y - half, 2 * half, y + HEIGHT - middle_y + half),
        }
        return "".join(_rectangle(*arms[arm], colour) for arm in ARMS[glyph].lower())
    if glyph in CORNERS:
        across, down = CORNERS[glyph]
        path = f"M{middle_x + across * WIDTH / 2} {middle_y} Q{middle_x} {middle_y} {middle_x} {middle_y + down * 5}"
        return f"<path d='{path} V{y + HEIGHT * (down > 0)}' fill='none' stroke='{colour}' stroke-width='1'/>"
    if 0x2800 <= ord(glyph) <= 0x28FF:
        dots = [place for bit, place in enumerate(BRAILLE_DOTS) if ord(glyph) >> bit & 1]
        centres = [(x + (column + 0.5) * WIDTH / 2, y + (row + 0.5) * HEIGHT / 4) for column, row in dots]
        return "".join(f"<circle cx='{cx}' cy='{cy}' r='1.55' fill='{colour}'/>" for cx, cy in centres)
    weight = " font-weight='bold'" * bold
    return f"<text x='{x}' y='{y + 15}' fill='{colour}'{weight}>{escape(glyph)}</text>"
