"""Ends steps, workers, jobs and runs."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import psutil

from gputop_tests.diagnosis.policy.states import Reason
from gputop_tests.diagnosis.ranks import job
from gputop_tests.engine.acting.actions import Processes, end_family
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.roster import Roster
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.stacks import Frame
from gputop_tests.model.text import listed, plural
from gputop_tests.sources.runners.base import Runner

# Long enough for a worker that waited for the killed one to show that it has moved on.
_AFTERMATH_S = 1.0
# After --max-hangs, pytest gets this long to collect once more and give its report.
_WIND_DOWN_S = 60.0


class Cause(NamedTuple):
    reason: Reason
    summary: str
    evidence: str | None
    place: Frame | None
    # The text of the test's failure.
    report: str
    # Goes only into the runner's own report.
    variables: str = ""


@dataclass(eq=False)
class _Killing:
    steps: Iterator[Processes]
    watch: Watch | None = None
    # A process that outlives the worker may hold its pipes open.
    leaves_some: bool = False
    alive: Processes = field(default_factory=list)


class Endings:
    def __init__(self, run: Run, roster: Roster) -> None:
        self._run = run
        self._roster = roster
        self._killings: list[_Killing] = []
        # An interrupt is waiting for an answer.
        self.is_interrupting = False
        self.leaving: list[Watch] = []
        self._ended_at: dict[int, float] = {}
        self.ended_a_job = False
        self._kills = 0
        # Once --max-hangs is reached: when the run is ended, unless it has stopped by itself.
        self.stop_at: float | None = None
        # The root survived SIGKILL, so its exit is not to be waited for.
        self.gave_up = False
        # The whole run is being ended, so workers' deaths are not reported.
        self.closing = False

    @property
    def under_way(self) -> bool:
        return bool(self._killings) or self.is_interrupting

    def may_end(self, watch: Watch) -> bool:
        run, info = self._run, watch.info
        if watch.handle and not run.world.signaller.send(watch.handle, 0):
            summary = f"Cannot end {watch.name} (pid {info.pid}): it belongs to another user. Run as that user or root."
            run.journal.warn_once("kill-refused", summary, info.pid, watch.name)
            return False
        return True

    def claim(self, watch: Watch, cause: Cause) -> bool:
        """Agree with the worker's runner on the test that a kill ends. Returns False if it may have left that test."""
        # After a cancel the test is left unnamed, which tells the runner not to carry on after the kill.
        info = replace(watch.info, test=None) if watch.limits.cancelled else watch.info
        return watch.runner.claim(info, cause.report, cause.variables)

    def kill(self, watch: Watch, cause: Cause) -> None:
        """Kill a claimed worker, or the step that it is stuck in."""
        info = watch.info
        self._roster.update_families()
        if watch.job:
            self.end_job(watch, cause.report, lambda pids: self.announce(watch, cause, pids))
        elif not self._end_step(watch, cause):
            family, spared = self._family(watch)
            self.announce(watch, cause, _pids(family()))
            self._kill(watch.handle, family, watch, None if info.stack_file else info.stack_signal, bool(spared))

    def announce(self, watch: Watch, cause: Cause, pids: Iterable[int]) -> None:
        watch.ending = True
        # xdist itself ends a worker that lingers at exit, and calls the run a success.
        self._run.ended_a_test |= watch.info.phase != "exit"
        self.record(watch, watch.info.test, cause, pids, "kill")
        self._roster.finish_test(watch, "failed", cause.report)

    def record(self, watch: Watch, test: str | None, cause: Cause, pids: Iterable[int], how: str) -> None:
        kill = ev.Kill(worker=watch.name, test=test, pids=tuple(sorted(pids)), reason=cause.reason.value, how=how)
        kill.summary, kill.evidence, kill.place = cause.summary, cause.evidence, cause.place
        kill.phase = "call" if test else watch.info.phase
        self._ended_at[watch.info.pid] = self._run.now()
        self._run.journal.emit(kill)

    def end_processes(self, heads: Collection[int]) -> set[int]:
        """End some of a worker's processes with their descendants, and return them all."""
        if pids := set(_pids(self._under(heads))):
            self._kill(None, partial(self._under, heads))
        return pids

    def trace_orphans(self, watch: Watch) -> None:
        """An orphan that carries no trace of its worker can still be placed if there is only one."""
        run, spans = self._run, watch.info.spans
        if spans and all(each is watch or each.info.coordinator for each in run.watches.values()):
            run.table.trace_to(watch.info.pid, list(run.table.parents), time.time() - spans[0][0])

    def is_killing(self, pids: set[int]) -> bool:
        return any(not pids.isdisjoint(_pids(each.alive)) for each in self._killings)

    def see_out(self, watch: Watch, why: str) -> None:
        """The worker is retiring. What it leaves is ended, as after a kill."""
        self._run.journal.emit(ev.Ending(worker=watch.name, test=None, step="retire", why=why))
        self.leaving.append(watch)

    def dismiss(self, watch: Watch, stuck_summary: str) -> None:
        """Kill a retiring worker whose teardown is stuck, as it often is on whatever made the worker unfit."""
        summary = f"{watch.name} was killed before its shared fixtures were all torn down. {stuck_summary}"
        self._run.journal.warn("teardown-cut-short", summary, watch.name)
        self.leaving.remove(watch)
        watch.ending = True
        watch.runner.before_kill(watch.info, summary)
        family, spared = self._family(watch)
        self._kill(watch.handle, family, watch, leaves_some=bool(spared))

    def end_orphans(self, dead: Watch) -> None:
        family, spared = self._family(dead, with_workers=False)
        self._kill(dead.handle, family, dead, leaves_some=bool(spared))

    def end_run(self) -> None:
        """End every process of the run.

        The root goes first, so that a script starts nothing more and xdist replaces no worker.
        """
        table = self._run.table
        self.closing = True
        root = table.tracked.get(table.root)
        self._kill(root.handle if root else None, lambda: self._handles(table.parents), patient=False)

    def end_job(self, stuck: Watch, report: str, fail_its_test: Callable[[list[int]], None]) -> None:
        """End all of a job's ranks at once, since a rank that saw another die would run on through its tests."""
        assert stuck.job
        run, members, own = self._run, stuck.members(), stuck.as_member()
        done, left = job.split(members, own)
        others = [each for each in stuck.living_ranks if each is not stuck]
        partners = [each for each in others if job.shares_the_test(members, each.as_member(), own)]
        may_go_on = stuck.tests.running and not (run.journal.state.cancel or self.stop_at) and self._can_regroup(stuck)
        if left and not (may_go_on and stuck.runner.start_again(done)):
            run.journal.warn("not-run", _not_run(left))
        families = [self._family(each, with_workers=False)[0] for each in (stuck, *others)]

        def everyone() -> Processes:
            return [process for family in families for process in family()]

        fail_its_test(_pids(everyone()))
        for each in partners:
            self._roster.finish_test(each, "failed", f"It was ended along with {stuck.name}.")
        for each in (each for each in stuck.job.members if run.watches.get(each.info.pid) is each):
            each.ending = True
            if each is not stuck:
                each.runner.before_kill(replace(each.info, fixture=None), report)
        self.ended_a_job = True
        run.ended_a_test |= stuck.info.phase != "exit"
        self._kill(None, everyone)

    def frees(self, watch: Watch) -> bool:
        """Whether this worker waits for another that is being ended or has just been, and so may soon move on."""
        run = self._run
        return any(
            run.now() - self._ended_at[pid] < _AFTERMATH_S or pid in run.dying
            for pid in watch.seen.dependencies
            if pid in self._ended_at
        )

    def step(self) -> None:
        for watch in [each for each in self.leaving if each.info.pid not in self._run.table.parents]:
            self.leaving.remove(watch)
            self.end_orphans(watch)
        for killing in list(self._killings):
            if (alive := next(killing.steps, None)) is not None:
                killing.alive = alive
                continue
            self._killings.remove(killing)
            self._conclude(killing)
            self._run.dying.intersection_update(self._run.table.parents)

    def _can_regroup(self, stuck: Watch) -> bool:
        """Whether the launcher can be started again for the remaining tests.

        It cannot if a script stands between it and a rank, since the script has other steps, or if some ranks are on
        another machine, since those would not follow.
        """
        assert stuck.job
        is_whole = len(stuck.job.members) == stuck.job.size
        return self._run.target.regroups and is_whole and not any(each.has_wrapper for each in stuck.job.members)

    def count(self, watch: Watch, cause: Cause) -> None:
        if cause.reason is Reason.USER:
            return
        self._kills += 1
        if self._kills == self._run.settings.max_hangs:
            reason = f"gputop-tests stopped the run after {plural(self._kills, 'kill')} (--max-hangs)"
            self._run.journal.warn("max-hangs", f"{reason}. No further test starts.")
            self.wind_down(watch.runner, reason)

    def wind_down(self, runner: Runner, reason: str) -> None:
        self.stop_at = self._run.now() + (_WIND_DOWN_S if runner.wind_down(reason) else 0.0)

    def _end_step(self, watch: Watch, cause: Cause) -> bool:
        """End only the step that the worker is stuck in, if its runner can go on from there. Returns whether it did."""
        run, table = self._run, self._run.table
        awaited = watch.stuck[1].awaited if watch.stuck and watch.verdict else ()
        heads = () if run.journal.state.cancel else watch.runner.step_to_end(watch.info, table, watch.family, awaited)
        if not heads:
            return False
        doomed = self._under(heads)
        self.announce(watch, cause, _pids(doomed))
        # A step that handles SIGTERM might pass, and ninja takes one that dies of it for a Ctrl-C.
        for head in (each for each in doomed if each.pid in heads):
            run.world.signaller.send(head, signal.SIGKILL)
        self._roster.remove(watch)
        self.end_processes(heads)
        return True

    def _family(self, watch: Watch, with_workers: bool = True) -> tuple[Callable[[], Processes], set[int]]:
        """The processes that go with a worker, as a function, and the daemons that do not."""
        run, info = self._run, watch.info
        if with_workers and (info.coordinator or info.stand_in):
            for pid in run.table.families({info.pid})[info.pid]:
                if other := run.watches.get(pid):
                    other.ending = True
            return lambda: self._handles(run.table.families({info.pid})[info.pid]), set()
        self.trace_orphans(watch)
        spared = run.table.outliving(info.pid, info.test, info.spans)
        return partial(self._under, [info.pid], spared), spared

    def _under(self, heads: Collection[int], spared: Collection[int] = ()) -> Processes:
        """These processes with their descendants, short of any other worker and any that is spared."""
        families = self._run.table.families({*heads, *self._run.watches, *spared})
        return self._handles([pid for head in set(heads) for pid in families[head]])

    def _handles(self, pids: Collection[int]) -> Processes:
        return [self._run.table.tracked[pid].handle for pid in pids]

    def _kill(
        self,
        head: psutil.Process | None,
        family: Callable[[], Processes],
        watch: Watch | None = None,
        stack_signal: int | None = None,
        leaves_some: bool = False,
        patient: bool = True,
    ) -> None:
        run = self._run
        run.dying.update(_pids(family()))
        steps = end_family(head, family, stack_signal, patient, run.world.signaller.send, run.now)
        self._killings.append(_Killing(steps, watch, leaves_some))
        self.step()

    def _conclude(self, killing: _Killing) -> None:
        run, watch, pids = self._run, killing.watch, _pids(killing.alive)
        if pids:
            run.journal.warn(
                "survivor",
                f"Still there after SIGKILL, and not waited for: pid {', '.join(map(str, pids))}. A process that is "
                "stuck in the kernel, as in a GPU driver, may need a GPU reset or a reboot.",
                watch.name if watch else None,
            )
        self.gave_up |= run.target.pid in pids
        if watch and (watch.info.pid in pids or killing.leaves_some):
            pid, number = watch.runner.abandon(watch.info) or (0, 0)
            if pid in run.table.parents:
                run.world.signaller.send(run.table.tracked[pid].handle, number)
            self._roster.remove(watch)


def _pids(processes: Processes) -> list[int]:
    return [each.pid for each in processes]


def _not_run(tests: list[str]) -> str:
    return (
        f"The job is not started again, so {plural(len(tests), 'test')} did not run on every rank: "
        f"{listed(tests)}. A job goes on after a kill only if the watched command is its "
        "launcher, the launcher starts pytest directly, and every rank is on this machine."
    )
