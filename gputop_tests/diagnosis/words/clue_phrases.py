"""Puts clues into words. Each phrase says only what was seen, and does not claim that this is why the test waits."""

from __future__ import annotations

import signal
from collections import Counter, defaultdict
from collections.abc import Callable

from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.model.clues import Attempt, Death, Holder, Retry, Task, Victim
from gputop_tests.model.processes import signal_name
from gputop_tests.model.stacks import Frame, is_event_loop
from gputop_tests.model.text import location, plural

Where = Callable[[Frame], str]

_MAX_TOLD, _MAX_LISTED = 2, 4
_HELD = "Wait for the holder, end it, or give this run a lock of its own."
_LEFT_BEHIND = (
    "A run that is killed leaves such a lock behind. "
    "Remove it once you are sure that its maker has ended, here and on any machine that shares the folder."
)
_REFUSED = "Check the address. If a server should be there, it has gone or never got as far as listening."
_PASS_IT_ON = "If the test waits for what failed, pass the failure on to it, or give the wait a timeout."
_WATCH_THE_CHILD = "If the test waits for a child that has exited, make the wait check that the child is alive."
_KILLED = " Unless something in the run sent that SIGKILL, look in the kernel log for the out-of-memory killer."
_OTHER_LOOP = (
    "A task only runs while its own loop does. If the test waits for it, run both on one loop: "
    "with pytest-asyncio, give the test the same loop_scope as its fixture."
)


# Deaths


def telling_deaths(case: Case, leads_elsewhere: bool, kind: Kind) -> list[Death]:
    """The few deaths that belong in a summary, earliest first, since the first is likeliest to have caused the rest.

    ``leads_elsewhere`` means that the test is known to wait for something that is alive. For a loop or an idle pool,
    even a child's ordinary failure may be the cause, unless it is what the loop repeats.
    """
    repeats = Counter((each.name, each.code) for each in case.clues.deaths)

    def is_telling(death: Death) -> bool:
        if death.earlier:
            return death.unreaped and death.code != 0 and not leads_elsewhere
        if death.routine and kind in (Kind.POLL_LOOP, Kind.RETRY_LOOP, Kind.SPIN, Kind.IDLE_POOL):
            return death.code > 0 and (kind is Kind.IDLE_POOL or repeats[death.name, death.code] == 1)
        return not death.routine and not (is_mild(death) and leads_elsewhere)

    def is_mild(death: Death) -> bool:
        return death.victim is Victim.CHILD and death.code in (0, -signal.SIGTERM)

    def rank(death: Death) -> tuple[bool, bool]:
        return death.earlier, is_mild(death)

    deaths = sorted(filter(is_telling, case.clues.deaths), key=rank)
    best = [each for each in deaths if rank(each) == rank(deaths[0])]
    # A pool's workers tend to die in the same way, so only the first of each kind is kept.
    return list({(each.victim, each.error, each.code): each for each in reversed(best)}.values())[::-1][:_MAX_TOLD]


def other_deaths(case: Case, told: list[Death]) -> list[str]:
    newest = [each for each in reversed(case.clues.deaths) if each not in told and (each.code or each.error)]
    newest.sort(key=lambda each: (each.routine, each.earlier))
    alike: dict[object, list[Death]] = defaultdict(list)
    for each in newest:
        alike[each.victim, each.name, each.code, each.error, each.earlier].append(each)
    return [death(it) + f", like {len(rest)} before it" * bool(rest) for it, *rest in alike.values()][:_MAX_LISTED]


