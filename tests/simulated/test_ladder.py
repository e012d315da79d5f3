"""The steps by which a test is ended, at the real defaults."""

import pytest
from simulation import Faults, Test, blocks, computes, polls, simulate, waits_for_a_stuck_child

from gputop_tests.diagnosis.policy import ladder
from gputop_tests.diagnosis.policy.ladder import Rung
from gputop_tests.model.processes import INTERPRETER, Awaited, Call, Thing, Thread, Wait


def ending(*tests, **options):
    run = simulate(*tests, [computes(1)], on_hang="kill", **options)
    run.steps = [each.step for each in run.events("ending")]
    run.hows = [each.how for each in run.events("kill")]
    run.processes = len(run.events("worker_start"))
    return run


def test_a_test_in_python_is_interrupted_and_its_process_goes_on():
    run = ending(Test([blocks().in_python()], teardown=[computes(200)]))
    assert (run.steps, run.hows, run.processes) == (["interrupt", "teardown"], ["interrupt"], 1)
    assert (run.story, run.outcomes) == (["hang", "kill"], ["failed", "passed"])


@pytest.mark.parametrize(("act", "within_s"), [(blocks(), 2.1), (blocks().in_python("swallowed"), 6.2)])
def test_an_interrupt_that_does_not_work_is_followed_by_a_kill(act, within_s):
    run = ending([act])
    assert (run.steps, run.hows, run.outcomes) == (["interrupt", "kill"], ["kill"], ["failed", "passed"])
    assert run.time_of("kill") - run.first_steps[0][0] <= within_s


def test_without_a_probe_the_kill_comes_at_once():
    assert ending([blocks().in_python()], faults=Faults(has_probe=False)).steps == ["kill"]


@pytest.mark.parametrize(("act", "how"), [(blocks(), "kill"), (blocks().in_python(), "interrupt")])
def test_a_teardown_that_hangs_too_is_still_one_ending(act, how):
    run = ending(Test([blocks(900).in_python()], teardown=[act]), max_hangs=2)
    assert (run.story, run.hows, run.outcomes) == (["hang", "hang", "kill"], [how], ["failed", "passed"])
    assert not [each for each in run.events("warning") if each.kind == "max-hangs"]


def test_teardown_gets_a_budget_of_its_own():
    run = ending(Test([computes().in_python()], teardown=[computes(25)]), test_timeout=30)
    assert (run.steps, run.hows) == (["interrupt", "teardown"], ["interrupt"])


def test_a_stuck_child_is_ended_with_the_test():
    run = ending([waits_for_a_stuck_child().in_python("swallowed")])
    (child,) = (pid for pid, handle in run.handles.items() if handle.parent == run.events("hang")[0].pid)
    assert min(at for at, pid, what in run.touched if pid == child and what != "pause") < run.time_of("kill")


def test_a_child_that_the_test_ends_on_its_way_out_is_not_taken_for_a_fixtures():
    run = ending([waits_for_a_stuck_child().in_python()])
    assert (run.steps, run.processes) == (["interrupt", "teardown"], 1)


def test_a_teardown_that_finishes_before_its_own_interrupt_does_not_spare_the_test():
    second_at = ending(Test([blocks().in_python()], teardown=[blocks()])).first_steps[1][0]
    first_at = ending([blocks()]).first_steps[0][0]
    run = ending(Test([blocks().in_python()], teardown=[blocks(second_at - first_at + 1)]))
    assert (run.story, run.hows, run.processes) == (["hang", "hang", "kill"], ["interrupt"], 1)


@pytest.mark.parametrize(
    ("stuck", "between", "processes"), [(polls, [], 2), (polls, [[computes(1)]], 1), (blocks, [], 1)]
)
def test_a_process_retires_once_two_tests_in_a_row_may_have_waited_for_its_server(stuck, between, processes):
    run = ending(
        [stuck().in_python()], *between, [stuck().in_python()], on_suspect="kill", faults=Faults(has_server=True)
    )
    assert (run.hows, run.processes) == (["interrupt"] * 2, processes)


def test_a_process_whose_gpu_stays_busy_retires():
    run = ending([computes().beside_a_gpu(100).in_python()], test_timeout=30)
    assert (run.steps, run.processes, run.story) == (["interrupt", "teardown", "retire"], 2, ["kill"])


@pytest.mark.parametrize(
    ("session_teardown", "story", "cut_short_after_s"),
    [
        ([computes(900), polls(300)], ["kill", "suspect"], None),
        ([blocks()], ["kill"], 60),
        ([polls()], ["kill", "suspect"], 600),
    ],
)
def test_a_stuck_retirement_is_cut_short_under_any_option_and_is_no_second_ending(
    session_teardown, story, cut_short_after_s
):
    unfit = Test([computes().beside_a_gpu(100).in_python()], session_teardown=session_teardown)
    run = simulate(unfit, [computes(1)], test_timeout=30, max_hangs=2)
    assert (run.story, run.outcomes) == (story, ["failed", "passed"])
    retired_at = next(at for at, event in run.log if getattr(event, "step", "") == "retire")
    notices = [(event.kind, at - retired_at) for at, event in run.log if event.type == "warning"]
    assert notices == [("teardown-cut-short", pytest.approx(cut_short_after_s, abs=5))] * bool(cut_short_after_s)


def test_a_test_that_finishes_before_it_takes_the_interrupt_is_spared():
    interrupted_at = ending([blocks()]).first_steps[0][0]
    run = ending([blocks(interrupted_at + 1)], [blocks(20)])
    assert (run.steps, run.story, run.outcomes) == (["interrupt"], ["hang", "cleared"], ["passed"] * 3)


def test_the_key_interrupts_too():
    run = ending([computes().in_python()], presses=[(10, "kill")])
    assert [(each.reason, each.how) for each in run.events("kill")] == [("user", "interrupt")]


@pytest.mark.parametrize(
    ("wait", "library", "rung"),
    [
        (Wait(Call.FUTEX), INTERPRETER, Rung.INTERRUPT),
        (Wait(Call.FUTEX), "", Rung.INTERRUPT),
        (Wait(Call.FUTEX, timed=True), "libarrow.so", Rung.INTERRUPT),
        (Wait(Call.FUTEX), "libiree.so", Rung.KILL),
        (Wait(Call.FUTEX, awaited=(Awaited(Thing.MUTEX),)), INTERPRETER, Rung.KILL),
        (Wait(Call.GPU), "", Rung.KILL),
    ],
)
def test_a_wait_that_is_known_to_be_native_is_not_interrupted(wait, library, rung):
    assert ladder.first_rung(True, Thread(1, 1, "python", wait, inner_library=library)) is rung
