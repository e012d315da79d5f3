"""Budgets, cancelled jobs and crashes."""

import os
import signal

import pytest
from harness import PYTEST, linux_only, needs_namespaces, wait_for, with_patch

pytestmark = linux_only

NATIVE = """
    import ctypes, os, signal, time
    import pytest

    def test_first():
        pass

    def test_spins_with_the_gil():
        libc, lock = ctypes.PyDLL(None), ctypes.byref(ctypes.c_int())
        libc.pthread_spin_init(lock, 0)
        libc.pthread_spin_lock(lock)
        libc.pthread_spin_lock(lock)

    def test_stopped():
        os.kill(os.getpid(), signal.SIGSTOP)

    def test_blocked():
        libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(lock)
        libc.pthread_mutex_lock(lock)

    def test_last():
        pass
"""


def test_a_budget_fires_whatever_the_test_is_doing(project):
    project.write("test_it.py", NATIVE)
    monitor = project.watch(*PYTEST, "--junitxml=junit.xml", options=["--test-timeout=1"], hang_after=60)
    assert project.finish(monitor) == 1
    assert [kill["reason"] for kill in project.events("kill")] == ["test-timeout"] * 3
    assert [name for name, outcome in project.junit() if outcome == "passed"] == ["test_first", "test_last"]
    for kill in project.events("kill"):
        assert f"> {kill['test'].partition('::')[2]} (test_it.py:" in project.read(f"out/{kill['evidence']}")


def test_a_marker_sets_or_lifts_a_tests_limits(project):
    project.write(
        "test_it.py",
        """
        import subprocess, threading, time
        import pytest

        @pytest.mark.gputop(timeout="1s")
        def test_short_budget():
            time.sleep(600)

        @pytest.mark.gputop(timeout=600)
        def test_long_budget():
            time.sleep(4)

        @pytest.mark.gputop(hang_after=1, timeout=600)
        def test_judged_early():
            threading.Event().wait()

        @pytest.mark.gputop(exempt=True)
        def test_exempt():
            time.sleep(4)

        @pytest.mark.gputop(timeout="soon")
        def test_bad_marker():
            time.sleep(4)
        """,
    )
    monitor = project.watch(
        *PYTEST, "-n3", "--strict-markers", options=["--test-timeout=2", "--on-hang=kill"], hang_after=600
    )
    assert project.finish(monitor) == 1
    kills = {kill["test"].partition("::")[2]: kill["reason"] for kill in project.events("kill")}
    assert kills == {"test_short_budget": "test-timeout", "test_judged_early": "hang"}
    assert "'soon' is not a time" in project.read("log.err")


@pytest.mark.parametrize("workers", ["0", "1"])
def test_the_deadline_ends_everything(project, workers):
    project.write("test_it.py", NATIVE)
    command = ["sh", "-c", '"$@"; touch later-step', "sh", *PYTEST, f"-n{workers}", "--junitxml=junit.xml"]
    # The deadline must outlast pytest's start on a busy machine.
    assert project.finish(project.watch(*command, "-k", "not spins", options=["--deadline=12"], hang_after=600)) == 124
    assert [(kill["test"], kill["reason"]) for kill in project.events("kill")] == [
        ("test_it.py::test_stopped", "deadline")
    ]
    assert project.junit() == [("test_first", "passed"), ("test_stopped", "failure")]
    assert not (project.folder / "later-step").exists()
    wait_for(lambda: not project.survivors(), project.survivors)


@pytest.mark.parametrize(
    ("workers", "number", "send"),
    [
        ("0", signal.SIGINT, os.kill),
        ("0", signal.SIGTERM, os.killpg),
        ("1", signal.SIGINT, os.killpg),
        ("1", signal.SIGTERM, os.kill),
    ],
)
def test_a_cancelled_job_still_tells(project, workers, number, send):
    project.write("test_it.py", NATIVE)
    monitor = project.watch(*PYTEST, f"-n{workers}", "--junitxml=junit.xml", "-k", "first or blocked", hang_after=600)
    wait_for(lambda: "pthread_mutex_lock(lock)" in project.read("out/samples.jsonl"), "the test to block")
    send(monitor.pid, number)
    assert project.finish(monitor) != 0
    assert "test_it.py::test_blocked" in project.read("log.err")
    assert "libc.pthread_mutex_lock(lock)" in project.read("log.err")
    assert ("test_first", "passed") in project.junit()
    assert dict(project.junit("out/junit.xml"))["test_blocked"] in ("error", "failure")
    assert project.events("crash") == []
    wait_for(lambda: not project.survivors(), project.survivors)


def test_a_cancel_between_two_reports_leaves_no_nameless_test(project):
    project.write("test_it.py", "def test_only(): pass")
    project.write(
        "conftest.py",
        """
        import os, time
        import pytest

        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_logreport(report):
            if report.when == "call" and "PYTEST_XDIST_WORKER" not in os.environ:
                open("held", "w").close()
                time.sleep(600)
        """,
    )
    monitor = project.watch(*PYTEST, "-n1", "--junitxml=junit.xml", hang_after=600)
    project.first("test_end")
    wait_for((project.folder / "held").exists, "the controller to hold a report back")
    monitor.send_signal(signal.SIGINT)
    assert project.finish(monitor) != 0
    assert project.junit("out/junit-pytest.xml") == [(None, "passed")]
    assert project.junit() == [("run", "error"), ("test_only", "passed")]


