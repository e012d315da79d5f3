"""The timeline: a lane of tests for each worker, with the GPUs' load beneath."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from textual import events

from gputop_tests.model import events as ev
from gputop_tests.model.ranks import is_rank
from gputop_tests.model.results import Span
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import clock, duration, natural, size
from gputop_tests.model.timeline import Lane
from gputop_tests.widgets.canvas import Panel, placeholder
from gputop_tests.widgets.charts import bar, graph, resample
from gputop_tests.widgets.jobs import job_name, parts_in
from gputop_tests.widgets.labels import Badge, brief, label_of, outcome_badge, percent, test_id
from gputop_tests.widgets.lines import Line, clean, fit, joined, under
from gputop_tests.widgets.view import View, stepped

_START = attrgetter("start")
_TICKS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400)
_LEGEND = (("passed", "good/45"), ("failed", "bad/55"), ("running", "accent/55"), ("suspect", "warn"), ("hung", "bad"))
_MAX_GPU_GRAPHS, _MAX_GRAPH_HEIGHT = 4, 5


@dataclass(frozen=True, slots=True)
class _Scale:
    start: float
    end: float
    columns: int

    def column(self, at: float) -> int:
        return int(min(max((at - self.start) / (self.end - self.start), -1), 2) * self.columns // 1)

    def cells(self, start: float, end: float) -> range:
        """The columns that a span of time covers. There is at least one, unless the span is out of view."""
        if end < self.start or start > self.end:
            return range(0)
        first = min(max(self.column(start), 0), self.columns - 1)
        return range(first, min(max(self.column(end), first + 1), self.columns))

    def time(self, column: float) -> float:
        return self.start + (self.end - self.start) * column / self.columns


@dataclass(frozen=True, slots=True)
class _Stall:
    """A verdict, as it is drawn in one lane."""

    start: float
    end: float | None
    badge: Badge
    test: str | None
    is_held_up: bool = False


class TimelinePanel(Panel):
    """The timeline. With ``compact`` it is a picture for the overview, without a cursor or the GPUs."""

    WHEEL_STEP = 1

    def __init__(self, view: View, compact: bool = False) -> None:
        super().__init__(view)
        self._compact = compact
        self._zoom = 1
        # The chosen lane, and the cursor's time in it. With no time, the cursor stays on the lane's latest test.
        self.lane_name: str | None = None
        self.cursor_at: float | None = None
        self._lanes_by_line: dict[int, str] = {}
        self._scale = _Scale(0, 1, 1)
        self._gutter = 0

    def lanes(self) -> list[Lane]:
        lanes = [lane for lane in self.view.history.timeline.lanes.values() if lane.spans or lane.marks]
        # With more lanes than fit, those with an incident must be among the first. Ranks stay in their order.
        crowded = len(lanes) > 16
        return sorted(
            lanes, key=lambda lane: (crowded and not (lane.marks or is_rank(lane.worker)), natural(lane.worker))
        )

    def wanted_height(self, limit: int) -> int:
        count, lanes = len(self.view.state.gpus), 4 + 2 * len(self.lanes())
        graphs = count if count <= _MAX_GPU_GRAPHS else 1
        rows = min((limit - lanes) // graphs, _MAX_GRAPH_HEIGHT) if graphs else 1
        return limit if rows < 1 else max(min(lanes + rows * graphs, limit), 6)

    def chosen(self) -> tuple[Lane, int] | None:
        """The lane under the cursor, and the index of the chosen test among its spans."""
        lanes = self.view.history.timeline.lanes
        lane = lanes.get(self.lane_name or "") or lanes.get(self.view.selected or "") or next(iter(self.lanes()), None)
        if lane is None:
            return None
        at = self.view.state.now if self.cursor_at is None else self.cursor_at
        return lane, max(bisect_right(lane.spans, at, key=_START) - 1, 0)

    def step_test(self, step: int) -> None:
        if (chosen := self.chosen()) and chosen[0].spans:
            spans, at = chosen[0].spans, max(chosen[1] + step, 0)
            self.cursor_at = spans[at].start if at < len(spans) else None

    def action_move(self, step: int) -> None:
        names = [lane.worker for lane in self.lanes()]
        if (chosen := self.chosen()) and names and not self._compact:
            self.lane_name = stepped(names, chosen[0].worker, step)

    def zoom(self, factor: float) -> None:
        if factor < 1 or self._scale.end - self._scale.start > 1:
            self._zoom = max(round(self._zoom * factor), 1)

    async def on_mouse_down(self, event: events.MouseDown) -> None:
        if self._compact:
            await self.run_action("screen.show('timeline')")
        elif name := self._lanes_by_line.get(event.y - 1):
            self.lane_name, self.cursor_at = name, self._scale.time(event.x - 2 - self._gutter + 0.5)
            await self.run_action("screen.redraw")

    def body(self, width: int, height: int) -> list[Line]:
        timeline, lanes = self.view.history.timeline, self.lanes()
        self.heading = [("Timeline", "bold"), (f" zoom {self._zoom}x" if self._zoom > 1 else "", "accent")]
        self.corner = joined([("■ ", style), (word, "faint")] for word, style in _LEGEND)
        if not lanes or timeline.start is None or width < 24:
            return placeholder("No test has started.", width, height)
        self._gutter = min(max(6, *(len(lane.worker) for lane in lanes)), 14) + 2
        chosen = self.chosen()
        scale = self._scale = self._scaled(timeline.start, width - self._gutter)
        top = [self._axis(scale, timeline.start), *([] if self._compact else [self._marks(scale)])]
        room = height - len(top)
        loads = [] if self._compact else self._loads(scale, max(room - 2 * len(lanes), room // 4))
        room -= len(loads)
        pitch = 2 if 2 * len(lanes) - 1 <= room else 1
        at = next((y for y, lane in enumerate(lanes) if chosen and lane is chosen[0]), 0)
        lines, self._lanes_by_line = top, {}
        verdicts = _verdicts_by_lane(timeline.lanes.values())
        shown = self.window(range(at, at + 1), len(lanes), room)
        for lane in lanes[shown.start : shown.stop]:
            self._lanes_by_line[len(lines)] = lane.worker
            is_chosen = chosen is not None and lane is chosen[0]
            cursor = lane.spans[chosen[1]] if chosen and is_chosen and lane.spans and self.cursor_at else None
            name = clean(lane.worker, self._gutter - 2)
            style = "bold accent" if is_chosen else "faint" if lane.ended_at else "muted"
            lines.append([("▌" if is_chosen else " ", "accent"), *fit([(name, style)], self._gutter - 1)])
            lines[-1] += _lane_line(lane, verdicts[lane.worker], scale, timeline.end, cursor, len(lines) // pitch)
            lines += [[]] * (pitch - 1)
        return lines[: height - len(loads)] + loads

    def _scaled(self, start: float, columns: int) -> _Scale:
        end = max(self.view.history.timeline.end, start + 1)
        length = (end - start) / self._zoom
        focus = self.view.state.now if self.cursor_at is None else self.cursor_at
        left = min(max(focus - length / 2, start), end - length)
        return _Scale(left, max(left + length, left + 1e-3, left * (1 + 1e-15)), columns)

    def _axis(self, scale: _Scale, origin: float) -> Line:
        length = scale.end - scale.start
        step = next((step for step in _TICKS_S if step / length * scale.columns >= 12), length)
        text = ""
        for tick in range(int(-((origin - scale.start) // step)), int((scale.end - origin) // step) + 1)[:100]:
            column, label = scale.column(origin + tick * step), f"▏{clock(tick * step)}"
            if len(text) <= column <= scale.columns - len(label):
                text = text.ljust(column) + label
        return [(" " * self._gutter + text, "faint")]

    def _marks(self, scale: _Scale) -> Line:
        """A sign above each incident and kernel message, with its word where there is room."""
        signs: dict[int, Badge] = {}
        for mark in self.view.history.timeline.marks:
            for column in scale.cells(mark.event.time, mark.event.time):
                signs.setdefault(column, label_of(mark.event))
        if self.view.playback and not self.view.playback.at_end:
            for column in scale.cells(self.view.state.now, self.view.state.now):
                signs[column] = Badge("▼", signs[column].word if column in signs else "", "bold text")
        line: Line = [(" " * self._gutter, "")]
        columns, done = sorted(signs), 0
        for column, limit in zip(columns, [*columns[1:], scale.columns + 1], strict=False):
            glyph, word, style, _ = signs[column]
            text = f"{glyph} {word}" if len(word) + 3 <= limit - column else glyph
            if text == glyph and len(word) + 2 <= column - done:
                text, column = f"{word} {glyph}", column - len(word) - 1
            line += [(" " * (column - done), ""), (text, style)]
            done = column + len(text)
        return line

    def _loads(self, scale: _Scale, room: int) -> list[Line]:
        timeline, gpus = self.view.history.timeline, self.view.state.gpus
        if not gpus or not timeline.loads or room < 1:
            return []
        if len(gpus) <= min(_MAX_GPU_GRAPHS, room):
            series = {f"GPU {g.index}": [(p.time, p.busy_pct.get(g.index)) for p in timeline.loads] for g in gpus}
        else:
            series = {"GPUs": [(point.time, point.mean_pct) for point in timeline.loads]}
        lines: list[Line] = []
        for name, points in series.items():
            loads = resample(points, scale.start, scale.end, 2 * scale.columns, max(12, 2 * timeline.load_step_s))
            rows = graph(loads, min(room // len(series), _MAX_GRAPH_HEIGHT))
            labels = {len(rows) - 1: name}
            lines += [[*fit([(f" {labels.get(y, '')}", "muted")], self._gutter), *row] for y, row in enumerate(rows)]
        return lines


def _verdicts_by_lane(lanes: Iterable[Lane]) -> dict[str, list[_Stall]]:
    """The verdicts to draw in each lane. A job's verdict lies across the lanes of all its ranks."""
    found: dict[str, list[_Stall]] = defaultdict(list)
    for lane in lanes:
        for mark in lane.marks:
            if not isinstance(mark.event, ev.Verdict):
                continue
            parts = parts_in(mark.event)
            if not parts:
                found[lane.worker].append(_Stall(mark.start, mark.end, label_of(mark.event), mark.event.test))
            for part in parts:
                name = "-".join(filter(None, [f"rank{part.rank.rank}", job_name(lane.worker)]))
                found[name].append(_Stall(mark.start, mark.end, part.badge, part.rank.test, part.is_held_up))
    return found


