"""What earlier versions wrote must still open. Add a folder for each new format, and never change one.

Each is a real run, with its paths, host and kernel version replaced. format-1 is by the first release, beside a
stand-in GPU, and format-1-summaries by the second.
"""

import contextlib
import json
import re
import sqlite3
from pathlib import Path

import pytest
from made_nights import counts, trends_json

from gputop_tests.cli import main
from gputop_tests.model import codec
from gputop_tests.recording.history import index
from gputop_tests.recording.history.index import History

every_format = pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("format-*")), ids=lambda f: f.name)


def holds(new, old):
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@every_format
def test_every_field_of_every_event_is_read(stored):
    lines = [line for file in stored.glob("recording/*.jsonl") for line in file.read_bytes().splitlines()]
    assert lines
    for line in lines:
        assert holds(json.loads(codec.encode(codec.decode(line))), json.loads(line) | {"v": codec.FORMAT_VERSION}), line


@every_format
def test_a_recording_gives_its_report(stored, capsys):
    assert main(["report", str(stored / "recording")]) == 0
    report = capsys.readouterr().out
    for pattern in (
        r"HANG on \w+: test_it.py::test_hangs",
        r"CRASH on \w+: test_it.py::test_crashes",
        "3 failed, 1 passed",
    ):
        assert re.search(pattern, report)
    assert "damaged" not in report


def restore(stored, folder):
    with contextlib.closing(sqlite3.connect(folder / "history.sqlite")) as database:
        database.executescript((stored / "history.sql").read_text())


@every_format
@pytest.mark.parametrize("migrated", [False, True])
def test_a_history_gives_durations_and_environments(stored, tmp_path, migrated):
    restore(stored, tmp_path)
    if migrated:
        assert index.catch_up(tmp_path) and not index.catch_up(tmp_path)
    with contextlib.closing(History(tmp_path)) as history:
        assert history.needs_migration != migrated
        assert history.times("test_it.py::test_passes").usual_s == pytest.approx(0.5, abs=0.05)
        assert history.times("test_it.py::test_passes").longest_pass_s == (
            pytest.approx(0.5, abs=0.05) if migrated else None
        )
        assert history.last_pass("test_it.py::test_passes").environment["packages"]["pytest"] in ("9.2.0", "8.4.2")


def test_stored_summaries_say_all_that_their_recording_does_before_and_after_migration(tmp_path, capsys):
    stored = Path(__file__).with_name("format-1-summaries")
    restore(stored, tmp_path)
    whole = trends_json(capsys, stored / "recording")
    assert counts(whole)["test_it.py::test_hangs"] == (1, 1, 0, 0, 0)
    before = trends_json(capsys, tmp_path)
    assert before["tests"] == whole["tests"] and before["damaged"] == []
    assert [each["place"] for each in before["places"]] == [each["place"] for each in whole["places"]]
    assert index.catch_up(tmp_path)
    assert trends_json(capsys, tmp_path) == before
