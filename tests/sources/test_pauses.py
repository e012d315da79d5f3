import os
import signal
import sys

import pytest
from harness import linux_only, wait_for

from gputop_tests.engine.acting.actions import Signaller
from gputop_tests.model.processes import Call
from gputop_tests.sources.proc import procfs, ptrace
from gputop_tests.sources.proc.process_table import ProcessTable
from gputop_tests.sources.stacks import registers
from gputop_tests.sources.waits import syscalls
from gputop_tests.sources.waits.holders import Holders
from gputop_tests.sources.waits.inspector import Bounds, Inspector


@linux_only
def test_our_own_pause_is_not_taken_for_a_debugger(project):
    pid = project.start(["sh", "-c", "while :; do :; done"]).pid
    assert ptrace.interrupt(pid)
    wait_for(lambda: procfs.state(pid, pid) == "t")
    scene = Inspector(Holders()).inspect([pid], Bounds(frozenset([os.getpid()]), frozenset()), pid)
    ptrace.next_stop(pid)
    ptrace.request(ptrace.DETACH, pid)
    assert scene.threads[pid].wait.call is Call.RUNNING


@linux_only
def test_a_signal_for_python_that_comes_during_a_pause_wakes_the_main_thread(project):
    script = """
        import os, signal, threading
        signal.signal(signal.SIGUSR1, lambda *_: os._exit(7))
        threading.Thread(target=threading.Event().wait).start()
        open("up", "w").close()
        threading.Event().wait()
    """
    waiter = project.start([sys.executable, project.write("waits.py", script)])
    pid, table = waiter.pid, ProcessTable(waiter.pid)
    wait_for(lambda: (project.folder / "up").exists() and syscalls.of_thread(pid, pid).timed is False)
    assert ptrace.interrupt(pid)
    ptrace.next_stop(pid)
    Signaller(table).send_if_handled(table.tracked[pid].handle, signal.SIGUSR1)
    wait_for(lambda: not procfs.signal_set(pid, "ShdPnd"), "another thread to take it, if one may")
    ptrace.request(ptrace.DETACH, pid)
    assert project.finish(waiter) == 7


@linux_only
@pytest.mark.parametrize(("body", "is_work"), [("pass", False), ("total += 1.5", True)])
def test_register_samples_add_up_when_each_look_gets_only_a_few(project, monkeypatch, body, is_work):
    monkeypatch.setattr(registers, "_LONGEST_S", 0.03)
    monkeypatch.setattr(registers, "_FEWEST_NEW", 1)
    project.write("busy.py", f"def main(total):\n open('up', 'w').close()\n while True:\n  {body}\nmain(0)")
    pid = project.start([sys.executable, "busy.py"]).pid
    wait_for((project.folder / "up").exists)
    samples, seen = {pid: registers.Samples()}, set()
    found = wait_for(lambda: registers.sample(pid, samples, seen))
    assert (found[pid].novelty >= 0.25) == is_work


def test_the_counts_in_python_3_13s_bytecode_are_not_new_values_but_nearly_all_numbers_are():
    # The bytecode of "while True: pass", at three moments.
    bytecode = (0x45305720BCC034D, 0x4530572149C034D, 0x4530572058C034D)
    assert len(set(map(registers._without_bytecode_counters, bytecode))) == 1
    assert len(set(map(registers._without_bytecode_counters, range(1600)))) > 1500
