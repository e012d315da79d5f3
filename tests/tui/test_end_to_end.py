"""Real runs in tmux, with real keys."""

import contextlib
import re
import shutil

import pytest
from gpu_trees import AmdTree
from harness import MONITOR, PYTEST, linux_only, wait_for
from tmux_window import TmuxWindow

pytestmark = [linux_only, pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")]

RUN = [*MONITOR, "run", "--hang-after=3", "--sysfs=sysfs", "--out=out", "--"]
FENCE = """
    import iree.runtime as rt
    from gpu_trees import AmdTree

    def test_before():
        pass

    def test_fence():
        AmdTree("sysfs").use()
        print("about to wait")
        never = rt.get_device("local-task").create_semaphore(0)
        rt.HalFence.create_at(never, 1).wait()

    def test_after():
        pass
"""
GATED = """
    import os, time

    def test_gated():
        while not os.path.exists("go"):
            time.sleep(0.05)
"""


@pytest.fixture
def window(project):
    with contextlib.closing(TmuxWindow(project.folder, project.env)) as window:
        yield window


def test_d_and_k_end_a_real_fence_wait_and_the_run_finishes(project, window):
    pytest.importorskip("iree.runtime")
    AmdTree.build(project.folder / "sysfs")
    AmdTree.install(project.folder)
    project.write("test_model.py", FENCE)
    window.run(*RUN, *PYTEST, "-n2", "--timeout=600", "--junitxml=junit.xml", "test_model.py")
    screen = window.shows("likely hang: futex wait", "about to wait")
    assert re.search(r"hung +gw\d .*test_fence.*\n.*futex wait for \d+ s, GPU 0 at 0% with 2.0 GiB held", screen)

    window.keys("d")
    # The screen may already show a dump: the verdict's own, if its native stacks came late.
    [dump] = wait_for(lambda: [event for event in project.events("dump") if event["reason"] == "user"])
    window.shows("dumped", "HalFence.create_at(never, 1).wait()", "_runtime")
    assert "test_fence" in project.read(f"out/{dump['evidence']}")

    window.keys("k")
    assert "Overview" not in window.shows("1 failed, 2 passed", "FAILED test_model.py::test_fence", "exit=1")
    assert project.junit() == [("test_after", "passed"), ("test_before", "passed"), ("test_fence", "failure")]
    assert [event["reason"] for event in project.events("kill")] == ["user"]

    window.run(*MONITOR, "replay", "out")
    window.shows("exit code 1")
    window.keys("i")
    window.shows("likely hang: futex wait")


@pytest.mark.parametrize(("answer", "ending"), [("s", "exit=2"), ("l", "exit=0")])
def test_quitting_stops_the_run_or_leaves_it_going(project, window, answer, ending):
    project.write("test_gate.py", GATED)
    window.run(*RUN, *PYTEST)
    window.shows("test_gated", "Workers")
    window.keys("q")
    window.shows("still going")
    window.keys(answer)
    wait_for(lambda: "Workers" not in window.text())
    if answer == "l":
        project.write("go", "")
    window.shows(ending, "1 passed" if answer == "l" else "KeyboardInterrupt")


def test_typing_to_a_real_debugger(project, window):
    project.write("test_stop.py", "def test_stop():\n    secret = 6 * 707\n    breakpoint()\n    assert secret\n")
    window.run(*RUN, *PYTEST)
    window.shows("DEBUGGER")
    window.keys(":")
    window.shows("debugger>")
    window.keys("p secret", "Enter")
    window.shows("4242")
    window.keys("c", "Enter")
    window.shows("1 passed", "exit=0")
