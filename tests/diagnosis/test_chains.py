"""The path from a test's wait to its end."""

from diagnosis.scripting import CHILD, TEST, Story, thread

from gputop_tests.diagnosis.situation import Situation
from gputop_tests.diagnosis.verdict import diagnose
from gputop_tests.diagnosis.words.explanation import explain
from gputop_tests.model.processes import Awaited, Call, Thing


def test_without_stacks_one_guess_finds_the_thread_that_waits_for_something():
    parked = [thread(tid=TEST + number, line=None) for number in range(50)]
    reader = thread(Call.READ, Awaited(Thing.PIPE_DATA, pids=(CHILD,)), tid=TEST + 50, line=None)

    def path(*threads):
        seen = Situation(Story("", "", *threads, worker={"stacks_failed": True}).case())
        return [step.target.tid for step in seen.chain.steps]

    assert path(*parked) == [TEST + 1]
    assert path(*parked, reader, thread(tid=CHILD)) == [TEST + 50, CHILD]


def test_a_pool_that_is_being_terminated_has_lost_no_task():
    def told(function):
        case = Story("", "", thread(inside=f"multiprocessing/pool.py:{function}")).case()
        return diagnose(case).kind.value, explain(case, diagnose(case)).remedy

    assert told("ApplyResult.wait")[0] == "idle-pool"
    kind, remedy = told("Pool._terminate_pool")
    assert kind == "futex" and "close() and join()" in remedy
