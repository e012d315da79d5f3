"""Shrinks a list that makes something stick to the few items that are needed, also when it sticks only now and then.

A hit is proof, but a miss may be luck. Once a list has both stuck and missed, every list is tried often enough to
suit the rate of hits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

Items = tuple[str, ...]

# The accepted chance of missing a list that does stick.
RISK = 0.02
HITS_FOR_A_RATE = 3
_MOST_DOUBTED = 4


@dataclass
class Tally:
    hits: int = 0
    tries: int = 0

    def add(self, other: Tally) -> None:
        self.hits += other.hits
        self.tries += other.tries


# Called with (items, tries, hits): tries the list up to ``tries`` times, or until it has stuck ``hits`` times.
Attempt = Callable[[Items, int, int], Tally]


class _Unsteady(Exception):
    """A list that has stuck before has not stuck this time."""


class Search:
    """The state of one search. ``best`` is the shortest list that has been seen to stick, once any has.

    ``most_tries`` limits how often a list is tried to learn whether it sticks.
    """

    def __init__(self, attempt: Attempt, most_tries: int) -> None:
        self._attempt = attempt
        self._most_tries = most_tries
        self.tallies: dict[Items, Tally] = {}
        self.best: Items = ()

    def sticks(self, items: Items, tries: int | None = None, hits: int = 1) -> bool:
        found = self._attempt(items, tries or self.tries_needed(), hits)
        self.note(items, found)
        return found.hits > 0

    def note(self, items: Items, found: Tally) -> None:
        if found.hits and (len(items) <= len(self.best) or not self.pooled().hits):
            self.best = items
        self.tallies.setdefault(items, Tally()).add(found)

    def pooled(self) -> Tally:
        """Add up the hits and tries of every list that is known to stick."""
        sticking = [tally for tally in self.tallies.values() if tally.hits]
        return Tally(sum(tally.hits for tally in sticking), sum(tally.tries for tally in sticking))

    def is_rare(self) -> bool:
        return self.pooled().hits < self.pooled().tries

    def tries_needed(self) -> int:
        if not self.is_rare():
            return 1
        pooled = self.pooled()
        # Lists count only once they have stuck, which flatters the rate; so it is taken a little low.
        rate = max(pooled.hits - math.sqrt(pooled.hits) / 2, 0.5) / (pooled.tries + 1)
        return min(math.ceil(math.log(RISK) / math.log(1 - rate)), self._most_tries)

    def shrink(self) -> Items:
        if not self.is_rare():
            try:
                self._narrow()
                self._doubt_the_misses()
                self._recheck()
                return self.best
            except _Unsteady:
                pass
        # If no item is needed, the rate is far quicker to measure without them.
        if self.best:
            self.sticks((), min(self.tries_needed(), 3 * self.pooled().tries))
        self._measure()
        if self.best and not self.sticks(()):
            self._narrow()
        # A miss that was only luck leaves in an item that is not needed, or hides that none is.
        for item in self.best if len(self.best) > 1 else ():
            self.sticks(tuple(each for each in self.best if each != item))
        self._measure()
        return self.best

    def _measure(self) -> None:
        if (lacking := HITS_FOR_A_RATE - self.tallies[self.best].hits) > 0:
            self.sticks(self.best, self._most_tries * lacking, lacking)

    def _narrow(self) -> None:
        """Find the earliest item that is needed by bisection, then the next, until those found are enough."""
        needed: Items = ()
        rest, was_first = self.best, False
        while rest:
            # needed + rest[low:] sticks, and needed + rest[high:] does not.
            low, high = 0, len(rest)
            while high - low > 1:
                # Where every item is needed, as when each leaks a little, this finds them at one trial each.
                middle = 1 if was_first and low == 0 else (low + high) // 2
                low, high = (middle, high) if self.sticks(needed + rest[middle:]) else (low, middle)
            needed, rest, was_first = (*needed, rest[low]), rest[low + 1 :], low == 0
            if not rest or self.sticks(needed):
                return
            if len(needed).bit_count() == 1 and not self.is_rare():
                self._recheck()

    def _doubt_the_misses(self) -> None:
        """Try the answer without each of its first few items, since a single miss put each item there.

        If the list still sticks, that miss was luck, and _Unsteady is raised.
        """
        best, tries = self.best, 1 if len(self.best) == 1 else 2
        for index in range(min(len(best), _MOST_DOUBTED)):
            if self.sticks(best[:index] + best[index + 1 :], tries):
                self.tallies[self.best].tries += 1
                raise _Unsteady

    def _recheck(self) -> None:
        if not self.sticks(self.best, 1):
            raise _Unsteady
