"""The ranks of a job."""

import re

import pytest
from textual.color import Color
from tui_driving import ListFeed, in_loop, viewing
from tui_stories import JOB_TEST, NEXT_TEST, T0, job

from gputop_tests.model import events as ev
from gputop_tests.model.ports import Command
from gputop_tests.widgets.palette import DARK


def rows(viewer):
    return [(state, int(rank)) for state, rank in re.findall(r"│ . . (\w+(?: up)?) +rank(\d+) ", viewer.text)]


@in_loop
async def test_ranks_keep_their_order_and_only_the_culprit_is_red():
    feed = ListFeed(job(12, {10: "blocks"}))
    async with viewing(feed, size=(120, 40)) as viewer:
        assert rows(viewer) == [("culprit" if n == 10 else "held up", n) for n in range(12)]
        assert "ranks 0-9 wait for rank 10 in all_reduce" in viewer.text
        red = Color.parse(DARK.error).rich_color
        assert viewer.style_of("rank 10 never reached").color == red != viewer.style_of("ranks 0-9 wait").color
        feed.events.append(ev.Cleared(time=T0 + 80, id=1))
        await viewer.settle()
        assert rows(viewer) == [("waiting", n) for n in range(12)]


@pytest.mark.parametrize(("deed", "moves"), [("fails", []), ("fails", ["down"]), ("dies", [])])
@in_loop
async def test_the_keys_act_on_the_stuck_test_from_any_rank(deed, moves):
    feed = ListFeed(job(64, {47: deed}))
    async with viewing(feed, size=(80, 24)) as viewer:
        assert "▌ ▶ culprit  rank47" in viewer.text
        await viewer.press(*moves, "d")
        assert feed.sent("dump") == [Command("dump", "rank0")]
        assert all(words in viewer.text for words in ("dumping", "▶ culprit rank 47", "60 more are waiting"))
        await viewer.press("k")
        assert all(words in viewer.text for words in ("Kill the whole job?", "64 ranks  ■ hung", JOB_TEST))
        assert NEXT_TEST not in viewer.text
        assert not feed.sent("kill")
        await viewer.press("y")
        assert feed.sent("kill") == [Command("kill", "rank0", JOB_TEST)]


@in_loop
async def test_the_prompt_for_a_rank_without_a_verdict_names_the_whole_job():
    async with viewing(ListFeed(job(4))) as viewer:
        await viewer.press("k")
        assert all(words in viewer.text for words in ("Kill the whole job?", "4 ranks", "not judged hung"))


@in_loop
async def test_no_rank_is_blamed_when_none_stands_out():
    async with viewing(ListFeed(job(4, {}))) as viewer:
        assert rows(viewer) == [("hung", n) for n in range(4)]
        assert "culprit" not in viewer.text
