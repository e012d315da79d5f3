"""Gathers a worker's evidence in the background, pausing its processes as far as the policy allows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import psutil

from gputop_tests.diagnosis import catalogue
from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.gpu import may_be_own_work
from gputop_tests.diagnosis.policy import pauses
from gputop_tests.diagnosis.policy.pauses import Care
from gputop_tests.diagnosis.roles import matches
from gputop_tests.diagnosis.verdict import diagnose
from gputop_tests.diagnosis.words import stacks
from gputop_tests.diagnosis.words.explanation import explain
from gputop_tests.engine.looks.evidence import Evidence, grouped, merged
from gputop_tests.engine.looks.observer import Assignment, Observer, Stacks
from gputop_tests.engine.world import World
from gputop_tests.model.processes import Call, Process, Thing
from gputop_tests.sources.gpus import GPU_VARIABLES, debuggers
from gputop_tests.sources.proc import procfs
from gputop_tests.sources.stacks.faulthandler import parse_stacks
from gputop_tests.sources.stacks.tools import StackError

_NATIVE_BUDGET_S, _RAS_TIMEOUT_S = 15.0, 4.0


class Part(NamedTuple):
    """One worker whose stacks are wanted, with what is known of it already."""

    observer: Observer
    task: Assignment
    known: Evidence
    # The look that the evidence is to be about, or None to take a new one.
    case: Case | None = None


class Order(NamedTuple):
    """What to gather. The parts are the worker, or all the ranks of its job in the order in which they are shown."""

    parts: Sequence[Part]
    own: Part
    care: Care
    # What earlier runs say of the test: facts, and what has changed.
    recall: Callable[[], tuple[tuple[str, ...], tuple[str, ...]]]
    is_judged: bool
    # A GPU debugger can crash its target, so only a worker that is about to be ended is asked for its kernels.
    asks_for_kernels: bool = False


class Gatherer:
    def __init__(self, world: World, now: Callable[[], float]) -> None:
        self._sources, self._signaller = world.sources, world.signaller
        self._now = now

    def gather(self, order: Order) -> Iterator[Evidence]:
        """Yield ever fuller evidence, so that whoever cannot wait has something to show."""
        part, evidence = order.own, order.own.known
        info, case = part.task.info, part.case or part.observer.look(part.task)[0]
        process = case.scene.processes.get(info.pid)
        if process is None:
            # The worker has died, and may have left its stacks behind.
            left = parse_stacks(info.pid, procfs.read_all(info.stack_file)) if info.stack_file else ()
            yield replace(evidence, groups=grouped(case, {info.pid: left})) if left else evidence
            return
        if not order.is_judged:
            finding = diagnose(case)
            evidence = replace(evidence, told=explain(case, finding), place=finding.place)
        if process.stacks and not part.case:
            evidence = replace(evidence, groups=grouped(case), notes=())
        facts, changes = order.recall()
        evidence = replace(evidence.with_facts(facts), changes=changes)
        yield merged(evidence, [evidence if each is part else each.known for each in order.parts])
        give_up_at = self._now() + _NATIVE_BUDGET_S
        evidence = self._with_native_frames(part._replace(known=evidence, case=case), order.care, give_up_at)
        variables = self._sources.environment(info.pid)
        evidence = replace(evidence, variables={name: variables[name] for name in GPU_VARIABLES if name in variables})
        yield merged(evidence, [evidence if each is part else each.known for each in order.parts])
        ranks = [
            evidence if each is part else self._with_native_frames(each, order.care, give_up_at) for each in order.parts
        ]
        evidence = merged(evidence, ranks)
        if any(map(may_be_own_work, case.gpus)) and not case.readonly:
            yield evidence
            kernels = self._running_kernels(case, part.task.handles) if order.asks_for_kernels else []
            evidence = evidence.with_facts([*kernels, *self._ranks_behind(case)])
        yield evidence

    def _with_native_frames(self, part: Part, care: Care, give_up_at: float) -> Evidence:
        if not part.case and self._now() > give_up_at:
            return part.known
        case, handles = part.case or part.observer.look(part.task)[0], part.task.handles
        found: dict[int, Stacks] = {}
        notes: list[str] = []
        for process in sorted(case.family_processes, key=lambda each: each.pid != case.pid):
            found[process.pid] = process.stacks
            if reason := self._why_not_pause(case, process, care, give_up_at):
                notes.append(f"No native frames for pid {process.pid}: {reason}.")
            elif process.pid in handles:
                native = self._native_stacks(process, handles[process.pid], notes)
                found[process.pid] = part.observer.with_rank(process.pid, native)
        unread = None if found.get(case.pid) else case.scene.processes.get(case.pid)
        if unread and (care in (Care.NONE, Care.ASKED) or pauses.may_signal(unread, case.tid)):
            found[case.pid] = part.observer.ask_probe(part.task)
        if not any(found.values()):
            return replace(part.known, notes=(*notes, *part.known.notes))
        return replace(part.known, groups=grouped(case, found), notes=tuple(notes))

    def _why_not_pause(self, case: Case, process: Process, care: Care, give_up_at: float) -> str | None:
        if case.readonly:
            return "--readonly forbids the pause that they need"
        if not pauses.can_be_paused(process):
            return "it cannot be paused in this state"
        if not pauses.may_pause(case, process, care):
            return "a pause could interrupt one of its system calls, and it may be healthy"
        return "the family is too large to read them all in time" if self._now() > give_up_at else None

    def _native_stacks(self, process: Process, handle: psutil.Process, notes: list[str]) -> Stacks:
        python = process.stacks
        if python or self._sources.is_python(process.pid, process.name):
            try:
                python = self._signaller.mixed_stacks(handle)
            except StackError as error:
                notes.append(f"No native frames for pid {process.pid}: {error}.")
        mixed = {stack.tid for stack in python if any(frame.native for frame in stack.frames)}
        # py-spy loses a thread that spins on the clock, as a device wait does.
        spinning = {thread.tid for thread in process.threads if thread.wait.call is Call.RUNNING}
        if len(mixed - spinning) >= len(process.threads):
            return python
        try:
            unwound = {stack.tid: stack for stack in self._signaller.native_stacks(handle)}
        except StackError as error:
            notes.append(f"No native-only threads for pid {process.pid}: {error}.")
            return python
        before = {stack.tid: stack for stack in process.stacks}
        redone = {
            tid: stacks.under_python(unwound[tid], before[tid]) for tid in spinning & unwound.keys() & before.keys()
        }
        rest = (stack for tid, stack in unwound.items() if tid not in mixed and tid not in redone)
        return (*redone.values(), *(stack for stack in python if stack.tid not in redone), *rest)

    def _ranks_behind(self, case: Case) -> list[str]:
        """Ask NCCL's RAS service. Its port may belong to another job, so the family itself must be listening there."""
        for process in case.family_processes:
            port = self._sources.ras_port(process.pid)
            ends = (each for thread in process.threads for each in thread.wait.awaited if each.thing is Thing.LISTENER)
            if address := next((each.name for each in ends if each.name.endswith(f":{port}")), None):
                return [f"NCCL reports: {line}" for line in self._sources.ask_ras(address, _RAS_TIMEOUT_S)]
        return []

    def _running_kernels(self, case: Case, handles: Mapping[int, psutil.Process]) -> list[str]:
        def is_at_rest(process: Process) -> bool:
            return all(each.wait.call is not Call.RUNNING for each in process.threads)

        for process in sorted(case.family_processes, key=is_at_rest):
            for runtime, debugger in ((catalogue.CUDA, debuggers.CUDA_GDB), (catalogue.ROCM, debuggers.ROCGDB)):
                uses_it = any(matches(thread.library, runtime) for thread in process.threads)
                if uses_it and process.pid in handles and pauses.can_be_paused(process):
                    with contextlib.suppress(StackError):
                        kernels = self._signaller.running_kernels(handles[process.pid], debugger)
                        return [
                            f"{debugger} finds this kernel running for pid {process.pid}: {each}" for each in kernels
                        ]
                    return []
        return []
