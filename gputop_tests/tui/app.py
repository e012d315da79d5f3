"""The app: it keeps every feed flowing, and chooses between the list of runs and one run's screen."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from rich.color import ColorSystem
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.filter import LineFilter
from textual.screen import Screen

from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command, Feed
from gputop_tests.tui.base_screen import BaseScreen
from gputop_tests.tui.dialogs import Dialog, QuitDialog
from gputop_tests.tui.filters import AsciiOnly, Colourless, alert_sequence, lacks_unicode
from gputop_tests.tui.follower import Follower
from gputop_tests.tui.replay import RecordingFeed, Replay
from gputop_tests.tui.run_screen import RunScreen
from gputop_tests.tui.runs_screen import RunsScreen
from gputop_tests.widgets.palette import DARK, LIGHT

_POLL_S = 0.2


class MonitorApp(App[None]):
    TITLE = "gputop-tests"
    CSS_PATH = "app.tcss"
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", show=False)]

    def __init__(self, feeds: Callable[[], Sequence[Feed]], *, owns_run: bool = False, waiting: str = "") -> None:
        super().__init__()
        self.owns_run = owns_run
        self.must_close: Callable[[], bool] = lambda: False
        self.crash: Exception | None = None
        self.runs: list[Follower] = []
        self._feeds = feeds
        self._waiting = waiting
        self._listed_at = self._drawn_at = float("-inf")
        self._undrawn = self._hurrying = self._had_runs = False
        self._line_filters: list[LineFilter] = [Colourless()] if self.no_color else []
        self._line_filters += [AsciiOnly()] if lacks_unicode() else []
        if self.console.color_system == "standard" and os.environ.get("TERM", "").startswith(
            ("xterm", "screen", "tmux")
        ):
            # Docker and tmux set such a TERM on terminals that have 256 colours, and our tints need more than 16.
            self.console._color_system = ColorSystem.EIGHT_BIT
        self.animation_level = "none"
        for name, theme in self.available_themes.items():
            # ANSI themes leave their colours to the terminal, so we could not blend them.
            if theme.ansi:
                self.unregister_theme(name)
        self.register_theme(DARK)
        self.register_theme(LIGHT)
        usual = LIGHT if os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15") else DARK
        chosen = os.environ.get("TEXTUAL_THEME", "")
        self.theme = chosen if chosen in self.available_themes else usual.name

    def get_default_screen(self) -> Screen[Any]:
        return RunsScreen(lambda: self.runs, self._waiting)

    def get_line_filters(self) -> Sequence[LineFilter]:
        return self._line_filters

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        if isinstance(screen, BaseScreen):
            yield from screen.commands()
        yield SystemCommand("Theme", "Choose among all the themes", self.action_change_theme)

    def on_mount(self) -> None:
        self.tick()
        self.set_interval(_POLL_S, self.tick)

    def tick(self) -> None:
        if self.must_close():
            self.exit()
            return
        now = time.monotonic()
        if now - self._listed_at >= 1:
            self._listed_at = now
            self.look_for_feeds()
        shown = next((screen for screen in reversed(self.screen_stack) if isinstance(screen, BaseScreen)), None)
        pressing = False
        for run in self.runs:
            news = run.pump()
            self._undrawn |= news.changed
            is_shown = isinstance(shown, RunScreen) and shown.run is run
            pressing |= news.pressing and (is_shown or bool(news.notable))
            self._ring(news.notable)
            if isinstance(shown, RunScreen) and is_shown:
                shown.tell(news.notable)
        is_first_run, self._had_runs = len(self.runs) == 1 and not self._had_runs, bool(self.runs)
        if self.owns_run and self.runs and all(run.view.state.end for run in self.runs):
            self.exit()
        elif is_first_run:
            while len(self.screen_stack) > 1:
                self.pop_screen()
            self.push_screen(RunScreen(self.runs[0], lambda: self.runs, self.owns_run))
        elif shown and (pressing or (self._undrawn and now - self._drawn_at >= shown.redraw_every_s)):
            self._undrawn, self._drawn_at = False, now
            shown.action_redraw()
        # Hurry through a backlog only once the screen is laid out, so that the first picture is not delayed.
        is_built = (isinstance(shown, RunScreen) and bool(shown.page.size)) or len(self.runs) > 1
        if is_built and not self._hurrying and any(run.is_behind for run in self.runs):
            self._hurrying = True
            self.set_timer(0.002, self._hurry)

    async def run_action(self, *arguments: Any, **options: Any) -> bool:
        """Redraw after every key and click, so that an action need only change state."""
        screen = self.screen
        handled = await super().run_action(*arguments, **options)
        if handled and screen is self.screen and isinstance(screen, BaseScreen | Dialog):
            screen.action_redraw()
        return handled

    async def action_quit(self) -> None:
        live = [run for run in self.runs if run.view.state.end is None]
        if not (self.owns_run and live):
            self.exit()
        elif not isinstance(self.screen, QuitDialog):
            self.push_screen(QuitDialog(), lambda answer: self._quit_with(answer, live))

    def action_toggle_theme(self) -> None:
        self.theme = (LIGHT if self.current_theme.dark else DARK).name

    def _hurry(self) -> None:
        self._hurrying = False
        self.tick()

    def _quit_with(self, answer: str | None, live: list[Follower]) -> None:
        if answer == "stop":
            for run in live:
                run.feed.send(Command("interrupt"))
        if answer:
            self.exit()

    def look_for_feeds(self) -> None:
        known = {id(run.feed): run for run in self.runs}
        feeds = self._feeds()
        self._undrawn |= [id(feed) for feed in feeds] != list(known)
        self.runs = [
            known.get(id(feed)) or (Replay(feed) if isinstance(feed, RecordingFeed) else Follower(feed))
            for feed in feeds
        ]

    def _ring(self, notable: list[ev.Event]) -> None:
        alarming = [event for event in notable if isinstance(event, ev.Verdict | ev.Crash)]
        if alarming and self._driver and not self.is_headless:
            self._driver.write(alert_sequence(max(alarming, key=lambda event: isinstance(event, ev.Hang))))

    def _handle_exception(self, error: Exception) -> None:
        """Keep the error for the caller. Textual would print it with every local variable."""
        self.crash = self._exception = self.crash or error
        self._exception_event.set()
        self.panic()
