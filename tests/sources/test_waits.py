"""What the inspector says of real threads: it names an owner or "no timeout" only when it has read one."""

import ctypes
import os
import shutil
import signal
import struct
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from attaching import needs_ptrace
from harness import linux_only, wait_for

from gputop_tests.model.processes import Call, Thing
from gputop_tests.sources.proc import procfs, ptrace
from gputop_tests.sources.stacks import registers
from gputop_tests.sources.waits import syscalls, timers, turns
from gputop_tests.sources.waits.holders import Holders
from gputop_tests.sources.waits.inspector import Bounds, Inspector

pytestmark = [linux_only, needs_ptrace]
needs_restarts = pytest.mark.skipif(not ptrace.CAN_RESTART_CALLS, reason="needs x86-64")

WAITER = r"""
#include <linux/futex.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
int lookalike[10] = {2, 0, 4096, 1, 0};
void *lock(void *unused) { pthread_mutex_lock(&mutex); return 0; }

void ask_a_ring_worker(void) {
    struct io_uring_params ring = {0};
    int fd = syscall(SYS_io_uring_setup, 1, &ring);
    if (fd < 0) return;
    char *queue = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, IORING_OFF_SQ_RING);
    struct io_uring_sqe *entry = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, IORING_OFF_SQES);
    entry->flags = IOSQE_ASYNC;
    ++*(unsigned *)(queue + ring.sq_off.tail);
    syscall(SYS_io_uring_enter, fd, 1, 1, IORING_ENTER_GETEVENTS, 0, 0);
}

int main(int count, char **words) {
    pthread_t other;
    int pid = getpid();
    if (!strcmp(words[1], "plain")) syscall(SYS_futex, lookalike, FUTEX_WAIT_PRIVATE, 2, 0);
    if (!strcmp(words[1], "bitset")) syscall(SYS_futex, lookalike, FUTEX_WAIT_BITSET_PRIVATE, 2, 0, 0, -1);
    if (!strcmp(words[1], "own-id")) syscall(SYS_futex, &pid, FUTEX_WAIT, pid, 0);
    if (!strcmp(words[1], "ring")) { ask_a_ring_worker(); lock(0); lock(0); }
    struct epoll_event event;
    int poller = epoll_create(1);
    while (!strcmp(words[1], "epoll")) if (access("wanted", F_OK) && epoll_wait(poller, &event, 1, 20) < 0) return 4;
    if (!strcmp(words[1], "join")) lock(0);
    pthread_create(&other, 0, lock, 0);
    pthread_join(other, 0);
    lock(0);
}
"""
RECEIVER = """
import socket, struct, sys
ours, theirs = socket.socketpair()
ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(sys.argv[1]), 0))
ours.recv(1)
"""


@pytest.fixture
def waiter(project):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    project.write("waiter.c", WAITER)
    assert project.call(["cc", "waiter.c", "-pthread", "-o", "waiter"]).returncode == 0
    return lambda how: project.start(["./waiter", how]).pid


def waits(pid, inspector=None):
    scene = (inspector or Inspector(Holders())).inspect([pid], Bounds(frozenset(), frozenset()), pid)
    return [thread.wait for thread in scene.processes[pid].threads]


def settled(pid, *calls):
    return wait_for(lambda: (found := waits(pid)) and tuple(each.call for each in found) == calls and found)


@pytest.mark.parametrize("how", ["plain", "bitset", "own-id"])
def test_a_futex_of_the_programs_own_has_no_owner(waiter, how):
    assert settled(waiter(how), Call.FUTEX)[0].awaited == ()


def test_a_mutex_whose_owner_has_ended(waiter):
    pid = waiter("dead")
    wait_for(lambda: [(each.thing, each.dead) for each in waits(pid)[0].awaited] == [(Thing.MUTEX, True)])


def test_a_join_and_a_mutex_name_their_threads(waiter):
    pid = waiter("join")
    (joined,), (locked,) = (each.awaited for each in settled(pid, Call.FUTEX, Call.FUTEX))
    assert (joined.thing, locked.thing, locked.tid) == (Thing.THREAD, Thing.MUTEX, pid)
    assert sorted(map(int, os.listdir(f"/proc/{pid}/task"))) == sorted([pid, joined.tid])


def test_an_idle_io_uring_worker_is_left_out(waiter):
    pid = waiter("ring")
    wait_for(lambda: waits(pid)[0].call is Call.FUTEX)
    if len(os.listdir(f"/proc/{pid}/task")) < 2:
        pytest.skip("needs io_uring")
    settled(pid, Call.FUTEX)


@pytest.mark.parametrize("seconds", [0, 500])
def test_a_socket_timeout_that_cannot_be_read_is_not_taken_for_none(project, monkeypatch, seconds):
    pid = project.start([sys.executable, "-c", RECEIVER, str(seconds)]).pid
    (wait,) = settled(pid, Call.READ)
    assert wait.timed is (bool(seconds) if timers.can_read_socket_timeouts() else None)
    # No kernel has this call, so it fails as a forbidden one does.
    monkeypatch.setattr(timers, "_PIDFD_GETFD", 9999)
    assert waits(pid)[0].hides_only_its_timeout
    assert not timers.can_read_socket_timeouts()


