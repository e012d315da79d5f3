"""A recording holds no more of a passing test's output than its runner would have shown."""

import pytest
from made_recordings import hung, ran

from gputop_tests.model import events as ev
from gputop_tests.model.state import RunState
from gputop_tests.recording.reader import Recording
from gputop_tests.recording.writer import Recorder

INCIDENTS = [
    hung("bad")[1],
    ev.Kill(worker="main", test="bad", pids=(1,), reason="test-timeout"),
    ev.Crash(worker="main", pid=1, test="bad", signal=6, summary=""),
]


@pytest.mark.parametrize("incident", INCIDENTS, ids=lambda event: event.type)
def test_only_the_test_with_an_incident_has_its_captured_output_recorded(tmp_path, incident):
    recorder, (start, end) = Recorder(tmp_path, pytest.fail), ran("good")
    for event in (
        *(start, ev.Output(worker="main", text="passing"), end, ev.Output(worker="main", text="read late")),
        *(ev.TestStart(worker="main", test="bad"), ev.Output(worker="main", text="last words")),
        *(ev.Output(worker="gw1", text="a bystander"), ev.Output(worker=None, text="."), incident),
    ):
        recorder.handle(event, RunState())
    recorder.close()
    assert [each.text for each in Recording(tmp_path).read() if isinstance(each, ev.Output)] == [".", "last words"]


def test_a_flood_is_held_within_bounds():
    recorder = Recorder(None, pytest.fail)
    for number in range(1000):
        recorder.handle(ev.Output(worker="main", text=f"{number:10000}"), RunState())
    held = "".join(each.text for each in recorder.captured["main"])
    assert len(held) < 200_000 and held.endswith("999")


def test_first_words_that_are_read_before_the_news_of_their_test_are_kept():
    recorder = Recorder(None, pytest.fail)
    for event in (
        ev.Output(time=1, worker="main", text="of the test before"),
        ev.Output(time=4, worker="main", text="first words"),
        ev.TestEnd(time=2, worker="main", test="good", outcome="passed", duration_s=1),
        ev.TestStart(time=3, worker="main", test="bad"),
    ):
        recorder.handle(event, RunState())
    assert [each.text for each in recorder.captured["main"]] == ["first words"]
