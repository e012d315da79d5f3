"""A verdict's words, as time passes and as room runs out."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from tui_driving import ListFeed, in_loop, viewing
from tui_stories import HUNG_TEST, T0, gpus_at, hang, story

from gputop_tests.diagnosis.verdict import diagnose
from gputop_tests.model import events as ev
from gputop_tests.model.text import duration
from gputop_tests.recording import saved_cases
from gputop_tests.widgets.verdict_text import after, gist

CASES = sorted((Path(__file__).parents[1] / "diagnosis/cases").glob("*.json"))
WAIT = "test_export[bf16] at tests/test_flux.py:41 is in a futex wait with no timeout, inside Queue.get (queue.py)."
DEATH = "Thread 'loader' died of FileNotFoundError: no shard 3 in the index (data/loader.py:17)."
STANDSTILL = "No progress for 62 s, GPU 0 at 0% with 2.0 GiB held."


def later(quiet_s, load=0):
    sample = ev.WorkerSample("gw1", "hang", "call", HUNG_TEST, quiet_s, quiet_s, 60)
    return ev.Sample(time=T0 + 108 + quiet_s, workers=(sample,), gpus=gpus_at(2, lambda n: load))


def test_the_engines_own_wording_is_recognised():
    assert CASES
    for path in CASES:
        case = saved_cases.load(path)
        found = diagnose(case)
        verdict = hang(T0, test=case.test, summary=found.summary, headline=found.headline, facts=found.facts)
        now = after(verdict, 4000)
        assert "for 1 h 07 min" in now.headline and "progress for 1 h 07 min" in now.summary, path
        assert f"for {duration(case.quiet_s)}" not in " ".join([now.headline, now.summary, *now.facts]), path
        assert not case.test or not gist(now, 1000).startswith(case.test.partition("::")[2]), path


@in_loop
async def test_the_row_the_banner_and_the_diagnosis_keep_counting():
    *events, verdict = story(hung=True, every_s=10)
    feed = ListFeed([*events, replace(verdict, summary=f"{WAIT} {STANDSTILL}"), later(95)])
    async with viewing(feed) as viewer:
        assert all(words in viewer.text for words in ("futex wait for 95 s", "No progress for 95 s"))
        await viewer.press("3")
        assert re.search(r"95[\s│┃]+s, ", viewer.text) and "read 33 s ago" in viewer.text
        assert "62 s" not in viewer.text
        feed.events.append(ev.Kill(time=T0 + 208, worker="gw1", test=HUNG_TEST, pids=(4101,), reason="user"))
        await viewer.press("1")
        assert "killed (futex wait for 100 s" in viewer.text


@pytest.mark.parametrize(("load", "words"), [(4, "GPU 0 at 0% with 2.0 GiB held"), (80, "GPU 0 now at 80%")])
@in_loop
async def test_a_suspects_gpu_load_is_current(load, words):
    *events, verdict = story(hung=True, every_s=10)
    fields = {name: value for name, value in vars(verdict).items() if name != "confidence"}
    suspect = ev.Suspect(**fields | {"summary": f"{WAIT} {STANDSTILL}"})
    async with viewing(ListFeed([*events, suspect, later(95, load)]), size=(180, 36)) as viewer:
        assert viewer.text.count(f"for 95 s, {words}") == 2


HOLDER = "waits for the lock on /var/cache/kernels/build.lock, held by pid 31218 (python) outside this worker."


@pytest.mark.parametrize(
    ("summary", "cause"),
    [
        (f"{WAIT} {DEATH}", "Thread 'loader' died of FileNotFoundError: no shard 3 in the index (loader.py:17)."),
        (f"test_export[bf16] at tests/test_flux.py:41 {HOLDER} {DEATH}", f"It {HOLDER}"),
        (f"The setup of test_export[bf16] at conftest.py:9 {HOLDER}", f"The setup {HOLDER}"),
    ],
)
@in_loop
async def test_a_small_banner_gives_the_cause_whole(summary, cause):
    *events, verdict = story(hung=True, every_s=10)
    async with viewing(
        ListFeed([*events, replace(verdict, summary=f"{summary} {STANDSTILL}")]), size=(80, 24)
    ) as viewer:
        banner = " ".join(" ".join(viewer.text.splitlines()[2:5]).split())
        assert cause in banner
        assert banner.count("test_export") == 1
