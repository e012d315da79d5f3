"""The verdict, as one table. The first rule that finds something decides. docs/verdicts.md gives it in prose."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gputop_tests.diagnosis import catalogue, causes
from gputop_tests.diagnosis.case import Grade
from gputop_tests.diagnosis.catalogue import Role
from gputop_tests.diagnosis.gpu import GpuActivity, activity, at_idle_power, may_be_own_work
from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.diagnosis.progress.effort import Effort
from gputop_tests.diagnosis.progress.trails import is_brief
from gputop_tests.diagnosis.roles import matches
from gputop_tests.diagnosis.situation import Situation
from gputop_tests.diagnosis.waits import awaited_pids, is_door
from gputop_tests.model.processes import INTERPRETER, Call, Thing, Thread

_DEBUGGER_FILES = re.compile(r"(^|/)(pdb|bdb|pydevd|pudb/debugger)\.py$")
_GPU_KINDS = {
    GpuActivity.FAULTY: Kind.GPU_FAULT,
    GpuActivity.BUSY: Kind.GPU_BUSY,
    GpuActivity.SHARED: Kind.GPU_SHARED,
    GpuActivity.UNKNOWN: Kind.GPU_UNKNOWN,
}
# A driver's load is an average, so it goes on showing the last kernel for a moment.
_GPU_LAG_S = 3.0
# A kernel that never ends reads 100%, and a desktop a few percent.
_PARTIAL_LOAD = range(5, 95)


class Ruling(NamedTuple):
    kind: Kind
    # The thread that made the rule apply.
    about: Thread


def _first(kind: Kind, threads: Iterable[Thread]) -> Ruling | None:
    return next((Ruling(kind, thread) for thread in threads), None)


def _if(condition: object, kind: Kind, seen: Situation) -> Ruling | None:
    return Ruling(kind, seen.lead) if condition else None


# Progress, and good reasons to make none


def is_being_debugged(seen: Situation) -> Ruling | None:
    """A debugger holds a process that the test depends on, or is at its prompt there."""
    processes = seen.case.scene.processes
    involved = [processes[pid] for pid in {each.pid for each in (*seen.chain.awaited, *seen.family)}]
    held = (
        each.wait.call is Call.DEBUGGER for process in involved if not process.disturbed for each in process.threads
    )
    frames = (frame for process in involved for stack in process.stacks for frame in stack.frames)
    prompts = (each for each in frames if each.function.endswith(("interaction", "do_wait_suspend")))
    is_at_prompt = any(_DEBUGGER_FILES.search(each.file) for each in prompts)
    return _if(seen.case.has_debugger or any(held) or is_at_prompt, Kind.DEBUGGER, seen)


def is_suspended(seen: Situation) -> Ruling | None:
    """The test, or a process that it waits for, was suspended, as by Ctrl-Z."""
    return _if(any(each.wait.call is Call.SUSPENDED for each in seen.chain.awaited), Kind.SUSPENDED, seen)


def downloads_or_is_starved(seen: Situation) -> Ruling | None:
    """The family moves data over TCP in quantity, or wants a CPU for work and is kept waiting."""
    return _if(seen.case.trails.downloading or seen.account.starved, Kind.WORKING, seen)


def its_kernels_finish(seen: Situation) -> Ruling | None:
    """The GPU works its way through the family's queues, whatever the threads wait in meanwhile."""
    return _if(seen.case.trails.packets_finished, Kind.WORKING, seen)


def reaches_a_new_wait(seen: Situation) -> Ruling | None:
    """The test's thread is in a wait, or a spin, where it has not been before."""
    return _if(seen.case.trail(seen.lead).advanced and not repeats_itself(seen), Kind.WORKING, seen)


def loop_advances(seen: Situation) -> Ruling | None:
    """A loop of the test's, or of a thread that it waits for, has got further: its variables hold something new."""
    own = (each for each in seen.chain.awaited if each.pid in seen.case.family)
    return _first(Kind.WORKING, (each for each in own if seen.case.trail(each).stepped))


def counts_up(seen: Situation) -> Ruling | None:
    """The test's output shows a rising "n/N"."""
    return _if(seen.case.counted_up, Kind.WORKING, seen)


