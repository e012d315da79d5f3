"""Record a run, and hand it to ``repro``."""

import json
import sys

from harness import MONITOR, wait_for

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
# A search is dozens of pytest runs, which a loaded machine stretches.
SEARCH_PATIENCE_S = 600

ORDERED = """
    import os, threading
    import pytest

    held = set()

    @pytest.mark.parametrize("n", range({count}))
    def test_step(n):
        held.add(n)

    def test_victim():
        if held >= {culprits}:
            {symptom}
"""
HANG = "threading.Event().wait()"


def plant(project, count, culprits, symptom=HANG):
    # Other plugins only make each trial slower.
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    project.write("test_suite.py", ORDERED.format(count=count, culprits=f"set({list(culprits)})", symptom=symptom))


def step(n):
    return f"test_suite.py::test_step[{n}]"


VICTIM = "test_suite.py::test_victim"


def record(project, *command, options=("--on-hang=kill",), **more):
    project.finish(project.watch(*(command or PYTEST), options=options, hang_after=1, **more))


def start_repro(project, *words, **more):
    return project.start([*MONITOR, "repro", "--sysfs=sysfs", "--json", *words], log="repro", **more)


def result_of(project, process):
    wait_for(lambda: process.poll() is not None, lambda: project.read("repro.err"), SEARCH_PATIENCE_S)
    assert project.read("repro.out"), project.read("repro.err")
    wait_for(lambda: not project.survivors(), "every process of the trials to end", 10)
    return json.loads(project.read("repro.out")) | {"exit_code": process.returncode, "log": project.read("repro.err")}


def repro(project, *words, **more):
    return result_of(project, start_repro(project, *words, **more))


def hangs_without_the_monitor(project, result, marker="stuck"):
    """For a test that makes the marker file just before it hangs."""
    (project.folder / marker).unlink()
    process = project.start(["sh", "-c", result["command"]], log="plain")
    wait_for(lambda: (project.folder / marker).exists() or process.poll() is not None)
    return process.poll() is None
