"""How much slower a run is under the monitor, beside the same run without it. It takes about twenty minutes.

Run it on a quiet machine with:
    python benchmarks/overhead.py [startup] [trivial] [instructions] [compute] [synchronise] [output] [memory]
"""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from side_by_side import MONITOR, PYTEST, in_slices, memory_mb, scratch_project, take_turns, verdict, wall_s

TRIVIAL = "import pytest\n@pytest.mark.parametrize('n', range({count}))\ndef test_it(n): pass\n"
GIGABYTE = "yes 'tests/models/test_flux.py::test_export[bf16] PASSED' | head -c 1000000000"
KILLING = [*MONITOR, "--on-hang=kill", "--on-suspect=kill", "--"]
# The hooks that the probe needs for every test, doing nothing. This is what pluggy alone costs.
EMPTY_HOOKS = """
    import pytest
    first, outermost = pytest.hookimpl(tryfirst=True), pytest.hookimpl(tryfirst=True, wrapper=True)

    @outermost
    def pytest_runtest_protocol(item): return (yield)
    @outermost
    def pytest_fixture_setup(fixturedef, request): return (yield)
    @first
    def pytest_runtest_call(): pass
    @first
    def pytest_runtest_teardown(): pass
    @first
    def pytest_runtest_logreport(report): pass
"""
# No variable changes in this loop, so only its native stack shows progress, which is the dearest thing to watch.
SYNCHRONISING = """
    import itertools, time
    from hip import Hip, kernels_take

    def test_it():
        hip = Hip()
        kernels_take(0.001)
        began = time.perf_counter()
        for _ in itertools.repeat(None, 15_000):
            hip.launch()
            hip.hipStreamSynchronize(hip.stream)
        with open("seconds", "w") as file:
            print(time.perf_counter() - began, file=file)
"""


def startup() -> bool:
    with scratch_project() as project:
        project.write("test_it.py", TRIVIAL.format(count=1))
        bare, watched = take_turns(project, [PYTEST, [*KILLING, *PYTEST]], rounds=9)
    return verdict("One test", f"{watched - bare:+.2f} s on {bare:.2f} s", watched - bare <= 0.3, "+0.3 s")


def trivial() -> bool:
    with scratch_project() as project:
        project.write("test_it.py", TRIVIAL.format(count=10_000))
        wall_s(project, PYTEST)
        killing = [*MONITOR, "--out=out2", "--on-hang=kill", "--on-suspect=kill", "--"]
        commands = [PYTEST, [*MONITOR, "--", *PYTEST], [*killing, *PYTEST]]
        # As in CI, something reads the output.
        piped = [["sh", "-c", '"$@" | cat', "sh", *each] for each in commands]
        rounds = [in_slices(project, piped) for _ in range(7)]
    bare = statistics.median(times[0] for times in rounds)
    plain, with_kills = (statistics.median(times[column] / times[0] for times in rounds) - 1 for column in (1, 2))
    print(f"With both kill options, which has no target: {with_kills:+.2%}")
    return verdict("10,000 trivial tests", f"{plain:+.2%} on {bare:.2f} s", plain <= 0.05, "+5%")


def instructions() -> bool:
    """The probe's share of pytest's own work. Unlike a time, it does not vary with the machine. It needs valgrind."""
    valgrind = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null", *PYTEST]
    probed = ["env", "PYTEST_PLUGINS=gputop_probe.plugin", *valgrind]
    with scratch_project() as project:
        project.write("test_it.py", TRIVIAL.format(count=10_000))
        project.write("empty_hooks.py", EMPTY_HOOKS)
        wall_s(project, PYTEST)

        def count(command: list[str]) -> int:
            errors = project.start(command, env={"PYTHONHASHSEED": "0"}, stderr=subprocess.PIPE).communicate()[1]
            return max(int(each.replace(b",", b"")) for each in re.findall(rb"I +refs: +([\d,]+)", errors))

        bare, *watched = map(count, [valgrind, [*MONITOR, "--", *probed], [*KILLING, *probed]])
        print(f"Hooks that do nothing: {count([*valgrind, '-p', 'empty_hooks']) / bare - 1:+.2%}")
    met = [
        verdict(label, f"{each / bare - 1:+.2%} on {bare:,}", each <= 1.03 * bare, "+3%")
        for label, each in zip(
            ["Instructions in 10,000 trivial tests", "The same with both kill options"], watched, strict=True
        )
    ]
    return False not in met


def compute() -> bool:
    with scratch_project() as project:
        project.write("test_it.py", TRIVIAL.format(count=10).replace("pass", "assert sum(range(100_000_000))"))
        bare, watched = take_turns(project, [PYTEST, [*KILLING, *PYTEST]], rounds=3)
    return verdict("A CPU-bound suite", f"{watched / bare - 1:+.1%} on {bare:.1f} s", watched <= 1.01 * bare, "+1%")


def synchronise() -> bool:
    """A loop of short kernels on the real HIP, timed from inside. It needs what tests/rocm needs."""
    from rocm.rig import Rocm

    if "ROCM_PREFIX" not in os.environ:
        return verdict("A loop of short synchronise calls", "not measured without ROCM_PREFIX", False, "+0.5%")
    with scratch_project() as project:
        pytest = Rocm(project, Path(os.environ["ROCM_PREFIX"]).absolute()).command(*PYTEST)
        project.write("test_it.py", SYNCHRONISING)

        def loop_s(command: list[str]) -> float:
            wall_s(project, command)
            return float(project.read("seconds"))

        times = [[loop_s(pytest), loop_s([*KILLING, *pytest])] for _ in range(2)]
        bare, watched = map(min, zip(*times, strict=True))
        alerts = len(project.events("hang", "suspect"))
    measured = f"{watched / bare - 1:+.2%} on {bare:.1f} s, {alerts} alerts"
    return verdict("A loop of short synchronise calls", measured, watched <= 1.005 * bare and not alerts, "+0.5%")


def output() -> bool:
    with scratch_project() as project:
        commands = [["sh", "-c", f"{GIGABYTE} | cat"], [*MONITOR, "--", "sh", "-c", GIGABYTE]]
        bare, watched = take_turns(project, commands, rounds=5)
    return verdict("1 GB of output", f"{watched / bare:.2f} times cat's {bare:.2f} s", watched <= 2 * bare, "2 times")


def memory() -> bool:
    def peak_mb(command: list[str], count: int = 0) -> float:
        with scratch_project() as project:
            project.write("test_it.py", TRIVIAL.format(count=count))
            monitor, peak = project.start([*KILLING, *command], stdout=open("/dev/null", "w")), 0.0  # noqa: SIM115
            handle = psutil.Process(monitor.pid)
            while monitor.poll() is None:
                peak = max(peak, memory_mb([handle], "rss"))
                time.sleep(0.02)
        return peak

    pairs = {
        "100,000 tests against 10,000": (peak_mb(PYTEST, 100_000), peak_mb(PYTEST, 10_000)),
        # The first gigabytes pass while the engine is still loading.
        "15 GB of output against 5 GB": tuple(peak_mb(["sh", "-c", "; ".join([GIGABYTE] * n)]) for n in (15, 5)),
    }
    return False not in (
        [
            verdict(f"Memory, {name}", f"{a:.0f} MB against {b:.0f} MB", a <= 1.2 * b, "flat")
            for name, (a, b) in pairs.items()
        ]
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (startup, trivial, instructions, compute, synchronise, output, memory)}
    sys.exit(False in [parts[name]() for name in sys.argv[1:] or parts])
