"""Who waits for whom: follows the test's wait across threads and processes to its end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.catalogue import Role
from gputop_tests.diagnosis.progress.trails import is_brief, is_queueing
from gputop_tests.diagnosis.roles import CHORES, ENDS_A_WORKER, role_of
from gputop_tests.model.processes import Awaited, Call, Thing, Thread
from gputop_tests.model.stacks import Frame, ThreadStack, is_plumbing

_POOLS = ("concurrent/futures/", "multiprocessing/pool.py", "joblib/")
_JOINS = {("threading.py", "join"), ("threading.py", "_shutdown"), ("queue.py", "join")}
_TALK = (Thing.SOCKET, Thing.REMOTE, Thing.PIPE_DATA)
_MAX_STEPS = 64


@dataclass(frozen=True, slots=True)
class Step:
    """One thread's wait, and one thread that could end it."""

    waiter: Thread
    # None for a guess from the stack: the GIL's holder, or a thread that the waiter may have given work to.
    awaited: Awaited | None
    target: Thread
    for_gil: bool = False


@dataclass(frozen=True, slots=True)
class Chain:
    # The one path that best explains the wait.
    steps: tuple[Step, ...]
    end: Thread
    is_cycle: bool
    # Nothing outside this path can end any wait on it.
    is_closed: bool
    # Every thread that the test waits for, by any path, itself included.
    awaited: tuple[Thread, ...]
    # The other threads of the family and of the processes reached, apart from housekeeping.
    background: tuple[Thread, ...]


