"""Commands that run steps side by side."""

import shutil
import signal
import sys

import psutil
import pytest
from harness import linux_only, running, wait_for

from gputop_tests.sources.proc.process_table import ProcessTable
from gputop_tests.sources.runners.any_command import AnyCommand, stuck_step
from gputop_tests.sources.runners.base import WorkerInfo

pytestmark = linux_only

STUCK = f"{sys.executable} -Sc 'import _thread; lock = _thread.allocate_lock(); lock.acquire(); lock.acquire()'"
POOL = """
    import multiprocessing, subprocess, sys

    def step(command):
        return subprocess.call(command, shell=True)

    if __name__ == "__main__":
        with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
            print(pool.map(step, sys.argv[2:], chunksize=1))
"""


def as_from_a_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([sys.executable, "pool.py", "fork", "true", f"{STUCK}; touch after", "true"], "[0, -9, 0]"),
        (["bash", "-c", f"true & ({STUCK}; touch after) & wait; echo went on"], "went on"),
    ],
    ids=["pool", "bash"],
)
def test_only_the_stuck_step_is_ended(project, command, words):
    project.write("pool.py", POOL)
    assert project.finish(project.watch(*command, options=["--on-hang=kill"], preexec_fn=as_from_a_terminal)) == 1
    assert words in project.read("log.out")
    assert not (project.folder / "after").exists()
    (kill,) = project.events("kill")
    assert len(kill["pids"]) == 2
    assert "Only the stuck step was ended" in project.read("log.err")
    wait_for(lambda: not project.survivors(), project.survivors)


def test_a_helper_that_idles_beside_a_working_step_is_left_alone(project):
    work = f"{sys.executable} -c 'import os, time\nfor _ in range(50): os.write(1, bytes(2**20)); time.sleep(0.1)'"
    script = f"{STUCK} & helper=$!\n{work} | wc -c & wait $!\nkill $helper"
    assert project.finish(project.watch("sh", "-c", script, options=["--on-hang=kill"])) == 0
    assert project.events("hang", "kill") == []


def start_until_it_sleeps(project, command):
    """Its table of processes, once `sleep 901` is among them, and that process."""
    root = project.start(command, preexec_fn=as_from_a_terminal)
    (stuck,) = wait_for(lambda: running("901", psutil.Process(root.pid).children(recursive=True)))
    return ProcessTable(root.pid), stuck


@pytest.mark.parametrize(
    ("command", "levels_up"),
    [
        (["bash", "-c", "sleep 901 | cat; true"], None),
        (["bash", "-c", "sleep 902 & sleep 901; true"], None),
        (["bash", "-c", "sleep 901 & wait"], 0),
        (["bash", "-c", "(sleep 901; true) & wait"], 1),
        (["make", "-j2"], 1),
        (["ninja", "-j2"], 1),
        (["sh", "-c", "echo x | xargs -P2 sh -c 'sleep 901; true'"], 1),
        (["timeout", "900", sys.executable, "pool.py", "spawn", "sleep 901; true"], 1),
        ([sys.executable, "torchrun"], None),
        (["timeout", "900", sys.executable, "torchrun"], 1),
    ],
)
def test_how_far_a_step_reaches(project, command, levels_up):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    project.write("pool.py", POOL)
    project.write("Makefile", "stuck:\n\tsleep 901; true\n")
    project.write("build.ninja", "rule step\n  command = sleep 901; true\nbuild stuck: step\n")
    # Only a launcher's name matters here.
    project.write("torchrun", "import subprocess\nsubprocess.run(['sleep', '901'])")
    table, stuck = start_until_it_sleeps(project, command)
    expected = None if levels_up is None else [stuck, *stuck.parents()][levels_up].pid
    # The others are the likelier cause, as far as the verdict knows.
    assert stuck_step(table, [*(pid for pid in table.parents if pid != stuck.pid), stuck.pid]) == expected


def test_a_step_that_keeps_coming_back_takes_the_command_with_it(project):
    table, stuck = start_until_it_sleeps(project, ["bash", "-c", "sleep 901 & wait"])
    runner, info = AnyCommand(), WorkerInfo("main", table.root, "command", "")
    answers = [runner.step_to_end(info, table, table.parents, list(table.parents)) for _ in range(4)]
    assert answers == [(stuck.pid,)] * 3 + [()]


@pytest.mark.parametrize("name", ["pytest", "train"])
def test_a_command_may_be_in_a_marked_test_if_it_has_a_pytest_that_no_runner_has_taken_up(project, monkeypatch, name):
    monkeypatch.setattr("gputop_tests.sources.runners.any_command._WAIT_FOR_RUNNERS_S", 0)
    project.write(name, "import subprocess\nsubprocess.run(['sleep', '901'])")
    table, _ = start_until_it_sleeps(project, [sys.executable, name])
    (info,) = AnyCommand().poll(table, {}, "")
    assert info.markers_unseen is (name == "pytest")
