"""The lists under the timeline: what ran before the chosen test, and where the time went."""

from __future__ import annotations

from gputop_tests.model.text import clock, duration
from gputop_tests.widgets.canvas import Panel, placeholder
from gputop_tests.widgets.charts import bar
from gputop_tests.widgets.lines import Line, clean, fit, under
from gputop_tests.widgets.scene import Scene
from gputop_tests.widgets.timeline import TimelinePanel
from gputop_tests.widgets.words import outcome_look, test_id


class Predecessors(Panel):
    def __init__(self, timeline: TimelinePanel) -> None:
        super().__init__()
        self._timeline = timeline

    def body(self, width: int, height: int) -> list[Line]:
        chosen, whole = self._timeline.chosen(), self._timeline.scene.history.timeline
        self.heading = [("What ran before", "bold")]
        if chosen is None or not chosen[0].spans:
            return placeholder("No test has started.", width, height)
        lane, at = chosen
        self.heading.append((f" on {clean(lane.worker, 16)}", "accent"))
        lines = []
        for span in lane.spans[max(at + 1 - height, 0) : at + 1]:
            look = outcome_look(span.outcome)
            more = f" +{span.count - 1}" if span.count > 1 else ""
            lines.append(
                [
                    (f"{clock(span.start - (whole.start or 0)):>7} ", "faint"),
                    *fit([(f"{look.glyph} {look.word}", look.style)], 13),
                    *fit([*test_id(span.test, width - 29 - len(more)), (more, "faint")], width - 29),
                    (f"{duration((span.end or whole.end) - span.start):>8}", "muted"),
                ]
            )
        return [*lines[:-1], under("cursor", lines[-1])]


class Slowest(Panel):
    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self.scene = scene

    def body(self, width: int, height: int) -> list[Line]:
        self.heading = [("Slowest tests", "bold")]
        slowest = self.scene.history.timeline.slowest[:height]
        digits = max((len(duration(seconds)) for seconds, _, _ in slowest), default=0)
        return [
            [
                (f"{duration(seconds):>{digits}} ", "muted"),
                *bar(seconds / max(slowest[0][0], 1e-9), 10, outcome_look(outcome).style),
                (f" {outcome_look(outcome).glyph} ", outcome_look(outcome).style),
                *test_id(test, width - digits - 14),
            ]
            for seconds, test, outcome in slowest
        ] or placeholder("No test has finished.", width, height)
