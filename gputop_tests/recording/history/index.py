"""What earlier runs say about each test: an index of the project's recordings, which outlives them.

The file is never changed in place. A writer replaces it, so a reader takes no lock and never waits.
The format is described in docs/reference/recording.md.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import sqlite3
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.results import PastTimes
from gputop_tests.recording import home, layout
from gputop_tests.recording.history import summary_store
from gputop_tests.recording.history.summary import Result, Summary, summarise
from gputop_tests.recording.reader import began_at, start_of
from gputop_tests.recording.writer import open_private

# Format 1 lacks the tests' longest times, and may lack the summaries of some runs or all.
VERSION = 2
MAX_TESTS, MAX_RUNS, MAX_KEY_CHARACTERS = 200_000, 500, 300
_LOCK_PATIENCE_S = 1.0
# Recordings are added in batches of about this size, so that rebuilding a lost history never delays a run for long.
_CATCH_UP_BYTES = 8 * 1024 * 1024

_FORMAT_1 = """
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, started REAL, pid INTEGER, folder TEXT, environment TEXT
);
CREATE TABLE tests (
    test TEXT PRIMARY KEY, run INTEGER, s1 REAL, s2 REAL, s3 REAL, s4 REAL, s5 REAL
) WITHOUT ROWID;
PRAGMA user_version = 1;
"""
_TO_FORMAT_2 = """
ALTER TABLE tests ADD COLUMN longest_s REAL;
ALTER TABLE tests ADD COLUMN quiet_s REAL;
UPDATE tests SET longest_s = max(s1, ifnull(s2, 0), ifnull(s3, 0), ifnull(s4, 0), ifnull(s5, 0));
PRAGMA user_version = 2;
"""
_WHOLE = "SELECT run FROM summaries WHERE whole"
_RESULTS = "SELECT results FROM summaries WHERE run = ?"

_Summarise = Callable[[Path, Summary], Iterator[Result]]


@dataclass(frozen=True)
class PastRun:
    started: float
    folder: str
    environment: dict[str, dict[str, str]]


class History:
    """The index as it was when opened, for use on any thread. A missing, damaged or too new file reads as empty."""

    def __init__(self, folder: Path) -> None:
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self.too_new = False
        path = (folder / home.HISTORY).absolute()
        with contextlib.suppress(sqlite3.Error, OSError, ValueError):
            if path.is_file():
                self._database = sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True, check_same_thread=False)
                self._database.execute("PRAGMA cache_size = -256")
        version = (self._rows("PRAGMA user_version") or [(0,)])[0][0]
        self.needs_migration = version == 1
        if version not in (1, VERSION):
            self.too_new = version > VERSION
            self.close()

    def times(self, test: str) -> PastTimes:
        for row in self._rows("SELECT * FROM tests WHERE test = ?", _key(test)):
            times = [each if type(each) is float and 0 <= each < 1e9 else None for each in row[2:9]]
            passes = sorted(each for each in times[:5] if each is not None)
            # Format 1 lacks the last two.
            return PastTimes(passes[len(passes) // 2] if passes else None, *times[5:])
        return PastTimes()

    def last_pass(self, test: str) -> PastRun | None:
        query = "SELECT started, folder, environment FROM tests JOIN runs ON run = id WHERE test = ?"
        for started, folder, environment in self._rows(query, _key(test)):
            with contextlib.suppress(ValueError, TypeError, RecursionError):
                fields = {"started": started, "folder": folder, "environment": json.loads(environment)}
                return codec.from_plain(PastRun, fields)
        return None

    @property
    def is_open(self) -> bool:
        return self._database is not None

    @property
    def is_sound(self) -> bool:
        return self._rows("PRAGMA quick_check(1)") == [("ok",)]

    def migrate_privately(self) -> None:
        """Switch to a migrated temporary copy, leaving the file as it is. Raises sqlite3.Error or one of ``DAMAGE``."""
        if self._database and self.needs_migration:
            original, self._database = self._database, sqlite3.connect("", check_same_thread=False)
            with contextlib.closing(original):
                original.backup(self._database)
            _migrate(self._database)

    def summaries(self, most: int = MAX_RUNS) -> list[tuple[int, Summary | None]]:
        """The latest runs' numbers and summaries, oldest first. A damaged summary is None."""
        query = "SELECT run, facts FROM summaries JOIN runs ON run = id WHERE facts NOT NULL ORDER BY started DESC"
        found: dict[int, Summary | None] = {}
        for run, facts in reversed(self._rows(f"{query} LIMIT ?", most)):
            found[run] = None
            with contextlib.suppress(*summary_store.DAMAGE):
                found[run] = summary_store.summary_in(facts)
        return list(found.items())

    def results(self, run: int) -> list[Result] | None:
        """The results of one run, or None if they are missing or damaged."""
        for (packed,) in self._rows(_RESULTS, run):
            with contextlib.suppress(*summary_store.DAMAGE):
                return summary_store.results_in(packed)
        return None

    def outcomes(self, run: int, test: str) -> list[str]:
        for (packed,) in self._rows(_RESULTS, run):
            with contextlib.suppress(*summary_store.DAMAGE):
                return summary_store.outcomes_in(packed, test)
        return []

    def fuller_recordings(self) -> list[Path]:
        """The recordings, oldest first, that still exist for runs of which the history has only the passes."""
        whole = set(self._rows(_WHOLE))
        rows = [row for row in self._rows("SELECT started, pid, folder, id FROM runs") if row[3:] not in whole]
        starts, folders = {row[:2] for row in rows}, {Path(str(row[2])) for row in rows}
        # A later run with the same --out has moved a recording into a subfolder.
        found = (each for folder in sorted(folders) for each in (*home.recordings(folder), folder))
        return sorted((each for each in found if (at := start_of(each)) and (at.time, at.pid) in starts), key=began_at)

    def lacks(self, folder: Path) -> bool:
        """Whether that recording is still to be added."""
        start = start_of(folder)
        if start is None or self.too_new or home.is_rehearsal(folder, start.cwd):
            return False
        runs = self._rows("SELECT started, pid FROM runs ORDER BY id DESC LIMIT ?", MAX_RUNS)
        # Once the history is full, a recording older than all its runs may have been dropped, and must not return.
        forgotten = len(runs) == MAX_RUNS and all(isinstance(at, float) and start.time < at for at, _ in runs)
        whole = f"SELECT 1 FROM runs WHERE started = ? AND pid = ? AND id IN ({_WHOLE})"
        return not forgotten and not self._rows(whole, start.time, start.pid)

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
            self._database = None

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            try:
                return self._database.execute(query, values).fetchall() if self._database else []
            except (sqlite3.Error, ValueError):
                return []


