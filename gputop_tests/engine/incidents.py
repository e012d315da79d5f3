"""Tells the policy what has happened to each worker, and does what it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gputop_tests.diagnosis.case import Level
from gputop_tests.diagnosis.gpu import GpuActivity, activity
from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.diagnosis.policy import pace, states
from gputop_tests.diagnosis.policy.states import Reason, Stage
from gputop_tests.diagnosis.ranks import job
from gputop_tests.diagnosis.words import slow
from gputop_tests.engine.acting.endings import Endings
from gputop_tests.engine.acting.ladders import Ladders
from gputop_tests.engine.background import Pool
from gputop_tests.engine.dossiers import VERDICT_PATIENCE_S, Dossier, Dossiers
from gputop_tests.engine.looks.looks import Looks, Sight
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.news import News
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.text import duration

Hook = Callable[[ev.Event], str]


class Incidents:
    def __init__(
        self, run: Run, news: News, looks: Looks, dossiers: Dossiers, endings: Endings, hook: Hook | None
    ) -> None:
        self._run = run
        self._news = news
        self._looks = looks
        self._dossiers = dossiers
        self._endings = endings
        self._ladders = Ladders(run, endings, self._resume)
        news.on_finish = partial(self._ladders.step, is_finished=True)
        self._hook = hook
        hook_s = run.settings.hook_timeout
        self._hooks = Pool("the hook", run, width=2, patience_s=hook_s + 5, give_up_s=hook_s + 10)
        # Each worker's latest dossier, by its pid.
        self._open: dict[int, Dossier] = {}

    def catch_up(self) -> None:
        """Hear the runners, so that nothing is decided about a test that is over."""
        self._news.poll()
        self._ladders.step()
        for watch in [each for each in self._run.watches.values() if each.state.stage is not Stage.WORKING]:
            if watch.progress.finding is None:
                self.tell(watch, states.Ticked())

    def tick(self, now: float) -> None:
        run, slowed = self._run, pace.slowing(len(self._run.watches))
        for pool in (self._looks.pool, self._dossiers.pool, self._hooks):
            pool.pump()
        self._open = {pid: each for pid, each in self._open.items() if each.watch.gone_at is None}
        for watch in list(run.watches.values()):
            facts = self._facts(watch)
            awaits_news = watch.verdict is None or (
                watch.state.verdict is not None and facts.limits.ends(watch.state.verdict, facts.quiet_s)
            )
            is_due = pace.is_look_due(watch.progress, facts.limits, now, facts.quiet_s, slowed, awaits_news)
            self.tell(watch, states.Ticked(is_due), facts)
        self._looks.rotate(now)

    def tell(self, watch: Watch, news: states.News, facts: states.Facts | None = None) -> None:
        watch.state, actions = states.step(watch.state, news, facts or self._facts(watch))
        for action in actions:
            self._do(watch, action)

    def _facts(self, watch: Watch) -> states.Facts:
        run, now, info = self._run, self._run.now(), watch.info
        is_timed = info.test is not None and watch.excuse is not Kind.DEBUGGER
        job_is_ending = any(each.state.reason for each in watch.living_ranks if each is not watch)
        return states.Facts(
            watch.limits,
            (watch.tests.finished, info.test),
            watch.quiet_s(now),
            watch.in_test_s(now) if is_timed else 0.0,
            watch.readings.judged,
            # A worker that has died while stuck keeps its verdict.
            is_gone=(watch.gone_at is not None or info.pid not in run.table.parents)
            and not (watch.verdict and watch.progress.finding is None and run.watches.get(info.pid) is watch),
            is_ending=watch.ending or self._endings.closing,
            defers=job_is_ending or self._endings.frees(watch),
            gpus_are_idle=all(activity(use) is GpuActivity.IDLE for use in watch.readings.gpus),
            has_hook=self._hook is not None,
            is_retiring=watch in self._endings.leaving,
        )

    def _do(self, watch: Watch, action: states.Action) -> None:
        journal = self._run.journal
        if isinstance(action, states.Clear) and watch.verdict:
            journal.emit(ev.Cleared(id=watch.verdict.id))
            watch.verdict = None
        match action:
            case states.Look(0.0):
                self._looks.take(watch, partial(self._looked, watch))
            case states.Look(after_s):
                journal.call_later(after_s, partial(self._later, watch, states.Ticked(is_look_due=True)))
            case states.Gather(ticket, purpose):
                self._gather(watch, ticket, purpose)
            case states.Announce():
                watch.verdict = self._dossiers.announce(self._open[watch.info.pid])
            case states.Record():
                self._dossiers.record(self._open[watch.info.pid])
            case states.RunHook(ticket):
                dossier = self._open[watch.info.pid]
                about = watch.verdict or dossier.event
                assert self._hook and about
                self._hooks.submit(partial(partial, self._hook, about), partial(self._hooked, dossier, ticket))
            case states.End(reason):
                self._end(watch, reason)
            case states.Dismiss():
                told = self._dossiers.account(watch)[1]
                self._endings.dismiss(watch, told.summary if told else "")

    def _later(self, watch: Watch, news: states.News) -> None:
        self.catch_up()
        self.tell(watch, news)

    def _looked(self, watch: Watch, sight: Sight | None) -> None:
        self.catch_up()
        if not (self._looks.note(watch, sight) and sight):
            return
        level = ruling = sight.finding.level if watch.stuck else None
        if watch.job and level:
            judgement = job.judge(watch.members(watch), watch.job.size)
            ruling = judgement.finding.level if judgement and judgement.speaker == watch.rank else None
        unseen_s = self._looks.unseen_s(watch)
        self.tell(watch, states.Looked(level, ruling, sight.case.quiet_s, unseen_s, sight.is_unchanged))

    def _gather(self, watch: Watch, ticket: int, purpose: Level | Reason) -> None:
        def done() -> None:
            self._later(watch, states.Gathered(ticket, is_complete=True))
            self._dossiers.save_case(dossier)

        if isinstance(purpose, Reason):
            dossier = self._dossiers.open(watch, purpose.value, _title(watch, purpose))
        else:
            dossier = self._dossiers.open(watch, "verdict")
            patience_s = 0 if self._dossiers.pool.is_swamped else VERDICT_PATIENCE_S
            self._run.journal.call_later(patience_s, partial(self._later, watch, states.Gathered(ticket, False)))
        self._open[watch.info.pid] = dossier
        self._dossiers.gather(dossier, isinstance(purpose, Reason), lambda: watch.state.ticket == ticket, done)

    def _hooked(self, dossier: Dossier, ticket: int, output: str | None) -> None:
        dossier.evidence = replace(dossier.evidence, hook_output=output or "")
        self._dossiers.save(dossier)
        self._later(dossier.watch, states.Hooked(ticket))

    def _end(self, watch: Watch, reason: Reason) -> None:
        dossier = self._open[watch.info.pid]
        if dossier.reason == "verdict" and (latest := self._dossiers.account(watch)[1]):
            dossier.evidence = replace(dossier.evidence, told=replace(dossier.evidence.told, summary=latest.summary))
        if not self._endings.may_end(watch):
            return self.tell(watch, states.Refused())
        cause = self._dossiers.cause(dossier, reason)
        variables = self._run.journal.secrets.mask(watch.runner.variables(watch.info))
        return self._ladders.start(watch, cause._replace(variables=variables))

    def _resume(self, watch: Watch, news: states.Resumed) -> None:
        self.tell(watch, news)
        watch.verdict = None
        watch.restart(self._run.now())


def _title(watch: Watch, reason: Reason) -> str:
    if reason is Reason.SUSPECT:
        return f"the patience of {duration(watch.limits.patience_s)} ran out"
    if reason is Reason.BUDGET:
        return slow.budget(watch.limits)
    return "it was ended by hand"
