"""Names the kind and the place of a hang. No grade depends on anything here."""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.diagnosis.ranks import collectives, culprits
from gputop_tests.diagnosis.roles import is_runners
from gputop_tests.diagnosis.situation import Situation
from gputop_tests.diagnosis.waits import Chain, WaitGraph
from gputop_tests.logformats.command_lines import SHELLS
from gputop_tests.model.clues import Task
from gputop_tests.model.processes import INTERPRETER, Call, Process, Thing, Thread
from gputop_tests.model.stacks import Frame, ThreadStack, is_event_loop, is_plumbing
from gputop_tests.model.test_ids import TestId

_LAST_LINK = {
    Thing.FILE_LOCK: Kind.FILE_LOCK,
    Thing.SOCKET: Kind.SOCKET,
    Thing.PIPE_DATA: Kind.PIPE,
    Thing.PIPE_ROOM: Kind.FULL_PIPE,
    Thing.CHILD: Kind.CHILD,
}
_LONE_CALL = {
    Call.FUTEX: Kind.FUTEX,
    Call.EVENT_LOOP: Kind.EVENT_LOOP,
    Call.ACCEPT: Kind.SOCKET,
}
# The waits that a thread of the same process could end.
_INWARD = (Call.FUTEX, Call.SLEEP, Call.RUNNING, Call.POLL, Call.EVENT_LOOP, Call.READ, Call.DEVICE)
_POOL_LOOPS = ("multiprocessing/pool.py", "concurrent/futures/process.py", "torch/utils/data/_utils/worker.py")
_POOL_THREADS = (*_POOL_LOOPS, "multiprocessing/queues.py")


def kind_of_hang(seen: Situation) -> Kind:
    case, graph, chain = seen.case, seen.graph, seen.chain
    end, things = chain.end, [step.awaited.thing for step in chain.steps if step.awaited]
    if end.wait.call is Call.STOPPED:
        return Kind.STOPPED
    if any(awaited.dead for awaited in end.wait.awaited):
        return Kind.DEAD_OWNER
    if collectives.differ(family_stacks(case)):
        return Kind.COLLECTIVE_MISMATCH
    if chain.is_cycle and Thing.PIPE_ROOM in things:
        return Kind.FULL_PIPE
    if chain.is_cycle and chain.is_closed:
        return Kind.DEADLOCK
    if any(each.wait.call is Call.DEVICE for each in seen.family):
        return Kind.SYNC_GPU_IDLE
    # A wait that ends outside the family has nothing to do with this worker's GPU.
    if end.wait.call is Call.FUTEX and case.gpus and end.pid in case.family:
        return Kind.FUTEX_GPU_IDLE
    if end.wait.call is Call.GPU:
        return Kind.GPU_DRIVER
    if len(lock_takers(seen)) > 1:
        return Kind.LOCK_ORDER
    if lost_in_a_fork(seen) or ((fork := fork_from_threads(seen)) and fork.child.wait.call is Call.FUTEX):
        return Kind.FORK_LOCK
    lead_stack = graph.stack(chain.awaited[0])
    inner = [(frame.file, frame.function) for frame in lead_stack.frames[:4]] if lead_stack else []
    if ("threading.py", "_shutdown") in inner:
        return Kind.EXIT_THREAD
    waits_on_pool = any(file == "multiprocessing/pool.py" for file, _ in inner) and not terminates_a_pool(seen)
    if not chain.steps and waits_on_pool and _pool_is_idle(seen):
        return Kind.IDLE_POOL
    is_stray = end.pid != case.pid and case.scene.processes[end.pid].parent not in case.family
    if things[-1:] == [Thing.PIPE_DATA] and is_stray:
        return Kind.INHERITED_PIPE
    named = next((_LAST_LINK[thing] for thing in reversed(things) if thing in _LAST_LINK), None)
    own = next((_LAST_LINK[each.thing] for each in end.wait.awaited if each.thing in _LAST_LINK), Kind.BLOCKED)
    return named or _LONE_CALL.get(end.wait.call, own)


