"""How the monitor's cost grows with one stuck worker's threads, and with its children.

Run it with: python benchmarks/crowds.py

The threads are judged while py-spy times out, so none of them can be ruled out. The children all wait on one pipe.
"""

from __future__ import annotations

import sys
import time

import psutil
from side_by_side import MONITOR, PYTEST, cpu_s, memory_mb, scratch_project, verdict

HANG_AFTER_S, GIVE_UP_S = 10, 120
SUITES = {
    "threads": """
        import threading
        def test_it():
            for _ in range({count}):
                threading.Thread(target=threading.Event().wait, daemon=True).start()
            open("ready", "w").close()
            threading.Event().wait()
    """,
    "children": """
        import os, subprocess
        def test_it():
            shared, _ = os.pipe()
            children = [subprocess.Popen(["cat"], stdin=shared) for _ in range({count})]
            open("ready", "w").close()
            os.wait()
    """,
}


def measure(crowd: str, count: int) -> tuple[float, float, float]:
    """The time to a verdict, and the monitor's CPU time and peak memory until then."""
    with scratch_project() as project:
        project.write("test_it.py", SUITES[crowd].format(count=count))
        # The monitor prefers the py-spy beside its own script.
        project.write("monitor.py", "import sys\nfrom gputop_tests.cli import main\nsys.exit(main())")
        if crowd == "threads":
            project.write("py-spy", "#!/bin/sh\nexec sleep 60\n").chmod(0o755)
        command = [sys.executable, project.folder / "monitor.py", *MONITOR[1:], f"--hang-after={HANG_AFTER_S}"]
        monitor = [psutil.Process(project.start([*command, "--", *PYTEST]).pid)]
        while not (project.folder / "ready").exists():
            time.sleep(0.1)
        began, cpu_before_s, peak_mb = time.monotonic(), cpu_s(monitor), 0.0
        while not project.events("hang", "suspect") and time.monotonic() < began + GIVE_UP_S:
            peak_mb = max(peak_mb, memory_mb(monitor, "rss"))
            time.sleep(0.1)
        return time.monotonic() - began, cpu_s(monitor) - cpu_before_s, peak_mb


def compare(crowd: str, most: int) -> bool:
    small, large = measure(crowd, most // 3), measure(crowd, most)
    cpu_ratio, memory_ratio = large[1] / small[1], large[2] / small[2]
    measured = (
        f"a verdict after {large[0]:.0f} s, with {large[1]:.1f} s of CPU and {large[2]:.0f} MB: "
        f"{cpu_ratio:.1f} and {memory_ratio:.1f} times those for a third as many"
    )
    # Growth with the square would give 9.
    return verdict(
        f"{most} {crowd}", measured, large[0] < GIVE_UP_S and max(cpu_ratio, memory_ratio) <= 4.5, "4.5 times"
    )


if __name__ == "__main__":
    sys.exit(False in [compare("threads", 3000), compare("children", 1500)])
