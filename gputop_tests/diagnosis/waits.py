"""Who waits for whom: follows the test's wait across threads and processes to its end."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.trails import is_brief
from gputop_tests.model.processes import Awaited, Call, Thing, Thread
from gputop_tests.model.stacks import ThreadStack

_POOLS = ("concurrent/futures/", "multiprocessing/pool.py", "joblib/")
_JOINS = {("threading.py", "join"), ("threading.py", "_shutdown"), ("queue.py", "join")}
_TALK = (Thing.SOCKET, Thing.REMOTE, Thing.PIPE_DATA)
_WATCHDOG_SLACK_S = 2.0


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
    # The other threads of the family and of the processes reached, apart from the runner's own.
    background: tuple[Thread, ...]


class WaitGraph:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._processes = case.scene.processes
        self._threads = {thread.tid: thread for each in self._processes.values() for thread in each.threads}
        self._stacks = {stack.tid: stack for each in self._processes.values() for stack in each.stacks}
        self._steps: dict[int, list[Step]] = {}

    @property
    def lead(self) -> Thread | None:
        return self._speaker(self._case.pid)

    def stack(self, thread: Thread) -> ThreadStack | None:
        return self._stacks.get(thread.tid)

    def follow(self, lead: Thread) -> Chain:
        awaited = self.reach([lead])
        steps: list[Step] = []
        visited, end, is_closed = {lead.tid}, lead, True
        while options := self._steps_from(end):
            step = max(options, key=lambda step: self._promise(step, visited))
            # A guess that leads back says nothing, and neither does a helper that only waits for more work.
            if step.awaited is None and not step.for_gil and not self._promise(step, visited)[0]:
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
        sockets = (each for thread in background for each in thread.wait.awaited if each.thing is Thing.SOCKET)
        servers = {pid for each in sockets for pid in each.pids} & (self._processes.keys() - pids)
        background += self._others(servers, awaited)
        return Chain(tuple(steps), end, len(steps) == len(visited), is_closed, tuple(awaited.values()), background)

    def _others(self, pids: set[int], awaited: dict[int, Thread]) -> tuple[Thread, ...]:
        threads = (thread for pid in sorted(pids) for thread in self._processes[pid].threads)
        return tuple(thread for thread in threads if thread.tid not in awaited and not self._is_runners(thread))

    def reach(self, starts: Iterable[Thread]) -> dict[int, Thread]:
        queue = list(starts)
        reached = {thread.tid: thread for thread in queue}
        for thread in queue:
            for step in self._steps_from(thread):
                if step.target.tid not in reached:
                    reached[step.target.tid] = step.target
                    queue.append(step.target)
        return reached

    def in_own_code(self, thread: Thread) -> bool:
        stack = self.stack(thread)
        return stack is not None and any(frame.own for frame in stack.frames_since_fork)

    def gil_holder(self, thread: Thread) -> Thread | None:
        """The blocked thread that keeps this one from running Python."""
        now_s = self._case.scene.at_s
        if thread.wait.call is not Call.FUTEX or not is_brief(thread, now_s):
            return None
        holders = (self._threads.get(stack.tid or 0) for stack in self._processes[thread.pid].stacks if stack.owns_gil)
        return next((each for each in holders if each and each is not thread and not is_brief(each, now_s)), None)

    def _speaker(self, pid: int) -> Thread | None:
        """The thread that stands for a whole process."""
        process = self._processes.get(pid)
        if process is None or not process.threads:
            return None
        return self._threads.get(self._case.tid if pid == self._case.pid else pid, process.threads[0])

    def _steps_from(self, thread: Thread) -> list[Step]:
        if thread.tid not in self._steps:
            self._steps[thread.tid] = self._find_steps(thread)
        return self._steps[thread.tid]

    def _find_steps(self, thread: Thread) -> list[Step]:
        if holder := self.gil_holder(thread):
            return [Step(thread, None, holder, for_gil=True)]
        steps = []
        for awaited in thread.wait.awaited:
            others = [self._speaker(pid) for pid in awaited.pids if pid != thread.pid]
            targets = others if awaited.tid is None else [self._threads.get(awaited.tid)]
            steps += [Step(thread, awaited, target) for target in targets if target]
        owned = any(each.tid is not None or each.dead for each in thread.wait.awaited)
        if not owned and thread.wait.call is not Call.STOPPED:
            steps += [Step(thread, None, helper) for helper in self._helpers(thread)]
        return steps

    def _helpers(self, waiter: Thread) -> list[Thread]:
        """Python's locks record no owner, so the threads that may be working for this one are told by their stacks."""
        process = self._processes[waiter.pid]
        if waiter is not self._speaker(waiter.pid) and not self._delegates(waiter) and not process.stacks_failed:
            return []
        others = [each for each in process.threads if each is not waiter and not self._is_runners(each)]
        others = [each for each in others if not self.gil_holder(each)]
        if process.stacks_failed:
            return others
        if self.stack(waiter) is None:
            return [each for each in others if self._may_be_the_real_waiter(each)]
        stacks = [(each, stack) for each in others if (stack := self.stack(each))]
        # Any thread of a server may be the one that answers.
        if waiter.pid not in self._case.family or self._delegates(waiter):
            working = [each for each, stack in stacks if not (each.wait.timed and only_beats(stack))]
            return working or [each for each, _ in stacks]
        return [each for each, stack in stacks if _works_for_others(each, stack)]

    def _may_be_the_real_waiter(self, thread: Thread) -> bool:
        """Go and its like park the main thread and wait in another. A ticking futex is only a runtime's timer."""
        wait = thread.wait
        sleeps = wait.call is Call.SLEEP or (wait.call is Call.EVENT_LOOP and bool(wait.timed))
        talks = any(set(each.pids) - {thread.pid} or (each.hidden and each.thing in _TALK) for each in wait.awaited)
        return sleeps or talks or bool(self._case.history.trails[thread.tid].woken_at)

    def _delegates(self, thread: Thread) -> bool:
        stack = self.stack(thread)
        inner = list(takewhile(lambda frame: not frame.own, stack.frames if stack else ()))
        names = {(frame.file, frame.function.rpartition(".")[2]) for frame in inner}
        to_itself = any(each.pids == (thread.pid,) and each.name for each in thread.wait.awaited)
        is_pool_thread = bool(inner) and inner[-1].function.endswith("_bootstrap")
        waits_on_pool = any(frame.file.startswith(_POOLS) for frame in inner) and not is_pool_thread
        return waits_on_pool or to_itself or not names.isdisjoint(_JOINS)

    def _is_runners(self, thread: Thread) -> bool:
        """A thread that carries the runner's messages or enforces its timeout cannot end a test's wait."""
        case, stack, wait = self._case, self.stack(thread), thread.wait
        if thread.pid != case.pid or thread.tid == case.tid:
            return False
        if any(pid in case.harness for awaited in wait.awaited for pid in awaited.pids):
            return True
        if stack:
            return belongs_to_runner(stack)
        if case.watchdog_at_s is None or wait.expires_s is None:
            return False
        return abs(wait.expires_s - case.watchdog_at_s) < _WATCHDOG_SLACK_S

    def _promise(self, step: Step, visited: set[int]) -> tuple[bool, ...]:
        """Of several threads, the one blocked for good in the user's own code is the likeliest cause."""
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
        )

    def _is_sole_hope(self, step: Step) -> bool:
        if step.for_gil:
            return True
        wait, awaited = step.waiter.wait, step.awaited
        if awaited is None or wait.timed is not False or len(wait.awaited) > 1 or len(awaited.pids) > 1:
            return False
        if awaited.tid is not None or step.target.wait.call is Call.STOPPED:
            return True
        # Any thread of the other process could act, unless it is a library's idle pool.
        others = [each for each in self._processes[step.target.pid].threads if each is not step.target]
        unread = self.stack(step.target) is None
        return not any(unread or self.stack(each) for each in others if not self._is_runners(each))


