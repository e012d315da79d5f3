"""Verdicts on processes with a GPU runtime in them: stand-ins for CUDA and NCCL, and a real OpenCL on the CPU."""

import ctypes.util
import glob
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from gpu_trees import AmdTree
from harness import PYTEST, Project, keep_cases, linux_only

pytestmark = linux_only
SUITES = Path(__file__).with_name("suites")
LIBRARIES = ("libcuda.so.1", "libnccl.so.2", "libtorch_cuda.so", "libhsa-runtime64.so.1", "libother.so")
TESTS = [
    line[4:].partition("(")[0]
    for line in (SUITES / "on_stand_ins.py").read_text().splitlines()
    if line.startswith("def test_")
]
PATIENCE_S = 12
HANGS = {
    "test_fence_beside_housekeeping_threads": ("futex-gpu-idle", "futex wait with no timeout"),
    "test_synchronise_beside_an_idle_gpu": ("sync-gpu-idle", "in cuStreamSynchronize"),
    "test_fence_while_another_thread_synchronises": ("sync-gpu-idle", "in cuStreamSynchronize"),
}
SUSPECTS = {
    "test_fence_beside_an_unknown_thread": ("waking-thread", "in libother.so", "hang"),
    "test_endless_kernel_at_full_power": ("gpu-busy", "at 100% (266 W of 295 W)", "suspect"),
    "test_stuck_collective": ("gpu-pinned", "idle power (30 W of 295 W)", "suspect"),
}
# It answers as cuda-gdb's manual shows.
CUDA_GDB = """#!/bin/sh
echo '  Kernel Parent Dev Grid Status   SMs Mask GridDim  BlockDim Invocation'
echo '*      0      -   0    3 Active 0x00000001 (1,1,1) (128,1,1) reduce<(mode)1>(secret=0x7f00)'
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    pytest.importorskip("pystack", reason="needs pystack")
    project = Project(tmp_path_factory.mktemp("runtimes"))
    built = project.folder / "built.so"
    subprocess.run(["cc", "-s", "-shared", "-fPIC", "-pthread", "-o", built, SUITES / "runtime_stand_in.c"], check=True)
    for name in LIBRARIES:
        shutil.copy(built, project.folder / name)
    shutil.copy(SUITES / "on_stand_ins.py", project.folder / "test_it.py")
    AmdTree.build(project.folder / "sysfs", cards=len(TESTS))
    AmdTree.install(project.folder)
    project.write("bin/cuda-gdb", CUDA_GDB).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {
            "NCCL_RAS_ADDR": f"localhost:{free.getsockname()[1]}",
            "PATH": f"{project.folder}/bin:{project.env['PATH']}",
        }
    options = [
        "--on-hang=kill",
        "--on-suspect=kill",
        f"--patience={PATIENCE_S}",
        "--housekeeping=Metrics-Exporter-Thread",
    ]
    command = [*PYTEST, "-n2", "--dist=worksteal", "--junitxml=junit.xml"]
    try:
        project.finish(project.watch(*command, options=options, hang_after=3, env=env), timeout_s=340)
        keep_cases(project)
        yield project
    finally:
        project.close()


def about(run, test, *types):
    return [event for event in run.events(*types) if event["test"] == f"test_it.py::{test}"]


@pytest.mark.xdist_group("runtimes")
@pytest.mark.parametrize("test", HANGS)
def test_the_runtimes_threads_hide_no_hang(run, test):
    hang = about(run, test, "hang")[-1]
    assert hang["kind"] == HANGS[test][0]
    assert HANGS[test][1] in hang["summary"]
    assert "in all this time" not in hang["summary"]
    assert [kill["reason"] for kill in about(run, test, "kill")] == ["hang"]


@pytest.mark.xdist_group("runtimes")
def test_the_evidence_shows_the_wait_under_the_tests_line(run):
    evidence = run.read(f"out/{about(run, 'test_synchronise_beside_an_idle_gpu', 'hang')[-1]['evidence']}")
    stacks = evidence.partition("Stacks, innermost first")[2]
    assert stacks.index("cuStreamSynchronize") < stacks.index("launch_and_wait")


@pytest.mark.xdist_group("runtimes")
@pytest.mark.parametrize("test", SUSPECTS)
def test_what_is_less_certain_takes_the_patience(run, test):
    kind, words, reason = SUSPECTS[test]
    suspect = about(run, test, "suspect")[-1]
    assert suspect["kind"] == kind
    assert words in suspect["summary"]
    assert all(hang["quiet_s"] >= PATIENCE_S for hang in about(run, test, "hang"))
    assert [kill["reason"] for kill in about(run, test, "kill")] == [reason]


@pytest.mark.xdist_group("runtimes")
def test_an_unknown_thread_comes_with_the_way_to_name_it(run):
    suspect = about(run, "test_fence_beside_an_unknown_thread", "suspect")[-1]
    assert f"It becomes a hang after {PATIENCE_S} s" in suspect["summary"]
    assert "--housekeeping libother.so" in suspect["remedy"]


@pytest.mark.xdist_group("runtimes")
def test_nccl_is_only_asked_by_the_family_that_listens(run):
    def evidence(test):
        return run.read(f"out/{about(run, test, 'suspect')[-1]['evidence']}")

    assert "NCCL reports: Rank 1 has launched up to operation 7\n" in evidence("test_stuck_collective")
    assert "NCCL reports" not in evidence("test_endless_kernel_at_full_power")


@pytest.mark.xdist_group("runtimes")
def test_the_running_kernel_is_named_only_for_a_kill(run):
    suspect, kill = about(run, "test_endless_kernel_at_full_power", "suspect", "kill")[-2:]
    assert ": reduce<(mode)1>\n" in run.read(f"out/{kill['evidence']}")
    assert "reduce<" not in run.read(f"out/{suspect['evidence']}")


@pytest.mark.xdist_group("runtimes")
@pytest.mark.parametrize("test", [test for test in TESTS if test not in HANGS | SUSPECTS])
def test_gpu_work_is_left_alone(run, test):
    assert about(run, test, "hang", "suspect", "kill") == []
    assert (test, "passed") in run.junit()


OPENCL = """
    import ctypes
    from ctypes import byref, c_void_p

    def test_finish_after_an_event_that_nobody_completes():
        cl, platform, device = ctypes.CDLL("libOpenCL.so.1"), c_void_p(), c_void_p()
        for create in (cl.clCreateContext, cl.clCreateCommandQueue, cl.clCreateUserEvent):
            create.restype = c_void_p
        assert cl.clGetPlatformIDs(1, byref(platform), None) == 0
        assert cl.clGetDeviceIDs(platform, ctypes.c_uint64(2), 1, byref(device), None) == 0
        context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, None))
        queue = c_void_p(cl.clCreateCommandQueue(context, device, ctypes.c_uint64(0), None))
        event = c_void_p(cl.clCreateUserEvent(context, None))
        assert cl.clEnqueueMarkerWithWaitList(queue, 1, byref(event), None) == 0
        cl.clFinish(queue)
"""


def test_a_real_opencl_queue_that_never_finishes(project):
    vendors = glob.glob("/etc/OpenCL/vendors/pocl*.icd")
    if not (vendors and ctypes.util.find_library("OpenCL")):
        pytest.skip("needs PoCL (pocl-opencl-icd)")
    project.write("test_it.py", OPENCL)
    run = project.watch(*PYTEST, options=["--on-hang=kill"], env={"OCL_ICD_VENDORS": vendors[0]})
    assert project.finish(run) == 1
    hang = project.first("hang")
    assert (hang["kind"], hang["place"]["source"]) == ("futex", "cl.clFinish(queue)")
    assert "libpocl" in project.read(f"out/{hang['evidence']}")
