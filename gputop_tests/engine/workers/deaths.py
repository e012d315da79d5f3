"""Accounts for the workers that end by themselves."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import replace

from gputop_tests.diagnosis.ranks import culprits, job
from gputop_tests.diagnosis.words import crashes, jobs, stacks
from gputop_tests.diagnosis.words.telling import Explanation
from gputop_tests.engine.acting.endings import Endings
from gputop_tests.engine.looks import evidence as evidences
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.roster import Roster
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.logformats.crashes import fatal_report, signal_in
from gputop_tests.model import events as ev
from gputop_tests.model.ranks import Rank
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import duration
from gputop_tests.sources.stacks.faulthandler import parse_stacks

# How long a dead worker's parent has to say how it died.
_WAIT_FOR_CAUSE_S = 1.5
# GitLab and Jenkins cancel a job from its youngest process up, and Jenkins gives them five seconds to go.
WAIT_FOR_CANCEL_S = 6.0


class Deaths:
    def __init__(self, run: Run, roster: Roster, endings: Endings) -> None:
        self._run = run
        self._roster = roster
        self._endings = endings
        self._last_fatal = ""

    def notice(self, now: float) -> bool:
        """Mark the workers whose processes have just gone. If there are any, the runners may have their last words."""
        run = self._run
        gone = [each for pid, each in run.watches.items() if each.gone_at is None and pid not in run.table.parents]
        for watch in gone:
            watch.gone_at, watch.readings.judged = now, False
            # The probe writes its stacks there when SIGTERM ends it. Its parent may not live to report that.
            with contextlib.suppress(OSError):
                if watch.info.stack_file and os.path.getsize(watch.info.stack_file):
                    watch.death = watch.death or (signal.SIGTERM,)
        if gone:
            run.target.catch_up()
        return bool(gone)

    def bury(self, now: float, final: bool = False) -> None:
        """Report and remove the workers that are gone, after a short wait to learn how they died."""
        target = self._run.target
        for watch in [each for each in self._run.watches.values() if each.gone_at is not None]:
            info = watch.info
            unexplained = not (info.finished or info.stand_in or watch.ending or watch.death)
            is_early = unexplained and now - (watch.gone_at or now) < _WAIT_FOR_CAUSE_S
            # Only the command's exit code tells of a crash after its last test, and it may come a moment later.
            is_early |= info.pid == target.pid and not target.has_ended(root_is_alive=False)
            if final or not (is_early or watch.gatherings or self._may_be_cancelled(watch, now)):
                self.account_for(watch)

    def expects_a_cancel(self, now: float) -> bool:
        return any(self._may_be_cancelled(watch, now) for watch in self._run.watches.values())

    def account_for(self, watch: Watch) -> None:
        is_excused = watch.ending or self._endings.closing or self._run.journal.state.cancel
        if (is_excused or not self._explain(watch)) and not (watch.ending or watch.info.finished):
            # Its parent may be waiting for our account.
            watch.runner.after_crash(replace(watch.info, test=None, fixture=None), "The run ended before this did.")
        self._roster.remove(watch)

    def _may_be_cancelled(self, watch: Watch, now: float) -> bool:
        """Whether the worker has just died of a SIGTERM that we did not send, so that a cancel may follow."""
        run, term = self._run, signal.SIGTERM
        if watch.ending or watch.info.finished or run.journal.state.cancel or run.target.mode != "run":
            return False
        terminated = watch.death == (term,) or (watch.death is None and run.target.exit_code in (-term, 128 + term))
        return terminated and not watch.info.stand_in and now - (watch.gone_at or now) < WAIT_FOR_CANCEL_S

    def _explain(self, watch: Watch) -> bool:
        """Report the worker's crash, if that is how it went. Returns whether it was."""
        run, info = self._run, watch.info
        # The news of a death can overtake the report that the dying worker printed.
        run.target.catch_up()
        self._roster.read_run_output()
        self._roster.read_output(watch)
        alone = info.stand_in or (len(run.watches) == 1 and not info.coordinator and not info.idle)
        fatal = self._fatal_report(watch, alone)
        code = run.target.exit_code if info.pid == run.target.pid else None
        if watch.death or code is not None:
            number = watch.death[0] if watch.death else -code if code and code < 0 else None
        else:
            number = signal_in(fatal)
        is_mid_run = not info.finished and (info.test is not None or info.phase not in ("collection", "exit"))
        # Only the probe gives spans. Seen from outside, a worker that is gone may simply have finished.
        if number is None and not (is_mid_run and (info.spans or watch.death)):
            self._roster.finish_test(watch, "unknown")
            return False
        if watch.job:
            self._rank_died(watch, number, fatal)
            return True
        self._crashed(watch, number, fatal)
        may_kill = run.settings._replace(deadline=None).ends_tests
        self._roster.update_families()
        # Its servers hold what the next process needs, and a forked child keeps its parent from noticing the death.
        if may_kill and watch.family - {info.pid} and (watch.death is None or (is_mid_run and info.spans)):
            self._endings.end_orphans(watch)
        return True

    def _rank_died(self, watch: Watch, number: int | None, fatal: str) -> None:
        others = [each for each in job.describe(watch.members(), watch.as_member()) if each.rank != watch.rank]
        if number == signal.SIGTERM and (gone := [each for each in others if each.fate]):
            culprit = culprits.find([*others, Rank(watch.rank)])
            cause = f" {jobs.blame(culprit)}" if culprit else ""
            names = jobs.names(each.rank for each in gone)
            self._roster.finish_test(watch, "failed", f"Its launcher ended it after {names} had gone.{cause}")
        elif self._run.target.regroups and watch.tests.running:
            self._endings.end_job(watch, "", lambda _: self._crashed(watch, number, fatal))
        else:
            self._crashed(watch, number, fatal)

    def _fatal_report(self, watch: Watch, alone: bool) -> str:
        """Find faulthandler's report of this worker's crash, if there is one.

        faulthandler bypasses pytest's capture and writes to the run's own output, without saying which worker crashed.
        """
        if own := fatal_report(watch.tests.last_output):
            return own
        report, test = fatal_report(self._run.last_output), watch.info.test
        names_test = test is not None and os.path.basename(TestId(test).file) in report
        if report == self._last_fatal or watch.info.finished or not (names_test or (alone and test is None)):
            return ""
        self._last_fatal = report
        return report

    def _crashed(self, watch: Watch, number: int | None, fatal: str) -> None:
        run, info, state = self._run, watch.info, self._run.journal.state
        output = run.last_output_of(watch)
        kernel = [each for each in state.kernel if each.pid == info.pid]
        subject = f"{watch.name}, in {info.test}," if info.test else watch.name
        warnings = [*watch.readings.warnings, *run.warnings]
        failures = "\n".join(each.detail for each in watch.tests.earlier if each.detail)
        summary = crashes.summary(subject, number, output, watch.readings.file_limit, warnings, kernel, failures)
        # pytest-timeout's thread method ends the process. The test's start is dated by the probe, not by our poll.
        running = watch.tests.running
        is_timeout = not number and running and info.timer_s and time.time() - running.time >= info.timer_s
        if is_timeout:
            summary = f"pytest-timeout ended the process of {subject} after {duration(info.timer_s or 0)}."
        facts = tuple(each.summary for each in state.notices if each.kind in warnings)
        current = [stack for stack in parse_stacks(info.pid, fatal) if stack.running]
        groups = stacks.group(current, {info.pid: watch.name}, {}, None)
        changes = run.past_runs.changes(info.test, state) if info.test else ()
        evidence = evidences.Evidence(Explanation(summary, facts=facts), groups=groups, changes=changes)
        title = "test-timeout" if is_timeout else "crash"
        text = evidences.render(run, watch, title, evidence)
        end: ev.Kill | ev.Crash
        if is_timeout:
            end = ev.Kill(worker=watch.name, test=info.test, pids=(info.pid,), reason=title, summary=summary)
        else:
            end = ev.Crash(worker=watch.name, pid=info.pid, test=info.test, signal=number, summary=summary)
            end.phase, end.output = info.phase, "\n".join(evidences.last_lines(output))
        end.evidence = run.journal.recorder.save(run.journal.recorder.evidence_name(watch.name, title), text)
        end.place = current[0].own_frame if current else None
        run.journal.emit(end)
        watch.runner.after_crash(info, text)
        self._roster.finish_test(watch, "failed", text)
