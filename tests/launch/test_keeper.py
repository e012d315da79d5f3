"""The run does not depend on its keeper, and the keeper does not outlast the run."""

import os
import signal
import sys

import pytest
from harness import PYTEST, linux_only, wait_for

pytestmark = linux_only

# It waits for a daemon's pid to go, which it does only if whoever adopted the daemon reaps it.
SCRIPT = """
    trap 'echo terminated; exit 7' TERM
    kill -$1 $PPID
    daemon=$(sleep 0.2 >/dev/null & echo $!)
    while kill -0 $daemon 2>/dev/null; do sleep 0.05; done
    echo ready
    while [ ! -e go ]; do sleep 0.05; done
    exit 3
"""


@pytest.mark.parametrize("fate", ["KILL", "STOP"])
@pytest.mark.parametrize(("ending", "code"), [("by itself", 3), ("cancelled", 7)])
def test_the_command_keeps_its_exit_code_and_its_signals(project, fate, ending, code):
    project.write("script.sh", SCRIPT)
    monitor = project.watch("sh", "script.sh", fate, hang_after=60)
    wait_for(lambda: "ready" in project.read("log.out"))
    project.first("run_start")
    if ending == "cancelled":
        os.kill(monitor.pid, signal.SIGTERM)
    else:
        project.write("go", "")
    assert project.finish(monitor) == code
    assert project.read("log.out").split() == ["ready", *["terminated"] * (ending == "cancelled")]
    wait_for(lambda: not project.survivors(), "the keeper to end")


def test_nothing_is_left_of_a_test_that_is_stuck_in_vfork(project):
    """Until it has called exec, the child looks like a pytest, and it blocks every signal."""
    suite = f"""
        import os

        def test_spawns():
            os.mkfifo("fifo")
            opens_it = (os.POSIX_SPAWN_OPEN, 0, "fifo", os.O_RDONLY, 0)
            os.posix_spawn({sys.executable!r}, ["python", "-V"], os.environ, file_actions=[opens_it])
    """
    project.write("test_it.py", suite)
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["--on-hang=kill", "--on-suspect=kill", "--patience=2"]
    assert project.finish(project.watch(*PYTEST, options=options, hang_after=1)) == 1
    assert len(project.first("kill")["pids"]) == 2
    wait_for(lambda: not project.survivors(), "the child and the keeper to end", 20)
