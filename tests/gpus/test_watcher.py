"""A sick driver must not stall the monitor, and helpers must not outlive it."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from gpu_trees import GIB, AmdTree
from harness import wait_for


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def helper(bench):
    return bench.until(lambda: len(bench.watcher.pids) == 1 and next(iter(bench.watcher.pids)))


@pytest.mark.skipif(sys.platform != "linux" or os.path.exists("/dev/nvidiactl"), reason="this machine has a GPU")
def test_without_a_gpu_it_says_so_once_and_keeps_no_process(bench):
    assert bench.watch() == ()
    bench.until(lambda: not bench.watcher.pids)
    bench.tick()
    assert [notice.kind for notice in bench.notices] == ["no-gpu"]
    assert "--device /dev/kfd" in bench.notices[0].summary
    assert bench.watcher.uses({bench.process()}) == ()


def test_a_bad_sysfs_is_named(bench):
    bench.sysfs.rmdir()
    bench.watch()
    assert f"{bench.sysfs} does not exist" in bench.until(lambda: bench.warnings("bad-sysfs"))[0]


def test_a_blocked_card_hides_no_other_and_gives_one_warning(bench):
    tree = AmdTree.build(bench.sysfs, cards=2, partitions=4)
    bench.watch(patience_s=1)
    tree.block(0)
    tree.set_load(33, gpu=4)
    expected = [("not responding", None, None)] * 4 + [(None, 33, 2 * GIB)] * 4
    bench.until(lambda: [(gpu.fault, gpu.busy_pct, gpu.vram_used) for gpu in bench.watcher.gpus] == expected)
    bench.tick()
    assert sum(warning.startswith("GPUs 0-3 (AMD Instinct MI300X") for warning in bench.warnings("gpu-fault")) == 1


def test_a_card_that_answers_again_is_trusted_again(bench):
    tree = AmdTree.build(bench.sysfs)
    tree.block()
    assert bench.watch(patience_s=0.5)[0].fault == "not responding"
    with open(tree.card() / "gpu_busy_percent", "w"):
        tree.set_load(12)
    bench.until(lambda: (bench.watcher.gpus[0].fault, bench.watcher.gpus[0].busy_pct) == (None, 12))


def test_a_card_that_leaves_the_bus_is_lost(bench):
    tree = AmdTree.build(bench.sysfs, cards=2)
    bench.watch()
    shutil.rmtree(tree.card(1))
    assert "GPU 1 (AMD Radeon PRO W7900, 0000:22:00.0) is lost" in bench.until(lambda: bench.warnings("gpu-fault"))[0]


def test_a_helper_that_dies_is_replaced(bench):
    tree = AmdTree.build(bench.sysfs)
    bench.watch()
    victim = helper(bench)
    os.kill(victim, signal.SIGKILL)
    wait_for(lambda: gone(victim))
    tree.set_load(77)
    bench.until(lambda: bench.watcher.gpus[0].busy_pct == 77)
    assert helper(bench) != victim


def test_close_leaves_no_helper(bench):
    AmdTree.build(bench.sysfs).block()
    bench.watch(patience_s=0.2)
    pid = helper(bench)
    assert os.getsid(pid) == pid
    bench.watcher.close()
    wait_for(lambda: gone(pid))


def test_a_blocked_helper_ends_when_the_monitor_is_killed(bench):
    AmdTree.build(bench.sysfs).block()
    bench.project.write("threading.py", "raise SystemExit('a module of the user shadowed one of ours')")
    script = (
        "import sys, threading; sys.path.insert(0, '')\n"
        "from gputop_tests.sources.gpus.watcher import GpuWatcher\n"
        "watcher = GpuWatcher('sysfs', 0.05, 0.2)\n"
        "print(len(watcher.first(60)), *watcher.pids, flush=True); input()"
    )
    monitor = bench.project.start([sys.executable, "-I", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    count, *helpers = map(int, monitor.stdout.readline().split())
    assert count == 1
    assert not all(map(gone, helpers))
    monitor.kill()
    wait_for(lambda: all(map(gone, helpers)))


def test_full_vram_is_a_warning_except_on_an_apu(bench):
    tree = AmdTree.build(bench.sysfs, cards=2)
    tree.write(tree.card(0) / "hwmon/hwmon0/in1_label", "vddnb")
    for gpu in (0, 1):
        tree.set_vram(44 * GIB, gpu)
    bench.watch()
    bench.tick()
    bench.tick()
    assert bench.warnings("vram-full") == [
        "The VRAM of GPU 1 is nearly full: 44.0 GiB of 45.0 GiB. Allocations may fail or stall."
    ]


def test_versions_name_the_driver_and_the_toolkits(bench):
    AmdTree.build(bench.sysfs).write("module/amdgpu/version", "6.10.5")
    rocm = bench.project.write("rocm/.info/version", "6.3.1-48\n").parent.parent
    cuda = bench.project.write("cuda/version.json", '{"cuda": {"name": "CUDA SDK", "version": "12.4.1"}}').parent
    bench.set_env(ROCM_PATH=str(rocm), CUDA_HOME=str(cuda))
    bench.watch()
    assert bench.watcher.versions() == {"AMD driver": "6.10.5", "ROCm": "6.3.1-48", "CUDA": "12.4.1"}


@pytest.mark.parametrize(("integrated", "order"), [(False, ["AMD", "NVIDIA"]), (True, ["NVIDIA", "AMD"])])
def test_built_in_graphics_do_not_renumber_nvidia_cards(bench, integrated, order):
    tree = AmdTree.build(bench.sysfs)
    tree.write(tree.card() / "hwmon/hwmon0/in1_label", "vddnb" if integrated else "vddgfx")
    bench.nvidia()
    assert [gpu.vendor for gpu in bench.watch()] == order