def belongs_to_runner(stack: ThreadStack) -> bool:
    """For any thread but the test's own."""
    return stack.name.startswith("pytest_timeout") or _only_in(stack, ("execnet/", "pytest_rerunfailures"))


def _works_for_others(thread: Thread, stack: ThreadStack) -> bool:
    # Before Python 3.12, asyncio waits for each child in a thread.
    reaps_for_asyncio = thread.wait.call is Call.CHILD and _only_in(stack, ("asyncio/",))
    runs_task = stack.is_inside("concurrent/futures/thread.py", "run") or (in_pool(stack) and bool(stack.own_frame))
    return stack.may_wake or reaps_for_asyncio or runs_task


def only_beats(stack: ThreadStack) -> bool:
    """It is in code of the user's that does nothing but wait and log, or in a library's monitor thread."""
    if stack.may_wake or stack.retries or in_pool(stack):
        return False
    return stack.own_frame is not None or _only_in(stack, ("tqdm/",))


def in_pool(stack: ThreadStack) -> bool:
    return any(frame.file.startswith(_POOLS) for frame in stack.frames)


def _only_in(stack: ThreadStack, libraries: tuple[str, ...]) -> bool:
    return stack.own_frame is None and any(frame.file.startswith(libraries) for frame in stack.frames)
