"""Finds the runs in some folders, reads each once, and gathers all that ``trends`` says of them."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gputop_tests.alerts.streams import to_stderr
from gputop_tests.commands.trends import groups, sick_runners
from gputop_tests.commands.trends.tally import Tally
from gputop_tests.model.errors import UserError
from gputop_tests.recording import home, layout
from gputop_tests.recording.downloads import Downloads, Flaw, Found
from gputop_tests.recording.history import summary_store
from gputop_tests.recording.history.index import History
from gputop_tests.recording.history.summary import Result, Summary, summarise
from gputop_tests.recording.reader import began_at, start_of

# The summary is complete once the results have been read.
Reading = tuple[Summary, Iterable[Result]]
FIRST_AFTER_S, IN_A_LOG_EVERY_S = 0.5, 5.0


@dataclass(frozen=True)
class FoundRun:
    started: float
    pid: int
    # The host is empty when it is not known.
    host: str
    recording_bytes: int
    read: Callable[[], Reading]


class Finder:
    def __init__(self, downloads: Downloads) -> None:
        self.flaws: list[Flaw] = []
        self._downloads = downloads
        self._runs: list[FoundRun] = []

    def find(self, paths: Sequence[Path]) -> list[FoundRun]:
        """The runs under these paths, oldest first."""
        for path in paths:
            for found in self._downloads.find(path):
                folder = found.folder
                if _is_rehearsal(found, path):
                    continue
                if path.name != home.HISTORY and os.path.lexists(folder / layout.EVENTS):
                    self._add_recording(found)
                if path.name != layout.EVENTS and os.path.lexists(folder / home.HISTORY):
                    self._add_history(found)
        self.flaws += [Flaw(each.path, f"{each.problem}, so it is not counted") for each in self._downloads.flaws]
        if not self._runs:
            reasons = "".join(f" {flaw}." for flaw in self.flaws[:5])
            raise UserError(
                f"No run was found in {', '.join(map(str, paths[:5]))}.{reasons} A recording is a folder with an "
                f"{layout.EVENTS}, such as one that --out named; a project's {layout.HOME}/ will do too."
            )
        return sorted(_each_once(self._runs), key=lambda run: run.started)

    def _add_recording(self, found: Found) -> None:
        folder, start, path = found.folder, start_of(found.folder), found.folder / layout.EVENTS
        if started := start.time if start else began_at(folder):
            pid, host = (start.pid, start.host) if start else (0, "")
            self._runs.append(FoundRun(started, pid, host, path.stat().st_size, partial(_read, found, started)))
        else:
            why = "holds no event" if os.access(path, os.R_OK) else "cannot be read"
            self.flaws.append(Flaw(found.name, f"its {layout.EVENTS} {why}, so it is not counted"))

    def _add_history(self, found: Found) -> None:
        history = self._downloads.enter_context(contextlib.closing(History(found.folder)))
        path = os.path.join(found.name, home.HISTORY)
        try:
            history.migrate_privately()
        except (sqlite3.Error, *summary_store.DAMAGE):
            history.close()
        if not history.is_open:
            why = "a later version of gputop-tests wrote it" if history.too_new else "it is damaged or cannot be read"
            self.flaws.append(Flaw(path, f"{why}, so it is not counted"))
            return
        for recording in history.fuller_recordings():
            self._add_recording(Found(recording, str(recording)))
        summaries = history.summaries()
        for run, summary in summaries:
            if summary:
                read = partial(self._recall, history, path, run, summary)
                self._runs.append(FoundRun(summary.started, summary.pid, summary.host, summary.recording_bytes, read))
        if not history.is_sound or not all(summary for _, summary in summaries):
            self.flaws.append(Flaw(path, "it is damaged, and is counted as far as it is whole"))

    def _recall(self, history: History, path: str, run: int, summary: Summary) -> Reading:
        results = history.results(run)
        if results is None:
            self.flaws.append(Flaw(path, f"it is damaged, and has only the incidents of {summary.folder}"))
            results = [(loss.test, loss.outcome, loss.lost_s) for loss in summary.losses if loss.test]
        return summary, results


def _is_rehearsal(found: Found, given: Path) -> bool:
    """Whether the run was made by ``repro`` or ``demo``, and was only come across under the path that was given."""
    name, start = Path(found.name), start_of(found.folder)
    below = [each for each in (name, *name.parents) if given in each.parents]
    return any(home.is_rehearsal(each, start.cwd if start else "") for each in below)


def _read(found: Found, started: float) -> Reading:
    summary = Summary(started, folder=found.name)
    return summary, summarise(found.folder, summary)


def _each_once(runs: list[FoundRun]) -> Iterable[FoundRun]:
    """Keep only the most complete copy of each run."""
    best: dict[tuple[float, int, str], FoundRun] = {}
    starts: set[float] = set()
    for run in sorted(runs, key=lambda run: (not run.host, -run.recording_bytes)):
        # A run whose host is unknown can only be recognised by its start time.
        if run.host or run.started not in starts:
            best.setdefault((run.started, run.pid, run.host), run)
            starts.add(run.started)
    return best.values()


class Survey:
    """Every run under ``paths``. The runs are oldest first, and the other lists are worst first."""

    def __init__(self, paths: Sequence[Path]) -> None:
        tally = Tally()
        with Downloads() as downloads:
            finder = Finder(downloads)
            for found in _with_progress(finder.find(paths)):
                tally.add(*found.read())
        self.runs = tally.runs
        self.flaws = finder.flaws + [
            Flaw(run.summary.folder, f"{'; '.join(run.summary.flaws)}. It is counted as far as it is whole")
            for run in self.runs
            if run.summary.flaws
        ]
        self.groups = groups.by_place(tally)
        self.sick_runners = sick_runners.find(tally, self.groups)
        tests = tally.tests.values()
        for test in tests:
            test.runs = len(self.runs) if test.is_phase else test.runs
        ran = (test for test in tests if test.runs)
        self.tests = sorted(ran, key=lambda each: (-each.lost_s, -each.incidents, -each.failures, each.test))
        self.troubled = [test for test in self.tests if test.incidents or test.unfinished or test.failures]
        self.lost_s = sum(test.lost_s for test in self.tests)
        self.lost_gpu_s = sum(test.lost_gpu_s for test in self.tests)
        # Each test comes with its duration at first and its duration now.
        slower = ((test, *times_s) for test in tests if (times_s := test.slowdown_s))
        self.slower = sorted(slower, key=lambda each: each[1] - each[2])
        idle = ((test, held) for test in tests if (held := test.wasted))
        self.idle = sorted(idle, key=lambda each: -each[1].idle_s)


def _with_progress(runs: Sequence[FoundRun]) -> Iterator[FoundRun]:
    redraws = os.isatty(2) and os.environ.get("TERM") != "dumb"
    due_at = time.monotonic() + FIRST_AFTER_S
    for done, run in enumerate(runs):
        line, is_due = f"Read {done} of {len(runs)} runs", time.monotonic() >= due_at
        if is_due and redraws:
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
        elif is_due:
            to_stderr(line)
            due_at = time.monotonic() + IN_A_LOG_EVERY_S
        yield run
    if redraws and time.monotonic() >= due_at:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
