import os
import sqlite3
import threading
from contextlib import closing

import pytest
from harness import PATIENCE_S
from hypothesis import given, settings
from hypothesis import strategies as st
from made_nights import Night, write_all
from made_recordings import ran, write

from gputop_tests.model import events as ev
from gputop_tests.model.state import RunState
from gputop_tests.recording import home
from gputop_tests.recording.history import index
from gputop_tests.recording.history.index import History
from gputop_tests.recording.history.summary import LiveSummary
from gputop_tests.recording.reader import Recording


def usual_s(folder, test):
    with closing(History(folder)) as known:
        return known.times(test).usual_s


def test_usual_is_the_median_of_the_last_five_passes_each_counted_once(tmp_path):
    for number, duration_s in enumerate([100, 100, 100, 3, 4, 90, 5, 2]):
        write(tmp_path / str(number), ran("t", duration_s), packages={"x": str(number)})
        assert index.catch_up(tmp_path)
    write(tmp_path / "failed", ran("t", 500, "failed"), packages={"x": "broken"})
    assert index.catch_up(tmp_path) and not index.catch_up(tmp_path)
    with closing(History(tmp_path)) as known:
        assert known.times("t").usual_s == 4
        assert known.last_pass("t").environment == {"packages": {"x": "7"}}
        assert known.times("other").usual_s is known.last_pass("other") is None


def test_ranks_give_one_pass_and_only_if_all_of_them_passed(tmp_path):
    night = Night(0).end("a", "passed", "rank0", "rank1", "rank2", took_s=9).end("b", "passed", "rank0")
    night.end("b", "failed", "rank1").end("c", "passed", "rank0").start("c", "rank1").crash("c", "rank1")
    index.add(tmp_path, write_all(tmp_path, [night, Night(1).ran("a", 2), Night(2).ran("a", 2)]))
    assert [usual_s(tmp_path, test) for test in "abc"] == [2, None, None]


def test_the_longest_pass_and_quiet_time_outlast_later_runs_and_come_only_from_passes(tmp_path):
    def ended(night, test, outcome, took_s, quiet_s, worker="main"):
        return night.add(ev.TestEnd(worker=worker, test=test, outcome=outcome, duration_s=took_s, quiet_s=quiet_s))

    first = ended(ended(Night(0), "t", "passed", 90.0, 80.0), "job", "passed", 50.0, 40.0, "rank0")
    nights = [ended(first, "job", "passed", 51.0, None, "rank1"), ended(Night(1), "t", "failed", 900.0, 800.0)]
    nights += [ended(Night(n), "t", "passed", 40.0, 35.0).ran("brisk", 2) for n in range(2, 9)]
    for recording in write_all(tmp_path, nights):
        index.add(tmp_path / "home", [recording])
    with closing(History(tmp_path / "home")) as known:
        found = {
            test: (known.times(test).longest_pass_s, known.times(test).longest_quiet_s)
            for test in ("t", "job", "brisk", "new")
        }
    assert found == {"t": (90, 80), "job": (51, 40), "brisk": (2, None), "new": (None, None)}


def test_a_run_that_is_still_going_is_left_for_later(tmp_path):
    held = home.hold(write(tmp_path / "going", ran("t")), disposable=False)
    assert not index.catch_up(tmp_path)
    os.close(held)
    assert index.catch_up(tmp_path)


def test_a_recording_that_comes_late_does_not_become_the_last_pass(tmp_path):
    old = write(tmp_path / "old", ran("t", 9), ran("only-then", 9), packages={"x": "1"})
    index.add(tmp_path / "home", [write(tmp_path / "new", ran("t", 1), packages={"x": "2"})])
    index.add(tmp_path / "home", [old])
    with closing(History(tmp_path / "home")) as known:
        assert known.last_pass("t").environment == {"packages": {"x": "2"}}
        assert (known.times("t").usual_s, known.times("only-then").usual_s) == (1, 9)


def test_runs_that_end_together_are_all_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_LOCK_PATIENCE_S", PATIENCE_S)
    recordings = [write(tmp_path / "elsewhere" / str(n), ran(f"t{n}", n)) for n in range(4)]
    threads = [threading.Thread(target=index.add, args=(tmp_path / "home", [each])) for each in recordings]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [usual_s(tmp_path / "home", f"t{n}") for n in range(4)] == [0, 1, 2, 3]