def wait_of(chain: Chain) -> Thing | Call | None:
    """What the test's thread is blocked on, or else the call that it is in. None stands for the GIL."""
    first = chain.steps[0] if chain.steps else None
    if first and first.awaited and first.awaited.thing in (*_LAST_LINK, Thing.MUTEX, Thing.THREAD):
        return first.awaited.thing
    return None if first and first.for_gil else chain.awaited[0].wait.call


def place(case: Case, graph: WaitGraph, thread: Thread) -> Frame | None:
    """The thread's innermost line of the user's own code. While it runs an event loop, its coroutine is what waits."""
    stack, tasks = graph.stack(thread), awaiting(case, graph) if thread is graph.lead else []
    return (tasks[0].own_frame if tasks else None) or (stack.own_frame if stack else None)


def awaiting(case: Case, graph: WaitGraph) -> list[Task]:
    """The test's own task, then the one that it awaits, and so on. Empty unless its thread is in an event loop."""
    stack = graph.lead and graph.stack(graph.lead)
    inner = takewhile(lambda each: not each.own, stack.frames if stack else ())
    if not any(is_event_loop(each.file) for each in inner):
        return []
    tasks = {each.name: each for each in case.clues.tasks if each.loop_runs}
    function = TestId(case.test or "").function

    def is_the_test(task: Task) -> bool:
        return any(frame.own and frame.function == function for frame in task.frames)

    mains = sorted((each for each in tasks.values() if each.is_main), key=lambda each: each.own_frame is None)
    chain = [*filter(is_the_test, tasks.values()), *mains][:1]
    while chain and (awaited := [tasks[name] for name in chain[-1].awaits if name in tasks]):
        if awaited[0] in chain:
            break
        chain.append(awaited[0])
    return chain


def involved(case: Case) -> set[int]:
    """The ids of the threads that the test's wait leads to or that are running, apart from a shell's."""
    graph, processes = WaitGraph(case), case.scene.processes
    running = (each for each in case.scene.threads.values() if each.wait.call is Call.RUNNING and not graph.role(each))
    threads = (*running, *_on_the_path(graph))
    return {each.tid for each in threads if processes[each.pid].name not in (*SHELLS, "sleep")}


def awaited_children(case: Case) -> list[int]:
    """The worker's descendants that the test's wait leads to."""
    pids = dict.fromkeys(each.pid for each in _on_the_path(WaitGraph(case))) if len(case.family) > 1 else ()
    return [pid for pid in pids if pid in case.family and pid != case.pid]


def _on_the_path(graph: WaitGraph) -> list[Thread]:
    return [step.target for step in graph.follow(graph.lead).steps] if graph.lead else []


def culprits_place(case: Case) -> Frame | None:
    """Where the rank stands that holds up those which the test has started itself."""
    ranks = collectives.ranks_inside(case)
    culprit = culprits.find(ranks) if any(each.call for each in ranks) else None
    return culprit.guilty[0].place if culprit else None


def family_stacks(case: Case) -> list[ThreadStack]:
    return [stack for each in case.family_processes for stack in each.stacks]


def lock_takers(seen: Situation) -> list[Thread]:
    """If the chain's last thread is blocked taking a Python lock, all the threads of its process that are."""
    threads = seen.case.scene.processes[seen.chain.end.pid].threads if _takes_lock(seen, seen.chain.end) else ()
    return [each for each in threads if _takes_lock(seen, each)]


def lost_in_a_fork(seen: Situation) -> Thread | None:
    """Find a forked child whose only thread is in a futex wait, presumably for a thread that the fork did not copy."""
    for thread in seen.threads:
        process = seen.case.scene.processes[thread.pid]
        stack, parent = seen.graph.stack(thread), seen.case.scene.processes.get(process.parent)
        if stack and parent and thread.pid != seen.case.pid and len(process.threads) == 1:
            is_fork = any(other.frames[-2:] == stack.frames[-2:] for other in parent.stacks)
            in_event = bool(stack.frames) and stack.frames[0].file == "threading.py"
            for_a_thread = not in_event or seen.graph.role(thread) is not None
            if is_fork and for_a_thread and thread.wait.call is Call.FUTEX and not thread.wait.awaited:
                return thread
    return None


