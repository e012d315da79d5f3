import signal

import pytest
from harness import linux_only, wait_for
from repro_runs import VICTIM, plant, record, repro, result_of, start_repro, step

pytestmark = [linux_only, pytest.mark.timeout(900)]


def test_any_command_is_repeated_several_at_once_until_it_hangs_with_no_alert(project):
    project.write(
        "flaky.sh",
        """
        echo "$$" >> started
        until [ "$(wc -l < started)" -ge 2 ]; do sleep 0.05; done
        [ "$(sed -n 3p started)" = "$$" ] || exit 0
        setsid sleep 600 &
        kill -STOP $$
        """,
    )
    quiet = {"GPUTOP_HANG_HOOK": "touch alerted", "GPUTOP_METRICS_FILE": "alerted"}
    result = repro(project, "--repeat=4", "--jobs=2", "--hang-after=1", "--out=kept", "--", "sh", "flaky.sh", env=quiet)
    assert (result["exit_code"], result["rate"], result["command"]) == (0, 0.25, "sh flaky.sh")
    (kept,) = (project.folder / "kept").iterdir()
    (hang,) = project.events("hang", out=kept)
    assert (kept / hang["evidence"]).is_file()
    assert not (project.folder / "alerted").exists()
    assert not (project.folder / ".gputop").exists()


def test_a_slow_test_is_not_taken_for_the_spin_that_was_recorded(project):
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    project.write(
        "test_suite.py",
        """
        import os, time
        def test_victim():
            end = time.monotonic() + float(os.environ.get("SPIN", 2.5))
            while time.monotonic() < end:
                time.sleep(0.001)
        """,
    )
    record(project, options=["--test-timeout=5"], env={"SPIN": "1e9"})
    result = repro(project, "out", "--repeat=1")
    assert not result["reproduced"], result["log"]


def test_ctrl_c_gives_the_best_order_so_far_and_leaves_nothing(project):
    plant(project, 200, [3], "os.abort()")
    record(project)
    process = start_repro(project, "out")
    wait_for(lambda: "after 200 other tests: crashed" in project.read("repro.err"))
    process.send_signal(signal.SIGINT)
    result = result_of(project, process)
    assert (result["exit_code"], result["reproduced"], result["minimal"]) == (130, True, False)
    assert step(3) in result["tests"] and result["tests"][-1] == VICTIM


STUBBORN = ["sh", "-c", "trap '' TERM; setsid sleep 600 & touch started; sleep 600"]


def test_the_budget_ends_a_trial_and_all_that_it_started(project):
    result = repro(project, "--budget=3", "--", *STUBBORN)
    assert (result["exit_code"], result["trials"]) == (1, 0)
    assert "the time budget ran out" in result["summary"]


def test_trials_end_even_when_repro_is_killed(project):
    process = start_repro(project, "--", *STUBBORN)
    wait_for((project.folder / "started").exists)
    assert len(project.survivors()) > 4
    process.kill()
    wait_for(lambda: not project.survivors())
