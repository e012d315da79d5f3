"""Finds a thread to which no wait leads, but which keeps waking and may yet end the test's wait."""

from __future__ import annotations

from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.waits import Chain, WaitGraph, belongs_to_runner, in_pool, only_beats
from gputop_tests.model.processes import Call, Thing, Thread
from gputop_tests.model.stacks import ThreadStack


def possible_waker(case: Case, graph: WaitGraph, chain: Chain) -> Thread | None:
    expectant = {thread.pid for thread in chain.awaited if (stack := graph.stack(thread)) and stack.has_waker}
    if _has_unplaced_helper(case):
        ticking = (thread for thread in graph.reach(chain.background).values() if _keeps_waking(case, thread))
        if waker := next(ticking, None):
            return waker
    for thread in (*chain.awaited[1:], *chain.background):
        if not _keeps_waking(case, thread):
            continue
        if thread.pid in expectant and _dispatches(case, thread, graph.stack(thread)):
            return thread
        if thread.pid != case.pid and thread.pid in case.family and _child_may_act(case, graph, chain, thread):
            return thread
    return None


def _has_unplaced_helper(case: Case) -> bool:
    """The probe's stacks, which stand in when py-spy fails, do not say which thread is which."""
    unplaced = (stack for stack in case.scene.processes[case.pid].stacks if stack.tid is None)
    return any(not belongs_to_runner(stack) and not only_beats(stack) for stack in unplaced)


def _keeps_waking(case: Case, thread: Thread) -> bool:
    """A look may catch it between two sleeps."""
    looping = case.history.trails[thread.tid].looping
    return looping and bool(thread.wait.timed or case.still_for_s(thread) < case.hang_after_s)


def _dispatches(case: Case, thread: Thread, stack: ThreadStack | None) -> bool:
    if stack is None:
        # Each timer of a chain is a new thread, which may be younger than the stacks.
        return case.history.trails[thread.tid].role in case.history.departed_roles
    is_timer = {frame.file for frame in stack.frames if not frame.native} <= {"threading.py"}
    is_scheduler = stack.is_inside("sched.py", "run") or stack.is_inside("asyncio/base_events.py", "run_forever")
    return stack.retries or is_timer or is_scheduler


def _child_may_act(case: Case, graph: WaitGraph, chain: Chain, thread: Thread) -> bool:
    process, stack = case.scene.processes[thread.pid], graph.stack(thread)
    if _takes_any_caller(chain.end) or process.stacks_failed:
        return True
    if stack is None or not graph.in_own_code(thread):
        return False
    launchers = {each.pid for each in chain.awaited} - {case.pid}
    return stack.may_wake or in_pool(stack) or (thread.tid == thread.pid and process.parent in launchers)


def _takes_any_caller(thread: Thread) -> bool:
    """The kernel knows no other end until one connects."""
    return thread.wait.call is Call.FIFO_OPEN or any(each.thing is Thing.LISTENER for each in thread.wait.awaited)
