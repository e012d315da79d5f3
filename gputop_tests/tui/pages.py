"""The pages of a run's screen: each lays out some widgets and has its own keys."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from textual.binding import BindingType
from textual.containers import Horizontal
from textual.widget import Widget

from gputop_tests.model.text import natural
from gputop_tests.recording.writer import open_private
from gputop_tests.tui.keys import FAR, key, moving
from gputop_tests.tui.prompt import Prompt
from gputop_tests.widgets.canvas import Panel
from gputop_tests.widgets.diagnosis import Stacks, VerdictPanel, diagnosis_text
from gputop_tests.widgets.entries import EntryDetail, EntryList, events_of, failures_of
from gputop_tests.widgets.gpus import GpuPanel
from gputop_tests.widgets.output import SCOPES, OutputPager, OutputTail
from gputop_tests.widgets.stacks import StackPanel
from gputop_tests.widgets.timeline import Largest, Predecessors, Slowest, TimelinePanel
from gputop_tests.widgets.view import View, stepped
from gputop_tests.widgets.workers import SORTS, WorkerTable

SHARING = [key("c", "copy", "copy", "Copy this text"), key("s", "save", "save", "Save this text to a file")]
SWITCHING = [key("left", "worker(-1)", "worker", display="←→"), key("right", "worker(1)")]


class Page(Widget, can_focus=True):
    # What ``text`` is called in the name of a saved file.
    NOUN = ""
    # The panel that the arrow keys move in, unless the page overrides ``action_move``.
    main: Panel

    def __init__(self, view: View, prompt: Prompt) -> None:
        self.view, self.prompt = view, prompt
        super().__init__(*self.build())

    def build(self) -> Sequence[Widget]:
        raise NotImplementedError

    def lay_out(self, width: int, height: int) -> None:
        """Divide the space among the page's widgets. This is called before every redraw."""

    def enter(self) -> None:
        """Called when the page is about to be shown, or when the selected worker has changed."""

    @property
    def is_narrowed(self) -> bool:
        """Whether a filter, a search or a pause is in force, which Escape undoes by calling ``widen``."""
        return False

    def widen(self) -> None:
        raise NotImplementedError

    def text(self) -> str:
        raise NotImplementedError

    def action_move(self, step: int) -> None:
        self.main.action_move(step)

    def action_page(self, step: int) -> None:
        self.action_move(step * max(self.size.height - 4, 1))

    def action_worker(self, step: int) -> None:
        if names := sorted(self.view.state.workers, key=natural):
            self.view.choose(stepped(names, self.view.selected, step, wrap=True))
            self.enter()

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(self.text())
        self.notify("Copied, if this terminal lets programs set the clipboard.", timeout=3)

    def action_save(self) -> None:
        names = (f"gputop-{self.NOUN}-{number}.txt" for number in itertools.count(1))
        name = next(name for name in names if not os.path.lexists(name))
        try:
            with open(open_private(Path(name), os.O_EXCL), "w", encoding="utf-8") as file:
                file.write(self.text())
        except OSError as error:
            self.notify(f"Cannot write {name} in this folder: {error.strerror}.", severity="error", markup=False)
        else:
            self.notify(f"Saved as {name}", markup=False)


class OverviewPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "screen.show('diagnosis')", "diagnosis", display="enter"),
        *moving("select"),
        key("slash", "filter", "filter", "Filter the workers"),
        key("full_stop", "sort", "sort", "Sort the workers by the next column"),
    ]

    def build(self) -> Sequence[Widget]:
        self.main = self.table = WorkerTable(self.view)
        self._gpus, self._timeline = GpuPanel(self.view), TimelinePanel(self.view, compact=True)
        return (self._gpus, self.table, self._timeline, Horizontal(StackPanel(self.view), OutputTail(self.view)))

    def lay_out(self, width: int, height: int) -> None:
        details = 0 if height < 15 else max(height // 5, 6)
        gpus = self._gpus.wanted_height(width, max(height // 5 + (height >= 26), 4)) if height >= 10 else 0
        wanted = self.table.wanted_height(height - gpus - details)
        table = max(min(wanted, height - gpus - details), 0) if details else max(height - gpus, 0)
        spare, lanes = height - gpus - table - max(details, 7), len(self._timeline.lanes())
        airy = 2 * lanes + 2
        self._gpus.set_height(gpus)
        self.table.set_height(table)
        self._timeline.set_height(0 if not lanes or spare < lanes + 3 else airy if spare >= airy + 3 else lanes + 3)

    @property
    def is_narrowed(self) -> bool:
        return bool(self.table.filter)

    def widen(self) -> None:
        self._filter("")

    def action_page(self, step: int) -> None:
        self.action_move(step * max(self.table.size.height - 4, 1))

    def action_sort(self) -> None:
        self.table.sort = stepped(SORTS, self.table.sort, 1, wrap=True)

    def action_filter(self) -> None:
        self.prompt.ask("filter", change=self._filter)

    def _filter(self, text: str) -> None:
        self.table.filter = text
        if text:
            self.action_move(0)


class TimelinePage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        *moving("lane"),
        key("left", "test(-1)", "test", display="←→"),
        key("right", "test(1)"),
        key("plus,equals_sign", "zoom(2)", "zoom", "Zoom in", "+ -"),
        key("minus", "zoom(0.5)", command="Zoom out"),
        key("enter", "seek", "seek here", display="enter"),
    ]

    def build(self) -> Sequence[Widget]:
        self.main = self._timeline = TimelinePanel(self.view)
        self._slowest, self._largest = Slowest(self.view), Largest(self.view)
        return (self._timeline, Horizontal(Predecessors(self._timeline), self._slowest, self._largest))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "seek" or self.view.playback is not None

    def lay_out(self, width: int, height: int) -> None:
        timeline = self._timeline
        timeline.set_height(timeline.wanted_height(max(height - max(height // 4, 6), 6)))
        self._largest.display = width >= 110 and bool(self.view.history.timeline.largest)
        self._slowest.display = width >= (160 if self._largest.display else 110)
        # Dump and kill must act on the lane under the cursor, and on no other worker.
        if timeline.lane_name not in (None, self.view.selected):
            self.view.choose(timeline.lane_name)
        if timeline.lane_name in self.view.state.workers:
            timeline.lane_name = None

    def enter(self) -> None:
        self._timeline.lane_name = self._timeline.cursor_at = None

    def action_test(self, step: int) -> None:
        self._timeline.step_test(step)

    def action_zoom(self, factor: float) -> None:
        self._timeline.zoom(factor)

    async def action_seek(self) -> None:
        whole, chosen = self.view.history.timeline, self._timeline.chosen()
        if chosen and chosen[0].spans and whole.start is not None:
            span = chosen[0].spans[chosen[1]]
            middle = (span.start + (span.end or whole.end)) / 2
            await self.run_action(f"screen.seek_share({(middle - whole.start) / max(whole.end - whole.start, 1e-3)})")


class DiagnosisPage(Page):
    NOUN = "diagnosis"
    BINDINGS: ClassVar[list[BindingType]] = [*SHARING, *moving("scroll"), *SWITCHING]

    def build(self) -> Sequence[Widget]:
        self._explanation, self._stacks = VerdictPanel(self.view), Stacks(self.view)
        return (Horizontal(self._explanation, self._stacks),)

    def lay_out(self, width: int, height: int) -> None:
        self._explanation.alone = width < 110
        self._stacks.display = not self._explanation.alone

    def enter(self) -> None:
        self._explanation.first = self._stacks.first = 0

    def text(self) -> str:
        return diagnosis_text(self.view)

    def action_move(self, step: int) -> None:
        self._explanation.action_move(step)
        self._stacks.action_move(step)


class OutputPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("a", "source", "source", "Show the next source of output"),
        key("f", "follow", "follow/pause", "Follow or pause the output"),
        key("slash", "search", "search", "Search the output"),
        key("n", "match(-1)", "match", display="n N"),
        key("N", "match(1)"),
        *moving(),
        *SWITCHING,
    ]

    def build(self) -> Sequence[Widget]:
        self._pager = OutputPager(self.view)
        return (self._pager,)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "match" or self._pager.has_matches

    def enter(self) -> None:
        past = self.view.history.workers.get(self.view.selected or "")
        self._pager.action_scope("worker" if self.has_focus or (past and len(past.output)) else "run")

    @property
    def is_narrowed(self) -> bool:
        return not self._pager.is_following

    def widen(self) -> None:
        self._pager.follow()

    def action_move(self, step: int) -> None:
        if step == FAR:
            self._pager.follow()
        else:
            self._pager.action_move(step)

    def action_source(self) -> None:
        self._pager.action_scope(stepped(SCOPES, self._pager.scope, 1, wrap=True))

    def action_follow(self) -> None:
        if self._pager.is_following:
            self._pager.pause()
        else:
            self._pager.follow()

    def action_search(self) -> None:
        self.prompt.ask("search", change=self._pager.search)

    def action_match(self, step: int) -> None:
        self._pager.step_match(step)


class EntriesPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        *moving("select"),
        key("left", "page(-1)", "scroll", display="pgup pgdn"),
        key("right", "page(1)"),
        *SHARING,
    ]

    def build_for(self, entries: EntryList) -> Sequence[Widget]:
        self.main = self._list = entries
        self._detail = EntryDetail(entries)
        return (entries, self._detail)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self._list.chosen() is not None

    def lay_out(self, width: int, height: int) -> None:
        self._list.set_height(min(max(len(self._list.entries()), 1), max(height // 4, 3)) + 2)

    def enter(self) -> None:
        self._list.reset()

    def text(self) -> str:
        return self._detail.text()

    def action_page(self, step: int) -> None:
        self._detail.action_move(step * max(self._detail.size.height - 4, 1))


class FailuresPage(EntriesPage):
    NOUN = "failure"

    def build(self) -> Sequence[Widget]:
        return self.build_for(EntryList(self.view, "Failures", failures_of, "No test has failed."))


class EventsPage(EntriesPage):
    NOUN = "event"

    def build(self) -> Sequence[Widget]:
        return self.build_for(EntryList(self.view, "Events", events_of, "Nothing has happened."))
