"""After a kill, the stuck test fails once and every other test runs once."""

import os
import re
import shutil
import sys
from collections import Counter

import pytest
from harness import PYTEST, PYTEST_WITH_PLUGINS, linux_only, wait_for

pytestmark = linux_only

COUNTING = """
    import os
    import pytest

    @pytest.fixture(autouse=True)
    def count(request):
        with open("ran", "a") as file:
            file.write(request.node.name + "\\n")
"""
# No exception can end this wait, so it takes a kill.
NATIVE = """
    import ctypes

    def hang():
        lock = ctypes.create_string_buffer(64)
        ctypes.CDLL(None).pthread_mutex_lock(lock)
        ctypes.CDLL(None).pthread_mutex_lock(lock)
"""
FIRST = """
    import pytest
    from native import hang

    def test_a(record_property, worker_id):
        # xdist cannot send such a thing at all.
        record_property("anything", object() if worker_id == "master" else 1)

    def test_fails():
        assert 1 == 2

    @pytest.mark.skip(reason="not today")
    def test_skipped():
        pass

    def test_stuck():
        print("last words")
        hang()

    def test_b():
        pass
"""
SECOND = """
    import pytest
    from native import hang

    @pytest.fixture
    def device():
        yield
        hang()

    def test_c():
        pass

    def test_stuck_in_teardown(device):
        pass

    def test_stuck_last():
        hang()
"""
EXPECTED = {
    "test_a": "passed",
    "test_b": "passed",
    "test_c": "passed",
    "test_fails": "failure",
    "test_skipped": "skipped",
    "test_stuck": "failure",
    "test_stuck_in_teardown": "failure",
    "test_stuck_last": "failure",
}
KILL = ["--on-hang=kill"]


@pytest.fixture
def suite(project):
    project.write("native.py", NATIVE)
    project.write("conftest.py", COUNTING)
    project.write("test_first.py", FIRST)
    project.write("test_second.py", SECOND)
    return project


def run(project, *arguments, pytest_command=PYTEST):
    return project.finish(
        project.watch(*pytest_command, "--junitxml=junit.xml", *arguments, options=KILL, hang_after=1)
    )


def assert_each_ran_once(project, times=1):
    assert project.junit() == sorted([*EXPECTED.items()] * times)
    assert Counter(project.read("ran").split()) == dict.fromkeys(EXPECTED.keys() - {"test_skipped"}, times)
    summaries = re.findall(r"\d+ failed, \d+ passed, \d+ skipped", project.read("log.out"))
    assert summaries == [f"{4 * times} failed, {3 * times} passed, {times} skipped"]
    assert len(project.events("test_end")) == len(project.events("test_start")) == len(EXPECTED) * times
    wait_for(lambda: not project.survivors(), project.survivors)


def test_under_xdist(suite):
    # A scheduler does this when a kill comes between its check that the worker is up and its command.
    late_command = """
    def pytest_testnodedown(node, error):
        if error:
            node.send_runtest_some([])
    """
    suite.write("conftest.py", COUNTING + late_command)
    assert run(suite, "-n2", "--dist=worksteal", "--max-worker-restart=1") == 1
    assert_each_ran_once(suite)
    assert "last words" in suite.read("junit.xml")


def test_under_dist_each(suite):
    assert run(suite, "-n2", "--dist=each") == 1
    assert_each_ran_once(suite, times=2)


def test_without_xdist_a_wrappers_other_steps_run_once_and_see_pytests_code(suite):
    suite.write(
        "ci.sh", 'echo before >> steps; "$@" > piped; echo "after $?" >> steps; cat piped; cp junit.xml kept.xml'
    )
    # The script itself exits with 0, but a kill is never a success.
    assert run(suite, pytest_command=["sh", "ci.sh", *PYTEST]) == 1
    assert suite.read("steps") == "before\nafter 1\n"
    assert suite.junit("kept.xml") == sorted(EXPECTED.items())
    assert_each_ran_once(suite)
    assert {event["worker"] for event in suite.events("kill", "test_start")} == {"main"}
    assert "assert 1 == 2" in suite.read("junit.xml")
    assert "pthread_mutex_lock(lock)" in suite.read("junit.xml")
    assert float(re.search(r"skipped.* in ([\d.]+)s", suite.read("log.out"))[1]) >= 3


def test_a_pass_from_before_the_kill_keeps_its_duration_and_output(project):
    project.write(
        "test_it.py",
        """
        import ctypes, time
        def test_plain(): time.sleep(0.3)
        def test_prints(): print("said before")
        def test_crashes(): ctypes.string_at(0)
        """,
    )
    assert run(project, "-rP") == 1
    assert float(re.search(r'name="test_plain" time="([\d.]+)"', project.read("junit.xml"))[1]) >= 0.3
    assert "said before" in project.read("log.out")


@pytest.mark.parametrize("workers", ["0", "2"])
def test_beside_other_plugins(suite, workers):
    suite.write("test_first.py", FIRST.replace("assert 1 == 2", "pytest.fail('for good')"))
    plugins = ["--reruns=2", "--rerun-except=for good", "--timeout=600", "--timeout-method=thread", "--cov=."]
    assert run(suite, f"-n{workers}", *plugins, "-o", "faulthandler_timeout=9", pytest_command=PYTEST_WITH_PLUGINS) == 1
    assert_each_ran_once(suite)


