"""Takes each test that is being ended up the ladder that the policy gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from gputop_tests.diagnosis.gpu import may_be_own_work
from gputop_tests.diagnosis.policy import ladder, states
from gputop_tests.diagnosis.policy.ladder import Rung
from gputop_tests.engine.acting.endings import Cause, Endings
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model import events as ev

_SHOWN = {Rung.INTERRUPT: "interrupt", Rung.TEARDOWN: "teardown", Rung.KILL: "kill"}


@dataclass(eq=False)
class _Ladder:
    watch: Watch
    cause: Cause
    # The test's number and id, and the phase in which it is being ended.
    aim: tuple[int, str | None, str]
    # The processes of its family that it waits for.
    awaited: set[int]
    rung: Rung = Rung.KILL
    since: float = 0.0
    is_counted: bool = False
    ended: set[int] = field(default_factory=set)
    # Why the worker must retire afterwards, if it must.
    unfitness: str = ""


class Ladders:
    """``resume`` is called when a worker is to be judged again, with whether its test was spared."""

    def __init__(self, run: Run, endings: Endings, resume: Callable[[Watch, states.Resumed], None]) -> None:
        self._run = run
        self._endings = endings
        self._resume = resume
        self._ladders: dict[Watch, _Ladder] = {}

    def start(self, watch: Watch, cause: Cause) -> None:
        info, case = watch.info, watch.seen.case
        awaited = set(watch.stuck[1].awaited if watch.stuck else ()) & watch.family - {info.pid}
        earlier, own = self._ladders.get(watch), _Ladder(watch, cause, _aim(watch), awaited)
        if earlier:
            # Its teardown is stuck too.
            own.is_counted, own.ended, own.unfitness = True, earlier.ended, earlier.unfitness
        self._ladders[watch] = own
        can_interrupt = bool(info.interrupt_signal and watch.tests.running and not (earlier and earlier.aim == own.aim))
        process = case.scene.processes.get(info.pid) if case else None
        thread = next((each for each in process.threads if each.tid == watch.lead_tid), None) if process else None
        info.is_interrupted = info.is_unwound = False
        self._enter(own, ladder.first_rung(can_interrupt and not (watch.job or watch.limits.cancelled), thread))
        self.step(watch)

    def step(self, only: Watch | None = None, is_finished: bool = False) -> None:
        for own in [each for each in self._ladders.values() if only in (None, each.watch)]:
            watch = own.watch
            if watch.ending or watch.gone_at or self._endings.closing or watch.info.pid not in self._run.table.parents:
                del self._ladders[watch]
                continue
            while (rung := ladder.climb(own.rung, self._facts(own, is_finished))) is not own.rung:
                self._enter(own, rung)
            if own.rung is Rung.KILL and self._endings.claim(watch, own.cause):
                self._count(own)
                self._endings.kill(watch, own.cause)
                del self._ladders[watch]
        self._endings.is_interrupting = any(each.rung is not Rung.TEARDOWN for each in self._ladders.values())

    def _facts(self, own: _Ladder, is_finished: bool) -> ladder.Facts:
        watch, info = own.watch, own.watch.info
        return ladder.Facts(
            self._run.now() - own.since,
            _aim(watch) != own.aim,
            info.is_interrupted,
            info.is_unwound,
            is_finished,
            own.is_counted,
            self._endings.is_killing(own.ended),
            any(map(may_be_own_work, watch.readings.gpus)),
            bool(own.unfitness),
        )

    def _enter(self, own: _Ladder, rung: Rung) -> None:
        run, watch, info, (_, test, phase) = self._run, own.watch, own.watch.info, own.aim
        own.rung, own.since = rung, run.now()
        if rung in _SHOWN:
            run.journal.emit(ev.Ending(worker=watch.name, test=test, step=_SHOWN[rung]))
        match rung:
            case Rung.INTERRUPT | Rung.INTERRUPT_AGAIN:
                if rung is Rung.INTERRUPT:
                    # Later, a child that the test has reaped on its way out could not be told from a fixture's.
                    own.unfitness = own.unfitness or self._unfitness(own)
                    watch.runner.before_interrupt(info, own.cause.report, own.cause.variables)
                if watch.handle and info.interrupt_signal:
                    run.world.signaller.send_if_handled(watch.handle, info.interrupt_signal)
            case Rung.UNWIND:
                self._count(own)
                run.ended_a_test = True
                run.table.prune()
                # A fixture's processes are left for its teardown.
                own.ended |= self._endings.end_processes(
                    own.awaited | run.table.started_by(info.pid, test, info.spans, phase)
                )
            case Rung.TEARDOWN:
                watch.tests.excused_s += watch.in_test_s(run.now())
                self._resume(watch, states.Resumed(is_spared=False))
            case Rung.TIDY:
                run.table.prune()
                self._endings.trace_orphans(watch)
                own.ended |= self._endings.end_processes(run.table.started_by(info.pid, test, info.spans))
                self._endings.record(watch, test, own.cause, own.ended, "interrupt")
            case Rung.GO_ON | Rung.RETIRE:
                why = own.unfitness or "its GPU is still busy"
                watch.runner.release(info, why if rung is Rung.RETIRE else None, own.ended)
                del self._ladders[watch]
            case Rung.SPARE:
                watch.runner.release(info, None)
                del self._ladders[watch]
                self._resume(watch, states.Resumed(is_spared=True))

    def _unfitness(self, own: _Ladder) -> str:
        table, watch, info, tests = self._run.table, own.watch, own.watch.info, own.watch.tests
        shared = watch.family.intersection(table.parents) - {
            info.pid,
            *table.started_by(info.pid, info.test, info.spans),
        }
        company = ladder.Company(watch.seen.case, shared, own.awaited)
        why = ladder.unfitness(company, tests.doubts_shared_processes and not own.is_counted)
        tests.doubts_shared_processes |= company.may_wait_for_a_shared_process
        return why

    def _count(self, own: _Ladder) -> None:
        if not own.is_counted:
            own.is_counted = True
            self._endings.count(own.watch, own.cause)


def _aim(watch: Watch) -> tuple[int, str | None, str]:
    return watch.tests.finished, watch.info.test, watch.info.phase
