"""The ranks of a job. Its one verdict is raised on a single rank, and concerns them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from gputop_tests.diagnosis.ranks import culprits
from gputop_tests.diagnosis.words import jobs as rank_words
from gputop_tests.model import events as ev
from gputop_tests.model.ranks import Rank
from gputop_tests.model.state import RunState, Worker
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import location
from gputop_tests.widgets.labels import STATUSES, Badge, status_of, verdict_of

_culprit_among = lru_cache(64)(culprits.find)


@dataclass(frozen=True, slots=True)
class Part:
    """One rank's part in its job's verdict."""

    verdict: ev.Verdict
    rank: Rank
    # None where no rank stands out.
    culprit: culprits.Culprit | None

    @property
    def is_held_up(self) -> bool:
        return self.culprit is not None and all(each.rank != self.rank.rank for each in self.culprit.guilty)

    @property
    def badge(self) -> Badge:
        verdict = STATUSES[self.verdict.type]
        if self.culprit is None:
            return verdict
        return STATUSES["held" if self.is_held_up else "culprit"]._replace(style=verdict.style)

    @property
    def standing(self) -> object:
        """A key that is equal for ranks which one sentence can describe."""
        rank = self.rank
        return self.verdict.id, self.is_held_up, rank.fate, rank.outcome, rank.call, rank.place and location(rank.place)


def parts_in(verdict: ev.Verdict) -> list[Part]:
    """Each rank's part in a verdict. There are none for a lone rank, which is shown like any other worker."""
    if len(verdict.ranks) < 2:
        return []
    culprit = _culprit_among(verdict.ranks)
    return [Part(verdict, rank, culprit) for rank in verdict.ranks]


def parts_of(state: RunState) -> dict[str, Part]:
    """The part of each rank whose job has an open verdict, by worker."""
    verdicts = filter(None, map(verdict_of, state.workers.values()))
    parts = {part.rank.pid: part for verdict in verdicts for part in parts_in(verdict)}
    workers = state.workers.items() if parts else ()
    return {name: parts[worker.start.pid] for name, worker in workers if worker.start.pid in parts}


def badge_of(worker: Worker, part: Part | None) -> Badge:
    return part.badge if part else STATUSES[status_of(worker)]


def to_blame(verdict: ev.Verdict, state: RunState) -> str:
    """The worker to look at first: a job's culprit, or else the one that the verdict was raised on."""
    if not (culprit := _culprit_among(verdict.ranks)):
        return verdict.worker
    return next(
        (name for name, each in state.workers.items() if each.start.pid == culprit.guilty[0].pid), verdict.worker
    )


def job_name(worker: str) -> str:
    """The suffix that tells apart jobs that run side by side: the second job's ranks are rank0-2, rank1-2 and so on."""
    return worker.partition("-")[2]


def is_in_job(worker: Worker) -> bool:
    return worker.start.rank is not None and (worker.start.job_size or 0) > 1


def story_of(parts: Sequence[Part]) -> str:
    """Say what some ranks are doing. They must have the same ``standing`` and consecutive numbers."""
    first, is_one = parts[0], len(parts) == 1
    culprit, test = first.culprit, first.verdict.test
    (rank,) = rank_words.shortened([first.rank], test)
    who = f"rank {rank.rank}" if is_one else f"ranks {rank.rank}-{parts[-1].rank.rank}"
    if culprit and not first.is_held_up:
        if rank.rank != culprit.rank:
            return f"{who} did as rank {culprit.rank} did"
        likewise = "" if is_one else f", as did {rank_words.names(each.rank.rank for each in parts[1:])}"
        # Name the test, since the rank's row may already show a later one.
        return f"rank {rank.rank} {rank_words.deed(culprit.deed, rank, TestId(test or 'this test').name)}{likewise}"
    if rank.fate:
        return f"{who} {rank.fate}"
    whom = f" for {rank_words.names(each.rank for each in culprit.guilty)}" if culprit else ""
    call = f" in {rank_words.call_name(rank.call)}" if rank.call else ""
    return f"{who} wait{'s' * is_one}{whom}{call}{rank_words.at(rank)}"
