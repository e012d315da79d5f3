"""How soon ``attach`` shows the name of a stuck test: python benchmarks/first_screen.py [ROUNDS]

The targets are 2 s on this machine and 5 s over SSH. The sshd is a real one on a loopback port, so the figures hold
the cost of connecting, uploading and starting, and no network's delay.
"""

from __future__ import annotations

import fcntl
import os
import pty
import select
import shutil
import statistics
import struct
import sys
import tempfile
import termios
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from harness import MONITOR, PYTEST, Project, wait_for
from ssh_runner import SshRunner

SUITE = """
    import ctypes, threading

    def test_stuck():
        # PR_SET_PTRACER: any process of this user may read this one.
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)
        open("started", "w").close()
        threading.Event().wait()
"""
# The least that a Textual program can do to show the same word.
BASELINE = """
from textual.app import App
from textual.widgets import Label

class Least(App):
    def compose(self):
        yield Label("test_stuck")

Least().run()
"""


def seconds_to_name(project: Project, command: list[str]) -> float:
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 132, 0, 0))
    began, shown = time.monotonic(), b""
    process = project.start(command, env={"TERM": "xterm-256color"}, stdin=theirs, stdout=theirs, stderr=theirs)
    while b"test_stuck" not in shown:
        if not select.select([ours], [], [], 60)[0]:
            raise SystemExit(f"The test's name never showed:\n{shown[-2000:].decode(errors='replace')}")
        shown += os.read(ours, 65536)
    took = time.monotonic() - began
    process.terminate()
    while process.poll() is None:
        if select.select([ours], [], [], 0.05)[0]:
            os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    return took


def measure(project: Project, rounds: int) -> bool:
    runner = SshRunner(project)
    project.write("test_suite.py", SUITE)
    run = project.start([*PYTEST, "-p", "no:gputop_probe", "-n4"])
    wait_for((project.folder / "started").exists, "the test to start")
    attach = [*MONITOR, "attach", str(run.pid)]
    ways = {
        "a Textual program with one label": ([sys.executable, "-c", BASELINE], None),
        "on this machine": (attach, 2.0),
        "over SSH, empty cache": ([*attach, *runner.options()], 5.0),
        "over SSH, filled cache": ([*attach, *runner.options()], 5.0),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        shutil.rmtree(runner.cache, ignore_errors=True)
        for name, (command, _target) in ways.items():
            times[name].append(seconds_to_name(project, command))
    medians = {name: statistics.median(each) for name, each in times.items()}
    baseline = next(iter(medians.values()))
    for name, (_command, target) in ways.items():
        against = f", {medians[name] / baseline:.1f} times the first (target: under {target:.0f} s)" if target else ""
        print(f"{name}: {medians[name]:.2f} s{against}")
    print(f"medians of {rounds}; load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    return all(target is None or medians[name] < target for name, (_command, target) in ways.items())


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        try:
            return 0 if measure(project, int(sys.argv[1]) if len(sys.argv) > 1 else 5) else 1
        finally:
            project.close()


if __name__ == "__main__":
    sys.exit(main())
