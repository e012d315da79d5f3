"""This side's copy of one remote run: its recording, its evidence and the sinks that report on it."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from gputop_tests.engine.journal import Journal
from gputop_tests.model import events as ev
from gputop_tests.model.ports import Sink
from gputop_tests.model.text import plain
from gputop_tests.remote import wire
from gputop_tests.remote.stitch import Stitcher

MAX_EVIDENCE_FILES = 2000
_MAX_UNHOOKED = 64
_USUAL_NAME = re.compile(r"evidence/\d+-(?P<worker>[\w-]+?)-(?P<label>(?:test-)?[a-z]{1,20})\.txt", re.ASCII)


class Mirror(Journal):
    """The journal of a remote run. Every file is named on this side, so no path from the far side is ever used."""

    def __init__(self, folder: Path, readonly: bool) -> None:
        super().__init__(folder)
        # These sinks join at ``joined_at``: alerts go out for verdicts that still hold, not for an owner's history.
        self.alerts: list[Sink] = []
        self.joined_at = 0.0
        self._readonly = readonly
        self._stitcher = Stitcher(self.state)
        # Maps the far engine's start time and its name for an evidence file to our name for the copy.
        self._evidence: dict[tuple[float | None, str], str] = {}
        # By their times, the latest verdicts and timeouts' dumps that no hook has had yet.
        self.unhooked: dict[float, ev.Verdict | ev.Dump] = {}

    @property
    def saw_lasting_hang(self) -> bool:
        return any(isinstance(each.event, ev.Hang) and each.outcome != "cleared" for each in self.state.incidents)

    def take(self, event: ev.Event) -> None:
        for each in self._stitcher.take(self._localised(event)):
            if isinstance(each, ev.Verdict) or (isinstance(each, ev.Dump) and each.reason == "test-timeout"):
                self.unhooked = dict([*self.unhooked.items(), (each.time, each)][-_MAX_UNHOOKED:])
            if self.alerts and self.state.start and each.time >= self.joined_at:
                self._start_alerts(self.state.start)
            self.emit(each)

    def take_evidence(self, evidence: wire.Evidence) -> None:
        key = self._stitcher.origin, evidence.name[:200]
        if key not in self._evidence and len(self._evidence) >= MAX_EVIDENCE_FILES:
            self.warn_once("remote", f"Only the first {MAX_EVIDENCE_FILES} evidence files of a run are copied.")
            return
        name = self._evidence.get(key)
        if name is None:
            usual = _USUAL_NAME.fullmatch(key[1])
            name = self.recorder.evidence_name(*(usual.groups() if usual else ("remote", "evidence")))
        if self.recorder.save(name, plain(evidence.text[: wire.MAX_EVIDENCE_CHARACTERS])):
            self._evidence[key] = name

    def warn(self, kind: str, summary: str, worker: str | None = None) -> None:
        """Emit a notice, stamped with the run's own time because the two machines' clocks may differ."""
        self.call(lambda: self.emit(ev.Notice(time=self.state.now, kind=kind, summary=summary, worker=worker)))

    def _start_alerts(self, start: ev.RunStart) -> None:
        while self.alerts:
            self.sinks.append(sink := self.alerts.pop(0))
            for event in (start, *(incident.event for incident in self.state.open_incidents)):
                with self.guard(type(sink).__name__):
                    sink.handle(event, self.state)

    def _localised(self, event: ev.Event) -> ev.Event:
        if isinstance(event, ev.RunStart):
            out = str(self.recorder.folder or "")
            return replace(event, out=out, mode="attach", readonly=event.readonly or self._readonly)
        if isinstance(event, ev.Verdict | ev.Dump | ev.Kill | ev.Crash | ev.Slow) and event.evidence is not None:
            return replace(event, evidence=self._evidence.get((self._stitcher.origin, event.evidence[:200])))
        return event