def receives_data(seen: Situation) -> Ruling | None:
    """The test receives data, however little.

    A pipe or local socket counts only in the test's own process, because elsewhere it usually carries a log.
    """
    case = seen.case
    for thread in (each for each in seen.chain.awaited if each.pid in case.family):
        takes_it = thread.pid == case.pid and case.test and seen.graph.role(thread) is not Role.COLLECTS_OUTPUT
        if (case.trail(thread).received and _is_client(thread)) or (case.trail(thread).read and takes_it):
            return Ruling(Kind.WORKING, seen.lead)
    return None


def is_handed_data(seen: Situation) -> Ruling | None:
    """A library's thread receives data and hands it to the test, as with gRPC.

    Two of these must hold, since a keep-alive shows only the first: the process has received data, the test's thread
    has been woken, and its variables have changed.
    """
    case, lead = seen.case, seen.lead
    connections = {each.inode for each in case.scene.processes[case.pid].connections}
    if any(each.inode in connections for each in lead.wait.awaited):
        return None
    signs = (case.pid in case.trails.receiving, seen.was_just_woken(lead), bool(case.trail(lead).changes))
    return _if(sum(signs) >= 2 and lead.wait.call not in (Call.SLEEP, Call.RUNNING), Kind.WORKING, seen)


def gets_results_from_its_gpu(seen: Situation) -> Ruling | None:
    """A thread keeps returning from blocking waits while its GPU works. effort.py covers the waits that spin."""
    case = seen.case
    working = [use.gpu for use in case.gpus if may_be_own_work(use)]
    if not working:
        return None
    drivers = {each.pid for each in seen.family if matches(each.library, catalogue.GPU_RUNTIMES)} or case.family
    for thread in (each for each in seen.family if each.pid in drivers):
        trail, call, stack = case.trail(thread), thread.wait.call, seen.graph.stack(thread)
        may_drive_it = seen.graph.role(thread) in (None, Role.GPU_FEEDER, Role.LIVENESS_POLL)
        if not may_drive_it or call in (Call.RUNNING, Call.DEVICE):
            continue
        in_runtime = matches(thread.inner_library, catalogue.GPU_RUNTIMES)
        if stack and thread.tid not in (case.tid, thread.pid) and not in_runtime:
            continue
        returned = seen.was_just_woken(thread) and (in_runtime or call in (Call.FUTEX, Call.GPU))
        paces = stack and seen.now_s == trail.still_since_s and any(gpu.busy_pct in _PARTIAL_LOAD for gpu in working)
        if returned or trail.changes or (paces and call is Call.SLEEP):
            return Ruling(Kind.WORKING, seen.lead)
    return None


def nobody_reads_the_output(seen: Situation) -> Ruling | None:
    """The test is blocked writing its output, because whatever reads the monitor's output has stopped."""
    writes = (each for thread in seen.chain.awaited for each in thread.wait.awaited if each.thing is Thing.PIPE_ROOM)
    return _if(any(not seen.case.monitor.isdisjoint(each.pids) for each in writes), Kind.OUTPUT_BLOCKED, seen)


def waits_for_another_worker(seen: Situation) -> Ruling | None:
    """The test waits for another worker. That one gets the verdict, since ending it lets this one go on."""
    comes_back = seen.chain.is_cycle and seen.chain.end is seen.lead
    waits = any(each.pid in seen.case.colleagues for each in seen.chain.awaited)
    return _if(waits and not comes_back, Kind.WAITS_FOR_WORKER, seen)


# Too early to say


def own_timeout_is_due(seen: Situation) -> Ruling | None:
    """The test's own sleep or timeout ends within the patience, so it is left to expire."""
    if seen.case.quiet_s >= seen.case.patience_s or repeats_itself(seen):
        return None
    own = (each for each in seen.chain.awaited if seen.graph.role(each) is not Role.RENEWED_WAIT)
    return _first(Kind.TIMER, filter(seen.has_timer, own))


