"""The screen for one run: its pages, the strips above and below them, and the keys that dump and kill."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command
from gputop_tests.model.text import one_line
from gputop_tests.tui.base_screen import BaseScreen
from gputop_tests.tui.dialogs import KillDialog
from gputop_tests.tui.follower import Follower
from gputop_tests.tui.keys import key
from gputop_tests.tui.pages import DiagnosisPage, EventsPage, FailuresPage, OutputPage, OverviewPage, Page, TimelinePage
from gputop_tests.tui.prompt import Prompt
from gputop_tests.tui.replay import Replay
from gputop_tests.tui.selection import Selection
from gputop_tests.widgets.canvas import Canvas
from gputop_tests.widgets.footer import KeyBar, Scrubber
from gputop_tests.widgets.health import FAILED, health_of
from gputop_tests.widgets.jobs import is_in_job, to_blame
from gputop_tests.widgets.labels import status_of, test_of
from gputop_tests.widgets.output import OutputPager
from gputop_tests.widgets.summary import Banner, Notices, Progress, Tabs
from gputop_tests.widgets.view import stepped

_PAGES: dict[str, type[Page]] = {
    "overview": OverviewPage,
    "timeline": TimelinePage,
    "diagnosis": DiagnosisPage,
    "output": OutputPage,
    "failures": FailuresPage,
    "events": EventsPage,
}
_PAGE_KEYS = ("1", "2,t", "3", "4,o", "5", "6,e")
# After a kill the selection moves on, so a second press this soon may be a slip.
_DOUBLE_PRESS_S = 1.5


class RunScreen(BaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("d", "dump", "dump", "Dump the worker's stacks and save the evidence"),
        key("k,f9", "kill", "kill", "Kill the worker"),
        key("colon", "debug", "type", "Type to the debugger"),
        key("i", "incident(1)", "incident", "Go to the next incident"),
        key("I", "incident(-1)"),
        key("space", "play", "play", "Play or pause"),
        key("right_square_bracket", "seek_by(0.01)", "seek", "Seek forwards", "[ ]"),
        key("left_square_bracket", "seek_by(-0.01)", command="Seek backwards"),
        key("right_curly_bracket", "seek_by(0.1)"),
        key("left_curly_bracket", "seek_by(-0.1)"),
        key("g", "seek_share(0)", command="Go to the start"),
        key("G", "seek_share(1)", command="Go to the end"),
        key("greater_than_sign", "speed(1)", "speed", "Play faster", "< >"),
        key("less_than_sign", "speed(-1)", command="Play slower"),
        key("escape", "back", "back", display="esc"),
        key("tab", "turn(1)"),
        key("shift+tab", "turn(-1)"),
        *(
            key(keys, f"show('{page}')", command=f"Show the {page}")
            for keys, page in zip(_PAGE_KEYS, _PAGES, strict=True)
        ),
    ]

    def __init__(self, run: Follower, runs: Callable[[], Sequence[Follower]], owns_run: bool) -> None:
        super().__init__()
        self.run, self.view = run, run.view
        self._runs = runs
        self._owns_run = owns_run
        self._selection = Selection(run)
        self.prompt = Prompt(lambda: self._show_now(self._tabs.page))
        self._pages = {name: page(self.view, self.prompt) for name, page in _PAGES.items()}
        self._tabs = Tabs(self.view, list(_PAGES))
        self._progress, self._banner = Progress(self.view), Banner(self.view, owns_run)
        self._notices, self._scrubber, self._keys = Notices(self.view), Scrubber(self.view), KeyBar()
        self._killed_at = float("-inf")

    @property
    def page(self) -> Page:
        return self._pages[self._tabs.page]

    @property
    def redraw_every_s(self) -> float:
        if self._tabs.page == "output":
            return 0.15
        # A large table is left to the next sample.
        return 0.5 if len(self.view.state.workers) <= 8 else 1.3

    def compose(self) -> ComposeResult:
        yield from (self._tabs, self._progress, self._banner, self._notices, *self._pages.values())
        yield from (self._scrubber, self.prompt, self._keys)

    def on_mount(self) -> None:
        self._show_now("overview")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        view = self.view
        if self.prompt.display:
            return action in ("back", "redraw")
        match action:
            case "dump":
                return view.can_dump
            case "kill":
                return view.can_kill
            case "debug":
                workers = view.state.workers.values()
                return self._owns_run and view.is_live and any(status_of(each) == "debugger" for each in workers)
            case "incident":
                others = [name for name in self._selection.needy() if name != view.selected]
                return bool(view.history.timeline.marks if view.playback else others)
            case "play" | "seek_by" | "seek_share":
                return view.playback is not None
            case "speed":
                return bool(view.playback and view.playback.speed)
            case "back":
                return self._tabs.page != "overview" or self.page.is_narrowed or list(self._runs()) != [self.run]
        return True

    def action_redraw(self) -> None:
        if not self._keys.is_mounted:
            return
        self._selection.settle(follow=self._tabs.page == "overview")
        width, height = self.app.size
        troubled, is_overview = health_of(self.view).order < FAILED, self._tabs.page == "overview"
        notice_rows = 1 if not is_overview else 3 if height >= 34 else 2 - troubled
        if self._tabs.page == "events":
            self._notices.read_until = self.view.state.now
        detail_rows = self._banner.wanted_detail_rows(width) if is_overview and (troubled or height >= 28) else 0
        self._banner.is_padded = height >= 34
        heights = {
            self._progress: 2 if height >= 34 else 1,
            self._banner: 1 + detail_rows + 2 * self._banner.is_padded,
            self._notices: self._notices.wanted_height(width, notice_rows),
            self._scrubber: int(self.view.playback is not None),
        }
        for strip, rows in heights.items():
            strip.set_height(rows)
        self._tabs.others = [health_of(run.view) for run in self._runs() if run is not self.run]
        self.page.lay_out(width, height - sum(heights.values()) - 2)
        self._keys.display = not self.prompt.display
        for canvas in (self._tabs, *heights, *self.page.walk_children(Canvas), self._keys):
            canvas.redraw()

    def tell(self, notable: list[ev.Event]) -> None:
        """Announce each kill. A refused kill arrives as a warning about a worker, so show any that follows the key."""
        for event in notable:
            if isinstance(event, ev.Kill):
                worker = self.view.state.workers.get(event.worker)
                whom = "the job" if worker and is_in_job(worker) else event.worker
                done = "Interrupted the test on" if event.how == "interrupt" else "Killed"
                self.notify(one_line(f"{done} {whom}: {event.test or 'no test was running'}", 400), markup=False)
            elif isinstance(event, ev.Notice) and event.worker and time.monotonic() - self._killed_at < 10:
                self.notify(one_line(event.summary, 400), severity="warning", markup=False)

    def on_worker_opened(self) -> None:
        self._show_now("diagnosis")

    def action_show(self, name: str) -> None:
        if name != self._tabs.page:
            self._pages[name].enter()
        self._tabs.page = name
        for each, page in self._pages.items():
            page.display = each == name
        if not self.prompt.display:
            self.set_focus(self.page, scroll_visible=False)

    def action_turn(self, step: int) -> None:
        self.action_show(stepped(list(_PAGES), self._tabs.page, step, wrap=True))

    def action_back(self) -> None:
        if self.prompt.display:
            self.prompt.close()
        elif self.page.is_narrowed:
            self.page.widen()
        elif self._tabs.page != "overview":
            self.action_show("overview")
        else:
            self.action_runs()

    def action_runs(self) -> None:
        self.app.pop_screen()

    def action_dump(self) -> None:
        if worker := self.view.subject:
            self.view.choose(self.view.selected)
            self.view.dumping = worker.start.worker
            self.run.feed.send(Command("dump", worker.start.worker))
            self.page.enter()
            self.action_show("diagnosis")

    def action_kill(self) -> None:
        worker, start = self.view.subject, self.view.state.start
        if worker is None or start is None:
            return
        command = Command("kill", worker.start.worker, test_of(worker))
        deliberate = time.monotonic() - self._killed_at > _DOUBLE_PRESS_S
        if status_of(worker) == "hang" and start.mode == "run" and deliberate and not is_in_job(worker):
            self._kill(command)
        else:
            self.app.push_screen(KillDialog(worker), lambda answer: self._kill(command) if answer else None)

    def action_debug(self) -> None:
        self.action_show("output")
        self.query_one(OutputPager).action_scope("run")
        self.prompt.ask("debugger>", submit=lambda line: self.run.feed.send(Command("input", text=line + "\n")))

    def action_incident(self, step: int) -> None:
        if not isinstance(self.run, Replay):
            self._selection.step_needy(step)
        elif event := self.run.seek_incident(step):
            blamed = to_blame(event, self.view.state) if isinstance(event, ev.Verdict) else None
            self.view.choose(blamed or getattr(event, "worker", self.view.selected))
        self.page.enter()

    def action_play(self) -> None:
        self._replay.toggle_play()

    def action_speed(self, step: int) -> None:
        self._replay.change_speed(step)

    def action_seek_share(self, share: float) -> None:
        self._replay.seek_share(share)

    def action_seek_by(self, share: float) -> None:
        self._replay.seek(self.view.state.now + share * max(self._replay.length_s, 100))

    @property
    def _replay(self) -> Replay:
        assert isinstance(self.run, Replay)
        return self.run

    def _kill(self, command: Command) -> None:
        self._killed_at = time.monotonic()
        self.run.feed.send(command)
        self._show_now("overview")

    def _show_now(self, name: str) -> None:
        """Show a page from outside an action, where no redraw would follow."""
        self.action_show(name)
        self.action_redraw()
