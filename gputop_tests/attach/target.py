"""A run that someone else started, and the files in which its output can be read."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from gputop_tests.engine.target import Printout, Target
from gputop_tests.model import events as ev
from gputop_tests.model.text import one_line
from gputop_tests.model.whole_lines import WholeLines
from gputop_tests.sources.host.discovery import Found
from gputop_tests.sources.host.logs import LogFollower, Piece
from gputop_tests.sources.runners.base import Printed, ProcessTree, Runner, Update, WorkerInfo

_MAX_HELD_CHARACTERS, _MAX_HELD_WORKERS = 64 * 1024, 256
_WORKER = re.compile(r"(?<![A-Za-z0-9])gw\d+(?![0-9])")


class Attached(Target):
    """A run that we did not start, whose output is read from files.

    The caller must add ``logs`` to the monitor's runners. That runner hands each worker its own log, and closes the
    files.
    """

    def __init__(self, run: Found, paths: Sequence[Path] = (), leave_out: Collection[str] = ()) -> None:
        super().__init__(run.pid, run.command, run.cwd)
        self._follower = LogFollower(map(str, paths), run.started, leave_out)
        self._follower.add_output_of(run.pid)
        self.logs = _WorkerLogs(self._follower)
        self._source = ""
        self._mid_line = False
        self._lines: defaultdict[str, WholeLines] = defaultdict(WholeLines)

    def take_output(self, limit_bytes: int) -> Printout:
        text, lines, own_bytes, skipped = "", "", 0, 0
        for piece in self._follower.take():
            if self.logs.hold(piece):
                continue
            if piece.text and piece.name != self._source:
                self._source = piece.name
                text += "\n" * self._mid_line + f"==> {one_line(piece.name, 200) or 'the run'} <==\n"
            if piece.text:
                text, self._mid_line = text + piece.text, not piece.text.endswith("\n")
            lines += self._lines[piece.name].completed_by(piece.text)
            own_bytes += 0 if piece.name else piece.size
            skipped += max(0, piece.size - len(piece.text.encode())) if len(piece.text) > limit_bytes / 2 else 0
        skipped += len(text[:-limit_bytes].encode())
        # The total is subtracted from the run's I/O, as logging is not progress. It leaves out --log files, which
        # another process may have written.
        return Printout(text[-limit_bytes:], skipped, own_bytes or int(bool(text)), lines[-limit_bytes:])

    def drain(self) -> None:
        self._follower.close()


class _WorkerLogs(Runner):
    """A runner that only routes output: a log with a worker's name in its path, like gw3.log, goes to that worker."""

    def __init__(self, follower: LogFollower) -> None:
        self._follower = follower
        self._held: dict[str, str] = {}
        self._leaders: set[int] = set()

    def hold(self, piece: Piece) -> bool:
        found = _WORKER.search(piece.name)
        if not found or (found[0] not in self._held and len(self._held) >= _MAX_HELD_WORKERS):
            return False
        self._held[found[0]] = (self._held.get(found[0], "") + piece.text)[-_MAX_HELD_CHARACTERS:]
        return True

    def poll(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo], output: str) -> Iterator[Update]:
        self._leaders &= claimed.keys()
        for pid, info in claimed.items():
            if (info.coordinator or info.name == "main") and pid not in self._leaders:
                # A wrapper may have redirected this process's output, so follow that as well as the wrapper's own.
                self._leaders.add(pid)
                self._follower.add_output_of(pid)
            if text := self._held.pop(info.name, ""):
                yield Printed(info, text)
        with contextlib.suppress(IndexError):
            yield ev.Notice(kind="log", summary=self._follower.problems.popleft())

    def close(self) -> None:
        self._follower.close()
