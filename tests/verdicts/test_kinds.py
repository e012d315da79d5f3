"""Whole suites of hangs and of their look-alikes, each run once under the monitor with --on-hang kill."""

import re
import shutil
import sys

import pytest
from harness import PYTEST, Project, keep_cases, linux_only, running, wait_for, with_patch, with_py_spy
from released_runs import SUITES, released_run

pytestmark = linux_only


def start_suite(factory, name, outsiders, workers, options=()):
    project = Project(factory.mktemp(name))
    shutil.copy(SUITES / f"{name}.py", project.folder / "test_it.py")
    shutil.copy(SUITES / "outside.py", project.folder)
    for outsider in outsiders:
        project.start([sys.executable, "outside.py", outsider], log=outsider)
        wait_for((project.folder / f"{outsider}.ready").exists, outsider)
    command = [*PYTEST, f"-n{workers}", "--dist=worksteal", "--junitxml=junit.xml", "test_it.py"]
    return project, project.watch(*command, options=["--on-hang=kill", *options])


def about(project, test, *types):
    return [event for event in project.events(*types) if event["test"] == f"test_it.py::{test}"]


STUCK = {
    "test_native_lock_cycle": ("deadlock", "certain", "waits for a mutex held by thread"),
    "test_python_lock_cycle": ("lock-order", "likely", "is blocked on a lock too"),
    "test_mutex_owner_exited": ("dead-owner", "certain", "does not exist in its process"),
    "test_another_thread_is_stuck_with_the_gil": ("deadlock", "certain", "waits for the GIL, held by thread"),
    "test_queue_beside_a_heartbeat": ("futex", "likely", "get (queue.py)"),
    "test_event_beside_a_timer_that_only_beats": ("futex", "likely", "not ended the wait"),
    "test_event_beside_an_open_listener": ("futex", "likely", "waits for a connection"),
    "test_join_beside_a_heartbeat": ("futex", "likely", "(stuck)"),
    "test_timed_wait_made_again": ("futex", "likely", "keeps timing out"),
    "test_distant_timeout": ("futex", "likely", "times out within"),
    "test_future_of_a_stuck_task": ("futex", "likely", "ThreadPoolExecutor"),
    "test_event_loop": ("event-loop", "likely", "event loop with nothing to do"),
    "test_child_reads_what_is_never_written": (
        "deadlock",
        "certain",
        "(cat), which waits on a pipe that only this test",
    ),
    "test_child_fills_its_pipe": ("full-pipe", "certain", "(yes), which is blocked writing to a pipe that only this"),
    "test_child_is_stopped": ("stopped", "certain", "(sh), which is stopped by a signal"),
    "test_daemon_keeps_the_pipe": ("inherited-pipe", "likely", "orphan"),
    "test_daemon_with_no_trace_of_its_worker": ("inherited-pipe", "likely", "orphan"),
    "test_lock_held_across_a_fork": ("fork-lock", "likely", "waits for child"),
    "test_producer_died": ("pipe", "likely", "a pipe that no other process"),
    "test_record_lock": ("file-lock", "likely", "record.lock, held by pid"),
    "test_inherited_lock": ("file-lock", "likely", "inherited.lock, held by pid"),
    "test_server_never_accepts": ("socket", "likely", "deaf.socket"),
    "test_server_never_answers": ("socket", "likely", "127.0.0.1"),
    "test_join_before_the_queue_is_emptied": ("full-pipe", "likely", "QueueFeederThread"),
    "test_task_is_stuck_in_a_process_pool": ("futex", "likely", "acquire (threading.py)"),
    "test_native_wait_for_a_thread_lost_in_a_fork": ("fork-lock", "likely", "waits for child"),
    "test_timeout_was_ignored": ("deadlock", "certain", "(timeout), which waits for child"),
    "test_setup": ("futex", "likely", "The setup of test_setup"),
    "test_ignores_sigterm": ("futex", "likely", "no timeout"),
    "test_sigterm_ends_the_wait": ("futex", "likely", "no timeout"),
}


@pytest.fixture(scope="module")
def stuck(tmp_path_factory):
    outsiders = ["idle_record_lock", "inherited_lock", "deaf_unix_server", "stuck_http_server"]
    project, monitor = start_suite(tmp_path_factory, "stuck", outsiders, workers=4, options=["--patience=8"])
    try:
        project.finish(monitor, timeout_s=340)
        keep_cases(project)
        yield project
    finally:
        project.close()


