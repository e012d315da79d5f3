"""The rules. docs/verdicts.md and docs/reference/waits.md give them in prose."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from gputop_tests.diagnosis import causes, explanation
from gputop_tests.diagnosis.case import Case, Finding, Level
from gputop_tests.diagnosis.gpu import GpuActivity, activity
from gputop_tests.diagnosis.unlinked import possible_waker
from gputop_tests.diagnosis.waits import Chain, WaitGraph, belongs_to_runner
from gputop_tests.model.processes import Call, Thing, Thread
from gputop_tests.model.stacks import ThreadStack

_DEBUGGER_FILES = re.compile(r"(^|/)(pdb|bdb|pydevd|pudb/debugger)\.py$")
_UNTIMED_SOURCE = re.compile(r"\.(acquire|wait|join)\(\)")
_GPU_DOUBTS = {
    GpuActivity.PINNED: "gpu-pinned",
    GpuActivity.SHARED: "gpu-shared",
    GpuActivity.UNKNOWN: "gpu-unknown",
    GpuActivity.FAULTY: "gpu-fault",
}
_HIDDEN = {Thing.REMOTE: "remote-wait", Thing.LISTENER: "remote-wait", Thing.TERMINAL: "terminal-wait"}

# A level, a kind, and the thread that the kind is about.
_Ruling = tuple[Level, str, Thread]


def diagnose(case: Case) -> Finding:
    graph = WaitGraph(case)
    lead = graph.lead
    if lead is None:
        return Finding(Level.WAITING, "unseen")
    chain = graph.follow(lead)
    level, kind, thread = _rule(case, graph, chain, lead)
    finding = explanation.explain(case, graph, chain, Finding(level, kind, _is_proven(chain)), thread)
    # A background thread in the user's own code is taken to work for the test; a library's only might.
    trusted = graph.reach([*chain.awaited, *filter(graph.in_own_code, chain.background)]).values()
    dependencies = _awaited_pids(case, trusted)
    if _polls(case, graph, lead):
        dependencies |= {pid for lock in case.scene.lock_files for pid in lock.pids} - case.family - case.monitor
    bystanders = _awaited_pids(case, graph.reach(chain.background).values()) - dependencies
    return replace(finding, dependencies=dependencies, bystanders=bystanders)


def _rule(case: Case, graph: WaitGraph, chain: Chain, lead: Thread) -> _Ruling:
    if healthy := _healthy(case, graph, chain, lead):
        return Level.HEALTHY, healthy, lead
    if case.spin:
        threads = case.scene.processes[case.spin.pid].threads if case.spin.pid in case.scene.processes else ()
        busy = next((thread for thread in threads if thread.wait.call is Call.RUNNING), lead)
        pinned = case.doubtful_gpu and activity(case.doubtful_gpu) is GpuActivity.PINNED
        return Level.SUSPECT, "gpu-pinned" if pinned else "spin", busy
    if (retrier := _backs_off(case, chain)) and case.quiet_s >= case.hang_after_s:
        return Level.SUSPECT, "retry-loop", retrier
    if timer := next((each for each in (*chain.awaited, *chain.background) if _expires_soon(case, graph, each)), None):
        return Level.WAITING, "timer", timer
    watched_s = case.scene.at_s - case.history.trails[lead.tid].first_seen_s
    if case.quiet_s < case.hang_after_s or watched_s < case.hang_after_s / 4:
        return Level.WAITING, "quiet", lead
    if not _is_proven(chain):
        if doubt := _doubt(case, graph, chain, lead):
            return doubt
        if restless := next((each for each in chain.awaited if _just_moved(case, each)), None):
            return Level.WAITING, "quiet", restless
    blind = not _stacks_show_no_timeouts(case)
    for thread in (*chain.awaited, *chain.background):
        if (blind or thread.pid != case.pid) and _may_time_out(case, thread):
            return Level.SUSPECT, "unseen-wait", thread
    if alarmed := next((each for each in chain.awaited if _awaits_alarm(case, graph, each)), None):
        return Level.SUSPECT, "alarm", alarmed
    return Level.HANG, causes.kind_of_hang(case, graph, chain), chain.end


def _healthy(case: Case, graph: WaitGraph, chain: Chain, lead: Thread) -> str | None:
    processes = case.scene.processes
    involved = {thread.pid for thread in chain.awaited} | (case.family & processes.keys())
    for process in (processes[pid] for pid in involved):
        held = any(thread.wait.call is Call.DEBUGGER for thread in process.threads) and not process.disturbed
        if held or any(map(_at_prompt, process.stacks)):
            return "debugger"
    if any(thread.wait.call is Call.SUSPENDED for thread in chain.awaited):
        return "suspended"
    if case.history.downloading & case.family or any(activity(use) is GpuActivity.WORKING for use in case.gpus):
        return "working"
    advanced = case.history.trails[lead.tid].advanced and not _backs_off(case, chain)
    if not case.spin and (case.history.starved & involved or advanced):
        return "working"
    writes = (awaited for thread in chain.awaited for awaited in thread.wait.awaited)
    if any(each.thing is Thing.PIPE_ROOM and not case.monitor.isdisjoint(each.pids) for each in writes):
        return "output-blocked"
    # That worker gets the verdict. Ending it lets this one pass.
    comes_back = chain.is_cycle and chain.end is lead
    if not comes_back and any(thread.pid in case.colleagues for thread in chain.awaited):
        return "waits-for-worker"
    return None


def _doubt(case: Case, graph: WaitGraph, chain: Chain, lead: Thread) -> _Ruling | None:
    """Why this cannot be told from work."""
    readings = [*case.gpus, *filter(None, [case.doubtful_gpu])]
    gpu_doubt = next((_GPU_DOUBTS[state] for state in _GPU_DOUBTS if state in map(activity, readings)), None)
    if gpu_doubt == "gpu-pinned":
        return Level.SUSPECT, gpu_doubt, lead
    for thread in chain.awaited:
        if _polls(case, graph, thread):
            return Level.SUSPECT, "retry-loop" if case.repeated_line else "poll-loop", thread
    if waker := possible_waker(case, graph, chain):
        return Level.SUSPECT, "poll-loop", waker
    blind = not _stacks_show_no_timeouts(case)
    for thread in chain.awaited:
        wait = thread.wait
        if wait.call is Call.SLEEP:
            return Level.SUSPECT, "long-sleep", thread
        if wait.call in (Call.DISK, Call.CONNECT):
            return Level.SUSPECT, "io-wait", thread
        if blind or thread.pid != case.pid:
            if hidden := next((each for each in wait.awaited if each.hidden), None):
                return Level.SUSPECT, _HIDDEN.get(hidden.thing, "unseen-wait"), thread
            if wait.call is Call.UNKNOWN or any(_is_unseen(case, pid) for each in wait.awaited for pid in each.pids):
                return Level.SUSPECT, "unseen-wait", thread
    for thread in (*chain.awaited, *chain.background):
        if any(each.thing is Thing.REMOTE for each in thread.wait.awaited):
            return Level.SUSPECT, "remote-wait", thread
        if any(each.thing is Thing.SOCKET and each.hidden and each.name for each in thread.wait.awaited):
            return Level.SUSPECT, "unseen-wait", thread
    if gpu_doubt:
        return Level.SUSPECT, gpu_doubt, lead
    return (Level.SUSPECT, "busy-peer", lead) if case.bystander_works else None


def _backs_off(case: Case, chain: Chain) -> Thread | None:
    """Each of its sleeps may be new, and longer than the last, but what it prints between them is not."""
    sleepers = (thread for thread in chain.awaited if case.repeated_line and thread.wait.call is Call.SLEEP)
    return next((thread for thread in sleepers if case.history.trails[thread.tid].moves), None)


def _is_proven(chain: Chain) -> bool:
    wait = chain.end.wait
    dead_owner = wait.timed is False and len(wait.awaited) == 1 and wait.awaited[0].dead
    return chain.is_closed and (chain.is_cycle or dead_owner or wait.call is Call.STOPPED)


def _expires_soon(case: Case, graph: WaitGraph, thread: Thread) -> bool:
    trail = case.history.trails[thread.tid]
    if trail.looping or graph.gil_holder(thread):
        return False
    if thread.wait.call is Call.RUNNING:
        return True
    if trail.expires_s is None:
        # Of a sleep whose length cannot be read, it is only known how long it has lasted.
        return thread.wait.call is Call.SLEEP and case.still_for_s(thread) < case.timer_horizon_s
    return trail.expires_s - case.scene.at_s <= case.timer_horizon_s


def _may_time_out(case: Case, thread: Thread) -> bool:
    """A timeout that cannot be read has had its chance once any that would be left to expire has expired."""
    unknown = thread.wait.timed is None or (thread.wait.timed and thread.wait.expires_s is None)
    if not unknown or (thread.wait.call is Call.SLEEP and case.history.trails[thread.tid].looping):
        return False
    return thread.runs is None or case.still_for_s(thread) < case.timer_horizon_s + case.hang_after_s


def _awaits_alarm(case: Case, graph: WaitGraph, thread: Thread) -> bool:
    stack, longest_s = graph.stack(thread), case.timer_horizon_s + case.hang_after_s
    if case.scene.processes[thread.pid].may_have_timer:
        return case.quiet_s < longest_s
    return stack is not None and case.quiet_s < min(stack.alarm_s, longest_s)


def _polls(case: Case, graph: WaitGraph, thread: Thread) -> bool:
    """It keeps waking up to do something, as opposed to making one wait over and over."""
    trail, stack = case.history.trails[thread.tid], graph.stack(thread)
    if len(trail.woken_at) > 1 and case.scene.at_s - trail.woken_at[-1] < case.hang_after_s:
        return True
    if not trail.looping or graph.gil_holder(thread):
        return False
    may_retry = stack is None or stack.retries or case.scene.processes[thread.pid].stacks_dated
    if thread.wait.call is Call.RUNNING:
        return may_retry
    return bool(thread.wait.timed) and (may_retry or thread.wait.call in (Call.SLEEP, Call.EVENT_LOOP))


def _just_moved(case: Case, thread: Thread) -> bool:
    trail = case.history.trails[thread.tid]
    woken = bool(trail.woken_at) and case.scene.at_s - trail.woken_at[-1] < case.hang_after_s
    return woken or thread.wait.call is Call.RUNNING


def _stacks_show_no_timeouts(case: Case) -> bool:
    """Without ptrace, the source lines of the probe's stacks can stand in for the calls' arguments."""
    process = case.scene.processes[case.pid]
    if all(thread.wait.timed is not None for thread in process.threads):
        return False
    waiting = [stack for stack in process.stacks if stack.tid == case.tid or not belongs_to_runner(stack)]
    return (
        len(process.stacks) >= len(process.threads)
        and all(stack.frames and _UNTIMED_SOURCE.search(stack.frames[0].source) for stack in waiting)
        and all(stack.frames[0].file == "threading.py" or "acquire" in stack.frames[0].source for stack in waiting)
    )


def _is_unseen(case: Case, pid: int) -> bool:
    return pid not in case.scene.processes


def _at_prompt(stack: ThreadStack) -> bool:
    prompts = ("interaction", "do_wait_suspend")
    return any(frame.function.endswith(prompts) and _DEBUGGER_FILES.search(frame.file) for frame in stack.frames)


def _awaited_pids(case: Case, threads: Iterable[Thread]) -> frozenset[int]:
    pids = frozenset(pid for thread in threads for awaited in thread.wait.awaited for pid in awaited.pids)
    return pids - case.family - case.monitor
