"""How much of a process a look reads."""

import os
import signal
import subprocess
import sys

from harness import linux_only, wait_for

from gputop_tests.model.processes import Call
from gputop_tests.sources.proc import procfs
from gputop_tests.sources.waits.holders import Holders
from gputop_tests.sources.waits.inspector import Bounds, Inspector

PROGRAM = """
import sys, threading, time
wake = threading.Event()
for _ in range(20):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
threading.Thread(target=lambda: (wake.wait(), time.sleep(600)), daemon=True).start()
for line in sys.stdin:
    if line == "wake\\n":
        wake.set()
    print(flush=True)
"""


@linux_only
def test_parked_threads_are_read_again_only_when_one_of_them_has_run(project, monkeypatch):
    child = project.start([sys.executable, "-c", PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    inspector, paths, read = Inspector(Holders()), [], procfs.read
    monkeypatch.setattr(procfs, "read", lambda path: paths.append(path) or read(path))

    def look_after(line):
        """The calls of the threads, and how many of them were read."""
        print(line, file=child.stdin, flush=True)
        child.stdout.readline()
        wait_for(lambda: all(procfs.state(child.pid, tid) == "S" for tid in procfs.thread_ids(child.pid)))
        paths.clear()
        scene = inspector.inspect([child.pid], Bounds(frozenset([os.getpid()]), frozenset()), child.pid)
        return [each.wait.call for each in scene.threads.values()], sum(each.endswith("schedstat") for each in paths)

    wait_for(lambda: look_after("") == ([Call.READ, *[Call.FUTEX] * 21], 1), "a look that reads one thread")
    calls, count = look_after("wake")
    assert count >= 22
    wait_for(lambda: Call.SLEEP in calls + look_after("")[0], "the woken thread's new wait")


RELAY = """
import threading
def hand_over():
    input()
    threading.Thread(target=threading.Event().wait).start()
threading.Thread(target=hand_over).start()
threading.Event().wait()
"""


@linux_only
def test_a_thread_that_hands_over_during_a_look_leaves_its_successor_in_the_scene(project, monkeypatch):
    child = project.start([sys.executable, "-c", RELAY], stdin=subprocess.PIPE)
    listing, folder = procfs.listing, f"/proc/{child.pid}/task"
    (first,) = wait_for(lambda: set(listing(folder)) - {child.pid})

    def list_and_hand_over(path):
        found = listing(path)
        if first in found:
            os.write(child.stdin.fileno(), b"\n")
            wait_for(lambda: first not in listing(folder))
        return found

    monkeypatch.setattr(procfs, "listing", list_and_hand_over)
    scene = Inspector(Holders()).inspect([child.pid], Bounds(frozenset([os.getpid()]), frozenset()), child.pid)
    assert len(scene.threads) == 2 and first not in scene.threads


@linux_only
def test_a_timed_wait_whose_thread_is_caught_in_line_for_a_core_is_still_seen(project, monkeypatch):
    pid = project.start([sys.executable, "-c", "import threading\nthreading.Event().wait(600)"]).pid
    inspector, folder, read = Inspector(Holders()), f"/proc/{pid}/task/{pid}", procfs.read

    def look():
        return inspector.inspect([pid], Bounds(frozenset([os.getpid()]), frozenset()), pid).threads[pid].wait

    wait_for(lambda: look().timed)
    # Being stopped and continued makes it run, so that it is read again.
    for number, state in ((signal.SIGSTOP, "T"), (signal.SIGCONT, "S")):
        os.kill(pid, number)
        wait_for(lambda state=state: procfs.state(pid, pid) == state)
    in_line = [read(f"{folder}/stat").replace(") S ", ") R ")]
    monkeypatch.setattr(
        procfs, "read", lambda path: in_line.pop() if in_line and path == f"{folder}/stat" else read(path)
    )
    assert (look().timed, in_line) == (True, [])
