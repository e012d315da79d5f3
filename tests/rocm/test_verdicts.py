"""Verdicts on the real HIP, ROCr and IREE. Only the kernel driver and the GPU are fake."""

import json
import re
import shutil

import pytest
from harness import MONITOR, PYTEST, Project, wait_for
from rocm.rig import HERE, Rocm

HANGS = {
    "test_fence": ("futex-gpu-idle", "futex wait with no timeout"),
    "test_free": ("sync-gpu-idle", "libamdhip64"),
    "test_compiled_synchronise": ("sync-gpu-idle", r"\(program\) in run_kernel at \S*program\.c:\d+"),
    "test_compiled_short_waits": ("sync-gpu-idle", "in wait_in_short_steps"),
}
in_one_run = pytest.mark.xdist_group("rocm")


@pytest.fixture(scope="module")
def run(rocm_prefix, tmp_path_factory):
    """The suite, on a stripped ROCr: that leaves no name to know a wait by."""
    pytest.importorskip("iree.runtime")
    project = Project(tmp_path_factory.mktemp("rocm"))
    try:
        rocm = Rocm(project, rocm_prefix)
        rocm.strip_rocr()
        rocm.build_program()
        shutil.copy(HERE / "on_rocm.py", project.folder / "test_it.py")
        options = ["--on-hang=kill", "--on-suspect=kill", "--patience=6"]
        project.finish(rocm.watch(*PYTEST, "--junitxml=junit.xml", options=options, hang_after=3), timeout_s=340)
        yield project
    finally:
        project.close()


def about(run, test, *types):
    return [event for event in run.events(*types) if event["test"] == f"test_it.py::{test}"]


@in_one_run
def test_the_runs_rocr_is_the_stripped_one(run):
    loaded = {line.split()[-1] for line in run.read("maps").splitlines() if "libhsa-runtime64" in line}
    assert loaded == {str(run.folder / "libhsa-runtime64.so.1")}


@in_one_run
@pytest.mark.parametrize("test", HANGS)
def test_a_wait_beside_an_idle_gpu_is_a_hang(run, test):
    hang = about(run, test, "hang")[-1]
    assert (hang["kind"], hang["confidence"]) == (HANGS[test][0], "likely")
    assert re.search(HANGS[test][1], hang["summary"])
    assert [kill["reason"] for kill in about(run, test, "kill")] == ["hang"]


@in_one_run
@pytest.mark.parametrize("test", ["test_backlog", "test_blocking_loop", "test_compiled_loop"])
def test_kernels_that_finish_are_progress(run, test):
    assert about(run, test, "hang", "suspect", "kill") == []
    assert (test, "passed") in run.junit()


@in_one_run
def test_an_alert_beside_a_busy_gpu_counts_the_packets(run):
    suspect = about(run, "test_endless_kernel", "suspect")[-1]
    assert suspect["kind"] == "gpu-busy"
    assert re.search(r"3\d packets, and none has finished", suspect["summary"])


def test_a_dump_does_not_call_a_spinning_wait_working(project, rocm_prefix):
    rocm = Rocm(project, rocm_prefix)
    rocm.build_program()
    setting = project.write("next-kernels", "[null, false]")
    program = project.start(rocm.command("./program", "loop"))
    wait_for(lambda: not setting.exists(), "the program to load its kernel")
    for options in (["--readonly"], []):
        dump = project.call([*MONITOR, "dump", "--json", "--sysfs=sysfs", *options, program.pid])
        (worker,) = json.loads(dump.stdout)["workers"]
        assert worker["status"] == "waiting", options
        assert "debugger" not in worker["summary"], options