def _lane_line(lane: Lane, verdicts: list[_Stall], scale: _Scale, now: float, cursor: Span | None, row: int) -> Line:
    """Each column shows the test at its middle; failures, the cursor and verdicts are then drawn over that."""
    cells: list[Span | _Stall | None] = []
    shades: dict[int, int] = {}
    step = (scale.end - scale.start) / scale.columns
    for column in range(scale.columns):
        middle = scale.start + (column + 0.5) * step
        at = bisect_right(lane.spans, middle, key=_START) - 1
        if at < 0 or (lane.spans[at].end or now) < middle - step / 2:
            # Nothing in the first half of the column; a quick test may lie in the second.
            at = bisect_right(lane.spans, middle + step / 2, key=_START) - 1
        if at >= 0 and (lane.spans[at].end or now) >= middle - step / 2:
            cells.append(lane.spans[at])
            shades[id(lane.spans[at])] = (at + row) % 2
        else:
            cells.append(None)
    overlays: list[Span | _Stall] = [*lane.failures, *([cursor] if cursor else []), *verdicts]
    for each in overlays:
        for column in scale.cells(each.start, each.end or now):
            cells[column] = each
    line: Line = []
    for _, run in groupby(cells, key=id):
        item, *rest = run
        line += _block(item, len(rest) + 1, shades.get(id(item), 0), item is cursor, now)
    return line


