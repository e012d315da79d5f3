"""Stacks where only ancestors may read a process.

Few CI kernels have Yama, so py-spy is replaced by a script that is refused as it would be. The ancestors are real.
"""

import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest
from harness import linux_only, running, wait_for, with_patch

from gputop_tests.sources.stacks import ancestors, tools

pytestmark = [linux_only, pytest.mark.skipif(not ancestors.can_read(), reason="needs pystack")]

UNDER_YAMA = """
import os, sys
from gputop_tests.sources.stacks import ancestors
sys.argv[0] = os.path.abspath(sys.argv[0])
ancestors.are_needed = lambda: True
"""
REFUSED = "#!/bin/sh\necho 'Permission Denied: Try running again with elevated permissions' >&2; exit 1\n"
SUITE = """
    import multiprocessing, subprocess, threading, unittest

    def serve_for_ever():
        threading.Event().wait()

    class Ranks(unittest.TestCase):
        def test_stuck(self):
            multiprocessing.get_context("spawn").Process(target=serve_for_ever).start()
            subprocess.run(["./native"])
"""
NATIVE = """
    #include <semaphore.h>
    namespace gpu { void wait_for_fence() { sem_t never; sem_init(&never, 0, 0); sem_wait(&never); } }
    int main() { gpu::wait_for_fence(); }
"""


def test_every_descendant_has_stacks_with_no_debugger_installed(project):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    subprocess.run([compiler, "-g", "-o", project.folder / "native", project.write("native.cc", NATIVE)], check=True)
    for tool in ("py-spy", "eu-stack", "gdb"):
        project.write(tool, REFUSED).chmod(0o755)
    project.write("test_it.py", SUITE)
    options = ["--hang-after=3", "--patience=3", "--on-hang=kill", "--on-suspect=kill"]
    project.finish(with_patch(project, UNDER_YAMA, *options, "--", sys.executable, "-m", "unittest", "test_it"))

    kill = project.first("kill")
    evidence = project.read(f"out/{kill['evidence']}")
    assert "serve_for_ever (test_it.py:5)" in evidence
    assert re.search(r"gpu::wait_for_fence\(\) \(.*native.cc:3\)", evidence)
    assert kill["test"] == "test_it.Ranks.test_stuck"
    assert "no-ptrace" not in [each["kind"] for each in project.events("warning")]
    wait_for(lambda: not project.survivors(), "the ancestors to end")


def test_a_run_outlives_its_ancestors_and_is_given_nothing_of_theirs(project):
    script = "ls /proc/$$/fd; while [ ! -e go ]; do sleep 0.05; done; exit 3"
    monitor = with_patch(project, UNDER_YAMA, "--", "sh", "-c", script)
    line = psutil.Process(project.first("run_start")["pid"]).parents()[1 : 1 + ancestors.COUNT]
    assert running(os.path.join(os.path.dirname(ancestors.__file__), "ancestor_main.py"), line) == line
    for ancestor in line:
        ancestor.kill()
    project.write("go", "")
    assert project.finish(monitor) == 3
    assert project.read("log.out").split() == ["0", "1", "2"]


def test_the_next_ancestor_takes_over_from_one_that_is_stuck(project, monkeypatch):
    monkeypatch.setattr(ancestors, "are_needed", lambda: True)
    waits = "import os; print(os.getpid(), flush=True); os.read(0, 1)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ancestors.above([sys.executable, "-S", "-c", waits]) as command:
        outermost = project.start(command, close_fds=False, start_new_session=False, **pipes)
    try:
        pid = int(outermost.stdout.readline())
        tools.ask_ancestor(["python", pid, False, False], False, 60)
        psutil.Process(outermost.pid).suspend()
        with pytest.raises(tools.StackError, match="did not answer"):
            tools.ask_ancestor(["native", pid], True, 0.1)
        assert outermost.wait(60) == -9
        (thread,) = tools.ask_ancestor(["python", pid, False, False], False, 60)
        assert [frame["name"] for frame in thread["frames"]] == ["<module>"]
    finally:
        ancestors.dismiss()
