"""The GPUs: a graph each when they are few, a row each when there is less room, and a heat grid when they are many."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from gputop_tests.model.gpus import Gpu
from gputop_tests.model.text import duration, plural
from gputop_tests.model.timeline import mean
from gputop_tests.widgets.canvas import Canvas, framed
from gputop_tests.widgets.charts import bar, graph, heat, resample, sparkline
from gputop_tests.widgets.health import open_verdicts
from gputop_tests.widgets.jobs import parts_of
from gputop_tests.widgets.labels import STATUSES, Badge, brief_size, label_of, percent
from gputop_tests.widgets.lines import Line, clean, first_that_fits, fit, joined, spread, width_of

_CARD_WIDTH, _CARD_HEIGHT = 34, 5
_ROW_WIDTH = 38
_MAX_ROWS_OF_GPUS = 16
_GLYPHS = "▁▂▃▄▅▆▇"
_GROUP = 8


class GpuPanel(Canvas):
    def wanted_height(self, width: int, limit: int) -> int:
        count = len(self.view.state.gpus)
        if not count:
            return 0
        if depth := self._card_depth(width, limit):
            return min(limit, 12) // depth * depth
        if columns := self._row_columns(width, limit):
            return 2 + -(-count // columns)
        return 2 + len(heat_grid(self.view.state.gpus, {}, width - 4, limit - 2))

    def draw(self, width: int, height: int) -> list[Line]:
        gpus = self.view.state.gpus
        if not gpus:
            return []
        stuck = self._stuck_users()
        if depth := self._card_depth(width, height):
            return self._cards(stuck, width, height // depth, depth)
        footnote: Line = []
        if columns := self._row_columns(width, height):
            rows = [self._row(gpu, stuck, (width - 1) // columns - 3) for gpu in gpus]
            depth = -(-len(rows) // columns)
            sides = [rows[at : at + depth] for at in range(0, len(rows), depth)]
            body = [joined(filter(None, parts), (" │ ", "line")) for parts in zip_longest(*sides)]
        else:
            body = heat_grid(gpus, {index: badge.style for index, (_, badge) in stuck.items()}, width - 4, height - 2)
            footnote = _legend(gpus, stuck, width - 8, has_bars=any("violet" in dict(row).values() for row in body))
        heading = [(plural(len(gpus), "GPU"), "bold")]
        if len({gpu.name for gpu in gpus}) == 1:
            heading.append((f" {clean(gpus[0].name, 32)}", "muted"))
        return framed(body, width, height, heading, _totals(gpus) if len(gpus) > 1 else [], footnote)

    def _card_depth(self, width: int, height: int) -> int:
        """How many tiers of cards hold all the GPUs; 0 when they do not fit."""
        depth = -(-len(self.view.state.gpus) // max(width // _CARD_WIDTH, 1))
        return depth if width >= _CARD_WIDTH and depth * _CARD_HEIGHT <= min(height, 12) else 0

    def _row_columns(self, width: int, height: int) -> int:
        """How many columns of rows hold all the GPUs; 0 when they do not fit."""
        count = len(self.view.state.gpus)
        columns = -(-count // min(max(height - 2, 1), 4))
        return columns if count <= _MAX_ROWS_OF_GPUS and columns <= max(width // _ROW_WIDTH, 1) else 0

    def _cards(self, stuck: dict[int, tuple[str, Badge]], width: int, height: int, depth: int) -> list[Line]:
        gpus, lines = self.view.state.gpus, []
        across = -(-len(gpus) // depth)
        widths = [width * (at + 1) // across - width * at // across for at in range(across)]
        for first in range(0, len(gpus), across):
            cards = [self._card(gpu, stuck, room, height) for gpu, room in zip(gpus[first:], widths, strict=False)]
            lines += [[piece for part in parts for piece in part] for parts in zip(*cards, strict=True)]
        return lines

    def _stuck_users(self) -> dict[int, tuple[str, Badge]]:
        """For each GPU that a stuck worker uses, the worst such worker."""
        state = self.view.state
        verdicts = reversed(open_verdicts(state))
        users = {gpu.index: (verdict.worker, label_of(verdict)) for verdict in verdicts for gpu in verdict.gpus}
        for name, part in sorted(parts_of(state).items(), key=lambda item: not item[1].is_held_up):
            sample = state.workers[name].sample
            users |= dict.fromkeys(sample.gpus if sample else (), (name, part.badge))
        return users

    def _window_s(self) -> float:
        """Long enough to show the load falling away before a verdict."""
        start = self.view.state.start
        return max(min(3 * start.hang_after_s if start else 0, self.view.elapsed_s // 30 * 30 + 30, 300), 30)

    def _loads(self, gpu: Gpu, count: int) -> list[float | None]:
        loads = self.view.history.loads
        points = [(point.time, point.busy_pct.get(gpu.index)) for point in loads]
        end = loads[-1].time + 1 if loads else 0.0
        return resample(points, end - self._window_s(), end, count, hold_s=15)

    def _card(self, gpu: Gpu, stuck: dict[int, tuple[str, Badge]], width: int, height: int) -> list[Line]:
        inner = width - 4
        load = _load(gpu)
        sensors = _sensors(gpu)
        memory = _memory(gpu, inner - width_of(sensors) - 2) if inner > 44 else _memory(gpu, 0)
        rows = [*graph(self._loads(gpu, 2 * inner), height - 3), spread(memory, sensors, inner)]
        heading = [(f"GPU {gpu.index}", "bold"), (f" {_name(gpu, width - 21 - 5 * gpu.shared_load)}", "muted")]
        style, footnote = "line", [(duration(self._window_s()), "faint")]
        if gpu.fault:
            style, footnote = "bad", [(clean(gpu.fault, inner - 4), "bold bad")]
        elif gpu.index in stuck:
            worker, badge = stuck[gpu.index]
            style, footnote = f"{badge.style}/60", [(f"{clean(worker, 10)}: {badge.word}", badge.style)]
        return framed(rows, width, height, heading, load, footnote, style)

    def _row(self, gpu: Gpu, stuck: dict[int, tuple[str, Badge]], width: int) -> Line:
        badge = stuck[gpu.index][1] if gpu.index in stuck else None
        label = [(f"{badge.glyph if badge else ' '}{gpu.index:>2} ", f"bold {badge.style if badge else ''}")]
        if width >= 70 and len({each.name for each in self.view.state.gpus}) > 1:
            label += fit([(_name(gpu, 14), "muted")], 15)
        if gpu.fault:
            return fit([*label, (clean(gpu.fault), "bold bad")], width)
        memory = fit(_memory(gpu, 26), 27) if width >= 70 else [(f"{_memory(gpu, 0)[1][0]:>11} ", "muted")]
        right = [(f"{percent(gpu.busy_pct):>5} ", "bold"), *memory, *fit(_sensors(gpu), 12 * (width >= 50))]
        room = max(width - width_of(label + right), 0)
        return fit([*label, (sparkline(self._loads(gpu, room) if room else [], room), "teal/80"), *right], width)


def _name(gpu: Gpu, width: int) -> str:
    """Fit a GPU's name by dropping words from the front, since the model comes after the maker and the brand."""
    words = clean(gpu.name, 80).split()
    while len(words) > 1 and len(" ".join(words)) > width:
        del words[0]
    return clean(" ".join(words), width)


