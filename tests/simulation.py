"""A simulated world for the whole engine: a clock, processes, sources and signals, but no thread and no waiting.

    run = simulate([computes(300), blocks()], on_hang="kill")

Each positional argument is one test, given as what it does in turn. All of them run on one worker; ``workers`` gives
several. Times count from the start of the run, and the settings are the real defaults.
"""

import itertools
import math
import signal
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import psutil

from gputop_tests.engine.acting.actions import Signaller
from gputop_tests.engine.journal import Clock, Journal
from gputop_tests.engine.monitor import Monitor
from gputop_tests.engine.target import Target
from gputop_tests.engine.world import World
from gputop_tests.model import events as ev
from gputop_tests.model.gpus import Gpu, GpuUse
from gputop_tests.model.ports import Command
from gputop_tests.model.processes import (
    INTERPRETER,
    Awaited,
    Call,
    Motion,
    Process,
    Scene,
    Thing,
    Thread,
    Traffic,
    Usage,
    Wait,
)
from gputop_tests.model.settings import Settings
from gputop_tests.model.stacks import Frame, ThreadStack
from gputop_tests.recording.masking import Secrets
from gputop_tests.sources.runners import base
from gputop_tests.sources.stacks.tools import StackError
from gputop_tests.sources.waits.holders import Holders

FOR_EVER = math.inf
# No real process has such a pid.
ROOT, OUTSIDER = 5_000_000, 5_000_001
INTERRUPT = 43


# What a test can do


@dataclass(frozen=True)
class Act:
    name: str
    seconds: float
    call: Call
    is_progress: bool = False
    # Each as a rate per second.
    cpu: float = 0.0
    wakes: float = 0.0
    written: float = 0.0
    received: float = 0.0
    # "child" or "outsider": who it waits for, and how much of a core that one uses.
    peer: str = ""
    peer_cpu: float = 0.0
    # Beside the test's own thread.
    has_waker: bool = False
    gpu_busy_pct: int | None = None
    # What an interrupt does to it: "ends" it, is "swallowed", or is not taken in a "native" wait.
    on_interrupt: str = "native"

    def in_python(self, on_interrupt="ends"):
        return replace(self, on_interrupt=on_interrupt)

    def beside_a_waking_thread(self):
        return replace(self, has_waker=True)

    def beside_a_gpu(self, busy_pct):
        return replace(self, gpu_busy_pct=busy_pct)

    def __repr__(self):
        gpu = "" if self.gpu_busy_pct is None else f".beside_a_gpu({self.gpu_busy_pct})"
        seconds = "" if self.seconds == FOR_EVER else repr(self.seconds)
        gpu += "" if self.on_interrupt == "native" else f".in_python({self.on_interrupt!r})"
        return f"{self.name}({seconds}){'.beside_a_waking_thread()' * self.has_waker}{gpu}"


def _act(name, call, **fields):
    def make(seconds=FOR_EVER):
        return Act(name, seconds, call, **fields)

    make.__name__ = name
    return make


computes = _act("computes", Call.RUNNING, is_progress=True, cpu=1.0)
writes = _act("writes", Call.SLEEP, is_progress=True, cpu=0.01, wakes=10, written=1e6)
streams = _act("streams", Call.READ, is_progress=True, cpu=0.001, wakes=2, received=100)
waits_for_a_working_child = _act("waits_for_a_working_child", Call.CHILD, is_progress=True, peer="child", peer_cpu=1.0)
waits_for_a_working_server = _act(
    "waits_for_a_working_server", Call.READ, is_progress=True, peer="outsider", peer_cpu=1.0
)
waits_for_a_stuck_child = _act("waits_for_a_stuck_child", Call.CHILD, peer="child")
waits_for_a_stuck_server = _act("waits_for_a_stuck_server", Call.READ, peer="outsider")
blocks = _act("blocks", Call.FUTEX)
sleeps = _act("sleeps", Call.SLEEP)
polls = _act("polls", Call.SLEEP, cpu=0.0005, wakes=5)
spins = _act("spins", Call.RUNNING, cpu=1.0)
crashes = _act("crashes", Call.RUNNING)


