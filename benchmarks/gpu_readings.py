"""What reading GPUs costs, on made-up AMD sysfs trees: python benchmarks/gpu_readings.py

The yardstick is one plain pass over the same files, as a monitor that reads everything on every tick would make.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from gpu_trees import AmdTree

from gputop_tests.sources.gpus.watcher import GpuWatcher

INTERVAL_S, TICKS = 1.0, 15


def helper_cpu_s(watcher):
    """Finer than the 10 ms steps of the usual counters."""
    tasks = (task for pid in watcher.pids for task in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def read_everything_s(tree):
    names = ("class/kfd/kfd/proc/*/vram_*", "class/kfd/kfd/proc/*/queues/*/gpuid", "devices/pci*/*/gpu_busy_percent")
    paths = [str(path) for name in (*names, "devices/pci*/*/hwmon/*/*") for path in tree.root.glob(name)]
    start = time.process_time()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            file.read()
    return time.process_time() - start


def measure(folder, cards, partitions, workers):
    tree = AmdTree.build(folder, cards, partitions)
    gpus = cards * partitions
    processes = [subprocess.Popen(["cat"], stdin=subprocess.PIPE) for _ in range(workers)]
    for number, process in enumerate(processes):
        tree.use(process.pid, number % gpus)
    with closing(GpuWatcher(tree.root, INTERVAL_S)) as watcher:
        watcher.first(30)
        for tick in range(-3, TICKS):
            if tick == 0:
                monitor_s, helper_s = 0.0, -helper_cpu_s(watcher)
            for card in range(cards):
                tree.set_load(50 + tick, gpu=card * partitions)
            time.sleep(INTERVAL_S)
            start = time.process_time()
            watcher.poll()
            assert all(watcher.uses({process.pid}) for process in processes)
            if tick >= 0:
                monitor_s += time.process_time() - start
        helper_s += helper_cpu_s(watcher)
        memory = sum(psutil.Process(pid).memory_info().rss for pid in watcher.pids)
    for process in processes:
        process.communicate()
    monitor_ms, helper_ms, plain_ms = 1000 * monitor_s / TICKS, 1000 * helper_s / TICKS, 1000 * read_everything_s(tree)
    print(
        f"{gpus:2} GPUs, {workers:3} workers: monitor {monitor_ms:.1f} ms and helper {helper_ms:.1f} ms of CPU a tick, "
        f"{(monitor_ms + helper_ms) / plain_ms:.2f} of a plain pass ({plain_ms:.1f} ms); helper {memory / 1e6:.0f} MB"
    )


def time_doctor(folder):
    for condition in ("healthy", "one wedged card"):
        start = time.monotonic()
        subprocess.run([sys.executable, "-m", "gputop_tests", "doctor", "--sysfs", folder], stdout=subprocess.DEVNULL)
        print(f"doctor, 64 GPUs, {condition}: {time.monotonic() - start:.2f} s")
        AmdTree(folder).block()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(f"{scratch}/one", cards=1, partitions=1, workers=16)
        measure(f"{scratch}/many", cards=8, partitions=8, workers=192)
        time_doctor(f"{scratch}/many")