def _block(item: Span | _Stall | None, width: int, shade: int, chosen: bool, now: float) -> Line:
    if item is None:
        return [(" " * width, "")]
    if isinstance(item, _Stall):
        badge, test = item.badge, _short_name(item.test or "")
        style = f"text on:{badge.style}/24" if item.is_held_up else f"bold back on:{badge.style}"
        age = f"{badge.word} {brief((item.end or now) - item.start)}"
        text = next((text for text in (f"{test}: {age}", age, badge.word, "!") if len(text) < width), "")
        return fit([(f" {text}" if text else "!", style)], width, style)
    failed = item.outcome in ev.FAILING
    colour, strength = {"passed": ("good", 28), "running": ("accent", 45), "unfinished": ("warn", 30)}.get(
        item.outcome, ("bad", 50) if failed else ("text", 25)
    )
    style = "bold back on:text" if chosen else f"text on:{colour}/{strength + 12 * (shade and not failed)}"
    name = f"{item.count} tests" if item.count > 1 else _short_name(item.test)
    if width < 7:
        return [("✗".ljust(width) if failed else " " * width, style)]
    return [("▏", f"{style} back"), *fit([("✗ " * failed + name, style)], width - 1, style)]


def _short_name(test: str) -> str:
    return TestId(clean(test, 200)).name.removeprefix("test_")