@dataclass
class Test:
    __test__ = False
    acts: list
    # Fields of WorkerInfo, as a marker sets them.
    marker: dict = field(default_factory=dict)
    # What it does after an interrupt, and what its process then does if it retires.
    teardown: list = field(default_factory=list)
    session_teardown: list = field(default_factory=list, repr=False)
    id: str = field(default="", repr=False)
    began: float = field(default=FOR_EVER, repr=False)
    # Each act so far, with its start.
    done: tuple = field(default=(), repr=False)

    def quiet_s(self, now):
        """The true time since the test last made progress. Reaching a new wait is progress too."""
        start, act = [each for each in self.done if each[0] <= now][-1]
        return 0.0 if act.is_progress else now - start

    def spun_s(self, now):
        """How long it has been spinning. Two spins in a row cannot be told from one that covers several lines."""
        latest_first = [each for each in reversed(self.done) if each[0] <= now]
        return max(
            (now - at for at, _ in itertools.takewhile(lambda each: each[1].name == "spins", latest_first)), default=0
        )


@dataclass(frozen=True)
class Faults:
    # By the number of the look, from 1: those that raise, and how long others take.
    failing_looks: frozenset = frozenset()
    slow_looks: tuple = ()
    look_s: float = 0.05
    evidence_s: float = 0.3
    hook_s: float = 1.0
    refuses_signals: bool = False
    ignores_sigterm: bool = False
    has_probe: bool = True
    # Each worker has an idle child that outlasts its tests.
    has_server: bool = False
    # The monitor is stopped at the first time for the second.
    stall: tuple = ()


# Processes


class Handle:
    """Stands for ``psutil.Process``."""

    def __init__(self, world, pid, parent):
        self.world, self.pid, self.parent, self.is_alive = world, pid, parent, True

    def is_running(self):
        return self.is_alive

    def send_signal(self, number):
        faults = self.world.faults
        if faults.refuses_signals:
            raise psutil.AccessDenied(self.pid)
        if number:
            self.world.touched.append((self.world.elapsed_s, self.pid, number))
        if number == INTERRUPT:
            self.world.worker_of(self.pid) and self.world.worker_of(self.pid).interrupt()
        if number == signal.SIGKILL or (number == signal.SIGTERM and not faults.ignores_sigterm):
            self.is_alive = False


