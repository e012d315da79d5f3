"""Finds a thread to which no wait leads, but which keeps waking and may yet end the test's wait."""

from __future__ import annotations

from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.waits import Chain, WaitGraph, in_pool
from gputop_tests.model.processes import Call, Thing, Thread
from gputop_tests.model.stacks import ThreadStack


def possible_waker(case: Case, graph: WaitGraph, chain: Chain) -> Thread | None:
    expectant = {thread.pid for thread in chain.awaited if (stack := graph.stack(thread)) and stack.has_waker}
    launchers = {thread.pid for thread in chain.awaited} - {case.pid}
    for thread in (*chain.awaited[1:], *chain.background):
        if not (thread.wait.timed and case.history.trails[thread.tid].looping):
            continue
        stack = graph.stack(thread)
        is_child = thread.pid != case.pid and thread.pid in case.family
        if is_child and (_takes_any_caller(chain.end) or case.scene.processes[thread.pid].stacks_failed):
            return thread
        is_launched = thread.tid == thread.pid and case.scene.processes[thread.pid].parent in launchers
        if stack and is_child and graph.in_own_code(thread) and (stack.may_wake or in_pool(stack) or is_launched):
            return thread
        if stack and thread.pid in expectant and (stack.retries or _runs_callbacks(stack)):
            return thread
    return None


def _takes_any_caller(thread: Thread) -> bool:
    """The kernel knows no other end until one connects."""
    return thread.wait.call is Call.FIFO_OPEN or any(each.thing is Thing.LISTENER for each in thread.wait.awaited)


def _runs_callbacks(stack: ThreadStack) -> bool:
    is_timer = {frame.file for frame in stack.frames if not frame.native} == {"threading.py"}
    return is_timer or stack.is_inside("sched.py", "run") or stack.is_inside("asyncio/base_events.py", "run_forever")
