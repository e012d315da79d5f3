"""The table of workers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from textual import events
from textual.message import Message

from gputop_tests.model.state import Worker
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import natural, plural
from gputop_tests.model.timeline import mean
from gputop_tests.widgets.canvas import Panel, placeholder
from gputop_tests.widgets.charts import bar, sparkline
from gputop_tests.widgets.jobs import Part, badge_of, job_name, parts_of, story_of
from gputop_tests.widgets.labels import (
    STATUSES,
    brief,
    brief_size,
    has_moved_on,
    label_of,
    percent,
    status_of,
    test_id,
    test_of,
    time_in_test_s,
    verdict_of,
)
from gputop_tests.widgets.lines import Line, cell_len, clean, fit, joined, under
from gputop_tests.widgets.verdict_text import as_of_now
from gputop_tests.widgets.view import View, stepped

# The key for each column that can be sorted by, from a worker and the time.
_SORT_KEYS: dict[str, Callable[[Worker, float], Any]] = {
    "worker": lambda worker, now: 0,
    "time": lambda worker, now: -(time_in_test_s(worker, now) or 0),
    "quiet": lambda worker, now: -worker.sample.quiet_s if worker.sample else 0,
    "cpu": lambda worker, now: -worker.sample.cpu_pct if worker.sample else 0,
    "mem": lambda worker, now: -worker.sample.rss_bytes if worker.sample else 0,
    "gpu": lambda worker, now: (worker.sample and worker.sample.gpus) or (1 << 30,),
    "test": lambda worker, now: (test_of(worker) is None, test_of(worker) or ""),
}
SORTS = tuple(_SORT_KEYS)
# The widest table that each plainer set of columns is meant for.
_SCALES = (169, 144, 113, 99)
_NAME_KEEPS_ROOM_S = 60.0
_URGENCY = {"hang": 0, "suspect": 1, "debugger": 2, "ending": 3}


class WorkerOpened(Message):
    """The selected worker was double-clicked."""


@dataclass(frozen=True, slots=True)
class _Column:
    name: str
    width: int
    cell: Callable[[Worker, int], Line]
    numeric: bool = False


@dataclass(frozen=True, slots=True)
class _Slot:
    """A line of the table: a worker's row, or a note on the workers that it lists."""

    workers: list[Worker]
    is_note: bool = False
    # A note that stands in for its workers' rows.
    is_alone: bool = False


