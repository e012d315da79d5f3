"""Real torchrun with gloo, and real Open MPI."""

import importlib.util
import json
import shutil
import socket
import sys

import pytest
from harness import MONITOR, PYTEST, linux_only, wait_for

pytestmark = linux_only

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader", "-n", "2"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ENV = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
KILL = ["--on-hang=kill"]
PATIENCE_S = 240
GLOO = """
    import threading, time, pytest, torch, torch.distributed as dist

    @pytest.fixture(scope="session", autouse=True)
    def group():
        dist.init_process_group("gloo")
        yield
        dist.destroy_process_group()

    def test_before():
        dist.barrier()

    def test_parts():
        assert dist.get_rank() == 0, "the logits drifted"
        dist.all_reduce(torch.ones(4))

    def test_after():
        dist.barrier()
"""


def nothing_is_left(project):
    wait_for(lambda: not project.survivors(), project.survivors)
    return True


@needs_torch
def test_a_rank_that_fails_and_goes_on_is_named_and_a_fresh_group_runs_the_rest(project):
    project.write("test_it.py", GLOO)
    launcher = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run = project.watch(*launcher, *PYTEST[1:], "--junitxml=junit.xml", options=KILL, hang_after=4, env=ENV)
    assert project.finish(run, PATIENCE_S) == 1
    hang, (kill,) = project.events("hang")[-1], project.events("kill")
    assert hang["test"] == kill["test"] == "test_it.py::test_parts"
    assert hang["summary"].startswith('Rank 1 failed this test with "AssertionError: the logits drifted" and went on')
    assert hang["stacks"][0]["members"][0].replace(" ", "").startswith("rank1")
    assert [(each["rank"], each["call"]) for each in hang["ranks"]] == [(0, "all_reduce"), (1, "barrier")]
    results = [("test_after", "passed"), ("test_before", "passed"), ("test_parts", "failure")]
    assert project.junit("out/junit.xml") == project.junit() == results
    assert "3 of 3 tests done (1 failed, 2 passed)" in project.read("log.err")
    assert json.loads(project.call([*MONITOR, "report", "--json", "out"]).stdout)["outcomes"] == {
        "failed": 1,
        "passed": 2,
    }
    assert nothing_is_left(project)


@needs_torch
def test_the_report_of_two_nodes_names_the_rank_that_failed_on_the_other(project):
    project.write("test_it.py", GLOO)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    for node in "01":
        # Each node's monitor stands inside its launcher, as it does under srun.
        monitor = [*MONITOR, "run", "--hang-after=4", "--sysfs=sysfs", f"--out=node{node}", "--"]
        project.start([*TORCHRUN, *meeting, f"--node-rank={node}", "--no-python", *monitor, *PYTEST], env=ENV)

    def verdicts(node):
        return [each for each in project.events("hang", "suspect", out=node) if "test_before" not in str(each["test"])]

    wait_for(lambda: all(any(each["test"] for each in verdicts(node)) for node in ("node0", "node1")), "", PATIENCE_S)
    assert "Only 1 of the job's 2 ranks" in verdicts("node0")[-1]["summary"]
    report = project.call([*MONITOR, "report", "node0", "node1", "--html=job.html"]).stdout
    cause = 'stuck in test_it.py::test_parts. Rank 1 failed this test with "AssertionError: the logits drifted"'
    assert cause in report.partition("\n")[0]
    assert "rank 0 is waiting in all_reduce" in project.read("job.html")
    shutil.copytree(project.folder / "node0", project.folder / "again")
    assert "Rank 0 is in both" in project.call([*MONITOR, "report", "node0", "again"]).stderr


@needs_mpi
def test_under_mpi_a_slow_rank_passes_and_a_blocked_or_crashed_one_costs_one_test(project):
    project.write(
        "test_it.py",
        """
        import ctypes, os, threading, time
        from mpi4py.MPI import COMM_WORLD as world

        def test_slow():
            end = time.monotonic() + 5 * world.rank
            while time.monotonic() < end:
                os.urandom(1 << 20)
            world.Barrier()

        def test_blocks():
            if world.rank == 1:
                threading.Event().wait()
            world.Barrier()

        def test_crashes():
            if world.rank == 0:
                ctypes.string_at(0)
            world.Barrier()

        def test_after():
            assert world.allreduce(1) == 2
        """,
    )
    assert project.finish(project.watch(*MPIRUN, *PYTEST, options=KILL, env=ENV), PATIENCE_S) == 1
    hang = project.events("hang")[-1]
    assert hang["summary"].startswith("Rank 1 never reached the collective, and is at test_it.py:13")
    assert "rank 0 is waiting in MPI_Barrier" in hang["summary"]
    incidents = [(each["type"], each["worker"], each["test"]) for each in project.events("kill", "crash")]
    assert incidents == [("kill", "rank1", "test_it.py::test_blocks"), ("crash", "rank0", "test_it.py::test_crashes")]
    outcomes = {"test_slow": "passed", "test_blocks": "failure", "test_crashes": "failure", "test_after": "passed"}
    assert project.junit("out/junit.xml") == sorted(outcomes.items())
    assert nothing_is_left(project)


SHARDS = """
    import os, threading, pytest
    RANK = os.environ["OMPI_COMM_WORLD_RANK"]

    if RANK == "0":
        def test_a(): pass
    else:
        def test_b(): pass
        def test_stuck():
            if os.environ.get("STICK"):
                threading.Event().wait()
        def test_c(): pass
"""


@needs_mpi
@pytest.mark.parametrize("stick", ["", "1"])
def test_ranks_with_tests_of_their_own(project, stick):
    project.write("test_it.py", SHARDS)
    run = project.watch(*MPIRUN, *PYTEST, options=KILL, hang_after=1, env=ENV | {"STICK": stick})
    assert project.finish(run) == int(bool(stick))
    passed = [(name, "passed") for name in ("test_a", "test_b", "test_c")]
    assert project.junit("out/junit.xml") == [*passed, ("test_stuck", "failure" if stick else "passed")]
    assert len(project.events("test_start")) == sum(each["tests"] for each in project.events("collected")) == 4
    assert all("Rank 0" not in each["summary"] for each in project.events("hang"))


@needs_mpi
@pytest.mark.parametrize("wrapped", ["launcher", "rank"])
def test_a_wrappers_steps_never_run_twice_and_the_log_says_what_did_not_run(project, wrapped):
    project.write("test_it.py", SHARDS)
    project.write("steps.sh", 'echo step >> steps; "$@"; exit $?')
    command = ["sh", "steps.sh", *MPIRUN] if wrapped == "launcher" else [*MPIRUN, "sh", "steps.sh"]
    assert project.finish(project.watch(*command, *PYTEST, options=KILL, hang_after=1, env=ENV | {"STICK": "1"})) != 0
    assert project.read("steps").count("step") == (1 if wrapped == "launcher" else 2)
    assert "1 test did not run on every rank: test_it.py::test_c" in project.read("log.err")
    assert nothing_is_left(project)
