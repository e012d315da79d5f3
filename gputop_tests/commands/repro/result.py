"""What ``repro`` has found, as text and as JSON."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from gputop_tests.commands.repro.invocation import not_in_environment, quote
from gputop_tests.commands.repro.search import Tally
from gputop_tests.commands.repro.trials import Hit
from gputop_tests.model import events as ev
from gputop_tests.model.text import plural

MAX_LISTED_TESTS = 20


@dataclass
class Result:
    # The trial that stuck; None when none did.
    hit: Hit | None = None
    # The shortest order found, the stuck test last.
    tests: tuple[str, ...] = ()
    # The hits and tries of that order.
    tally: Tally = field(default_factory=Tally)
    trials: int = 0
    # The search came to its end, so that no test can be left out.
    minimal: bool = False
    # Why the search ended early, if it did.
    stopped: str | None = None
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, object]:
        hit = self.hit
        return {
            "reproduced": hit is not None,
            "tests": self.tests,
            "minimal": self.minimal,
            "command": hit and hit.invocation.shell(hit.folder),
            "cwd": hit and hit.invocation.cwd,
            "recording": hit and str(hit.folder),
            "rate": self.tally.hits / self.tally.tries if hit else None,
            "trials": self.trials,
            "summary": " ".join([self._headline(), *self.notes]),
        }

    def lines(self) -> Iterator[str]:
        yield self._headline()
        if (hit := self.hit) is None:
            yield from self.notes
            return
        left_out = max(len(self.tests) - MAX_LISTED_TESTS, 0)
        yield from [f"  ... {plural(left_out, 'test')}, then"] * bool(left_out)
        yield from (f"  {test}" for test in self.tests[left_out:])
        yield from self.notes
        yield ""
        yield hit.sighting.summary
        yield from [f"At {hit.outcome.place}"] * bool(hit.outcome.place)
        yield f"Evidence: {hit.folder / (hit.sighting.evidence or '')}"
        yield ""
        yield "To see it again:" if self.tally.hits == self.tally.tries else "To see it again, repeat:"
        cwd = hit.invocation.cwd
        change = "" if os.path.realpath(cwd) == os.getcwd() else f"cd {quote(cwd)} && "
        yield f"  {change}{hit.invocation.shell(hit.folder)}"
        if names := not_in_environment(hit.invocation.words):
            yield f"Set {' and '.join(names)} first: secrets are not shown."

    def _headline(self) -> str:
        stop = f"Stopped early: {self.stopped}. " if self.stopped else ""
        if self.hit is None and self.tests:
            recorded = plural(len(self.tests), "test")
            return f"{stop}No trial had stuck yet, so the best order is still the recorded one, of {recorded}."
        if self.hit is None:
            return f"{stop}Could not reproduce it in {plural(self.trials, 'trial')}."
        hits, tries = self.tally.hits, self.tally.tries
        rate = f"{hits} of {plural(tries, 'trial')}" + (
            f" (about 1 in {tries / hits:.0f})" if tries >= 2 * hits else ""
        )
        what = "crash" if isinstance(self.hit.sighting, ev.Crash) else "hang"
        return f"{stop}Reproduced the {what} in {rate}{self._needs()}"

    def _needs(self) -> str:
        if self.minimal and len(self.tests) == 1:
            return ", with this test alone:"
        if self.minimal and self.tests:
            return f", with these {len(self.tests)} tests in this order:"
        return ". The shortest order so far:" if self.stopped and len(self.tests) > 1 else "."