def not_quiet_for_long(seen: Situation) -> Ruling | None:
    """--hang-after has not passed, the threads were only just seen, or their CPU time may yet prove to be work."""
    case = seen.case
    watched_s = seen.now_s - case.trail(seen.lead).first_seen_s
    is_early = case.quiet_s < case.hang_after_s or watched_s < case.hang_after_s / 4
    return _if(is_early or seen.account.overall is Effort.UNSURE, Kind.QUIET, seen)


def may_have_left_its_loop(seen: Situation) -> Ruling | None:
    """The test was in a loop, and is now in a new wait. The next look will show whether that is part of the loop."""
    return _if(seen.case.trail(seen.lead).strayed and not is_brief(seen.lead, seen.now_s), Kind.QUIET, seen)


def gpu_has_only_just_stopped(seen: Situation) -> Ruling | None:
    """The GPU's load lasted a moment longer than the test's progress. It must be idle for --hang-after too."""
    case = seen.case
    lagged = (
        case.restless_gpu and 0 < case.gpus_idle_s < case.hang_after_s and case.quiet_s - case.gpus_idle_s < _GPU_LAG_S
    )
    return _if(lagged and all(activity(use) is GpuActivity.IDLE for use in case.gpus), Kind.QUIET, seen)


# Proven


def nothing_can_end_the_wait(seen: Situation) -> Ruling | None:
    """The chain ends in a cycle, a dead owner or a stopped process.

    If the chain leaves the worker's process, a pending timer spoils the proof, since it may yet signal another process.
    """
    chain, wait = seen.chain, seen.chain.end.wait
    dead_owner = wait.timed is False and len(wait.awaited) == 1 and wait.awaited[0].dead
    if not (chain.is_closed and (chain.is_cycle or dead_owner or wait.call is Call.STOPPED)):
        return None
    crosses = any(step.target.pid != seen.case.pid for step in chain.steps)
    return None if crosses and (has_a_timer(seen) or expects_a_signal(seen, children_only=True)) else is_blocked(seen)


# May be working


def gpu_is_not_idle(seen: Situation) -> Ruling | None:
    """One of the test's GPUs is busy, shared, faulty or unreadable, or has been within --hang-after."""
    case = seen.case
    recent = [case.restless_gpu] if case.restless_gpu and case.gpus_idle_s < case.hang_after_s else []
    for state, kind in _GPU_KINDS.items():
        if use := next((each for each in (*case.gpus, *recent) if activity(each) is state), None):
            return Ruling(Kind.GPU_PINNED if kind is Kind.GPU_BUSY and at_idle_power(use) else kind, seen.lead)
    return _if(not case.gpus and any(each.wait.call is Call.DEVICE for each in seen.family), Kind.GPU_UNKNOWN, seen)


def spins(seen: Situation) -> Ruling | None:
    """A thread burns CPU while its memory stands still, which a tight computation also does."""
    return _first(Kind.SPIN, filter(seen.spins, seen.threads))


def repeats_itself(seen: Situation) -> Ruling | None:
    """The test sleeps between retries and keeps printing the same lines. With back-off, each sleep may look new."""
    sleepers = (each for each in seen.chain.awaited if seen.case.repeated_line and each.wait.call is Call.SLEEP)
    return _first(Kind.RETRY_LOOP, (each for each in sleepers if seen.case.trail(each).moves))


def polls(seen: Situation) -> Ruling | None:
    """The test, or a thread that it waits for, goes round a loop that may have a deadline of its own."""

    def naps(thread: Thread) -> bool:
        # A look that catches a thread awake must not change what kind of thread it is.
        return thread.wait.call in (Call.SLEEP, Call.RUNNING) and not seen.case.trail(thread).between_waits

    own = (each for each in seen.chain.awaited if each is seen.lead or naps(each))
    pollers = (each for each in own if seen.wakes(each) and seen.graph.role(each) is not Role.RENEWED_WAIT)
    return _first(Kind.RETRY_LOOP if seen.case.repeated_line else Kind.POLL_LOOP, pollers)