def _load(gpu: Gpu) -> Line:
    if gpu.busy_pct is None:
        return [("load ?", "muted")]
    whose = [("card ", "faint")] if gpu.shared_load else []
    return [*whose, (f"{gpu.busy_pct}%", f"bold {heat(gpu.busy_pct)}")]


def _memory(gpu: Gpu, width: int) -> Line:
    figure = f"{brief_size(gpu.vram_used)}/{brief_size(gpu.vram_total)}"
    if width < 22 or gpu.vram_used is None or not gpu.vram_total:
        return [("VRAM ", "faint"), (figure, "")]
    used = bar(gpu.vram_used / gpu.vram_total, min(width - 17, 30), "violet")
    return [("VRAM ", "faint"), *used, (f" {figure}", "")]


def _sensors(gpu: Gpu) -> Line:
    power = [] if gpu.power_w is None else [(f"{gpu.power_w:4.0f} W", "muted")]
    return joined([power, [] if gpu.temperature_c is None else [(f"{gpu.temperature_c:4.0f}°C", "muted")]], ("", ""))


def _totals(gpus: Sequence[Gpu]) -> Line:
    parts = [[("mean load ", "faint"), (percent(mean(gpu.busy_pct for gpu in gpus)), "")]]
    if all(gpu.vram_used is not None and gpu.vram_total for gpu in gpus):
        share = 100 * sum(gpu.vram_used or 0 for gpu in gpus) / max(sum(gpu.vram_total or 0 for gpu in gpus), 1)
        parts.append([("VRAM ", "faint"), (percent(share), "")])
    return joined(parts)


def _legend(gpus: Sequence[Gpu], stuck: dict[int, tuple[str, Badge]], width: int, has_bars: bool) -> Line:
    notes = [[(f"GPU {gpu.index}: {clean(gpu.fault, 30)}", "bad")] for gpu in gpus if gpu.fault]
    users = sorted(stuck.items(), key=lambda item: (item[1][1].word == STATUSES["held"].word, item[0]))
    notes += [[(f"GPU {at}: {clean(name, 10)} {badge.word}", badge.style)] for at, (name, badge) in users]
    shared = [("load is the whole card's", "faint")] if any(gpu.shared_load for gpu in gpus) else []
    key = [("cells: load %  ", "faint"), ("━ ", "violet"), ("VRAM", "faint")] if has_bars else []
    choices = (joined([*notes[:3], key, shared]), joined([*notes[:1], shared]), joined(notes[:1]))
    return first_that_fits(width, *choices)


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
