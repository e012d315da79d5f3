"""The far side of ``attach --ssh`` and ``attach --exec``. ``remote.loader`` starts it; it is not a command."""

from __future__ import annotations

import contextlib
import shutil
import signal
import tempfile
import time
from pathlib import Path

from gputop_tests.cli.attach.local_runs import LocalRuns
from gputop_tests.model.errors import UserError
from gputop_tests.model.settings import Settings
from gputop_tests.remote import wire
from gputop_tests.remote.agent import Agent, identity

# Another monitor on this host may still be reading the recording of a run that has ended.
_KEEP_ENDED_S = 60.0


def main(cache: str) -> None:
    agent = Agent()

    def leave(_number: int, _frame: object) -> None:
        agent.is_open = False

    # Dying in the middle of a dump could leave a process paused.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, leave)
    if watch := agent.orders():
        folder = Path(tempfile.mkdtemp(prefix="recording-", dir=cache))
        try:
            _watch(agent, watch, folder)
        except UserError as error:
            agent.refuse(str(error))
        finally:
            # After a dropped link, this may be the only record of what happened last.
            if agent.said_bye or not any(folder.glob("**/evidence")):
                shutil.rmtree(folder, ignore_errors=True)


def _watch(agent: Agent, watch: wire.Watch, folder: Path) -> None:
    pid = (watch.identity or "").partition("@")[0]
    is_same_run = watch.identity is None or (pid.isdecimal() and identity(int(pid)) == watch.identity)
    if watch.pid is not None and not is_same_run:
        raise UserError(f"The run with pid {watch.pid} has ended.")
    settings = Settings(
        headless=watch.headless,
        hang_after=watch.hang_after,
        on_hang=watch.on_hang,
        test_timeout=watch.test_timeout,
        deadline=watch.deadline,
        slow_factor=watch.slow_factor,
        out=folder,
        sysfs=Path(watch.sysfs),
        readonly=watch.readonly,
        log=tuple(map(Path, watch.log)),
    )
    # A reconnection must not turn the options that end tests on another run.
    if not is_same_run and not watch.watch_all:
        settings = settings.without_budgets()
    runs = LocalRuns(settings, watch.pid, hook=agent.hook if watch.hook else None, watch_all=watch.watch_all)

    def beat() -> wire.Beat:
        with contextlib.suppress(OSError):
            # A folder in use must not look abandoned to the loader.
            folder.touch()
        while agent.copied and time.monotonic() - agent.copied[0][0] > _KEEP_ENDED_S:
            if folder in (recording := Path(agent.copied.popleft()[1])).parents:
                shutil.rmtree(recording, ignore_errors=True)
        if failure := next((run.failure for run in runs.feeds() if run.failure), None):
            raise failure
        return wire.Beat(unreadable=len(runs.discovery.unreadable))

    try:
        agent.serve(runs.feeds, beat)
    finally:
        runs.close()