@pytest.mark.parametrize("workers", ["0", "1"])
def test_kills_in_a_call_and_in_a_teardown_count_towards_maxfail(suite, workers):
    assert run(suite, f"-n{workers}", "--maxfail=3") in (1, 2)
    assert suite.read("ran").split()[-1] == "test_stuck_in_teardown"
    assert [outcome for _, outcome in suite.junit()].count("failure") == 3


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_file_that_hangs_on_import_fails_alone(project, workers):
    project.write("test_bad.py", "import threading\nthreading.Event().wait()\n")
    project.write("test_good.py", "def test_good():\n    pass\n")
    assert run(project, f"-n{workers}") == 1
    assert (project.first("hang")["phase"], project.first("hang")["test"]) == ("collection", "test_bad.py")
    assert project.junit() == [("test_bad", "error"), ("test_good", "passed")]


@pytest.mark.parametrize(("workers", "worker"), [("0", "main"), ("1", "gw0")])
def test_a_thread_that_holds_up_the_exit(project, workers, worker):
    project.write(
        "test_it.py", "import threading\ndef test_it():\n    threading.Thread(target=threading.Event().wait).start()"
    )
    run(project, f"-n{workers}")
    hang = project.first("hang")
    assert (hang["worker"], hang["phase"], hang["test"], hang["kind"]) == (worker, "exit", None, "exit-thread")
    assert project.junit() == [("test_it", "passed")]
    assert project.first("kill")["phase"] == "exit"


def test_a_stuck_controller(project):
    project.write(
        "conftest.py",
        """
        import os, threading
        def pytest_runtest_logfinish():
            if "PYTEST_XDIST_WORKER" not in os.environ:
                threading.Event().wait()
        """,
    )
    project.write("test_it.py", "def test_it():\n    pass\n")
    assert run(project, "-n2") != 0
    assert project.first("hang")["worker"] == "controller"
    assert "conftest.py:5" in project.first("hang")["summary"]
    assert ("test_it", "passed") in project.junit()
    wait_for(lambda: not project.survivors(), project.survivors)


def test_a_worker_that_waits_for_a_stuck_one_is_spared(project):
    project.write(
        "test_it.py",
        """
        import fcntl, os, threading, time

        def test_holder():
            with open("shared.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                open("held", "w").close()
                threading.Event().wait()

        def test_waiter():
            while not os.path.exists("held"):
                time.sleep(0.01)
            with open("shared.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
        """,
    )
    assert run(project, "-n2") == 1
    assert project.junit() == [("test_holder", "failure"), ("test_waiter", "passed")]


FREEZER = "/sys/fs/cgroup/freezer"


@pytest.mark.skipif(not os.access(FREEZER, os.W_OK), reason="needs root and cgroup v1's freezer to outlast SIGKILL")
@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_worker_that_survives_sigkill_is_reported_and_left(project, workers):
    group = f"{FREEZER}/gputop-test-{os.getpid()}"
    project.write(
        "test_it.py",
        f"""
        import os, pathlib
        def test_frozen():
            pathlib.Path("{group}/cgroup.procs").write_text(str(os.getpid()))
            pathlib.Path("{group}/freezer.state").write_text("FROZEN")
        def test_after():
            pass
        """,
    )
    os.mkdir(group)
    try:
        command = [*PYTEST, f"-n{workers}", "--junitxml=junit.xml"]
        assert project.finish(project.watch(*command, options=["--test-timeout=2"], hang_after=60)) == 1
        assert "survivor" in [warning["kind"] for warning in project.events("warning")]
        assert project.junit() == [("test_after", "passed"), ("test_frozen", "failure")]
    finally:
        with open(f"{group}/freezer.state", "w") as state:
            state.write("THAWED")
        project.close()
        wait_for(lambda: not project.read(f"{group}/cgroup.procs"), "the group to empty")
        os.rmdir(group)


# The oldest of everything, then the middle. The newest is what the other tests use.
VERSIONS = [("3.8", "pytest==7.0.1", "pytest-xdist==3.3.1"), (None, "pytest==8.3.5", "pytest-xdist==3.6.1")]


@pytest.mark.parametrize(("python", "pytest_version", "xdist_version"), VERSIONS)
def test_in_an_older_environment_without_this_tool(suite, tmp_path_factory, python, pytest_version, xdist_version):
    uv = shutil.which("uv", path=suite.env["PATH"]) or pytest.skip("needs uv")
    environment = tmp_path_factory.mktemp("environment")
    interpreter = os.environ.get("OLDEST_PYTHON", python) if python else sys.executable
    for step in (
        ["venv", "--no-python-downloads", "-p", interpreter, environment],
        ["pip", "install", "-p", environment, pytest_version, xdist_version, "pytest-forked"],
    ):
        made = suite.call([uv, *step])
        if made.returncode:
            pytest.skip(f"needs Python {interpreter} and a package index: {made.stderr[-200:]}")
    for arguments in ([], ["-n2", "--dist=loadfile"]):
        for name in ("ran", "log.out"):
            (suite.folder / name).unlink(missing_ok=True)
        assert run(suite, "-q", *arguments, pytest_command=[environment / "bin/pytest"]) == 1
        assert_each_ran_once(suite)
        assert all("test_" in hang["summary"] and ".py:" in hang["summary"] for hang in suite.events("hang"))
    # pytest-forked does not work with the newest pytest.
    suite.write("test_first.py", "import native\ndef test_stuck(): native.hang()\ndef test_b(): pass")
    assert run(suite, "--forked", "test_first.py", pytest_command=[environment / "bin/pytest"]) == 1
    assert suite.junit() == [("test_b", "passed"), ("test_stuck", "failure")]
