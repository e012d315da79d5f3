"""The page's timeline: a lane for each worker, with the GPUs beneath on the same axis of time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from gputop_tests.alerts import wording
from gputop_tests.commands.report import cards, phrases
from gputop_tests.commands.report.digest import Digest, GpuRecord
from gputop_tests.commands.report.markup import Content, Html, section, tag
from gputop_tests.model import events as ev
from gputop_tests.model.results import MAX_SAMPLE_GAP_S, Incident, Span
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import clock, duration, natural, one_line, plural
from gputop_tests.model.timeline import joined

MAX_LANES, MAX_GPUS = 256, 128
# The limit for all lanes together, so that a browser opens the page at once.
MAX_DRAWN_SPANS = 12_000
ROOMY_UP_TO_LANES, ROOMY_UP_TO_GPUS = 24, 8
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_STYLES = {"passed": "passed", "xpassed": "passed", "failed": "failed", "error": "failed", "unfinished": "unfinished"}


def timeline(digest: Digest) -> Html:
    chart = _Chart(digest)
    lanes, gpus = list(chart.lanes()), [chart.gpu(record) for record in digest.gpus[:MAX_GPUS]]
    if not lanes and not gpus:
        return Html("")
    keys = {"passed": "passed", "failed": "failed", "other": "skipped or unknown", "stuck": "no progress"}
    if digest.unfinished:
        keys["unfinished"] = "never finished"
    if gpus:
        keys |= {"load": "GPU load", "vram": "VRAM"}
    return section(
        "Timeline",
        tag(
            "div.panel.timeline",
            chart.axis(),
            tag("div.lanes" if len(lanes) <= ROOMY_UP_TO_LANES else "div.lanes.dense", lanes),
            chart.kernel(),
            tag("div.gpus" if len(gpus) <= ROOMY_UP_TO_GPUS else "div.gpus.dense", gpus) if gpus else None,
            style=f"--step:{chart.share(chart.step_s)}",
        ),
        note=[tag("span.key", tag(f"i.{style}"), name) for style, name in keys.items()],
    )


class _Chart:
    def __init__(self, digest: Digest) -> None:
        self._digest = digest
        self._length_s = max(digest.length_s, 0.001)
        self.step_s = next((step for step in _STEPS_S if self._length_s / step <= 10), self._length_s / 8)

    def share(self, seconds: float) -> str:
        return f"{100 * seconds / self._length_s:.3f}%"

    def axis(self) -> Html:
        moments = (index * self.step_s for index in range(int(0.96 * self._length_s / self.step_s) + 1))
        return _row("", (tag("span", clock(at), style=f"left:{self.share(at)}") for at in moments), ".axis")

    def lanes(self) -> Iterator[Html]:
        digest = self._digest
        marks: dict[str, list[Html]] = {}
        for number, story in enumerate(digest.stories, 1):
            marks.setdefault(story.incident.event.worker, []).extend(self._marks(number, story.incident))
        spans = {name: lane.spans for name, lane in digest.timeline.lanes.items() if lane.spans}
        names = sorted({*spans, *marks}, key=lambda name: (name not in marks, natural(name)))
        shown = sorted(names[:MAX_LANES], key=natural)
        width_s = self._length_s * max(0.004, 2 * len(shown) / MAX_DRAWN_SPANS)
        for name in shown:
            yield _row(one_line(name, 60), (map(self._span, _merged(spans.get(name, ()), width_s)), marks.get(name)))
        if more := len(names) - len(shown) + digest.timeline.dropped_lanes:
            yield _row("", tag("span.note", f"{more} more workers are not drawn."))

    def kernel(self) -> Html | None:
        pins = [
            tag("span.pin.warn", title=one_line(each.summary), style=f"left:{self._at(each.time)}")
            for each in self._digest.state.kernel
        ]
        return _row("kernel", pins) if pins else None

    def _at(self, time: float) -> str:
        return self.share(self._digest.offset_s(time))

    def _span(self, span: Span) -> Html:
        length_s = (span.end or span.start) - span.start
        test = one_line(span.test, 200)
        others = f" and {plural(span.count - 1, 'more test')}" if span.count > 1 else ""
        roomy = span.count == 1 and length_s > 0.05 * self._length_s
        return tag(
            f"span.span.{_STYLES.get(span.outcome, 'other')}",
            TestId(test).name if roomy else None,
            title=f"{test} ({one_line(span.outcome, 20)}){others}, {duration(length_s)}",
            style=f"left:{self._at(span.start)};width:{self.share(length_s)}",
        )

    def _marks(self, number: int, incident: Incident) -> Iterator[Html]:
        event, tone = incident.event, cards.tone(incident)
        link = {"href": f"#incident-{number}", "title": f"{wording.title(event)} - {wording.fate(incident)}"}
        if isinstance(event, ev.Verdict):
            start_s = self._digest.offset_s(event.time - max(event.quiet_s, 0))
            end_s = self._digest.offset_s(incident.closed_at or self._digest.state.now)
            place = f"left:{self.share(start_s)};width:{self.share(max(end_s - start_s, 0))}"
            yield tag(f"a.stuck.{tone}", style=place, **link)
        yield tag(f"a.pin.{tone}", style=f"left:{self._at(event.time)}", **link)

    def gpu(self, record: GpuRecord) -> Html:
        index, loads = record.gpu.index, self._digest.timeline.loads
        busy, vram = [p.busy_pct.get(index) for p in loads], [p.vram_pct.get(index) for p in loads]
        shapes = [tag("path.load", d=f"M{xs[0]},100L{points}L{xs[1]},100Z") for xs, points in self._steps(busy)]
        unknown = None if shapes else tag("span.note", "load could not be read")
        shapes += (tag("path.vram", d=f"M{points}") for _, points in self._steps(vram))
        name = one_line(f"GPU {index}, {record.gpu.name}: mean load {phrases.percent(record.busy_pct.value)}")
        plot = tag("svg", tag("title", name), shapes, viewBox="0 0 1000 100", preserveAspectRatio="none", role="img")
        return _row(f"GPU {index}", (plot, unknown))

    def _steps(self, values: Sequence[float | None]) -> Iterator[tuple[tuple[str, str], str]]:
        """For each unbroken stretch of readings, its first and last x, and the points of its outline."""
        line = self._digest.timeline
        # A reading stands for the time since the one before it.
        times = [0.0, *(self._digest.offset_s(point.time) for point in line.loads)]
        most_s = max(MAX_SAMPLE_GAP_S, 3 * line.load_step_s)
        readings = [(times[i], times[i + 1], value) for i, value in enumerate(values)]
        for is_known, group in groupby(readings, key=lambda each: each[2] is not None and each[1] - each[0] <= most_s):
            if not is_known:
                continue
            stretch = list(group)
            edges = [stretch[0][0], *(until_s for _, until_s, _ in stretch)]
            xs = [f"{1000 * min(at_s / self._length_s, 1):.1f}" for at_s in edges]
            ys = [100 - round(min(max(value or 0, 0), 100)) for _, _, value in stretch]
            turns = (f"H{xs[i]}V{ys[i]}" for i in range(1, len(ys)) if ys[i] != ys[i - 1])
            yield (xs[0], xs[-1]), f"{xs[0]},{ys[0]}{''.join(turns)}H{xs[-1]}"


def _merged(spans: Sequence[Span], width_s: float) -> list[Span]:
    """The spans, with neighbours joined as long as they fit into ``width_s`` together."""
    merged: list[Span] = []
    for span in spans:
        fits = merged and (span.end or span.start) - merged[-1].start <= width_s
        merged.append(joined(merged.pop(), span) if fits else span)
    return merged


def _row(name: str, track: Content, style: str = "") -> Html:
    return tag(f"div.row{style}", tag("span.name", name, title=name or None), tag("div.track", track))