def death(it: Death, where: Where = location) -> str:
    if it.victim is Victim.CHILD:
        # The kernel also gives 0 for a code that we may not read.
        exited = f"exited with code {it.code}" if it.code else "has exited"
        fate = f"was killed by {signal_name(-it.code)}" if it.code < 0 else exited
        who = f"child {it.pid}" + f" ({it.name})" * bool(it.name)
        return f"{who}{', started before this test,' * it.earlier} {fate}"
    error = f"{it.error} ({where(it.place)})" if it.place else it.error
    if it.victim is Victim.UNNAMED:
        return f"its output has a traceback of {error}"
    if it.victim is Victim.ASYNC_TASK and not it.name:
        return f"the event loop has logged a task's or callback's {error}"
    who = f"{'thread' if it.victim is Victim.THREAD else 'task'} '{it.name}'"
    told = f"a pool's task raised {error}" if it.victim is Victim.POOL_TASK else f"{who} died of {error}"
    return "before this test, " * it.earlier + told


def death_remedy(told: list[Death]) -> str | None:
    children = [each for each in told if each.victim is Victim.CHILD]
    if children:
        return _WATCH_THE_CHILD + _KILLED * any(each.code == -signal.SIGKILL for each in children)
    return _PASS_IT_ON if any(each.victim is not Victim.UNNAMED for each in told) else None


# Retries


def retry(it: Retry, poller_pid: int) -> str:
    if it.attempt is Attempt.CONNECT:
        return f"keeps connecting to {it.name}{', where nothing listens' * it.refused}"
    if it.attempt is Attempt.FIND_FILE:
        return f"keeps looking for {it.name}, which does not exist"
    if it.attempt is Attempt.CHECK_FILE:
        return f"keeps checking {it.name}, which exists"
    if it.holders:
        state = f"held by {_holder(it.holders[0], poller_pid)}"
    elif it.dead_owner:
        state = f"made by pid {it.dead_owner}, which no longer exists"
    elif it.attempt is Attempt.TAKE_LOCK:
        state = "whose holder cannot be seen"
    else:
        state = "for which no live holder can be found"
    return f"waits for the lock {it.name}, {state}"


def retry_remedy(it: Retry, poller_pid: int) -> str | None:
    if it.attempt is Attempt.CONNECT:
        return _REFUSED if it.refused else None
    if it.holders:
        is_own = it.holders[0].pid == poller_pid
        return "Release the lock before the same process takes it again." if is_own else _HELD
    return _LEFT_BEHIND if it.attempt is Attempt.OUTLAST_LOCK else None


def _holder(holder: Holder, poller_pid: int) -> str:
    return "its own process" if holder.pid == poller_pid else f"pid {holder.pid} ({holder.name}), which is alive"


# Tasks


def task(it: Task, where: Where) -> str:
    frame = task_place(it)
    return f"task '{it.name}'" + (f" at {where(frame)} in {frame.function}" if frame else "")


def task_place(it: Task) -> Frame | None:
    outside_the_loop = (frame for frame in it.frames if not is_event_loop(frame.file))
    return it.own_frame or next(outside_the_loop, it.frames[0] if it.frames else None)


def other_tasks(case: Case, told: list[Task], where: Where) -> list[str]:
    """Describe the pending tasks that are not in ``told``: the user's own first, and those at one line together."""
    others = sorted((each for each in case.clues.tasks if each not in told), key=lambda each: each.own_frame is None)
    if not told and not any(each.own_frame for each in others):
        return []
    stranded = [each for each in others if not each.loop_runs and each.own_frame]
    phrases = [f"{task(each, where)} belongs to another event loop, which is not running" for each in stranded[:1]]
    others = [each for each in others if each not in stranded[:1]]
    crowds = Counter(map(task_place, others))
    firsts = list({task_place(each): each for each in reversed(others)}.values())
    named = sorted(firsts, key=others.index)[:_MAX_TOLD]
    listed = [
        task(each, where) + f" and {crowds[task_place(each)] - 1} more there" * (crowds[task_place(each)] > 1)
        for each in named
    ]
    if rest := len(others) + case.clues.more_tasks - sum(crowds[task_place(each)] for each in named):
        listed.append(plural(rest, "other task"))
    return phrases + [f"also pending: {'; '.join(listed)}"] * bool(listed)


def task_remedy(case: Case) -> str | None:
    return _OTHER_LOOP if any(not each.loop_runs and each.own_frame for each in case.clues.tasks) else None
