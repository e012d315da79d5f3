"""Takes the looks that the policy asks for, and samples stacks for display."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gputop_tests.diagnosis.case import Case, Finding
from gputop_tests.diagnosis.policy import pace
from gputop_tests.diagnosis.progress import clocks, doubts, effort
from gputop_tests.diagnosis.progress.effort import Account
from gputop_tests.diagnosis.progress.trails import Memory
from gputop_tests.diagnosis.verdict import diagnose
from gputop_tests.diagnosis.words import stacks
from gputop_tests.engine.background import Pool
from gputop_tests.engine.looks.observer import Assignment, Observer, Stacks
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.clues import Clues
from gputop_tests.sources.clues import Past
from gputop_tests.sources.waits.inspector import Bounds

_GIVE_UP_S = 30.0
# py-spy costs 15 to 50 ms of CPU, so the stacks that no verdict needs are rationed.
_ROTATION_S, _VIEWED_ROTATION_S, _ROTATION_BURST = 30.0, 0.7, 4
_SAME_WORKER_S = 2.0


class Sight(NamedTuple):
    case: Case
    memory: Memory
    account: Account
    finding: Finding
    is_unchanged: bool


@dataclass
class _Lookout:
    """The observers of one worker, full and shallow, and how their looks have gone."""

    full: Observer
    shallow: Observer
    is_looking: bool = False
    # When the look under way began, the test's pulse at that time, and whether the look is a shallow one.
    began_at: float = 0.0
    pulse: object = None
    is_shallow: bool = False
    # How many full looks in a row have failed, and when the next may be tried.
    failures: int = 0
    retry_at: float = -math.inf


class Looks:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.pool = Pool("a look", run, min(4, os.cpu_count() or 1) + 1, patience_s=2.0, give_up_s=_GIVE_UP_S)
        self._lookouts: WeakKeyDictionary[Watch, _Lookout] = WeakKeyDictionary()
        self._sampling: set[Watch] = set()
        self._rotation_at = 0.0
        self.focus = ""

    def take(self, watch: Watch, done: Callable[[Sight | None], None]) -> None:
        """Start a look, unless one is under way. Pass what ``done`` gets to ``note``."""
        run = self._run
        lookout = self._lookouts.get(watch) or _Lookout(run.observer(), run.observer(shallow=True))
        self._lookouts[watch] = lookout
        if not (lookout.is_looking or watch.gatherings):
            lookout.is_looking = True
            self.pool.submit(partial(self._prepare, watch, lookout), done)

    def note(self, watch: Watch, sight: Sight | None) -> bool:
        """Take in a look's result, and return whether it still says anything about the worker."""
        run, now, lookout = self._run, self._run.now(), self._lookouts[watch]
        lookout.is_looking = False
        if watch.gone_at is not None:
            return False
        if not lookout.is_shallow:
            self._count_failures(watch, lookout, sight is None)
        # Evidence pauses the worker, which a look would mistake for a sign of life.
        if sight is None or watch.gatherings or lookout.began_at < watch.progress.began_at:
            return False
        case, memory, account, finding, _ = sight
        watch.seen.case = case
        watch.progress = clocks.after_look(
            watch.progress, lookout.began_at, now, finding, account, memory, lookout.is_shallow
        )
        if test := watch.tests.running:
            run.table.trace_to(watch.info.pid, finding.dependencies, time.time() - test.time + run.poll_s)
        barriers = {*run.sources.ours, run.target.pid, *run.watches}
        # Another rank's CPU time may be a spin, which only its own looks can tell.
        judged = watch.family.union(*(each.family for each in watch.living_ranks))
        watch.seen.dependencies, watch.seen.bystanders = (
            frozenset(run.table.with_descendants(pids, barriers)) - judged if pids else pids
            for pids in (finding.dependencies, finding.bystanders)
        )
        if process := case.scene.processes.get(watch.info.pid):
            self._note_stacks(watch, watch.steps, process.stacks)
        return True

    def unseen_s(self, watch: Watch) -> float:
        """For how long the test may have been doing something other than what its last look saw."""
        lookout = self._lookouts[watch]
        has_run = lookout.pulse != self._run.sources.pulse(watch.info.pid, watch.lead_tid)
        return self._run.now() - lookout.began_at if has_run else 0.0

    def assignment(self, watch: Watch, is_dump: bool, shallow: bool = False) -> Assignment:
        run, info, progress, limits, now = self._run, watch.info, watch.progress, watch.limits, self._run.now()
        # The ranks of a job are judged together, so none defers to another.
        ranks = watch.living_ranks
        others = [each.info for each in run.watches.values() if each.gone_at is None and each not in ranks]
        (restless_at, restless_gpu), memory = progress.restless_gpu, progress.memories[shallow]
        case = Case(
            worker=watch.name,
            pid=info.pid,
            tid=watch.lead_tid,
            test=info.test,
            phase=info.phase,
            family=watch.family,
            quiet_s=watch.quiet_s(now),
            hang_after_s=limits.hang_after_s,
            patience_s=limits.patience_s,
            cpu_pct=watch.readings.cpu_pct,
            gpus=watch.readings.gpus,
            restless_gpu=restless_gpu,
            gpus_idle_s=now - restless_at if restless_gpu else 0.0,
            repeated_line=watch.tests.repeats.repeating(now, limits.hang_after_s / 2),
            counted_up=watch.tests.repeats.counted_up_at_s > max(progress.look_began_at, progress.began_at),
            readonly=run.settings.readonly,
            housekeeping=run.settings.housekeeping,
            # A coordinator defers to nobody: it is judged only when the others are idle or wait for it.
            colleagues={each.pid: run.watches[each.pid].name for each in others if not (each.idle or info.coordinator)},
            harness=frozenset(each.pid for each in others if each.coordinator != info.coordinator),
            monitor=run.sources.ours,
            watchdog_at_s=watch.tests.began_at + info.watchdog_s if info.watchdog_s else None,
            is_rank=watch.job is not None,
            runner_has_alarm=info.has_alarm,
            bystander_works=now - progress.bystander_meter.worked_at < limits.hang_after_s,
        )
        bounds = Bounds(run.sources.ours, frozenset(pid for pid, each in run.watches.items() if each.info.coordinator))
        tracked = {} if run.settings.readonly or shallow else run.table.tracked
        handles = {pid: tracked[pid].handle for pid in watch.family if pid in tracked}
        stacks_age_s, has_dependencies = now - watch.seen.stacks_at, bool(watch.seen.dependencies)
        all_stacks = is_dump or pace.wants_all_stacks(limits, case.quiet_s, stacks_age_s, has_dependencies)
        all_stacks |= memory.has_unknown_receiver
        past = self._past(watch) if all_stacks else Past()
        return Assignment(case, replace(info), memory, bounds, handles, all_stacks, is_dump, past)

    def rotate(self, now: float) -> None:
        """Read each worker's stack in turn, for the TUI, the recording and a job that is cancelled without warning."""
        run, is_viewed = self._run, bool(self._run.journal.viewers)
        pace_s = _VIEWED_ROTATION_S if is_viewed else _ROTATION_S
        settled_s = _SAME_WORKER_S / 2 if is_viewed else min(run.settings.hang_after, 60.0) / 8

        def is_due(watch: Watch) -> bool:
            is_free = watch.readings.judged and watch not in self._sampling and watch.info.pid in run.table.tracked
            return (
                is_free and now - watch.progress.began_at >= settled_s and now - watch.seen.stacks_at >= _SAME_WORKER_S
            )

        def urgency(watch: Watch) -> tuple[bool, bool, float]:
            return watch.name != self.focus, watch.seen.stacks_test is watch.tests.running, watch.seen.stacks_at

        while self._rotation_at <= now and (due := list(filter(is_due, run.watches.values()))):
            watch = min(due, key=urgency)
            self._rotation_at = max(self._rotation_at, now - _ROTATION_BURST * pace_s) + pace_s
            self._sampling.add(watch)
            watch.seen.stacks_at, name = now, run.table.tracked[watch.info.pid].counters.name
            work = partial(run.observer().read_stacks, watch.info.pid, name, replace(watch.info))
            self.pool.submit(partial(lambda work: work, work), partial(self._sampled, watch, watch.steps))

    def _prepare(self, watch: Watch, lookout: _Lookout) -> Callable[[], Sight] | None:
        lookout.began_at, lookout.pulse = self._run.now(), self._run.sources.pulse(watch.info.pid, watch.lead_tid)
        lookout.is_shallow = lookout.began_at < lookout.retry_at
        observer = lookout.shallow if lookout.is_shallow else lookout.full
        task = self.assignment(watch, is_dump=False, shallow=lookout.is_shallow)
        return partial(self._look, observer, task, watch.progress) if watch.gone_at is None else None

    def _look(self, observer: Observer, task: Assignment, progress: clocks.Progress) -> Sight:
        """This runs in the background."""
        case, memory = observer.look(task)
        if scene := observer.inquiry.marked(case, task.info, task.handles.get(case.pid)):
            case, memory = task.seeing(scene)
        if self._run.sources.under_debugger(case.pid):
            case = replace(case, has_debugger=True)
        account = doubts.second_thoughts(effort.account(case), case, progress)
        finding = diagnose(case, account)
        if finding.is_stuck:
            case = observer.with_clues(case, task, finding.poller)
            finding = finding if case.clues == Clues() else diagnose(case, account)
        return Sight(case, memory, account, finding, case.scene.is_as(task.memory.scene))

    def _count_failures(self, watch: Watch, lookout: _Lookout, has_failed: bool) -> None:
        """A full look blocks while a wedged driver holds the worker's memory. Shallow ones fill in until the next."""
        lookout.failures = lookout.failures + 1 if has_failed else 0
        if has_failed:
            now, lookout.full = self._run.now(), self._run.observer()
            lookout.retry_at = now + pace.retry_after_s(watch.limits, lookout.failures, now - lookout.began_at)
            summary = (
                f"A look at {watch.name} failed or blocked. Until one works again, a hang there is only a suspect."
            )
            self._run.journal.warn_once("look-failed", summary, watch.info.pid, watch.name)

    def _past(self, watch: Watch) -> Past:
        watches, running = self._run.watches, watch.tests.running
        exits = [
            each
            for each in self._run.table.exits
            if next((watches[pid] for pid in each.ancestors if pid in watches), None) is watch
        ]
        if running:
            return Past(running.time, tuple(watch.info.clues), exits, watch.tests.last_output)
        # Between tests and at exit, anything that died during the earlier tests is not a clue.
        return Past(math.inf if watch.tests.finished else 0.0, tuple(watch.info.clues), exits)

    def _sampled(self, watch: Watch, steps: int, found: Stacks | None) -> None:
        self._sampling.discard(watch)
        self._note_stacks(watch, steps, found or ())

    def _note_stacks(self, watch: Watch, steps: int, found: Stacks) -> None:
        if found and steps == watch.info.steps and watch.gone_at is None:
            seen = watch.seen
            seen.stacks, seen.stacks_at, seen.stacks_test = found, self._run.now(), watch.tests.running
            if lead := next((stack for stack in found if stack.tid == watch.lead_tid), None):
                frames = stacks.fold(lead.frames)
                self._run.journal.emit(ev.Stack(worker=watch.name, test=watch.info.test, frames=frames))
