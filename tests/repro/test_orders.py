import os
import shlex

import pytest
from harness import PYTEST as LEAN_PYTEST
from harness import linux_only
from repro_runs import HANG, PYTEST, VICTIM, hangs_without_the_monitor, plant, record, repro, step

pytestmark = [linux_only, pytest.mark.timeout(900)]

MARKED_HANG = f"open('stuck', 'w').close(); {HANG}"
ABORT = "os.abort()"


def test_the_culprit_is_found_and_a_trial_that_sticks_in_another_place_does_not_count(project):
    plant(project, 2, [0], f"{MARKED_HANG}\n        threading.Lock().acquire() and threading.Semaphore(0).acquire()")
    record(project)
    history = (project.folder / ".gputop/history.sqlite").read_bytes()

    result = repro(project, "out")

    assert result["tests"] == [step(0), VICTIM]
    assert (result["exit_code"], result["minimal"], result["rate"]) == (0, True, 1)
    assert "the test alone: hung in another place (test_suite.py:14 in test_victim)" in result["log"]
    assert result["log"].startswith(f"Command    {PYTEST[0]} -m pytest")
    assert f"Directory  {project.folder}\n" in result["log"]
    assert project.events("hang", out=result["recording"])[0]["test"] == VICTIM
    assert (project.folder / ".gputop/history.sqlite").read_bytes() == history
    assert hangs_without_the_monitor(project, result)


def test_an_abort_in_one_xdist_workers_order_with_xdist_in_addopts(project):
    plant(project, 2, [1], ABORT)
    project.write("pyproject.toml", '[tool.pytest.ini_options]\naddopts = "-p xdist.plugin -n2 --dist loadfile"\n')
    project.write("test_other.py", "def test_elsewhere(): pass")
    record(project)
    assert project.events("crash")[0]["worker"].startswith("gw")

    result = repro(project, "out")

    assert result["tests"] == [step(1), VICTIM]
    assert "PYTEST_PLUGINS" not in result["command"]
    assert project.call(["sh", "-c", f"exec {result['command']}"]).returncode == -6


def test_the_order_holds_against_a_conftest_that_reorders(project):
    plant(project, 2, [1], ABORT)
    record(project)
    project.write("conftest.py", "def pytest_collection_modifyitems(items): items.reverse()")
    result = repro(project, "out")
    assert result["tests"] == [step(1), VICTIM]
    assert project.call(["sh", "-c", result["command"]]).returncode in (-6, 134)


def test_a_crash_that_needs_a_wrappers_variable_and_another_files_import(project):
    project.write("test_a.py", "def test_a(): pass")
    project.write("test_b.py", "import sys\nsys.device_open = True")
    project.write(
        "test_c.py",
        """
        import os, sys
        def test_c():
            if os.environ.get("BACKEND") and hasattr(sys, "device_open"):
                os.abort()
        """,
    )
    project.write("ci.sh", f"export BACKEND=hip\nexec {shlex.join(LEAN_PYTEST)} -pno:xdist")
    record(project, "sh", "ci.sh")

    result = repro(project, "out")

    assert result["tests"] == ["test_c.py::test_c"]
    assert "needs pytest to import test_b.py." in result["summary"]
    assert project.call(["sh", "-c", result["command"]]).returncode in (-6, 134)


def test_a_recording_from_another_checkout_runs_here_with_the_given_command(project):
    plant(project, 1, [], ABORT)
    record(project)
    events = project.folder / "out/events.jsonl"
    events.write_text(events.read_text().replace(str(project.folder), "/nonexistent/checkout"))
    result = repro(project, "out", "--", *PYTEST)
    assert (result["tests"], result["cwd"]) == ([VICTIM], os.fspath(project.folder))


def test_a_hang_that_is_gone_is_reported_with_what_differs(project):
    plant(project, 1, [], f"os.environ.get('HIP_VISIBLE_DEVICES') and {ABORT}")
    record(project, env={"HIP_VISIBLE_DEVICES": "5"})
    result = repro(project, "out", "--repeat=1")
    assert (result["exit_code"], result["reproduced"], result["tests"], result["command"]) == (1, False, [], None)
    assert "Could not reproduce it" in result["summary"]
    assert "HIP_VISIBLE_DEVICES 5 -> (not set)" in result["summary"]
    assert not list((project.folder / ".gputop").glob("*-repro"))
