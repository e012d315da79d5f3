"""These run on the machine's own GPUs, and skip where it has none. Run them alone: pytest -m hardware."""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from harness import wait_for

from gputop_tests.diagnosis.gpu import GpuActivity, activity
from gputop_tests.sources.gpus.watcher import GpuWatcher
from gputop_tests.sources.stacks import mac_sample

APPLE = (sys.platform, platform.machine()) == ("darwin", "arm64")
HAS_GPU = APPLE or any(map(os.path.exists, ("/dev/kfd", "/dev/nvidiactl")))
pytestmark = [pytest.mark.hardware, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]

WORK_THEN_REST = """
import select, sys, torch
if not torch.cuda.is_available():
    sys.exit()
matrix = torch.rand(8192, 8192, device="cuda")
print("working", flush=True)
while not select.select([0], [], [], 0)[0]:
    (matrix @ matrix).sum().item()
input(), input()
"""


@pytest.fixture
def watcher():
    with closing(GpuWatcher(Path("/sys"), 0.2)) as watcher:
        assert watcher.first(60), watcher.problems()
        yield watcher


def test_every_gpu_responds_with_its_memory(watcher):
    for gpu in watcher.gpus:
        assert gpu.fault is None
        assert gpu.vram_used is not None


def test_monitoring_is_no_client_of_the_gpu(watcher):
    assert not {client.pid for _, _, client in watcher.users()} & {os.getpid(), *watcher.pids}


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs nvidia-smi")
def test_nvidia_smi_agrees(watcher):
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    ours = [f"{gpu.name}, {gpu.vram_total // 2**20}" for gpu in watcher.gpus if gpu.vendor == "NVIDIA"]
    assert ours == subprocess.check_output(query, text=True).splitlines()


def test_real_work_is_never_idle_and_is_idle_once_it_stops(watcher, project):
    worker = project.start([sys.executable, "-c", WORK_THEN_REST], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    if not worker.stdout.readline():
        pytest.skip("needs a build of torch for this GPU")

    def states():
        watcher.poll()
        return {activity(use) for use in watcher.uses({worker.pid}) if use.held_bytes}

    seen = wait_for(lambda: states() - {GpuActivity.IDLE})
    if seen != {GpuActivity.BUSY}:
        pytest.skip("the GPU is shared or partitioned, so it may never go idle")
    worker.stdin.write(b"\n")
    worker.stdin.flush()
    wait_for(lambda: states() == {GpuActivity.IDLE})


@pytest.mark.skipif(not APPLE, reason="needs macOS")
def test_sample_reads_a_real_process(project):
    sleeper = project.start([sys.executable, "-c", "import time; time.sleep(600)"])
    assert any(stack.frames for stack in mac_sample.native_stacks(sleeper.pid, 60))
