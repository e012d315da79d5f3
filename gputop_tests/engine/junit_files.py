"""Decides when our JUnit file is written, and when it takes the place of pytest's."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import xml.etree.ElementTree as ET
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import psutil

from gputop_tests.engine import books
from gputop_tests.engine.run import Run
from gputop_tests.engine.workers.roster import Roster
from gputop_tests.logformats.command_lines import junit_path
from gputop_tests.model import events as ev
from gputop_tests.model.files import replacing
from gputop_tests.model.text import listed
from gputop_tests.recording import layout
from gputop_tests.recording.reader import Recording
from gputop_tests.sources.proc import procfs

JunitWriter = Callable[[Path, Iterable[ev.Event], str], None]

_NAMELESS_CASE = re.compile(rb'<testcase(?![^>]* name=")')


class JunitFiles:
    def __init__(self, run: Run, roster: Roster, writer: JunitWriter | None) -> None:
        self._run = run
        self._roster = roster
        self._writer = writer
        # When we last wrote each file.
        self._ours: dict[str, float] = {}
        self._may_follow_paths = run.target.mode == "run" or (writer is not None and _shares_our_files(run.target.pid))

    def write(self, reason: str, over: Collection[str] = ()) -> None:
        """Write our JUnit file.

        It goes to the recording, to each path that pytest has not written in this run, and over those in ``over``.
        """
        self._write(reason, {path for path in self._paths() if path in over or not self._is_pytests_own(path)})

    def after_cancel(self) -> None:
        self.write("The run was cancelled.", self._paths() if self._was_interrupted() else ())

    def after_end(self, ended_a_job: bool) -> None:
        state, code = self._run.journal.state, self._run.target.exit_code
        had_trouble = any(incident.outcome != "cleared" for incident in state.incidents)
        wanting = [path for path in self._paths() if not self._is_pytests_own(path)]
        # An earlier build's file must not stand for a run that has failed.
        is_stale = code and any(map(os.path.isfile, wanting))
        if self._roster.rank_jobs:
            reason = "The job ended before its tests did." if (code or ended_a_job) and not state.failed_tests else ""
            ranks = (each.info for job in self._roster.rank_jobs.values() for each in job.members)
            if had_trouble or is_stale:
                # The file that a restarted group of ranks writes leaves out the earlier tests.
                self.write(reason, [info.junit_path or "" for info in ranks] if ended_a_job else ())
            else:
                self._write(reason, ())
            return
        if any(each.outcome == "killed" or isinstance(each.event, ev.Crash) for each in state.incidents):
            self._check_the_books()
        if wanting and (had_trouble or is_stale):
            self.write("The run ended before this test did.")

    def _check_the_books(self) -> None:
        """After a kill or a crash, pytest's results must still have all of ours."""
        run, folder = self._run, self._run.journal.recorder.folder
        if folder is None or run.target.mode != "run":
            return
        run.journal.recorder.flush()
        record = books.Record(Recording(folder, [layout.EVENTS]).read())
        if record.fatal_crashes and run.target.exit_code == 0:
            self._lose(f"The command exited with 0, although pytest crashed: {listed(record.fatal_crashes)}.")
        # With more sessions, it is not known which of them a file is from.
        for path in filter(self._is_pytests_own, self._paths()) if record.sessions == 1 else ():
            with contextlib.suppress(OSError, ET.ParseError, StopIteration):
                self._complete(Path(path), Recording(folder, [layout.EVENTS]).read())

    def _complete(self, path: Path, events: Iterable[ev.Event]) -> None:
        if self._writer is None or not path.is_file():
            return
        with tempfile.TemporaryDirectory() as scratch:
            self._writer(ours := Path(scratch, layout.JUNIT), events, "")
            theirs = ET.parse(path).getroot()
            added = books.complete(theirs, ET.parse(ours).getroot())
        if added:
            self._lose(f"pytest's results lack or differ on {listed(added)}. {path} now has ours.")
            self._run.journal.recorder.save(layout.PYTESTS_JUNIT, path.read_text("utf-8", "replace"))
            with replacing(path) as file:
                file.write(f'<?xml version="1.0" encoding="utf-8"?>{ET.tostring(theirs, "unicode")}')

    def _lose(self, summary: str) -> None:
        self._run.results_are_lost = True
        self._run.journal.warn("results", summary)

    def _paths(self) -> set[str]:
        if not self._may_follow_paths:
            return set()
        live = (watch.info.junit_path for watch in self._run.watches.values())
        known = self._roster.junit_paths | set(filter(None, live))
        named = junit_path(self._run.target.command, self._run.target.cwd)
        return known or ({named} if named and os.path.isfile(named) else set())

    def _is_pytests_own(self, path: str) -> bool:
        """Whether pytest wrote this file during the run.

        It does so only when it finishes, and its file is then better than ours.
        """
        try:
            changed = os.stat(path).st_mtime
        except OSError:
            return False
        return changed >= self._run.target.began and changed != self._ours.get(path)

    def _was_interrupted(self) -> bool:
        """Whether a cancel has left pytest's file incomplete.

        On Ctrl-C pytest leaves out a test whose end it has not heard of, or writes it as a nameless pass.
        """
        if self._roster.left_unfinished:
            return True
        for path in filter(self._is_pytests_own, self._paths()):
            with contextlib.suppress(OSError):
                if os.path.isfile(path) and _NAMELESS_CASE.search(Path(path).read_bytes()):
                    return True
        return False

    def _write(self, reason: str, paths: Collection[str]) -> None:
        journal, folder = self._run.journal, self._run.journal.recorder.folder
        if folder is None or self._writer is None:
            return
        journal.recorder.flush()
        own = folder / layout.JUNIT
        # --junitxml may name the recording's own file. Any other that we did not write there is the user's.
        if str(own) not in paths and not self._is_pytests_own(str(own)):
            is_users = os.path.lexists(own) and not layout.is_ours(own)
            paths = [*paths, str(folder / layout.SPARE_JUNIT if is_users else own)]
        for path in sorted(paths):
            try:
                if self._is_pytests_own(path):
                    journal.recorder.save(layout.PYTESTS_JUNIT, Path(path).read_text("utf-8", "replace"))
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._writer(Path(path), Recording(folder, [layout.EVENTS]).read(), reason)
                self._ours[path] = os.stat(path).st_mtime
            except OSError as error:
                journal.warn_once("junit", f"Cannot write the results so far to {path}: {error.strerror}.", path)


def _shares_our_files(pid: int) -> bool:
    """Whether we may write where this process says: not for another user's, nor for one in a container."""
    try:
        is_our_user = psutil.Process(pid).uids().real == os.geteuid()
    except psutil.Error:
        return False
    return is_our_user and procfs.link(f"/proc/{pid}/ns/mnt") == procfs.link("/proc/self/ns/mnt")
