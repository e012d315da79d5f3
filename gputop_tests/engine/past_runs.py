"""Brings the project's history into a run, and adds the run to it. The history never fails or holds up the run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING

from gputop_tests.engine.environment import EnvironmentRecorder
from gputop_tests.engine.journal import Journal
from gputop_tests.engine.run import PastRuns
from gputop_tests.model import events as ev
from gputop_tests.model.results import PastTimes
from gputop_tests.model.stacks import Frame
from gputop_tests.model.state import RunState
from gputop_tests.recording import home
from gputop_tests.recording.history import changes
from gputop_tests.recording.history.summary import LiveSummary, summarise
from gputop_tests.sources.proc import side_threads

if TYPE_CHECKING:
    from gputop_tests.recording.history.index import History

MAX_CHANGES = 8
_OPEN_PATIENCE_S, _LOOK_PATIENCE_S, _CLOSE_PATIENCE_S = 0.2, 0.3, 4.0


class ProjectPastRuns(PastRuns):
    """Answers from the project's history, and is also a sink that records the run's environment.

    ``folder`` is the project's .gputop/. With ``named_by_user``, the recording is never pruned.
    """

    def __init__(self, folder: Path, journal: Journal, named_by_user: bool) -> None:
        self._folder = folder
        self._journal = journal
        self._environment = EnvironmentRecorder(journal)
        self._history: History | None = None
        self._live = LiveSummary(journal.state)
        recording = journal.recorder.folder
        self._held = home.hold(recording, not named_by_user and recording.parent == folder) if recording else None
        self._opening = self._in_background(self._open) if os.path.isdir(folder) else None

    def times(self, test: str) -> PastTimes:
        if self._opening:
            self._opening.join(0 if self._history else _OPEN_PATIENCE_S)
            self._opening = None
        return self._history.times(test) if self._history else PastTimes()

    def changes(self, test: str, state: RunState) -> tuple[str, ...]:
        # The engine's thread goes on changing the state, so it is copied in single steps.
        workers = [each for each in list(state.workers.values()) if (running := each.running) and running.test == test]
        # This also puts the stuck worker's libraries into the recording.
        facts = self._environment.facts([worker.start.pid for worker in workers], _LOOK_PATIENCE_S)
        past = self._history.last_pass(test) if self._history else None
        if past is None:
            return ()
        if "drivers" in state.environment:
            facts["drivers"] = dict(state.environment["drivers"])
        lines = [str(change) for change in changes.compare(past.environment, facts)]
        if len(lines) > MAX_CHANGES:
            lines[MAX_CHANGES - 1 :] = [f"{len(lines) - MAX_CHANGES + 1} more; 'gputop-tests diff' lists them"]
        if not lines and "packages" in past.environment and "packages" in facts:
            return ("no recorded version or setting",)
        return tuple(lines)

    def precedent(self, test: str, place: Frame | None, state: RunState) -> str | None:
        if self._history is None:
            return None
        from gputop_tests.recording.history import precedent

        return precedent.sentence(self._history, test, place)

    def handle(self, event: ev.Event, state: RunState) -> None:
        self._environment.handle(event, state)

    def close(self) -> None:
        self._journal.recorder.flush()
        if thread := self._in_background(self._finish):
            thread.join(_CLOSE_PATIENCE_S)
        if self._held is not None:
            os.close(self._held)

    def _open(self) -> None:
        from gputop_tests.recording.history import index

        self._history = index.History(self._folder)
        # Add recordings that the history lacks: those whose monitor was killed, and those that were copied here.
        if index.catch_up(self._folder):
            self._history = index.History(self._folder)

    def _finish(self) -> None:
        recording = self._journal.recorder.folder
        if self._history:
            self._history.close()
        state = self._journal.state
        if recording and (state.finished_tests or state.incidents):
            from gputop_tests.recording.history import index

            index.add(self._folder, [recording], self._live.summarise if state.end else summarise)
        home.prune(self._folder)

    def _in_background(self, work: Callable[[], None]) -> Thread | None:
        def guarded() -> None:
            # Some builds of Python have no sqlite3.
            with self._journal.guard("the history"), contextlib.suppress(ImportError):
                work()

        return side_threads.start("history", guarded)