class WorkerTable(Panel):
    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.sort = SORTS[0]
        self.filter = ""
        self._longest_name, self._longest_name_at = 0, 0.0
        self._names_by_y: dict[int, str] = {}
        self._parts: dict[str, Part] = {}

    def rows(self) -> list[Worker]:
        """The workers that pass the filter. Stuck workers come first, whichever column is sorted by."""
        words = self.filter.lower().split()
        return [each for each in self._sorted() if all(word in self._searchable(each) for word in words)]

    def wanted_height(self, limit: int) -> int:
        return 3 + max(len(self._slots(self._sorted(), limit - 3)), 1)

    def action_move(self, step: int) -> None:
        names = [worker.start.worker for worker in self.rows()]
        self.view.choose(stepped(names, self.view.selected, step) if names else self.view.selected)

    def action_sort(self, name: str) -> None:
        self.sort = name

    async def on_mouse_down(self, event: events.MouseDown) -> None:
        if name := self._names_by_y.get(event.y):
            self.view.choose(name)
            await self.run_action("screen.redraw")

    async def on_click(self, event: events.Click) -> None:
        if event.chain == 2 and event.y in self._names_by_y:
            self.post_message(WorkerOpened())

    def body(self, width: int, height: int) -> list[Line]:
        rows = self.rows()
        self._describe(rows)
        self._names_by_y = {}
        if not rows:
            return placeholder("No worker matches." if self.filter else "No test worker has been seen.", width, height)
        slots = self._slots(rows, height - 1)
        chosen = [y for y, slot in enumerate(slots) if self._is_selected(slot)] or [0]
        columns = self._columns(width - 2, rows)
        lines = [[("  ", ""), *joined((self._title(column) for column in columns), (" ", ""))]]
        for at in self.window(range(chosen[0], chosen[-1] + 1), len(slots), height - 1):
            lines.append(self._line(slots[at], columns, width))
            self._names_by_y[len(lines)] = slots[at].workers[0].start.worker
        return lines

    def _part(self, worker: Worker) -> Part | None:
        return self._parts.get(worker.start.worker)

    def _searchable(self, worker: Worker) -> str:
        part, sample = self._part(worker), worker.sample
        status = part.verdict.type if part else status_of(worker)
        words = [worker.start.worker, status, badge_of(worker, part).word, test_of(worker) or ""]
        words += [sample.wait, *(f"#{index}" for index in sample.gpus)] if sample else []
        return " ".join(words).lower()

    def _sorted(self) -> list[Worker]:
        """All workers, most urgent first. A job's ranks stay together, in the place of the most urgent of them."""
        self._parts, workers = parts_of(self.view.state), self.view.state.workers.values()
        jobs: dict[str, int] = {}
        for worker in workers:
            if worker.start.rank is not None:
                job = job_name(worker.start.worker)
                jobs[job] = min(_urgency(worker), jobs.get(job, _urgency(worker)))

        def key(worker: Worker) -> Any:
            name, by_column = worker.start.worker, _SORT_KEYS[self.sort](worker, self.view.state.now)
            if worker.start.rank is None:
                return _urgency(worker), (), by_column, natural(name)
            return jobs[job_name(name)], natural(job_name(name)), by_column, natural(name)

        return sorted(workers, key=key)

    def _slots(self, rows: list[Worker], room: int) -> list[_Slot]:
        """The table's lines, with a note under each verdict. If a stuck job does not fit, notes replace its ranks."""
        stretches: list[list[Worker]] = []
        for worker in rows:
            part, above = self._part(worker), self._part(stretches[-1][-1]) if stretches else None
            if part and above and part.standing == above.standing and part.rank.rank == above.rank.rank + 1:
                stretches[-1].append(worker)
            else:
                stretches.append([worker])
        noted = [bool(each[0].incident or self._part(each[0])) for each in stretches]
        is_crowded, slots = len(rows) + sum(noted) > room, []
        for stretch, has_note in zip(stretches, noted, strict=True):
            part, shown = self._part(stretch[0]), stretch
            if is_crowded and part and (part.is_held_up or len(stretch) > 1):
                shown = [each for each in stretch if each.start.worker == self.view.selected]
            slots += [_Slot([each]) for each in shown] + [_Slot(stretch, True, not shown)] * has_note
        return slots

    def _is_selected(self, slot: _Slot) -> bool:
        return len(slot.workers) == 1 and slot.workers[0].start.worker == self.view.selected

    def _describe(self, rows: list[Worker]) -> None:
        state = self.view.state
        badges = Counter(
            badge_of(each, self._part(each)) for each in state.workers.values() if not each.start.coordinator
        )
        self.heading = [("Workers", "bold")]
        if self.filter:
            self.heading += [(f" /{clean(self.filter, 20)}", "accent"), (f" {len(rows)} match", "muted")]
        present = [badge for status in STATUSES.values() for badge in badges if badge.word == status.word]
        self.corner = joined([(f"{badges[badge]} {badge.word}", badge.style)] for badge in present)
        self.footnote = [(f"by {self.sort}", "faint")] if self.sort != SORTS[0] else []
        if not state.gpus and any(notice.kind == "no-gpu" for notice in state.notices):
            no_gpu = [("No GPU found: ", "muted"), ("6", "bold accent"), (" says why", "muted")]
            self.footnote = joined([self.footnote, under("@screen.show('events')", no_gpu)])

    def _room_for_names(self, rows: list[Worker]) -> int:
        """The width of the longest test name of the last minute, so that the columns hold still."""
        now = self.view.state.now
        longest = max(cell_len(clean(TestId(test_of(each) or "").name)) for each in rows)
        if longest >= self._longest_name or abs(now - self._longest_name_at) > _NAME_KEEPS_ROOM_S:
            self._longest_name, self._longest_name_at = longest, now
        return self._longest_name

    def _columns(self, width: int, rows: list[Worker]) -> list[_Column]:
        """The most that fits beside the tests' names. Meters shrink first, and then whole columns go."""
        wanted = max(min(self._room_for_names(rows), width * 3 // 5), 16)
        names = max([6, *(len(each.start.worker) for each in rows if not each.start.coordinator)])

        def spare() -> int:
            return width - sum(column.width + 1 for column in columns) + 1

        for scale in (width, *(each for each in _SCALES if each < width)):
            columns = self._all_columns(scale, min(names, 8 if width < 100 else 16))
            if spare() >= wanted:
                break
        for name in ("wait", "mem", "cpu", "gpu", "quiet"):
            if spare() < (16 if name == "quiet" else wanted):
                columns = [column for column in columns if column.name != name]
        columns[2] = _Column("test", max(spare(), 4), self._test)
        return columns

    def _all_columns(self, width: int, name_width: int) -> list[_Column]:
        spark = 0 if width < 100 else 6 if width < 145 else 8 if width < 170 else 14
        with_usual = width >= 100 and self.view.history.knows_usual_durations
        has_gpus = bool(self.view.state.gpus)
        columns = [
            _Column("state", 10, self._state),
            _Column("worker", name_width, _name),
            _Column("test", 0, self._test),
            _Column("time", 11 if with_usual else 5, self._time, numeric=not with_usual),
            _Column("quiet", 10 if width < 145 else 14, self._quiet),
            _Column("cpu", 5 + spark, self._cpu, numeric=not spark),
            _Column("mem", 5, _memory, numeric=True),
        ]
        if has_gpus:
            columns.append(_Column("gpu", 8 + spark + bool(spark), self._gpu, numeric=not spark))
        if has_gpus and width >= 170:
            columns.append(_Column("vram", 5, _vram, numeric=True))
        if width >= (100 if has_gpus else 74):
            columns.append(_Column("wait", 9 if width < 170 else 15, _wait))
        if width >= (114 + 6 * with_usual if has_gpus else 100):
            frame_width = 12 if width < 130 and has_gpus else 17 if width < 170 else 32
            columns.append(_Column("top frame", frame_width, _top_frame))
        return columns

    def _title(self, column: _Column) -> Line:
        title = column.name.upper()
        style = "bold accent" if column.name == self.sort != SORTS[0] else "faint"
        click = f" @sort('{column.name}')" if column.name in SORTS else ""
        indent = " " * (column.name in ("quiet", "wait", "gpu") or (column.name == "time" and not column.numeric))
        return fit([(title.rjust(column.width) if column.numeric else indent + title, style + click)], column.width)

    def _line(self, slot: _Slot, columns: list[_Column], width: int) -> Line:
        worker, selected = slot.workers[0], self._is_selected(slot)
        colour = self._alarm(worker) or "accent"
        if slot.is_note:
            text, indent = clean(self._note(slot.workers)), columns[0].width + columns[1].width + 2
            lead = [("╰ ".rjust(indent if indent + len(text) < width - 1 else 2), colour)]
            lead = fit(self._state(worker, 0), columns[0].width + 1) if slot.is_alone else lead
            cells = [*lead, (text, f"bold {colour}" if self._alarm(worker) else "text")]
        else:
            cells = joined((fit(column.cell(worker, column.width), column.width) for column in columns), (" ", ""))
        line = fit([("▌ " if selected else "  ", colour), *cells], width)
        if self._alarm(worker):
            return under(f"{'cursor' * selected} on:{colour}/{22 if selected else 12}", line)
        return under("cursor", line) if selected else line

    def _alarm(self, worker: Worker) -> str:
        """The colour of the worker's verdict. Ranks that are only held up have none, so that the culprit stands out."""
        part = self._part(worker)
        verdict = part.verdict if part else verdict_of(worker)
        return label_of(verdict).style if verdict and not (part and part.is_held_up) else ""

    def _note(self, workers: list[Worker]) -> str:
        if parts := list(filter(None, map(self._part, workers))):
            return story_of(parts)
        verdict = verdict_of(workers[0])
        assert verdict
        verdict = as_of_now(verdict, self.view.state)
        return f"{label_of(verdict).word}: {verdict.headline or verdict.summary}"

    def _state(self, worker: Worker, width: int) -> Line:
        badge = badge_of(worker, self._part(worker))
        return [(f"{badge.glyph} {badge.word}", f"bold {badge.style}" if self._alarm(worker) else badge.style)]

    def _quiet(self, worker: Worker, width: int) -> Line:
        sample, part = worker.sample, self._part(worker)
        if sample is None or status_of(worker) not in ("working", "waiting", "suspect", "hang"):
            return []
        colour = badge_of(worker, part).style if worker.incident or part else ""
        quiet_s = 0.0 if has_moved_on(worker) and not colour else sample.quiet_s
        figure = f" {brief(quiet_s)}" if quiet_s >= 1 else ""
        if not sample.hang_after_s:
            return [(" free".ljust(width - 5), "faint"), (figure, "muted")]
        filled = bar(quiet_s / sample.hang_after_s, width - 6 - (len(figure) > 5), colour or "accent")
        return [(" ", ""), *filled, (figure, colour or "muted")]

    def _test(self, worker: Worker, width: int) -> Line:
        test, phase = test_of(worker), worker.sample.phase if worker.sample else ""
        if worker.ended and not worker.start.coordinator:
            count, playback = self.view.history.workers[worker.start.worker].finished_tests, self.view.playback
            return [] if playback and playback.loading else [(f"ran {plural(count, 'test')}", "faint")]
        if test is None:
            doing = {"collection": "collecting", "exit": "exiting"}.get(phase, "") * (status_of(worker) != "idle")
            return [(clean(worker.start.worker) if worker.start.coordinator else doing, "faint")]
        is_current = worker.sample and worker.sample.test == test
        tag = f" {clean(phase, 10)}" if is_current and phase != "call" and width > 20 else ""
        alarm = self._alarm(worker)
        return [*test_id(test, width - len(tag), alarm and f"bold {alarm}"), (tag, "violet")]

    def _time(self, worker: Worker, width: int) -> Line:
        age_s = time_in_test_s(worker, self.view.state.now)
        if age_s is None:
            return []
        usual_s = worker.running.usual_s if worker.running else None
        late = usual_s is not None and age_s > max(2 * usual_s, usual_s + 5)
        usual = f" ~{brief(max(usual_s, 1))}" if usual_s is not None and width > 5 else ""
        return [(f"{brief(age_s):>5}", "bold" if late else ""), (usual, "faint")]

    def _cpu(self, worker: Worker, width: int) -> Line:
        if worker.sample is None or worker.ended:
            return []
        past = [sample.cpu_pct for sample in self.view.history.workers[worker.start.worker].samples]
        busy = worker.sample.cpu_pct
        figure = f"{busy:4.0f}%" if busy < 999.5 else f"{busy / 100:4.0f}x"
        return [(sparkline(past, width - 5, max([100.0, *past])), "accent/80"), (figure, "" if busy >= 1 else "faint")]

    def _gpu(self, worker: Worker, width: int) -> Line:
        if worker.sample is None or worker.ended or not worker.sample.gpus:
            return [("-".rjust(width), "faint")]
        used, loads = worker.sample.gpus, self.view.history.loads
        count = min(max(width - 9, 1), len(loads))
        past = [mean(map(loads[at].busy_pct.get, used)) for at in range(-count, 0)] or [None]
        name = f"#{used[0]}" if len(used) == 1 else f"{len(used)}x"
        spark = " " + sparkline(past, width - 9) if width > 9 else ""
        return [(f"{name:>3}", "faint"), (spark, "teal/80"), (f"{percent(past[-1]):>5}", "" if past[-1] else "faint")]


def _urgency(worker: Worker) -> int:
    status, sample = status_of(worker), worker.sample
    if status in _URGENCY:
        return _URGENCY[status]
    if worker.ended or worker.start.coordinator:
        return 6 + worker.ended
    # Only a long silence moves a row, so that the table holds still.
    return 4 if status == "waiting" and sample and sample.quiet_s > max((sample.hang_after_s or 1e9) / 2, 10) else 5


def _name(worker: Worker, width: int) -> Line:
    if worker.start.coordinator:
        # A coordinator's name is long, so it goes in the test column.
        return [("-", "faint")]
    return [(clean(worker.start.worker, width), "faint" if worker.ended else "bold")]


def _memory(worker: Worker, width: int) -> Line:
    return [(brief_size(worker.sample.rss_bytes).rjust(width), "muted")] if worker.sample and not worker.ended else []


def _vram(worker: Worker, width: int) -> Line:
    held = worker.sample.vram_bytes if worker.sample and not worker.ended else None
    return [] if held is None else [(brief_size(held).rjust(width), "muted")]


def _wait(worker: Worker, width: int) -> Line:
    return [(f" {clean(worker.sample.wait)}", "muted")] if worker.sample and not worker.ended else []


def _top_frame(worker: Worker, width: int) -> Line:
    stack = worker.stack
    if stack is None or worker.ended or not test_of(worker) or stack.test != test_of(worker):
        return []
    frame = next((frame for frame in stack.frames if frame.file), None)
    name = clean(frame.function) if frame else ""
    return [(name if len(name) <= width else name.rpartition(".")[2], "muted")]