class WaitGraph:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._processes = case.scene.processes
        self._threads, self._stacks = case.scene.threads, case.scene.stacks
        self._roles = {tid: role_of(case, thread) for tid, thread in self._threads.items()}
        holders = (self._threads.get(tid or 0) for tid, stack in self._stacks.items() if stack.owns_gil)
        self._gil_holders = {each.pid: each for each in holders if each and not is_brief(each, case.scene.at_s)}
        self._guesses: dict[tuple[int, bool, bool], list[Thread]] = {}
        self._dead_ends: set[int] = set()

    @property
    def lead(self) -> Thread | None:
        """The thread that runs the test, where every chain starts."""
        return self._speaker(self._case.pid)

    def stack(self, thread: Thread) -> ThreadStack | None:
        return self._stacks.get(thread.tid)

    def role(self, thread: Thread) -> Role | None:
        return self._roles[thread.tid]

    def follow(self, lead: Thread) -> Chain:
        awaited = self.reach([lead])
        steps: list[Step] = []
        visited, end, is_closed = {lead.tid}, lead, True
        while len(steps) < _MAX_STEPS and (options := self._steps_from(end)):
            step = max(options, key=lambda step: self._promise(step, visited))
            # A guess that leads back says nothing, and neither does a helper that only waits for more work.
            if step.awaited is None and not step.for_gil and not self._promise(step, visited)[0]:
                break
            # Without stacks, a guess that is built on a guess could go through every thread.
            if step.awaited is None and steps and steps[-1].awaited is None and self._processes[end.pid].stacks_failed:
                break
            # A server's loop listens to all its clients, which is not waiting for one of them.
            if step.target.tid in visited and end.wait.call is Call.EVENT_LOOP:
                break
            steps.append(step)
            is_closed &= len(options) == 1 and self._is_sole_hope(step)
            end = step.target
            if end.tid in visited:
                break
            visited.add(end.tid)
        pids = {thread.pid for thread in awaited.values()} | (self._case.family & self._processes.keys())
        background = self._others(pids, awaited)
        # A client library's own thread may be the one that waits for the server.
        servers = awaited_pids(background, Thing.SOCKET) & (self._processes.keys() - pids)
        background += self._others(servers, awaited)
        return Chain(tuple(steps), end, len(steps) == len(visited), is_closed, tuple(awaited.values()), background)

    def _others(self, pids: set[int], awaited: dict[int, Thread]) -> tuple[Thread, ...]:
        asked = {
            _port(each) for thread in awaited.values() for each in thread.wait.awaited if each.thing is Thing.SOCKET
        }
        threads = (thread for pid in sorted(pids) for thread in self._processes[pid].threads)
        return tuple(thread for thread in threads if thread.tid not in awaited and self._may_matter(thread, asked))

    def _may_matter(self, thread: Thread, asked_ports: set[str]) -> bool:
        """A server is not housekeeping while the test waits for its answer, as a rank does for its store's."""
        listeners = (each for each in thread.wait.awaited if each.thing is Thing.LISTENER and each.name)
        return self.role(thread) not in CHORES or any(_port(each) in asked_ports for each in listeners)

    def reach(self, starts: Iterable[Thread]) -> dict[int, Thread]:
        queue = list(starts)
        reached = {thread.tid: thread for thread in queue}
        # Many threads can share one list of those that they wait for, which is then gone through once.
        followed: set[int] = set()
        for thread in queue:
            if thread.tid in self._dead_ends:
                continue
            ends, targets = list(self._ends(thread)), list[Thread]()
            if not ends:
                self._dead_ends.add(thread.tid)
            for _, shared, threads in ends:
                if id(shared) not in followed:
                    followed.add(id(shared))
                    targets += threads
            for target in targets:
                if target.tid not in reached:
                    reached[target.tid] = target
                    queue.append(target)
        return reached

    def in_own_code(self, thread: Thread) -> bool:
        stack = self.stack(thread)
        return stack is not None and any(frame.own for frame in stack.frames_since_fork)

    def gil_holder(self, thread: Thread) -> Thread | None:
        """The blocked thread that keeps this one from running Python."""
        wants_it = is_queueing(thread, self._case.scene.at_s) or self._case.trail(thread).between_tries
        return self._gil_holders.get(thread.pid) if wants_it else None

    def _speaker(self, pid: int) -> Thread | None:
        """The thread that stands for a whole process."""
        process = self._processes.get(pid)
        if process is None or not process.threads:
            return None
        return self._threads.get(self._case.tid if pid == self._case.pid else pid, process.threads[0])

    def _steps_from(self, waiter: Thread) -> list[Step]:
        for_gil = self.gil_holder(waiter) is not None
        return [
            Step(waiter, awaited, target, for_gil)
            for awaited, _, targets in self._ends(waiter)
            for target in targets
            if (target is not waiter if awaited is None else awaited.tid is not None or target.pid != waiter.pid)
        ]

    def _ends(self, waiter: Thread) -> Iterator[tuple[Awaited | None, object, Iterable[Thread]]]:
        """Yield each thing that the thread waits on, a key for who is at its other end, and the threads there."""
        if holder := self.gil_holder(waiter):
            yield None, holder, [holder]
            return
        for awaited in waiter.wait.awaited:
            if awaited.tid is not None:
                yield awaited, awaited, filter(None, [self._threads.get(awaited.tid)])
            elif awaited.pids != (waiter.pid,):
                yield awaited, awaited.pids, filter(None, map(self._speaker, awaited.pids))
        owned = any(each.tid is not None or each.dead for each in waiter.wait.awaited)
        if not owned and waiter.wait.call is not Call.STOPPED and (helpers := self._helpers(waiter)):
            yield None, helpers, helpers

    def _helpers(self, waiter: Thread) -> list[Thread]:
        """The threads that may be working for this one. Python's locks record no owner, so stacks are used to guess."""
        delegates = self._delegates(waiter)
        if waiter is not self._speaker(waiter.pid) and not delegates and not self._processes[waiter.pid].stacks_failed:
            return []
        question = waiter.pid, delegates, self.stack(waiter) is not None
        if question not in self._guesses:
            self._guesses[question] = self._guess(*question)
        return self._guesses[question]

    def _guess(self, pid: int, delegates: bool, is_python: bool) -> list[Thread]:
        process = self._processes[pid]
        others = [each for each in process.threads if self.role(each) not in CHORES and not self.gil_holder(each)]
        if process.stacks_failed:
            return others
        if not is_python:
            return [each for each in others if self._may_be_the_real_waiter(each)]
        stacks = [(each, stack) for each in others if (stack := self.stack(each))]
        # Any thread of a server may be the one that answers.
        is_any = delegates or pid not in self._case.family
        return [each for each, stack in stacks if is_any or _works_for_others(each.wait.call, stack.frames)]

    def _may_be_the_real_waiter(self, thread: Thread) -> bool:
        """Whether a native thread may be waiting on its process's behalf, as in Go, which parks its main thread.

        A futex wait that only keeps timing out is a runtime's timer, and does not count.
        """
        wait = thread.wait
        sleeps = wait.call is Call.SLEEP or (wait.call is Call.EVENT_LOOP and bool(wait.timed))
        talks = any(set(each.pids) - {thread.pid} or (each.hidden and each.thing in _TALK) for each in wait.awaited)
        return sleeps or talks or bool(self._case.trail(thread).woken_at)

    def _delegates(self, thread: Thread) -> bool:
        stack = self.stack(thread)
        to_itself = any(each.pids == (thread.pid,) and each.name for each in thread.wait.awaited)
        return to_itself or (stack is not None and _joins_or_awaits_a_pool(stack.frames))

    def _promise(self, step: Step, visited: set[int]) -> tuple[bool, ...]:
        """A sort key for steps. A thread that is blocked for good in the user's own code is the likeliest cause."""
        target = step.target
        fresh, broken = target.tid not in visited, target.wait.call is Call.STOPPED
        native = self.stack(target) is None and target.wait.call is not Call.UNKNOWN
        backed_up = any(each.thing is Thing.PIPE_ROOM for each in target.wait.awaited)
        telling = fresh and (self.in_own_code(target) or native or broken or backed_up)
        known = step.awaited is not None
        return (
            telling or step.for_gil,
            broken,
            known,
            target.wait.timed is False,
            fresh,
            target.pid not in self._case.family,
            bool(target.wait.awaited),
        )

    def _is_sole_hope(self, step: Step) -> bool:
        """Whether it is known, and not just guessed, that only the step's target can end the wait."""
        if step.for_gil:
            return True
        wait, awaited = step.waiter.wait, step.awaited
        if awaited is None or wait.timed is not False or len(wait.awaited) > 1:
            return False
        if len(awaited.pids) > 1 or awaited.hidden or is_door(awaited):
            return False
        if awaited.tid is not None or step.target.wait.call is Call.STOPPED:
            return True
        others = (each for each in self._processes[step.target.pid].threads if each is not step.target)
        # Any other thread there could act. In a Python process, one that runs no Python is idle if it is parked.
        is_python = self.stack(step.target) is not None
        return all(self.role(each) in CHORES or (is_python and self._is_parked(each)) for each in others)

    def _is_parked(self, thread: Thread) -> bool:
        """Whether a native thread sleeps until its own process wakes it, as those of an idle pool do."""
        wait = thread.wait
        return self.stack(thread) is None and wait.call is Call.FUTEX and wait.timed is False and not wait.awaited


