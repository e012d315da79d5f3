"""Finding things, in any terminal."""

import re

import pytest
from textual import events as input_events
from textual.color import Color
from tui_driving import ListFeed, in_loop, viewing
from tui_stories import HUNG_TEST, T0, hang, story

from gputop_tests.model import events as ev
from gputop_tests.model.gpus import Gpu
from gputop_tests.model.stacks import Frame, StackGroup
from gputop_tests.widgets.palette import DARK

NOW = T0 + 170
PAGES = "123456"


def listed_workers(viewer):
    return re.findall(r"(?:working|hung) +(gw\d+)", viewer.text)


@in_loop
async def test_filter_and_sort_keep_the_stuck_worker_first():
    feed = ListFeed(story(24, 2, seconds=64, hung=True))
    async with viewing(feed, size=(120, 50)) as viewer:
        await viewer.press("/", *"gw2", "enter")
        assert listed_workers(viewer) == ["gw2", "gw20", "gw21", "gw22", "gw23"]
        await viewer.press("escape")
        await viewer.click("MEM")
        assert listed_workers(viewer)[:4] == ["gw1", "gw4", "gw9", "gw14"]
        await viewer.press("/", "k", "d", "escape")
        assert not feed.sent("kill", "dump")


@in_loop
async def test_a_key_the_wheel_and_a_double_click_are_answered_without_waiting_for_a_tick(monkeypatch):
    monkeypatch.setattr("gputop_tests.tui.app._POLL_S", 3600)
    async with viewing(ListFeed(story(seconds=5)), size=(80, 24)) as viewer:
        viewer.app.simulate_key("down")
        await viewer.until(lambda: "pid 4101" in viewer.text)
        row = (20, next(y for y, line in enumerate(viewer.text.splitlines()) if "gw3" in line))
        await viewer.pilot._post_mouse_events([input_events.MouseScrollUp], offset=row)
        await viewer.until(lambda: "pid 4100" in viewer.text)
        await viewer.pilot.double_click(offset=row)
        await viewer.until(lambda: "Diagnosis gw3" in viewer.text)


@in_loop
async def test_output_keeps_colours_pauses_under_a_flood_and_searches():
    def printed(text, worker="gw0"):
        return ev.Output(time=NOW, worker=worker, text=text)

    lines = "".join(f"line {number}\r\n" for number in range(300))
    feed = ListFeed([*story(seconds=5), printed(lines + "10%\r90%\r\n\x1b[31mred\r\nstill\x1b[m\r\n")])
    async with viewing(feed) as viewer:
        await viewer.press("o")
        assert viewer.style_of("still").color == Color.parse(DARK.error).rich_color
        assert "90%" in viewer.text
        assert "10%" not in viewer.text
        await viewer.press("f")
        feed.events.append(printed("flood\n" * 100_000))
        await viewer.press("/", *"LINE 4", "enter")
        assert "line 49" in viewer.text
        assert "11 of 11" in viewer.text
        await viewer.press("N")
        assert "line 4\n" in viewer.text.replace("│", "").replace("┃", "").replace("  ", "").replace(" \n", "\n")
        assert "flood" not in viewer.text
        feed.events.append(printed("from the other\n", "gw3"))
        await viewer.press("a")
        assert re.search(r"gw0 +flood.*\n.*gw3 .*\n.*gw3 +from the other", viewer.text)


@in_loop
async def test_the_diagnosis_is_copied_and_saved_without_overwriting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gputop-diagnosis-1.txt").write_text("mine")
    async with viewing(ListFeed(story(hung=True))) as viewer:
        await viewer.press("enter", "c", "s")
        saved = (tmp_path / "gputop-diagnosis-2.txt").read_text(encoding="utf-8")
        assert saved == viewer.app.clipboard
        assert all(words in saved for words in (HUNG_TEST, "GPU 0 is idle", "fence.wait()", "WHERE THE TIME WENT"))
        assert (tmp_path / "gputop-diagnosis-1.txt").read_text() == "mine"


@in_loop
async def test_the_timeline_steps_back_through_tests_and_marks_kernel_messages():
    events = story(hung=True)
    earlier = [event.test for event in events if isinstance(event, ev.TestStart) and event.worker == "gw1"]
    feed = ListFeed([*events, ev.KernelMessage(time=T0 + 50, kind="reset", summary="amdgpu: GPU reset begin!")])
    async with viewing(feed, size=(100, 30)) as viewer:
        await viewer.press("t", "left", "left", "plus", "minus")
        assert earlier[-3] in viewer.text.splitlines()[-3]
        assert "◆ kernel" in viewer.text
        await viewer.press("down")
        assert feed.sent("focus")[-1].worker == "gw2"


@pytest.mark.parametrize("count", [1, 8, 64])
@in_loop
async def test_a_gpu_that_cannot_be_read_is_never_shown_as_idle(count):
    gpus = tuple(Gpu(index, "Unreadable") for index in range(count))
    events = [event for event in story(seconds=3) if not isinstance(event, ev.Sample)]
    sample = ev.WorkerSample("gw0", "working", "call", cpu_pct=55, gpus=(0,))
    async with viewing(ListFeed([*events, ev.Sample(time=NOW, gpus=gpus, workers=(sample,))])) as viewer:
        below_progress = viewer.text.split("\n", 3)[3]
        assert "?" in below_progress.rpartition("╰")[0]
        assert not re.search(r"\b0%|⣀", below_progress)


