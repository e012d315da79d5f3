"""What the monitor's benchmarks share: a scratch project, and ways to weigh the monitor."""

from __future__ import annotations

import compileall
import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

import gputop_tests
from gputop_tests.sources.proc.ptrace import open_pidfd

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from gpu_trees import AmdTree
from harness import Project

TESTS = Path(__file__).resolve().parent.parent / "tests"
MONITOR = [str(Path(sys.executable).with_name("gputop-tests")), "run", "--headless", "--sysfs=sysfs", "--out=out"]
# Without other plugins pytest is at its fastest, and the monitor's share at its largest.
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


@contextlib.contextmanager
def scratch_project(cards: int = 0, partitions: int = 1) -> Iterator[Project]:
    # As after an installation, also where bytecode is not written by default.
    compileall.compile_dir(Path(gputop_tests.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Project(Path(folder))) as project:
        project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        if cards:
            AmdTree.build(project.folder / "sysfs", cards, partitions)
            AmdTree.install(folder)
        yield project


def wall_s(project: Project, command: Sequence[str]) -> float:
    began = time.perf_counter()
    code = project.start(command, stdout=subprocess.DEVNULL).wait()
    assert code == 0, project.read("log.err")
    return time.perf_counter() - began


def take_turns(project: Project, commands: Sequence[Sequence[str]], rounds: int) -> list[float]:
    """Each command's fastest time. They alternate, so that a change in the machine's speed hits all alike."""
    times = [[wall_s(project, command) for command in commands] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def in_slices(project: Project, commands: Sequence[Sequence[str]], slice_s: float = 0.1) -> list[float]:
    """Each command's time, when they have the whole machine in turns and are stopped in between.

    A virtual machine's speed drifts by a tenth from one run to the next, but hardly from one slice to the next.
    """
    processes: dict[int, subprocess.Popen] = {}
    times, running = [0.0] * len(commands), list(range(len(commands)))
    while running:
        number, began = running.pop(0), time.perf_counter()
        if number in processes:
            os.killpg(processes[number].pid, signal.SIGCONT)
        else:
            processes[number] = project.start(commands[number], stdout=subprocess.DEVNULL)
        with open(open_pidfd(processes[number].pid)) as ending:
            has_ended = select.select([ending], [], [], slice_s)[0]
        if not has_ended:
            os.killpg(processes[number].pid, signal.SIGSTOP)
            running.append(number)
        times[number] += time.perf_counter() - began
    assert all(each.wait() == 0 for each in processes.values()), project.read("log.err")
    return times


def own_processes(monitor: int) -> list[psutil.Process]:
    """The monitor, its keeper, its GPU helpers and any py-spy; not the run."""
    parent = psutil.Process(monitor)
    return [parent, *parent.children()]


def cpu_s(processes: Sequence[psutil.Process]) -> float:
    """The first one's reaped children count too: they are the py-spy calls."""
    total = sum(processes[0].cpu_times()[2:4])
    for process in processes:
        with contextlib.suppress(OSError):
            total += time.clock_gettime((~process.pid << 3) | 2)
    return total


def memory_mb(processes: Sequence[psutil.Process], field: str) -> float:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += getattr(process.memory_full_info() if field == "pss" else process.memory_info(), field)
    return total / 1e6


def verdict(name: str, measured: str, holds: bool, target: str) -> bool:
    print(
        f"{name}: {measured} (target: {target}; {'met' if holds else 'MISSED'}; load {os.getloadavg()[0]:.1f})",
        flush=True,
    )
    return holds
