"""Many GPUs as a heat grid, grouped by card."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gputop_tests.model.gpus import Gpu
from gputop_tests.widgets.charts import bar, heat
from gputop_tests.widgets.lines import Line, clean, fit, joined, spread

_GLYPHS = "▁▂▃▄▅▆▇"
_GROUP = 8


def heat_grid(gpus: Sequence[Gpu], alarms: Mapping[int, str], width: int, height: int) -> list[Line]:
    """The most detailed grid that fits. ``alarms`` gives a style to each GPU that a stuck worker uses."""
    groups = _groups(gpus)
    most = max(map(len, groups))
    for cell, tall in ((4, True), (4, False), (2, False), (1, False)):
        label = 0 if tall else len(str(max(gpu.index for gpu in gpus))) + (cell > 2)
        gap = 3 if tall else 1
        fitting = max((width + gap) // (label + most * cell + gap), 1)
        depth = -(-len(groups) // fitting)
        if depth * (3 if tall else 1) <= height:
            break
    across = -(-len(groups) // depth)
    room = (width + gap) // across - gap
    cell = min(max((room - label) // most, 1), 9 if cell > 2 else 2)
    tiles = [_tile(group, alarms, cell) if tall else [_strip(group, alarms, cell, label)] for group in groups]
    lines = [
        joined((fit(part, room) for part in parts), (" " * gap, ""))
        for first in range(0, len(tiles), across)
        for parts in zip(*tiles[first : first + across], strict=True)
    ]
    return lines[: max(height, 1)]


def _groups(gpus: Sequence[Gpu]) -> list[list[Gpu]]:
    cards: dict[str, list[Gpu]] = {}
    for gpu in gpus:
        cards.setdefault(gpu.card, []).append(gpu)
    whole = [list(gpus)] if len(cards) == len(gpus) else list(cards.values())
    return [group[at : at + _GROUP] for group in whole for at in range(0, len(group), _GROUP)]


def _strip(group: list[Gpu], alarms: Mapping[int, str], cell: int, label: int) -> Line:
    return [
        (f"{group[0].index}{' ' * (cell > 2)}".rjust(label), "faint"),
        *(p for gpu in group for p in _cell(gpu, alarms, cell)),
    ]


def _tile(group: list[Gpu], alarms: Mapping[int, str], cell: int) -> list[Line]:
    first = group[0]
    title = [(f"{first.index}-{group[-1].index}" if len(group) > 1 else str(first.index), "bold")]
    sensors = []
    if first.card and len({gpu.card for gpu in group}) == 1:
        title.append((f" {clean(first.card.removeprefix('0000:'), 12)}", "faint"))
        power = next((f"{gpu.power_w:.0f} W" for gpu in group if gpu.power_w is not None), "")
        heat_c = next((f" {gpu.temperature_c:.0f}°C" for gpu in group if gpu.temperature_c is not None), "")
        sensors = [(power + heat_c, "muted")]
    memory: Line = []
    for gpu in group:
        share = gpu.vram_used / gpu.vram_total if gpu.vram_used is not None and gpu.vram_total else None
        memory += [(" " * cell, "")] if share is None else [*bar(share, cell - 1, "violet"), (" ", "")]
    loads = [piece for gpu in group for piece in _cell(gpu, alarms, cell)]
    return [spread(title, sensors, max(len(group) * cell - 1, 4)), loads, memory]


def _cell(gpu: Gpu, alarms: Mapping[int, str], width: int) -> Line:
    busy, alarm = gpu.busy_pct, "bad" if gpu.fault else alarms.get(gpu.index)
    if width < 4:
        glyph = "?" if busy is None else _GLYPHS[min(max(busy * len(_GLYPHS) // 101, 0), len(_GLYPHS) - 1)]
        style = f"bold back on:{alarm}" if alarm else "muted" if busy is None else heat(busy)
        return [(("!" if alarm else glyph) * width, style)]
    text = "!" if gpu.fault else "?" if busy is None else f"{busy}{'%' * (width > 5)}"
    if alarm:
        text, style = text if gpu.fault else f"!{text}"[: width - 1], f"bold back on:{alarm}"
    elif busy is None:
        style = "muted"
    else:
        strength = min(max(round(busy / 10), 0), 10) * 8 + 12
        style = f"{'back' if strength > 55 else 'text' if busy else 'muted'} on:{heat(busy)}/{strength}"
    return [(text.center(width - 1), style), (" ", "")]
