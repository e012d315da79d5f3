"""Takes one worker's scenes and stacks. Its methods can block, so they run in the background."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import partial

import psutil

from gputop_tests.diagnosis import collectives
from gputop_tests.engine import actions
from gputop_tests.model.processes import Call, Process, Scene
from gputop_tests.model.stacks import ThreadStack
from gputop_tests.sources.counters import cpu_clock_s
from gputop_tests.sources.runners.base import Job
from gputop_tests.sources.stacks import pyspy
from gputop_tests.sources.stacks.tools import StackError
from gputop_tests.sources.waits.holders import Holders
from gputop_tests.sources.waits.inspector import Bounds, Inspector

MAX_STACKED_PROCESSES = 80
_CLOCK_LOOP = re.compile(r"while .*(time|monotonic|perf_counter|deadline)")
# A signal would cut these short in native code that does not try again.
_INTERRUPTIBLE = (Call.SLEEP, Call.POLL, Call.EVENT_LOOP, Call.SIGNAL, Call.RUNNING)

_Stacks = tuple[ThreadStack, ...]


class Observer:
    def __init__(
        self,
        job: Job,
        handle: psutil.Process | None,
        holders: Holders,
        readonly: bool,
        on_error: Callable[[int, StackError], None],
        shallow: bool = False,
    ) -> None:
        self._job = job
        self._handle = handle
        self._readonly = readonly
        self._on_error = on_error
        self._shallow = shallow
        self._inspector = Inspector(holders, shallow)
        self._scene_at = 0.0
        # Each process's stacks, good for as long as it has not run.
        self._stacks: dict[int, tuple[float | None, _Stacks]] = {}
        self._ranks: dict[int, int | None] = {}
        # The probe's last answer, and the step of the test at which it was asked.
        self._asked: tuple[int, _Stacks] = (-1, ())

    def scene(self, family: Collection[int], bounds: Bounds, stacks: bool, may_signal: bool) -> Scene:
        inspect = partial(self._inspector.inspect, family, bounds, self._job.tid or self._job.pid)
        first = scene = inspect()
        known = {pid: self._cached(pid) for pid in first.processes}
        wanted = list(first.processes)[:MAX_STACKED_PROCESSES] if stacks and not self._shallow else []
        fresh = {pid: self.read_stacks(pid, first.processes[pid].name) for pid in wanted if known[pid] is None}
        if any(fresh.values()):
            # Beside a wait that is older than its stack, a step to the next line would later look like a loop.
            scene = inspect()
        processes = {}
        for pid, process in scene.processes.items():
            found = fresh.get(pid, known.get(pid))
            if not found and pid == self._job.pid and may_signal and self._can_take_signal(process):
                found = self.ask_probe(again=False)
            disturbed = actions.disturbed_at.get(pid, -1.0) >= self._scene_at
            failed = stacks and not found and (self._shallow or self._stacks.get(pid, (None, None))[1] != ())
            dated = bool(found) and found is self._asked[1]
            processes[pid] = replace(
                process, stacks=found or (), stacks_failed=failed, stacks_dated=dated, disturbed=disturbed
            )
        self._stacks = {pid: entry for pid, entry in self._stacks.items() if pid in processes}
        self._scene_at = first.at_s
        worker = processes.get(self._job.pid)
        lead = worker and worker.stack_of(self._job.tid or worker.pid)
        polls = worker and lead and any(t.tid == lead.tid and t.wait.call is Call.SLEEP for t in worker.threads)
        locks = self._inspector.lock_files(self._job.pid, lead.loop) if lead and polls else ()
        return Scene(scene.at_s, processes, locks)

    def read_stacks(self, pid: int, name: str, for_verdict: bool = True) -> _Stacks:
        """Without a pause. Stacks that are only for show are not kept, so no verdict can rest on them."""
        if (cached := self._cached(pid)) is not None:
            return cached
        clock = _activity_mark(pid)
        stacks: _Stacks = ()
        if pyspy.is_python(pid, name):
            try:
                stacks = self.with_rank(pid, pyspy.read_stacks(pid, for_verdict=for_verdict))
            except StackError as error:
                self._on_error(pid, error)
                return ()
        if for_verdict or not stacks:
            self._stacks[pid] = clock, stacks
        return stacks

    def with_rank(self, pid: int, stacks: _Stacks) -> _Stacks:
        if not any(map(collectives.call_of, stacks)):
            return stacks
        if pid not in self._ranks:
            self._ranks[pid] = pyspy.read_rank(pid)
        return tuple(replace(stack, rank=self._ranks[pid]) for stack in stacks)

    def ask_probe(self, again: bool) -> _Stacks:
        """Unless ``again``, a worker is signalled once in a phase."""
        job = self._job
        if self._readonly or self._handle is None or job.stack_signal is None or job.stack_file is None:
            return ()
        if again or self._asked[0] != job.steps:
            self._asked = job.steps, actions.ask_for_stacks(self._handle, job.stack_signal, job.stack_file)
            if self._asked[1]:
                self._stacks[job.pid] = _activity_mark(job.pid), self._asked[1]
            return self._asked[1]
        return ()

    def activity(self, pid: int, name: str, on_gpu: bool) -> tuple[Hashable, _Stacks]:
        """What a busy process is doing, to compare with the next answer; None for work that is taken on trust."""
        stacks = self.read_stacks(pid, name)
        running = [stack for stack in stacks if stack.running]
        # A child that computes is a compiler or the like, unless it has a GPU to spin on.
        trusted = not on_gpu and (pid != self._job.pid or self._job.stand_in)
        if not stacks:
            return (None if trusted else pid), stacks
        if any(stack.owns_gil and (trusted or _CLOCK_LOOP.match(stack.loop)) for stack in running):
            return None, stacks
        return (pid, *(stack.frames for stack in running or stacks[:1])), stacks

    def _cached(self, pid: int) -> _Stacks | None:
        with contextlib.suppress(KeyError):
            clock, stacks = self._stacks[pid]
            if clock is not None and clock == _activity_mark(pid):
                return stacks
        return None

    def _can_take_signal(self, process: Process) -> bool:
        lead = self._job.tid or process.pid
        return all(
            thread.wait.call not in _INTERRUPTIBLE for thread in process.threads if thread.tid in (lead, process.pid)
        )


def _activity_mark(pid: int) -> float | None:
    """A number that changes whenever the process runs."""
    if sys.platform == "linux":
        return cpu_clock_s(pid)
    try:
        process = psutil.Process(pid)
        return float(sum(process.num_ctx_switches()) + sum(process.cpu_times()[:2]))
    except psutil.Error:
        return None
