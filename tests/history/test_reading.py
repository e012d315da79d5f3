import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.recording.reader import Recording

START = ev.TestStart(time=1.5, worker="gw0", test="t.py::a[b]")
END = ev.TestEnd(time=2.5, worker="gw0", test="t.py::a[b]", outcome="passed", duration_s=1.0)
texts, seconds = st.text(max_size=4) | st.just("t"), st.floats(-1e12, 1e12) | st.just(0.25)
common = {"time": seconds, "worker": texts, "test": texts}


@pytest.mark.parametrize("event", [START, END])
def test_the_usual_lines_take_the_quick_way(event):
    assert codec.TEST_LINE.match(codec.encode(event))[8]


@given(
    st.builds(ev.TestStart, **common, usual_s=st.none() | seconds)
    | st.builds(ev.TestEnd, **common, outcome=texts, duration_s=seconds, detail=st.none() | texts)
)
def test_the_quick_way_reads_what_the_general_one_does(event):
    line = codec.encode(event)
    assert codec.decode(line) == codec.decode(line.decode()) == event


def test_a_last_line_that_has_only_lost_its_newline_is_read_once(tmp_path):
    (tmp_path / "events.jsonl").write_bytes(codec.encode(START) + codec.encode(END).rstrip())
    recording = Recording(tmp_path)
    assert list(recording.read()) == [START, END] and not recording.torn
    with open(tmp_path / "events.jsonl", "ab") as file:
        file.write(b"\n")
    assert list(recording.read()) == [] and not recording.damaged_lines
