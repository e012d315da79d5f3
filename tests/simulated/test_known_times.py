"""What the suite already knows of a test: pytest-timeout's limits, and its earlier runs."""

import pytest
from simulation import Test, blocks, computes, polls, simulate, streams, waits_for_a_working_child, writes

from gputop_tests.diagnosis.policy.limits import Known, limits_of
from gputop_tests.engine.run import PastRuns
from gputop_tests.model.results import PastTimes
from gputop_tests.model.settings import Settings

KILLS = {"on_hang": "kill", "on_suspect": "kill"}


class Earlier(PastRuns):
    def __init__(self, pass_s=None, quiet_s=None):
        self.times = lambda test: PastTimes(None, pass_s, quiet_s)


def marked(seconds, *acts):
    return Test(list(acts), {"timer_s": seconds, "timeout_marker_s": seconds})


def test_pytest_timeouts_limit_is_enforced_shortly_after_it_passes_but_only_under_a_kill_option():
    test = Test([computes(400)], {"timer_s": 100})
    run = simulate(test, on_hang="kill")
    (kill,) = run.events("kill")
    assert (kill.reason, 100 < run.time_of("kill") < 108) == ("test-timeout", True)
    assert "pytest-timeout's limit of 100 s" in kill.summary
    assert simulate(test).outcomes == ["passed"]


def test_a_timeout_marker_buys_a_suspect_time_and_beats_the_option():
    assert simulate(marked(1000, polls(900)), test_timeout=100, **KILLS).outcomes == ["passed"]
    assert 1000 <= simulate(marked(1000, polls()), **KILLS).time_of("kill") < 1010


def test_a_limit_for_all_tests_buys_nothing():
    assert simulate(Test([polls()], {"timer_s": 3600}), **KILLS).time_of("kill") < 620


def test_a_timeout_marker_does_not_shelter_a_hang():
    assert simulate(marked(3600, blocks()), **KILLS).time_of("kill") < 70


def test_our_marker_comes_before_pytest_timeouts_limit():
    settings = Settings(on_hang="kill", test_timeout=5)
    assert limits_of(settings, Known(timeout_s=900, timer_s=60)).budget_s == 900
    assert limits_of(settings, Known(exempt=True, timer_s=60)).budget_s is None
    assert limits_of(settings, Known(timeout_marker_s=0)).budget_s is None


def test_the_longest_quiet_time_of_a_test_is_recorded():
    run = simulate([polls(200), computes(20), polls(100)], [computes(100)])
    quiet_s, none = (end.quiet_s for end in run.events("test_end"))
    assert (190 < quiet_s <= 205, none) == (True, None)


@pytest.mark.parametrize("act", [polls, blocks])
def test_a_test_is_given_twice_the_quiet_time_after_which_it_has_passed(act):
    assert simulate([act(900)], past_runs=Earlier(quiet_s=500), **KILLS).outcomes == ["passed"]
    assert 1000 <= simulate([act()], past_runs=Earlier(quiet_s=500), **KILLS).time_of("kill") < 1025


def test_a_proven_hang_is_not_spared_by_earlier_runs():
    assert limits_of(Settings(), Known(longest_quiet_s=500, is_proven=True)).spared_s == 0


@pytest.mark.parametrize(
    "work, why",
    [
        (computes, "this test uses 100% of a core"),
        (writes, "it moves data"),
        (streams, "it keeps receiving data"),
        (waits_for_a_working_child, "(helper) uses 100% of a core, while the test has been in one wait for"),
    ],
)
def test_a_test_that_works_on_and_on_is_told_of_once_with_its_reason(work, why):
    run = simulate([work(1300)], **KILLS)
    assert 600 <= run.time_of("slow") < 605
    assert why in run.events("slow")[0].summary
    assert (run.outcomes, run.hooks) == (["passed"], [])


def test_a_test_that_is_always_long_is_slow_only_at_three_times_its_longest_pass():
    assert 900 <= simulate([computes(1000)], past_runs=Earlier(pass_s=300)).time_of("slow") < 905


def test_a_stuck_or_exempt_test_gets_no_slow_notice():
    run = simulate(workers=[[[polls(700)]], [Test([computes(700)], {"exempt": True})]])
    assert run.events("slow") == []
    assert simulate([blocks()], patience=60, until=100).events("slow") == []
