"""The probe changes no healthy run, and what it reports is checked."""

import os
import re
import sys
import time

import psutil
import pytest
from harness import PYTEST, linux_only, needs_namespaces

from gputop_tests.probe import protocol
from gputop_tests.sources.runners.base import TestBegan, TestFinished, WorkerInfo

JUNIT = [*PYTEST, "--junitxml=junit.xml"]
KILL = ["--on-hang=kill"]
# Only a kill ends this.
HANG = "import ctypes as c; m = c.create_string_buffer(64); [c.CDLL(None).pthread_mutex_lock(m) for _ in (1, 2)]"
ONE_STUCK = f"""
    def test_before(): pass
    def test_stuck(): {HANG}
    def test_after(): pass
"""
ONE_FAILED = [("test_after", "passed"), ("test_before", "passed"), ("test_stuck", "failure")]


def ends(project):
    return [(each["test"], each["outcome"]) for each in project.events("test_end")]


def hello(key, session=None, name="main"):
    return [key, "hello", 0, {"name": name, "session": session or key, "resumable": True, "stacks": True}]


def test_a_reported_outsider_is_neither_a_worker_nor_signalled(project, scripted_probe):
    outsider, root = project.start(["sleep", "600"]).pid, scripted_probe.pid
    stranger, worker = scripted_probe.poll(hello(outsider), hello(root, session=outsider))
    scripted_probe.runner.before_kill(worker, "")
    assert not scripted_probe.table.adopt(outsider) and list(scripted_probe.table.parents) == [root]
    assert (worker.pid, stranger.stack_signal) == (root, None)
    assert min(stranger.pid, scripted_probe.runner.abandon(worker)[0]) >= protocol.KEYS_PER_NAMESPACE


def test_a_process_that_inherited_the_monitors_variable_is_of_the_run(project, scripted_probe):
    assert scripted_probe.table.adopt(
        project.start(["sleep", "600"], env={protocol.MONITOR_VARIABLE: str(os.getpid())}).pid
    )


@linux_only
def test_a_reported_thread_must_be_the_workers(scripted_probe):
    root = scripted_probe.pid
    assert scripted_probe.poll(hello(root), [root, "collected", 0, 1, os.getpid(), 0])[0].tid is None


@pytest.mark.parametrize("shift_s", [-2e9, -3600, 3600])
def test_a_time_that_cannot_be_true_is_replaced(scripted_probe, shift_s):
    root, before, at = scripted_probe.pid, time.time(), time.perf_counter() + shift_s
    _, began, ended = scripted_probe.poll(
        hello(root), [root, "start", at, "t", {"exempt": True}], [root, "end", at + 500, "passed"]
    )
    assert (type(began), type(ended)) == (TestBegan, TestFinished)
    assert before - 0.1 <= began.time <= ended.time <= time.time() + 0.1


@pytest.mark.parametrize(("ramp_s", "rests"), [(0, False), (1e-9, False), (600, True)])
def test_a_controller_rests_while_its_workers_ramp_up(scripted_probe, ramp_s, rests):
    root, worker = scripted_probe.pid, 2**31 - 1
    updates = scripted_probe.poll(
        hello(root), [root, "coordinating", 0], hello(worker, root, "gw1"), [worker, "collected", 0, 1, 1, ramp_s]
    )
    assert [each.idle for each in updates if isinstance(each, WorkerInfo) and each.coordinator] == [rests]


@needs_namespaces
@pytest.mark.parametrize(("sandbox", "more"), [("-rpf", []), ("-rpf --mount-proc", ["-n1"])])
def test_in_a_pid_namespace_one_stuck_test_costs_one_test(project, sandbox, more):
    project.write("test_it.py", ONE_STUCK)
    # The monitor is in a namespace of its own too, where the lowest pids are those of bystanders.
    script = 'for n in 1 2 3 4 5 6; do sleep 600 & all="$all $!"; done; "$@"; for p in $all; do grep State /proc/$p/status; done > states'  # noqa: E501
    monitor = [sys.executable, "-m", "gputop_tests", "run", "--hang-after=2", "--out=out", "--sysfs=sysfs", *KILL]
    outer = ["unshare", "-rpf", "--mount-proc", "sh", "-c", script, "sh"]
    project.finish(project.start([*outer, *monitor, "--", "unshare", *sandbox.split(), *JUNIT, *more]))
    assert project.read("states").count("sleeping") == 6
    assert project.junit() == ONE_FAILED


@pytest.mark.parametrize(
    "restart",
    ["os.execvp(again[0], again)", "os.execve(again[0], again, os.environ)", "os._exit(subprocess.call(again))"],
)
def test_a_conftest_that_starts_pytest_again_keeps_the_probe(project, restart):
    project.write("test_it.py", ONE_STUCK + '    import os; assert "GPUTOP_PROBE" not in os.environ')
    project.write(
        "conftest.py",
        f"""
        import os, subprocess, sys
        if "AGAIN" not in os.environ:
            os.environ["AGAIN"], again = "1", [sys.executable, "-m", "pytest", *sys.argv[1:]]
            {restart}
        """,
    )
    assert project.finish(project.watch(*JUNIT, "-s", options=KILL)) == 1
    assert project.junit() == ONE_FAILED
    assert [each["test"] for each in project.events("kill", "crash")] == ["test_it.py::test_stuck"]


