"""The keys that act on a run."""

from dataclasses import replace

import pytest
from textual.color import Color
from tui_driving import ListFeed, in_loop, viewing
from tui_stories import HEADLINE, HUNG_TEST, STACKS, T0, hang, story

from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command
from gputop_tests.widgets.palette import DARK

NOW = T0 + 170


def running_test(viewer, worker):
    return viewer.app.runs[0].view.state.workers[worker].running.test


@in_loop
async def test_a_new_hang_turns_its_row_red_takes_the_selection_and_is_killed_at_once():
    *before, verdict = story(hung=True)
    feed = ListFeed(before)
    async with viewing(feed) as viewer:
        assert "likely hang" not in viewer.text
        feed.events.append(verdict)
        await viewer.settle()
        assert viewer.style_of(f"likely hang: {HEADLINE}").color == Color.parse(DARK.error).rich_color
        assert feed.sent("focus") == [Command("focus", "gw0"), Command("focus", "gw1")]
        await viewer.press("k")
        assert feed.sent("kill") == [Command("kill", "gw1", HUNG_TEST)]


@in_loop
async def test_killing_a_healthy_worker_asks_and_names_the_test_that_was_shown():
    feed = ListFeed(story(seconds=20))
    async with viewing(feed) as viewer:
        test = running_test(viewer, "gw0")
        await viewer.press("k")
        assert all(words in viewer.text for words in ("Kill gw0?", test, "pid 4100", "replaces it."))
        await viewer.press("k", "enter", "n")
        assert not feed.sent("kill")
        await viewer.press("k")
        feed.events.append(ev.TestStart(time=NOW, worker="gw0", test="another"))
        await viewer.settle()
        await viewer.press("y")
        assert feed.sent("kill") == [Command("kill", "gw0", test)]


@pytest.mark.parametrize("case", ["attached", "suspect"])
@in_loop
async def test_only_a_hang_in_our_own_run_is_killed_without_asking(case):
    *events, verdict = story(hung=True, mode="attach" if case == "attached" else "run")
    if case == "suspect":
        verdict = ev.Suspect(**{name: value for name, value in vars(verdict).items() if name != "confidence"})
    feed = ListFeed([*events, verdict])
    async with viewing(feed) as viewer:
        await viewer.press("k")
        assert "Kill gw1?" in viewer.text
        assert not feed.sent("kill")


@in_loop
async def test_a_double_press_does_not_kill_the_next_hung_worker(monkeypatch):
    monkeypatch.setattr("gputop_tests.tui.run_screen._DOUBLE_PRESS_S", 600)
    feed = ListFeed([*story(hung=True), hang(NOW + 1, worker="gw2", id=2)])
    async with viewing(feed) as viewer:
        await viewer.press("k")
        feed.events += [
            ev.Kill(time=NOW + 2, worker="gw1", test=HUNG_TEST, pids=(4101,), reason="user"),
            ev.WorkerEnd(time=NOW + 2, worker="gw1"),
        ]
        await viewer.settle()
        await viewer.press("k")
        assert "Kill gw2?" in viewer.text
        assert [command.worker for command in feed.sent("kill")] == ["gw1"]


@in_loop
async def test_d_shows_the_stacks_and_where_they_were_saved():
    feed = ListFeed(story(seconds=20))
    async with viewing(feed, size=(80, 24)) as viewer:
        await viewer.press("down", "d")
        assert feed.sent("dump") == [Command("dump", "gw1")]
        about = {"worker": "gw1", "pid": 4101, "test": running_test(viewer, "gw1"), "phase": "call"}
        feed.events.append(ev.Dump(time=NOW, reason="verdict", summary="", stacks=STACKS, **about))
        await viewer.settle()
        assert "dumping" in viewer.text
        feed.events.append(ev.Dump(time=NOW, reason="user", summary="", evidence="e/1.txt", stacks=STACKS, **about))
        await viewer.settle()
        assert all(words in viewer.text for words in (".gputop/run/e/1.txt", "_runtime.so", "fence.wait()"))
        assert "dumping" not in viewer.text


@pytest.mark.parametrize(
    ("case", "allowed"), [("readonly", ["dump"]), ("cannot act", []), ("stale", []), ("finished", [])]
)
@in_loop
async def test_keys_that_cannot_work_are_hidden_and_dead(case, allowed):
    extra = {"stale": [ev.Link(connected=False)], "finished": [ev.RunEnd(time=NOW, exit_code=1)]}.get(case, [])
    feed = ListFeed(story(hung=True, readonly=case == "readonly") + extra, can_act=case != "cannot act")
    async with viewing(feed) as viewer:
        assert [word for word in ("dump", "kill") if word in viewer.text] == allowed
        await viewer.press("k", "y", "d")
        assert [command.action for command in feed.sent("dump", "kill")] == allowed


@pytest.mark.parametrize(("answer", "interrupts", "closes"), [("s", 1, True), ("l", 0, True), ("escape", 0, False)])
@in_loop
async def test_quitting_our_own_run_asks(answer, interrupts, closes):
    feed = ListFeed(story(seconds=5))
    async with viewing(feed, owns_run=True) as viewer:
        await viewer.press("q")
        assert "still going" in viewer.text
        await viewer.press(answer)
        assert (len(feed.sent("interrupt")), viewer.closed) == (interrupts, closes)


