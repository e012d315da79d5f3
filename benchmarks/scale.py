"""What the headless monitor costs beside ``top -b``, on real xdist workers of 64 threads and stand-in GPUs.

Run it with: python benchmarks/scale.py [WORKERS...]
192 workers need 8 GB of memory, and minutes to start on two cores.

Each worker runs five-second tests that wake ten times a second. Then all of them hang at once.
With up to 16 workers the test file has 10,000 lines; more workers would need too much memory to import it.
"""

from __future__ import annotations

import subprocess
import sys
import time

import psutil
from side_by_side import MONITOR, PYTEST, cpu_s, memory_mb, own_processes, scratch_project, verdict

HANG_AFTER_S, HEADLESS_INTERVAL_S, MEASURE_S = 60, 2, 60
SUITE = """
    import os, threading, time
    import pytest
    from gpu_trees import AmdTree

    @pytest.fixture(scope="session", autouse=True)
    def runtime(worker_id):
        AmdTree("sysfs").use(gpu=int(worker_id[2:]) % {gpus})
        for _ in range(62):
            threading.Thread(target=threading.Event().wait, daemon=True).start()

    @pytest.mark.parametrize("turn", range(200))
    def test_it(turn):
        for _ in range(50):
            time.sleep(0.1)
            if os.path.exists("hang"):
                threading.Event().wait()
"""
# The monitor shows the source lines of the stacks it sees, and real test files reach 10,000 lines.
HELPERS = "".join(
    f"""
    def check_{number}(array, expected):
        for axis in range(array.ndim):
            assert array.sum(axis=axis)[{number}] == expected[axis], (array.shape, axis)
        return [len(row) for row in array.reshape(-1, {number})]
"""
    for number in range(2000)
)


def measure(workers: int) -> bool:
    cards, partitions = (8, 8) if workers > 16 else (4, 1)
    with scratch_project(cards, partitions) as project:
        project.write("test_it.py", SUITE.format(gpus=cards * partitions) + HELPERS * (workers <= 16))
        monitor = project.start([*MONITOR, "--", *PYTEST, "-p", "xdist", f"-n{workers}", "--dist=each"])
        while len({event["worker"] for event in project.events("test_end")}) < workers:
            time.sleep(2)
        top = psutil.Process(
            project.start(["top", "-b", "-d", str(HEADLESS_INTERVAL_S)], stdout=subprocess.DEVNULL).pid
        )
        time.sleep(5)
        ours, tops = cpu_s(own_processes(monitor.pid)), cpu_s([top])
        pss = rss = 0.0
        end = time.monotonic() + MEASURE_S
        while time.monotonic() < end:
            processes = own_processes(monitor.pid)
            pss, rss = max(pss, memory_mb(processes, "pss")), max(rss, memory_mb(processes, "rss"))
            time.sleep(0.25)
        share = (cpu_s(own_processes(monitor.pid)) - ours) / MEASURE_S
        ratio = share * MEASURE_S / (cpu_s([top]) - tops)
        top.kill()
        name, cost = f"{workers} workers, {cards * partitions} GPUs", f"{share:.2%} of a core, {ratio:.1f} times top"
        if workers > 16:
            results = [verdict(name, f"{cost}, {pss:.0f} MB", ratio <= 2, "2 times top")]
        else:
            results = [
                verdict(name, f"{cost}, {pss:.0f} MB ({rss:.0f} MB RSS)", share <= 0.01 and pss <= 60, "1%, 60 MB")
            ]

        project.write("hang", "")
        hung_at = time.time()
        while len(hangs := project.events("hang")) < workers and time.time() < hung_at + 2 * HANG_AFTER_S:
            time.sleep(2)
        late_s = max((hang["time"] for hang in hangs), default=float("inf")) - hung_at - HANG_AFTER_S
        found = f"{len(hangs)} found, the last {late_s:.1f} s after --hang-after"
        return all([*results, verdict(f"{workers} hangs at once", found, len(hangs) == workers and late_s <= 5, "5 s")])


if __name__ == "__main__":
    sys.exit(False in [measure(int(count)) for count in sys.argv[1:] or (16, 48, 192)])
