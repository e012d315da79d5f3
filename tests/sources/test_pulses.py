"""A thread's pulse, from the kernel's scheduler counts."""

import os

import psutil
import pytest
from harness import linux_only, wait_for

from gputop_tests.sources.proc import procfs
from gputop_tests.sources.proc.counters import Pulses

pytestmark = linux_only


@pytest.fixture
def sleeper(project):
    def start():
        child = project.start(["sleep", "500"])
        wait_for(lambda: procfs.state(child.pid, child.pid) == "S")
        return child

    if procfs.read(f"/proc/{os.getpid()}/schedstat")[:1] in "0":
        pytest.skip("needs the kernel's scheduler counts")
    return start


def test_a_pulse_changes_when_the_thread_runs_and_is_unknown_once_it_has_gone(sleeper):
    child = sleeper()
    pulses, handle = Pulses({child.pid}), psutil.Process(child.pid)
    first = wait_for(
        lambda: (pulse := pulses.read(child.pid, child.pid)) == pulses.read(child.pid, child.pid) and pulse
    )
    handle.suspend()
    wait_for(lambda: pulses.read(child.pid, child.pid) not in (None, first))
    child.kill()
    child.wait()
    assert pulses.read(child.pid, child.pid) is None


def test_the_files_of_processes_that_have_left_the_run_are_closed(sleeper):
    def open_for():
        files = procfs.open_files(os.getpid()).values()
        return {pid for pid in pids if f"/proc/{pid}/task/{pid}/schedstat" in files}

    pids, pulses = [sleeper().pid, sleeper().pid], Pulses(set())
    for pid in pids:
        assert pulses.read(pid, pid) and open_for() == {pid}
    pulses.close()
    assert not open_for()