@pytest.mark.parametrize("owns_run", [True, False])
@in_loop
async def test_only_our_own_run_closes_the_app_when_it_ends(owns_run):
    feed = ListFeed(story(seconds=5))
    async with viewing(feed, owns_run=owns_run) as viewer:
        feed.events.append(ev.RunEnd(time=NOW, exit_code=0))
        await viewer.settle()
        assert viewer.closed == owns_run


@in_loop
async def test_leaving_an_attached_run_touches_nothing():
    feed = ListFeed(story(hung=True, mode="attach"))
    async with viewing(feed) as viewer:
        await viewer.press("q")
        assert viewer.closed
        assert feed.commands == feed.sent("focus")


@in_loop
async def test_typing_to_a_debugger():
    at_prompt = ev.Sample(time=NOW, workers=(ev.WorkerSample("gw2", "debugger", "call"),))
    feed = ListFeed([*story(seconds=5), at_prompt, ev.Output(time=NOW, worker=None, text="\r\n(Pdb) ")])
    async with viewing(feed, owns_run=True) as viewer:
        await viewer.press(":", *"p kd", "enter", "q", "enter")
        assert "(Pdb)" in viewer.text
        assert [command.text for command in feed.commands if command.action != "focus"] == ["p kd\n", "q\n"]


@in_loop
async def test_the_mouse_selects_and_acts():
    feed = ListFeed(story(hung=True))
    async with viewing(feed) as viewer:
        await viewer.click("gw3")
        assert feed.sent("focus")[-1].worker == "gw3"
        await viewer.click("select it")
        await viewer.click("kill")
        assert feed.sent("kill") == [Command("kill", "gw1", HUNG_TEST)]
        await viewer.click("Failures")
        assert "assert 0.02 < 0.001" in viewer.text


@in_loop
async def test_the_command_palette_runs_a_key_s_action():
    feed = ListFeed(story(hung=True))
    async with viewing(feed) as viewer:
        await viewer.press("ctrl+p", *"dump the")
        await viewer.until(lambda: "Dump the worker" in viewer.text and "Kill the" not in viewer.text)
        await viewer.press("enter")
        await viewer.until(lambda: feed.sent("dump"))
        assert feed.sent("dump", "kill") == [Command("dump", "gw1")]


@in_loop
async def test_runs_are_listed_worst_first_and_keys_go_to_the_open_one():
    fine, stuck, feeds = ListFeed(story(seconds=5), "alpha"), ListFeed(story(hung=True), "beta"), []
    async with viewing(listed=feeds, waiting="Start a run.") as viewer:
        assert "Start a run." in viewer.text
        feeds.append(fine)
        await viewer.settle()
        assert "HEALTHY" in viewer.text
        feeds.append(stuck)
        await viewer.settle()
        assert "+1: likely hang" in viewer.text
        await viewer.press("escape")
        assert viewer.text.index("beta") < viewer.text.index("alpha")
        await viewer.press("enter", "k")
        assert (len(stuck.sent("kill")), len(fine.sent("kill"))) == (1, 0)


@in_loop
async def test_a_dropped_link_is_stale_and_a_retold_run_is_not_counted_twice():
    events = story(seconds=20)
    feed = ListFeed(events)
    async with viewing(feed) as viewer:
        before = viewer.text
        feed.events.append(ev.Link(connected=False, detail="Broken pipe"))
        await viewer.settle()
        assert "STALE" in viewer.text
        assert "Broken pipe" in viewer.text
        feed.events += [ev.Link(connected=True), *map(replace, events)]
        await viewer.settle()
        assert viewer.text == before


@in_loop
async def test_each_step_of_an_ending_is_shown_and_an_interrupt_is_not_called_a_kill():
    feed, about = ListFeed(story(hung=True)), {"time": NOW, "worker": "gw1", "test": HUNG_TEST}
    async with viewing(feed) as viewer:
        for step, words in (("interrupt", "It is being interrupted"), ("teardown", "is tearing down")):
            feed.events.append(ev.Ending(step=step, **about))
            await viewer.settle()
            assert words in viewer.text
        feed.events.append(ev.Kill(pids=(), reason="user", how="interrupt", **about))
        feed.events.append(ev.TestEnd(outcome="failed", duration_s=70, **about))
        await viewer.settle()
        assert "tearing down" not in viewer.text
        feed.events.append(ev.Ending(step="retire", why="a thread is stuck", **about))
        await viewer.press("6")
        assert "interrupted" in viewer.text and "retired" in viewer.text and "killed" not in viewer.text.lower()


@in_loop
async def test_the_selected_test_says_why_it_counts_as_working_and_a_slow_one_is_listed():
    events, reason = story(seconds=20), "It counts as working because it uses the CPU."
    next(each for each in reversed(events) if isinstance(each, ev.Sample)).workers[0].reason = reason
    about = {"worker": "gw0", "pid": 4100, "test": "test_soak", "phase": "call", "usual_s": None}
    events.append(ev.Slow(time=T0 + 20, running_s=600, summary="It has run for 10 min.", **about))
    async with viewing(ListFeed(events)) as viewer:
        assert reason in viewer.text and "Nothing is stuck" not in viewer.text
        await viewer.press("3")
        assert "There is no verdict" not in viewer.text and "It counts as working" in viewer.text
        await viewer.press("6")
        assert "● slow" in viewer.text and "It has run for 10 min." in viewer.text