@pytest.mark.xdist_group("stuck")
@pytest.mark.parametrize("test", STUCK)
def test_a_hang_is_named_explained_and_ended(stuck, test):
    kind, confidence, words = STUCK[test]
    (hang,) = about(stuck, test, "hang")
    assert (hang["kind"], hang["confidence"]) == (kind, confidence)
    assert words in hang["summary"]
    assert "test_it.py:" in hang["summary"]
    assert hang["phase"] == ("setup" if test == "test_setup" else "call")
    assert hang["summary"] in stuck.read(f"out/{hang['evidence']}")
    assert [kill["reason"] for kill in about(stuck, test, "kill")] == ["hang"]
    assert [outcome for name, outcome in stuck.junit() if name == test] == ["failure"]


@pytest.mark.xdist_group("stuck")
def test_the_lock_is_traced_to_its_present_holder(stuck):
    assert f"pid {stuck.read('inherited_lock.ready')} " in about(stuck, "test_inherited_lock", "hang")[0]["summary"]


@pytest.mark.xdist_group("stuck")
def test_only_the_outsiders_are_left(stuck):
    wait_for(lambda: (left := stuck.survivors()) == running("outside.py", left), stuck.survivors)
    assert len(stuck.survivors()) == 4


HEALTHY = [
    line[4:].partition("(")[0]
    for line in (SUITES / "healthy.py").read_text().splitlines()
    if line.startswith("def test_")
]


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    outsiders = ["lock_holder_with_busy_child", "lock_file_owner", "sleepy_server", "busy_server", "proxy"]
    project, monitor = start_suite(
        tmp_path_factory, "healthy", [*outsiders, "trickle", "drip", "second_sleepy_server"], workers=8
    )
    try:
        project.finish(monitor, timeout_s=340)
        keep_cases(project)
        yield project
    finally:
        project.close()


@pytest.mark.xdist_group("healthy")
@pytest.mark.parametrize("test", HEALTHY)
def test_slow_work_is_left_alone(healthy, test):
    assert about(healthy, test, "hang", "kill", *([] if "unclear" in test else ["suspect"])) == []
    assert (test, "passed") in healthy.junit()


@pytest.mark.xdist_group("healthy")
def test_idle_workers_and_the_controller_raise_nothing(healthy):
    assert [event for event in healthy.events("hang", "suspect", "kill", "crash") if event["test"] is None] == []
    assert healthy.first("run_end")["exit_code"] == 0


@pytest.mark.xdist_group("healthy")
def test_every_suspicion_is_withdrawn(healthy):
    assert {event["id"] for event in healthy.events("suspect")} == {event["id"] for event in healthy.events("cleared")}


def test_when_many_hang_at_once_each_is_named_and_gets_native_stacks(project):
    project.write(
        "test_it.py",
        """
        import glob, threading, time
        def test_it(worker_id):
            open(f"{worker_id}.ready", "w").close()
            while len(glob.glob("*.ready")) < 6:
                time.sleep(0.05)
            threading.Event().wait()
        """,
    )
    project.watch(*PYTEST, "-p", "xdist", "-n6", "--dist=each", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})

    def explained():
        hangs = project.events("hang")
        return {hang["worker"] for hang in hangs if "[native]" in project.read(f"out/{hang['evidence']}")}

    wait_for(lambda: len(explained()) >= 6, explained)
    assert explained() == {f"gw{number}" for number in range(6)}


def test_slow_work_is_left_alone_when_py_spy_fails(project):
    shutil.copy(SUITES / "healthy.py", project.folder / "test_it.py")
    shutil.copy(SUITES / "outside.py", project.folder)
    tests = [*PYTEST, "-n3", "-k", "different_lines or asyncio_thread_runs or scheduler_signals"]
    monitor = with_py_spy(project, "touch asked; exit 1", "--hang-after=2", "--on-hang=kill", "--", *tests)
    assert project.finish(monitor) == 0
    assert (project.folder / "asked").exists()
    assert len(project.events("test_end")) == 3
    assert project.events("hang", "kill") == []


# As if the machine were so busy that the next scan of its open files would not be due for a long time.
SLOW_SCANS = """
from gputop_tests.sources.waits import holders
scan = holders.Holders._scan
holders.Holders._scan = lambda self, max_age_s: scan(self, 600)
"""
TWO_WAITS = """
    import socket, subprocess

    def test_is_looked_at_while_it_waits_on_a_pipe():
        subprocess.check_output(["sleep", "2"])

    def test_makes_a_connection_after_that():
        assert socket.create_connection(("127.0.0.1", int(open("sleepy_server.ready").read()))).recv(1)
"""


