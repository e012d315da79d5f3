"""Has a worker's evidence gathered, saves it, and records the verdicts and dumps that rest on it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gputop_tests.diagnosis.case import Case, Finding, Level
from gputop_tests.diagnosis.policy.pauses import Care
from gputop_tests.diagnosis.policy.states import Reason
from gputop_tests.diagnosis.ranks import culprits, job
from gputop_tests.diagnosis.words.explanation import Explanation, explain
from gputop_tests.diagnosis.words.jobs import explain_job
from gputop_tests.engine.acting.endings import Cause
from gputop_tests.engine.background import Pool
from gputop_tests.engine.gpu_holders import GpuHolders
from gputop_tests.engine.looks import evidence as evidences
from gputop_tests.engine.looks.evidence import Evidence
from gputop_tests.engine.looks.gathering import Gatherer, Order, Part
from gputop_tests.engine.looks.looks import Looks
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.roster import Roster
from gputop_tests.engine.workers.watch import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.ranks import Rank
from gputop_tests.model.stacks import Frame
from gputop_tests.model.state import RunState
from gputop_tests.recording import saved_cases

# A verdict waits this long for native stacks, and a kill or a dump longer.
VERDICT_PATIENCE_S, DUMP_PATIENCE_S = 1.5, 25.0
# The run is being ended, and every worker gets a dump of its own.
_HURRIED = ("cancel", "deadline")
_CARE = {"verdict": Care.UNASKED, "slow": Care.WORKING}


@dataclass(eq=False)
class Dossier:
    """The evidence for one verdict or dump, as far as it has come."""

    watch: Watch
    # "verdict", or the reason for a dump.
    reason: str
    title: str
    test: str | None
    phase: str
    evidence: Evidence
    # What the worker, or its job, was found to be stuck in.
    finding: Finding | None
    ranks: tuple[Rank, ...]
    file: str = ""
    # The look on which a verdict or a slow test's notice rests.
    case: Case | None = None
    # The last event that told of it.
    event: ev.Verdict | ev.Dump | None = None


class Dossiers:
    """``is_brief`` says that --hang-after is too short for any hang but a proven one to be trusted."""

    def __init__(self, run: Run, roster: Roster, looks: Looks, holders: GpuHolders, is_brief: bool) -> None:
        self._run = run
        self._roster = roster
        self._looks = looks
        self._holders = holders
        self._is_brief = is_brief
        # When many hang at once, naming them all comes before any native stack.
        self.pool = Pool("evidence", run, 3, patience_s=5.0, give_up_s=DUMP_PATIENCE_S, yields_to=looks.pool)
        self._ids = itertools.count(1)
        # The dumps that have been asked for and are not yet recorded.
        self.pending: set[Dossier] = set()

    def dump(
        self,
        watch: Watch,
        reason: str,
        title: str,
        patience_s: float = DUMP_PATIENCE_S,
        before_end: Callable[[Dossier], None] | None = None,
        instead: Callable[[Dossier], None] | None = None,
    ) -> None:
        """Record evidence that is no part of an incident, with whatever has been read within ``patience_s``.

        ``before_end`` is for a worker that is about to be ended, and ``instead`` records something other than a dump.
        """

        def finish() -> None:
            if dossier in self.pending:
                self.pending.remove(dossier)
                (instead or self.record)(dossier)
                if before_end:
                    before_end(dossier)

        dossier = self.open(watch, reason, title)
        self.pending.add(dossier)
        self.gather(dossier, before_end is not None, lambda: dossier in self.pending, finish)
        self._run.journal.call_later(patience_s, finish)

    def open(self, watch: Watch, reason: str, title: str = "") -> Dossier:
        """Start a dossier from what has been read already."""
        self._roster.read_output(watch)
        finding, told, ranks = self.account(watch) if watch.verdict or reason == "verdict" else (None, None, ())
        if finding and not title:
            level = f"{'certain' if finding.certain else 'likely'} hang" if finding.level is Level.HANG else "suspect"
            title = f"{level} ({finding.kind.value})"
        told = told or Explanation(f"{watch.name} was running {watch.test}.")
        with self._run.journal.guard("the GPU source"):
            told = replace(told, facts=(*self._holders.beside(watch), *told.facts))
        evidence = replace(self._known(watch), told=told, place=finding.place if finding else None)
        evidence = evidences.merged(
            evidence, [evidence if each is watch else self._known(each) for each in _in_order(watch)]
        )
        case = watch.seen.case if reason == "verdict" else None
        return Dossier(watch, reason, title, watch.test, watch.info.phase, evidence, finding, ranks, case=case)

    def gather(
        self, dossier: Dossier, is_ending: bool, is_wanted: Callable[[], bool], done: Callable[[], None]
    ) -> None:
        """Fill the dossier in the background. A test that recovers while this waits its turn is not paused."""
        ranks = dossier.watch.living_ranks

        def finish(_: None) -> None:
            for each in ranks:
                each.gatherings -= 1
            done()

        for each in ranks:
            each.gatherings += 1

        def prepare() -> Callable[[], None] | None:
            return partial(self._fill, dossier, self._order(dossier, is_ending)) if is_wanted() else None

        self.pool.submit(prepare, finish, urgent=dossier.reason != "verdict")

    def account(self, watch: Watch) -> tuple[Finding | None, Explanation | None, tuple[Rank, ...]]:
        """What the latest looks say of a stuck worker, or of its whole job."""
        if not watch.stuck:
            return None, None, ()
        judgement = job.judge(watch.members(watch), watch.job.size) if watch.job else None
        if not (judgement and watch.job):
            return watch.stuck[1], self._explain(*watch.stuck), ()
        told = {each.rank: self._explain(*each.stuck) for each in watch.living_ranks if each.stuck}
        ranks = tuple(
            replace(each, summary=told[each.rank].summary) if each.rank in told else each for each in judgement.ranks
        )
        return judgement.finding, explain_job(ranks, told, judgement.speaker, watch.job.size), ranks

    def announce(self, dossier: Dossier) -> ev.Verdict:
        watch, finding = dossier.watch, dossier.finding
        assert finding
        fields = vars(dossier.evidence.told) | self.saved(dossier)
        fields |= {"id": next(self._ids), "kind": finding.kind.value, "rule": finding.rule, "ranks": dossier.ranks}
        fields |= {
            "quiet_s": round(watch.quiet_s(self._run.now()), 1),
            "gpus": tuple(use.gpu for use in watch.readings.gpus),
        }
        confidence = "certain" if finding.certain else "likely"
        dossier.event = verdict = (
            ev.Hang(confidence=confidence, **fields) if finding.level is Level.HANG else ev.Suspect(**fields)
        )
        self._run.journal.emit(verdict)
        return verdict

    def record(self, dossier: Dossier) -> None:
        dossier.event = ev.Dump(reason=dossier.reason, **self.saved(dossier))
        self._run.journal.emit(dossier.event)

    def cause(self, dossier: Dossier, reason: Reason) -> Cause:
        """Why its test is ended, once the dossier has been announced or recorded."""
        title, summary = dossier.title, dossier.evidence.told.summary
        if dossier.reason != "verdict":
            summary = f"{title[0].upper()}{title[1:]}. {summary}"
        assert dossier.event
        return Cause(reason, summary, dossier.event.evidence, dossier.event.place, self._text(dossier))

    def save(self, dossier: Dossier) -> str | None:
        recorder = self._run.journal.recorder
        label = dossier.finding.level.value if dossier.finding and dossier.reason == "verdict" else dossier.reason
        dossier.file = dossier.file or recorder.evidence_name(dossier.watch.name, label)
        return recorder.save(dossier.file, self._text(dossier))

    def save_case(self, dossier: Dossier) -> None:
        if dossier.reason == "verdict" and dossier.file and dossier.case:
            saved_cases.save(self._run.journal.recorder, dossier.file, dossier.case)

    def saved(self, dossier: Dossier) -> dict[str, Any]:
        """Save the evidence, and return the fields that verdicts and dumps share."""
        evidence, told = dossier.evidence, dossier.evidence.told
        own_frames = (frame for group in evidence.groups[:1] for frame in group.frames if frame.own)
        return {
            "worker": dossier.watch.name,
            "pid": dossier.watch.info.pid,
            "test": dossier.test,
            "phase": dossier.phase,
            "summary": told.summary,
            "evidence": self.save(dossier),
            "facts": (*told.facts, *(f"Changed since it last passed: {each}" for each in evidence.changes)),
            "chain": told.chain,
            "place": evidence.place or next(own_frames, None),
            "stacks": evidence.groups,
        }

    def _text(self, dossier: Dossier) -> str:
        return evidences.render(self._run, dossier.watch, dossier.title, dossier.evidence)

    def _explain(self, case: Case, finding: Finding) -> Explanation:
        # A fault in the wording must not cost the verdict.
        with self._run.journal.guard("the wording"):
            return explain(case, finding)
        return Explanation(f"{case.worker} makes no progress ({finding.kind.value}).")

    def _known(self, watch: Watch) -> Evidence:
        return evidences.already_seen(watch, self._run.now())

    def _order(self, dossier: Dossier, is_ending: bool) -> Order:
        run, watch, finding = self._run, dossier.watch, dossier.finding
        is_verdict = dossier.reason == "verdict"
        is_hung = finding and finding.level is Level.HANG and (finding.certain or not self._is_brief)
        care = Care.NONE if is_ending or is_hung else _CARE.get(dossier.reason, Care.ASKED)
        parts = {
            each: Part(
                run.observer(),
                self._looks.assignment(each, is_dump=True),
                self._known(each),
                each.seen.case if is_verdict else None,
            )
            for each in ([watch] if dossier.reason in _HURRIED else _in_order(watch))
        }
        known = replace(parts[watch].known, told=dossier.evidence.told, place=dossier.evidence.place)
        own = parts[watch] = parts[watch]._replace(known=known)
        state = run.journal.state
        frozen = RunState(
            workers={watch.name: replace(state.workers[watch.name])} if watch.name in state.workers else {}
        )
        frozen.environment = {name: dict(facts) for name, facts in state.environment.items()}
        recall = partial(self._recall, dossier.test, dossier.evidence.place, is_verdict, frozen)
        return Order(
            list(parts.values()), own, care, recall, finding is not None, is_ending and dossier.reason not in _HURRIED
        )

    def _recall(
        self, test: str | None, place: Frame | None, is_verdict: bool, state: RunState
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        past_runs = self._run.past_runs
        precedent = past_runs.precedent(test, place, state) if test and is_verdict else None
        return (precedent,) if precedent else (), past_runs.changes(test, state) if test else ()

    def _fill(self, dossier: Dossier, order: Order) -> None:
        """Runs in the background, and leaves it to the engine's thread to change the dossier."""
        if dossier.reason == "slow":
            own = order.own._replace(case=order.own.observer.look(order.own.task)[0])
            order = order._replace(own=own, parts=[own], is_judged=True)
            self._run.journal.call(partial(setattr, dossier, "case", own.case))
        for evidence in Gatherer(self._run.world, self._run.now).gather(order):
            self._run.journal.call(partial(setattr, dossier, "evidence", evidence))


def _in_order(watch: Watch) -> list[Watch]:
    """The worker's living ranks, the culprit first."""
    culprit = culprits.find(job.describe(watch.members(watch), watch.as_member())) if watch.job else None
    return sorted(watch.living_ranks, key=lambda each: (each.rank != (culprit and culprit.rank), each is not watch))