def sleeps_long(seen: Situation) -> Ruling | None:
    """The test, or a thread that it waits for, is in a sleep that outlasts the patience."""
    sleepers = (each for each in seen.chain.awaited if each.wait.call is Call.SLEEP)
    return _first(Kind.LONG_SLEEP, (each for each in sleepers if seen.graph.role(each) is not Role.HOUSEKEEPING))


def waits_on_a_disk(seen: Situation) -> Ruling | None:
    """A thread is in an uninterruptible wait, or is still connecting."""
    return _first(Kind.IO_WAIT, (each for each in seen.threads if each.wait.call in (Call.DISK, Call.CONNECT)))


def waits_on_another_machine(seen: Situation) -> Ruling | None:
    """A thread waits for a peer on another machine, where we cannot see whether it works."""
    return _first(Kind.REMOTE_WAIT, (each for each in seen.threads if _waits_on(each, Thing.REMOTE)))


def waits_on_a_terminal(seen: Situation) -> Ruling | None:
    """A thread waits for someone to type."""
    return _first(Kind.TERMINAL_WAIT, (each for each in seen.threads if _waits_on(each, Thing.TERMINAL)))


def a_wait_cannot_be_read(seen: Situation) -> Ruling | None:
    """A wait's timeout or other end cannot be read, so any of the rules above might apply to it."""

    def is_unread(thread: Thread) -> bool:
        wait = thread.wait
        lacks_timeout = wait.timed is not False and wait.expires_s is None and not wait.hides_only_its_timeout
        return (
            wait.call is Call.UNKNOWN
            or lacks_timeout
            or any(each.hidden and not is_door(each) for each in wait.awaited)
        )

    is_missing = awaited_pids(seen.chain.awaited) - seen.case.scene.processes.keys() - seen.case.monitor
    return _first(Kind.UNSEEN_WAIT, filter(is_unread, seen.threads)) or _if(is_missing, Kind.UNSEEN_WAIT, seen)


def a_peer_works(seen: Situation) -> Ruling | None:
    """A background thread waits for an outside process that is working, perhaps for the test."""
    return _if(seen.case.bystander_works, Kind.BUSY_PEER, seen)


# Stirring: the test is blocked, but something might still wake it


def a_library_renews_the_wait(seen: Situation) -> Ruling | None:
    """A library such as gRPC makes the test's short wait over and over."""
    renewed = (each for each in seen.chain.awaited if seen.graph.role(each) is Role.RENEWED_WAIT)
    return _first(Kind.RENEWED_WAIT, (each for each in renewed if seen.wakes(each) or seen.has_timer(each)))


def a_thread_wakes(seen: Situation) -> Ruling | None:
    """A thread that is not known to be housekeeping keeps waking."""
    return _first(Kind.WAKING_THREAD, filter(seen.wakes, seen.threads))


def has_a_timer(seen: Situation) -> Ruling | None:
    """A background thread's timer fires within the patience."""
    unlisted = (each for each in seen.threads if seen.graph.role(each) not in (Role.LIVENESS_POLL, Role.TRANSPORT))
    return _first(Kind.WAKING_THREAD, filter(seen.has_timer, unlisted))


def a_thread_has_just_moved(seen: Situation) -> Ruling | None:
    """A thread has moved once lately, or has just started, and may be about to do more."""
    return _first(Kind.WAKING_THREAD, filter(seen.just_moved, seen.threads))


def a_timeout_cannot_be_read(seen: Situation) -> Ruling | None:
    """A wait is known except for its timeout, as a socket's is in Docker, so it is given the patience."""
    return _first(Kind.UNSEEN_WAIT, (each for each in seen.threads if each.wait.hides_only_its_timeout))


def a_door_is_open(seen: Situation) -> Ruling | None:
    """A thread waits on a listener, a FIFO or the like, through which a new process could end the wait.

    A FIFO that a child opens before its exec, while the test is still spawning it, does not count.
    """
    is_spawning = seen.lead.uninterruptible and seen.lead.wait.call is Call.CHILD
    threads = (each for each in seen.threads if seen.graph.role(each) is not Role.TRANSPORT)
    for thread in threads:
        opens_fifo = thread.wait.call is Call.FIFO_OPEN and not is_spawning
        if opens_fifo or any(map(is_door, thread.wait.awaited)):
            return Ruling(Kind.OPEN_DOOR, thread)
    return None