def catch_up(folder: Path) -> bool:
    """Migrate, and add some of the finished recordings that are missing. Returns whether the file changed."""
    with contextlib.closing(History(folder)) as history:
        needs_migration, fuller = history.needs_migration, history.fuller_recordings()
        unknown = [each for each in home.recordings(folder)[-MAX_RUNS:] if each not in fuller]
        # Partly known runs go oldest first, since those recordings are pruned next. Unknown runs go newest first, since
        # the latest are the most useful.
        missing = _first_missing(history, fuller) + _first_missing(history, unknown[::-1])[::-1]
    return bool(missing or needs_migration) and add(folder, missing)


def _first_missing(history: History, recordings: Sequence[Path]) -> list[Path]:
    missing, total_bytes = [], 0
    with contextlib.suppress(OSError):
        for recording in recordings:
            if total_bytes < _CATCH_UP_BYTES and history.lacks(recording) and not home.in_use(recording):
                total_bytes += os.path.getsize(recording / layout.EVENTS)
                missing.append(recording)
    return missing


def add(folder: Path, recordings: Sequence[Path], read: _Summarise = summarise) -> bool:
    """Add recordings to the history. Returns whether that worked; a failure only loses history."""
    with contextlib.suppress(OSError, sqlite3.Error):
        home.prepare(folder)
        with _writing(folder), contextlib.closing(History(folder)) as history:
            if not history.too_new:
                _replace(folder, recordings, read)
                return True
    return False


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    lock = open_private(folder / f"{home.HISTORY}.lock", os.O_NONBLOCK)
    try:
        give_up_at = time.monotonic() + _LOCK_PATIENCE_S
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(0.01)
        yield
    finally:
        os.close(lock)


