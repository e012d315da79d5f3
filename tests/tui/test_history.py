"""The reducers and parsers behind the widgets."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tui_stories import OWN_FRAMES, T0, hang

from gputop_tests.model import events as ev
from gputop_tests.model import timeline
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.text import plain
from gputop_tests.tui.filters import alert_sequence
from gputop_tests.widgets.history.run_story import RunStory
from gputop_tests.widgets.history.scrollback import MAX_LINE_CHARS, Scrollback, as_last_drawn
from gputop_tests.widgets.lines import clean, fit, folded, paragraph, width_of
from gputop_tests.widgets.output import styled
from gputop_tests.widgets.palette import DARK, Palette

seeded = settings(max_examples=150)
_PARTS = [
    "\x1b[",
    "\x1b]",
    "\x1b",
    "m",
    ";",
    "38",
    "48",
    "5",
    "2",
    "31",
    "999",
    "\r",
    "\n",
    "\t",
    "\x07",
    "漢",
    " ",
    "é",
]
terminal_text = st.lists(st.sampled_from(_PARTS) | st.text(max_size=4), max_size=40).map("".join)


def ran(history, worker, test, start, seconds, outcome="passed"):
    history.apply(ev.TestStart(time=T0 + start, worker=worker, test=test))
    history.apply(ev.TestEnd(time=T0 + start + seconds, worker=worker, test=test, outcome=outcome, duration_s=seconds))


@seeded
@given(terminal_text, st.integers(1, 9))
def test_output_is_the_same_however_it_is_chunked(text, step):
    buffer = Scrollback(1 << 20)
    for at in range(0, len(text), step):
        buffer.write(text[at : at + step])
    assert "\n".join(buffer.tail(len(buffer))) == text.removesuffix("\n")


@seeded
@given(terminal_text)
def test_any_line_of_output_becomes_its_plain_text_in_known_styles(text):
    raw = text.replace("\n", "").replace("\0", "").replace("\t", "")
    [line] = styled([raw])
    assert "".join(piece for piece, _ in line) == plain(as_last_drawn(raw))
    assert all(Palette(DARK, False).style(words).color for _, words in line[:2])


@seeded
@given(terminal_text, st.integers(8, 30))
def test_text_never_overflows(text, width):
    line = [(clean(text), "")]
    assert width_of([(clean(text, width), "")]) <= width == width_of(fit(line, width))
    assert all(width_of(row) <= width for row in folded(line, width) + paragraph(text, width))


def test_scrollback_is_bounded_by_lines_bytes_and_line_length():
    buffer = Scrollback(50_000)
    for text in ("\n" * 100_000, "x" * 1_000_000 + "end\n", *["\x1b[32m.\x1b[0m"] * 2000, "\n", *["\r50%"] * 2000):
        buffer.write(text)
    *_, long, dots, progress = lines = buffer.tail(len(buffer))
    assert len(lines) < 1000
    assert max(map(len, lines)) <= MAX_LINE_CHARS
    assert (long[-4:], set(plain(dots)), as_last_drawn(progress)) == ("xend", set(". []"), "50%")


def test_a_long_timeline_is_merged_but_keeps_counts_failures_and_the_latest_tests(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_SPANS", 500)
    history = RunStory()
    for number in range(5000):
        ran(history, "gw0", f"t{number}", number, 1, "failed" if number == 70 else "passed")
        history.apply(ev.Sample(time=T0 + number, gpus=(Gpu(0, "", 100 * (number < 2500)), Gpu(1, ""))))
    spans, loads = history.timeline.lanes["gw0"].spans, history.timeline.loads
    assert len(spans) <= 500
    assert sum(span.count for span in spans) == 5000
    assert [span.test for span in spans if span.outcome == "failed"] == ["t70"]
    assert [span.test for span in spans[-20:]] == [f"t{number}" for number in range(4980, 5000)]
    assert len(loads) <= timeline.MAX_LOAD_POINTS
    assert (loads[0].busy_pct, loads[-1].busy_pct) == ({0: 100}, {0: 0})


def test_a_worker_for_each_test_does_not_grow_the_history():
    history = RunStory()
    for number in range(1000):
        history.apply(ev.WorkerStart(time=T0 + number, worker=f"job{number}", pid=number))
        ran(history, f"job{number}", "t", number, 1, "failed" if number == 3 else "passed")
        history.apply(ev.WorkerEnd(time=T0 + number + 1, worker=f"job{number}"))
    assert len(history.workers) == 1
    assert len(history.timeline.lanes) == timeline.MAX_LANES
    assert "job3" in history.timeline.lanes


def test_time_left_counts_only_able_workers_and_knows_a_long_test():
    history = RunStory()
    history.apply(ev.Collected(time=T0, tests=26))
    assert history.time_left_s() is None
    for start in (0, 10):
        for worker in ("gw0", "gw1"):
            ran(history, worker, "t", start, 10)
    assert history.time_left_s() == 22 * 10 / 2
    history.apply(ev.TestStart(time=T0 + 20, worker="gw1", test="stuck"))
    history.apply(hang(T0 + 20))
    assert history.time_left_s() == 21 * 10
    history.apply(ev.TestStart(time=T0 + 20, worker="gw0", test="long", usual_s=900))
    assert history.time_left_s() == 20 * 10 + 900
    history.apply(ev.Sample(time=T0 + 20 + 1000))
    assert history.time_left_s() == 20 * 10 + 50


def test_the_profile_weighs_time_not_samples():
    history = RunStory()
    history.apply(ev.TestStart(time=T0, worker="gw0", test="t"))
    history.apply(ev.Stack(time=T0 + 9, worker="gw0", test="t", frames=OWN_FRAMES))
    for tenth in range(1, 11):
        history.apply(ev.Stack(time=T0 + 9 + tenth / 10, worker="gw0", test="t", frames=OWN_FRAMES[1:]))
    assert list(history.workers["gw0"].profile.values()) == pytest.approx([9, 1])


def test_a_notification_cannot_be_broken_out_of(monkeypatch):
    verdict = hang(T0, test="a;b\x1b\\\x1b]52;c;AAAA\x07\n", headline="stuck")
    monkeypatch.delenv("TMUX", raising=False)
    direct = (
        "\x1b]9;gputop-tests: likely hang: a,b : stuck\x1b\\\x1b]777;notify;gputop-tests: likely hang;a,b : stuck\x1b\\"
    )
    assert alert_sequence(verdict) == direct + "\a"
    monkeypatch.setenv("TMUX", "yes")
    assert alert_sequence(verdict).startswith(
        "\x1bPtmux;\x1b\x1b]9;gputop-tests: likely hang: a,b : stuck\x1b\x1b\\\x1b\\"
    )
