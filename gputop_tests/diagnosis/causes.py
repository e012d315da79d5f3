"""Names the kind of a hang, and knows the usual remedies."""

from __future__ import annotations

import re

from gputop_tests.diagnosis import collectives
from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.waits import Chain, WaitGraph
from gputop_tests.model.processes import Call, Thing, Thread
from gputop_tests.model.stacks import ThreadStack

_TAKES_LOCK = re.compile(r"acquire\(|^with [\w.\[\]]+(, [\w.\[\]]+)*:")

REMEDIES = {
    "deadlock": "Take locks in one order everywhere, and never take one that the same thread already holds.",
    "lock-order": "If these threads take the same locks in different orders, make the order the same everywhere.",
    "dead-owner": "A thread ended, or was lost in a fork, while it held this mutex. After threads have started, "
    "use the spawn start method, not fork.",
    "fork-lock": "A fork copies held locks, and thread pools such as OpenMP's, without their threads. "
    "If that is the case here, use the spawn or forkserver start method.",
    "full-pipe": "Read the child's output while it runs, with communicate(), or send it to a file. "
    "Empty a multiprocessing.Queue before joining the process that fills it.",
    "inherited-pipe": "The pipe stays open while any process holds it. Give daemons their own stdout and stderr.",
    "file-lock": "End the holder, or give this run a lock file of its own.",
    "idle-pool": "A task is lost when its pool worker dies. concurrent.futures.ProcessPoolExecutor raises an error "
    "where multiprocessing.Pool waits for ever.",
    "collective-mismatch": "Every rank must make the same collective calls in the same order. "
    "TORCH_DISTRIBUTED_DEBUG=DETAIL checks that.",
    "exit-thread": "Stop and join the thread, or make it a daemon.",
    "stopped": "SIGCONT resumes it.",
    "futex-gpu-idle": "An idle GPU will signal nothing: look for work that was never submitted, "
    "or a fence value that nothing signals.",
    "gpu-driver": "Look in the kernel log for a GPU fault or reset; 'gputop-tests doctor' checks the card.",
    "gpu-pinned": "This is how a collective that some rank never joined looks, and a kernel that spins. "
    "Compare the ranks' stacks.",
    "stale-lock": "If a killed build left that lock file behind, delete it.",
}

_LAST_LINK = {
    Thing.FILE_LOCK: "file-lock",
    Thing.SOCKET: "socket",
    Thing.PIPE_DATA: "pipe",
    Thing.PIPE_ROOM: "full-pipe",
    Thing.CHILD: "child",
}
_LONE_CALL = {Call.FUTEX: "futex", Call.EVENT_LOOP: "event-loop", Call.GPU: "gpu-driver", Call.ACCEPT: "socket"}


def kind_of_hang(case: Case, graph: WaitGraph, chain: Chain) -> str:
    end, things = chain.end, [step.awaited.thing for step in chain.steps if step.awaited]
    if end.wait.call is Call.STOPPED:
        return "stopped"
    if any(awaited.dead for awaited in end.wait.awaited):
        return "dead-owner"
    if collectives.differ(family_stacks(case)):
        return "collective-mismatch"
    if chain.is_cycle and Thing.PIPE_ROOM in things:
        return "full-pipe"
    if chain.is_cycle and chain.is_closed:
        return "deadlock"
    # Where the wait has left the family, what happens at its far end is not this worker's GPU's doing.
    if end.wait.call is Call.FUTEX and case.gpus and end.pid in case.family:
        return "futex-gpu-idle"
    if end.wait.call is Call.GPU:
        return "gpu-driver"
    if len(lock_takers(case, graph, chain)) > 1:
        return "lock-order"
    if end.pid != case.pid and _waits_for_a_lost_thread(case, graph, end) and _is_fork(case, graph, end):
        return "fork-lock"
    lead_stack = graph.stack(chain.awaited[0])
    inner = [(frame.file, frame.function) for frame in lead_stack.frames[:4]] if lead_stack else []
    if ("threading.py", "_shutdown") in inner:
        return "exit-thread"
    if not chain.steps and any(file == "multiprocessing/pool.py" for file, _ in inner):
        return "idle-pool"
    is_stray = end.pid != case.pid and case.scene.processes[end.pid].parent not in case.family
    if things[-1:] == [Thing.PIPE_DATA] and is_stray:
        return "inherited-pipe"
    named = next((_LAST_LINK[thing] for thing in reversed(things) if thing in _LAST_LINK), None)
    own = next((_LAST_LINK[each.thing] for each in end.wait.awaited if each.thing in _LAST_LINK), "blocked")
    return named or _LONE_CALL.get(end.wait.call, own)


def remedy(kind: str, chain: Chain) -> str | None:
    takes_locks = any(step.awaited and step.awaited.thing in (Thing.MUTEX, Thing.FILE_LOCK) for step in chain.steps)
    return None if kind == "deadlock" and not takes_locks else REMEDIES.get(kind)


def family_stacks(case: Case) -> list[ThreadStack]:
    return [stack for pid, each in case.scene.processes.items() if pid in case.family for stack in each.stacks]


def lock_takers(case: Case, graph: WaitGraph, chain: Chain) -> list[Thread]:
    """The threads beside the chain's end that are blocked taking a Python lock, if it is so itself."""
    if not _takes_lock(graph.stack(chain.end)):
        return []
    threads = case.scene.processes[chain.end.pid].threads
    return [each for each in threads if each.wait.call is Call.FUTEX and _takes_lock(graph.stack(each))]


def _takes_lock(stack: ThreadStack | None) -> bool:
    """An Event or a Queue waits on a lock too, inside the threading module."""
    top = stack.frames[0] if stack and stack.frames else None
    return top is not None and top.file != "threading.py" and bool(_TAKES_LOCK.search(top.source))


def _waits_for_a_lost_thread(case: Case, graph: WaitGraph, thread: Thread) -> bool:
    """It takes a lock, or is its process's only thread and waits in native code for another."""
    stack, is_alone = graph.stack(thread), len(case.scene.processes[thread.pid].threads) == 1
    in_native_code = bool(stack and stack.frames and stack.frames[0].file != "threading.py")
    waits_within = thread.wait.call is Call.FUTEX and not thread.wait.awaited
    return _takes_lock(stack) or (is_alone and in_native_code and waits_within)


def _is_fork(case: Case, graph: WaitGraph, thread: Thread) -> bool:
    stack, parent = graph.stack(thread), case.scene.processes.get(case.scene.processes[thread.pid].parent)
    return bool(stack and parent and any(other.frames[-2:] == stack.frames[-2:] for other in parent.stacks))
