"""Nothing that an interrupted test leaves in its process may cost another test."""

import pytest
from harness import PYTEST_WITH_PLUGINS, linux_only

pytestmark = linux_only
PRELUDE = """
    import asyncio, concurrent.futures, fcntl, functools, http.server, multiprocessing, os, queue, subprocess, sys
    import threading, time, weakref, pytest

    def hang(): threading.Event().wait()

    def start(work): threading.Thread(target=work, name="helper", daemon=True).start()

    # A process that starts within a clock tick of a shared fixture might be that fixture's.
    def test_before(shared): time.sleep(0.05)
"""
AT_THE_PATIENCE = ["--on-suspect=kill", "--patience=3"]
IN_USE = "a process that was ended with the test is still in use"
LEFTOVERS = {
    "a shared thread in the test's job": (
        "thread 'helper' has not finished",
        """
    @pytest.fixture(scope="session")
    def shared():
        def work():
            while True: jobs.get()()
        jobs = queue.Queue()
        start(work)
        return jobs

    def test_stuck(shared): shared.put(hang); hang()
    def test_after(shared): shared.put((done := threading.Event()).set); assert done.wait(20)
    """,
    ),
    "a timer that keeps setting the next": (
        "thread 'beat' has not finished",
        """
    @pytest.fixture
    def shared(): pass

    def beat():
        timer = threading.Timer(0.1, beat)
        timer.name = "beat"
        timer.start()

    def test_stuck(): beat(); hang()
    def test_after(): assert "beat" not in [each.name for each in threading.enumerate()]
    """,
    ),
    "a shared event loop with the test's task": (
        "the test's tasks have not finished",
        """
    @pytest.fixture(scope="session")
    def shared(): return asyncio.new_event_loop()

    def test_stuck(shared): shared.run_until_complete(asyncio.Event().wait())
    def test_after(shared): assert not asyncio.all_tasks(shared)
    """,
    ),
    "another thread's event loop with the test's task": (
        "the test's tasks have not finished",
        """
    @pytest.fixture(scope="session")
    def shared():
        start((loop := asyncio.new_event_loop()).run_forever)
        return loop

    def test_stuck(shared): asyncio.run_coroutine_threadsafe(asyncio.Event().wait(), shared).result()
    def test_after(shared): assert not asyncio.all_tasks(shared)
    """,
    ),
    "a shared pool whose workers the test started": (
        IN_USE,
        """
    @pytest.fixture(scope="session")
    def shared(): return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))

    def test_stuck(shared): shared.submit(abs, 1).result(); hang()
    def test_after(shared): assert shared.submit(abs, -1).result() == 1
    """,
    ),
    "a cached server that the test started": (
        IN_USE,
        """
    @pytest.fixture(scope="session")
    def shared(): return functools.cache(lambda: subprocess.Popen(["sleep", "600"]))

    def test_stuck(shared): shared(); hang()
    def test_after(shared): assert shared().poll() is None; shared().kill()
    """,
    ),
    "clean-up that the test did not reach": (
        "the test did not reach its own clean-up (environ)",
        """
    @pytest.fixture
    def shared(): pass

    def test_stuck():
        os.environ["HIP_VISIBLE_DEVICES"] = "7"
        hang()
        del os.environ["HIP_VISIBLE_DEVICES"]

    def test_after(): assert os.environ.get("HIP_VISIBLE_DEVICES") != "7"
    """,
    ),
}


def retirements(project, source, *arguments, options=("--on-hang=kill", "--patience=4")):
    project.write("test_it.py", PRELUDE + source)
    monitor = project.watch(*PYTEST_WITH_PLUGINS, "--junitxml=junit.xml", *arguments, options=options, hang_after=1)
    assert project.finish(monitor) == 1
    assert project.junit() == [("test_after", "passed"), ("test_before", "passed"), ("test_stuck", "failure")]
    assert [(each["test"], each["how"]) for each in project.events("kill")] == [("test_it.py::test_stuck", "interrupt")]
    return [each["why"] for each in project.events("ending") if each["step"] == "retire"]


@pytest.mark.parametrize("leftover", LEFTOVERS)
def test_a_new_process_goes_on_after(project, leftover):
    why, source = LEFTOVERS[leftover]
    assert retirements(project, source) == [why]


def test_a_new_process_goes_on_after_a_test_that_polled_a_stuck_shared_engine(project):
    source = """
    def serve(jobs):
        while True:
            job = jobs.get()
            job()

    @pytest.fixture(scope="session")
    def shared():
        jobs = multiprocessing.Queue()
        multiprocessing.get_context("fork").Process(target=serve, args=[jobs], daemon=True).start()
        return jobs

    def run(jobs, job):
        jobs.put(job)
        while not os.path.exists("done"): time.sleep(0.1)

    def test_stuck(shared): run(shared, hang)
    def test_after(shared): run(shared, functools.partial(os.mkdir, "done"))
    """
    (why,) = retirements(project, source, options=AT_THE_PATIENCE)
    assert why.endswith("may be stuck too")


def test_the_tests_variables_are_freed_and_idle_threads_keep_the_process(project):
    source = """
    class Tensor: pass
    made = weakref.WeakSet()

    @pytest.fixture(scope="session")
    def shared():
        def beat():
            while True: time.sleep(900)
        def drain():
            for line in server.stdout: print(line)
        server, pool = subprocess.Popen(["cat"], stdin=-1, stdout=-1), concurrent.futures.ThreadPoolExecutor()
        pool.submit(abs, 1)
        web = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
        for work in (beat, drain, queue.Queue().get, web.serve_forever, asyncio.new_event_loop().run_forever):
            start(work)
        yield
        server.kill()

    @pytest.fixture
    def memory(): assert not made

    def test_stuck():
        made.add(tensor := Tensor())
        tensor.graph = tensor
        fcntl.flock(lock := open("lock", "w"), fcntl.LOCK_EX)
        child = subprocess.Popen(["cat"], stdin=-1, stdout=-1)
        try:
            os.chdir("/")
            child.wait()
        finally:
            os.chdir(os.path.dirname(__file__))

    @pytest.mark.filterwarnings("error")
    def test_after(memory):
        with open("lock", "w") as lock: fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    """
    assert retirements(project, source, options=AT_THE_PATIENCE) == []


def test_the_variables_of_a_stuck_teardown_are_freed(project):
    source = """
    @pytest.fixture
    def shared(): pass

    @pytest.fixture
    def locked():
        fcntl.flock(lock := open("lock", "w"), fcntl.LOCK_EX)
        yield
        hang()

    def test_stuck(locked): pass
    def test_after(): fcntl.flock(open("lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    """
    assert retirements(project, source) == []


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_retirement_that_is_stuck_too_is_cut_short(project, workers):
    source = """
    @pytest.fixture(scope="session")
    def shared():
        with concurrent.futures.ThreadPoolExecutor(1, "pool") as pool: yield pool

    def test_stuck(shared): shared.submit(hang).result()
    def test_after(shared): assert shared.submit(abs, -1).result() == 1
    """
    assert retirements(project, source, workers, options=AT_THE_PATIENCE) == ["thread 'pool_0' has not finished"]
    assert {each["test"] for each in project.events("hang", "suspect", "crash")} <= {"test_it.py::test_stuck"}
    (warning,) = (each for each in project.events("warning") if each["kind"] == "teardown-cut-short")
    assert "in shared" in warning["summary"]
    assert "were all torn down" in project.read("log.err").partition("gputop-tests: 1 ")[2]