@pytest.mark.skipif(not shutil.which("timeout"), reason="needs timeout(1)")
@pytest.mark.parametrize(("duration", "timed"), [("500", True), ("0", False), ("5e2", None)])
def test_a_timeout_command_whose_duration_is_not_understood(project, duration, timed):
    pid = project.start(["timeout", duration, "sleep", "500"]).pid
    assert wait_for(lambda: next((each for each in waits(pid) if each.awaited), None)).timed is timed


def test_a_program_that_pauses_may_wait_for_more_than_its_child(project):
    script = "import os, signal\nsignal.signal(signal.SIGCHLD, print)\nos.fork()\nsignal.pause()"
    (wait,) = settled(project.start([sys.executable, "-c", script]).pid, Call.SIGNAL)
    assert [each.thing for each in wait.awaited] == [Thing.CHILD, Thing.OTHER]


@pytest.mark.skipif(not os.access("/sys/fs/cgroup/freezer", os.W_OK), reason="needs root and cgroup v1's freezer")
def test_a_cgroup_v1_freeze_is_a_suspension_until_the_thaw(waiter):
    pid, inspector = waiter("plain"), Inspector(Holders())
    wait_for(lambda: waits(pid, inspector)[0].call is Call.FUTEX)
    group = Path(f"/sys/fs/cgroup/freezer/gputop-test-{pid}")
    group.mkdir()
    try:
        (group / "cgroup.procs").write_text(str(pid))
        (group / "freezer.state").write_text("FROZEN")
        assert waits(pid, inspector)[0].call is Call.SUSPENDED
        (group / "freezer.state").write_text("THAWED")
        wait_for(lambda: waits(pid, inspector)[0].call is Call.FUTEX)
    finally:
        (group / "freezer.state").write_text("THAWED")
        (group.parent / "cgroup.procs").write_text(str(pid))
        group.rmdir()


def test_watching_a_native_poller_never_fails_its_wait(waiter):
    pid = waiter("epoll")
    settled(pid, Call.EVENT_LOOP)
    made = [each for _ in range(3) for each in turns.watch_turn(pid, pid, 0.02)]
    assert any(each.name.endswith("/wanted") for each in made) is ptrace.CAN_RESTART_CALLS
    if ptrace.CAN_RESTART_CALLS:
        assert all(registers._read(pid) for _ in range(50))
    settled(pid, Call.EVENT_LOOP)


@needs_restarts
@pytest.mark.parametrize("stop_is_seen", [True, False])
def test_a_poller_is_unharmed_at_whichever_stop_the_tracers_time_runs_out(waiter, monkeypatch, stop_is_seen):
    pid, next_stop, tracer = waiter("epoll"), turns._next_stop, SimpleNamespace(late_s=0, stops_left=0)

    def run_out(tid, give_up_at):
        tracer.stops_left -= 1
        if tracer.stops_left:
            return next_stop(tid, give_up_at)
        wait_for(lambda: procfs.state(pid, pid) == "t")
        tracer.late_s += 1000
        return next_stop(tid, give_up_at) if stop_is_seen else None

    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + tracer.late_s, sleep=time.sleep)
    monkeypatch.setattr(turns, "time", clock)
    monkeypatch.setattr(turns, "_next_stop", run_out)
    for tracer.stops_left in range(1, 8):
        settled(pid, Call.EVENT_LOOP)
        turns.watch_turn(pid, pid, 60)
    settled(pid, Call.EVENT_LOOP)


@needs_restarts
def test_a_signal_that_a_poller_ignores_does_not_fail_its_wait(waiter, monkeypatch):
    pid, request, sent = waiter("epoll"), ptrace.request, []

    def and_signal(number, *arguments, **options):
        was_done = request(number, *arguments, **options)
        while (state := procfs.state(pid, pid)) == "R":
            pass
        if number == ptrace.SYSCALL and state == "S" and not sent:
            # The kernel drops this unless the thread is traced.
            os.kill(pid, signal.SIGCHLD)
            sent.append(True)
        return was_done

    monkeypatch.setattr(ptrace, "request", and_signal)
    monkeypatch.setattr(turns, "_MAX_STOPS", 12)
    wait_for(lambda: turns.watch_turn(pid, pid, 60) and sent)
    settled(pid, Call.EVENT_LOOP)


def ioctl(request, address):
    (number,) = (number for number, name in syscalls._NAMES.items() if name == "ioctl")
    return syscalls.decode(os.getpid(), f"{number} 3 {request} {address} 0 0 0 1 2", "drm_syncobj_array_wait_timeout")


@pytest.mark.parametrize(("request_number", "layout"), [(0xC02064C3, "8xq"), (0xC02864CA, "16xq")])
def test_a_drm_wait_has_its_deadline(request_number, layout):
    due_ns = time.monotonic_ns() + 90 * 10**9
    soon, never = (ctypes.create_string_buffer(struct.pack(layout, each)) for each in (due_ns, 2**63 - 1))
    wait = ioctl(request_number, ctypes.addressof(soon))
    assert (wait.call, wait.timed, wait.exact) == (Call.GPU, True, True)
    assert wait.expires_s == pytest.approx(due_ns / 1e9, abs=1)
    assert ioctl(request_number, ctypes.addressof(never)).timed is False
    assert ioctl(request_number, 8).timed is None


def test_a_drm_drivers_own_request_may_have_a_timeout():
    assert ioctl(0xC0206449, 0).timed is None