def expects_a_signal(seen: Situation, children_only: bool = False) -> Ruling | None:
    """A signal might end the wait, and when an alarm is due cannot be seen.

    A Python handler does not count while the test's thread is in a native library's wait, where it cannot run.
    """
    case, lead = seen.case, seen.lead
    handled = set(case.scene.processes[case.pid].handled_signals) - ({"SIGALRM"} if case.runner_has_alarm else set())
    stack = seen.graph.stack(lead)
    in_python = lead.inner_library in ("", INTERPRETER) or bool(stack and stack.is_in_plumbing)
    can_handle = in_python and lead.wait.call not in (Call.DEVICE, Call.STOPPED)
    # Some shells sleep until a signal comes when all they do is `wait` for their children.
    reaps = lead.wait.awaited and case.scene.processes[case.pid].name in ("sh", "dash", "ash", "zsh")
    if not children_only and ((lead.wait.call is Call.SIGNAL and not reaps) or (handled and can_handle)):
        return Ruling(Kind.ALARM, lead)
    return _first(Kind.ALARM, (each for each in seen.chain.awaited if case.scene.processes[each.pid].may_have_timer))


# Frozen: the test is blocked, and nothing is seen that could wake it


def is_blocked(seen: Situation) -> Ruling:
    """No rule above applies, so nothing that can be seen will end the wait."""
    return Ruling(causes.kind_of_hang(seen), seen.chain.end)


def _waits_on(thread: Thread, thing: Thing) -> bool:
    return any(each.thing is thing for each in thread.wait.awaited)


def _is_client(thread: Thread) -> bool:
    """Whether the thread has no listener. A server gets health checks whatever has become of the test's request."""
    return not _waits_on(thread, Thing.LISTENER)


RULES: tuple[tuple[Grade, Callable[[Situation], Ruling | None]], ...] = (
    (Grade.PROGRESS, is_being_debugged),
    (Grade.PROGRESS, is_suspended),
    (Grade.PROGRESS, downloads_or_is_starved),
    (Grade.PROGRESS, its_kernels_finish),
    (Grade.PROGRESS, reaches_a_new_wait),
    (Grade.PROGRESS, loop_advances),
    (Grade.PROGRESS, counts_up),
    (Grade.PROGRESS, receives_data),
    (Grade.PROGRESS, is_handed_data),
    (Grade.PROGRESS, gets_results_from_its_gpu),
    (Grade.PROGRESS, nobody_reads_the_output),
    (Grade.PROGRESS, waits_for_another_worker),
    (Grade.TOO_EARLY, own_timeout_is_due),
    (Grade.TOO_EARLY, not_quiet_for_long),
    (Grade.TOO_EARLY, may_have_left_its_loop),
    (Grade.PROVEN, nothing_can_end_the_wait),
    (Grade.TOO_EARLY, gpu_has_only_just_stopped),
    (Grade.MAY_BE_WORKING, gpu_is_not_idle),
    (Grade.MAY_BE_WORKING, spins),
    (Grade.MAY_BE_WORKING, repeats_itself),
    (Grade.MAY_BE_WORKING, polls),
    (Grade.MAY_BE_WORKING, sleeps_long),
    (Grade.MAY_BE_WORKING, waits_on_a_disk),
    (Grade.MAY_BE_WORKING, waits_on_another_machine),
    (Grade.MAY_BE_WORKING, waits_on_a_terminal),
    (Grade.MAY_BE_WORKING, a_wait_cannot_be_read),
    (Grade.MAY_BE_WORKING, a_peer_works),
    (Grade.STIRRING, a_library_renews_the_wait),
    (Grade.STIRRING, a_thread_wakes),
    (Grade.STIRRING, has_a_timer),
    (Grade.STIRRING, a_door_is_open),
    (Grade.STIRRING, expects_a_signal),
    (Grade.STIRRING, a_thread_has_just_moved),
    (Grade.STIRRING, a_timeout_cannot_be_read),
    (Grade.FROZEN, is_blocked),
)
