"""The strips above every page: the tabs, the run's progress, the banner and the notices."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from gputop_tests.model.state import RunState
from gputop_tests.model.text import clock
from gputop_tests.widgets.canvas import Canvas
from gputop_tests.widgets.charts import stacked_bar
from gputop_tests.widgets.health import FAILED, Health, health_of, open_verdicts
from gputop_tests.widgets.jobs import is_in_job, parts_in, parts_of
from gputop_tests.widgets.labels import OUTCOMES, outcome_badge, rough, status_of, test_id
from gputop_tests.widgets.lines import (
    Line,
    clean,
    first_that_fits,
    fit,
    in_rows,
    joined,
    key_hint,
    paragraph,
    spread,
    under,
    width_of,
)
from gputop_tests.widgets.verdict_text import gist
from gputop_tests.widgets.view import View

BRAND: Line = [(" gputop", "bold teal"), ("-tests ", "bold accent")]


def command_of(state: RunState) -> str:
    if state.start is None or not state.start.command:
        return ""
    program, *arguments = state.start.command
    return clean(shlex.join([program.rpartition("/")[2], *arguments]))


def name_of(view: View) -> str:
    """What tells this run from others, beyond its command: a host, a recording's folder or a pid."""
    start = view.state.start
    if start is None or not start.command or start.command[0] not in view.label:
        return clean(view.label, 40)
    return clean(f"{view.label.partition(start.command[0])[0].strip()} pid {start.pid}".strip(), 40)


def progress_bar(state: RunState, width: int) -> Line:
    counts = dict.fromkeys(("good", "accent", "muted", "bad"), 0)
    for outcome, count in state.outcomes.items():
        style = outcome_badge(outcome).style
        counts[style if style in counts else "muted"] += count
    parts = [(count, style) for style, count in counts.items()]
    return stacked_bar(parts if state.total_tests else [(0, "")], state.total_tests or 0, width)


def done_of(state: RunState) -> str:
    return f"{state.finished_tests}/{state.total_tests}" if state.total_tests else f"{state.finished_tests} done"


def pill(health: Health) -> Line:
    return [(f" {health.word.upper()} ", f"bold back on:{health.style}")]


class Tabs(Canvas):
    def __init__(self, view: View, pages: Sequence[str]) -> None:
        super().__init__(view)
        self._pages = pages
        self.page = pages[0]
        # The other runs that are being watched.
        self.others: list[Health] = []

    def draw(self, width: int, height: int) -> list[Line]:
        state = self.view.state
        badges = {"failures": state.failed_tests, "events": len(state.incidents) + len(state.kernel)}
        tabs: Line = []
        for number, page in enumerate(self._pages, 1):
            badge = [(f" {badges[page]}", "bold bad")] if badges.get(page) and width >= 100 else []
            name = (page.title(), "bold text" if page == self.page else "muted")
            tab = [(f" {number} ", "accent" if page == self.page else "faint"), name, *badge, (" ", "")]
            tabs += under(f"@screen.show('{page}') {'on:accent/28' * (page == self.page)}", tab)
        others = self._others()
        named = self.view.playback or others or (state.start and state.start.mode != "run")
        label: Line = [(name_of(self.view), "muted")] if named else []
        flag: Line = [("read-only", "violet")] if state.start and state.start.readonly else []
        elapsed: Line = [(f"{clock(self.view.elapsed_s)} ", "bold")]
        left = first_that_fits(width - 9 - width_of(others), [*BRAND, (" ", ""), *tabs], tabs)
        room = width - width_of(left + joined([label, flag, others, elapsed])) - 4
        command = [(command_of(state), "faint")]
        right = first_that_fits(
            width - width_of(left) - 1,
            joined([fit(command, min(width_of(command), max(room, 16))), label, flag, others, elapsed]),
            joined([label, flag, others, elapsed]),
            joined([others, elapsed]),
            others or elapsed,
        )
        return [under("on:text/6", spread(left, right, width))]

    def _others(self) -> Line:
        if not self.others:
            return []
        worst = min(self.others, key=lambda health: health.order)
        if worst.order < FAILED:
            return [(f"+{len(self.others)}: {worst.word}", f"bold {worst.style} @screen.runs")]
        return [(f"+{len(self.others)} more", "muted @screen.runs")]


