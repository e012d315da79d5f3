"""From a finding to a verdict, its evidence and, if asked for, a kill."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gputop_tests.diagnosis import trails
from gputop_tests.diagnosis.case import Finding, Level
from gputop_tests.diagnosis.verdict import diagnose
from gputop_tests.engine import evidence as evidences
from gputop_tests.engine.background import Pool
from gputop_tests.engine.endings import Endings
from gputop_tests.engine.evidence import Care, Evidence
from gputop_tests.engine.judge import Judge
from gputop_tests.engine.roster import Roster
from gputop_tests.engine.run import Run
from gputop_tests.engine.worker import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.processes import Scene

# A verdict waits this long for native stacks, and a kill or a dump longer.
_VERDICT_PATIENCE_S, _DUMP_PATIENCE_S = 1.5, 20.0
_SWAMPED_DELAY_S = 4.0

Hook = Callable[[ev.Event], str]


class Incidents:
    def __init__(
        self, run: Run, roster: Roster, endings: Endings, hook: Hook | None, timer_horizon_s: float | None
    ) -> None:
        self._run = run
        self._roster = roster
        self._endings = endings
        self._hook = hook
        self._is_brief_look = timer_horizon_s is not None
        self.judge = Judge(run, roster, self._on_finding, timer_horizon_s)
        self._pool = Pool("evidence", run.journal, width=3, patience_s=5.0, give_up_s=_DUMP_PATIENCE_S)
        self._hooks = Pool("the hook", run.journal, width=2, patience_s=35.0, give_up_s=40.0)
        self._ids = itertools.count(1)
        self.pending_dumps = 0

    def tick(self, now: float) -> None:
        self._pool.pump()
        self._hooks.pump()
        self.judge.tick(now)

    def withdraw(self, now: float) -> None:
        """A worker that died where it was stuck has made no progress, so its verdict stands."""
        for watch in self._run.watches.values():
            if not watch.verdict or watch.ending:
                continue
            is_alive = watch.job.pid in self._run.table.parents
            if watch.steps != watch.job.steps or (is_alive and not self._still_stuck(watch, now)):
                self._run.journal.emit(ev.Cleared(id=watch.verdict.id))
                watch.verdict = watch.report = None

    def dump(
        self,
        watch: Watch,
        reason: str,
        title: str,
        then: Callable[[ev.Dump, str], None] | None = None,
        patience_s: float = _DUMP_PATIENCE_S,
    ) -> None:
        """Save evidence, then call ``then`` with it. After ``patience_s``, what has been read must do."""
        run, test = self._run, watch.job.test or (watch.running.test if watch.running else None)
        phase, family, bounds = watch.job.phase, watch.family, self.judge.bounds()
        observer = self._roster.new_observer(watch.job, watch.handle)
        case = self.judge.case(watch, watch.history, time.monotonic())
        handles, care = self._handles(watch), Care.NONE if then else self._care(watch, Care.MAIN_THREAD)
        unread = watch.finding or Finding(Level.WAITING, "unseen", summary=f"{watch.name} was running {test}.")
        best = [evidences.quick(watch, watch.history.scene or Scene(0.0), unread)]
        finished = False
        self.pending_dumps += 1
        watch.collecting = True

        def work() -> None:
            scene = observer.scene(family, bounds, stacks=True, may_signal=False)
            process = scene.processes.get(watch.job.pid)
            # A signal to the whole group may be ending it as we look. What was seen before is then the truer.
            dying = process and reason == "cancel" and not process.stacks and best[0].groups
            if process and not dying:
                finding = diagnose(replace(case, history=trails.extend(case.history, scene)))
                best[0] = evidences.quick(watch, scene, watch.finding if watch.verdict and watch.finding else finding)
                best[0] = evidences.thorough(run, watch, scene, best[0].finding, handles, care)
            best[0].changes = run.past_runs.changes(test, run.journal.state) if test else ()

        def done(_: None = None) -> None:
            nonlocal finished
            if finished:
                return
            finished, evidence = True, best[0]
            self.pending_dumps -= 1
            watch.collecting = False
            text = evidences.render(run, watch, title, evidence)
            path = run.journal.recorder.save(run.journal.recorder.evidence_name(watch.name, reason), text)
            event = _dump_event(watch, test, phase, reason, evidence, path)
            run.journal.emit(event)
            if then:
                then(event, text)

        self._pool.submit(work, done, urgent=True)
        run.journal.call_later(patience_s, done)

    def kill(self, watch: Watch, reason: str, title: str) -> None:
        """Evidence first. By the time it is saved the test may have finished, and is then left alone."""
        running, test = watch.running, watch.job.test
        if watch.ending or watch.doomed:
            return
        if watch.verdict and watch.report is not None and reason != "test-timeout":
            self._endings.end(watch, reason, watch.verdict, watch.report)
            return

        def then(dump: ev.Dump, text: str) -> None:
            watch.doomed = False
            self._roster.poll()
            if watch.running is running and watch.job.test == test:
                self._endings.end(watch, reason, dump, text, title)

        watch.doomed = True
        self.dump(watch, reason, title, then)

    def _still_stuck(self, watch: Watch, now: float) -> bool:
        hang_after_s = self.judge.hang_after_s(watch)
        return watch.judged and watch.quiet_s(now, hang_after_s) >= hang_after_s

    def _on_finding(self, watch: Watch, finding: Finding) -> None:
        if finding.level not in (Level.HANG, Level.SUSPECT) or not self._still_stuck(watch, time.monotonic()):
            return
        is_hang = finding.level is Level.HANG
        if not is_hang and isinstance(watch.verdict, ev.Hang) and _lacks_stacks(watch):
            # Seeing less is no news. The hang stays open, and is not acted on until a look confirms it.
            return
        if watch.verdict is None or isinstance(watch.verdict, ev.Hang) != is_hang:
            self._raise(watch, finding)
        elif is_hang and watch.report and watch.awaits_kill(self._run.settings):
            self._roster.poll()
            # Of two workers that wait for each other, one is enough.
            if watch.steps == watch.job.steps and not self._endings.frees(watch):
                self._endings.end(watch, "user" if watch.cancelled else "hang", watch.verdict, watch.report)

    def _raise(self, watch: Watch, finding: Finding) -> None:
        run, scene, steps = self._run, watch.history.scene or Scene(0.0), watch.job.steps
        is_hang, test, handles = finding.level is Level.HANG, watch.job.test, self._handles(watch)
        title = f"{'certain' if finding.certain else 'likely'} hang" if is_hang else "suspect"
        title += f" ({finding.kind})"
        name = run.journal.recorder.evidence_name(watch.name, finding.level.value)
        watch.collecting, watch.report = True, None
        care = self._care(watch, Care.EVERY_THREAD)
        announced: list[ev.Verdict | None] = []

        def save(evidence: Evidence) -> tuple[str, str | None]:
            text = evidences.render(run, watch, title, evidence)
            return text, run.journal.recorder.save(name, text)

        def announce(evidence: Evidence) -> None:
            if announced:
                return
            self._roster.poll()
            stuck = steps == watch.job.steps and not watch.ending and self._still_stuck(watch, time.monotonic())
            if stuck and run.watches.get(watch.job.pid) is watch:
                announced.append(self._announce(watch, evidence, save(evidence)[1]))
            else:
                announced.append(None)

        def work() -> Evidence:
            evidence = evidences.thorough(run, watch, scene, finding, handles, care)
            evidence.changes = run.past_runs.changes(test, run.journal.state) if test else ()
            return evidence

        def gathered(evidence: Evidence | None) -> None:
            watch.collecting = False
            evidence, late = evidence or evidences.quick(watch, scene, finding), bool(announced)
            announce(evidence)
            verdict, hook = announced[0], self._hook
            if verdict is None:
                return
            if late:
                run.journal.emit(_dump_event(watch, test, verdict.phase, "verdict", evidence, save(evidence)[1]))
            if is_hang and hook:
                self._hooks.submit(lambda: hook(verdict), lambda output: complete(verdict, evidence, output))
            else:
                complete(verdict, evidence, None)

        def complete(verdict: ev.Verdict, evidence: Evidence, hook_output: str | None) -> None:
            evidence.hook_output = hook_output or ""
            text = save(evidence)[0]
            if watch.verdict is verdict:
                watch.report = text
                if watch.awaits_kill(run.settings):
                    self.judge.inspect(watch)

        # When many hang at once, naming them all comes before any native stack.
        if swamped := self.judge.is_swamped or self._pool.is_swamped:
            run.journal.call_later(_SWAMPED_DELAY_S, lambda: self._pool.submit(work, gathered))
        else:
            self._pool.submit(work, gathered)
        patience_s = 0 if swamped else _VERDICT_PATIENCE_S
        run.journal.call_later(patience_s, lambda: announce(evidences.quick(watch, scene, finding)))

    def _announce(self, watch: Watch, evidence: Evidence, path: str | None) -> ev.Verdict:
        journal, finding, job = self._run.journal, evidence.finding, watch.job
        if watch.verdict:
            journal.emit(ev.Cleared(id=watch.verdict.id))
        fields: dict[str, Any] = _shared_fields(watch, job.test, job.phase, evidence, path) | {
            "id": next(self._ids),
            "kind": finding.kind,
            "quiet_s": round(watch.quiet_s(time.monotonic(), self.judge.hang_after_s(watch)), 1),
            "gpus": tuple(use.gpu for use in watch.gpus),
            "headline": finding.headline,
            "remedy": finding.remedy,
        }
        if finding.level is Level.HANG:
            watch.verdict = ev.Hang(confidence="certain" if finding.certain else "likely", **fields)
        else:
            watch.verdict = ev.Suspect(**fields)
        journal.emit(watch.verdict)
        return watch.verdict

    def _care(self, watch: Watch, if_healthy: Care) -> Care:
        finding = watch.finding
        is_hung = finding and finding.level is Level.HANG and (finding.certain or not self._is_brief_look)
        return Care.NONE if is_hung else if_healthy

    def _handles(self, watch: Watch) -> dict[int, Any]:
        tracked = self._run.table.tracked
        return {pid: tracked[pid].handle for pid in watch.family if pid in tracked}


def _dump_event(
    watch: Watch, test: str | None, phase: str, reason: str, evidence: Evidence, path: str | None
) -> ev.Dump:
    return ev.Dump(reason=reason, **_shared_fields(watch, test, phase, evidence, path))


def _shared_fields(watch: Watch, test: str | None, phase: str, evidence: Evidence, path: str | None) -> dict[str, Any]:
    finding = evidence.finding
    own_frames = (frame for group in evidence.groups[:1] for frame in group.frames if frame.own)
    return {
        "worker": watch.name,
        "pid": watch.job.pid,
        "test": test,
        "phase": phase,
        "summary": finding.summary,
        "evidence": path,
        "facts": (*finding.facts, *(f"Changed since it last passed: {each}" for each in evidence.changes)),
        "chain": finding.chain,
        "place": finding.place or next(own_frames, None),
        "stacks": evidence.groups,
    }


def _lacks_stacks(watch: Watch) -> bool:
    processes = watch.history.scene.processes.values() if watch.history.scene else ()
    return any(process.stacks_failed or process.stacks_dated for process in processes)
