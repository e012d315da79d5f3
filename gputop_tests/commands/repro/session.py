"""Reproduces a recorded pytest hang or crash: the test alone, then its worker's order, which it shrinks."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from dataclasses import replace

from gputop_tests.alerts.ci import harmless
from gputop_tests.commands.repro.invocation import PLUGIN, Invocation
from gputop_tests.commands.repro.recorded import Recorded
from gputop_tests.commands.repro.referee import Outcome, Rules, is_certain
from gputop_tests.commands.repro.result import Result
from gputop_tests.commands.repro.search import Items, Search, Tally
from gputop_tests.commands.repro.stage import Stage, known_options
from gputop_tests.commands.repro.trials import Series, Stopped, Trials, discard
from gputop_tests.model.errors import UserError
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import duration, plain, plural

# The recorded command is tried in every so many rounds of the search for a first hit, since it can be slow.
_WRAPPED_EVERY = 4
_MOST_TRIES_WHEN_RARE = 300
# An order that sticks somewhere else this many times running is not tried again.
_MOST_BLOCKED = 3


class _TooHasty(Exception):
    """The test stood in the place for longer than trials wait and then went on, so the hits so far prove nothing."""


class Session:
    """One search for the shortest order of tests that reproduces a recorded incident.

    ``confirm_s`` is how long the last trial must stay stuck. ``repeat`` is how often an order is tried for a first hit.
    """

    def __init__(
        self, recorded: Recorded, stage: Stage, rules: Rules, confirm_s: float, repeat: int, trials: Trials
    ) -> None:
        self._recorded = recorded
        self._stage = stage
        self._rules = rules
        self._confirm_s = confirm_s
        self._repeat = repeat
        self._trials = trials
        self._progress = trials.progress
        self._last: Items = (recorded.spot.test,) if recorded.spot.test else ()
        self._options: tuple[str, ...] | None = None
        # True when a plugin sets the order inside the recorded command, because naming the tests does not work.
        self._wrapped = stage.pytest is None
        self._result = Result()
        # True while trials are repeated for a first hit, when misses are not printed.
        self._quiet = False
        self._tallies: dict[Invocation, Tally] = {}
        self._blocked: Counter[Items] = Counter()

    def run(self) -> Result:
        try:
            self._learn_options()
            while True:
                with contextlib.suppress(_TooHasty):
                    self._search()
                    break
        except Stopped as stop:
            self._result.stopped = str(stop)
            self._result.tests = self._result.tests or (*self._recorded.earlier, *self._last)
        self._explain()
        return self._result

    def _learn_options(self) -> None:
        if pytest := self._stage.pytest:
            patient = Rules(None, self._recorded.start.hang_after_s, 0, self._rules.give_up_s)
            help_text = self._trials.output_of("asking pytest for its options", pytest.help(), patient)
            known = known_options(plain(help_text))
            self._options = pytest.options(known, self._recorded.random_seed) if known else None
            self._wrapped = not known

    def _search(self) -> None:
        search = Search(self._attempt, max(self._repeat, _MOST_TRIES_WHEN_RARE))
        if not self._find_first_hit(search):
            return
        best = search.shrink()
        if self._wrapped:
            self._unwrap(best, search)
        self._confirm(search)
        self._result.minimal = True

    def _find_first_hit(self, search: Search) -> bool:
        earlier, always_wrapped = self._recorded.earlier, self._wrapped
        orders = list(dict.fromkeys([(), earlier]))
        done = 0
        while done < self._repeat and (orders := [each for each in orders if self._blocked[each] < _MOST_BLOCKED]):
            batch = min(self._trials.jobs if done else 1, self._repeat - done)
            if any(search.sticks(order, batch) for order in orders):
                return True
            always_wrapped |= self._wrapped
            if not always_wrapped and done // batch % _WRAPPED_EVERY == 0:
                # The hang may need what a wrapper sets up, or a side effect of importing the other test files.
                self._wrapped, found = True, self._attempt_wrapped(earlier, batch)
                if found.hits:
                    search.tallies.clear()
                    search.note(earlier, found)
                    search.sticks(())
                    return True
                self._wrapped = False
            if not done and self._repeat > 1:
                self._progress.step(f"It may be rare: trying each up to {plural(self._repeat, 'time')}.")
            done += batch
            self._quiet = True
        return False

    def _unwrap(self, best: Items, search: Search) -> None:
        """Try the order as a plain pytest command, the better answer.

        Failing that, find which files must be imported.
        """
        hit, tries = self._result.hit, search.tries_needed()
        named = self._named(best)
        if hit is None or (named and self._series(self._label(best), named, best, tries, 1).hits):
            return
        imported: list[str] = []
        with contextlib.suppress(OSError, ValueError):
            imported = [json.loads(line) for line in (hit.folder / f"{PLUGIN}.imported").read_text().splitlines()]
        own = {TestId(test).file for test in (*best, *self._last)}
        others = tuple(file for file in dict.fromkeys(imported) if file not in own)

        def attempt(files: Items, tries: int, hits: int) -> Tally:
            invocation = replace(hit.invocation, only_files=(*files, *sorted(own)))
            return self._series(f"importing {plural(len(files), 'other test file')}", invocation, best, tries, hits)

        if others:
            imports = Search(attempt, max(self._repeat, _MOST_TRIES_WHEN_RARE))
            imports.note(others, search.pooled())
            if not imports.sticks(()) and (needed := imports.shrink()):
                self._result.notes.append(f"It also needs pytest to import {', '.join(needed)}.")

    def _confirm(self, search: Search) -> None:
        """Check that the test stays stuck for ``confirm_s``, since the other trials were cut short to save time."""
        hit = self._result.hit
        if hit is None or is_certain(hit.sighting) or self._confirm_s <= self._rules.hold_s:
            return
        label = f"making sure that it stays stuck for {duration(self._confirm_s)}"
        order = self._result.tests[: len(self._result.tests) - len(self._last)]
        if not self._series(label, hit.invocation, order, search.tries_needed(), 1, self._confirm_s).hits:
            self._result.notes.append(
                f"It did not stick again, so it was never watched for {duration(self._confirm_s)}."
            )

    def _start_again(self, waited_s: float) -> None:
        self._rules = replace(self._rules, hold_s=2 * max(waited_s, self._rules.hold_s))
        self._progress.step(
            f"The test went on after about {duration(waited_s)} in that place. "
            f"Starting again, and waiting {duration(self._rules.hold_s)} for it."
        )
        if self._result.hit:
            discard(self._result.hit.folder)
        self._result, self._tallies = Result(), {}

    def _attempt(self, order: Items, tries: int, hits: int) -> Tally:
        # Without a test, as for a hang at exit, there is nothing to run alone.
        if not order and not self._last:
            return Tally()
        if not self._wrapped and (named := self._named(order)):
            series = self._series(self._label(order), named, order, tries, hits)
            if not series.astray:
                return series
            self._progress.step("pytest did not run just the tests named, in that order. A small plugin will set it.")
            self._wrapped = True
        return self._attempt_wrapped(order, tries, hits)

    def _attempt_wrapped(self, order: Items, tries: int, hits: int = 1) -> Tally:
        invocation = replace(self._stage.whole, forced_order=(*order, *self._last))
        series = self._series(f"{self._label(order)}, in the whole command", invocation, order, tries, hits)
        last, is_test = series.last, self._last and self._recorded.spot.phase != "collection"
        ran = last and any(self._recorded.spot.is_test_of(test, "call") for test in last.started)
        if last and not last.sighting and is_test and not ran and not self._result.hit:
            output = "\n".join(harmless(last.output).strip().splitlines()[-15:])
            raise UserError(
                f"The command ended with exit code {last.exit_code} without running {self._last[0]}. "
                f"Its last output:\n{output}"
            )
        return series

    def _series(
        self, label: str, invocation: Invocation, order: Items, tries: int, hits: int, hold_s: float = 0.0
    ) -> Series:
        series, rules = Series(), replace(self._rules, hold_s=hold_s or self._rules.hold_s)

        def enough(series: Series) -> bool:
            series.astray |= invocation.forced_order is None and self._strayed(series.last, order)
            return series.hits >= hits or series.astray or self._is_hasty(series)

        so_far = f" ({plural(self._trials.count, 'trial')} so far)" if self._quiet else ""
        try:
            self._trials.repeat(label + so_far, invocation, rules, series, tries, enough)
        finally:
            self._keep(invocation, order, series)
        if series.hits or not (self._quiet or series.astray):
            self._progress.step(f"{label}: {series}")
        self._quiet &= not series.hits
        if self._is_hasty(series):
            self._start_again(series.recovered_s or 0.0)
            raise _TooHasty
        return series

    def _keep(self, invocation: Invocation, order: Items, series: Series) -> None:
        if series.astray and series.hit:
            # Other tests ran than were asked for, so this hit proves nothing about the order.
            discard(series.hit.folder)
            series.hit, series.hits = None, 0
        tally, result = self._tallies.setdefault(invocation, Tally()), self._result
        tally.add(series)
        if series.hit is None:
            self._blocked[order] = self._blocked[order] + 1 if series.last and series.last.sighting else 0
            return
        tests = (*order, *self._last)
        better = result.hit is None or len(tests) <= len(result.tests)
        if loser := (result.hit if better else series.hit):
            discard(loser.folder)
        if better:
            result.hit, result.tests, result.tally = series.hit, tests, tally

    def _is_hasty(self, series: Series) -> bool:
        return series.recovered_s is not None and series.recovered_s >= self._rules.hold_s

    def _named(self, order: Items) -> Invocation | None:
        pytest, options = self._stage.pytest, self._options
        return pytest.running(options, (*order, *self._last)) if pytest and options is not None else None

    def _strayed(self, outcome: Outcome | None, order: Items) -> bool:
        if outcome is None or self._recorded.spot.phase == "collection":
            return False
        wanted = [*order, *self._last]
        return outcome.started != (wanted[: len(outcome.started)] if outcome.sighting and not outcome.hit else wanted)

    def _label(self, order: Items) -> str:
        if not self._last:
            return plural(len(order), "test")
        return f"after {plural(len(order), 'other test')}" if order else "the test alone"

    def _explain(self) -> None:
        result = self._result
        if result.hit and result.hit.invocation.forced_order is not None:
            result.notes.append(
                "Naming these tests to pytest is not enough, so the command below sets their order with a small plugin."
            )
        elif result.hit is None and self._blocked[self._recorded.earlier]:
            result.notes.append("The recorded order now hangs or crashes in another place.")
        elif result.hit is None and not result.stopped:
            result.notes.append(
                "It may be rarer than that (raise --repeat), need the load of other workers (raise --jobs), "
                "or need something that differs here."
            )
