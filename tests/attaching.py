"""Runs that were started without the monitor, and monitors that come to them later."""

import functools
import os
import shutil
import subprocess
import sys

import pytest
from harness import MONITOR, PYTEST, wait_for

# Other plugins only cost start-up time here.
LEAN = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
XDIST = ["-p", "xdist.plugin"]
STUCK = """
    import pathlib, threading

    def test_before():
        pass

    def test_stuck():
        print("about to wait")
        pathlib.Path("stuck").touch()
        threading.Event().wait()

    def test_after():
        pass
"""
# It waits for good on a FIFO, until ``open_gate``.
GATED = """
    import os, pathlib

    def test_gated():
        os.mkfifo("gate")
        pathlib.Path("stuck").touch()
        open("gate").read()
"""
UNSHARE = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount", "--mount-proc"]


@functools.cache
def _works(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


_READ_SIBLING = """
import subprocess, sys
target = subprocess.Popen(["sleep", "60"])
code = subprocess.call([sys.executable, "-c", f"open('/proc/{target.pid}/mem', 'rb')"])
target.kill()
sys.exit(code)
"""
needs_ptrace = pytest.mark.skipif(
    not _works(sys.executable, "-c", _READ_SIBLING), reason="needs Linux, and ptrace of a process that is no child"
)
needs_unshare = pytest.mark.skipif(not _works(*UNSHARE, "true"), reason="needs unshare and user namespaces")
# It keeps root's right to read files, since this Python may be under root's home.
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
AS_NOBODY += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
needs_second_user = pytest.mark.skipif(
    os.geteuid() != 0 or not _works(*AS_NOBODY, "true"), reason="needs root and setpriv, to be a second user"
)


def start_pytest(project, suite=STUCK, *arguments, prefix=(), until="stuck"):
    """Its output goes to run.out. Returns once the suite has made the file ``until``."""
    project.write("test_it.py", suite)
    run = project.start([*prefix, *PYTEST, *XDIST, *arguments], log="run", env=LEAN)
    if until:
        wait_for((project.folder / until).exists, lambda: project.read("run.out") + project.read("run.err"))
    return run


def attach(project, *arguments, out="out", log="log", hang_after=2, prefix=()):
    options = ["--headless", f"--hang-after={hang_after}", "--sysfs=sysfs", f"--out={out}"]
    return project.start([*prefix, *MONITOR, "attach", *options, *arguments], log=log)


def open_gate(project):
    (project.folder / "gate").write_text("")


def says(project, words, log="log"):
    wait_for(lambda: words in project.read(f"{log}.err"), lambda: f"{words!r} in\n{project.read(f'{log}.err')}")


def workers(project, out="out"):
    return {event["worker"]: event for event in project.events("worker_start", out=out)}