def test_files_that_take_our_descriptors_stay_empty_and_the_run_still_resumes(project):
    project.write(
        "conftest.py",
        """
        import os, pytest
        @pytest.fixture(scope="session", autouse=True)
        def takes_every_number():
            if not os.path.exists("data"):
                os.closerange(3, 1024)
                data = os.open("data", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                for number in range(1000, 1020):
                    os.dup2(data, number)
        """,
    )
    project.write("test_it.py", ONE_STUCK)
    assert project.finish(project.watch(*JUNIT, "-s", "-pno:faulthandler", "-pno:logging", options=KILL)) == 1
    assert (project.read("data"), project.junit()) == ("", ONE_FAILED)


@linux_only
def test_what_passing_tests_print_takes_no_disk_space(project):
    project.write(
        "test_it.py",
        """
        import pathlib, psutil
        def test_prints(): print("x" * 1_000_000)
        def test_weighs():
            folder = pathlib.Path(psutil.Process().environ()["GPUTOP_PROBE"])
            assert sum(each.lstat().st_size for each in folder.iterdir()) < 100_000
            assert 1_000_000 < next(folder.glob("ledger-*")).stat().st_size < 1_100_000
        """,
    )
    assert project.finish(project.watch(*PYTEST, options=KILL)) == 0


@pytest.mark.parametrize("style", ["auto", "native"])
def test_no_traceback_shows_the_probe(project, style):
    if style == "native" and sys.version_info < (3, 11):
        pytest.skip("before Python 3.11 a frame cannot leave a traceback")
    project.write(
        "conftest.py",
        """
        import pytest
        @pytest.fixture(scope="session")
        def shared(): raise KeyError("shared")
        @pytest.fixture
        def own(): raise KeyError("own")
        """,
    )
    project.write(
        "test_it.py",
        """
        import concurrent.futures, os
        def test_shared(shared): pass
        def test_shared_again(shared): pass
        def test_own(own): pass
        def test_exec(): os.execv("missing", ["missing"])
        def test_future():
            future = concurrent.futures.Future()
            future.set_result(1)
            future.set_exception(KeyError())
        """,
    )
    assert project.finish(project.watch(*PYTEST, f"--tb={style}", options=KILL)) == 1
    assert "2 failed, 3 errors" in project.read("log.out")
    assert not re.search(r"gputop_(tests/)?probe/", project.read("log.out"))


@pytest.mark.parametrize("more", [[], ["-n2"]])
def test_a_file_that_fails_to_import_is_recorded_once(project, more):
    project.write("test_it.py", ONE_STUCK)
    project.write("test_broken.py", "import a_missing_library")
    assert project.finish(project.watch(*PYTEST, "--continue-on-collection-errors", *more, options=KILL)) == 1
    (error,) = (each for each in project.events("test_end") if each["outcome"] == "error")
    assert (error["test"], "a_missing_library" in error["detail"], len(ends(project))) == ("test_broken.py", True, 4)


def test_a_conftest_that_fails_to_import_is_recorded(project):
    project.write("conftest.py", "import a_missing_library")
    assert project.finish(project.watch(*PYTEST)) == 4
    assert ends(project) == [("conftest.py", "error")]


@linux_only
def test_only_the_daemons_of_earlier_tests_outlive_a_kill(project):
    project.write(
        "test_it.py",
        f"""
        import os, subprocess, time, pytest

        def start(name, **options):
            with open("started", "a") as file:
                print(name, subprocess.Popen(["/bin/sleep", "600"], **options).pid, file=file)

        @pytest.fixture(scope="session")
        def server(): start("fixture", start_new_session=True)

        def test_earlier(server):
            time.sleep(0.05)
            start("child")
            start("daemon", start_new_session=True)
            start("bare-daemon", start_new_session=True, env=dict(HARNESS_TOKEN=os.environ["HARNESS_TOKEN"]))
            os.system("sleep 600 & echo orphan $! >> started")
            time.sleep(0.05)
            if (pid := os.fork()) == 0:
                os.setsid()
                time.sleep(600)
            with open("started", "a") as file:
                print("fork", pid, file=file)

        def test_stuck():
            start("own", start_new_session=True)
            os.system("sleep 600 & echo own-orphan $! >> started")
            {HANG}
        """,
    )
    assert project.finish(project.watch(*PYTEST, "-n1", options=KILL)) == 1
    started = dict(line.split() for line in project.read("started").splitlines())
    alive = {name for name, pid in started.items() if psutil.pid_exists(int(pid))}
    assert alive == {"daemon", "bare-daemon", "orphan", "fork"}