def test_it_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "MAX_TESTS", 3)
    monkeypatch.setattr(index, "MAX_RUNS", 4)
    for number in range(8):
        write(tmp_path / str(number), ran(f"t{number}"))
        index.catch_up(tmp_path)
    assert [n for n in range(8) if usual_s(tmp_path, f"t{n}")] == [5, 6, 7]
    with closing(sqlite3.connect(tmp_path / home.HISTORY)) as database:
        assert database.execute("SELECT count(*) FROM runs").fetchone() == (4,)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:5000], lambda data: b"junk" * 999])
def test_a_damaged_file_knows_nothing_and_is_rebuilt(tmp_path, damage):
    write(tmp_path / "run", ran("t", 2))
    index.catch_up(tmp_path)
    path = tmp_path / home.HISTORY
    path.write_bytes(damage(path.read_bytes()))
    assert usual_s(tmp_path, "t") is None
    index.catch_up(tmp_path)
    assert usual_s(tmp_path, "t") == 2


def test_a_newer_versions_file_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / home.HISTORY)) as database:
        database.execute(f"PRAGMA user_version = {index.VERSION + 1}")
    before = (tmp_path / home.HISTORY).read_bytes()
    assert not index.add(tmp_path, [write(tmp_path / "run", ran("t"))])
    assert (tmp_path / home.HISTORY).read_bytes() == before


@settings(max_examples=40)
@given(st.text(st.characters(), max_size=400), st.integers(0, 16_000), st.binary(min_size=1, max_size=8))
def test_any_id_is_stored_and_any_damage_is_survived(tmp_path_factory, test, offset, junk):
    folder = tmp_path_factory.mktemp("home")
    index.add(folder, [write(folder / "run", ran(test, 2), ran(f"{test}x", 3))])
    assert usual_s(folder, test) == 2
    with open(folder / home.HISTORY, "r+b") as file:
        file.seek(offset)
        file.write(junk)
    with closing(History(folder)) as known:
        assert known.times(test).usual_s is None or known.times(test).usual_s >= 0
        known.last_pass(test)
    index.add(folder, [write(folder / "later", ran(test, 2))])


def test_pruning_takes_only_old_finished_folders_that_we_named(tmp_path):
    folders = [write(tmp_path / f"20260101-0000{n:02}-1", ran("t")) for n in range(home.KEPT_RECORDINGS + 6)]
    going = home.hold(folders[0], disposable=True)
    for folder in folders[1:]:
        os.close(home.hold(folder, disposable=True))
    os.close(home.hold(folders[1], disposable=False))
    write(folders[2] / "given-to-out")
    folders[3].rename(tmp_path / "0-keep-this")
    (tmp_path / "0-link").symlink_to(folders[-1])
    home.prune(tmp_path)
    os.close(going)
    assert [folder.exists() for folder in folders[:7]] == [True, True, True, False, False, False, True]
    assert (tmp_path / "0-keep-this/events.jsonl").exists() and (tmp_path / "0-link/events.jsonl").exists()


def test_pruning_by_size_keeps_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(home, "KEPT_BYTES", 10)
    for name in "123":
        os.close(home.hold(write(tmp_path / name), disposable=True))
    home.prune(tmp_path)
    assert os.listdir(tmp_path) == ["3"]


def test_a_run_that_is_summarised_as_it_goes_is_stored_like_its_recording(tmp_path):
    night = Night(0, torch="2.1").ran("on a GPU", 40, gpus=(1,), busy_pct=0).hung("stuck")
    for number in range(2500):
        night.ran(f"t{number}", 0.0123)
    recording, state = (
        night.ran("bad", 1, "failed").start("crashes").crash("crashes").write(tmp_path / "run"),
        RunState(),
    )
    live = LiveSummary(state)
    for event in Recording(recording).read():
        state.apply(event)

    def stored(folder, *summariser):
        assert index.add(folder, [recording], *summariser)
        with closing(History(folder)) as known:
            return known.summaries(), known.results(1), known.times("t7").usual_s

    summaries, results, usual = as_it_went = stored(tmp_path / "live", live.summarise)
    assert as_it_went == stored(tmp_path / "read")
    assert (len(summaries[0][1].losses), list(summaries[0][1].held), len(results), usual) == (
        2,
        ["on a GPU"],
        2504,
        0.0123,
    )
