"""Tells when incidents gather on one host or GPU more than its share of the work explains."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import comb

from gputop_tests.commands.trends.groups import Group
from gputop_tests.commands.trends.tally import Incident, Run, Tally, TestTrend

LEAST_RUNS, LEAST_SHARE, MOST_CHANCE = 3, 0.8, 0.05

# A host and one of its GPUs, or None for the whole host.
_Spot = tuple[str, int | None]


@dataclass(frozen=True)
class SickRunner:
    host: str
    # None for the whole host.
    gpu: int | None
    # Runs with one of these incidents, and runs that could have had one: there, and on the other hosts. For a GPU,
    # "elsewhere" is its host's other GPUs, each of which counts once for each run that used it.
    bad_runs: int
    runs: int
    bad_elsewhere: int
    runs_elsewhere: int
    tests: tuple[str, ...]


def find(tally: Tally, groups: Sequence[Group]) -> list[SickRunner]:
    """Find the sick hosts and GPUs. Each place is also checked alone, lest a test that hangs everywhere hide one."""
    found: dict[_Spot, SickRunner] = {}
    for incidents in (tally.incidents, *(group.incidents for group in groups)):
        if len(incidents) >= LEAST_RUNS:
            for runner in _sick_gpus(tally.runs, incidents) or _gathering(tally.runs, incidents, _host_of):
                found.setdefault((runner.host, runner.gpu), runner)
    return list(found.values())


def _sick_gpus(runs: Sequence[Run], incidents: Sequence[Incident]) -> list[SickRunner]:
    found: list[SickRunner] = []
    for host in sorted({each.run.summary.host for each in incidents if each.loss.gpus}):
        its_runs = [run for run in runs if run.summary.host == host]
        found += _gathering(its_runs, [each for each in incidents if each.run.summary.host == host], _gpu_of)
    return found


def _host_of(run: Run, test: TestTrend) -> _Spot | None:
    return (run.summary.host, None) if run.summary.host and run.ran(test) else None


def _gpu_of(run: Run, test: TestTrend) -> _Spot | None:
    return (run.summary.host, run.sole_gpus[test]) if test in run.sole_gpus else None


def _gathering(
    runs: Sequence[Run], incidents: Sequence[Incident], where: Callable[[Run, TestTrend], _Spot | None]
) -> Iterator[SickRunner]:
    """Yield the host or GPU, if any, on which incidents gather beyond chance.

    ``where`` names the host or GPU on which a run had a test. Each counts once a run, since its hangs come together.
    """
    uses: set[tuple[Run, _Spot]] = set()
    comparable = set()
    for test in {incident.test for incident in incidents}:
        its_uses = {(run, spot) for run in runs if (spot := where(run, test))}
        # A test that only ever runs in one spot says nothing about that spot.
        if len({spot for _, spot in its_uses}) > 1:
            comparable.add(test)
            uses |= its_uses
    placed = [(each, where(each.run, each.test)) for each in incidents if each.test in comparable]
    bad_uses = {(each.run, spot) for each, spot in placed if spot}
    for worst, bad in Counter(spot for _, spot in bad_uses).most_common(1):
        used = sum(spot == worst for _, spot in uses)
        if _is_beyond_chance(bad, len(bad_uses), used, len(uses)):
            tests = Counter(each.test.test for each, spot in placed if spot == worst)
            names = tuple(name for name, _ in tests.most_common())
            yield SickRunner(*worst, bad, used, len(bad_uses) - bad, len(uses) - used, names)


def _is_beyond_chance(bad: int, all_bad: int, used: int, all_used: int) -> bool:
    """Whether one spot has enough of the bad runs, and more than chance explains by Fisher's one-sided exact test."""
    if bad < max(LEAST_RUNS, LEAST_SHARE * all_bad):
        return False
    ways = sum(comb(used, count) * comb(all_used - used, all_bad - count) for count in range(bad, all_bad + 1))
    return ways / comb(all_used, all_bad) <= MOST_CHANCE
