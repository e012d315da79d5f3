"""Interrupting, retiring and killing, on real pytest."""

import json
import sys
from pathlib import Path

import pytest
from harness import PYTEST_WITH_PLUGINS, linux_only, wait_for

from gputop_tests.probe import protocol

pytestmark = linux_only
JUNIT = [*PYTEST_WITH_PLUGINS, "--junitxml=junit.xml"]
CONFTEST = """
    import os, signal, subprocess, pytest

    def note(step): print(step, file=open("steps", "a"))

    signal.signal(signal.SIGRTMIN + 9, lambda *_: note("signalled"))

    @pytest.fixture(scope="session", autouse=True)
    def server():
        note("load")
        # Its teardown waits until every copy of the pipe is closed, and a forked child has one.
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
            yield process
        note("unload")
"""


def run(project, source, *arguments, pytest=JUNIT):
    project.write("conftest.py", CONFTEST)
    project.write("test_it.py", source)
    code = project.finish(project.watch(*pytest, *arguments, options=["--on-hang=kill"], hang_after=1))
    project.hows = {each["test"].partition("::")[2]: each["how"] for each in project.events("kill")}
    assert len(project.hows) == len(project.events("kill"))
    assert project.events("crash") == []
    return code


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_an_interrupted_test_fails_once_and_the_process_goes_on(project, workers):
    source = """
        import asyncio, contextlib, os, subprocess, threading, unittest, pytest
        from conftest import note

        def hang(): threading.Event().wait()

        @pytest.fixture
        def helper():
            process = subprocess.Popen(["sleep", "600"])
            yield
            note(f"helper-{process.poll()}")

        @pytest.fixture
        def stuck_setup(): hang()

        @pytest.fixture
        def stuck_teardown():
            yield
            hang()

        # A process that starts within a clock tick of a shared fixture might be that fixture's.
        def test_before(): threading.Event().wait(0.05)

        def test_child(helper):
            os.system("setsid env -i HARNESS_TOKEN=$HARNESS_TOKEN sleep 600 &")
            with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as child:
                child.wait()

        @pytest.mark.xfail
        def test_swallows():
            with contextlib.suppress(BaseException):
                hang()

        @pytest.mark.flaky(reruns=2)
        def test_flaky():
            note("flaky")
            asyncio.run(asyncio.Event().wait())

        def test_setup(stuck_setup): pass
        def test_teardown(stuck_teardown): pass

        class TestCase(unittest.TestCase):
            @unittest.expectedFailure
            def test_unit(self): hang()

        def test_after(server): assert server.poll() is None
    """
    assert run(project, source, workers) == 1
    stuck = ["test_child", "test_flaky", "test_setup", "test_swallows", "test_teardown", "test_unit"]
    assert project.junit() == [
        ("test_after", "passed"),
        ("test_before", "passed"),
        *((name, "failure") for name in stuck),
    ]
    assert "6 failed, 2 passed in" in project.read("log.out")
    assert list(project.hows.values()) == ["interrupt"] * 6
    assert project.read("steps").split() == ["load", "helper-None", "flaky", "unload"]
    assert project.read("junit.xml").count("Stacks, innermost first") >= 6
    assert [each for each in project.survivors() if each.name() in ("sleep", "yes")] == []


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_an_unfit_process_tears_its_session_down_and_a_new_one_goes_on(project, workers):
    source = """
        import multiprocessing, threading

        CACHE = threading.Lock()

        def hang(): threading.Event().wait()

        def test_leaks_a_lock(): CACHE.acquire()

        def test_needs_the_lock():
            try:
                with CACHE: pass
            finally:
                print("the frame has moved on")

        def test_server(server): server.wait()

        def test_between(server):
            with CACHE: assert server.poll() is None

        def test_last():
            threading.Thread(target=threading.Event().wait).start()
            pool = multiprocessing.Pool(2)
            workers = multiprocessing.active_children()
            try:
                pool.apply(hang)
            finally:
                # Give the pool its chance to replace them while the server's pipe is still open.
                for worker in workers: worker.join()
                threading.Event().wait(0.3)
    """
    assert run(project, source, workers) == 1
    assert project.hows == dict.fromkeys(["test_needs_the_lock", "test_server", "test_last"], "interrupt")
    assert "3 failed, 2 passed" in project.read("log.out")
    assert project.read("steps").split() == ["load", "unload"] * 3
    wait_for(lambda: not project.survivors(), project.survivors, 10)


def test_a_kill_keeps_what_the_test_had_said(project):
    source = """
        import ctypes, logging, pytest

        @pytest.fixture
        def device():
            yield
            shape, api_token = (2 * 4, 2**12), "Zq81" + "LmWx0Pa7Kd93"
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)

        def test_before(): logging.error("an earlier %s", "record")

        def test_stuck(device, record_property):
            record_property("model", "flux")
            logging.error("shard %d is missing", 3)
            raise ValueError("wrong " + "logits")
    """
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "--junitxml=junit.xml", "--alluredir=allure"]
    assert run(project, source, "--showlocals", pytest=command) == 1
    assert project.hows == {"test_stuck": "kill"}
    assert [each["step"] for each in project.events("ending")] == ["kill"]
    for text in (project.read("log.out"), project.read("junit.xml")):
        assert all(each in text for each in ("shard 3 is missing", "wrong logits", "(8, 4096)"))
        assert "earlier record" not in text and "Zq81LmWx0Pa7Kd93" not in text
    assert '<property name="model" value="flux"' in project.read("junit.xml")
    results = [json.loads(each.read_text()) for each in project.folder.glob("allure/*-result.json")]
    assert sorted((each["fullName"], each["status"]) for each in results) == [
        ("test_it#test_before", "passed"),
        ("test_it#test_stuck", "broken"),
    ]


def test_a_kill_is_withdrawn_if_the_test_may_have_finished(scripted_probe):
    probe, runner = scripted_probe, scripted_probe.runner
    note = Path(probe.folder.path, f"{protocol.ENDED}{probe.pid}")
    probe.say("hello", {"name": "main", "session": probe.pid, "resumable": True})
    probe.say("start", "test_a")
    info = probe.poll()[0]
    probe.say("settled")
    assert not runner.claim(info, "", "") and not note.exists()
    probe.poll()
    assert not runner.claim(info, "", "")
    probe.say("end", "passed")
    probe.say("start", "test_b")
    probe.poll()
    assert runner.claim(info, "", "") and json.loads(note.read_text())["test"] == "test_b"


def test_a_handler_that_raises_when_a_child_is_ended_costs_no_other_test(project):
    project.write(
        "test_it.py",
        """
        import signal, subprocess, threading

        def complain(*_):
            raise RuntimeError("a child has died")

        def test_stuck():
            signal.signal(signal.SIGCHLD, complain)
            subprocess.Popen(["sleep", "600"])
            threading.Event().wait()

        def test_after():
            assert signal.getsignal(signal.SIGCHLD) is complain
        """,
    )
    assert project.finish(project.watch(*JUNIT, options=["--on-hang=kill"], hang_after=1)) == 1
    assert project.junit() == [("test_after", "passed"), ("test_stuck", "failure")]
