"""nights-0.1.0 is seven real runs by that version, each with its own --out, and the history that they left.

Their paths, host and kernel version are replaced.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from made_nights import DAY_S, FIRST_NIGHT, Night, counts, trends_json

from gputop_tests.model.stacks import Frame
from gputop_tests.recording import home
from gputop_tests.recording.history import index, precedent

STORED = Path(__file__).with_name("nights-0.1.0")
IN_FULL = {
    "test_it.py::test_hangs": (7, 3, 0, 0, 0),
    "test_it.py::test_crashes": (7, 0, 1, 0, 0),
    "test_it.py::test_fails": (7, 0, 0, 0, 2),
    "test_it.py::test_sound": (7, 0, 0, 0, 0),
}


@pytest.fixture
def cache(tmp_path):
    """The history, which says that its recordings are in nights/ beside it."""
    (tmp_path / ".gputop").mkdir()
    with closing(sqlite3.connect(tmp_path / ".gputop" / home.HISTORY)) as database:
        database.executescript((STORED / "history.sql").read_text().replace("/src/", f"{tmp_path}/"))
    return tmp_path / ".gputop"


def test_the_recordings_count_in_full_and_once_beside_their_history(cache, capsys):
    before = (cache / home.HISTORY).read_bytes()
    for folders in ([STORED], [cache, STORED]):
        found = trends_json(capsys, *folders)
        assert (found["runs"], found["passes_only_runs"], found["damaged"], counts(found)) == (7, 0, [], IN_FULL)
    assert (cache / home.HISTORY).read_bytes() == before


def test_the_next_run_takes_in_the_recordings_that_the_history_names(cache, capsys):
    shutil.copytree(STORED, cache.parent / "nights")
    assert counts(trends_json(capsys, cache)) == IN_FULL
    assert index.catch_up(cache) and not index.catch_up(cache)
    shutil.rmtree(cache.parent / "nights")
    assert counts(trends_json(capsys, cache)) == IN_FULL
    place = Frame("test_hangs", "test_it.py", 11, source="if NIGHT in (2, 3, 5): threading.Event().wait()")
    with closing(index.History(cache)) as known:
        assert (
            precedent.sentence(known, "test_it.py::test_hangs", place) == "This test hung here in 3 of the last 7 runs."
        )
        assert known.times("test_it.py::test_hangs").usual_s == 0.0013


def test_large_recordings_are_taken_in_before_pruning_reaches_them(cache, capsys, monkeypatch):
    monkeypatch.setattr(index, "_CATCH_UP_BYTES", 1)
    shutil.copytree(STORED, cache.parent / "nights")
    for night in "1234567":
        assert index.catch_up(cache)
        shutil.rmtree(cache.parent / "nights" / night)
    assert counts(trends_json(capsys, cache)) == IN_FULL


def test_without_recordings_every_run_and_pass_that_it_kept_outlasts_later_runs(cache, capsys):
    found = trends_json(capsys, cache)
    assert (found["runs"], found["passes_only_runs"]) == (7, 7)
    assert sorted(row["runs"] for row in found["tests"]) == [4, 5, 5, 5]
    for number in range(6):
        night = Night((1.8e9 - FIRST_NIGHT) / DAY_S + number).ran("test_it.py::test_sound")
        index.add(cache, [night.write(cache.parent / str(number))])
    found = trends_json(capsys, cache)
    assert (found["runs"], counts(found)["test_it.py::test_sound"][0]) == (13, 11)
    with closing(sqlite3.connect(cache / home.HISTORY)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (index.VERSION,)
