"""How a run comes to its end: by itself, cancelled, or past its deadline."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.diagnosis.policy.states import Reason
from gputop_tests.engine.acting.endings import Endings
from gputop_tests.engine.dossiers import Dossier, Dossiers
from gputop_tests.engine.incidents import Incidents
from gputop_tests.engine.junit_files import JunitFiles
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.deaths import WAIT_FOR_CANCEL_S, Deaths
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.text import duration
from gputop_tests.sources.proc import procfs

# A cancelled CI job has about five seconds. The signal is held back at most this long, for the stacks' sake.
_CANCEL_DUMP_S, _DEADLINE_DUMP_S = 1.5, 4.0
_SIGNAL_GRACE_S, _ORPHAN_GRACE_S = 1.0, 2.0
# Long enough for a script that signals its own group on its way out to be gone.
_OWN_SIGNAL_S = 0.2


class Shutdown:
    def __init__(
        self, run: Run, deaths: Deaths, dossiers: Dossiers, incidents: Incidents, endings: Endings, junit: JunitFiles
    ) -> None:
        self._run = run
        self._deaths = deaths
        self._dossiers = dossiers
        self._incidents = incidents
        self._endings = endings
        self._junit = junit
        self._began_at = run.now()
        self._ended_at: float | None = None
        self._cancelled_at: float | None = None
        # What to do once the dumps are in.
        self._then: list[Callable[[], None]] = []
        self._undecided = 0
        # Why we are ending the whole run, once we are.
        self._stop_reason = ""
        self.deadline_passed = False

    def on_signal(self, number: int) -> None:
        """Handle a cancelling signal.

        With no test running it may not be a cancel, but a script that ends its background jobs with ``kill 0``.
        """
        run = self._run
        self._incidents.catch_up()
        if not all(each.info.finished or each.info.stand_in for each in run.watches.values()):
            return self.cancel(number)

        def decide() -> None:
            code = run.target.exit_code
            unmoved = number in procfs.signal_set(run.target.pid, "SigIgn") if code is None else 0 <= code < 128
            self._undecided -= 1
            (run.target.signal if unmoved else self.cancel)(number)

        self._undecided += 1
        return run.journal.call_later(_OWN_SIGNAL_S, decide)

    def cancel(self, number: int) -> None:
        run = self._run
        self._incidents.catch_up()
        # At a debugger's prompt Ctrl-C only clears the line.
        if self._cancelled_at is not None or any(watch.excuse is Kind.DEBUGGER for watch in run.watches.values()):
            self._then.append(partial(run.target.signal, number))
            return
        self._cancelled_at = self._run.now()
        run.journal.emit(ev.Cancel(signal=number))
        for watch in self._busy():
            self._dossiers.dump(watch, "cancel", "the run was cancelled", _CANCEL_DUMP_S)
        self._then += [partial(self._junit.write, "The run was cancelled."), partial(run.target.signal, number)]
        if not run.settings.readonly:
            marked = [(watch, watch.info.steps) for watch in self._busy()]
            run.journal.call_later(_CANCEL_DUMP_S + _SIGNAL_GRACE_S, partial(self._mark_unmoved, marked))

    def _mark_unmoved(self, marked: list[tuple[Watch, int]]) -> None:
        """Mark the workers that have not moved since the cancel.

        Native code ignores Ctrl-C, so a marked worker that turns out to be hung is ended, as the user wanted.
        """
        for watch, steps in marked:
            if watch.info.steps == steps and self._cancelled_at is not None:
                watch.cancelled_at = self._cancelled_at

    def step(self, now: float) -> None:
        run, deadline = self._run, self._run.settings.deadline
        if self._stop_reason or self._root_has_ended():
            pass
        elif deadline and now - self._began_at > deadline:
            self.deadline_passed, self._stop_reason = True, "The run passed its deadline."
            passed = f"passed its deadline of {duration(deadline)}"
            run.journal.emit(ev.Notice(kind="deadline", summary=f"Ending the run: it {passed}."))
            for watch in self._busy():
                self._dossiers.dump(watch, "deadline", f"the run {passed}", _DEADLINE_DUMP_S, self._doom)
            self._then.append(self._endings.end_run)
        elif self._endings.stop_at and now >= self._endings.stop_at:
            self._stop_reason = "The run was stopped by --max-hangs or by a dead GPU."
            self._then.append(self._endings.end_run)
        while self._then and not self._dossiers.pending:
            self._then.pop(0)()
        cancelled_s = -1.0 if self._cancelled_at is None else now - self._cancelled_at
        if cancelled_s > _ORPHAN_GRACE_S and self._has_orphaned_workers() and not self._endings.closing:
            self._endings.end_run()

    def is_over(self) -> bool:
        if self._then or self._endings.under_way or not (self._root_has_ended() or self._endings.gave_up):
            return False
        self._incidents.catch_up()
        now = self._run.now()
        self._ended_at = self._ended_at or now
        may_be_cancelled = now - self._ended_at < WAIT_FOR_CANCEL_S and self._deaths.expects_a_cancel(now)
        if self._undecided or (may_be_cancelled and not self._endings.closing):
            return False
        return self._endings.closing or not self._has_orphaned_workers()

    def finish(self) -> None:
        if self._stop_reason:
            self._junit.write(self._stop_reason)
        elif self._cancelled_at is not None:
            self._junit.after_cancel()
        else:
            self._junit.after_end(self._endings.ended_a_job)

    def _doom(self, dossier: Dossier) -> None:
        watch = dossier.watch
        if dossier.test == watch.info.test and not watch.ending:
            self._endings.announce(watch, self._dossiers.cause(dossier, Reason.DEADLINE), watch.family)

    def _busy(self) -> list[Watch]:
        watches = [each for each in self._run.watches.values() if not each.ending]
        busy = [each for each in watches if each.tests.running or not (each.info.idle or each.info.coordinator)]
        return busy or [each for each in watches if each.info.coordinator]

    def _root_has_ended(self) -> bool:
        return self._run.target.has_ended(self._run.target.pid in self._run.table.parents)

    def _has_orphaned_workers(self) -> bool:
        """Whether a cancelled run's root has ended and left workers behind, which would keep their GPUs."""
        run = self._run
        if self._cancelled_at is None or run.settings.readonly or not self._root_has_ended():
            return False
        return any(pid in run.table.parents for pid in run.watches)
