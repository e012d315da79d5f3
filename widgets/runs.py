"""Several runs or hosts, worst first."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gputop_tests.model.text import clock, natural, plural
from gputop_tests.model.timeline import mean
from gputop_tests.widgets.canvas import Canvas, Panel
from gputop_tests.widgets.charts import sparkline
from gputop_tests.widgets.health import FAILED, Health, health_of
from gputop_tests.widgets.labels import label_of, percent, rough
from gputop_tests.widgets.lines import Line, centred, clean, fit, joined, paragraph, spread, under, width_of
from gputop_tests.widgets.summary import BRAND, command_of, done_of, name_of, pill, progress_bar
from gputop_tests.widgets.view import View, stepped

_LOGO = (
    "┏━┓┏━┓╻ ╻╺┳╸┏━┓┏━┓   ╺┳╸┏━╸┏━┓╺┳╸┏━┓",
    "┃╺┓┣━┛┃ ┃ ┃ ┃ ┃┣━┛╺━╸ ┃ ┣╸ ┗━┓ ┃ ┗━┓",
    "┗━┛╹  ┗━┛ ╹ ┗━┛╹      ╹ ┗━╸┗━┛ ╹ ┗━┛",
)


class Brand(Canvas):
    def draw(self, width: int, height: int) -> list[Line]:
        return [under("on:text/6", fit(BRAND, width))]


class Waiting(Canvas):
    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text or "Waiting for a test run."

    def draw(self, width: int, height: int) -> list[Line]:
        logo = [centred([(row[:18], "teal"), (row[18:], "accent")], width) for row in _LOGO]
        room = min(width - 4, 100)
        margin = " " * ((width - min(max(map(len, self._text.splitlines())), room)) // 2)
        rows = [
            [(margin, ""), *row]
            for line in self._text.splitlines()
            # An indented line is a command to type.
            for row in ([[(clean(line), "accent")]] if line[:1] == " " else paragraph(line, room))
        ]
        return [*[[] for _ in range((height - len(rows) - 4) // 2)], *logo, [], *rows]


class RunList(Panel):
    def __init__(self, views: Callable[[], Sequence[View]]) -> None:
        super().__init__()
        self._views = views
        self._chosen: View | None = None

    def chosen(self) -> View | None:
        """The selected run, which is the worst one until the person chooses another."""
        views = self._ordered()
        return self._chosen if self._chosen in views else next(iter(views), None)

    def action_move(self, step: int) -> None:
        if views := self._ordered():
            self._chosen = stepped(views, self.chosen(), step)

    async def action_open(self, position: int) -> None:
        for view in self._ordered()[position : position + 1]:
            self._chosen = view
            await self.run_action("screen.open")

    def _ordered(self) -> list[View]:
        return sorted(self._views(), key=lambda view: (health_of(view).order, natural(view.label)))

    def body(self, width: int, height: int) -> list[Line]:
        ordered = [(view, health_of(view)) for view in self._ordered()]
        self.heading = [(plural(len(ordered), "run"), "bold"), (" worst first", "faint")]
        words = [(health.word, health.style) for _, health in ordered]
        self.corner = joined([(f"{words.count(each)} {each[0]}", each[1])] for each in dict.fromkeys(words))
        pitch = 3 if 3 * len(ordered) - 1 <= height else 2
        at = next((number for number, (view, _) in enumerate(ordered) if view is self._chosen), 0)
        first = self.window(range(at, at + 1), len(ordered), (height + pitch - 2) // pitch).start
        self.hidden = (first * pitch, (len(ordered) - 1) * pitch + 2 - height)
        lines: list[Line] = []
        for number, (view, health) in list(enumerate(ordered))[first : first + height // 2]:
            tint = f"on:{health.style}/{20 if number == at else 10}" if health.order < FAILED else ""
            style = f"@open({number}) {'cursor' * (number == at)} {tint}"
            mark = ("▌ " if number == at else "  ", health.style)
            lines += [under(style, fit([mark, *row], width)) for row in _rows(view, health, width - 3)]
            lines += [[]] * (pitch - 2)
        return lines


def _rows(view: View, health: Health, width: int) -> list[Line]:
    state = view.state
    figures: list[Line] = []
    if state.start:
        failed = state.failed_tests
        figures = [progress_bar(state, 10 if width < 130 else 24), [(f"{done_of(state):>11}", "")]]
        figures.append(fit([(f"✗ {failed}" if failed else "", "bad")], 5))
        if width >= 120:
            spark = sparkline([point.mean_pct for point in view.history.loads], 12)
            load = f" {percent(mean(gpu.busy_pct for gpu in state.gpus)):>4}"
            figures.append(fit([("GPU ", "faint"), (spark, "teal/80"), (load, "")] if state.gpus else [], 21))
        figures.append([(f"{clock(view.elapsed_s):>8}", "muted")])
    name = [*fit(pill(health), 15), (name_of(view), "bold"), ("  ", "")]
    name.append((clean(command_of(state), width - width_of(name) - width_of(joined(figures, (" ", ""))) - 2), "muted"))
    if verdict := health.verdict:
        test = clean(health.test or "", width // 2)
        story = [(f"{test}  ", "bold"), (clean(verdict.headline), label_of(verdict).style)]
    else:
        left_s = view.history.time_left_s() if health.order >= FAILED else None
        left = f" About {rough(left_s)} left." if left_s else f" {health.detail}"
        story = [(clean(health.summary + left).strip(), "muted")]
    return [spread(name, joined(figures, (" ", "")), width), [(" " * (15 if width >= 100 else 1), ""), *story]]
