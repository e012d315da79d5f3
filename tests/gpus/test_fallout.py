"""One bad test costs one test, whatever it leaves on the GPU: real pytest runs beside stand-in drivers."""

import json
import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from gpu_support import HOST_PID
from gpu_trees import GIB, AmdTree
from harness import PYTEST, linux_only, running

pytestmark = linux_only
JUNIT = [*PYTEST, "--junitxml=junit.xml"]
KILL = ["--on-hang=kill"]
ON_AMD = """
import ctypes, os, pathlib, subprocess, sys, threading, time, pytest
from gpu_trees import GIB, AmdTree

tree, samples, events = AmdTree("sysfs"), pathlib.Path("out/samples.jsonl"), pathlib.Path("out/events.jsonl")

def hang():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)

def wait():
    threading.Event().wait()

def serve(gib, **options):
    command = [sys.executable, "-Sc", "import time; time.sleep(600)", "server"]
    server = subprocess.Popen(command, stdout=-3, stderr=-3, **options)
    tree.use(server.pid, held=gib * GIB)
    return server
"""


@pytest.fixture
def cuda(project):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source = Path(__file__).with_name("suites") / "fault_stand_in.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", project.folder / "libcuda.so.1", source], check=True)
    project.write("cuda.py", "import ctypes, os\ndriver = ctypes.CDLL(os.path.abspath('libcuda.so.1'))")


def on_amd(bench, tests, cards=1):
    AmdTree.install(bench.project.folder)
    bench.project.write("amd.py", ON_AMD)
    bench.project.write("test_it.py", tests)
    return AmdTree.build(bench.sysfs, cards)


def reports(project):
    cases = ET.parse(project.folder / "junit.xml").iter("testcase")
    return {case.get("name"): "".join(case.itertext()) for case in cases}


def warnings(project, kind):
    return [each["summary"] for each in project.events("warning") if each["kind"] == kind]


@pytest.mark.parametrize(
    ("name", "error"), [("libcuda.so.1", "CUDA_ERROR_ASSERT"), ("libamdhip64.so", "hipErrorAssert")]
)
def test_the_driver_is_asked_without_a_trace(project, cuda, name, error):
    (project.folder / "libcuda.so.1").rename(project.folder / name)
    project.write("cuda.py", project.read("cuda.py").replace("libcuda.so.1", name))
    script = """
        import threading
        from gputop_tests.probe.gpu_context import lost_with

        def ask():
            before = driver.state()
            print(lost_with(), driver.state() == before)

        print(lost_with())
        from cuda import driver
        ask()
        for work in (lambda: driver.use(1), lambda: (driver.use(1), driver.launch_bad_kernel())):
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
            ask()
    """
    done = project.call([sys.executable, project.write("ask.py", script)])
    assert done.stdout.splitlines() == ["None", "None True", "None True", f"{error} True"], done.stderr


FAULTS = """
    import os, pytest
    from cuda import driver

    @pytest.fixture(scope="session", autouse=True)
    def context():
        driver.use(0)
        yield
        print(os.getpid(), file=open("teardowns", "a"))

    @pytest.fixture
    def faults_in_teardown():
        yield
        driver.launch_bad_kernel()
        assert not driver.compute()

    def test_only_quotes_a_fault(): pytest.fail("CUDA error: device-side assert triggered")
    def test_launches(): driver.launch_bad_kernel()
    def test_meets_the_fault(): assert not driver.compute()
    def test_next(): assert not driver.compute()
    def test_teardown(faults_in_teardown): pass
    def test_last(): assert not driver.compute()
"""


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_lost_context_costs_one_test(project, cuda, workers):
    project.write("test_it.py", FAULTS)
    assert project.finish(project.watch(*JUNIT, workers, options=KILL, hang_after=20)) == 1
    bad = [name for name, outcome in project.junit() if outcome != "passed"]
    assert (bad, len(project.junit())) == (["test_meets_the_fault", "test_only_quotes_a_fault", "test_teardown"], 6)
    told = reports(project)
    assert "CUDA_ERROR_ASSERT" in told["test_meets_the_fault"]
    assert "the test before, test_it.py::test_launches." in told["test_meets_the_fault"]
    assert "context was lost" in told["test_teardown"]
    assert "context" not in told["test_only_quotes_a_fault"]
    assert len(set(project.read("teardowns").split())) == 3
    assert (len(warnings(project, "gpu-context-lost")), project.events("kill", "crash")) == (2, [])


def test_without_a_kill_option_later_failures_name_the_first(project, cuda):
    project.write("test_it.py", FAULTS)
    assert project.finish(project.watch(*JUNIT, hang_after=20)) == 1
    followers = [name for name, text in reports(project).items() if "from test_it.py::test_meets_the_fault" in text]
    assert followers == ["test_next", "test_teardown", "test_last"]
    assert len(project.read("teardowns").split()) == len(warnings(project, "gpu-context-lost")) == 1


