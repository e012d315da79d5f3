"""Watches one run that someone else started, either as its owner or through the monitor that owns it."""

from __future__ import annotations

import contextlib
import shlex
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from gputop_tests.attach import control, ownership
from gputop_tests.attach.control import OwnerLine
from gputop_tests.attach.target import Attached
from gputop_tests.attach.viewer import Viewer
from gputop_tests.engine import wiring
from gputop_tests.engine.incidents import Hook
from gputop_tests.engine.journal import Journal
from gputop_tests.engine.local_feed import LocalFeed
from gputop_tests.engine.monitor import Monitor
from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command, Sink
from gputop_tests.model.settings import Settings
from gputop_tests.model.state import RunState
from gputop_tests.model.text import one_line
from gputop_tests.probe import protocol
from gputop_tests.recording.masking import masked_command
from gputop_tests.sources.host import discovery
from gputop_tests.sources.proc import side_threads
from gputop_tests.sources.proc.live_environment import initial_environment

# ``run`` starts its command first, and claims it a moment later.
_OWNER_EXPECTED_S = 10.0
_RUNNER_EXPECTED_S = _LINGER_S = 3.0
# After this many failed attempts in a row to join the owner or to claim the run, we watch the run by ourselves.
_MAX_REBUFFS = 3

NewConsole = Callable[[discovery.Found], Sink]


def _has_hang(state: RunState, *outcomes: str) -> bool:
    return any(isinstance(each.event, ev.Hang) and each.outcome in outcomes for each in state.incidents)


class AttachedRun:
    """The feed of one run. If the run's owner leaves, this monitor takes over, and events begin with a new RunStart.

    ``folder`` holds the recording while we own the run. With ``new_console``, events go to a console and not to
    ``poll``.
    """

    can_act = True

    def __init__(
        self,
        run: discovery.Found,
        settings: Settings,
        folder: Path,
        hook: Hook | None = None,
        new_console: NewConsole | None = None,
        warning: str = "",
    ) -> None:
        self.run = run
        self.label = one_line(shlex.join(masked_command(run.command)), 200)
        self.state = RunState()
        self.folder = folder
        # Under an earlier owner, a hang was killed or ended with its worker.
        self._lost_a_test = False
        # An error of ours that ended the watching.
        self.failure: Exception | None = None
        self._settings = settings
        self._hook = hook
        self._new_console = new_console
        self._warnings = [warning] if warning else []
        self._feed = LocalFeed(self.label, self.send)
        self._engine: Monitor | Viewer | None = None
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_over(self) -> bool:
        return not self._thread.is_alive()

    @property
    def saw_lasting_hang(self) -> bool:
        return self._lost_a_test or _has_hang(self.state, "open", "killed", "ended")

    def poll(self) -> Sequence[ev.Event]:
        return self._feed.poll()

    def send(self, command: Command) -> None:
        if engine := self._engine:
            engine.send(command)

    def leave(self) -> None:
        self._leaving.set()
        if isinstance(engine := self._engine, Monitor):
            engine.leave()

    def close(self) -> None:
        self.leave()
        self._thread.join(8.0)

    def _watch(self) -> None:
        rebuffs = 0
        try:
            while not self._leaving.is_set() and (self.state.end is None or self._outlives_its_end()):
                self._lost_a_test |= _has_hang(self.state, "killed", "ended")
                owner = ownership.find_owner(self.run.pid)
                if owner and owner.connection and rebuffs < _MAX_REBUFFS:
                    rebuffs = 0 if self._view(owner, owner.connection) else rebuffs + 1
                elif owner or self._settings.readonly:
                    self._own(None, owner)
                elif self._expects_owner():
                    self._leaving.wait(0.2)
                elif (listener := ownership.claim(self.run.pid)) or rebuffs >= _MAX_REBUFFS:
                    self._own(listener, None)
                else:
                    # Another monitor was quicker, or an impostor holds the name.
                    rebuffs += 1
        except Exception as error:
            self.failure = error
            summary = f"gputop-tests hit a bug of its own ({error!r}) and stopped watching. The run is not affected."
            with contextlib.closing(self._new_sink()) as sink:
                sink.handle(ev.Notice(kind="internal-error", summary=summary), self.state)
        self._engine = None

    def _outlives_its_end(self) -> bool:
        """Whether the run is still going after its owner has reported its end.

        The owner may have watched just one step of a wrapper. ``run`` itself takes a moment to exit, and does not
        count.
        """
        give_up_at = time.monotonic() + _LINGER_S
        while isinstance(self._engine, Viewer) and self.run.is_alive() and not self._leaving.wait(0.1):
            if time.monotonic() > give_up_at:
                return not discovery.is_monitor(self.run.command)
        return False

    def _new_sink(self) -> Sink:
        return self._new_console(self.run) if self._new_console else self._feed

    def _view(self, owner: ownership.Owner, connection: socket.socket) -> bool:
        """Show the run through its owner until that ends. Return False if the owner never sent the run's start."""
        line = OwnerLine(connection, attended=not self._settings.headless)
        self._engine = viewer = Viewer(owner, line, self._settings, self._new_sink())
        self.state = viewer.journal.state
        viewer.run(self._leaving)
        if self.state.start and self.state.end is None and not self.run.is_alive():
            viewer.journal.emit(ev.RunEnd(exit_code=None))
        viewer.journal.close()
        return self.state.start is not None

    def _own(self, listener: socket.socket | None, other: ownership.Owner | None) -> None:
        """Watch the run with an engine of our own.

        Beside ``other``, an owner that cannot be joined, it is read-only.
        """
        settings = self._settings
        if other:
            if other.connection:
                other.connection.close()
            settings = settings.without_budgets()._replace(readonly=True)
            self._warnings.append(
                f"This run has a monitor{f' (pid {other.pid})' if other.pid else ''} that cannot be joined: it is "
                "another user's, inside a container or not answering. Watching read-only beside it."
            )
        journal = Journal(self.folder)
        (journal.sinks if settings.headless else journal.viewers).append(self._new_sink())
        target = Attached(self.run, settings.log, {str(self.folder.absolute())})
        monitor = wiring.new_monitor(target, settings, journal, [target.logs], self._hook)
        if listener:
            control.serve(target, journal, monitor.send, listener)
        self._engine, self.state = monitor, journal.state
        while self._warnings:
            journal.warn("attach", self._warnings.pop(0))
        journal.call_later(_RUNNER_EXPECTED_S, lambda: self._doubt_runner(journal))
        if self._leaving.is_set():
            monitor.leave()
        try:
            monitor.run()
        finally:
            journal.close()

    def _doubt_runner(self, journal: Journal) -> None:
        """Warn if no test runner is recognised in the process tree, since it may not be a test run at all."""

        def look() -> None:
            if not discovery.has_runner(self.run) and self.run.is_alive():
                summary = (
                    f"No test runner was recognised in pid {self.run.pid} or its children, so this may be no test run. "
                    "It is watched as one command, with no test names."
                )
                journal.warn("no-runner", summary)

        if all(worker.start.runner == "command" for worker in journal.state.workers.values()):
            side_threads.start("discovery", look)

    def _expects_owner(self) -> bool:
        """Whether ``run`` has only just started this command, and so is about to claim it."""
        if self.state.start is None and time.time() - self.run.started < _OWNER_EXPECTED_S:
            if discovery.is_monitor(self.run.command):
                return True
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                monitor = int(initial_environment(self.run.pid).get(protocol.MONITOR_VARIABLE, ""))
                above = {parent.pid for parent in self.run.handle.parents()}
                return monitor in above - discovery.our_line()
        return False
