"""Runs trials, several at once if asked, within a time budget, and counts and shows what happens."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import TextIO

import psutil

from gputop_tests.alerts.ci import harmless
from gputop_tests.commands.repro.invocation import Invocation
from gputop_tests.commands.repro.referee import Outcome, Rules
from gputop_tests.commands.repro.search import Tally
from gputop_tests.commands.repro.spot import Sighting
from gputop_tests.commands.repro.trial import Plan, Trial
from gputop_tests.launch.command import initial_environment
from gputop_tests.model.errors import UserError
from gputop_tests.model.text import duration, one_line, shorten
from gputop_tests.recording import home

_TERMINAL_EVERY_S, _LOG_EVERY_S = 0.5, 30.0

_CLEAN_UP_S = 15.0


class Progress:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_terminal = stream.isatty()
        self._began_at = self._shown_at = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began_at

    def say(self, line: str = "") -> None:
        self._write(f"{harmless(one_line(line, 1_000_000))}\n")

    def step(self, line: str) -> None:
        minutes, seconds = divmod(int(self.elapsed_s), 60)
        self.say(f"{minutes:3}:{seconds:02}  {line}")

    def tick(self, doing: str) -> None:
        if time.monotonic() - self._shown_at < (_TERMINAL_EVERY_S if self._is_terminal else _LOG_EVERY_S):
            return
        if self._is_terminal:
            line = one_line(f"{duration(self.elapsed_s):>6}  {doing} ...")
            self._write(shorten(line, shutil.get_terminal_size().columns - 1))
        else:
            self.step(f"{doing} ...")

    def _write(self, text: str) -> None:
        self._shown_at = time.monotonic()
        # A failed write is ignored, because the trials must be cleaned up even when nobody is reading.
        with contextlib.suppress(OSError):
            self._stream.write(f"\r\x1b[K{text}" if self._is_terminal else text)
            self._stream.flush()


class Stopped(Exception):
    """The budget has run out, or a signal has come. Its text says which."""


@dataclass(frozen=True)
class Hit:
    """A trial that stuck. Its holder must keep or discard the folder."""

    invocation: Invocation
    folder: Path
    sighting: Sighting
    outcome: Outcome


@dataclass
class Series(Tally):
    """The results of one command's trials. They are added as they come, so an interrupted series is still of use."""

    misses: Counter[str] = field(default_factory=Counter)
    # The first trial that stuck.
    hit: Hit | None = None
    last: Outcome | None = None
    recovered_s: float | None = None
    # Other tests ran than were asked for.
    astray: bool = False

    def take(self, plan: Plan, outcome: Outcome) -> None:
        self.last = outcome
        self.tries += 1
        self.hits += outcome.hit
        self.recovered_s = outcome.recovered_s or self.recovered_s
        if not outcome.hit:
            self.misses[str(outcome)] += 1
        if outcome.hit and outcome.sighting and self.hit is None:
            self.hit = Hit(plan.invocation, plan.folder, outcome.sighting, outcome)
        else:
            discard(plan.folder)

    def __str__(self) -> str:
        counts = list(self.misses.items())
        if self.hit:
            counts.insert(0, (str(self.hit.outcome), self.hits))
        if self.tries == 1:
            return counts[0][0]
        return f"{self.tries} trials: " + ", ".join(f"{count} {word}" for word, count in counts)


class Trials:
    def __init__(self, folder: Path, jobs: int, budget_s: float | None, sysfs: Path, progress: Progress) -> None:
        self.folder = folder
        self.jobs = jobs
        self.progress = progress
        self.count = 0
        # The signals that have come. A handler adds them.
        self.signals: list[int] = []
        self.survivors: list[int] = []
        # The environment as the latest trial recorded it.
        self.environment: dict[str, dict[str, str]] = {}
        self._ends_at = time.monotonic() + budget_s if budget_s else None
        self._sysfs = sysfs.absolute()
        self._numbers = itertools.count(1)
        self._variables = initial_environment()

    def repeat(
        self,
        label: str,
        invocation: Invocation,
        rules: Rules,
        series: Series,
        times: int,
        enough: Callable[[Series], bool] = lambda series: series.hits > 0,
        log: Path | None = None,
    ) -> None:
        """Add up to ``times`` trials to the series, until that has enough.

        Trials that are under way at that point still finish, or slow ones would be undercounted.
        """
        left = times
        running: list[Trial] = []
        try:
            while left or running:
                self._check_stop()
                while left and len(running) < self.jobs:
                    left -= 1
                    running.append(self._start(invocation, rules, log))
                self.progress.tick(label + (f", trial {series.tries + 1} of up to {times}" if times > 1 else ""))
                ready = wait([trial.lifeline for trial in running], 0.2)
                for trial in [trial for trial in running if trial.lifeline in ready]:
                    running.remove(trial)
                    series.take(trial.plan, self._finish(trial))
                    left = 0 if enough(series) else left
        finally:
            self._cancel(running)

    def output_of(self, label: str, invocation: Invocation, rules: Rules) -> str:
        """Return a command's output.

        It runs like a trial, to be just as safe to interrupt, but is not counted as one.
        """
        series, log = Series(), self.folder / f"output-{os.getpid()}.log"
        try:
            self.repeat(label, invocation, rules, series, 1, log=log)
            self.count -= 1
            if series.hit:
                discard(series.hit.folder)
            return log.read_text(errors="replace") if log.exists() else ""
        finally:
            log.unlink(missing_ok=True)

    def _check_stop(self) -> None:
        if self.signals:
            raise Stopped("interrupted")
        if self._ends_at and time.monotonic() > self._ends_at:
            raise Stopped("the time budget ran out")

    def _start(self, invocation: Invocation, rules: Rules, log: Path | None) -> Trial:
        try:
            folder = self._new_folder()
            return Trial(Plan(invocation, invocation.prepare(folder, self._variables), folder, self._sysfs, rules, log))
        except OSError as error:
            raise UserError(f"Cannot start a trial in {self.folder}: {error.strerror}.") from None

    def _new_folder(self) -> Path:
        while True:
            folder = self.folder / f"trial-{next(self._numbers)}"
            with contextlib.suppress(FileExistsError):
                folder.mkdir(mode=0o700)
                # Without this marker, the trial's folder would keep the folder above it from being pruned.
                (folder / home.DISPOSABLE).write_text(folder.name)
                return folder

    def _finish(self, trial: Trial) -> Outcome:
        outcome = trial.finish()
        if isinstance(outcome, UserError):
            discard(trial.plan.folder)
            raise outcome
        self.count += 1
        self.survivors += outcome.survivors
        self.environment = outcome.environment
        return outcome

    def _cancel(self, trials: list[Trial]) -> None:
        for trial in trials:
            trial.lifeline.close()
        for trial in trials:
            try:
                psutil.Process(trial.pid).wait(_CLEAN_UP_S)
            except psutil.TimeoutExpired:
                self.survivors.append(trial.pid)
            discard(trial.plan.folder)


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