def test_no_verdict_rests_on_a_scan_of_open_files_from_before_the_wait(project):
    project.write("test_it.py", TWO_WAITS)
    project.start([sys.executable, SUITES / "outside.py", "sleepy_server"], log="server")
    wait_for((project.folder / "sleepy_server.ready").exists)
    assert project.finish(with_patch(project, SLOW_SCANS, "--hang-after=2", "--", *PYTEST)) == 0
    assert project.events("hang", "suspect") == []


def test_a_wait_that_an_alarm_will_end_is_left_alone(project):
    shutil.copy(SUITES / "alarms.py", project.folder / "test_it.py")
    shutil.copy(SUITES / "outside.py", project.folder)
    assert project.finish(project.watch(*PYTEST, options=["--on-hang=kill"])) == 0
    assert project.events("hang", "kill") == []


UNCLEAR = {
    "test_spin": ("spin", "stand still"),
    "test_child_spins": ("spin", "which burns"),
    "test_python_spin": ("spin", "stand still"),
    # On busy cores, a loop that yields gets so little CPU time that it is rightly called a poll.
    "test_yielding_spin_that_counts": ("spin|poll-loop", "stand still|almost nothing to do"),
    "test_terminal": ("terminal-wait", "/dev/pts/"),
    # The last look may catch its loop awake, and then only the coroutine shows that it is an event loop.
    "test_keep_alives_are_not_data": ("poll-loop", "event loop|Its coroutine stands at"),
    "test_child_only_logs": ("waking-thread", "wakes|keeps waking"),
    "test_long_sleep": ("long-sleep", "asleep for up to 24 h"),
    "test_stale_lock_file": ("poll-loop", "build.lock"),
    "test_retries": ("retry-loop", "connection refused, attempt"),
}


@pytest.fixture(scope="module")
def unclear(tmp_path_factory):
    # Each stays a suspect for some more looks, any of which could end it.
    with released_run(tmp_path_factory.mktemp("unclear"), "unclear", UNCLEAR, 2, ["--on-hang=kill"], linger_s=1) as run:
        yield run


@pytest.mark.xdist_group("unclear")
@pytest.mark.parametrize("test", UNCLEAR)
def test_what_cannot_be_told_from_work_is_a_suspect(unclear, test):
    project, suspect = unclear[0], unclear[1][test]
    assert suspect["type"] == "suspect"
    assert re.fullmatch(UNCLEAR[test][0], suspect["kind"])
    assert re.search(UNCLEAR[test][1], suspect["summary"])
    assert "confidence" not in suspect
    assert test in project.read(f"out/{suspect['evidence']}")
    assert about(project, test, "kill") == []


def test_a_childs_log_is_not_progress_long_before_a_verdict_is_due(project):
    # With this much time, as by default, several looks come before the one that reads every stack.
    shutil.copy(SUITES / "unclear.py", project.folder / "test_it.py")
    project.watch(*PYTEST, "-k", "test_child_only_logs", hang_after=12)
    assert project.first("hang", "suspect")["kind"] == "waking-thread"


PATIENCE = """
    import threading, time, pytest

    def poll(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(0.05)

    def test_polls_for_ever():
        poll(1e9)

    @pytest.mark.gputop(patience="5m")
    def test_has_more_patience():
        poll(9)

    @pytest.mark.timeout(600)
    def test_blocks_under_pytest_timeouts_alarm():
        threading.Event().wait()
"""


def test_ini_options_and_markers_set_the_patience(project):
    project.write("test_it.py", PATIENCE)
    ini = [
        "gputop_hang_after=1",
        "gputop_patience=6",
        "gputop_on_hang=kill",
        "gputop_on_suspect=kill",
        "gputop_out=out",
    ]
    assert project.finish(project.start([*PYTEST, "--gputop", "-n4", *(f"-o{each}" for each in ini)])) == 1
    kills = {kill["test"].partition("::")[2]: kill for kill in project.events("kill")}
    assert {test: kill["reason"] for test, kill in kills.items()} == {
        "test_polls_for_ever": "suspect",
        "test_blocks_under_pytest_timeouts_alarm": "hang",
    }
    assert kills["test_polls_for_ever"]["summary"].startswith("The patience of 6 s ran out.")
    assert "SIGALRM" not in kills["test_blocks_under_pytest_timeouts_alarm"]["summary"]
    assert '"next_step":"kill"' in project.read("out/samples.jsonl")