class Worker:
    """One worker process after another, running a list of tests."""

    def __init__(self, world, name, tests):
        self.world, self.name, self.waiting = world, name, deque(tests)
        self.handle = self.child = self.server = self.test = self.info = None
        self.start_at = world.now()

    def begin_process(self):
        self.handle, self.child = self.world.new_process(ROOT), None
        self.server = self.world.new_process(self.handle.pid) if self.world.faults.has_server else None
        self.info = base.WorkerInfo(self.name, self.handle.pid, "simulated", "", phase="call")
        self.info.interrupt_signal = INTERRUPT if self.world.faults.has_probe else None
        # The test that an interrupt is meant for, and whether the worker waits to be released after one.
        self.aim, self.is_interrupted, self.is_held, self.is_retiring = None, False, False, False
        self.totals, self.counted_to, self.line = Counter(), self.world.now(), 0
        self.world.news.append(self.info)

    def advance(self, now):
        if self.handle and not self.handle.is_alive:
            self.handle, self.test, self.start_at = None, None, now + 1
        if self.handle is None and self.waiting and now >= self.start_at:
            self.begin_process()
        while self.handle and self.handle.is_alive:
            if self.test is None and (self.is_held or not self._begin_test()):
                return
            until = min(now, self.act_ends_at)
            self._count(until)
            if until < self.act_ends_at:
                return
            self._next_act()

    def interrupt(self):
        if self.aim is not self.test or self.act.on_interrupt == "native":
            return
        self.world.interrupted.append((self.world.elapsed_s, self.test.id))
        self.is_interrupted = True
        self._say(is_interrupted=True)
        if self.act.on_interrupt == "ends":
            is_in_teardown = self.act in self.test.teardown
            self.acts = self.acts if is_in_teardown else deque(self.test.teardown)
            self._say(is_unwound=True, phase="teardown")
            self._next_act()

    def retire(self):
        self.is_retiring, self.test, self.acts = True, Test([]), deque(self.aim.session_teardown)
        self._next_act()

    def _say(self, **fields):
        def tell(info=self.info):
            for name, value in {**fields, "steps": info.steps + 1}.items():
                setattr(info, name, value)

        self.world.news.append(tell)

    def _begin_test(self):
        self.is_interrupted = False
        if not self.waiting:
            self.world.news.append(lambda info=self.info: setattr(info, "finished", True))
            self.handle.is_alive = False
            return False
        self.test = test = self.waiting.popleft()
        test.began, self.acts = self.counted_to, deque(test.acts)
        self.world.news.append(lambda info=self.info: _tell(info, test, base.TestBegan(info, test.id, test.began)))
        self._next_act()
        return True

    def _next_act(self):
        if self.child and self.child.is_alive:
            self.child.is_alive = False
        if not self.acts and self.is_retiring:
            self.handle.is_alive, self.test = False, None
            return
        if not self.acts:
            outcome, self.is_held = "failed" if self.is_interrupted else "passed", self.is_interrupted
            if self.is_interrupted:
                self._say(is_unwound=True)
            ended = base.TestFinished(self.info, self.test.id, self.counted_to, outcome, 0.0)
            self.world.news.append(lambda info=self.info: _tell(info, None, ended))
            self.test = None
            return
        self.act = self.acts.popleft()
        self.test.done += ((self.counted_to, self.act),)
        self.act_ends_at, self.line = self.counted_to + self.act.seconds, self.line + 1
        self.totals["runs"] += 1
        self.totals["cpu"] += 1e-4
        self.child = self.world.new_process(self.handle.pid) if self.act.peer == "child" else None
        self.totals["child"] = 0.0
        if self.act.name == "crashes":
            self.handle.is_alive = False
            self.world.news.append(base.Died(self.info, signal.SIGSEGV))

    def _count(self, until):
        act, seconds, totals = self.act, until - self.counted_to, self.totals
        self.counted_to = until
        totals["cpu"] += act.cpu * seconds
        totals["sleeps"] += act.wakes * seconds
        totals["runs"] += (act.wakes + 100 * (act.call is Call.RUNNING)) * seconds
        totals["written"] += act.written * seconds
        totals["received"] += act.received * seconds
        totals["waker"] += 4 * act.has_waker * seconds
        totals["child"] += act.peer_cpu * seconds * (act.peer == "child")
        self.world.outsider_cpu_s += act.peer_cpu * seconds * (act.peer == "outsider")

    @property
    def cpu_s(self):
        return self.totals["cpu"] + self.totals["waker"] * 1e-5

    def process(self, shallow):
        act, totals, pid, now = self.act, self.totals, self.handle.pid, self.world.now()
        wait = Wait(act.call, (self.line,))
        if act.call is Call.SLEEP:
            wait = replace(
                wait, timed=True, expires_s=now + 0.1 if act.wakes else self.act_ends_at, exact=not act.wakes
            )
        elif act.peer == "child":
            wait = replace(wait, awaited=(Awaited(Thing.CHILD, pids=(self.child.pid,)),))
        elif act.peer:
            wait = replace(wait, awaited=(Awaited(Thing.SOCKET, "server", (OUTSIDER,)),))
        elif act.received:
            wait = replace(wait, awaited=(Awaited(Thing.REMOTE, "example.org:443", inode=7),))
        threads = [_thread(pid, pid, wait, totals["cpu"], totals["runs"], totals["sleeps"], shallow)]
        if act.has_waker:
            nap = Wait(Call.SLEEP, (0,), True, now + 0.1)
            threads.append(_thread(pid, -pid, nap, totals["waker"] * 1e-5, totals["waker"], totals["waker"], shallow))
        received = int(totals["received"])
        connections = (Traffic(7, None, received, 0, received // 50, 0),)
        return Process(pid, ROOT, "python", tuple(threads), connections=connections, cpu_s=self.cpu_s)

    def stacks(self):
        pid, state = self.handle.pid, hash(self.totals["cpu"] * self.act.is_progress)
        own = ThreadStack(pid, pid, "MainThread", (Frame("test_it", "test_it.py", self.line, own=True),), state=state)
        waker = ThreadStack(pid, -pid, "waker", (Frame("flush", "test_it.py", 999, own=True),), state=0)
        return (own, waker) if self.act.has_waker else (own,)


def _tell(info, test, update):
    info.timeout_s = info.hang_after_s = info.patience_s = info.timer_s = info.timeout_marker_s = None
    info.phase = "call"
    info.test, info.steps, info.exempt, info.markers_unseen = test and test.id, info.steps + 1, False, False
    for name, value in test.marker.items() if test else ():
        setattr(info, name, value)
    return update


def _thread(pid, tid, wait, cpu_s, runs, sleeps, shallow):
    wait = Wait(wait.call, timed=None) if shallow and wait.call is not Call.RUNNING else wait
    counts = {"runs": int(runs), "demand_s": cpu_s, "cpu_s": cpu_s, "sleeps": int(sleeps)}
    return Thread(pid, tid, "python", wait, library=INTERPRETER, inner_library=INTERPRETER, **counts)


# The engine's ports


class Table:
    """Stands for ``ProcessTable``. As there, what it says is only as new as its last refresh."""

    root, exits = ROOT, ()

    def __init__(self, world):
        self.world, self.tracked, self.parents, self.version = world, {}, {}, 0

    def refresh(self, outsiders=()):
        self.prune()
        self._track(self.world.outsider, in_run=False)
        for pid, each in self.tracked.items():
            cpu_s, written = self.world.totals_of(pid)
            moved = int(written - each.written)
            each.usage, each.cpu_s, each.written = Usage(cpu_s - each.cpu_s, moved, moved // 65536), cpu_s, written

    def prune(self):
        parents = {pid: each.parent for pid, each in self.world.handles.items() if each.is_alive}
        if parents != self.parents:
            self.parents, self.version = parents, self.version + 1
            self.tracked = {pid: each for pid, each in self.tracked.items() if each.handle.is_alive}
            for pid in parents:
                self._track(self.world.handles[pid], in_run=True)

    def adopt(self, pid):
        self.prune()
        return pid in self.parents

    def usage(self, pids):
        return Usage(*map(sum, zip(*(self.tracked[pid].usage for pid in pids if pid in self.tracked), strict=True)))

    def families(self, heads):
        return {head: [pid for pid, parent in self.parents.items() if head in (pid, parent)] for head in heads}

    def with_descendants(self, pids, stop_at):
        return set(pids)

    def command(self, pid):
        return ("helper",)

    def trace_to(self, *_):
        pass

    def outliving(self, *_):
        return set()

    def started_by(self, worker, *_):
        servers = {each.server.pid for each in self.world.workers if each.server}
        return {pid for pid, parent in self.parents.items() if parent == worker} - servers

    def _track(self, handle, in_run):
        counters = SimpleNamespace(name="python", rss_bytes=2**20)
        fresh = SimpleNamespace(pid=handle.pid, handle=handle, in_run=in_run, counters=counters, usage=Usage())
        fresh.cpu_s = fresh.written = 0
        self.tracked.setdefault(handle.pid, fresh)


class Quiet:
    """A source with nothing to say."""

    gpus, unavailable = (), None

    def __bool__(self):
        return False

    def read(self):
        return "", 0

    def __getattr__(self, _name):
        return lambda *_: ()


class Sources(Quiet):
    holders, ours = Holders(), frozenset()

    def __init__(self, world):
        self.world, self.table, self.kernel_log = world, Table(world), Quiet()
        self.limits, self.gpus = SimpleNamespace(read=tuple), Quiet()
        self.gpus.uses, self.gpus.unclaimed_bytes = self._gpu_uses, lambda index, alive: None
        self.blind_spots, self.capture, self.environment = dict, lambda pid: Quiet(), lambda pid: {}
        self.rank = self.open_files = self.kernel_call = lambda *_: None

    def inspector(self, holders, shallow):
        return SimpleNamespace(inspect=lambda family, *_: self._scene(family, shallow), lock_files=lambda *_: ())

    def motion(self, pid):
        def read(tids, enough):
            worker = self.world.worker_of(pid)
            return dict.fromkeys(tids, Motion(0 if worker and worker.act.name == "spins" else 500))

        return SimpleNamespace(read=read)

    def is_python(self, pid, name):
        return self.world.worker_of(pid) is not None

    def python_stacks(self, pid, with_state):
        if worker := self.world.worker_of(pid):
            return worker.stacks()
        raise StackError("it has ended", lasting=False)

    def cpu_clock_s(self, pid):
        return self.world.totals_of(pid)[0]

    def pulse(self, pid, tid):
        worker = self.world.worker_of(pid)
        return int(worker.totals["runs"]) if worker else 0

    def _gpu_uses(self, pids):
        workers = [each for each in self.world.workers if each.handle and each.handle.pid in pids]
        workers = [each for each in workers if (each.test or each.is_held) and each.act.gpu_busy_pct is not None]
        return tuple(GpuUse(Gpu(0, "simulated", each.act.gpu_busy_pct)) for each in workers)

    def _scene(self, family, shallow):
        if self.world.look_fails and not shallow:
            raise OSError("this look fails")
        processes = {}
        for worker in filter(None, map(self.world.worker_of, family)):
            processes[worker.handle.pid] = worker.process(shallow)
            self.world.last_look_s[worker.handle.pid] = self.world.elapsed_s
            if act := worker.act.peer and worker.act:
                peer = worker.child or self.world.outsider
                cpu_s, wait = self.cpu_clock_s(peer.pid), Wait(Call.RUNNING if act.peer_cpu else Call.FUTEX, (1,))
                thread = _thread(peer.pid, peer.pid, wait, cpu_s, 1 + 100 * cpu_s, 0, shallow)
                processes[peer.pid] = Process(peer.pid, peer.parent, "helper", (thread,), cpu_s=cpu_s)
        return Scene(self.world.now(), processes)


class Pauses(Signaller):
    """The real checks and signals, with made-up tools behind the pauses."""

    def __init__(self, world, table):
        super().__init__(table)
        self.world = world

    def _pause(self, process, *_):
        if self._belongs(process):
            self.world.touched.append((self.world.elapsed_s, process.pid, "pause"))
            self._disturbed_at[process] = self.world.now()
        return ()

    native_stacks = unwind = watch_turn = running_kernels = probe_stacks = _pause

    def _handles(self, process, number):
        return True

    def mixed_stacks(self, process):
        self._pause(process)
        return self.world.sources.python_stacks(process.pid, False)

    def registers(self, process, reader, known):
        return {tid: replace(motion, novelty=0.0) for tid, motion in known.items()}


class Runner(base.Runner):
    def __init__(self, world):
        self.world = world

    def poll(self, tree, claimed, output):
        while self.world.news:
            news = self.world.news.popleft()
            yield from filter(None, [news() if callable(news) else news])

    def _worker(self, info):
        return next(each for each in self.world.workers if each.name == info.name)

    def claim(self, info, report, variables):
        return not self.world.news

    def before_interrupt(self, info, report, variables):
        self._worker(info).aim = self.world.tests[info.test]

    def release(self, info, retire, ended=()):
        worker = self._worker(info)
        if worker.is_held:
            worker.is_held, worker.counted_to = False, self.world.now()
        if retire:
            self.world.news += [lambda: setattr(info, "finished", True), base.Leaving(info, retire)]
            worker.retire()


class NoCensor:
    secrets = Secrets({})

    def masked(self, event, state):
        return (event,)


class SimulatedJournal(Journal):
    # While background work runs, how long its results take to arrive.
    lag_s = 0.0

    def call(self, action):
        if self.lag_s:
            self.call_later(self.lag_s, action)
        else:
            super().call(action)


class Simulation(Clock):
    epoch_s = 1000.0

    def __init__(self, workers, faults, settings, poll_s, past_runs):
        self._now, self.faults, self.poll_s = self.epoch_s, faults, poll_s
        self.handles, self._pids, self.news = {ROOT: Handle(self, ROOT, 1)}, itertools.count(OUTSIDER + 1), deque()
        self.outsider, self.outsider_cpu_s = Handle(self, OUTSIDER, 1), 0.0
        # Each signal and pause, as (time, pid, what); each event but the samples, with its time; each hook's event.
        self.touched, self.log, self.hooks = [], [], []
        # Each interrupt that a test took, as (time, test).
        self.interrupted = []
        # Each time that the ladder was begun: (time, step, test, the time of the last look, the verdict).
        self.first_steps = []
        self.looks, self.look_fails, self._stall = 0, False, faults.stall
        # By pid, when each worker's scene was last taken.
        self.last_look_s, self.tests = {}, {}
        for number, test in enumerate(test for tests in workers for test in tests):
            test.id = f"test_it.py::test_{number}"
            self.tests[test.id] = test
        self.workers = [Worker(self, f"gw{number}", tests) for number, tests in enumerate(workers)]
        self.journal = SimulatedJournal(None, self, NoCensor())
        self.journal.sinks.append(self)
        self.sources = Sources(self)
        world = World(self.sources, Pauses(self, self.sources.table), poll_s, self._spawn)
        self._advance(0)
        self.sources.table.refresh()
        self.monitor = Monitor(
            Target(ROOT, ("pytest",), "/"),
            settings,
            self.journal,
            [Runner(self)],
            past_runs=past_runs,
            hook=self._hook,
            world=world,
        )

    # The clock

    def now(self):
        return self._now

    @property
    def elapsed_s(self):
        return self._now - self.epoch_s

    def wait(self, inbox, timeout_s):
        if inbox.empty():
            self._advance(max(timeout_s, 1e-6))
        return inbox.get_nowait()

    def _advance(self, seconds):
        if self._stall and self.elapsed_s + seconds >= self._stall[0]:
            seconds, self._stall = seconds + self._stall[1], ()
        self._now += seconds
        for worker in self.workers:
            worker.advance(self._now)
        if not any(each.handle or each.waiting for each in self.workers):
            self.handles[ROOT].is_alive = False

    # Processes and threads

    def new_process(self, parent):
        handle = Handle(self, next(self._pids), parent)
        self.handles[handle.pid] = handle
        return handle

    def worker_of(self, pid):
        return next(
            (each for each in self.workers if each.test and each.handle.pid == pid and each.handle.is_alive), None
        )

    def totals_of(self, pid):
        """The process's CPU time, and how much it has written."""
        for worker in self.workers:
            if worker.handle and worker.handle.pid == pid:
                return worker.cpu_s, worker.totals["written"]
            if worker.child and worker.child.pid == pid:
                return worker.totals["child"], 0
        return self.outsider_cpu_s if pid == OUTSIDER else 0.0, 0

    def _spawn(self, name, work):
        faults = self.faults
        self.journal.lag_s = faults.hook_s if name == "the hook" else faults.evidence_s
        if name == "a look":
            self.looks += 1
            self.look_fails = self.looks in faults.failing_looks
            self.journal.lag_s = dict(faults.slow_looks).get(self.looks, faults.look_s)
        work()
        self.journal.lag_s, self.look_fails = 0.0, False
        return True

    def _hook(self, event):
        self.hooks.append(event)
        return "the hook's output"

    # What happened

    def handle(self, event, state):
        if not isinstance(event, ev.Sample | ev.Stack):
            self.log.append((self.elapsed_s, event))
        if isinstance(event, ev.Ending) and event.step in ("interrupt", "kill"):
            before = [each for each in self.events("hang", "suspect", "dump", "ending") if each.test == event.test]
            if verdicts := [each for each in before if isinstance(each, ev.Verdict)] * (before[-2].type != "ending"):
                looked_s = self.last_look_s[verdicts[-1].pid]
                self.first_steps.append((self.elapsed_s, event.step, event.test, looked_s, verdicts[-1]))

    def events(self, *types):
        return [event for _, event in self.log if event.type in types]

    def verdict_before(self, kill):
        return [each for each in self.events("hang", "suspect") if each.test == kill.test][-1]

    def time_of(self, kind):
        (at,) = (at for at, event in self.log if event.type == kind)
        return at

    @property
    def story(self):
        """The incidents' events in order, like ["suspect", "cleared", "hang", "kill"]."""
        return [event.type for event in self.events("suspect", "hang", "cleared", "kill", "crash")]

    @property
    def outcomes(self):
        return [event.outcome for event in sorted(self.events("test_end"), key=lambda event: event.test)]

    @property
    def bugs(self):
        errors = (each.summary for each in self.events("warning") if each.kind == "internal-error")
        return [each for each in errors if "this look fails" not in each]


def simulate(*tests, workers=(), faults=None, until=3000.0, presses=(), poll_s=0.5, past_runs=None, **options):
    """Run to the end, or to ``until``. ``presses`` are (time, action) pairs: a person's commands for the first test."""
    workers = [[replace(each) if isinstance(each, Test) else Test(each) for each in one] for one in workers or [tests]]
    run = Simulation(workers, faults or Faults(), Settings(headless=True, **options), poll_s, past_runs)
    run.journal.call_later(until, run.monitor.leave)
    for at, action in presses:
        run.journal.call_later(at, lambda action=action: run.monitor.send(Command(action, "gw0", workers[0][0].id)))
    run.monitor.run()
    assert not run.bugs, run.bugs
    return run
