"""The GPUs: a graph each when they are few, a row each when there is less room, and a heat grid when they are many."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from gputop_tests.model.gpus import Gpu
from gputop_tests.model.text import duration, plural
from gputop_tests.model.timeline import mean
from gputop_tests.widgets.canvas import Canvas, framed
from gputop_tests.widgets.charts import bar, graph, heat, resample, sparkline
from gputop_tests.widgets.gpu_grid import heat_grid
from gputop_tests.widgets.health import open_verdicts
from gputop_tests.widgets.lines import Line, clean, first_that_fits, fit, joined, paragraph, spread, width_of
from gputop_tests.widgets.scene import Scene
from gputop_tests.widgets.words import Look, brief_size, label_of, percent

_CARD_WIDTH, _CARD_HEIGHT = 34, 5
_ROW_WIDTH = 74
_MAX_ROWS_OF_GPUS = 16


class GpuPanel(Canvas):
    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self.scene = scene

    def wanted_height(self, width: int, limit: int) -> int:
        count = len(self.scene.state.gpus)
        if not count:
            return min(len(self._absence(width)), 2)
        if self._as_cards(width, limit):
            return min(limit, 12)
        if self._as_rows(width, limit):
            return 2 + -(-count // _columns(width, count))
        return 2 + len(heat_grid(self.scene.state.gpus, {}, width - 4, limit - 2))

    def draw(self, width: int, height: int) -> list[Line]:
        gpus = self.scene.state.gpus
        if not gpus:
            return self._absence(width)
        stuck = self._stuck_users()
        if self._as_cards(width, height):
            edges = [width * number // len(gpus) for number in range(len(gpus) + 1)]
            cards = [self._card(gpu, stuck, edges[at + 1] - edges[at], height) for at, gpu in enumerate(gpus)]
            return [[piece for part in parts for piece in part] for parts in zip(*cards, strict=True)]
        footnote: Line = []
        if self._as_rows(width, height):
            columns = _columns(width, len(gpus))
            rows = [self._row(gpu, stuck, (width - 1) // columns - 3) for gpu in gpus]
            depth = -(-len(rows) // columns)
            sides = [rows[at : at + depth] for at in range(0, len(rows), depth)]
            body = [joined(filter(None, parts), (" │ ", "line")) for parts in zip_longest(*sides)]
        else:
            body = heat_grid(gpus, {index: look.style for index, (_, look) in stuck.items()}, width - 4, height - 2)
            footnote = _legend(gpus, stuck, width - 8)
        heading = [(plural(len(gpus), "GPU"), "bold")]
        if len({gpu.name for gpu in gpus}) == 1:
            heading.append((f" {clean(gpus[0].name, 32)}", "muted"))
        return framed(body, width, height, heading, _totals(gpus) if len(gpus) > 1 else [], footnote)

    def _as_cards(self, width: int, height: int) -> bool:
        return len(self.scene.state.gpus) * _CARD_WIDTH <= width and height >= _CARD_HEIGHT

    def _as_rows(self, width: int, height: int) -> bool:
        count = len(self.scene.state.gpus)
        return count <= min(_MAX_ROWS_OF_GPUS, max(height - 2, 1) * _columns(width, count))

    def _absence(self, width: int) -> list[Line]:
        state = self.scene.state
        notice = next((notice for notice in state.notices if notice.kind == "no-gpu"), None)
        text = notice.summary if notice else "No GPU has been seen."
        return paragraph(text, width - 1, "muted @screen.show('events')", (" ○ ", "faint")) if state.start else []

    def _stuck_users(self) -> dict[int, tuple[str, Look]]:
        """For each GPU that a stuck worker uses, the worst such worker."""
        verdicts = reversed(open_verdicts(self.scene.state))
        return {gpu.index: (verdict.worker, label_of(verdict)) for verdict in verdicts for gpu in verdict.gpus}

    def _window_s(self) -> float:
        """Long enough to show the load falling away before a verdict."""
        start = self.scene.state.start
        return min(max(3 * start.hang_after_s if start else 0, 30), 300)

    def _loads(self, gpu: Gpu, count: int) -> list[float | None]:
        loads = self.scene.history.loads
        points = [(point.time, point.busy_pct.get(gpu.index)) for point in loads]
        end = loads[-1].time + 1 if loads else 0.0
        return resample(points, end - self._window_s(), end, count, hold_s=15)

    def _card(self, gpu: Gpu, stuck: dict[int, tuple[str, Look]], width: int, height: int) -> list[Line]:
        inner = width - 4
        load = _load(gpu)
        sensors = _sensors(gpu)
        memory = _memory(gpu, inner - width_of(sensors) - 2) if inner > 44 else _memory(gpu, 0)
        rows = [*graph(self._loads(gpu, 2 * inner), height - 3), spread(memory, sensors, inner)]
        name = clean(gpu.name.removeprefix("AMD ").removeprefix("NVIDIA "), width - 17 - width_of(load))
        heading = [(f"GPU {gpu.index}", "bold"), (f" {name}", "muted")]
        style, footnote = "line", [(duration(self._window_s()), "faint")]
        if gpu.fault:
            style, footnote = "bad", [(clean(gpu.fault, inner - 4), "bold bad")]
        elif gpu.index in stuck:
            worker, look = stuck[gpu.index]
            style, footnote = f"{look.style}/60", [(f"{clean(worker, 10)}: {look.word}", look.style)]
        return framed(rows, width, height, heading, load, footnote, style)

    def _row(self, gpu: Gpu, stuck: dict[int, tuple[str, Look]], width: int) -> Line:
        look = stuck[gpu.index][1] if gpu.index in stuck else None
        label = [(f"{look.glyph if look else ' '}{gpu.index:>2} ", f"bold {look.style if look else ''}")]
        if len({each.name for each in self.scene.state.gpus}) > 1:
            label += fit([(clean(gpu.name, 14), "muted")], 15)
        if gpu.fault:
            return fit([*label, (clean(gpu.fault), "bold bad")], width)
        right = [(f"{percent(gpu.busy_pct):>5}  ", "bold"), *fit(_memory(gpu, 26), 27), *fit(_sensors(gpu), 14)]
        room = max(width - width_of(label + right), 0)
        return fit([*label, (sparkline(self._loads(gpu, room) if room else [], room), "teal/80"), *right], width)


def _columns(width: int, count: int) -> int:
    return max(min(width // _ROW_WIDTH, count), 1)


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
    power = [] if gpu.power_w is None else [(f"{gpu.power_w:3.0f} W", "muted")]
    return joined([power, [] if gpu.temperature_c is None else [(f"{gpu.temperature_c:.0f}°C", "muted")]])


def _totals(gpus: Sequence[Gpu]) -> Line:
    parts = [[("mean load ", "faint"), (percent(mean(gpu.busy_pct for gpu in gpus)), "")]]
    if all(gpu.vram_used is not None and gpu.vram_total for gpu in gpus):
        share = 100 * sum(gpu.vram_used or 0 for gpu in gpus) / max(sum(gpu.vram_total or 0 for gpu in gpus), 1)
        parts.append([("VRAM ", "faint"), (percent(share), "")])
    return joined(parts)


def _legend(gpus: Sequence[Gpu], stuck: dict[int, tuple[str, Look]], width: int) -> Line:
    notes = [[(f"GPU {gpu.index}: {clean(gpu.fault, 30)}", "bad")] for gpu in gpus if gpu.fault]
    notes += [[(f"GPU {at}: {clean(name, 10)} {look.word}", look.style)] for at, (name, look) in sorted(stuck.items())]
    shared = [("load is the whole card's", "faint")] if any(gpu.shared_load for gpu in gpus) else []
    return first_that_fits(width, joined([*notes[:3], shared]), joined([*notes[:1], shared]), joined(notes[:1]))
