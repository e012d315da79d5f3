"""pytest with no probe in it, watched by the real command."""

import os
import shutil
import signal
import sys

import psutil
import pytest
from attaching import GATED, LEAN, STUCK, XDIST, attach, needs_ptrace, open_gate, says, start_pytest, workers
from harness import PYTEST, wait_for

pytestmark = needs_ptrace

WAIT = "import threading\n"
IN_SETUP = """
    import pytest, threading

    @pytest.fixture
    def never():
        threading.Event().wait()

    class TestIt:
        @pytest.mark.parametrize("x", ["a (call) [b]"])
        def test_a(self, x, never):
            pass
"""
PLACES = {
    "collection": (WAIT + "threading.Event().wait()", "test_it.py", "collection"),
    "setup": (IN_SETUP, "test_it.py::TestIt::test_a[a (call) [b]]", "setup"),
    "emptied environment": (
        WAIT + "import os\ndef test_a():\n os.environ.clear()\n threading.Event().wait()",
        "test_it.py::test_a",
        "call",
    ),
    "exit": (WAIT + "def test_a(): threading.Thread(target=threading.Event().wait).start()", None, "exit"),
}


@pytest.mark.parametrize(("suite", "test", "phase"), PLACES.values(), ids=PLACES)
def test_a_hang_is_placed(project, suite, test, phase):
    attach(project, start_pytest(project, suite, until=None).pid)
    hang = project.first("hang")
    assert (hang["worker"], hang["test"], hang["phase"]) == ("main", test, phase)
    assert "ends the whole pytest run" in workers(project)["main"]["on_kill"]


def test_a_worker_stands_for_its_run_and_a_kill_lets_that_finish(project):
    run = start_pytest(project, STUCK, "-n3", "--junitxml=junit.xml")
    monitor = attach(project, "--on-hang=kill", psutil.Process(run.pid).children()[0].pid)
    assert project.finish(run) == 1
    assert project.finish(monitor) == 1
    assert project.first("run_start")["pid"] == run.pid
    assert {"controller", "gw0", "gw1", "gw2"} <= workers(project).keys()
    assert workers(project)["controller"]["coordinator"]
    (verdict,) = project.events("hang", "suspect", "crash")
    assert verdict["test"] == "test_it.py::test_stuck"
    assert "about to wait" in project.read(f"out/{verdict['evidence']}")
    assert project.junit() == [("test_after", "passed"), ("test_before", "passed"), ("test_stuck", "error")]


def test_a_slow_start_and_an_idle_worker_that_keeps_its_last_tests_name_get_no_verdict(project):
    busy = "import os, time\nend = time.time() + 3\nwhile 'PYTEST_XDIST_WORKER' in os.environ and time.time() < end:\n"
    project.write("conftest.py", busy + "    open(__file__).read()\n")
    suite = """
        import pytest, time

        @pytest.fixture
        def broken():
            yield
            raise RuntimeError("pytest now leaves its variable set")

        def test_error(broken):
            pass

        def test_slow():
            time.sleep(5)
    """
    assert project.finish(attach(project, start_pytest(project, suite, "-n2", until=None).pid)) == 0
    assert "test_it.py::test_slow" in [each["test"] for each in project.events("test_start")]
    assert not project.events("hang", "suspect")


def test_a_crash_is_put_on_the_worker_that_crashed(project):
    run = start_pytest(project, GATED + "        import ctypes; ctypes.string_at(0)\n", "-n2", "--max-worker-restart=1")
    monitor = attach(project, run.pid, hang_after=600)
    started = project.first("test_start")
    open_gate(project)
    assert project.finish(monitor) == 0
    (crash,) = project.events("crash")
    assert (crash["worker"], crash["test"], crash["signal"]) == (started["worker"], started["test"], signal.SIGSEGV)


