"""The recent past of a run, which a viewer shows beside its state. Its size does not grow with the number of tests."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gputop_tests.model import events as ev
from gputop_tests.model.stacks import Frame
from gputop_tests.model.state import RunState
from gputop_tests.model.text import one_line, shorten
from gputop_tests.model.timeline import LoadPoint, Timeline, load_point
from gputop_tests.widgets.history.scrollback import Scrollback

RUN_OUTPUT_BYTES = 4 * 1024 * 1024
WORKER_OUTPUT_BYTES = 256 * 1024
MAX_FAILURES = 500
MAX_FAILURE_CHARS = 64 * 1024
MAX_PROFILE_PLACES = 200
RECENT_SAMPLES = 300

# The innermost line of the user's own code, and the function that it was in at the time, if that is another.
Place = tuple[Frame, str]


@dataclass
class WorkerHistory:
    samples: deque[ev.WorkerSample] = field(default_factory=lambda: deque(maxlen=24))
    output: Scrollback = field(default_factory=lambda: Scrollback(WORKER_OUTPUT_BYTES))
    finished_tests: int = 0
    # Seconds spent at each place by the test that was sampled last.
    profile: defaultdict[Place, float] = field(default_factory=lambda: defaultdict(float))
    profile_test: str | None = None
    profile_samples: int = 0
    profiled_at: float = 0.0
    # The test under whose name output was last filed.
    printing_test: str | None = None
    last_test: str | None = None
    last_test_ended_at: float | None = None
    # The step that the ending of its test has reached.
    ending: ev.Ending | None = None


class RunStory:
    """Keeps a run's recent history, and feeds each event to ``state`` too.

    A replay passes in the whole recording's ``timeline``, which it fills itself.
    """

    def __init__(self, timeline: Timeline | None = None) -> None:
        self.timeline = timeline or Timeline()
        self.state = RunState() if timeline else self.timeline.state
        self._fills_timeline = timeline is None
        self.workers: defaultdict[str, WorkerHistory] = defaultdict(WorkerHistory)
        self.loads: deque[LoadPoint] = deque(maxlen=RECENT_SAMPLES)
        self.run_output = Scrollback(RUN_OUTPUT_BYTES)
        self.workers_output = Scrollback(RUN_OUTPUT_BYTES)
        self.failures: deque[ev.TestEnd] = deque(maxlen=MAX_FAILURES)
        self.dumps: deque[ev.Dump] = deque(maxlen=100)
        self.kills: deque[ev.Kill] = deque(maxlen=100)
        self.retirements: deque[ev.Ending] = deque(maxlen=100)
        self.knows_usual_durations = False
        self._timed_tests = 0
        self._timed_s = 0.0

    def apply(self, event: ev.Event) -> None:
        match event:
            case ev.TestStart():
                self.workers[event.worker].last_test, self.workers[event.worker].ending = event.test, None
                self.knows_usual_durations |= event.usual_s is not None
            case ev.TestEnd():
                self._end_test(event)
            case ev.Output():
                self._write(event)
            case ev.Sample():
                self.loads.append(load_point(event))
                for sample in event.workers:
                    if sample.worker in self.state.workers:
                        self.workers[sample.worker].samples.append(sample)
            case ev.Stack():
                self._profile(event)
            case ev.Dump():
                self.dumps.append(event)
            case ev.Kill():
                self.kills.append(event)
            case ev.Ending():
                self.workers[event.worker].ending = event
                self.retirements += [event] * (event.step == "retire")
            case ev.WorkerStart():
                known = self.state.workers
                for name in [name for name in self.workers if name not in known or known[name].ended]:
                    del self.workers[name]
        (self.timeline if self._fills_timeline else self.state).apply(event)

    def catch_up(self, events: Sequence[ev.Event]) -> None:
        """Apply many events of a replay at once, less the samples that later ones would push out of the history."""
        surplus = sum(isinstance(event, ev.Sample) for event in events) - RECENT_SAMPLES
        for event in events:
            if surplus > 0 and isinstance(event, ev.Sample):
                surplus -= 1
            else:
                self.apply(event)

    def time_left_s(self) -> float | None:
        """Estimate the time left by sharing the remaining work among workers that are not stuck; None if unknown."""
        state = self.state
        able = [w for w in state.workers.values() if not (w.ended or w.incident or w.start.coordinator)]
        if state.end or not state.total_tests or not able or self._timed_tests < 3:
            return None
        mean_s = self._timed_s / self._timed_tests
        # Ranks that are in one test count as one worker.
        started = state.finished_tests + len({w.running.test for w in state.workers.values() if w.running})
        ranks = {w.running.test: w for w in able if w.start.rank is not None and w.running}
        able = [w for w in able if w.start.rank is None] + list(ranks.values()) or able[:1]
        remaining = [
            _remaining_s(mean_s if test.usual_s is None else test.usual_s, state.now - test.time)
            for worker in able
            if (test := worker.running)
        ]
        waiting_s = max(state.total_tests - started, 0) * mean_s
        return max([(waiting_s + sum(remaining)) / len(able), *remaining]) or None

    def _end_test(self, event: ev.TestEnd) -> None:
        past, worker = self.workers[event.worker], self.state.workers.get(event.worker)
        past.finished_tests += 1
        if event.outcome in ev.FAILING:
            self.failures.append(replace(event, detail=event.detail and shorten(event.detail, MAX_FAILURE_CHARS)))
        was_killed = self.kills and any(kill.test == event.test for kill in self.kills)
        if worker and worker.running and not was_killed:
            # With thousands of quick tests, the runner's own time between them is most of the run.
            between_s = worker.running.time - (past.last_test_ended_at or worker.running.time)
            self._timed_s += max(event.time - worker.running.time, event.duration_s) + min(max(between_s, 0.0), 1.0)
            self._timed_tests += 1
        past.last_test_ended_at = event.time

    def _write(self, event: ev.Output) -> None:
        if event.worker is None:
            self.run_output.write(event.text, event.skipped)
            return
        past, lines = self.workers[event.worker], []
        if past.last_test and past.last_test != past.printing_test:
            past.printing_test = past.last_test
            lines = past.output.remark(f"── {one_line(past.last_test, 200).rpartition('::')[2]}")
        lines += past.output.write(event.text, event.skipped)
        label = f"{one_line(event.worker, 20):5}\0"
        self.workers_output.extend([label + line for line in lines])

    def _profile(self, event: ev.Stack) -> None:
        past, worker = self.workers[event.worker], self.state.workers.get(event.worker)
        if event.test != past.profile_test or not past.profile_samples:
            past.profile.clear()
            past.profile_test, past.profile_samples = event.test, 0
            past.profiled_at = worker.running.time if worker and worker.running else event.time
        real = [frame for frame in event.frames if frame.file]
        if not real:
            return
        own = next((frame for frame in real if frame.own), real[0])
        place = (own, "" if own is real[0] else real[0].function)
        if place in past.profile or len(past.profile) < MAX_PROFILE_PLACES:
            # Weighted by time, because a selected worker is sampled more often.
            past.profile[place] += max(event.time - past.profiled_at, 0.01)
        past.profile_samples += 1
        past.profiled_at = event.time


def _remaining_s(expected_s: float, age_s: float) -> float:
    """Estimate a test's remaining time. The further it has overrun, the longer it is likely to go on."""
    return max(expected_s - age_s, (age_s - expected_s) / 2)
