"""The one reducer from events to a run's present state. The state grows with the number of tests only under ranks."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field

from gputop_tests.model import events as ev
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.job_results import JobResults
from gputop_tests.model.ranks import is_rank

MAX_INCIDENTS = 1000


@dataclass
class Incident:
    """A verdict, a crash or a kill without a verdict, and what became of it."""

    event: ev.Verdict | ev.Crash | ev.Kill
    # open, cleared, killed, or ended: the worker went away by itself.
    outcome: str
    closed_at: float | None = None


@dataclass
class Worker:
    start: ev.WorkerStart
    running: ev.TestStart | None = None
    sample: ev.WorkerSample | None = None
    stack: ev.Stack | None = None
    dump: ev.Dump | None = None
    # Its open incident, if any.
    incident: Incident | None = None
    ended: bool = False


@dataclass
class RunState:
    start: ev.RunStart | None = None
    end: ev.RunEnd | None = None
    cancel: ev.Cancel | None = None
    link: ev.Link | None = None
    # The time of the latest event.
    now: float = 0.0
    total_tests: int | None = None
    outcomes: Counter[str] = field(default_factory=Counter)
    # The living workers, and those that have ended since the latest one started.
    workers: dict[str, Worker] = field(default_factory=dict)
    gpus: tuple[Gpu, ...] = ()
    incidents: deque[Incident] = field(default_factory=lambda: deque(maxlen=MAX_INCIDENTS))
    notices: deque[ev.Notice] = field(default_factory=lambda: deque(maxlen=100))
    kernel: deque[ev.KernelMessage] = field(default_factory=lambda: deque(maxlen=100))
    environment: dict[str, dict[str, str]] = field(default_factory=dict)
    _job_results: JobResults = field(default_factory=JobResults, compare=False, repr=False)

    @property
    def finished_tests(self) -> int:
        return self.outcomes.total()

    @property
    def failed_tests(self) -> int:
        return sum(self.outcomes[outcome] for outcome in ev.FAILING)

    @property
    def open_incidents(self) -> list[Incident]:
        return [worker.incident for worker in self.workers.values() if worker.incident]

    def apply(self, event: ev.Event) -> None:
        if not isinstance(event, ev.Link):
            self.now = max(self.now, event.time)
        match event:
            case ev.TestStart():
                self._worker(event.worker).running = event
            case ev.TestEnd():
                self._count(event)
                self._worker(event.worker).running = None
            case ev.Sample():
                self.gpus = event.gpus
                for sample in event.workers:
                    if sample.worker in self.workers:
                        self.workers[sample.worker].sample = sample
            case ev.Stack():
                self._worker(event.worker).stack = event
            case ev.RunStart():
                self.start, self.gpus = event, event.gpus
            case ev.Collected():
                self.total_tests = (self.total_tests or 0) + event.tests
                self._job_results = JobResults()
            case ev.WorkerStart():
                self.workers = {name: worker for name, worker in self.workers.items() if not worker.ended}
                self.workers[event.worker] = Worker(event)
            case ev.WorkerEnd():
                worker = self._worker(event.worker)
                worker.ended, worker.running = True, None
                self._close(worker, "ended", event.time)
            case ev.Verdict():
                worker = self._worker(event.worker)
                self._close(worker, "cleared", event.time)
                worker.incident = Incident(event, "open")
                self.incidents.append(worker.incident)
            case ev.Cleared():
                for worker in self.workers.values():
                    verdict = worker.incident and worker.incident.event
                    if isinstance(verdict, ev.Verdict) and verdict.id == event.id:
                        self._close(worker, "cleared", event.time)
            case ev.Dump():
                self._worker(event.worker).dump = event
            case ev.Kill():
                worker = self._worker(event.worker)
                if not worker.incident:
                    self.incidents.append(Incident(event, "killed", event.time))
                self._close(worker, "killed", event.time)
            case ev.Crash():
                self.incidents.append(Incident(event, "ended", event.time))
            case ev.Notice():
                self.notices.append(event)
            case ev.KernelMessage():
                self.kernel.append(event)
            case ev.Environment():
                for section, facts in event.facts.items():
                    self.environment.setdefault(section, {}).update(facts)
            case ev.Cancel():
                self.cancel = event
            case ev.Link():
                self.link = event
            case ev.RunEnd():
                self.end = event

    def _count(self, end: ev.TestEnd) -> None:
        if not is_rank(end.worker):
            self.outcomes[end.outcome] += 1
            return
        self.outcomes -= Counter(filter(None, [self._job_results.outcome(end.test)]))
        self._job_results.add(end)
        self.outcomes[self._job_results.ends(end.test)[0].outcome] += 1

    def _worker(self, name: str) -> Worker:
        """The named worker, which is created if need be, because a damaged recording may have lost its start."""
        if name not in self.workers:
            self.workers[name] = Worker(ev.WorkerStart(time=self.now, worker=name, pid=0))
        return self.workers[name]

    @staticmethod
    def _close(worker: Worker, outcome: str, at: float) -> None:
        if worker.incident:
            worker.incident.outcome, worker.incident.closed_at = outcome, at
            worker.incident = None
