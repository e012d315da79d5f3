"""Looks that catch a polling thread at an awkward moment, which real runs hit only now and then."""

import pytest

from gputop_tests.diagnosis import trails
from gputop_tests.diagnosis.case import Case, Level
from gputop_tests.diagnosis.verdict import diagnose
from gputop_tests.model.processes import Call, Process, Scene, Thread, Wait
from gputop_tests.model.stacks import Frame, ThreadStack

WORKER, CHILD = 100, 200


def level(world_at):
    history = trails.Trails()
    for now_s in range(6, 61, 6):
        history = trails.extend(history, Scene(now_s, {each.pid: each for each in world_at(now_s)}))
    return diagnose(Case("gw0", WORKER, WORKER, "t", "call", frozenset([WORKER, CHILD]), 60, 20, 200, history)).level


@pytest.mark.parametrize(("has_waker", "expected"), [(True, Level.SUSPECT), (False, Level.HANG)])
def test_a_timer_that_is_younger_than_the_stacks(has_waker, expected):
    def world_at(now_s):
        test = Thread(WORKER, WORKER, "", Wait(Call.FUTEX), runs=1)
        timer = Thread(WORKER, WORKER + now_s, "", Wait(Call.FUTEX, (1, 1), True, now_s + 1.0), runs=1)
        stack = ThreadStack(WORKER, WORKER, "", (Frame("f", "test.py", 1, own=True),), has_waker=has_waker)
        return [Process(WORKER, 1, "python", (test, timer), stacks=(stack,))]

    assert level(world_at) is expected


@pytest.mark.parametrize(("stops_at_s", "expected"), [(60, Level.SUSPECT), (30, Level.HANG)])
def test_a_shell_that_is_always_caught_between_its_sleeps(stops_at_s, expected):
    def world_at(now_s):
        test = Thread(WORKER, WORKER, "", Wait(Call.FIFO_OPEN), runs=1)
        shell = Thread(CHILD, CHILD, "", Wait(Call.CHILD, (1, 1)), runs=min(now_s, stops_at_s))
        return [Process(WORKER, 1, "python", (test,)), Process(CHILD, WORKER, "sh", (shell,))]

    assert level(world_at) is expected
