"""An unprivileged monitor, to which the kernel really refuses ptrace."""

import os
import shutil

import pytest
from harness import MONITOR, PYTEST, keep_cases, linux_only

pytestmark = linux_only

# The kernel lets nobody without CAP_SYS_PTRACE trace, or read the waits of, a process that is not dumpable.
UNTRACEABLE = "import ctypes\nassert ctypes.CDLL(None).prctl(4, 0, 0, 0, 0) == 0\n"
SUITE = """
    import ctypes, subprocess, threading, time

    def test_stuck():
        threading.Event().wait()

    def test_timed_wait():
        threading.Event().wait(6)

    def test_timer():
        done = threading.Event()
        threading.Timer(6, done.set).start()
        done.wait()

    def test_sleep():
        time.sleep(6)

    def test_child_sleeps():
        subprocess.run(["sleep", "6"])
"""


def unprivileged(command):
    """Without its capabilities root is an ordinary user, who can still read this environment wherever it is."""
    if os.geteuid() != 0:
        return command
    if not shutil.which("setpriv"):
        pytest.skip("needs setpriv to give up root's capabilities")
    return ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--securebits=+noroot,+noroot_locked", *command]


@pytest.mark.parametrize("workers", ["0", "5"])
def test_verdicts_and_stacks_come_from_what_can_be_read(project, workers):
    project.write("conftest.py", UNTRACEABLE)
    project.write("test_it.py", SUITE)
    tests = ["-k", "stuck or timer"] if workers == "0" else []
    options = ["--out=out", "--hang-after=2", "--patience=10", "--on-hang=kill", "--on-suspect=kill"]
    command = [*MONITOR, "run", *options, "--", *PYTEST, f"-n{workers}", "--junitxml=junit.xml", *tests]
    assert project.finish(project.start(unprivileged(command))) == 1
    keep_cases(project)
    assert project.read("log.err").count("--cap-add SYS_PTRACE") == 1
    assert project.events("hang") == []
    (kill,) = project.events("kill")
    assert kill["test"] == "test_it.py::test_stuck"
    assert "test_it.py:5" in kill["summary"]
    assert "threading.Event().wait()" in project.read(f"out/{kill['evidence']}")
    assert [name for name, outcome in project.junit() if outcome != "passed"] == ["test_stuck"]
