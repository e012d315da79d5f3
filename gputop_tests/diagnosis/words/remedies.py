"""What to do about each kind of hang, and about libraries' well-known ones. No advice goes without its evidence."""

from __future__ import annotations

import re
from typing import NamedTuple

from gputop_tests.diagnosis import causes
from gputop_tests.diagnosis.catalogue import GPU_RUNTIMES
from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.diagnosis.ranks import collectives
from gputop_tests.diagnosis.roles import is_runners, matches
from gputop_tests.diagnosis.situation import Situation
from gputop_tests.model.processes import Call, Thing

_IDLE_GPU = "An idle GPU will signal nothing: look for work that was never submitted, "
SAME_CALLS = "Every rank must make the same collective calls in the same order."
FORK = (
    "A fork copies held locks, and thread pools such as OpenMP's, without their threads. "
    "If that is the case here, use the spawn or forkserver start method."
)
_HELD_ALREADY = "Release the lock before the same thread takes it again, or make it re-entrant."
_FOR_KIND = {
    Kind.STOPPED: "SIGCONT resumes it.",
    Kind.SYNC_GPU_IDLE: _IDLE_GPU + "or a stream that waits for a host callback, an event or a value that never comes.",
    Kind.GPU_DRIVER: "Look in the kernel log for a GPU fault or reset; 'gputop-tests doctor' checks the card.",
    Kind.LOCK_ORDER: "If these threads take the same locks in different orders, make the order the same everywhere.",
    Kind.FORK_LOCK: FORK,
    Kind.IDLE_POOL: "A task is lost when its pool worker dies. concurrent.futures.ProcessPoolExecutor raises an error "
    "where multiprocessing.Pool waits for ever.",
    Kind.COLLECTIVE_MISMATCH: f"{SAME_CALLS} TORCH_DISTRIBUTED_DEBUG=DETAIL checks that.",
    Kind.EXIT_THREAD: "Stop and join the thread, or make it a daemon.",
    Kind.INHERITED_PIPE: "The pipe stays open while any process holds it. Give daemons their own stdout and stderr.",
    Kind.FILE_LOCK: "End the holder, or give this run a lock file of its own.",
}
# The libraries in which a futex wait may be a wait for a GPU. "_runtime" is IREE's Python module.
_DRIVE_A_GPU = (*GPU_RUNTIMES, "*iree*", "_runtime.*", "*shortfin*", "*vulkan*", "*cuda*", "*hip*", "*xla*", "*jax*")
_QUEUE_FEEDER = ("multiprocessing/queues.py", "_feed")
_TAKES_A_LOCK = re.compile(r"with [\w.]+:|.*\.acquire\(")


def for_kind(seen: Situation, kind: Kind) -> str | None:
    """The advice for a kind of hang, or for the variety of it that was seen. None where it would be a guess."""
    case, chain, end = seen.case, seen.chain, seen.chain.end
    locks = [step for step in chain.steps if step.awaited and step.awaited.thing in (Thing.MUTEX, Thing.FILE_LOCK)]
    match kind:
        case _ if any(step.target is step.waiter for step in locks):
            return _HELD_ALREADY
        case Kind.FUTEX if causes.terminates_a_pool(seen):
            return (
                "Pool.terminate() kills workers that may be using its queues' locks, and then waits for threads that "
                "need those locks. Let the pool finish, with close() and join()."
            )
        case Kind.DEADLOCK if locks:
            return "Take locks in one order everywhere."
        case Kind.FULL_PIPE if any(each.is_inside(*_QUEUE_FEEDER) for each in causes.family_stacks(case)):
            return "Empty a multiprocessing.Queue before joining the process that fills it."
        case Kind.FULL_PIPE:
            return "Read the child's output while it runs, as communicate() does, or send it to a file."
        case Kind.DEAD_OWNER if case.scene.processes[end.pid].forked and end.pid != case.pid:
            return "The fork copied this mutex while a thread held it. Use the spawn start method."
        case Kind.DEAD_OWNER:
            return "A thread ended while it held this mutex. Release it on every way out."
        case Kind.FUTEX_GPU_IDLE if matches(end.inner_library, _DRIVE_A_GPU) and not end.wait.awaited:
            return _IDLE_GPU + "or a fence value that nothing signals."
        case Kind.GPU_BUSY | Kind.GPU_PINNED if case.is_rank or any(map(collectives.in_a_group, case.family_processes)):
            return "This is how a collective that some rank never joined looks. Compare the ranks' stacks."
        case Kind.GPU_BUSY | Kind.GPU_PINNED:
            return "A kernel that never ends looks like this. So does one long kernel: give such a test more patience."
    if case.phase == "exit" and causes.wait_of(chain) is Thing.CHILD and kind not in _FOR_KIND:
        return "The process cannot exit before that child does. Stop the child where it was started."
    return _FOR_KIND.get(kind)


def _is_alone_with_a_lock(seen: Situation) -> bool:
    case, end = seen.case, seen.chain.end
    takers, stack = causes.lock_takers(seen), seen.graph.stack(end)
    if not (takers and stack and _TAKES_A_LOCK.match(stack.frames[0].source)) or len(case.family) > 1:
        return False
    others = ((each, seen.graph.stack(each)) for each in case.scene.processes[end.pid].threads if each is not end)
    return all(not stack or is_runners(case, each, stack) for each, stack in others)


class Hint(NamedTuple):
    """Advice that is recognised by the stack of a thread that the test waits for."""

    # As FILE:FUNCTION. The stack has a frame for each pattern, innermost first.
    frames: tuple[str, ...]
    advice: str
    # The only call of which it is true, if there is one.
    call: Call | None = None


HINTS = (
    Hint(
        ("zmq/sugar/context.py:*term",),
        "ZeroMQ's term() waits until every socket is closed and has delivered its messages, even to a peer that "
        "has gone. Close them all, with linger=0.",
    ),
    Hint(
        ("grpc/_channel.py:*", "grpc/_server.py:*"),
        "A gRPC handler is making a call itself. If that is to its own server, it needs a free thread there: "
        "raise max_workers, or call the function directly.",
    ),
    Hint(
        ("concurrent/futures/_base.py:*result", "concurrent/futures/thread.py:*run"),
        "A pool's task is waiting for a future. If that is queued in the same pool, it needs a free thread there.",
    ),
    Hint(
        ("*:*__del__",),
        "It is inside a finalizer, which the collector can run at any line, even one that holds the lock that the "
        "finalizer wants. Take no lock in __del__, or make it an RLock.",
        Call.FUTEX,
    ),
    Hint(
        ("*:*__del__",),
        "It is inside a finalizer, and finalizers run in no set order, so what this one needs may have gone. "
        "Close the object yourself, before what it depends on.",
    ),
    Hint(
        ("distributed/utils.py:sync", "distributed/client.py:*"),
        "dask keeps a task waiting for as long as no worker can take it. If it has not started, compare its resources= "
        "and workers= with what client.scheduler_info() lists.",
    ),
)


def from_stacks(seen: Situation) -> str | None:
    ours = (each for each in seen.chain.awaited if each.pid in seen.case.family)
    for thread, stack in ((each, stack) for each in ours if (stack := seen.graph.stack(each))):
        for hint in (each for each in HINTS if each.call in (None, thread.wait.call)):
            names = iter(f"{frame.file}:{frame.function}" for frame in stack.frames)
            if all(any(matches(name, (pattern,)) for name in names) for pattern in hint.frames):
                return hint.advice
    if _is_alone_with_a_lock(seen):
        return f"No other Python thread is there to release this lock, so its own may hold it. {_HELD_ALREADY}"
    return None
