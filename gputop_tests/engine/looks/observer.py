"""Takes one worker's scenes and stacks. Its methods can block, so they run in the background, on frozen input."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import psutil

from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.policy import pauses
from gputop_tests.diagnosis.progress import effort, trails
from gputop_tests.diagnosis.progress.meter import MAX_WINDOW_S
from gputop_tests.diagnosis.ranks import collectives
from gputop_tests.diagnosis.roles import role_of
from gputop_tests.engine.journal import Journal
from gputop_tests.engine.looks.inquiry import Inquiry
from gputop_tests.engine.world import World
from gputop_tests.model.processes import Call, Motion, Process, Scene, Thread
from gputop_tests.model.stacks import Frame, ThreadStack
from gputop_tests.sources.clues import Past
from gputop_tests.sources.runners.base import WorkerInfo
from gputop_tests.sources.stacks.motion import MotionReader
from gputop_tests.sources.stacks.tools import StackError, advice
from gputop_tests.sources.waits.inspector import Bounds

_MAX_STACKED_PROCESSES = 80
# After this time, a step of a look starts on no further process.
_STEP_BUDGET_S = 3.0
# A loop may be caught outside its wait. After this many tries, a process is paused once in --hang-after.
_QUICK_PAUSES = 6
_RESTING_SHARE = 0.01

Stacks = tuple[ThreadStack, ...]


@dataclass(frozen=True)
class Assignment:
    """What one look starts from. Its case has no scene yet, and its ``info`` is a copy."""

    case: Case
    info: WorkerInfo
    memory: trails.Memory
    bounds: Bounds
    # The family's processes that may be paused or signalled.
    handles: Mapping[int, psutil.Process]
    # Every process's Python stacks are wanted, and not only those of the busy ones.
    all_stacks: bool = True
    # A dump wants stacks whatever the family is doing, and does its own pausing afterwards.
    is_dump: bool = False
    past: Past = field(default_factory=Past)

    def seeing(self, scene: Scene) -> tuple[Case, trails.Memory]:
        # A scene can be newer than the last tick.
        newborn = (each.pid for each in scene.processes.values() if each.parent in self.case.family)
        family = self.case.family | (set(newborn) - self.case.harness - self.case.colleagues.keys())
        memory = trails.extend(self.memory, scene, family, min(self.case.hang_after_s / 4, MAX_WINDOW_S / 2))
        return replace(self.case, family=family, scene=scene, trails=memory.trails), memory


class Observer:
    """Looks at one worker, one look at a time. With ``shallow`` it leaves the family's memory unread."""

    def __init__(self, world: World, journal: Journal, shallow: bool = False) -> None:
        self._sources, self._signaller = world.sources, world.signaller
        self._journal = journal
        self._now = journal.clock.now
        self._shallow = shallow
        self._inspector = world.sources.inspector(world.sources.holders, shallow)
        self.inquiry = Inquiry(world, self._now)
        self._scene_at = 0.0
        # By pid, a process's CPU clock and stacks. The stacks stay valid until the process runs again.
        self._stacks: dict[int, tuple[float | None, Stacks]] = {}
        self._ranks: dict[int, int | None] = {}
        self._motion: dict[int, MotionReader] = {}
        # How often each process has been paused for its native frames, and when last.
        self._pauses: dict[int, tuple[int, float]] = {}
        # By pid, where a stuck process's threads were when it was unwound, and their frames.
        self._unwound: dict[int, tuple[object, dict[int, tuple[Frame, ...]]]] = {}
        # The threads that have been seen in a call that a pause would fail. They may be back in it at any moment.
        self._fragile: set[int] = set()
        # The probe's last answer, and the step of the test at which it was asked.
        self._asked: tuple[int, Stacks] = (-1, ())

    def look(self, task: Assignment) -> tuple[Case, trails.Memory]:
        """Take one look at the worker, going from the cheapest reading to the dearest and no further than needed."""
        # A scan from before the test fell quiet may lack the other end of its wait.
        self._sources.holders.distrust(older_than_s=task.case.hang_after_s / 2)
        inspect = partial(self._inspector.inspect, task.case.family, task.bounds, task.case.tid)
        first = scene = inspect()
        self._forget_what_is_outdated(first, task)
        # Working out the trails is most of a look's cost, so it is done no more often than is needed.
        before = task.memory.scene
        if not task.is_dump and first.has_finished_packets_since(before):
            # That is progress, so nothing need be read that costs the test any time.
            return task.seeing(self._complete(first, {}, {}, task))
        motions = {} if _is_at_rest(before, first) else self._read_motions(task.seeing(first)[0], before)
        if task.all_stacks and not motions and first.processes:
            wanted = list(first.processes)
        else:
            case, memory = task.seeing(self._complete(first, motions, {}, task))
            wanted = [] if effort.shows_plain_work(case) and not task.is_dump else _wanted_stacks(case, task)
        wanted.sort(key=lambda pid: pid != task.case.pid)
        stacks, were_read = self._read_all(first, wanted, task)
        if were_read:
            # Read the waits again. If they were older than the stacks, a step to the next line would later look like a
            # loop.
            scene = inspect()
        if wanted:
            case, memory = task.seeing(self._complete(scene, motions, stacks, task))
        if task.is_dump:
            return self.with_clues(case, task), memory
        if unsure := effort.need_registers(case):
            motions |= self._read_registers(unsure, task.handles)
            case, memory = task.seeing(self._complete(scene, motions, stacks, task))
        self._scene_at = first.at_s
        self._read_native_frames(case, task.handles)
        return case, memory

    def with_clues(self, case: Case, task: Assignment, poller: int = 0) -> Case:
        clues = self.inquiry.clues(case, task.info, task.past, task.handles, poller)
        frames = {} if task.is_dump else self._frames_to_name(case, task.handles)
        return replace(case, clues=clues, native_frames=frames, all_passed=task.info.all_passed)

    def _frames_to_name(self, case: Case, handles: Mapping[int, psutil.Process]) -> dict[int, tuple[Frame, ...]]:
        """Unwind the processes whose Python stacks cannot say where they are stuck, once for each place."""
        frames: dict[int, tuple[Frame, ...]] = {}
        give_up_at = self._now() + _STEP_BUDGET_S
        for process in sorted(case.family_processes, key=lambda each: -each.pid):
            pid, is_python = process.pid, process.stacks or process.stacks_failed
            if pid not in handles or (is_python and not any(each.motion for each in process.threads)):
                continue
            threads = (each for each in process.threads if role_of(case, each) is None)
            place = [(case.trail(each).first_seen_s, each.motion is not None or each.wait.site) for each in threads]
            is_new = place != self._unwound.get(pid, [None])[0]
            if is_new and self._now() < give_up_at and pauses.may_pause(case, process, pauses.Care.UNASKED):
                is_new, self._unwound[pid] = False, (place, {})
                with contextlib.suppress(StackError):
                    stacks = self._signaller.native_stacks(handles[pid])
                    self._unwound[pid] = place, {each.tid: each.frames for each in stacks if each.tid}
            if not is_new:
                frames |= self._unwound[pid][1]
        return frames

    def read_stacks(self, pid: int, name: str, info: WorkerInfo, with_state: bool = False) -> Stacks | None:
        """Read a process's Python stacks without pausing it. Returns None if they cannot be read."""
        try:
            is_python = self._sources.is_python(pid, name)
            return self.with_rank(pid, self._sources.python_stacks(pid, with_state=with_state)) if is_python else ()
        except StackError as error:
            self._warn(pid, info, error)
            return None

    def with_rank(self, pid: int, stacks: Stacks, in_a_group: bool = False) -> Stacks:
        """Label the stacks with the process's rank, if it may have one.

        Once one process is known to be a rank, the others may be ranks that have not yet reached a collective.
        """
        if not (stacks and (in_a_group or self._ranks or any(map(collectives.call_of, stacks)))):
            return stacks
        if pid not in self._ranks:
            self._ranks[pid] = self._sources.rank(pid)
        rank = self._ranks[pid]
        return stacks if stacks[0].rank == rank else tuple(replace(stack, rank=rank) for stack in stacks)

    def ask_probe(self, task: Assignment) -> Stacks:
        """Signal the probe to write the worker's Python stacks."""
        info, handle = task.info, task.handles.get(task.info.pid)
        if handle is None or info.stack_signal is None or info.stack_file is None:
            return ()
        self._asked = info.steps, self._signaller.probe_stacks(handle, info.stack_signal, info.stack_file)
        if self._asked[1]:
            self._stacks[info.pid] = self._sources.cpu_clock_s(info.pid), self._asked[1]
        return self._asked[1]

    def _forget_what_is_outdated(self, scene: Scene, task: Assignment) -> None:
        for known in (self._stacks, self._ranks, self._motion, self._pauses, self._unwound):
            for pid in known.keys() - scene.processes.keys():
                del known[pid]
        if not task.memory.scenes:
            self._motion, self._pauses = {}, {}
        self._fragile.intersection_update(scene.threads)
        if self._asked[1] and self._asked[0] != task.info.steps:
            # The clock for the probe's answer is read after it, and the worker may have moved on in between.
            self._asked = (-1, ())
            self._stacks.pop(task.info.pid, None)

    def _read_motions(self, case: Case, before: Scene) -> dict[int, Motion]:
        motions: dict[int, Motion] = {}
        give_up_at = self._now() + _STEP_BUDGET_S
        for pid in () if self._shallow else sorted(case.family & case.scene.processes.keys()):
            busy = effort.busy_threads(case, case.scene.processes[pid], before)
            if busy and self._now() < give_up_at:
                motions |= self._motion.setdefault(pid, self._sources.motion(pid)).read(busy, effort.PLENTY_OF_MOTION)
        return motions

    def _read_all(self, scene: Scene, pids: list[int], task: Assignment) -> tuple[dict[int, Stacks | None], bool]:
        """Return each process's stacks, and whether any were newly read.

        The stacks are None for a process that is or may be Python and was not read.
        """
        found: dict[int, Stacks | None] = {}
        were_read, give_up_at = False, self._now() + _STEP_BUDGET_S
        for place, pid in enumerate(pids):
            found[pid] = self._cached(pid)
            if found[pid] is None and not self._shallow and place < _MAX_STACKED_PROCESSES and self._now() < give_up_at:
                clock = self._sources.cpu_clock_s(pid)
                found[pid] = stacks = self.read_stacks(pid, scene.processes[pid].name, task.info, with_state=True)
                if stacks is not None:
                    self._stacks[pid], were_read = (clock, stacks), were_read or bool(stacks)
        return found, were_read

    def _complete(
        self, scene: Scene, motions: Mapping[int, Motion], stacks: Mapping[int, Stacks | None], task: Assignment
    ) -> Scene:
        case, processes = task.case, {}
        # The probe is asked only once in a phase, and only when a verdict is due.
        may_ask = not task.is_dump and case.quiet_s >= case.hang_after_s and self._asked[0] != task.info.steps
        for pid, process in scene.processes.items():
            process = replace(process, threads=tuple(self._marked(each, motions) for each in process.threads))
            found = stacks[pid] if pid in stacks else self._cached(pid)
            if pid == case.pid and pid in stacks and not found and may_ask and pauses.may_signal(process, case.tid):
                found = self.ask_probe(task) or found
            processes[pid] = replace(
                process,
                stacks=self.with_rank(pid, found or (), collectives.in_a_group(process)),
                stacks_failed=found is None,
                disturbed=pid in task.handles and self._signaller.disturbed_at(task.handles[pid]) >= self._scene_at,
            )
        lead, worker = scene.threads.get(case.tid), processes.get(case.pid)
        stack = worker and worker.stack_of(case.tid)
        if not (stack and lead and lead.wait.call is Call.SLEEP):
            return Scene(scene.at_s, processes)
        named = f"{stack.loop} {self.inquiry.retried(task.info)}"
        return Scene(scene.at_s, processes, self._inspector.lock_files(case.pid, named))

    def _marked(self, thread: Thread, motions: Mapping[int, Motion]) -> Thread:
        if pauses.is_fragile(thread):
            self._fragile.add(thread.tid)
        elif thread.tid in self._fragile:
            thread = replace(thread, wait=replace(thread.wait, fragile=True))
        return replace(thread, motion=motions[thread.tid]) if thread.tid in motions else thread

    def _read_registers(self, threads: list[Thread], handles: Mapping[int, psutil.Process]) -> dict[int, Motion]:
        motions, give_up_at = {}, self._now() + _STEP_BUDGET_S
        for pid in {thread.pid for thread in threads} & handles.keys():
            known = {
                each.tid: each.motion for each in threads if each.pid == pid and each.motion and not each.wait.fragile
            }
            if self._now() < give_up_at:
                motions.update(self._signaller.registers(handles[pid], self._motion[pid], known))
        return motions

    def _read_native_frames(self, case: Case, handles: Mapping[int, psutil.Process]) -> None:
        """Pause the processes whose native frames are needed, and unwind them for the looks to come."""
        give_up_at = self._now() + _STEP_BUDGET_S
        for pid in sorted(self._motion.keys() & handles.keys() & case.scene.processes.keys(), key=self._last_pause):
            process, (count, last_at), now = case.scene.processes[pid], self._last_pause(pid), self._now()
            is_due = now < give_up_at and (count < _QUICK_PAUSES or now - last_at >= case.hang_after_s)
            if (
                is_due
                and effort.needs_native_frames(case, process)
                and pauses.may_pause(case, process, pauses.Care.NEEDED)
            ):
                self._pauses[pid] = count + 1, now
                with contextlib.suppress(StackError):
                    self._signaller.unwind(handles[pid], self._motion[pid])

    def _last_pause(self, pid: int) -> tuple[int, float]:
        return self._pauses.get(pid, (0, 0.0))

    def _warn(self, pid: int, info: WorkerInfo, error: StackError) -> None:
        # A process that is starting or ending often cannot be read, and the next sample will do.
        is_worker = pid == info.pid
        if (error.lasting if is_worker else error.repeated) and info.phase != "exit" and psutil.pid_exists(info.pid):
            who = info.name if is_worker else f"a process that {info.name} depends on"
            has_probe = is_worker and info.stack_file is not None
            summary = f"Cannot read the stack of {who} (pid {pid}): {advice(error, has_probe)}"
            self._journal.warn_once("no-ptrace" if error.refused else "no-stacks", summary)

    def _cached(self, pid: int) -> Stacks | None:
        clock, stacks = self._stacks.get(pid, (None, None))
        return stacks if clock is not None and clock == self._sources.cpu_clock_s(pid) else None


def _wanted_stacks(case: Case, task: Assignment) -> list[int]:
    def reads_a_pipe(process: Process) -> bool:
        """Only its stack shows whether the test takes in data, or merely collects a child's log."""
        return process.pid == case.pid and any(case.trail(thread).read for thread in process.threads)

    processes = case.scene.processes.values()
    return [each.pid for each in processes if task.all_stacks or effort.uses_cpu(case, each) or reads_a_pipe(each)]


def _is_at_rest(before: Scene, scene: Scene) -> bool:
    """Whether no thread is running, and too little CPU was used since ``before`` for any stack to be moving."""
    earlier_s = {tid: each.cpu_s for tid, each in before.threads.items()}
    used_s = sum(each.cpu_s - earlier_s.get(tid, 0.0) for tid, each in scene.threads.items())
    threads = scene.threads.values()
    is_running = any(each.wait.call is Call.RUNNING or effort.is_in_a_short_gpu_wait(each, scene) for each in threads)
    return bool(earlier_s) and not is_running and used_s < _RESTING_SHARE * (scene.at_s - before.at_s)
