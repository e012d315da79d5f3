"""The loop that watches one run from start to end."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gputop_tests import __version__
from gputop_tests.diagnosis.policy import pace, states
from gputop_tests.diagnosis.policy.limits import Known, limits_of
from gputop_tests.diagnosis.progress.clocks import Progress
from gputop_tests.engine.acting.endings import Endings
from gputop_tests.engine.acting.shutdown import Shutdown
from gputop_tests.engine.dossiers import Dossiers
from gputop_tests.engine.gpu_fallout import GpuFallout
from gputop_tests.engine.incidents import Hook, Incidents
from gputop_tests.engine.journal import Journal
from gputop_tests.engine.junit_files import JunitFiles, JunitWriter
from gputop_tests.engine.looks.looks import Looks
from gputop_tests.engine.run import PastRuns, Run
from gputop_tests.engine.slow import SlowTests
from gputop_tests.engine.target import Target
from gputop_tests.engine.workers.deaths import Deaths
from gputop_tests.engine.workers.news import News
from gputop_tests.engine.workers.roster import Roster
from gputop_tests.engine.workers.sampler import Sampler
from gputop_tests.engine.world import World
from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command
from gputop_tests.model.settings import Settings
from gputop_tests.sources.runners.base import Runner

_VIEWED_POLL_S, _ENDING_POLL_S = 0.1, 0.03
# A tick this late means that we were stopped, or the machine slept. The run then stood still as well.
_LATE_S = 3.0
_FIRST_GPU_READING_S = 1.0


@dataclass(frozen=True)
class Outcome:
    # The command's own, negative for a signal; None if it is not known.
    exit_code: int | None
    # A test was ended, or a result was lost.
    ended_a_test: bool
    deadline_passed: bool
    gpus_are_dead: bool = False


class Monitor:
    """``run`` takes over its thread. The other methods are for other threads, and for signal handlers.

    ``is_brief`` says that --hang-after is too short for any hang but a proven one to be trusted.
    """

    def __init__(
        self,
        target: Target,
        settings: Settings,
        journal: Journal,
        runners: list[Runner],
        *,
        past_runs: PastRuns | None = None,
        hook: Hook | None = None,
        write_junit: JunitWriter | None = None,
        is_brief: bool = False,
        world: World | None = None,
    ) -> None:
        self._runners = runners
        self._run = run = Run(target, settings, journal, world or World.real(target, settings), past_runs or PastRuns())
        self._roster = roster = Roster(run)
        self._sampler = Sampler(run, roster)
        self._endings = endings = Endings(run, roster)
        self._deaths = deaths = Deaths(run, roster, endings)
        self._looks = Looks(run)
        self._dossiers = dossiers = Dossiers(run, roster, self._looks, self._sampler.holders, is_brief)
        news = News(run, roster, deaths, endings, runners)
        self._incidents = Incidents(run, news, self._looks, dossiers, endings, hook)
        self._shutdown = Shutdown(run, deaths, dossiers, self._incidents, endings, JunitFiles(run, roster, write_junit))
        self._fallout = GpuFallout(run, self._sampler, endings, hook)
        self._slow = SlowTests(run, dossiers)
        self._ticked_at = run.now()
        self._tick_due_at = self._pulse_due_at = self._ticked_at + pace.SHORTEST_TICK_S
        self._leaving = False

    def run(self, exit_code: Callable[[Outcome], int | None] = lambda outcome: outcome.exit_code) -> int | None:
        """``exit_code`` turns the outcome into the code that is recorded and returned."""
        run, journal = self._run, self._run.journal
        self._begin()
        while not self._leaving and not self._shutdown.is_over():
            with journal.guard("the engine"):
                self._step()
            journal.serve(self._wait_s())
        code = None
        if not self._leaving:
            with journal.guard("the end of the run"):
                self._finish()
            is_spoilt = run.ended_a_test or run.results_are_lost
            stops = self._shutdown.deadline_passed, self._fallout.stop is not None
            code = exit_code(Outcome(run.target.exit_code, is_spoilt, *stops))
            journal.serve(0)
            journal.emit(ev.RunEnd(exit_code=code))
        for close in (run.sources.close, *(runner.close for runner in self._runners)):
            with journal.guard("a source"):
                close()
        return code

    def send(self, command: Command) -> None:
        self._run.journal.call(partial(self._obey, command))

    def cancel(self, number: int) -> None:
        """The monitor received this signal in the run's place."""
        self._run.journal.call(partial(self._shutdown.on_signal, number))

    def leave(self) -> None:
        """Stop watching, and leave the run as it is."""
        self._leaving = True
        self.wake()

    def progress_of(self, pid: int) -> Progress | None:
        watch = self._run.watches.get(pid)
        return watch.progress if watch else None

    def wake(self) -> None:
        self._run.journal.call(lambda: None)

    def _begin(self) -> None:
        run, target, journal = self._run, self._run.target, self._run.journal
        start = ev.RunStart(command=target.command, pid=target.pid, host=socket.gethostname(), cwd=target.cwd)
        start.mode, start.version, start.out = target.mode, __version__, str(journal.recorder.folder or "")
        start.hang_after_s, start.on_hang = run.settings.hang_after, run.settings.on_hang
        start.patience_s, start.on_suspect = limits_of(run.settings, Known()).patience_s, run.settings.on_suspect
        start.readonly = run.settings.readonly
        with journal.guard("the GPU source"):
            start.gpus = run.sources.gpus.first(_FIRST_GPU_READING_S)
        journal.emit(start)
        for kind, problem in run.sources.blind_spots().items():
            journal.warn_once(kind, problem)
        if start.gpus:
            with journal.guard("the GPU source"):
                journal.emit(ev.Environment(facts={"drivers": run.sources.gpus.versions()}))

    def _wait_s(self) -> float:
        run = self._run
        if self._endings.under_way:
            return _ENDING_POLL_S
        poll_s = _VIEWED_POLL_S if run.journal.viewers else run.poll_s
        return max(0.01, min(poll_s, min(self._tick_due_at, self._pulse_due_at) - run.now()))

    def _step(self) -> None:
        run, now = self._run, self._run.now()
        usual_s = pace.tick_s(run.settings.hang_after, bool(run.journal.viewers or run.journal.state.cancel))
        if run.journal.viewers or run.journal.state.cancel:
            self._tick_due_at = min(self._tick_due_at, self._ticked_at + usual_s)
        is_tick, late_s = now >= self._tick_due_at, now - self._pulse_due_at
        is_pulse = is_tick or late_s >= 0
        if is_pulse:
            self._pulse_due_at = now + usual_s
        if late_s > _LATE_S:
            self._sampler.skip(late_s, now)
        if is_tick:
            elapsed_s, self._ticked_at, self._tick_due_at = now - self._ticked_at, now, now + usual_s
            run.table.refresh(
                {pid for each in run.watches.values() for pid in each.seen.dependencies | each.seen.bystanders}
            )
        elif self._endings.under_way:
            run.table.prune()
        self._incidents.catch_up()
        self._endings.step()
        with run.journal.guard("the GPU source"):
            self._fallout.step(now)
        self._shutdown.step(now)
        if is_pulse:
            self._sampler.take_pulses(now)
        if is_tick:
            self._tick(now, elapsed_s)
        elif any(each.death and each.gone_at is None for each in run.watches.values()):
            # The dead worker's parent is waiting to hear the cause.
            self._tick_due_at = now
        # The GPUs' readings must be fresh by the next tick.
        needs_gpus = self._fallout.is_waiting or self._tick_due_at <= self._pulse_due_at + usual_s / 2
        run.sources.gpus.pause(not needs_gpus)

    def _tick(self, now: float, elapsed_s: float) -> None:
        run = self._run
        if self._deaths.notice(now):
            self._incidents.catch_up()
        self._roster.update_families()
        self._sampler.read(now, elapsed_s)
        self._fallout.tick(now)
        self._deaths.bury(now)
        self._incidents.tick(now)
        self._slow.tick(now)
        sample = self._sampler.sample(now)
        for row, watch in zip(sample.workers, run.watches.values(), strict=True) if run.journal.viewers else ():
            if row.worker == self._looks.focus and row.test and row.status in ("working", "waiting"):
                with run.journal.guard("the wording"):
                    row.reason = self._slow.reason(watch, now)
        run.journal.emit(sample)
        if run.watches and not (run.journal.viewers or run.journal.state.cancel):
            slowed = pace.slowing(len(run.watches))
            self._tick_due_at = now + min(
                pace.next_tick_s(each.limits, each.quiet_s(now), each.in_test_s(now), slowed)
                if each.gone_at is None
                else 2 * pace.SHORTEST_TICK_S
                for each in run.watches.values()
            )

    def _obey(self, command: Command) -> None:
        run = self._run
        self._incidents.catch_up()
        watch = run.find(command.worker)

        def refuse(why: str) -> None:
            run.journal.warn("refused", f"Nothing was done to {command.worker or 'the run'}: {why}.", command.worker)

        if command.action == "focus":
            self._looks.focus = command.worker
        elif command.action != "dump" and run.settings.readonly and run.target.mode != "run":
            refuse("this monitor is read-only")
        elif command.action == "interrupt":
            self._shutdown.cancel(signal.SIGINT)
        elif command.action == "input":
            run.target.type(command.text)
        elif watch is None or watch.gone_at is not None:
            refuse("it has ended")
        elif command.action == "dump":
            self._dossiers.dump(watch, "user", "a dump that was asked for")
        elif command.action != "kill" or run.settings.readonly:
            refuse("this monitor is read-only" if command.action == "kill" else "the request is unknown")
        elif command.test != watch.info.test:
            refuse("it has moved on to another test")
        else:
            self._incidents.tell(watch, states.AskedToEnd())

    def _finish(self) -> None:
        run, now = self._run, self._run.now()
        run.target.drain()
        run.table.refresh()
        self._incidents.catch_up()
        self._sampler.read_kernel_log()
        # Each poll may bring workers that are already gone.
        while self._deaths.notice(now):
            self._incidents.catch_up()
        self._deaths.bury(now, final=True)
        for runner in self._runners:
            for event in runner.last_words():
                run.journal.emit(event)
        self._shutdown.finish()
        self._fallout.finish()