class Progress(Canvas):
    def draw(self, width: int, height: int) -> list[Line]:
        state = self.view.state
        done: Line = [(done_of(state), "bold")]
        share = min(100 * state.finished_tests // state.total_tests, 100) if state.total_tests else None
        shared = joined([[(f"{share}%", "bold")], [(done_of(state), "muted")]]) if share is not None else done
        counts = [(badge, state.outcomes[name]) for name, badge in OUTCOMES.items() if state.outcomes[name]]
        counts = [(badge, count) for badge, count in counts if badge is not OUTCOMES["unknown"]]
        worded = [[(f"{badge.glyph} {count} {badge.word}", badge.style)] for badge, count in counts]
        terse = [[(f"{badge.glyph} {count}", badge.style)] for badge, count in counts]
        left = self._time_left()
        text = first_that_fits(
            width * 3 // 4,
            joined([shared, *worded, left]),
            joined([done, *worded, left]),
            joined([done, *terse, left]),
        )
        line = [(" ", ""), *progress_bar(state, max(width - width_of(text) - 4, 4)), ("  ", ""), *text]
        return [[]] * (height - 1) + [line]

    def _time_left(self) -> Line:
        state = self.view.state
        # A stuck job holds up every test that is left.
        if (left_s := self.view.history.time_left_s()) is not None and not parts_of(state):
            return [(f"~{rough(left_s)} left", "text")]
        if state.end is None and open_verdicts(state):
            return [("held up", "warn")]
        collecting = any(w.sample and w.sample.phase == "collection" and not w.ended for w in state.workers.values())
        return [("collecting", "muted")] if collecting and not state.finished_tests else []


class Banner(Canvas):
    """A line that says what is worst, and lines that say why; if ``is_padded``, half a line of colour around them."""

    def __init__(self, view: View, owns_run: bool) -> None:
        super().__init__(view)
        self._owns_run = owns_run
        self.is_padded = False

    def wanted_detail_rows(self, width: int) -> int:
        """How many rows of detail to show: two if a verdict's summary does not fit in one."""
        verdict, inner = health_of(self.view).verdict, width - 4
        return 2 if verdict and len(gist(verdict, 2 * inner)) > inner else 1

    def draw(self, width: int, height: int) -> list[Line]:
        health = health_of(self.view)
        tint = f"{health.style}/{18 if health.order < FAILED else 9}"
        inner = width - 4
        keys = self._keys(health)
        lead = [*pill(health), (" ", "")]
        room, detail_rows = inner - width_of(lead), height - 1 - 2 * self.is_padded
        if health.worker:
            ranks = parts_in(health.verdict) if health.verdict else []
            lead += [(f" {f'{len(ranks)} ranks' if ranks else clean(health.worker, 16)}  ", f"bold {health.style}")]
            more: Line = [(f"  {health.summary}", health.style)] if health.summary else []
            keys = keys if inner - width_of(lead + keys + more) > 24 else []
            first = [*lead, *test_id(health.test or "", inner - width_of(lead + keys + more) - 2, "bold"), *more]
            # A break between words wastes a few cells.
            second = gist(health.verdict, detail_rows * (inner - 4)) if health.verdict else health.detail
        else:
            keys = keys if room - width_of(keys) > len(health.summary) + 2 else []
            head, *rest = paragraph(health.summary, room - 1)
            first = [*lead, (" ", ""), *head]
            second = " ".join([*(row[1][0] for row in rest), clean(health.detail)]).strip()
        detail = in_rows(second, inner, detail_rows, "text" if health.worker else "muted")
        rows = [spread(first, keys, inner), *detail]
        lines = [[(" ", ""), *under(f"on:{tint}", [(" ", ""), *row, (" ", "")])] for row in rows]
        if not self.is_padded:
            return lines
        # Without colour or Unicode, half blocks would be noise.
        top, bottom = "  " if self.app.get_line_filters() else "▄▀"
        return [[(" ", ""), (top * (width - 2), tint)], *lines, [(" ", ""), (bottom * (width - 2), tint)]]

    def _keys(self, health: Health) -> Line:
        view, worker = self.view, self.view.subject
        if health.worker is None:
            if view.playback and view.state.incidents:
                return key_hint("i", "go to incident", "screen.incident(1)")
            return key_hint("5", "failures", "screen.show('failures')") if view.history.failures else []
        if worker is None or health.worker != worker.start.worker:
            return key_hint("i", "select it", "screen.incident(1)")
        if status_of(worker) == "debugger":
            return key_hint(":", "type to it", "screen.debug") if self._owns_run else []
        dump = key_hint("d", "dump", "screen.dump") if view.can_dump else []
        kill = key_hint("k", "kill job" if is_in_job(worker) else "kill", "screen.kill") if view.can_kill else []
        return joined([dump or key_hint("3", "diagnosis", "screen.show('diagnosis')"), kill])


class Notices(Canvas):
    """The latest warning of each kind, until it has been read in full on the events page."""

    read_until = float("-inf")

    def messages(self) -> list[str]:
        state, playback = self.view.state, self.view.playback
        # When there is no GPU at all, the table of workers says so in its footnote instead.
        latest = {notice.kind: notice for notice in state.notices if notice.kind != "no-gpu" or state.gpus}
        timed = [(notice.time, notice.summary) for notice in latest.values()]
        timed += [(state.kernel[-1].time, f"Kernel: {state.kernel[-1].summary}")] if state.kernel else []
        damage = [playback.damage] if playback and playback.damage else []
        return damage + [summary for at, summary in sorted(timed, reverse=True) if at > self.read_until]

    def wanted_height(self, width: int, limit: int) -> int:
        return min(len(self._wrapped(width)), limit)

    def draw(self, width: int, height: int) -> list[Line]:
        rows = self._wrapped(width)
        if len(rows) > height:
            messages = self.messages()
            if len(messages) > 1:
                rows = [[(" ▲ ", "warn"), (clean(message), "warn")] for message in messages]
            last = rows[min(height, len(rows)) - 1]
            rows[height - 1 :] = [spread(last, [("6", "bold accent"), (" read ", "muted")], width)]
        return [under("@screen.show('events')", row) for row in rows]

    def _wrapped(self, width: int) -> list[Line]:
        return [row for text in self.messages() for row in paragraph(text, width - 1, "warn", (" ▲ ", "warn"))]
