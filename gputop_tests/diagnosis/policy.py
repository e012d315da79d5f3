"""When a worker is to be ended, and when it may be paused."""

from __future__ import annotations

from gputop_tests.diagnosis.case import Case, Finding, Grade, Level
from gputop_tests.diagnosis.catalogue import Role
from gputop_tests.diagnosis.roles import CHORES, role_of
from gputop_tests.model.processes import INTERPRETER, Call, Process, Thread
from gputop_tests.model.settings import PATIENCE_FACTOR, Settings

# A test that usually takes milliseconds can take far longer on a busy machine and still be healthy.
SHORTEST_USUAL_BUDGET_S = 10.0


def budget_s(
    settings: Settings, marked_s: float | None, exempt: bool, usual_s: float | None, shared_setup_s: float = 0.0
) -> float | None:
    """How long a test may run, or None for no limit. Its marker overrides the options."""
    if exempt or marked_s is not None:
        return marked_s
    budgets = [settings.test_timeout]
    if settings.slow_factor and usual_s is not None:
        floor_s = min(SHORTEST_USUAL_BUDGET_S, settings.hang_after)
        budgets.append(max(settings.slow_factor * usual_s, floor_s) + shared_setup_s)
    return min(filter(None, budgets), default=None)


def patience_s(settings: Settings, marked_hang_after_s: float | None, marked_s: float | None) -> float:
    """The quiet time that a suspect is allowed. A marker overrides the options; it is never less than --hang-after."""
    hang_after_s = marked_hang_after_s or settings.hang_after
    return max(hang_after_s, marked_s or settings.patience or PATIENCE_FACTOR * hang_after_s)


def ends(settings: Settings, level: Level, is_out_of_patience: bool) -> bool:
    """Whether the settings call for a kill once a verdict of this level has been confirmed."""
    return (level is Level.HANG and settings.on_hang == "kill") or (
        is_out_of_patience and settings.on_suspect == "kill"
    )


def next_step(settings: Settings, finding: Finding) -> str | None:
    """What becomes of a verdict when the patience is up."""
    if finding.level is Level.HANG and settings.on_hang == "kill":
        return None
    hardens = finding.level is Level.SUSPECT and finding.grade is Grade.STIRRING
    if ends(settings, Level.HANG if hardens else finding.level, is_out_of_patience=True):
        return "kill"
    return "hang" if hardens else None


def may_pause(case: Case, process: Process) -> bool:
    """Whether a pause is harmless to a process that may be healthy.

    A pause makes some calls fail with EINTR. Catalogued background threads and Python's event loops retry those.
    """

    def minds(thread: Thread) -> bool:
        is_python_loop = thread.wait.call is Call.EVENT_LOOP and thread.inner_library == INTERPRETER
        return thread.wait.fragile and not is_python_loop and role_of(case, thread) not in (*CHORES, Role.TRANSPORT)

    return can_be_paused(process) and not any(map(minds, process.threads))


def can_be_paused(process: Process) -> bool:
    """Whether a tool can attach. It would block on an uninterruptible thread, or clash with whoever has stopped one."""
    held = (Call.STOPPED, Call.SUSPENDED, Call.DEBUGGER)
    return not any(thread.uninterruptible or thread.wait.call in held for thread in process.threads)
