"""How a test is ended: by an exception if it can take one, and by a kill if not."""

from __future__ import annotations

import re
from collections.abc import Set
from enum import Enum, auto
from typing import NamedTuple

from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.roles import role_of
from gputop_tests.model.processes import INTERPRETER, Call, Thing, Thread, Wait

# How long the test's thread has to take the interrupt, and then to leave the test each time that it is raised.
TAKE_S, UNWIND_S = 2.0, 3.0
# How long its GPUs have to fall idle after its teardown.
TIDY_S = 3.0
_BEYOND_SIGNALS = (Call.GPU, Call.DISK, Call.STOPPED, Call.SUSPENDED, Call.DEBUGGER)
# A thread that is on a lock in one of these functions or lines waits for its next job, or for other threads.
_IDLES_ON_A_LOCK = re.compile(r"\b(get|join|_worker|_feed|_shutdown)\b")


class Rung(Enum):
    INTERRUPT = auto()
    UNWIND = auto()
    # On its way out the test has blocked again, as in a pool's shutdown, or it has swallowed the exception.
    INTERRUPT_AGAIN = auto()
    # This is watched like any other phase.
    TEARDOWN = auto()
    # The processes that the test has left are ended.
    TIDY = auto()
    KILL = auto()
    # The last three are final.
    GO_ON = auto()
    RETIRE = auto()
    SPARE = auto()


class Facts(NamedTuple):
    waited_s: float
    # The test has left the phase in which it was to be ended.
    has_moved_on: bool = False
    # What its probe has reported, in order.
    is_taken: bool = False
    is_unwound: bool = False
    is_finished: bool = False
    # An earlier phase of it took an interrupt, so it has failed whatever it does now.
    has_failed: bool = False
    has_leftovers: bool = False
    gpu_is_busy: bool = False
    # See ``unfitness``.
    is_unfit: bool = False


def first_rung(can_interrupt: bool, thread: Thread | None) -> Rung:
    """``thread`` is the test's, if it has been seen. Ignorance of its wait only costs the time to try."""
    return Rung.INTERRUPT if can_interrupt and not (thread and _is_native(thread)) else Rung.KILL


def _is_native(thread: Thread) -> bool:
    wait = thread.wait
    is_a_librarys = wait.call is Call.FUTEX and wait.timed is False and thread.inner_library not in ("", INTERPRETER)
    return is_a_librarys or _is_beyond_signals(wait)


def _is_beyond_signals(wait: Wait) -> bool:
    return wait.call in _BEYOND_SIGNALS or any(each.thing is Thing.MUTEX for each in wait.awaited)


class Company(NamedTuple):
    """A test's last look, if it has had one, and the other processes of its family."""

    case: Case | None
    # Those that outlast the test, and those that it is known to wait for.
    shared: Set[int]
    awaited: Set[int]

    @property
    def may_wait_for_a_shared_process(self) -> bool:
        """A wait through a library's own threads, or a loop that polls, does not lead to the one that should answer."""
        return bool(self.shared) and not (self.awaited or (self.case and _waits_by_itself(self.case)))


def unfitness(company: Company, follows_such_a_wait: bool) -> str:
    """Why the worker must retire after the interrupt, or nothing. Its probe checks the inside of the process."""
    case, shared, awaited = company
    if shared & awaited:
        return "a shared fixture's process was ended"
    if not company.may_wait_for_a_shared_process:
        return ""
    if case and (stuck := [t.pid for t in case.scene.threads.values() if t.pid in shared and _is_in_a_job(case, t)]):
        return f"shared process {stuck[0]} may be stuck too"
    # A server can be broken and still look idle. It must not hang every test after this one.
    return "two tests in a row may have waited for a shared process" if follows_such_a_wait else ""


def _waits_by_itself(case: Case) -> bool:
    """Whether no thread of the worker could hear from another process."""
    threads = (each for each in case.scene.threads.values() if each.pid == case.pid and not role_of(case, each))
    waits = [each.wait for each in threads]
    return bool(waits) and all(each.call is Call.FUTEX and each.timed is False and not each.awaited for each in waits)


def _is_in_a_job(case: Case, thread: Thread) -> bool:
    wait, stack = thread.wait, case.scene.stacks.get(thread.tid)
    if role_of(case, thread):
        return False
    if thread.motion or _is_beyond_signals(wait):
        return True
    if not (stack and wait.call is Call.FUTEX and wait.timed is False):
        return False
    inner = stack.frames[: stack.frames.index(stack.caller) + 1] if stack.caller else stack.frames
    return not any(_IDLES_ON_A_LOCK.search(f"{each.function} {each.source}") for each in inner)


def climb(rung: Rung, facts: Facts) -> Rung:
    """The next rung, or the same one. A kill stays a rung until the worker's runner has agreed on the test."""
    match rung:
        case Rung.INTERRUPT if facts.is_taken:
            return Rung.UNWIND
        case Rung.UNWIND | Rung.INTERRUPT_AGAIN | Rung.KILL if facts.is_unwound:
            return Rung.TEARDOWN
        case Rung.INTERRUPT | Rung.KILL if facts.has_moved_on:
            return Rung.TEARDOWN if facts.has_failed else Rung.SPARE
        case Rung.INTERRUPT if facts.waited_s >= TAKE_S:
            return Rung.KILL
        case Rung.UNWIND | Rung.INTERRUPT_AGAIN if facts.waited_s >= UNWIND_S:
            return Rung.INTERRUPT_AGAIN if rung is Rung.UNWIND else Rung.KILL
        case Rung.TEARDOWN if facts.is_finished:
            return Rung.TIDY
        case Rung.TIDY if not facts.has_leftovers and (not facts.gpu_is_busy or facts.waited_s >= TIDY_S):
            return Rung.RETIRE if facts.gpu_is_busy or facts.is_unfit else Rung.GO_ON
    return rung
