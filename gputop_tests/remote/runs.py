"""The runs of one host, across all the connections to it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gputop_tests.engine.local_feed import LocalFeed
from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command, Feed, Sink
from gputop_tests.model.state import RunState
from gputop_tests.model.text import plural
from gputop_tests.remote import wire
from gputop_tests.remote.mirror import Mirror
from gputop_tests.sources.proc import side_threads

MAX_LIVE_RUNS = 64
KEEP_ENDED_RUNS = 5
# A run that the far side has not named this long after a reconnection has ended meanwhile.
FIND_AGAIN_S = 15.0

_NO_RUN = "No test run there yet. It will show when one starts."
_ENDED_UNSEEN = "The run ended while the connection was down."


class RemoteFeed(LocalFeed):
    """A feed that stands for its host until a run takes it over, so that a screen which is open stays useful."""

    def __init__(self, label: str) -> None:
        super().__init__(label, lambda _command: None)
        self.can_act = False

    def lead_to(self, send: Callable[[Command], None]) -> None:
        self._send = send
        self.can_act = True


@dataclass(frozen=True)
class Outlets:
    """Where a host's news goes."""

    # Makes a mirror, with its sinks, for a run that has just been found.
    new_mirror: Callable[[ev.RunStart], Mirror]
    # The sink for news of the host while it has no run. None when the TUI shows that news.
    console: Sink | None
    hook: Callable[[ev.Event, Callable[[str, str], None]], str] | None = None


@dataclass
class Run:
    identity: str
    mirror: Mirror
    feed: RemoteFeed
    # The far side's number for this run. None until the present connection has announced the run.
    number: int | None = None


