"""Shows a run through the monitor that owns it."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import replace

from gputop_tests import alerts
from gputop_tests.attach.control import OwnerLine
from gputop_tests.attach.ownership import Owner
from gputop_tests.engine.journal import Journal
from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command, Sink
from gputop_tests.model.settings import Settings
from gputop_tests.recording import layout
from gputop_tests.recording.reader import evidence_in
from gputop_tests.recording.writer import Recorder

# An owner sends a sample every second.
_SILENT_S = 5.0


class Viewer:
    """Passes the owner's events to our own sink. With ``settings.out`` it also keeps a copy of the recording."""

    def __init__(self, owner: Owner, line: OwnerLine, settings: Settings, sink: Sink) -> None:
        self._line = line
        self._settings = settings
        self._who = f"The run's monitor (pid {owner.pid})" if owner.pid else "The run's monitor"
        self.journal = Journal(None)
        self.journal.sinks.append(sink)
        self._owner_is_readonly = self._caught_up = False

    def run(self, leaving: threading.Event) -> None:
        """Take the owner's events until the run ends, the owner leaves, or ``leaving`` is set."""
        journal, heard_at, silent = self.journal, time.monotonic(), False
        while not leaving.is_set() and journal.state.end is None and (events := self._line.read(0.2)) is not None:
            heard_at = time.monotonic() if events else heard_at
            if silent != (time.monotonic() - heard_at > _SILENT_S):
                silent = not silent
                detail = f"{self._who} does not answer; it may be suspended." if silent else ""
                journal.emit(ev.Link(connected=not silent, detail=detail))
            for event in events:
                with journal.guard("the viewer"):
                    self._take(event)
            journal.serve(0)
        self._line.close()

    def send(self, command: Command) -> None:
        pauses = command.action == "dump" and not self._owner_is_readonly
        if self._settings.readonly and (pauses or command.action not in ("focus", "dump")):
            why = ", and a dump by the run's own monitor would pause the worker" if pauses else ""
            summary = f"Nothing was done to {command.worker or 'the run'}: this monitor is read-only{why}."
            self.journal.warn("refused", summary, command.worker)
        else:
            self._line.send(command)

    def _take(self, event: ev.Event) -> None:
        if isinstance(event, ev.Link):
            self._catch_up()
            return
        if isinstance(event, ev.RunStart):
            self._owner_is_readonly = event.readonly
            event = replace(event, readonly=event.readonly or self._settings.readonly)
            out = self._settings.out
            if out and os.path.realpath(out) != os.path.realpath(event.out or os.devnull):
                self.journal.recorder = Recorder(out, lambda summary: self.journal.warn("recording", summary))
        if name := getattr(event, "evidence", None):
            self._copy_evidence(name)
        self.journal.emit(event)

    def _catch_up(self) -> None:
        """Start the reporters once the owner has sent the past, so that only verdicts that still hold raise alerts."""
        journal, state, settings = self.journal, self.journal.state, self._settings
        if self._caught_up or state.start is None:
            return
        self._caught_up = True
        for sink in alerts.build(settings, journal.warn):
            for event in (state.start, *(incident.event for incident in state.open_incidents)):
                sink.handle(event, state)
            journal.sinks.append(sink)
        if settings.headless or settings.ends_tests or settings.hang_hook or settings.log:
            journal.warn("viewer", f"{self._who} came first. This one shows its state, and its options are what count.")

    def _copy_evidence(self, name: str) -> None:
        start, recorder = self.journal.state.start, self.journal.recorder
        is_wanted = recorder.folder and name == f"{layout.EVIDENCE}/{os.path.basename(name)}"
        if start and is_wanted and (text := evidence_in(start.out, name)) is not None:
            recorder.save(name, text)
