"""Decides when a worker deserves a closer look, takes it, and hands the finding on."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Hashable
from functools import partial

from gputop_tests.diagnosis import stacks, trails
from gputop_tests.diagnosis.case import TIMER_HORIZON, Case, Finding, Level
from gputop_tests.diagnosis.spin import Spin
from gputop_tests.diagnosis.verdict import diagnose
from gputop_tests.engine.background import Pool
from gputop_tests.engine.roster import Roster
from gputop_tests.engine.run import LONGEST_POLL_S, Run
from gputop_tests.engine.worker import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.processes import Scene
from gputop_tests.model.stacks import ThreadStack
from gputop_tests.sources.waits.inspector import Bounds, under_debugger

# A scene is not taken in one instant, so a verdict needs two in a row that agree.
_CONFIRM_AFTER_S = 0.15
_STUCK_INSPECTION_S = 15.0
# py-spy costs 15 to 50 ms of CPU, so the stacks that no verdict needs are rationed.
_ROTATION_S, _VIEWED_ROTATION_S, _ROTATION_BURST = 30.0, 0.7, 4
_SAME_WORKER_S = 2.0
_SPIN_SAMPLE_GAP_S = 0.05

_Stacks = tuple[ThreadStack, ...]


class Judge:
    """``on_finding`` gets each finding that the one before it agrees with."""

    def __init__(
        self, run: Run, roster: Roster, on_finding: Callable[[Watch, Finding], None], timer_horizon_s: float | None
    ) -> None:
        self._run = run
        self._roster = roster
        self._on_finding = on_finding
        self._timer_horizon_s = timer_horizon_s
        self._pool = Pool(
            "inspection",
            run.journal,
            width=min(4, os.cpu_count() or 1) + 1,
            patience_s=2.0,
            give_up_s=_STUCK_INSPECTION_S,
        )
        self._ours = frozenset(filter(None, [os.getpid(), run.target.keeper]))
        self._rotation_at = 0.0
        self.focus = ""

    @property
    def is_swamped(self) -> bool:
        return self._pool.is_swamped

    def hang_after_s(self, watch: Watch) -> float:
        return watch.hang_after_s(self._run.settings.hang_after)

    def tick(self, now: float) -> None:
        self._pool.pump()
        for watch in self._run.watches.values():
            if not watch.judged or watch.collecting or watch.gone_at is not None:
                continue
            hang_after_s = self.hang_after_s(watch)
            if self._is_due(watch, now, hang_after_s):
                self.inspect(watch)
            elif watch.spin.wants_sample(now, hang_after_s):
                self._sample_spin(watch)
        self._rotate(now)

    def inspect(self, watch: Watch) -> None:
        if watch.inspecting:
            return
        now, hang_after_s, observer = time.monotonic(), self.hang_after_s(watch), watch.observer
        quiet_s, family, steps = watch.quiet_s(now, hang_after_s), watch.family, watch.job.steps
        watch.inspecting, watch.inspecting_from, bounds = True, now, self.bounds()
        stale = now - watch.stacks_at >= min(hang_after_s / 8, 3)
        with_stacks = quiet_s >= hang_after_s or (quiet_s >= hang_after_s / 2 and stale)

        def work() -> tuple[Scene, bool]:
            scene = observer.scene(family, bounds, with_stacks, quiet_s >= hang_after_s)
            return scene, under_debugger(watch.job.pid)

        def done(result: tuple[Scene, bool] | None) -> None:
            watch.inspecting, watch.inspected_at = False, time.monotonic()
            if result is None:
                # Reading its memory has blocked, as it does while a wedged driver holds the process's map.
                watch.observer = self._roster.new_observer(watch.job, watch.handle, shallow=True)
            elif steps == watch.job.steps == watch.steps and not watch.ending and not watch.collecting:
                self._consider(watch, *result)

        self._pool.submit(work, done)

    def case(self, watch: Watch, history: trails.Trails, now: float) -> Case:
        run, job, hang_after_s = self._run, watch.job, self.hang_after_s(watch)
        others = [each for each in run.watches.values() if each is not watch and each.gone_at is None]
        # A coordinator defers to nobody: it is judged only when the others are idle or wait for it.
        busy = {} if job.coordinator else {each.job.pid: each.name for each in others if not each.job.idle}
        samples = watch.spin.confirmed(now, hang_after_s)
        doubt = watch.gpu_doubt
        return Case(
            worker=watch.name,
            pid=job.pid,
            tid=watch.lead_tid,
            test=job.test,
            phase=job.phase,
            family=_with_newborn(watch.family, history.scene, run.watches),
            quiet_s=watch.quiet_s(now, hang_after_s),
            hang_after_s=hang_after_s,
            timer_horizon_s=self._timer_horizon_s or TIMER_HORIZON * (job.hang_after_s or run.settings.hang_after),
            history=history,
            cpu_pct=watch.cpu_pct,
            gpus=watch.gpus,
            doubtful_gpu=doubt[1] if doubt and now - doubt[0] < hang_after_s else None,
            spin=Spin(watch.spinner, samples) if samples and watch.spinner else None,
            repeated_line=watch.repeats.repeating(now, hang_after_s / 2),
            colleagues=busy,
            harness=frozenset(each.job.pid for each in others if each.job.coordinator != job.coordinator),
            monitor=self._ours,
            watchdog_at_s=watch.test_began_at + job.watchdog_s if job.watchdog_s else None,
            bystander_works=now - watch.bystander_meter.worked_at < hang_after_s,
        )

    def bounds(self) -> Bounds:
        return Bounds(self._ours, frozenset(pid for pid, each in self._run.watches.items() if each.job.coordinator))

    def _is_due(self, watch: Watch, now: float, hang_after_s: float) -> bool:
        quiet_s, since_s = watch.quiet_s(now, hang_after_s), now - watch.inspected_at
        if watch.is_spinning(now, hang_after_s):
            return watch.verdict is None
        if quiet_s < min(hang_after_s / 4, 5):
            return False
        if watch.verdict:
            awaits_kill = watch.awaits_kill(self._run.settings)
            return since_s >= (min(hang_after_s / 6, 2) if awaits_kill else hang_after_s / 6)
        if quiet_s >= hang_after_s:
            return since_s >= min(hang_after_s / 8, 2) or quiet_s - since_s < hang_after_s
        if not (watch.ran_at > watch.inspecting_from or watch.dependencies or watch.bystanders):
            # It is where it was. Hundreds of workers can be in this state at once.
            return since_s >= hang_after_s / 4
        # A move counts from when it is seen, so the gap between looks adds to the time that a verdict takes.
        return since_s >= min(hang_after_s / 6, 1.5)

    def _consider(self, watch: Watch, scene: Scene, debugged: bool) -> None:
        run, now = self._run, time.monotonic()
        watch.history = trails.extend(watch.history, scene)
        before = watch.finding
        finding = Finding(Level.HEALTHY, "debugger") if debugged else diagnose(self.case(watch, watch.history, now))
        watch.finding = finding
        if watch.running:
            run.table.trace_to(watch.job.pid, finding.dependencies, now - watch.test_began_at + LONGEST_POLL_S)
        barriers = {*self._ours, run.target.pid, *run.watches}
        watch.dependencies, watch.bystanders = (
            frozenset(run.table.with_descendants(pids, barriers)) - watch.family if pids else pids
            for pids in (finding.dependencies, finding.bystanders)
        )
        if process := scene.processes.get(watch.job.pid):
            self._note_stacks(watch, process.stacks, watch.job.steps)
        if finding.level is Level.HEALTHY:
            watch.progress_at, watch.cancelled = now, False
            watch.spin.reset(now)
        if finding.level in (Level.HANG, Level.SUSPECT) and (before is None or before.level is not finding.level):
            run.journal.call_later(_CONFIRM_AFTER_S, partial(self.inspect, watch))
        else:
            self._on_finding(watch, finding)

    def _sample_spin(self, watch: Watch) -> None:
        tracked = self._run.table.tracked
        busy = {pid: tracked[pid].usage.cpu_s for pid in watch.family if pid in tracked}
        if watch.sampling or not any(busy.values()):
            return
        # Among ranks that all spin, stay with one.
        if watch.spinner is None or busy.get(watch.spinner, 0.0) < max(busy.values()) / 3:
            watch.spinner = max(busy, key=busy.__getitem__)
        pid, steps, observer = watch.spinner, watch.job.steps, watch.observer
        watch.sampling = True
        self._rotation_at = max(self._rotation_at, time.monotonic())

        def done(result: tuple[Hashable, _Stacks] | None) -> None:
            watch.sampling = False
            now, hang_after_s = time.monotonic(), self.hang_after_s(watch)
            if result and steps == watch.job.steps:
                watch.spin.sampled(now, result[0])
                if pid == watch.job.pid:
                    self._note_stacks(watch, result[1], steps)
                if watch.spin.wants_sample(now, hang_after_s) and not watch.spin.has_enough:
                    self._run.journal.call_later(_SPIN_SAMPLE_GAP_S, partial(self._sample_spin, watch))

        work = partial(observer.activity, pid, tracked[pid].counters.name, bool(watch.gpus))
        self._pool.submit(work, done)

    def _rotate(self, now: float) -> None:
        """Every worker's stack in turn, for the TUI, the recording and a job that is cancelled without warning."""
        run = self._run
        pace_s = _VIEWED_ROTATION_S if run.journal.viewers else _ROTATION_S
        while self._rotation_at <= now:
            due = [
                watch
                for watch in run.watches.values()
                if watch.judged
                and not watch.sampling
                and now - max(watch.stacks_at, watch.phase_began_at - _SAME_WORKER_S / 2) >= _SAME_WORKER_S
                and watch.job.pid in run.table.tracked
            ]
            if not due:
                return
            watch = min(
                due, key=lambda each: (each.name != self.focus, each.stacks_test is each.running, each.stacks_at)
            )
            self._rotation_at = max(self._rotation_at, now - _ROTATION_BURST * pace_s) + pace_s
            watch.sampling, watch.stacks_at = True, now
            name = run.table.tracked[watch.job.pid].counters.name
            work = partial(watch.observer.read_stacks, watch.job.pid, name, for_verdict=False)
            self._pool.submit(work, partial(self._rotated, watch, watch.job.steps))

    def _rotated(self, watch: Watch, steps: int, found: _Stacks | None) -> None:
        watch.sampling = False
        self._note_stacks(watch, found or (), steps)

    def _note_stacks(self, watch: Watch, found: _Stacks, steps: int) -> None:
        if found and steps == watch.job.steps and self._run.watches.get(watch.job.pid) is watch:
            watch.stacks, watch.stacks_at, watch.stacks_test = found, time.monotonic(), watch.running
            if lead := watch.lead_stack:
                self._run.journal.emit(
                    ev.Stack(worker=watch.name, test=watch.job.test, frames=stacks.fold(lead.frames))
                )


def _with_newborn(family: frozenset[int], scene: Scene | None, workers: Collection[int]) -> frozenset[int]:
    """A scene can be newer than the last tick."""
    processes = scene.processes.values() if scene else ()
    return family | {each.pid for each in processes if each.parent in family and each.pid not in workers}