@in_loop
async def test_no_color(monkeypatch):
    monkeypatch.setattr("tui_driving.ENVIRONMENT", {"NO_COLOR": "1"})
    async with viewing(ListFeed(story(hung=True))) as viewer:
        assert viewer.style_of("likely hang: ").reverse
        for key in (*PAGES, "?"):
            await viewer.press(key)
            styles = [segment.style for strip in viewer.strips for segment in strip if segment.style]
            assert styles
            assert not [style for style in styles if style.color or style.bgcolor]


@in_loop
async def test_a_terminal_without_unicode(monkeypatch):
    monkeypatch.setattr("tui_driving.ENVIRONMENT", {"LC_ALL": "C"})
    async with viewing(ListFeed(story(hung=True))) as viewer:
        for key in PAGES:
            await viewer.press(key)
            assert viewer.text.isascii()
            # Each of our own glyphs has a stand-in.
            assert viewer.text.count("?") == viewer.footer.count("?")


@in_loop
async def test_the_light_theme():
    async with viewing(ListFeed(story(seconds=5))) as viewer:
        dark = viewer.style_of("Workers").bgcolor.triplet
        await viewer.press("T")
        await viewer.until(lambda: viewer.style_of("Workers").bgcolor.triplet != dark)
        assert sum(dark) < 100 < 700 < sum(viewer.style_of("Workers").bgcolor.triplet)


def hostile_story():
    bad = "[bold red]x[/] [@click=app.quit] <b>\x1b]52;c;AAAA\x07\x1bc\x9b2J\u202e\ud800\0\t\n漢字" + "y" * 1_000_000
    frames = (Frame(bad, bad, 1, own=True, source=bad),)
    about = {"test": bad, "summary": bad, "evidence": bad}
    stacks = (StackGroup((bad, bad), frames, bad),)
    gpu = Gpu(0, bad, 10**6, -5, 0, card=bad, fault=bad)
    return [
        ev.RunStart(time=T0, command=(bad, bad), pid=1, host=bad, cwd=bad, out=bad, mode=bad),
        ev.WorkerStart(time=T0, worker=bad, pid=2, on_kill=bad),
        ev.TestEnd(time=T0 + 1, worker=bad, test=bad, outcome="failed", duration_s=1e300, detail=bad),
        ev.TestStart(time=T0 + 1, worker=bad, test=bad, usual_s=-1),
        ev.Output(time=NOW, worker=bad, text=bad),
        ev.Output(time=NOW, worker=None, text=bad, skipped=5),
        ev.Stack(time=NOW, worker=bad, test=bad, frames=frames),
        ev.Sample(time=NOW, workers=(ev.WorkerSample(bad, bad, bad, bad, gpus=(0, 9), wait=bad),), gpus=(gpu,)),
        ev.Environment(time=NOW, facts={bad: {bad: bad}}),
        ev.Notice(time=NOW, kind=bad, summary=bad),
        ev.KernelMessage(time=NOW, kind=bad, summary=bad),
        ev.Crash(time=NOW, worker=bad, pid=3, signal=6, output=bad, place=frames[0], **about),
        hang(NOW, bad, headline=bad, facts=(bad,), chain=(bad, bad), remedy=bad, stacks=stacks, gpus=(gpu,), **about),
    ]


@in_loop
async def test_text_from_the_run_stays_harmless_text():
    feeds = [ListFeed(hostile_story(), "\x1b]0;[b]title\x07"), ListFeed(story(seconds=3))]
    async with viewing(*feeds, size=(200, 50)) as viewer:
        for key in ("home", "enter", *PAGES, "down", "down", "down", "end", "k"):
            await viewer.press(key)
            assert "[bold red]x[/]" in viewer.text
            assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e\ud800]|AAAA", viewer.text)
            assert {sum(segment.cell_length for segment in strip) for strip in viewer.strips} == {200}


@in_loop
async def test_every_page_survives_every_size():
    async with viewing(ListFeed(story(20, 64, seconds=64, hung=True, every_s=8))) as viewer:
        for size in ((1, 1), (13, 5), (30, 10), (60, 16), (110, 34), (300, 90)):
            await viewer.pilot.resize_terminal(*size)
            for page in PAGES:
                await viewer.press(page)
                assert {sum(segment.cell_length for segment in strip) for strip in viewer.strips} == {size[0]}
                assert size[0] < 30 or "LIKELY HANG" in viewer.text


@in_loop
async def test_a_warning_stays_on_screen_until_it_has_been_read():
    feed = ListFeed([*story(seconds=5), ev.Notice(time=T0 + 5, kind="limit", summary="Few descriptors are left.")])
    async with viewing(feed) as viewer:
        await viewer.press("2")
        assert "Few descriptors" in viewer.text
        await viewer.press("6", "1")
        assert "Few descriptors" not in viewer.text
        feed.events.append(ev.Notice(time=NOW, kind="limit", summary="None are left."))
        await viewer.settle()
        assert "None are left." in viewer.text


@pytest.mark.parametrize(("width", "length", "kept"), [(80, 30, "GPU"), (80, 38, "QUIET"), (200, 100, "CPU")])
@in_loop
async def test_a_long_name_gets_its_room_before_the_meters(width, length, kept):
    name = "TestExport::test_".ljust(length, "x")
    events = [*story(every_s=10), ev.TestStart(time=NOW, worker="gw0", test=f"tests/test_flux.py::{name}")]
    async with viewing(ListFeed(events), size=(width, 30)) as viewer:
        lines = viewer.text.splitlines()
        at = next(y for y, line in enumerate(lines) if "STATE" in line)
        assert name in lines[at + 1] and kept in lines[at]
