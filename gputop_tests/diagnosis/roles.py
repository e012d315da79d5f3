"""Looks a thread up in the catalogue, and in what the user has added to it."""

from __future__ import annotations

import re
from fnmatch import translate
from functools import lru_cache

from gputop_tests.diagnosis import catalogue
from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.catalogue import Role
from gputop_tests.model.processes import INTERPRETER, Call, Thread
from gputop_tests.model.stacks import Frame, ThreadStack

CHORES = (Role.HOUSEKEEPING, Role.EVENT_THREAD, Role.GPU_FEEDER)
# xdist's controller waits for this, which kills a worker that has not exited within ten seconds.
ENDS_A_WORKER = ("execnet/multi.py", "termkill")
_KERNEL_NAME_CHARACTERS = 15
_WATCHDOG_SLACK_S = 2.0


def role_of(case: Case, thread: Thread) -> Role | None:
    stack = case.scene.stacks.get(thread.tid)
    role, ends_a_worker, keeps_house = (
        _read_stack(stack.frames) if stack else (_listed(thread.name, thread.library, ""), False, False)
    )
    if thread.tid == case.tid:
        return None if role in CHORES else role
    if ends_a_worker:
        return None
    if is_runners(case, thread, stack) or any(_is_named(each, thread, stack) for each in case.housekeeping):
        return Role.HOUSEKEEPING
    if stack and stack.only_beats:
        return Role.HOUSEKEEPING
    # A process that such a thread has forked inherits its frames.
    if keeps_house and thread.tid != thread.pid:
        return Role.HOUSEKEEPING
    if role is Role.EVENT_THREAD and _runs_callback(thread):
        return None
    return role


def matches(text: str, patterns: tuple[str, ...]) -> bool:
    return bool(text and patterns and _compiled(patterns).match(text))


def pattern_for(thread: Thread, stack: ThreadStack | None, process_name: str) -> str | None:
    """A --housekeeping pattern that matches this thread, if there is one. An unnamed thread has its process's name."""
    if stack and stack.name and thread.tid != thread.pid:
        return re.sub(r"\d+", "*", re.sub(r"[\[\]?*]", "?", stack.name))
    if stack:
        return stack.caller.file if stack.caller and not stack.caller.own else None
    if thread.name != process_name or thread.tid == thread.pid:
        return thread.name
    return thread.library if thread.library not in ("", INTERPRETER) else None


@lru_cache(maxsize=256)
def _read_stack(frames: tuple[Frame, ...]) -> tuple[Role | None, bool, bool]:
    """The caller's role, whether the stack ends a worker, and whether it is in a housekeeping loop."""
    stack = ThreadStack(0, None, "", frames)
    caller = stack.caller
    return (
        _listed("", "", f"{caller.file}:{caller.function.rpartition('.')[2]}" if caller else ""),
        stack.is_inside(*ENDS_A_WORKER),
        any(stack.is_inside(*each) for each in catalogue.HOUSEKEEPING_LOOPS),
    )


@lru_cache(maxsize=1024)
def _listed(name: str, library: str, caller: str) -> Role | None:
    for row in catalogue.ROWS:
        if matches(name, row.names) or matches(library, row.libraries) or matches(caller, row.callers):
            return row.role
    return None


@lru_cache(maxsize=256)
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns)))


def _is_named(pattern: str, thread: Thread, stack: ThreadStack | None) -> bool:
    pattern = pattern.lower()
    names = [thread.name, thread.library, *((stack.name, stack.caller.file if stack.caller else "") if stack else ())]
    forms = (pattern, f"{pattern}.so*", f"{pattern}/*")
    is_cut_short = thread.name.lower() == pattern[:_KERNEL_NAME_CHARACTERS]
    return is_cut_short or any(matches(name.lower(), forms) for name in names)


def _runs_callback(thread: Thread) -> bool:
    is_foreign = bool(thread.inner_library) and not matches(thread.inner_library, catalogue.GPU_RUNTIMES)
    return is_foreign or thread.wait.call is Call.SLEEP


def is_runners(case: Case, thread: Thread, stack: ThreadStack | None) -> bool:
    """Whether the thread belongs to the test runner: it carries the runner's messages, or enforces its timeout."""
    if thread.pid != case.pid:
        return False
    if any(not case.harness.isdisjoint(awaited.pids) for awaited in thread.wait.awaited):
        return True
    if stack:
        return stack.name.startswith("pytest_timeout")
    if case.watchdog_at_s is None or thread.wait.expires_s is None:
        return False
    return abs(thread.wait.expires_s - case.watchdog_at_s) < _WATCHDOG_SLACK_S