def poller(seen: Situation, about: Thread) -> int:
    """The id of the family's thread whose loop holds the test up, or 0.

    That is the test's own thread, one that it waits for, or one that runs a pool's task.
    """

    def holds_it_up(thread: Thread) -> bool:
        is_task = thread.tid == thread.pid and seen.graph.in_own_code(thread)
        naps = thread.wait.call in (Call.SLEEP, Call.RUNNING)
        return thread is seen.lead or (naps and (is_task or thread in seen.chain.awaited))

    threads = (each for each in (about, *seen.chain.awaited) if each.pid in seen.case.family and holds_it_up(each))
    return next((each.tid for each in threads if seen.wakes(each) and not seen.graph.role(each)), 0)


def terminates_a_pool(seen: Situation) -> bool:
    stack = seen.graph.stack(seen.lead)
    return stack is not None and stack.is_inside("multiprocessing/pool.py", "_terminate_pool")


def _pool_is_idle(seen: Situation) -> bool:
    """Whether no pool worker, process or thread, is running a task. False if any stack could not be read."""
    workers = [each for each in family_stacks(seen.case) if each.is_inside("multiprocessing/pool.py", "worker")]
    all_read = not any(each.stacks_failed for each in seen.case.family_processes)
    return all_read and not any(map(runs_a_task, workers))


def _takes_lock(seen: Situation, thread: Thread) -> bool:
    """Whether the thread is blocked taking a Python lock, other than one inside an Event, a Queue or a Future."""
    stack = seen.graph.stack(thread)
    if not stack or not stack.frames or thread.wait.call is not Call.FUTEX or thread.inner_library != INTERPRETER:
        return False
    return not stack.is_in_plumbing and not stack.frames[0].file.startswith("concurrent/")


class Fork(NamedTuple):
    child: Thread
    # The parent's threads that are older than the child.
    left_behind: tuple[Thread, ...]


def fork_from_threads(seen: Situation) -> Fork | None:
    """Find a forked child that waits on nothing outside itself, and whose parent had threads that it may need."""
    processes, retry = seen.case.scene.processes, seen.case.clues.retry
    for thread in dict.fromkeys((seen.chain.end, *seen.threads)):
        process, stack = processes[thread.pid], seen.graph.stack(thread)
        parent = processes.get(process.parent)
        if not (process.forked and thread.tid == thread.pid != seen.case.pid and thread.pid in seen.case.family):
            continue
        if not parent or not stack or (retry and retry.tid == thread.tid) or not _waits_inwardly(thread, stack):
            continue
        # A library's native threads do not set the user's own events and flags.
        in_own_python = bool(stack.caller and stack.caller.own) and thread.inner_library == INTERPRETER
        older = [each for each in _older_threads(seen, parent, process) if seen.graph.stack(each) or not in_own_python]
        if older:
            return Fork(thread, tuple(older))
    return None


def runs_a_task(stack: ThreadStack) -> bool:
    """Whether the stack is anything other than that of a pool's worker waiting for its next task."""
    frames = stack.frames_since_fork
    depth = next((index for index, frame in enumerate(frames) if frame.file in _POOL_LOOPS), None)
    if depth is None:
        return True
    return frames[depth - 1].file != "multiprocessing/queues.py" if depth else "get(" not in frames[0].source


def _waits_inwardly(thread: Thread, stack: ThreadStack) -> bool:
    wait = thread.wait
    outward = any(each.thing is not Thing.MUTEX and each.pids != (thread.pid,) for each in wait.awaited)
    in_queue = any(each.file.startswith("multiprocessing/") and is_plumbing(each.file) for each in stack.frames[:3])
    return wait.call in _INWARD and not (outward or in_queue or collectives.call_of(stack)) and runs_a_task(stack)


def _older_threads(seen: Situation, parent: Process, child: Process) -> list[Thread]:
    """The parent's threads that predate the child, apart from the runner's and a pool's, which a child never needs.

    Ids are given out in order, so they break a tie between start times.
    """

    def matters(thread: Thread) -> bool:
        stack = seen.graph.stack(thread)
        serves_pool = stack is not None and any(each.file in _POOL_THREADS for each in stack.frames)
        return not serves_pool and not is_runners(seen.case, thread, stack)

    is_older = (each for each in parent.threads if (each.started, each.tid) < (child.threads[0].started, child.pid))
    return [each for each in is_older if each.tid not in (parent.pid, seen.case.tid) and matters(each)]
