import time
from collections import Counter
from dataclasses import replace

import pytest
from harness import MONITOR
from hypothesis import example, given
from hypothesis import strategies as st
from tui_driving import in_loop, viewing
from tui_stories import HEADLINE, HUNG_TEST, T0, hang, story

from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.state import RunState
from gputop_tests.recording.skim import Skim
from gputop_tests.recording.writer import Recorder
from gputop_tests.tui.replay import RecordingFeed, Replay

NOW = T0 + 170
ENDING = [
    ev.Kill(time=NOW + 5, worker="gw1", test=HUNG_TEST, pids=(4101,), reason="user"),
    ev.WorkerEnd(time=NOW + 5, worker="gw1"),
    hang(NOW + 50, worker="gw3", id=2, test="tests/test_b.py::test_second", headline="the second one", quiet_s=9),
    ev.Cleared(time=NOW + 55, id=2),
    ev.RunEnd(time=NOW + 60, exit_code=1),
]


def record(folder, events):
    recorder, state = Recorder(folder, pytest.fail), RunState()
    for event in events:
        state.apply(event)
        recorder.handle(event, state)
    recorder.close()
    return RecordingFeed(folder)


@in_loop
async def test_it_opens_at_the_end_and_jumps_to_each_incident(tmp_path):
    async with viewing(record(tmp_path, story(hung=True) + ENDING)) as viewer:
        assert "exit code 1" in viewer.text
        assert HUNG_TEST in viewer.text
        await viewer.press("i")
        assert f"likely hang: {HEADLINE}" in viewer.text
        assert "step 3/4" in viewer.text
        assert "kill" not in viewer.footer
        await viewer.press("i")
        assert "likely hang: the second one" in viewer.text
        await viewer.press("I", "enter")
        assert "fence.wait()" in viewer.text


@in_loop
async def test_seeking_back_shows_the_same_as_seeking_forward_and_playing_moves_on(tmp_path):
    async with viewing(record(tmp_path, story(hung=True) + ENDING)) as viewer:
        await viewer.press("g", "}", "}")
        forwards = viewer.text
        assert "0:46 / 3:50" in forwards
        await viewer.press("}", "{")
        assert viewer.text == forwards
        await viewer.press("space", ">", ">", ">")
        await viewer.until(lambda: "3:50 / 3:50" in viewer.text)


@in_loop
async def test_a_growing_recording_is_followed(tmp_path):
    shift = time.time() - NOW
    *events, verdict = [replace(event, time=event.time + shift) for event in story(hung=True)]
    async with viewing(record(tmp_path, events)) as viewer:
        with (tmp_path / "events.jsonl").open("ab") as file:
            file.write(codec.encode(replace(verdict, time=time.time())))
        await viewer.until(lambda: f"likely hang: {HEADLINE}" in viewer.text)
        assert "● live" in viewer.text


@in_loop
async def test_a_damaged_recording_opens_as_far_as_it_is_whole_and_says_so(tmp_path):
    feed = record(tmp_path, story(seconds=40))
    lines = (tmp_path / "events.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "events.jsonl").write_bytes(b"".join([b"\0\xff{\n", *lines[1:-1], lines[-1][:20]]))
    async with viewing(feed) as viewer:
        assert "1 line could not be read and it stops in the middle of a line" in viewer.text
        assert "CUT SHORT" in viewer.text
        assert "passed" in viewer.text


test_events = st.tuples(
    st.sampled_from(["gw0", "gw1", 'odd"name']),
    st.sampled_from(["t", 'x","outcome":"passed']),
    st.sampled_from(["start", "start", "passed", "passed", "skipped", "failed", "notice"]),
)


@given(st.lists(test_events, max_size=30))
@example(steps=[("", "", "notice"), ("gw0", "t", "start"), ("gw0", "t", "passed")])
@example(steps=[("gw0", "t", "start"), ("gw0", "t", "start"), ("gw0", "t", "passed")])
@example(steps=[("gw0", 'with "quotes"', "start"), ("gw0", "t", "start"), ("gw0", "t", "passed")])
def test_a_skim_gives_the_same_state_as_the_whole_at_each_event_that_it_keeps(tmp_path_factory, steps):
    events = [
        ev.Notice(time=at, kind="k", summary="s")
        if what == "notice"
        else ev.TestStart(time=at, worker=worker, test=test)
        if what == "start"
        else ev.TestEnd(time=at, worker=worker, test=test, outcome=what, duration_s=0.5)
        for at, (worker, test, what) in enumerate([*steps, ("", "", "notice")])
    ]
    skim = Skim(record(tmp_path_factory.mktemp("skim"), events).recording.folder)

    def seen(events, left_out):
        state = RunState()
        for event in events:
            state.apply(event)
        return state.outcomes + left_out, {name: each.running for name, each in state.workers.items() if each.running}

    for count, event in enumerate(skim.events, 1):
        if isinstance(event, ev.Notice):
            whole = seen(events[: events.index(event) + 1], Counter())
            assert seen(skim.events[:count], skim.left_out(0, count)) == whole
    assert skim.events[-1] == events[-1]


def test_a_long_recording_shows_its_totals_and_its_hang_before_its_tests_are_decoded(tmp_path):
    replay = Replay(record(tmp_path, story(seconds=3000, hung=True, every_s=10)))
    replay.seek_share(1)
    early = replay.view.state
    assert len(Skim(tmp_path).events) < early.finished_tests / 2
    while replay.is_behind:
        replay.pump()
    assert replay.view.state is not early
    assert (early.outcomes, early.incidents) == (replay.view.state.outcomes, replay.view.state.incidents)


@in_loop
async def test_an_empty_recording(tmp_path):
    async with viewing(record(tmp_path, [])) as viewer:
        await viewer.press("space", "]", "i", "g", *"234561")
        assert "holds no run" in viewer.text


def test_bad_usage_is_explained(project):
    missing = project.call([*MONITOR, "replay", "nowhere"])
    assert (missing.returncode, "is not a recording" in missing.stderr) == (2, True)
    record(project.folder / "out", story(seconds=2))
    piped = project.call([*MONITOR, "replay", "out"])
    assert (piped.returncode, "gputop-tests report" in piped.stderr) == (2, True)