def _replace(folder: Path, recordings: Sequence[Path], read: _Summarise) -> None:
    path, draft = folder / home.HISTORY, folder / f"{home.HISTORY}.draft"
    try:
        try:
            _fill(draft, path if path.is_file() else None, recordings, read)
        except (sqlite3.DatabaseError, ValueError, TypeError) as error:
            # A full or failing disk is no sign that the old file is damaged, so the file is kept.
            if "is full" in str(error) or "I/O" in str(error):
                raise
            # The old file is damaged, so start afresh. Later runs add the recordings that are left.
            _fill(draft, None, recordings, read)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _fill(draft: Path, original: Path | None, recordings: Sequence[Path], read: _Summarise) -> None:
    draft.unlink(missing_ok=True)
    os.close(open_private(draft))
    if original:
        shutil.copyfile(original, draft)
    with contextlib.closing(sqlite3.connect(draft)) as database:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -512;")
        if original is None:
            database.executescript(_FORMAT_1)
        _migrate(database)
        for recording in recordings:
            _insert(database, recording, read)
        _trim(database)
        summary_store.trim(database)
        database.commit()


def _migrate(database: sqlite3.Connection) -> None:
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version == 1:
        summary_store.add_from_passes(database)
        database.executescript(_TO_FORMAT_2)
    elif version != VERSION:
        raise sqlite3.DatabaseError("not a history")


def _insert(database: sqlite3.Connection, folder: Path, read: _Summarise) -> None:
    start = start_of(folder)
    if start is None:
        return
    summary, packer = Summary(folder=str(folder)), summary_store.Packer()
    results = packer.through(read(folder, summary))
    query = "SELECT id FROM runs WHERE started = ? AND pid = ?"
    if known := database.execute(query, (start.time, start.pid)).fetchone():
        # The run's passes are already counted, so only its summary is replaced.
        run = known[0]
        deque(results, maxlen=0)
    else:
        run = _insert_passes(database, folder, start, results)
        environment = json.dumps(summary.environment)
        database.execute("UPDATE runs SET environment = ? WHERE id = ?", (environment, run))
    quiet = ((quiet_s, _key(test)) for test, quiet_s in summary.quiet_s.items())
    database.executemany("UPDATE tests SET quiet_s = max(ifnull(quiet_s, 0), ?) WHERE test = ?", quiet)
    packer.save(database, run, summary)


def _insert_passes(database: sqlite3.Connection, folder: Path, start: ev.RunStart, results: Iterator[Result]) -> int:
    later = database.execute("SELECT id FROM runs WHERE started > ?", (start.time,)).fetchall()
    row = (start.time, start.pid, _storable(str(folder)))
    run = database.execute("INSERT INTO runs (started, pid, folder) VALUES (?, ?, ?)", row).lastrowid or 0
    # A recording that comes late does not displace a test's later pass.
    database.executemany(
        f"INSERT INTO tests (test, run, s1, longest_s) VALUES (?1, {run}, ?2, ?2) ON CONFLICT (test) DO UPDATE"
        f" SET run = {run}, s1 = ?2, s2 = s1, s3 = s2, s4 = s3, s5 = s4, longest_s = max(longest_s, ?2)"
        f" WHERE run NOT IN ({', '.join(str(int(row[0])) for row in later)})",
        ((_key(test), took_s) for test, outcome, took_s in results if outcome == "passed"),
    )
    return run


def _trim(database: sqlite3.Connection) -> None:
    """Forget the tests that have gone longest without a pass, and the oldest runs."""
    surplus = database.execute("SELECT count(*) FROM tests").fetchone()[0] - MAX_TESTS
    if surplus > 0:
        database.execute("DELETE FROM tests WHERE test IN (SELECT test FROM tests ORDER BY run LIMIT ?)", (surplus,))
    database.execute("DELETE FROM runs WHERE id <= (SELECT max(id) FROM runs) - ?", (MAX_RUNS,))
    database.execute("UPDATE runs SET environment = NULL WHERE id NOT IN (SELECT DISTINCT run FROM tests)")


def _key(test: str) -> str:
    key = test if test.isascii() else _storable(test)
    return key if len(key) <= MAX_KEY_CHARACTERS else f"{key[:MAX_KEY_CHARACTERS]}#{zlib.crc32(key.encode()):08x}"


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
