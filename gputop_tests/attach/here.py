"""``attach`` on this machine, in the TUI or headless."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from contextlib import closing

from gputop_tests import tui
from gputop_tests.alerts.console import Console, closing_summary
from gputop_tests.alerts.metrics_file import kept_fresh
from gputop_tests.alerts.streams import say, to_stderr, warn
from gputop_tests.attach import ownership
from gputop_tests.attach.local_runs import LocalRuns
from gputop_tests.attach.signals import on_signals
from gputop_tests.model import exit_codes
from gputop_tests.model.errors import UserError
from gputop_tests.model.settings import Settings
from gputop_tests.model.text import one_line, plural
from gputop_tests.recording.masking import masked_command
from gputop_tests.sources.host import discovery

_HOW_TO_START = "Start one in another terminal, or under the monitor:\n\n  gputop-tests run -- pytest -n4"


def in_tui(settings: Settings, pid: int | None, watch_all: bool) -> int:
    on_signals(lambda _number: tui.close())
    runs = LocalRuns(settings, pid, watch_all=watch_all)
    with kept_fresh(settings.metrics_file, lambda _kind, _summary: None), closing(runs):
        tui.show(runs.feeds, waiting=_waiting(runs.discovery))
    for summary in filter(None, (closing_summary(run.state) for run in runs.feeds())):
        to_stderr(summary)
    return 0


def headless(settings: Settings, pid: int | None, watch_all: bool) -> int:
    signals: list[int] = []
    on_signals(signals.append)
    if pid is None and not watch_all and (pid := _wait_for_one_run(signals)) is None:
        return exit_codes.for_signal(signals[0])

    def new_console(run: discovery.Found) -> Console:
        return Console(settings, prefix=f"pid {run.pid}" if watch_all else "")

    if watch_all:
        say("watching every test run on this machine as it starts")
    runs = LocalRuns(settings, pid, watch_all=watch_all, new_console=new_console)
    told: set[int] = set()
    with kept_fresh(settings.metrics_file, warn), closing(runs):
        while not signals and (watch_all or not runs.feeds()[0].is_over):
            time.sleep(0.2)
            unreadable = set(runs.discovery.unreadable)
            for other in sorted(unreadable - told):
                say(f"warning: the test run with pid {other} is another user's; to watch it, run as that user or root")
            told = unreadable
    if watch_all:
        return 0
    run = runs.feeds()[0]
    if run.failure:
        return exit_codes.MONITOR_FAILED
    if signals and run.state.end is None:
        say(f"left pid {run.run.pid} running")
        return exit_codes.for_signal(signals[0])
    return exit_codes.FAILED if run.saw_lasting_hang else 0


def _wait_for_one_run(signals: Sequence[int]) -> int | None:
    """Wait for a test run to appear and return its pid, or None if a signal comes first. Several runs are an error."""
    search, told = discovery.Discovery(), False
    while not signals:
        found = search.scan(ownership.owned_pids())
        if len(found) > 1:
            rows = "".join(
                f"\n  {run.pid:>7}  {one_line(shlex.join(masked_command(run.command)), 150)}" for run in found
            )
            raise UserError(f"There are {len(found)} test runs. Give the PID of one, or --all to watch them all:{rows}")
        if found:
            return found[0].pid
        if not told:
            told = True
            say(" ".join(_waiting(search).split()))
        time.sleep(0.5)
    return None


def _waiting(search: discovery.Discovery) -> str:
    count = len(search.unreadable)
    others = f" Other users have {plural(count, 'test run')} here, which sudo would show." if count else ""
    return f"Waiting for a test run on this machine.{others}\n{_HOW_TO_START}"
