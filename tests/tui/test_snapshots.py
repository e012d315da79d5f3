"""Each screen's text, on a fixed clock. After a deliberate change, set UPDATE_SNAPSHOTS=1 and read the diff."""

import os
from pathlib import Path

import pytest
from tui_driving import ListFeed, in_loop, viewing
from tui_stories import T0, job, story

from gputop_tests.model import events as ev

SNAPSHOTS = Path(__file__).with_name("snapshots")
NO_GPU = "No GPU was found under /sys. In a container, mount the host's sysfs and name it with --sysfs."
NO_PTRACE = "Cannot read stacks: ptrace was refused. In Docker, add --cap-add SYS_PTRACE. CPU and GPU checks continue."


def hung():
    return [ListFeed(story(hung=True))]


def crowded():
    return [ListFeed(story(192, 64, seconds=64, hung=True, every_s=4, test_s=30))]


def without_gpu():
    return [ListFeed([*story(gpus=0, seconds=30), ev.Notice(time=T0, kind="no-gpu", summary=NO_GPU)])]


def without_permission():
    events = [event for event in story(gpus=1, seconds=30) if not isinstance(event, ev.Stack)]
    return [ListFeed([*events, ev.Notice(time=T0, kind="no-ptrace", summary=NO_PTRACE)])]


def fleet():
    refused = ev.Link(connected=False, detail="ssh: connect to host runner-9 port 22: Connection refused")
    return [
        ListFeed(story(seconds=20), "runner-1"),
        ListFeed([refused], "runner-9"),
        ListFeed(story(hung=True), "runner-7"),
        ListFeed([*story(seconds=9), ev.RunEnd(time=T0 + 9, exit_code=0)], "runner-2"),
    ]


SCREENS = {
    "empty": (list, (80, 24), ""),
    "healthy": (lambda: [ListFeed(story(8, 8, seconds=12))], (120, 36), ""),
    "hang": (hung, (132, 40), ""),
    "hang-80x24": (hung, (80, 24), ""),
    "diagnosis": (hung, (132, 40), "3"),
    "diagnosis-80x24": (hung, (80, 24), "3"),
    "timeline": (hung, (132, 40), "2"),
    "failures": (hung, (80, 24), "5"),
    "events": (hung, (100, 40), "6"),
    "help": (hung, (80, 24), "?"),
    "kill-prompt": (hung, (80, 24), "down k"),
    "64-gpus": (crowded, (200, 60), ""),
    "64-gpus-80x24": (crowded, (80, 24), ""),
    "stuck-job": (lambda: [ListFeed(job(8, {5: "dies", 6: "dies"}, gpus=8))], (132, 40), ""),
    "stuck-job-80x24": (lambda: [ListFeed(job(64, {47: "fails"}))], (80, 24), ""),
    "stuck-job-timeline": (lambda: [ListFeed(job(4, {2: "blocks"}))], (80, 24), "2"),
    "no-gpu": (without_gpu, (80, 24), ""),
    "no-permission": (without_permission, (80, 24), ""),
    "fleet": (fleet, (132, 20), ""),
}


@pytest.mark.parametrize("name", SCREENS)
@in_loop
async def test_screen(name):
    feeds, size, keys = SCREENS[name]
    waiting = "No test run was found. Start one:\n\n  gputop-tests run -- pytest -n4"
    async with viewing(*feeds(), size=size, waiting=waiting) as viewer:
        await viewer.press(*keys.split())
        file = SNAPSHOTS / f"{name}.txt"
        if os.environ.get("UPDATE_SNAPSHOTS"):
            file.write_text(viewer.text, encoding="utf-8")
        assert viewer.text == file.read_text(encoding="utf-8")
