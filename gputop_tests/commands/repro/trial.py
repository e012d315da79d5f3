"""One trial: a process that runs a command under the real engine, with no alerts and no history, and cleans up.

The trial sends its ``Outcome`` over a connection. That is also its lifeline, which closes however ``repro`` ends. The
trial then ends every process that it has started.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

import psutil

from gputop_tests.attach.signals import CANCELLING
from gputop_tests.commands.repro.invocation import Invocation
from gputop_tests.commands.repro.referee import Outcome, Referee, Rules
from gputop_tests.engine.acting import actions
from gputop_tests.engine.environment import EnvironmentRecorder
from gputop_tests.engine.journal import Journal
from gputop_tests.engine.monitor import Monitor
from gputop_tests.launch.command import Launched, LaunchError
from gputop_tests.launch.injection import ProbeFolder
from gputop_tests.model import events as ev
from gputop_tests.model.errors import UserError
from gputop_tests.model.settings import Settings
from gputop_tests.probe import protocol
from gputop_tests.recording.writer import open_private
from gputop_tests.sources.runners import outside_runners
from gputop_tests.sources.runners.pytest_probe import ProbedPytest


@dataclass(frozen=True)
class Plan:
    invocation: Invocation
    # The command's whole environment.
    variables: dict[str, str]
    # The folder for the trial's recording.
    folder: Path
    sysfs: Path
    rules: Rules
    # A file for all of the output.
    log: Path | None


class Trial:
    """The forked process of one trial. ``repro`` has no threads, so the fork is safe.

    Loading the engine anew would cost as much as a short pytest run does.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.lifeline, theirs = Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            _become_trial(plan, theirs)
        theirs.close()

    def finish(self) -> Outcome | UserError:
        """Wait for the trial's end. Return its outcome, or the reason why it has none."""
        reply: Outcome | UserError | None = None
        with self.lifeline, contextlib.suppress(EOFError, OSError):
            reply = self.lifeline.recv()
        exit_code = psutil.Process(self.pid).wait()
        return reply or UserError(f"A trial's monitor died with exit code {int(exit_code or 0)}.")


def _become_trial(plan: Plan, lifeline: Connection) -> NoReturn:
    try:
        # Ctrl-C is to reach only repro.
        os.setsid()
        # Close the inherited descriptors, so that other trials' lifelines close when repro ends. Freezing keeps an
        # inherited object from being collected and closing a descriptor number that has been reused.
        gc.freeze()
        os.closerange(3, lifeline.fileno())
        os.closerange(lifeline.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        _serve(plan, lifeline)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)


def _serve(plan: Plan, lifeline: Connection) -> None:
    cancelled = threading.Event()
    _after(lambda: lifeline.poll(None), cancelled.set)
    for number in CANCELLING:
        signal.signal(number, lambda *_: cancelled.set())
    reply: Outcome | UserError
    try:
        reply = _run(plan, cancelled)
    except (OSError, LaunchError) as error:
        reply = UserError(str(error))
    with contextlib.suppress(OSError):
        lifeline.send(reply)
    # Where orphans cannot be adopted, as on macOS, our own process group still holds most of them.
    os.killpg(os.getpid(), signal.SIGKILL)


def _run(plan: Plan, cancelled: threading.Event) -> Outcome:
    os.chdir(plan.invocation.cwd)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = open_private(plan.log) if plan.log else os.open(os.devnull, os.O_WRONLY)
    os.dup2(output, 1)
    os.dup2(output, 2)
    environment = plan.variables | {protocol.MONITOR_VARIABLE: str(os.getpid()), "PWD": plan.invocation.cwd}
    probe = ProbeFolder(may_kill=False)
    try:
        probe.inject(environment)
        target = Launched(list(plan.invocation.words), environment, False, probe.path)
        try:
            outcome = _watch(plan, target, probe, cancelled)
        finally:
            survivors = _end_everything(target)
            target.close()
    finally:
        probe.remove()
    outcome.survivors = survivors
    return outcome


def _watch(plan: Plan, target: Launched, probe: ProbeFolder, cancelled: threading.Event) -> Outcome:
    journal, rules = Journal(plan.folder), plan.rules
    settings = Settings(headless=True, hang_after=rules.hang_after_s, patience=rules.patience_s, sysfs=plan.sysfs)
    runners = [ProbedPytest(probe.path, probe.listener), *outside_runners()]
    monitor = Monitor(target, settings, journal, runners, is_brief=rules.patience_s is not None)
    target.on_exit = monitor.wake
    _after(cancelled.wait, monitor.leave)
    referee = Referee(rules, monitor.send, monitor.leave)
    journal.sinks += [EnvironmentRecorder(journal), referee]
    code = monitor.run()
    if journal.state.end is None:
        journal.emit(ev.RunEnd(exit_code=128 + signal.SIGKILL))
    journal.close()
    outcome = referee.outcome
    outcome.exit_code, outcome.environment = code, journal.state.environment
    if not outcome.sighting and code is not None and code < 0 and rules.spot is None:
        # The command died too soon to be seen as a worker.
        summary = f"The command died by signal {-code}."
        outcome.sighting = ev.Crash(worker="", pid=target.pid, test=None, signal=-code, summary=summary)
        outcome.hit = True
    return outcome


def _after(wait: Callable[[], object], then: Callable[[], None]) -> None:
    def both() -> None:
        wait()
        then()

    threading.Thread(target=both, daemon=True).start()


def _end_everything(target: Launched) -> tuple[int, ...]:
    """End all that the command started, and return the pids that survive. Even orphans are below the keeper."""

    def alive() -> list[psutil.Process]:
        found = []
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(target.keeper).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                        found.append(process)
        return found

    left: list[psutil.Process] = []
    for left in actions.end_family(None, alive, patient=False):
        time.sleep(0.02 if left else 0)
    return tuple(process.pid for process in left)