RUNS_OUT_OF_FILES = """
    import os, resource, sys, time

    def test_it():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        held = []
        try:
            while True:
                held.append(os.dup(0))
        except OSError as error:
            if os.path.exists("slowly"):
                while "file-limit" not in os.pread(events, 1 << 20, 0).decode():
                    time.sleep(0.05)
            else:
                print(f"RESOURCE_EXHAUSTED; failed to create eventfd ({error.errno})")
        os.write(2, b"corrupted double-linked list\\n")
        os.abort()

    events = os.open("out/events.jsonl", os.O_RDONLY | os.O_CREAT) if os.path.exists("slowly") else None
"""


@pytest.mark.parametrize(("workers", "slowly"), [("0", False), ("1", True)])
def test_running_out_of_descriptors_is_named_as_the_cause(project, workers, slowly):
    project.write("test_it.py", RUNS_OUT_OF_FILES)
    if slowly:
        project.write("slowly", "")
    assert project.finish(project.watch(*PYTEST, f"-n{workers}", hang_after=60)) == (1 if workers == "1" else 134)
    (crash,) = project.events("crash")
    assert (crash["test"], crash["signal"]) == ("test_it.py::test_it", signal.SIGABRT)
    for words in ("corrupted double-linked list", "file descriptor limit", "ulimit -n"):
        assert words in crash["summary"]
    assert "corrupted double-linked list" in crash["output"]
    assert ("file descriptor limit" in project.read("log.out")) == (workers == "1")


def test_an_abort_at_exit_is_traced_to_the_test_that_ran_out_of_descriptors(project):
    project.write(
        "test_it.py",
        """
        import atexit, os
        def test_it():
            atexit.register(os.abort)
            raise OSError(24, os.strerror(24))
        """,
    )
    assert project.finish(project.watch(*PYTEST, "--tb=short")) == 134
    crash = project.first("crash")
    assert (crash["test"], crash["phase"]) == (None, "exit")
    assert "file descriptor limit" in crash["summary"]


HEAR_THE_EXIT_CODE_LATE = """
import threading
from gputop_tests.engine.workers.deaths import Deaths
from gputop_tests.launch.command import Launched

seen_gone, bury, hear_exit = threading.Event(), Deaths.bury, Launched._hear_exit

def bury_and_tell(self, *arguments, **options):
    bury(self, *arguments, **options)
    if self._run.target.pid not in self._run.table.parents:
        seen_gone.set()

Deaths.bury = bury_and_tell
Launched._hear_exit = lambda self: (seen_gone.wait(), hear_exit(self))
"""


def test_an_abort_at_exit_is_reported_when_the_process_is_seen_gone_before_its_exit_code_comes(project):
    project.write("test_it.py", "import atexit, os\ndef test_it(): atexit.register(os.abort)")
    assert project.finish(with_patch(project, HEAR_THE_EXIT_CODE_LATE, "--headless", "--", *PYTEST)) == 134
    assert [(crash["phase"], crash["signal"]) for crash in project.events("crash")] == [("exit", signal.SIGABRT)]


@pytest.mark.parametrize(("options", "code"), [([], 139), (["--on-hang=kill"], 1)])
def test_a_crash_behind_a_wrapper_has_its_signal_and_line(project, options, code):
    project.write("test_it.py", "import ctypes\ndef test_it():\n    ctypes.string_at(0)")
    assert project.finish(project.watch("sh", "-c", '"$@"; exit $?', "sh", *PYTEST, options=options)) == code
    (crash,) = project.events("crash")
    assert (crash["signal"], crash["place"]["file"], crash["place"]["line"]) == (signal.SIGSEGV, "test_it.py", 3)


def test_a_dead_workers_child_does_not_hold_up_the_run(project):
    project.write(
        "test_it.py",
        """
        import os, signal, time
        def test_dies():
            if os.fork() == 0:
                signal.pause()
            os.kill(os.getpid(), signal.SIGKILL)
        def test_next():
            pass
        """,
    )
    monitor = project.watch(*PYTEST, "-n1", "--junitxml=junit.xml", options=["--on-hang=kill"], hang_after=60)
    assert project.finish(monitor) == 1
    assert project.first("crash")["test"] == "test_it.py::test_dies"
    assert ("test_next", "passed") in project.junit()
    assert project.events("hang", "suspect", "kill") == []
    wait_for(lambda: not project.survivors(), project.survivors)


@needs_namespaces
def test_a_nearly_full_dev_shm_gives_a_warning(project):
    script = "mount -t tmpfs -o size=1m small /dev/shm; head -c 1000000 /dev/zero > /dev/shm/big; sleep 600"
    project.watch("unshare", "-rm", "sh", "-c", script)
    wait_for(lambda: "--shm-size" in project.read("log.err"), "the warning")
