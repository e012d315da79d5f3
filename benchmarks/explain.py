"""Memory and speed of ``explain`` on a large log: python benchmarks/explain.py [MEGABYTES]

The log is made as it is read, so it needs no disk. The target is under 100 MB of memory for a 1 GB log.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time

TARGET_MB = 100
STUCK = "tests/test_ring.py::test_sum[last]"
# The least that a Python program can do with the same lines.
BASELINE = [sys.executable, "-c", "import sys\nfor line in sys.stdin: line.split()"]
EXPLAIN = [sys.executable, "-m", "gputop_tests", "explain", "--json", "-"]


def batch(index: int) -> bytes:
    """A hundred xdist tests, each with eight lines of output, as GitHub Actions stamps them."""
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S.0000000Z ", time.gmtime(1_741_000_000 + index))
    lines = []
    for number in range(index * 100, index * 100 + 100):
        test = f"tests/test_ring.py::test_sum[{number}]"
        lines.append(f"{test} ")
        lines += [f"INFO compiled dispatch_{number}_{step} for gfx942, workgroup 64x4x1, in 12 ms" for step in range(8)]
        lines.append(f"[gw{number % 8}] \x1b[36m[ 50%] \x1b[0m\x1b[32mPASSED\x1b[0m {test} ")
    return "".join(f"{stamp}{line}\n" for line in lines).encode()


def measure(command: list[str], megabytes: int) -> tuple[float, float, bytes]:
    """Its CPU seconds, its peak memory in MB, and its output."""
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin and process.stdout
    written = index = 0
    while written < megabytes * 1e6:
        written += process.stdin.write(batch(index))
        index += 1
    process.stdin.write(f"{STUCK} \n".encode())
    process.stdin.close()
    output = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), output


def main() -> int:
    megabytes = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    baseline_s, _, _ = measure(BASELINE, megabytes)
    cpu_s, peak_mb, output = measure(EXPLAIN, megabytes)
    correct = json.loads(output)["tests"] == [STUCK]
    print(f"log: {megabytes} MB; stuck test {'found' if correct else 'NOT FOUND'}")
    print(f"peak memory: {peak_mb:.0f} MB (target: under {TARGET_MB})")
    print(f"CPU: {cpu_s:.0f} s, {megabytes / cpu_s:.1f} MB/s, {cpu_s / baseline_s:.1f} times a loop that splits lines")
    return 0 if correct and peak_mb < TARGET_MB else 1


if __name__ == "__main__":
    sys.exit(main())
