"""The whole engine's decisions, at the real defaults of 60 s and 600 s."""

import signal

import pytest
from simulation import (
    OUTSIDER,
    Faults,
    Test,
    blocks,
    computes,
    crashes,
    polls,
    simulate,
    sleeps,
    spins,
    streams,
    waits_for_a_stuck_child,
    waits_for_a_stuck_server,
    waits_for_a_working_child,
    waits_for_a_working_server,
    writes,
)

KILLS = {"on_hang": "kill", "on_suspect": "kill"}
WORK = [computes, writes, streams, waits_for_a_working_child, waits_for_a_working_server]


def test_a_hang_is_named_hooked_and_ended_and_the_next_test_runs():
    run = simulate([blocks()], [sleeps(1)], on_hang="kill")
    assert (run.story, run.outcomes) == (["hang", "kill"], ["failed", "passed"])
    assert 60 <= run.time_of("hang") <= 62
    assert run.time_of("kill") <= 64
    assert [event.type for event in run.hooks] == ["hang"]
    assert run.events("hang")[0].rule == "is_blocked"


def test_without_a_kill_option_nothing_is_signalled():
    run = simulate(workers=[[[blocks()]], [[polls()]]], until=1000)
    assert sorted(run.story) == ["hang", "suspect"]
    assert {what for _, _, what in run.touched} == {"pause"}


@pytest.mark.parametrize("act", [polls(), spins(), blocks().beside_a_gpu(100)], ids=repr)
def test_what_may_be_working_is_left_until_the_patience(act):
    run = simulate([act], **KILLS)
    assert (run.story, run.events("kill")[0].reason) == (["suspect", "kill"], "suspect")
    assert 60 <= run.time_of("suspect") <= 70
    assert 600 <= run.time_of("kill") <= 612
    assert len(run.hooks) == 1
    assert simulate([act], on_hang="kill", until=1000).story == ["suspect"]


@pytest.mark.parametrize("look_s", [0.05, 4.0])
def test_a_wait_beside_a_waking_thread_becomes_a_hang_at_the_patience(look_s):
    run = simulate([blocks().beside_a_waking_thread()], faults=Faults(look_s=look_s), **KILLS)
    assert (run.story, run.events("kill")[0].reason) == (["suspect", "hang", "kill"], "hang")
    assert run.time_of("hang") >= 600


@pytest.mark.parametrize("work", WORK)
def test_work_raises_nothing_however_long(work):
    run = simulate([work(2000)], **KILLS)
    assert (run.story, run.outcomes) == ([], ["passed"])
    # Only the notice that it is slow reads its native stacks.
    assert all(what == "pause" and at >= 600 for at, _, what in run.touched)


@pytest.mark.parametrize("seconds", [1, 3, 4.5, 7, 13, 300])
@pytest.mark.parametrize("work", [computes, writes, streams, polls, waits_for_a_working_child])
def test_the_quiet_time_starts_when_the_work_ends_and_never_before(work, seconds):
    run = simulate([computes(1)], [work(seconds), blocks()], on_hang="kill")
    assert 60 <= run.time_of("hang") - 1 - seconds <= 72


@pytest.mark.parametrize("seconds", [3, 7, 300])
def test_a_spin_after_work_is_not_dated_early(seconds):
    assert 60 <= simulate([computes(seconds), spins()], until=400).time_of("suspect") - seconds <= 70


def test_a_timeout_that_is_due_within_the_patience_is_left_to_expire():
    assert simulate([sleeps(500)], **KILLS).story == []
    assert simulate([sleeps(5000)], **KILLS).story == ["suspect", "kill"]


@pytest.mark.parametrize("work", WORK)
def test_progress_withdraws_a_verdict(work):
    run = simulate([polls(200), work(900)], **KILLS)
    assert (run.story, run.outcomes, run.hooks) == (["suspect", "cleared"], ["passed"], [])


def test_a_stuck_child_goes_after_its_worker_and_an_outsider_stays():
    run = simulate([waits_for_a_stuck_child()], [waits_for_a_stuck_server()], **KILLS)
    assert run.story == ["hang", "kill"] * 2
    worker, child = run.events("kill")[0].pids
    assert [pid for _, pid, what in run.touched if what == signal.SIGTERM][:2] == [worker, child]
    assert OUTSIDER not in [pid for _, pid, _ in run.touched]


@pytest.mark.parametrize(
    "faults", [Faults(failing_looks={1}), Faults(failing_looks={4, 5}), Faults(slow_looks=((1, 45),))]
)
def test_a_failed_or_slow_look_turns_no_kill_off_and_is_told_of(faults):
    run = simulate([blocks()], [blocks()], faults=faults, on_hang="kill")
    assert [kill.reason for kill in run.events("kill")] == ["hang", "hang"]
    assert [each.kind for each in run.events("warning")].count("look-failed") == 1


@pytest.mark.parametrize("faults", [Faults(failing_looks=range(10**6)), Faults(slow_looks=((1, 1e6), (2, 1e6)))])
def test_while_looks_keep_failing_shallow_ones_still_give_an_alert_and_an_end(faults):
    run = simulate([blocks()], faults=faults, **KILLS)
    assert run.story[-1] == "kill"


def test_a_test_that_wakes_during_a_slow_look_is_not_ended_on_it():
    ended = simulate([blocks()], on_hang="kill")
    run = simulate(
        [blocks(ended.time_of("kill") + 2), streams(100)],
        faults=Faults(slow_looks=((ended.looks, 20),)),
        on_hang="kill",
    )
    assert (run.story, run.outcomes) == (["hang", "cleared"], ["passed"])


