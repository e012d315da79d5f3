"""Asks a quiet worker how far its coroutines have got, and looks for the cause once it has been found stuck.

This can block, so it runs in the background.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import psutil

from gputop_tests.diagnosis import causes
from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.policy import pauses
from gputop_tests.engine.world import World
from gputop_tests.model.clues import Clues, Retry
from gputop_tests.model.processes import INTERPRETER, Call, Process, Scene, Thread
from gputop_tests.model.stacks import is_event_loop
from gputop_tests.model.text import one_line
from gputop_tests.sources.clues import Past, last_line, read_deaths, read_tasks
from gputop_tests.sources.runners.base import WorkerInfo
from gputop_tests.sources.stacks.tools import StackError
from gputop_tests.sources.waits import retries

# A verdict waits for a loop's next turn no longer than this. A later look may be better placed.
_LONGEST_NAP_S = 5.0
_MAX_TRACES = _MAX_CHILDREN = 3
_AFTERMATH_S = 3.0


class Inquiry:
    """Gathers clues about one worker.

    A check that disturbs the worker is repeated only until it gives an answer, and at most a few times in one spell
    without progress.
    """

    def __init__(self, world: World, now: Callable[[], float]) -> None:
        self._world = world
        self._now = now
        # The worker's count of steps when the worker was last disturbed, and the time of that.
        self._disturbed = (-1, 0.0)
        self._tasks: Clues | None = None
        self._retry: Retry | None = None
        self._traces = 0
        self._marked_at_s = -math.inf

    def clues(
        self, case: Case, info: WorkerInfo, past: Past, handles: Mapping[int, psutil.Process], poller: int = 0
    ) -> Clues:
        """Gather what died, the event loops' tasks and what ``poller`` retries.

        Only processes in ``handles`` are disturbed.
        """
        steps, disturbed_s = self._disturbed
        # An answer may itself pass for progress, and asking again would then put the verdict off for ever.
        if steps != info.steps or case.scene.at_s - case.quiet_s > disturbed_s + _AFTERMATH_S:
            self._tasks, self._retry, self._traces = None, None, 0
        thread = case.scene.threads.get(poller)
        if thread and thread.pid in handles and not self._retry and self._traces < _MAX_TRACES:
            self._trace(case, thread, handles[thread.pid], info.steps)
        if self._tasks is None and case.pid in handles.keys() & case.scene.processes.keys():
            self._tasks = self._ask_for_tasks(info, case.scene.processes[case.pid], handles[case.pid])
        retrier = case.scene.threads.get(self._retry.tid) if self._retry else None
        retry = (
            retries.as_it_stands(self._retry, retrier.pid, self._world.sources.holders)
            if self._retry and retrier
            else None
        )
        tasks = self._tasks or Clues()
        known = read_deaths(case.pid, past)
        deaths = (*(each for each in known if not _is_among(each.error, tasks)), *tasks.deaths)
        return replace(
            tasks, deaths=deaths, retry=retry, last_line=last_line(past.output), starters=self._starters(case)
        )

    def retried(self, info: WorkerInfo) -> str:
        """The lock, address or file that the test was seen to retry in this phase, if any."""
        return self._retry.name if self._retry and self._disturbed[0] == info.steps else ""

    def marked(self, case: Case, info: WorkerInfo, handle: psutil.Process | None) -> Scene | None:
        """The scene with the probe's mark of an async test's loops, since a suspended coroutine is on no stack.

        Asking takes a signal, so only a test whose event loop keeps waking is asked, twice in --hang-after at most.
        """
        scene, lead = case.scene, case.scene.threads.get(case.tid)
        since_s = scene.at_s - self._marked_at_s
        # The look at which a verdict falls due must not go without.
        falls_due = case.hang_after_s <= case.quiet_s < case.hang_after_s + since_s
        is_due = falls_due or min(case.quiet_s, since_s) >= case.hang_after_s / 2
        if not (is_due and handle and info.stack_signal and lead and lead.wait.call is Call.EVENT_LOOP):
            return None
        worker, trail = scene.processes[case.pid], case.trail(lead)
        has_moved = trail.still_since_s > self._marked_at_s or (trail.expires_s or math.inf) <= scene.at_s
        if not (has_moved and (lead.wait.timed or trail.moves) and _can_list_tasks(worker)):
            return None
        self._marked_at_s = scene.at_s
        match self._ask(info, handle):
            case {"mark": [int(place), int(signs)]}:
                stacks = (
                    replace(each, mark=(place, signs)) if each.tid == case.tid else each for each in worker.stacks
                )
                return replace(scene, processes={**scene.processes, case.pid: replace(worker, stacks=tuple(stacks))})
        return None

    def _starters(self, case: Case) -> dict[int, str]:
        """pytest names the running test in a variable, which a child inherits."""
        found = {}
        for pid in causes.awaited_children(case)[:_MAX_CHILDREN]:
            test, _, phase = self._world.sources.environment(pid).get("PYTEST_CURRENT_TEST", "").rpartition(" ")
            # What a test's setup starts may be a fixture's that all the tests share.
            if test != case.test and phase == "(call)":
                found[pid] = one_line(test, 200)
        return found

    def _trace(self, case: Case, thread: Thread, handle: psutil.Process, steps: int) -> None:
        nap_s = max(0.0, (thread.wait.expires_s or 0.0) - self._now())
        if pauses.may_trace(case.scene.processes[thread.pid], thread) and nap_s <= _LONGEST_NAP_S:
            self._traces += 1
            with contextlib.suppress(StackError):
                self._retry = retries.find_retry(
                    thread.tid, self._world.signaller.watch_turn(handle, thread.tid, nap_s)
                )
            self._disturbed = steps, self._now()

    def _ask_for_tasks(self, info: WorkerInfo, worker: Process, handle: psutil.Process) -> Clues | None:
        answer = self._ask(info, handle) if info.stack_file and _can_list_tasks(worker) else None
        if answer is None:
            return None
        self._disturbed = info.steps, self._now()
        return read_tasks(worker.pid, answer) if answer else Clues()

    def _ask(self, info: WorkerInfo, handle: psutil.Process) -> dict[str, object] | None:
        """The probe's survey of the tasks. It is empty if no answer came, and None if the probe could not be asked."""
        before, number = _last_answer(info), info.stack_signal
        if not (number and self._world.signaller.ask(handle, number + 1, lambda: _last_answer(info) is not before)):
            return None
        answer = _last_answer(info)
        return answer if answer and answer is not before else {}


def _is_among(error: str, clues: Clues) -> bool:
    return any(each.error == error for each in clues.deaths)


def _last_answer(info: WorkerInfo) -> dict[str, object] | None:
    """A copy of ``info`` shares its queue of clues, to which the engine's thread adds the probe's answer."""
    return next((clue for _, clue in reversed(info.clues.copy()) if clue.get("kind") == "tasks"), None)


def _can_list_tasks(worker: Process) -> bool:
    """Whether an event loop runs, and the main thread is in a wait that Python resumes after a signal handler."""
    main = next((each for each in worker.threads if each.tid == worker.pid), None)
    stack = worker.stack_of(worker.pid)
    if not main or not stack or not stack.frames or main.wait.call in (Call.SIGNAL, Call.RUNNING):
        return False
    inner = stack.frames[0].file
    in_python = main.inner_library == INTERPRETER or is_event_loop(inner) or inner == "selectors.py"
    has_loop = any(is_event_loop(frame.file) for each in worker.stacks for frame in each.frames)
    return in_python and has_loop and pauses.can_be_paused(worker)