def test_whoever_holds_the_memory_is_named(bench):
    tests = """
        from amd import *

        @pytest.fixture(scope="session")
        def engine():
            yield (server := serve(8))
            server.kill()

        def test_uses_the_engine(engine): pass
        def test_leaks(): pathlib.Path("leaked").write_text(str(serve(20).pid))
        def test_leaks_with_a_clean_environment():
            time.sleep(0.1)
            serve(3, env={"HARNESS_TOKEN": os.environ["HARNESS_TOKEN"]})
            time.sleep(0.1)

        def test_runs_out():
            while not (events.exists() and "test_runs_out" in events.read_text()):
                time.sleep(0.05)
            tree.use(held=GIB)
            tree.set_vram(44 * GIB)
            raise RuntimeError("HIP out of memory. Tried to allocate 6.00 GiB")

        def test_waits_for_room(): hang()
    """
    tree, project, outsider = on_amd(bench, tests), bench.project, bench.process()
    tree.use(outsider, held=6 * GIB)
    tree.use(HOST_PID, held=5 * GIB)
    project.watch(*JUNIT)
    hang = project.first("hang", "suspect")
    failure = project.events("test_end")[3]["detail"]
    for text in (failure, *warnings(project, "vram-full"), " ".join(hang["facts"])):
        assert re.search(rf"pid {project.read('leaked')} \S+, started by test_it.py::test_leaks, holds 20.0 GiB", text)
        assert "started by test_it.py::test_leaks_with_a_clean_environment, holds 3.0 GiB" in text
        assert re.search(r"started by (the fixture engine|a fixture of \S+engine), holds 8.0 GiB", text)
        assert re.search(rf"pid {outsider} \S+, another process, outside this run, holds 6.0 GiB", text)
        assert "This container hides whose 5.0 GiB" in text
    assert "the worker main, in test_it.py::test_runs_out, holds 1.0 GiB" in failure
    assert len(warnings(project, "vram-full")) == 1


def test_what_the_tests_leave_on_a_gpu_is_listed_and_not_ended(bench):
    tests = """
        from amd import *

        @pytest.fixture(scope="module")
        def engine(): serve(8)

        def test_uses_the_engine(engine): pass
        def test_leaks_off_the_gpu(): subprocess.Popen(["sleep", "600"], stdout=-3, stderr=-3)
        def test_leaks_at_the_last_moment(): serve(4, start_new_session=True)
    """
    on_amd(bench, tests)
    project = bench.project
    assert project.finish(project.watch(*PYTEST, options=KILL, hang_after=10)) == 0
    (left,) = warnings(project, "gpu-leftover")
    assert "left 2 processes" in left
    assert "started by the fixture engine, holds 8.0 GiB on GPU 0" in left
    assert "started by test_it.py::test_leaks_at_the_last_moment, holds 4.0 GiB" in left
    assert len(running("server", project.survivors())) == 2


@pytest.mark.parametrize(
    ("workers", "holder", "ending"),
    [
        ("-n0", "tree.use(held=40 * GIB)", "hang()"),
        ("-n0", "serve(40)", "wait()"),
        ("-n1", "tree.use(held=40 * GIB)", "os.abort()"),
    ],
    ids=["killed", "interrupted", "crashed"],
)
def test_the_next_test_waits_for_the_memory(bench, workers, holder, ending):
    tests = f"""
        from amd import *

        def test_big():
            {holder}
            tree.set_vram(42 * GIB)
            while not (samples.exists() and "{40 * GIB}" in samples.read_text()):
                time.sleep(0.1)
            {ending}

        def test_after(): assert int((tree.card() / "mem_info_vram_used").read_text()) == 2 * GIB
    """
    tree, project = on_amd(bench, tests), bench.project
    options = [] if "abort" in ending else [*KILL, "--on-suspect=kill", "--patience=4"]
    run = project.watch(*JUNIT, workers, options=options)
    project.first("kill", "crash")
    # The next test is held for longer than --hang-after, which is no hang.
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(4)
    tree.set_vram(2 * GIB)
    assert project.finish(run) == 1
    assert ("test_after", "passed") in project.junit()
    assert {each["test"] for each in project.events("hang", "suspect")} <= {"test_it.py::test_big"}


@pytest.mark.parametrize(("workers", "ending"), [("-n0", "hang()"), ("-n1", "wait()")], ids=["killed", "interrupted"])
def test_a_dead_gpu_stops_the_run(bench, workers, ending):
    tests = f"""
        from amd import *

        def test_before(): pass

        @pytest.mark.parametrize("number", range(3))
        def test_on_gpu(number):
            tree.use()
            tree.block()
            {ending}
    """
    on_amd(bench, tests)
    project = bench.project
    options = [*KILL, "--patience=7", "--hang-hook=sh -c 'cat > hooked'"]
    assert project.finish(project.watch(*JUNIT, workers, options=options)) == 75
    assert project.junit() == [("test_before", "passed"), ("test_on_gpu[0]", "failure")]
    assert "1 failed, 1 passed" in project.read("log.out")
    assert project.read("out/not-run.txt").split() == ["test_it.py::test_on_gpu[1]", "test_it.py::test_on_gpu[2]"]
    assert "2 tests did not run" in project.read("log.err")
    hooked = json.loads(project.read("hooked"))
    assert (hooked["kind"], hooked["gpus"][0]["card"]) == ("gpu-dead", "0000:21:00.0")


def test_a_worker_with_a_sound_gpu_takes_over(bench):
    tests = """
        from amd import *

        @pytest.mark.parametrize("number", range(8))
        def test_on_gpu(number, worker_id):
            tree.use(gpu=int(worker_id[2:]))
            if worker_id == "gw1":
                tree.block(gpu=1)
                hang()
    """
    on_amd(bench, tests, cards=2)
    project = bench.project
    assert project.finish(project.watch(*JUNIT, "-n2", options=["--on-suspect=kill", "--patience=7"])) == 1
    assert sorted(outcome for _, outcome in project.junit()) == ["failure", *["passed"] * 7]
    assert "GPU 1 (0000:22:00.0) is not responding" in warnings(project, "gpu-worker-dropped")[0]
    # Only the killed worker is lost. For each such loss, the controller waits seconds for an explanation.
    assert project.read("log.out").count("Not properly terminated") == 1