class HostRuns:
    """Tracks one host's runs, on that host's thread. Other threads may read ``feeds`` and the counts."""

    def __init__(self, label: str, outlets: Outlets, send: Callable[[bytes], None]) -> None:
        self._label = label
        self._outlets = outlets
        self._send = send
        self.live: list[Run] = []
        self.feeds: Sequence[Feed] = ()
        self.found = 0
        self.saw_lasting_hang = False
        self._ended: list[Run] = []
        self._vacant = RemoteFeed(label)
        self._announced: dict[int, wire.RunInfo] = {}
        self._link = ev.Link(connected=False)
        self._connected_at = math.inf
        self._idle_detail = _NO_RUN
        self._warnings: list[str] = []
        self._hooks = threading.Semaphore(4)
        self._update_feeds()

    def connected(self) -> None:
        self._connected_at = time.monotonic()
        self.link(True)

    def disconnected(self, why: str, quietly: bool = False) -> None:
        self._connected_at, self._announced = math.inf, {}
        for run in self.live:
            run.number = None
        self.link(False, why, quietly)

    def link(self, connected: bool, detail: str = "", quietly: bool = False) -> None:
        if (connected, detail) == (self._link.connected, self._link.detail):
            return
        self._link = ev.Link(connected=connected, detail=detail)
        for run in self.live:
            run.mirror.emit(self._link)
        if self._outlets.console and not quietly and not self.live:
            self._outlets.console.handle(self._link, RunState())
        self._update_feeds()

    def warn(self, summary: str) -> None:
        """Show a warning once in each run, including the runs that are found later."""
        if summary not in self._warnings:
            self._warnings.append(summary)
            for run in self.live:
                run.mirror.warn("remote", summary)

    def take(self, message: wire.Message) -> None:
        """Act on one message from the far side. Raises BadLine if the message is malformed."""
        run = next((run for run in self.live if run.number == message.run), None)
        if message.kind == "run" and not run and len(self._announced) < MAX_LIVE_RUNS:
            self._announced[message.run] = message.read(wire.RunInfo)
        elif message.kind == "beat":
            self._count_unreadable(message.read(int))
        elif message.kind == "evidence" and run:
            run.mirror.take_evidence(message.read(wire.Evidence))
        elif message.kind == "hook":
            self._start_hook(message.read(float), message.run)
        elif message.kind == "event" and (event := codec.decode(message.body)):
            if isinstance(event, ev.RunStart) and message.run in self._announced:
                run = self._find(event, message.run)
            if run:
                run.mirror.take(event)
                if run.mirror.state.end:
                    self._retire(run)

    def tend(self) -> None:
        for run in list(self.live):
            run.mirror.serve(0)
            if run.number is None and time.monotonic() - self._connected_at > FIND_AGAIN_S:
                self.end_unseen(run)

    def end_unseen(self, run: Run) -> None:
        run.mirror.warn("remote", _ENDED_UNSEEN)
        run.mirror.serve(0)
        run.mirror.emit(ev.RunEnd(time=run.mirror.state.now, exit_code=None))
        self._retire(run)

    def close(self) -> None:
        for run in list(self.live):
            self._retire(run)
        if self._outlets.console:
            self._outlets.console.close()

    def _count_unreadable(self, count: int) -> None:
        detail = f"Other users have {plural(count, 'test run')} there; to see those, add --sudo." if count else _NO_RUN
        if detail != self._idle_detail:
            self._idle_detail = detail
            self._update_feeds()
            if count and self._outlets.console:
                self._outlets.console.handle(ev.Notice(kind="remote", summary=detail), RunState())

    def _find(self, start: ev.RunStart, number: int) -> Run | None:
        info = self._announced.pop(number)
        run = next((run for run in self.live if info.identity in (run.identity, run.identity.partition("@")[0])), None)
        if run is None and len(self.live) >= MAX_LIVE_RUNS:
            self.warn(f"Only {MAX_LIVE_RUNS} runs of one host are watched at a time.")
            return None
        if run is None:
            run = Run(info.identity, self._outlets.new_mirror(start), self._vacant)
            self._vacant = RemoteFeed(self._label)
            run.mirror.joined_at = info.joined_at
            run.feed.lead_to(partial(self._command, run))
            if not self._outlets.console:
                run.mirror.viewers.append(run.feed)
            run.mirror.emit(self._link)
            for summary in self._warnings:
                run.mirror.warn("remote", summary)
            self.live.append(run)
            self.found += 1
            self._update_feeds()
        run.number = number
        return run

    def _retire(self, run: Run) -> None:
        run.mirror.close()
        self.saw_lasting_hang |= run.mirror.saw_lasting_hang
        self._ended = [*self._ended, run][-KEEP_ENDED_RUNS:]
        self.live.remove(run)
        self._update_feeds()

    def _command(self, run: Run, command: Command) -> None:
        """Send a command from the TUI's thread.

        Nothing is queued while the link is down, because the user chose the command from a state that is out of date.
        """
        if (number := run.number) is not None and self._link.connected:
            self._send(wire.pack("command", command, number))
        elif command.action != "focus":
            run.mirror.warn("refused", f"Nothing was done: there is no connection to {self._label}.", command.worker)

    def _start_hook(self, event_time: float, number: int) -> None:
        """Run the hang hook on a thread, and send its output back to the far side.

        The hook gets the event as it was recorded here, so it runs only for a verdict that was reported.
        """
        hook, send = self._outlets.hook, self._send

        def work(verdict: ev.Event, mirror: Mirror) -> None:
            assert hook
            with self._hooks, mirror.guard("the hook"):
                send(wire.pack("hooked", hook(verdict, mirror.warn)[: wire.MAX_HOOK_CHARACTERS], number))

        for run in self.live if hook else ():
            verdict = run.mirror.unhooked.pop(event_time, None)
            if verdict and side_threads.start("hook", partial(work, verdict, run.mirror)):
                return
        send(wire.pack("hooked", "", number))

    def _update_feeds(self) -> None:
        """Show the state of the link on the host's own feed, and rebuild ``feeds``."""
        is_up = self._link.connected
        if not self._outlets.console:
            self._vacant.poll()
            self._vacant.handle(ev.Link(connected=True, detail=self._idle_detail) if is_up else self._link, RunState())
        shows_host = not self.live and not (self._ended and is_up)
        self.feeds = (*(run.feed for run in (*self._ended, *self.live)), *[self._vacant] * shows_host)