@pytest.mark.parametrize("act, options", [(blocks(400), KILLS), (computes(400), {"test_timeout": 100})])
def test_a_refused_kill_is_tried_once(act, options):
    run = simulate([act], faults=Faults(refuses_signals=True), **options)
    assert (len(run.events("dump", "hang")), len(run.hooks), run.events("kill")) == (1, 1, [])
    assert [each.kind for each in run.events("warning")] == ["kill-refused"]


@pytest.mark.parametrize("act", [blocks(70), polls(620)], ids=repr)
def test_a_test_that_finishes_while_its_hook_runs_is_left_alone(act):
    run = simulate([act], [sleeps(100)], faults=Faults(hook_s=25), **KILLS)
    assert (len(run.hooks), run.events("kill"), run.outcomes) == (1, [], ["passed", "passed"])


def test_a_suspect_that_goes_back_to_work_while_its_hook_runs_is_left_alone():
    run = simulate([polls(615), streams(100)], faults=Faults(hook_s=25), **KILLS)
    assert (len(run.hooks), run.outcomes) == (1, ["passed"])


def test_a_verdict_does_not_wait_for_slow_evidence():
    run = simulate([blocks()], faults=Faults(evidence_s=20), on_hang="kill")
    assert run.time_of("hang") < 64 < 80 < run.time_of("dump") < run.time_of("kill")


def test_a_budget_ends_a_test_whatever_it_does_and_a_marker_changes_it():
    tests = [computes(200)], Test([computes(200)], {"timeout_s": 300}), Test([blocks(900)], {"exempt": True})
    run = simulate(*tests, test_timeout=100, **KILLS)
    assert (run.outcomes, run.events("kill")[0].reason) == (["failed", "passed", "passed"], "test-timeout")
    assert 100 <= run.time_of("kill") <= 105


def test_a_marker_changes_the_times():
    run = simulate(Test([polls()], {"hang_after_s": 200, "patience_s": 300}), **KILLS)
    assert 200 <= run.time_of("suspect") < 300 <= run.time_of("kill") < 315


def test_a_test_whose_marker_cannot_be_seen_is_ended_only_by_a_person_or_the_deadline():
    test = Test([blocks()], {"markers_unseen": True})
    assert simulate(test, test_timeout=100, until=1000, **KILLS).story == ["hang"]
    assert [each.reason for each in simulate(test, presses=[(100, "kill")], **KILLS).events("kill")] == ["user"]
    assert [each.reason for each in simulate(test, deadline=100, **KILLS).events("kill")] == ["deadline"]


def test_a_person_can_end_a_working_test_but_not_one_that_has_finished():
    assert simulate([computes(100)], presses=[(50, "kill"), (50.1, "kill")]).story == ["kill"]
    assert simulate([computes(50.1)], [computes(100)], presses=[(50, "kill")]).outcomes == ["passed", "passed"]


def test_readonly_touches_nothing():
    run = simulate([blocks()], presses=[(100, "dump"), (110, "kill")], readonly=True, until=200)
    assert (run.story, len(run.events("dump")), run.touched) == (["hang"], 1, [])


def test_a_poller_is_not_paused_unless_it_is_about_to_be_ended():
    run = simulate([blocks().beside_a_waking_thread()], **KILLS)
    assert min(at for at, _, _ in run.touched) >= 600


def test_time_in_which_the_monitor_stood_still_is_not_quiet_time():
    run = simulate([blocks()], faults=Faults(stall=(30, 500)), on_hang="kill", test_timeout=200)
    assert run.story == ["hang", "kill"]
    assert 555 <= run.time_of("hang") <= 580


def test_a_move_while_the_monitor_stood_still_is_progress():
    run = simulate([blocks(50), blocks(55)], faults=Faults(stall=(45, 10)), on_hang="kill")
    assert (run.story, run.outcomes) == ([], ["passed"])


def test_a_worker_that_dies_while_stuck_keeps_its_verdict():
    run = simulate([blocks(100), crashes()], [sleeps(1)])
    assert (run.story, run.outcomes) == (["hang", "crash"], ["failed", "passed"])


def test_sigkill_follows_a_sigterm_that_is_ignored():
    run = simulate([blocks()], faults=Faults(ignores_sigterm=True), on_hang="kill")
    times = {what: at for at, _, what in reversed(run.touched)}
    assert times[signal.SIGKILL] - times[signal.SIGTERM] == pytest.approx(2, abs=0.1)


def test_max_hangs_stops_the_run():
    run = simulate([blocks()], [blocks()], [blocks()], on_hang="kill", max_hangs=2)
    assert run.outcomes == ["failed", "failed"]


def test_a_second_look_is_taken_only_if_a_thread_has_run():
    slow = Faults(look_s=1.5)
    still, moving = (simulate([act], faults=slow, until=90) for act in (blocks(), polls()))
    assert 61.5 <= still.events("hang")[0].quiet_s < 63 <= moving.events("suspect")[0].quiet_s


@pytest.mark.parametrize("act", [polls, computes, sleeps])
@pytest.mark.parametrize("seconds", [1.5, 6.7, 10.6, 22.3])
def test_a_hang_is_dated_closely_whatever_came_before_it(act, seconds):
    assert 0 <= simulate([act(seconds), blocks()], until=100).time_of("hang") - seconds - 60 < 3


def test_a_crowd_gets_no_look_while_its_tests_move_and_every_hang_is_named_in_time():
    run = simulate(workers=[[[polls(28)], [polls(28)], [polls(17), blocks()]]] * 192, until=72)
    assert run.last_look_s == {}
    run = simulate(workers=[[[polls(17), blocks()]]] * 192, until=90, faults=Faults(look_s=0.01))
    named = [at for at, event in run.log if event.type == "hang"]
    assert len(named) == 192
    assert 77 <= min(named) <= max(named) <= 82
