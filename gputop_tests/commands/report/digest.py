"""Reads a recording once and keeps what a report shows."""

from __future__ import annotations

import bisect
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

from gputop_tests.alerts import wording
from gputop_tests.model import events as ev
from gputop_tests.model.errors import UserError
from gputop_tests.model.gpus import IDLE_BELOW_PCT, Gpu
from gputop_tests.model.results import MAX_SAMPLE_GAP_S, SKIPPED, UNFINISHED, Attempt, Incident, Mean, Use
from gputop_tests.model.stacks import StackGroup
from gputop_tests.model.text import clock, plural, shorten
from gputop_tests.model.timeline import Timeline
from gputop_tests.recording import layout
from gputop_tests.recording.reader import Recording

MAX_SLOWEST, MAX_FAILURES, MAX_EARLIER_TESTS = 15, 100, 5
MAX_FAILURE_CHARS = 12_000
_MAX_BYTES = 2**60


@dataclass
class Story:
    """An incident, with what the rest of the recording adds to it."""

    incident: Incident
    usual: str
    # The tests that its worker ran just before, oldest first.
    earlier: tuple[str, ...]
    stacks: tuple[StackGroup, ...] = ()


@dataclass
class GpuRecord:
    gpu: Gpu
    busy_pct: Mean = field(default_factory=Mean)
    idle_s: float = 0.0
    peak_vram: int | None = None