class Predecessors(Panel):
    def __init__(self, timeline: TimelinePanel) -> None:
        super().__init__(timeline.view)
        self._timeline = timeline

    def body(self, width: int, height: int) -> list[Line]:
        chosen, whole = self._timeline.chosen(), self.view.history.timeline
        self.heading = [("What ran before", "bold")]
        if chosen is None or not chosen[0].spans:
            return placeholder("No test has started.", width, height)
        lane, at = chosen
        self.heading.append((f" on {clean(lane.worker, 16)}", "accent"))
        lines = []
        for span in lane.spans[max(at + 1 - height, 0) : at + 1]:
            badge = outcome_badge(span.outcome)
            more = f" +{span.count - 1}" if span.count > 1 else ""
            test = [*test_id(span.test, width - 29 - len(more)), (more, "faint")]
            began = (f"{clock(span.start - (whole.start or 0)):>7} ", "faint")
            took = (f"{duration((span.end or whole.end) - span.start):>8}", "muted")
            outcome = [(f"{badge.glyph} {badge.word}", badge.style)]
            lines.append([began, *fit(outcome, 13), *fit(test, width - 29), took])
        return [*lines[:-1], under("cursor", lines[-1])]


class Slowest(Panel):
    def body(self, width: int, height: int) -> list[Line]:
        self.heading = [("Slowest tests", "bold")]
        slowest = self.view.history.timeline.slowest[:height]
        digits = max((len(duration(seconds)) for seconds, _, _ in slowest), default=0)
        return [
            [
                (f"{duration(seconds):>{digits}} ", "muted"),
                *bar(seconds / max(slowest[0][0], 1e-9), 10, outcome_badge(outcome).style),
                (f" {outcome_badge(outcome).glyph} ", outcome_badge(outcome).style),
                *test_id(test, width - digits - 14),
            ]
            for seconds, test, outcome in slowest
        ] or placeholder("No test has finished.", width, height)


class Largest(Panel):
    def body(self, width: int, height: int) -> list[Line]:
        self.heading = [("GPU use by test", "bold"), ("  peak, mean load, held", "faint")]
        lines = []
        for test, use in self.view.history.timeline.largest[:height]:
            peak = "?" if use.peak_vram is None else size(use.peak_vram)
            figures = f"{peak:>9} {percent(use.busy_pct.value):>4} {duration(use.held_s):>7} "
            lines.append([(figures, "muted"), *test_id(test, width - len(figures))])
        return lines
