"""Which worker the keys act on."""

from __future__ import annotations

import time

from gputop_tests.model.ports import Command
from gputop_tests.model.state import Worker
from gputop_tests.model.text import natural
from gputop_tests.tui.follower import Follower
from gputop_tests.widgets.health import open_verdicts
from gputop_tests.widgets.jobs import to_blame
from gputop_tests.widgets.labels import status_of
from gputop_tests.widgets.view import stepped

# For this long after someone has chosen a worker, a new incident does not move the selection.
_HOLD_S = 10.0


class Selection:
    def __init__(self, run: Follower) -> None:
        self._run, self._view = run, run.view
        run.view.chosen_at = None
        self._worst: str | None = None
        self._focused: str | None = None

    def needy(self) -> list[str]:
        """The workers that wait for a person, worst first."""
        state = self._view.state
        debugged = [name for name, worker in state.workers.items() if status_of(worker) == "debugger"]
        return [to_blame(verdict, state) for verdict in open_verdicts(state)] + debugged

    def step_needy(self, step: int) -> None:
        if needy := self.needy():
            self._view.choose(stepped(needy, self._view.selected, step, wrap=True))

    def settle(self, follow: bool) -> None:
        """Keep a worker selected, and tell the engine which. With ``follow``, move to a new worst incident."""
        view, worker = self._view, self._view.worker
        worst = next(iter(self.needy()), None)
        is_free = follow and (view.chosen_at is None or time.monotonic() - view.chosen_at > _HOLD_S)
        if worst and (worker is None or (worst != self._worst and is_free)):
            view.selected = worst
        elif worker is None or (view.chosen_at is None and follow and _dullness(worker) > 0 and not view.part):
            workers = view.state.workers
            order = {name: (_dullness(each), not each.incident, natural(name)) for name, each in workers.items()}
            view.selected = min(order, key=order.__getitem__, default=None)
        self._worst = worst if follow else self._worst
        if view.selected and view.selected != self._focused and view.is_live:
            self._focused = view.selected
            self._run.feed.send(Command("focus", view.selected))


def _dullness(worker: Worker) -> int:
    if worker.incident:
        return 0
    return 3 if worker.ended else 2 if worker.start.coordinator else int(status_of(worker) in ("idle", "ending"))
