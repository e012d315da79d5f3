"""Takes in what the runners say: new workers, and their tests."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gputop_tests.engine.acting.endings import Endings
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.deaths import Deaths
from gputop_tests.engine.workers.roster import Roster
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model import events as ev
from gputop_tests.sources.runners import base
from gputop_tests.sources.runners.base import Runner, WorkerInfo

_NO_PROBE = (
    "This pytest has not loaded the probe, so it is watched from outside: its outcomes and markers are not seen, "
    "--quarantine skips nothing, and without xdist a kill ends it. Let PYTHONPATH and GPUTOP_PROBE reach it."
)


class News:
    def __init__(self, run: Run, roster: Roster, deaths: Deaths, endings: Endings, runners: Sequence[Runner]) -> None:
        self._run = run
        self._roster = roster
        self._deaths = deaths
        self._endings = endings
        self._runners = runners
        # Called before a test's end is recorded.
        self.on_finish: Callable[[Watch], None] = lambda watch: None

    def poll(self) -> None:
        run, roster = self._run, self._roster
        output = roster.take_unpolled_output()
        for runner in self._runners:
            with run.journal.guard(type(runner).__name__):
                for update in runner.poll(run.table, roster.claimed, output):
                    self._apply(runner, update)
        roster.release_output()
        now = run.now()
        for watch in run.watches.values():
            if watch.steps != watch.info.steps:
                watch.restart(now)

    def _apply(self, runner: Runner, update: base.Update) -> None:
        run, roster = self._run, self._roster
        if isinstance(update, ev.Event):
            return run.journal.emit(update)
        if isinstance(update, WorkerInfo):
            return self._welcome(runner, update)
        watch = run.watches.get(update.info.pid)
        if watch is None or watch.info is not update.info:
            return None
        roster.release_output()
        if isinstance(update, base.TestBegan):
            roster.begin_test(watch, update.test, update.time)
            if watch.info.runner == "pytest" and run.target.mode == "run" and runner is not self._runners[0]:
                run.journal.warn_once("probe", _NO_PROBE)
        elif isinstance(update, base.TestFinished) and not watch.ending:
            self.on_finish(watch)
            end = ev.TestEnd(worker=watch.name, test=update.test, outcome=update.outcome, duration_s=update.duration_s)
            end.time, end.detail = update.time, update.detail
            roster.test_ended(watch, end)
        elif isinstance(update, base.Printed):
            roster.printed(watch, update.text)
        elif isinstance(update, base.Leaving):
            self._endings.see_out(watch, update.why)
        elif isinstance(update, base.Died):
            watch.death = (update.signal,)
        elif isinstance(update, base.Retired) and not watch.ending:
            roster.finish_test(watch, "unknown")
            roster.remove(watch)
        return None

    def _welcome(self, runner: Runner, info: WorkerInfo) -> None:
        """Add a worker, in place of whatever stood for it until now."""
        run, roster = self._run, self._roster
        rival = run.watches.get(info.pid)
        if info.pid in run.dying or (rival and self._runners.index(rival.runner) < self._runners.index(runner)):
            return
        # A worker that has come and gone between two polls still has its tests recorded.
        handle = run.table.tracked[info.pid].handle if run.table.adopt(info.pid) else None
        # Seen from outside, the probe's supervisor looks like a pytest of its own.
        parent = run.watches.get(run.table.parents.get(info.pid, 0))
        twin = parent if parent and parent.runner is not runner and parent.info.runner == info.runner else None
        for watch in [each for each in run.watches.values() if each in (rival, twin) or each.info.stand_in]:
            roster.finish_test(watch, "unknown")
            roster.remove(watch)
        for watch in [each for each in run.watches.values() if each.name == info.name]:
            if watch.ending or not watch.handle or not watch.handle.is_running():
                self._deaths.account_for(watch)
        roster.add(runner, info, handle)
