"""How a run comes to its end: by itself, cancelled, or past its deadline."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from gputop_tests.diagnosis.kinds import Kind
from gputop_tests.engine.endings import Endings
from gputop_tests.engine.incidents import Incidents
from gputop_tests.engine.roster import WAIT_FOR_CANCEL_S, Roster
from gputop_tests.engine.run import Run
from gputop_tests.engine.watch import Watch
from gputop_tests.model import events as ev
from gputop_tests.model.text import duration
from gputop_tests.recording import layout
from gputop_tests.recording.reader import Recording
from gputop_tests.sources import procfs
from gputop_tests.sources.runners.pytest_command import junit_path

JunitWriter = Callable[[Path, Iterable[ev.Event], str], None]

# A cancelled CI job has about five seconds. The signal is held back at most this long, for the stacks' sake.
_CANCEL_DUMP_S, _DEADLINE_DUMP_S = 1.5, 4.0
_SIGNAL_GRACE_S, _ORPHAN_GRACE_S = 1.0, 2.0
# Long enough for a script that signals its own group on its way out to be gone.
_OWN_SIGNAL_S = 0.2
_NAMELESS_CASE = re.compile(rb'<testcase(?![^>]* name=")')


class Shutdown:
    def __init__(
        self, run: Run, roster: Roster, incidents: Incidents, endings: Endings, write_junit: JunitWriter | None
    ) -> None:
        self._run = run
        self._roster = roster
        self._incidents = incidents
        self._endings = endings
        self._write_junit = write_junit
        self._began_at = time.monotonic()
        self._ended_at: float | None = None
        self._cancelled_at: float | None = None
        # What to do once the dumps are in.
        self._then: list[Callable[[], None]] = []
        self._ours: dict[str, float] = {}
        self._undecided = 0
        # Why we are ending the whole run, once we are.
        self._stopped_since = ""
        self.deadline_passed = False

    def on_signal(self, number: int) -> None:
        """With no test running, it may come from a script that ends its background jobs with ``kill 0``."""
        run = self._run
        self._roster.poll()
        if not all(each.job.finished or each.job.stand_in for each in run.watches.values()):
            return self.cancel(number)

        def decide() -> None:
            code = run.target.exit_code
            unmoved = _ignores(run.target.pid, number) if code is None else 0 <= code < 128
            self._undecided -= 1
            (run.target.signal if unmoved else self.cancel)(number)

        self._undecided += 1
        return run.journal.call_later(_OWN_SIGNAL_S, decide)

    def cancel(self, number: int) -> None:
        run = self._run
        self._roster.poll()
        # At a debugger's prompt Ctrl-C only clears the line.
        if self._cancelled_at is not None or any(watch.excuse is Kind.DEBUGGER for watch in run.watches.values()):
            self._then.append(partial(run.target.signal, number))
            return
        self._cancelled_at = time.monotonic()
        run.journal.emit(ev.Cancel(signal=number))
        for watch in self._busy():
            self._incidents.dump(watch, "cancel", "the run was cancelled", patience_s=_CANCEL_DUMP_S)
        self._then += [partial(self._junit, "The run was cancelled."), partial(run.target.signal, number)]
        if not run.settings.readonly:
            marked = [(watch, watch.job.steps) for watch in self._busy()]
            run.journal.call_later(_CANCEL_DUMP_S + _SIGNAL_GRACE_S, partial(self._mark_unmoved, marked))

    def _mark_unmoved(self, marked: list[tuple[Watch, int]]) -> None:
        """Native code ignores Ctrl-C. If such a worker turns out to be hung, it is ended, as the user wanted."""
        for watch, steps in marked:
            if watch.job.steps == steps and self._cancelled_at is not None:
                watch.cancelled_at = self._cancelled_at

    def step(self, now: float) -> None:
        run, deadline = self._run, self._run.settings.deadline
        if self._stopped_since or self._root_has_ended():
            pass
        elif deadline and now - self._began_at > deadline:
            self.deadline_passed, self._stopped_since = True, "The run passed its deadline."
            title = f"the run passed its deadline of {duration(deadline)}"
            run.journal.emit(
                ev.Notice(kind="deadline", summary=f"Ending the run: it passed its deadline of {duration(deadline)}.")
            )
            for watch in self._busy():
                self._incidents.dump(watch, "deadline", title, partial(self._doom, watch, title), _DEADLINE_DUMP_S)
            self._then.append(self._endings.end_run)
        elif self._endings.stop_at and now >= self._endings.stop_at:
            self._stopped_since = "The run was stopped by --max-hangs."
            self._then.append(self._endings.end_run)
        while self._then and not self._incidents.pending_dumps:
            self._then.pop(0)()
        cancelled_s = -1.0 if self._cancelled_at is None else now - self._cancelled_at
        if cancelled_s > _ORPHAN_GRACE_S and self._has_orphaned_workers() and not self._endings.closing:
            self._endings.end_run()

    def is_over(self) -> bool:
        if self._then or self._endings.under_way or not (self._root_has_ended() or self._endings.gave_up):
            return False
        self._roster.poll()
        now = time.monotonic()
        self._ended_at = self._ended_at or now
        may_be_cancelled = now - self._ended_at < WAIT_FOR_CANCEL_S and self._roster.expects_a_cancel(now)
        if self._undecided or (may_be_cancelled and not self._endings.closing):
            return False
        return self._endings.closing or not self._has_orphaned_workers()

    def finish(self) -> None:
        went_wrong = self._run.journal.state.incidents or self._run.target.exit_code
        if self._stopped_since:
            self._junit(self._stopped_since)
        elif self._cancelled_at is not None:
            self._junit("The run was cancelled.", interrupted=self._was_interrupted())
        elif self._roster.rank_jobs:
            # Ranks overwrite each other's file, and a fresh group's knows nothing of the earlier tests.
            is_told = self._run.journal.state.failed_tests or not went_wrong
            reason = "" if is_told else "The job ended before its tests did."
            self._junit(reason, interrupted=self._endings.ended_a_job or bool(went_wrong))
        elif went_wrong and any(map(self._is_wanting, self._junit_paths())):
            self._junit("The run ended before this test did.")

    def _doom(self, watch: Watch, title: str, dump: ev.Dump, report: str) -> None:
        if dump.test == watch.job.test and not watch.ending:
            self._endings.announce(watch, "deadline", dump, report, title)

    def _busy(self) -> list[Watch]:
        watches = [each for each in self._run.watches.values() if not each.ending]
        busy = [each for each in watches if each.tests.running or not (each.job.idle or each.job.coordinator)]
        return busy or [each for each in watches if each.job.coordinator]

    def _root_has_ended(self) -> bool:
        return self._run.target.has_ended(self._run.target.pid in self._run.table.parents)

    def _has_orphaned_workers(self) -> bool:
        """A cancelled run's stuck workers would outlive it, and keep their GPUs."""
        run = self._run
        if self._cancelled_at is None or run.settings.readonly or not self._root_has_ended():
            return False
        return any(pid in run.table.parents for pid in run.watches)

    def _junit_paths(self) -> set[str]:
        live = (watch.job.junit_path for watch in self._run.watches.values())
        known = self._roster.junit_paths | set(filter(None, live))
        named = junit_path(self._run.target.command, self._run.target.cwd)
        return known or ({named} if named and os.path.isfile(named) else set())

    def _is_wanting(self, path: str) -> bool:
        """An earlier build's file must not stand for this one. After an incident, a missing one is written too."""
        return not self._is_pytests_own(path) and bool(self._run.journal.state.incidents or os.path.isfile(path))

    def _is_pytests_own(self, path: str) -> bool:
        """pytest writes its file only when it finishes, and then that one is the better."""
        try:
            changed = os.stat(path).st_mtime
        except OSError:
            return False
        return changed >= self._run.target.began and changed != self._ours.get(path)

    def _was_interrupted(self) -> bool:
        """On Ctrl-C pytest leaves out a test that it has not heard the end of, or writes it as a nameless pass."""
        if self._roster.left_unfinished:
            return True
        for path in filter(self._is_pytests_own, self._junit_paths()):
            with contextlib.suppress(OSError):
                if os.path.isfile(path) and _NAMELESS_CASE.search(Path(path).read_bytes()):
                    return True
        return False

    def _junit(self, reason: str, interrupted: bool = False) -> None:
        """Once ``interrupted``, pytest's own file is replaced too."""
        journal, folder = self._run.journal, self._run.journal.recorder.folder
        if folder is None or self._write_junit is None:
            return
        journal.recorder.flush()
        for path in sorted({str(folder / layout.JUNIT), *self._junit_paths()}):
            try:
                is_pytests = self._is_pytests_own(path)
                if is_pytests and interrupted:
                    journal.recorder.save(layout.PYTESTS_JUNIT, Path(path).read_text("utf-8", "replace"))
                if interrupted or not is_pytests:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    self._write_junit(Path(path), Recording(folder, [layout.EVENTS]).read(), reason)
                    self._ours[path] = os.stat(path).st_mtime
            except OSError as error:
                journal.warn_once("junit", f"Cannot write the results so far to {path}: {error.strerror}.", path)


def _ignores(pid: int, number: int) -> bool:
    mask = re.search(r"^SigIgn:\s*(\w+)", procfs.read_all(f"/proc/{pid}/status"), re.MULTILINE)
    return bool(mask and int(mask[1], 16) >> (number - 1) & 1)
