"""The far side of ``attach --ssh`` and ``attach --exec``. ``remote.loader`` starts it; it is not a command."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

from gputop_tests.attach.local_runs import LocalRuns
from gputop_tests.attach.signals import on_signals
from gputop_tests.model.errors import UserError
from gputop_tests.remote import wire
from gputop_tests.remote.agent import Agent, identity

# Another monitor on this host may still be reading the recording of a run that has ended.
_KEEP_ENDED_S = 60.0


def main(cache: str) -> None:
    agent = Agent()

    def leave(_number: int) -> None:
        agent.is_open = False

    # Dying in the middle of a dump could leave a process paused.
    on_signals(leave)
    if orders := agent.orders():
        folder = Path(tempfile.mkdtemp(prefix="recording-", dir=cache))
        try:
            _watch(agent, orders, folder)
        except UserError as error:
            agent.refuse(str(error))
        finally:
            # After a dropped link, a recording with evidence is kept: it may be the only record of what happened last.
            if agent.said_bye or not any(folder.glob("**/evidence")):
                shutil.rmtree(folder, ignore_errors=True)


def _watch(agent: Agent, orders: wire.Orders, folder: Path) -> None:
    pid = (orders.identity or "").partition("@")[0]
    is_same_run = orders.identity is None or (pid.isdecimal() and identity(int(pid)) == orders.identity)
    if orders.pid is not None and not is_same_run:
        raise UserError(f"The run with pid {orders.pid} has ended.")
    settings = orders.settings(out=folder)
    hook = partial(agent.hook, timeout_s=settings.hook_timeout) if orders.has_hook else None
    # After a reconnection, the options that end tests must not apply to a different run.
    runs = LocalRuns(settings, orders.pid, hook=hook, watch_all=orders.watch_all, had_run=not is_same_run)

    def beat() -> int:
        with contextlib.suppress(OSError):
            # A folder in use must not look abandoned to the loader.
            folder.touch()
        for run in runs.feeds():
            if run.failure:
                raise run.failure
            if run.folder != folder and (end := run.state.end) and time.time() - end.time > _KEEP_ENDED_S:
                shutil.rmtree(run.folder, ignore_errors=True)
        return len(runs.discovery.unreadable)

    with contextlib.closing(runs):
        agent.serve(runs.feeds, beat)