class Digest:
    def __init__(self, folder: Path, name: str = "") -> None:
        self.recording = Recording(folder, (layout.EVENTS, layout.SAMPLES))
        self.name = name or str(self.recording.folder)
        self.timeline = Timeline()
        self.state = self.timeline.state
        self.state.on_result = self._count
        self.stories: deque[Story] = deque(maxlen=self.state.incidents.maxlen)
        # What each worker was doing when the run was cancelled, or when a person asked.
        self.dumps: deque[ev.Dump] = deque(maxlen=200)
        self.failures: list[Attempt] = []
        self.unfinished: list[Attempt] = []
        # The attempts that hung, crashed, timed out or were cut off.
        self.lost: list[Attempt] = []
        self.slowest: list[Attempt] = []
        self.unsampled_tests = 0
        self.began_at: float | None = None
        self._gpus: dict[int, GpuRecord] = {}
        self._gpu_use: dict[str, Use] = {}
        self._earlier: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=MAX_EARLIER_TESTS))
        self._sampled_s = 0.0
        self._read()
        self.length_s = self.offset_s(self.state.now)
        self.gpus = [record for _, record in sorted(self._gpus.items())]
        self.gpu_measured_s = sum(record.busy_pct.weight_s for record in self.gpus)
        self.gpu_idle_s = sum(record.idle_s for record in self.gpus)
        # The tests that were sampled on a GPU, largest first. One that ran twice has its larger attempt.
        self.gpu_use = sorted(self._gpu_use.items(), key=lambda each: each[1].size, reverse=True)

    @property
    def flaws(self) -> list[str]:
        """What a reader must know before trusting the rest."""
        flaws = []
        if self.recording.damaged_lines:
            flaws.append(f"The recording is damaged: {plural(self.recording.damaged_lines, 'line')} could not be read.")
        if self.recording.torn:
            flaws.append("The recording is cut off in the middle of a line; it is read as far as it is whole.")
        if self.state.start is None:
            flaws.append("The start of the run is missing.")
        if self.state.end is None:
            flaws.append("The recording has no end: the run is still going, or its monitor left or was killed.")
        return flaws

    def offset_s(self, time: float) -> float:
        return max(time - (self.began_at or 0.0), 0.0)

    def when(self, event: ev.Event) -> str:
        return clock(self.offset_s(event.time))

    def _read(self) -> None:
        try:
            for event in self.recording.read():
                if 0 <= event.time <= wording.LATEST_TIME:
                    self._take(event)
                else:
                    self.recording.damaged_lines += 1
        except OSError as error:
            raise UserError(f"Cannot read the recording in {self.name}: {error.strerror}.") from None
        if self.began_at is None:
            why = "is damaged from start to end" if self.recording.damaged_lines or self.recording.torn else "is empty"
            raise UserError(f"The recording in {self.name} {why}: {layout.EVENTS} holds no event.")
        self.state.finish()
        self.stories = deque(each for each in self.stories if each.incident.outcome != "replaced")
        self.lost.sort(key=lambda each: -each.lost_s)

    def _take(self, event: ev.Event) -> None:
        if self.began_at is None:
            self.began_at = event.time
        self.timeline.apply(event)
        match event:
            case ev.TestEnd():
                self._earlier[event.worker].append(event.test)
            case ev.Sample():
                self._sample(event, self.offset_s(event.time))
            case ev.Verdict() | ev.Crash() | ev.Kill() if self.state.incidents[-1].event is event:
                self._incident(event)
            case ev.Dump():
                self._dump(event)
            case ev.RunStart():
                self._gpus = {gpu.index: GpuRecord(gpu) for gpu in event.gpus}

    def _count(self, attempt: Attempt) -> None:
        attempt.detail = shorten(attempt.detail, MAX_FAILURE_CHARS, "\n...\n")
        if attempt.fate:
            self.lost.append(attempt)
        if not attempt.outcome:
            return
        if (use := attempt.use) and use.gpus:
            self._gpu_use[attempt.test] = max(use, self._gpu_use.get(attempt.test, use), key=lambda each: each.size)
        self.unsampled_tests += use is None and attempt.outcome != SKIPPED
        if attempt.outcome == UNFINISHED and len(self.unfinished) < MAX_FAILURES:
            self.unfinished.append(attempt)
        if attempt.outcome in ev.FAILING and len(self.failures) < MAX_FAILURES:
            self.failures.append(attempt)
        bisect.insort_left(self.slowest, attempt, key=lambda each: -each.duration_s)
        del self.slowest[MAX_SLOWEST:]

    def _incident(self, event: wording.IncidentEvent) -> None:
        dump = self.state.workers[event.worker].dump if isinstance(event, ev.Kill) else None
        stacks = event.stacks if isinstance(event, ev.Verdict) else ()
        if dump and dump.test == event.test:
            stacks = dump.stacks
            if dump.reason == "deadline" and dump in self.dumps:
                self.dumps.remove(dump)
        earlier = tuple(test for test in self._earlier[event.worker] if test != event.test)
        self.stories.append(Story(self.state.incidents[-1], wording.against_usual(event, self.state), earlier, stacks))

    def _dump(self, event: ev.Dump) -> None:
        if event.reason == "verdict":
            for story in reversed(self.stories):
                if (story.incident.event.worker, story.incident.event.test) == (event.worker, event.test):
                    story.stacks = event.stacks or story.stacks
                    break
        elif event.reason not in ("test-timeout", "suspect"):
            self.dumps.append(event)

    def _sample(self, event: ev.Sample, at_s: float) -> None:
        gap_s, self._sampled_s = at_s - self._sampled_s, at_s
        weight_s = gap_s if 0 < gap_s <= MAX_SAMPLE_GAP_S else 0.0
        for gpu in event.gpus:
            record = self._gpus.get(gpu.index) or self._gpus.setdefault(gpu.index, GpuRecord(gpu))
            if gpu.fault or not record.gpu.fault:
                record.gpu = gpu
            if gpu.busy_pct is not None:
                record.busy_pct.add(min(max(gpu.busy_pct, 0), 100), weight_s)
                record.idle_s += weight_s if gpu.busy_pct < IDLE_BELOW_PCT else 0.0
            if gpu.vram_used is not None and 0 <= gpu.vram_used < _MAX_BYTES:
                record.peak_vram = max(record.peak_vram or 0, gpu.vram_used)
