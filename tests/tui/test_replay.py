import time
from dataclasses import replace

import pytest
from harness import MONITOR
from tui_driving import in_loop, viewing
from tui_stories import HEADLINE, HUNG_TEST, T0, hang, story

from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.state import RunState
from gputop_tests.recording.writer import Recorder
from gputop_tests.tui.replay import RecordingFeed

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