def awaited_pids(threads: Iterable[Thread], thing: Thing | None = None) -> set[int]:
    ends = (each for thread in threads for each in thread.wait.awaited if thing in (None, each.thing))
    return set[int]().union(*{id(each.pids): each.pids for each in ends}.values())


def is_door(awaited: Awaited) -> bool:
    """Whether a process that is not there yet could end a wait on this, as it can through a listener or a FIFO."""
    is_fifo = awaited.thing is Thing.PIPE_DATA and awaited.name
    is_named_memory = awaited.thing is Thing.SHARED_MEMORY and awaited.hidden
    return bool(awaited.thing in (Thing.LISTENER, Thing.FILE_WATCH) or is_fifo or is_named_memory)


def _port(awaited: Awaited) -> str:
    return awaited.name.rpartition(":")[2]


# A pool's many threads have one stack, so what follows from a stack is remembered.
@lru_cache(maxsize=256)
def _joins_or_awaits_a_pool(frames: tuple[Frame, ...]) -> bool:
    inner = list(takewhile(lambda frame: is_plumbing(frame.file) or frame.file.startswith(_POOLS), frames))
    names = {(frame.file, frame.function.rpartition(".")[2]) for frame in inner}
    is_pool_thread = bool(inner) and inner[-1].function.endswith("_bootstrap")
    waits_on_pool = any(frame.file.startswith(_POOLS) for frame in inner) and not is_pool_thread
    return waits_on_pool or not names.isdisjoint(_JOINS)


@lru_cache(maxsize=256)
def _works_for_others(call: Call, frames: tuple[Frame, ...]) -> bool:
    stack = ThreadStack(0, None, "", frames)
    # Before Python 3.12, asyncio waits for each child in a thread.
    reaps_for_asyncio = call is Call.CHILD and any(each.file.startswith("asyncio/") for each in frames)
    in_pool = any(each.file.startswith(_POOLS) for each in frames)
    runs_task = in_pool and stack.caller is not None and not stack.caller.file.startswith(_POOLS)
    serves = stack.is_inside("multiprocessing/queues.py", "_feed") or stack.is_inside(*ENDS_A_WORKER)
    return reaps_for_asyncio or runs_task or serves