def test_a_hang_that_clears_exits_with_0(project):
    suite = GATED + "\n    def test_then():\n        import time; time.sleep(2)\n"
    monitor = attach(project, "--patience=2", start_pytest(project, suite).pid)
    project.first("hang")
    open_gate(project)
    assert project.finish(monitor) == 0
    assert project.events("cleared")


def test_leaving_does_not_touch_the_run(project):
    run = start_pytest(project, GATED)
    for number in (signal.SIGINT, signal.SIGTERM):
        monitor = attach(project, run.pid, hang_after=600, out=number.name)
        project.first("test_start", out=number.name)
        os.killpg(monitor.pid, number)
        assert project.finish(monitor) == 128 + number
        assert not project.events("kill", "cancel", "run_end", out=number.name)
    open_gate(project)
    assert project.finish(run) == 0


def test_a_script_that_calls_pytest_behind_a_wrapper_is_found_and_its_nested_pytest_is_not(project):
    project.write("inner/test_inner.py", STUCK)
    nested = [*PYTEST, "inner"]
    project.write("test_it.py", f"import subprocess\ndef test_outer(): subprocess.run({nested})")
    project.write("go.py", "import pytest\npytest.main(['test_it.py'])")
    run = project.start(["sh", "-c", f"{sys.executable} go.py; true"], log="run", env=LEAN)
    wait_for((project.folder / "stuck").exists)
    attach(project, run.pid)
    assert project.first("hang")["test"] == "test_it.py::test_outer"
    assert [each["runner"] for each in project.events("worker_start") if each["runner"] != "command"] == ["pytest"]


def test_run_falls_back_on_it_when_the_probe_is_lost(project):
    project.write("test_it.py", STUCK)
    kept = [f"{name}={project.env[name]}" for name in ("HARNESS_TOKEN", "PYTEST_DEBUG_TEMPROOT")]
    lost = ["env", "-i", *kept, "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", *PYTEST, *XDIST, "-n2", "--junitxml=junit.xml"]
    assert project.finish(project.watch(*lost, options=["--on-hang=kill"])) == 1
    (hang,) = project.events("hang")
    assert (hang["test"], hang["worker"][:2]) == ("test_it.py::test_stuck", "gw")
    assert ("test_after", "passed") in project.junit()


def test_it_leaves_the_probes_supervisor_alone_and_takes_over_when_that_monitor_is_gone(project):
    project.write("test_it.py", STUCK)
    owner = project.watch(*PYTEST, options=["--on-hang=kill"], hang_after=600)
    wait_for(lambda: project.read("out/samples.jsonl").count('"sample"') > 5)
    (worker,) = [each for each in project.events("worker_start") if each["runner"] == "pytest"]
    root = project.first("run_start")["pid"]
    assert worker["pid"] != root
    owner.kill()
    owner.wait()
    attach(project, root, out="second")
    hang = project.first("hang", out="second")
    assert (hang["pid"], hang["test"]) == (worker["pid"], "test_it.py::test_stuck")


@pytest.mark.skipif(os.geteuid() == 0 and not shutil.which("setpriv"), reason="needs setpriv to give up root's powers")
def test_without_ptrace_it_says_so_and_calls_no_idle_worker_hung(project):
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--securebits=+noroot,+noroot_locked"]
    prefix = powerless if os.geteuid() == 0 else []
    # The kernel lets nobody without CAP_SYS_PTRACE trace a process that is not dumpable.
    project.write("conftest.py", "import ctypes\nassert ctypes.CDLL(None).prctl(4, 0, 0, 0, 0) == 0\n")
    suite = "import pathlib, time\ndef test_a():\n pathlib.Path('stuck').touch()\n time.sleep(6)"
    run = start_pytest(project, suite, "-n2", prefix=prefix)
    monitor = attach(project, "--on-hang=kill", run.pid, prefix=prefix)
    says(project, "ptrace was refused")
    assert project.finish(run) == 0
    assert project.finish(monitor) == 0
    assert len(workers(project)) == 3
    assert not project.events("hang")
