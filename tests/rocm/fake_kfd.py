"""A fake amdkfd and command processor for the real ROCr and HIP. It runs as a process, in the project's folder.

It answers the ioctls of linux/kfd_ioctl.h through seccomp, and reads the AQL queues through /proc/PID/mem. No kernel is
executed: a dispatch takes the time that the file ``kernels`` gives, and then its signal is completed. The load that it
writes to the stand-in sysfs is made up to match. It has one GPU, and no copy engine, faults or resets.
"""

import contextlib
import fcntl
import itertools
import json
import os
import select
import shutil
import socket
import struct
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from gpu_trees import W7900, AmdTree
from rocm import topology

from gputop_tests.sources.proc.ptrace import open_pidfd

SECCOMP_IOCTL_NOTIF_RECV, SECCOMP_IOCTL_NOTIF_SEND = 0xC0502100, 0xC0182101
DOORBELLS, AQL_QUEUE, NO_TIMEOUT, LONGEST_TIMEOUT_MS = 1 << 32, 2, 0xFFFFFFFF, 0x7FFFFFFF
INVALID, DISPATCH, BARRIER_AND, BARRIER_OR = 1, 2, 3, 5
PACKET_BYTES, EVENT_DATA_BYTES, PAGE_BYTES = 64, 48, 4096
LOAD_WINDOW_S = 0.2
_MOUNT_DEV = """
import os, socket, subprocess, sys
subprocess.run(["mount", "-t", "tmpfs", "none", "private"], check=True)
os.makedirs("private/dev/dri")
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [os.open("private/dev", os.O_RDONLY)])
"""


@dataclass
class Queue:
    ring: int
    slots: int
    read_index_at: int
    kind: int
    # The packet at its head: when it began, how long it takes (None: for ever), and whether it shows as load.
    began_ns: int | None = None
    takes_s: float | None = 0
    busy: bool = False


@dataclass
class Event:
    is_signal: bool
    auto_reset: bool
    is_set: bool = False
    age: int = 1


@dataclass
class Wait:
    listener: int
    # None from when a signal interrupts the call until it comes again.
    call: int | None
    # The address of its arguments, the address of its events, and their number.
    key: tuple[int, int, int]
    for_all: bool
    ends_s: float | None
    # By event, where to write the event's age, if it is asked for.
    ages: dict[int, int | None] = field(default_factory=dict)
    woken: set[int] = field(default_factory=set)


class Client:
    """One process that has opened /dev/kfd."""

    def __init__(self, pid, tree):
        self.pid, self.tree = pid, tree
        self.memory, self.exited = os.open(f"/proc/{pid}/mem", os.O_RDWR), open_pidfd(pid)
        self.dev = _private_dev()
        self.events, self.queues, self.waits = {}, {}, {}
        self.next_offset = 1 << 20
        tree.use(pid, held=1 << 28)

    def close(self):
        self.tree.release(self.pid)
        for fd in (self.memory, self.exited, self.dev):
            os.close(fd)

    def get(self, form, address):
        return struct.unpack(form, os.pread(self.memory, struct.calcsize(form), address))

    def put(self, form, address, *values):
        os.pwrite(self.memory, struct.pack(form, *values), address)

    def ioctl(self, listener, call, tid, number, at):
        """Those that are not listed succeed and do nothing."""
        gpu_id, queues = self.tree.gpu_id(0), self.tree.process(self.pid) / "queues"
        match number:
            case 0x01:  # GET_VERSION. 1.14 brought events' ages, with which several threads can sleep on one signal.
                self.put("II", at, 1, 14)
            case 0x02:  # CREATE_QUEUE
                ring, _, read_index_at, _, size, _, kind = self.get("4Q3I", at)
                queue = _first_free(self.queues, 0)
                self.queues[queue] = Queue(ring, size // PACKET_BYTES, read_index_at, kind)
                self.put("Q", at + 24, DOORBELLS + 8 * queue)
                self.put("I", at + 52, queue)
                self.tree.write(queues / f"{queue}/gpuid", gpu_id)
            case 0x03:  # DESTROY_QUEUE
                self.queues.pop(queue := self.get("I", at)[0], None)
                shutil.rmtree(queues / str(queue), ignore_errors=True)
            case 0x05:  # GET_CLOCK_COUNTERS
                self.put("4Q", at, (now_ns := time.monotonic_ns()) // 10, now_ns, now_ns, 10**9)
            case 0x08:  # CREATE_EVENT
                kind, auto_reset = self.get("II", at + 12)
                event = _first_free(self.events, 1)
                self.events[event] = Event(kind == 0, bool(auto_reset))
                self.put("QI", at, 2 << 62, event)
                self.put("II", at + 24, event, event)
            case 0x09:  # DESTROY_EVENT
                self.events.pop(self.get("I", at)[0], None)
            case 0x0A:  # SET_EVENT
                self.set_event(self.get("I", at)[0])
            case 0x0B:  # RESET_EVENT
                self.events[self.get("I", at)[0]].is_set = False
            case 0x0C:  # WAIT_EVENTS
                self.begin_wait(listener, call, tid, at)
                return
            case 0x14:  # GET_PROCESS_APERTURES_NEW: LDS, scratch and the GPU's virtual memory
                if table := self.get("Q", at)[0]:
                    lds, scratch = ((base, base + 0xFFFFFFFF) for base in (1 << 48, 2 << 48))
                    self.put("6QI", table, *lds, *scratch, 1 << 24, (1 << 47) - 1, gpu_id)
                self.put("I", at + 8, 1)
            case 0x16:  # ALLOC_MEMORY_OF_GPU: a stretch of the sparse device file
                self.put("QQ", at + 16, self.next_offset, self.next_offset)
                size = self.get("Q", at + 8)[0]
                self.next_offset += size + -size % PAGE_BYTES
            case 0x18 | 0x19:  # MAP_MEMORY_TO_GPU, UNMAP_MEMORY_FROM_GPU
                self.put("I", at + 20, *self.get("I", at + 16))
            case 0x23:  # AVAILABLE_MEMORY
                self.put("Q", at, W7900["vram"])
        _answer(listener, call)

    def begin_wait(self, listener, call, tid, at):
        table, count, for_all, timeout_ms = self.get("Q3I", at)
        if interrupted := self.waits.get(tid):
            interrupted.call = call
            if interrupted.ends_s:
                # As the kernel does, store the time that is left.
                self.put("I", at + 16, max(0, int((interrupted.ends_s - time.monotonic()) * 1000)))
            if interrupted.key == (at, table, count):
                return
        ends_s = None if timeout_ms == NO_TIMEOUT else time.monotonic() + min(timeout_ms, LONGEST_TIMEOUT_MS) / 1000
        wait = self.waits[tid] = Wait(listener, call, (at, table, count), bool(for_all), ends_s)
        for entry in range(table, table + EVENT_DATA_BYTES * count, EVENT_DATA_BYTES):
            age, number = self.get("Q32xI", entry)
            event = self.events[number]
            wait.ages[number] = entry if age and event.is_signal else None
            if event.is_set or (wait.ages[number] and age != event.age):
                wait.woken.add(number)
            event.is_set &= not event.auto_reset

    def set_event(self, number):
        if event := self.events.get(number):
            waiting = [wait for wait in self.waits.values() if number in wait.ages]
            event.is_set, event.age = not (event.auto_reset and waiting), event.age + 1
            for wait in waiting:
                wait.woken.add(number)

    def end_waits(self):
        for tid, wait in list(self.waits.items()):
            is_done = len(wait.woken) >= (len(wait.ages) if wait.for_all else 1)
            if wait.call and (is_done or (wait.ends_s and time.monotonic() >= wait.ends_s)):
                for number in wait.woken:
                    if wait.ages[number] and number in self.events:
                        self.put("Q", wait.ages[number], self.events[number].age)
                self.put("I", wait.key[0] + 20, 0 if is_done else 1)
                if _answer(wait.listener, wait.call):
                    del self.waits[tid]
                wait.call = None

    def run_queue(self, queue):
        """Retire the packets that are due, strictly in order."""
        while queue.kind == AQL_QUEUE:
            (index,) = self.get("Q", queue.read_index_at)
            packet = queue.ring + index % queue.slots * PACKET_BYTES
            # The host writes the header last, so the rest is read only after it.
            (kind,) = self.get("B", packet)
            if kind == INVALID:
                return
            *awaited, _, signal = self.get("7Q", packet + 8)
            if queue.began_ns is None:
                queue.began_ns = time.monotonic_ns()
                queue.takes_s, queue.busy = _kernels() if kind == DISPATCH else (0, False)
            if queue.takes_s is None or time.monotonic_ns() < queue.began_ns + queue.takes_s * 1e9:
                return
            if kind in (BARRIER_AND, BARRIER_OR) and any(awaited):
                are_complete = [self.get("q", each + 8)[0] == 0 for each in awaited if each]
                if not (all(are_complete) if kind == BARRIER_AND else any(are_complete)):
                    return
            self.put("B", packet, INVALID)
            self.put("Q", queue.read_index_at, index + 1)
            if signal:
                self.complete(signal, queue.began_ns)
            queue.began_ns, queue.busy = None, False

    def complete(self, signal, began_ns):
        """Count an amd_signal_t down. Unlike a GPU's, this decrement is not atomic."""
        value, mailbox, event = self.get("qQI", signal + 8)
        self.put("QQ", signal + 32, began_ns // 10, time.monotonic_ns() // 10)
        self.put("q", signal + 8, value - 1)
        if mailbox:
            self.set_event(event)


class Driver:
    def __init__(self, tree):
        self.tree, self.clients, self.poll = tree, {}, select.poll()
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind("kfd.sock")
        self.server.listen()
        self.poll.register(self.server, select.POLLIN)

    def serve(self):
        while True:
            window_ends_s, loads = time.monotonic() + LOAD_WINDOW_S, []
            while not loads or time.monotonic() < window_ends_s:
                for fd, flags in self.poll.poll(2 if self.clients else 100):
                    self.handle(fd, flags)
                loads.append(self.run_queues())
            self.tree.set_load(round(100 * sum(loads) / len(loads)))

    def handle(self, fd, flags):
        if fd == self.server.fileno():
            self.open_device()
        elif gone := next((each for each in self.clients.values() if each.exited == fd), None):
            self.poll.unregister(fd)
            self.clients.pop(gone.pid).close()
        elif flags & select.POLLIN:
            with _unless_killed():
                self.take_ioctl(fd)
        else:
            self.poll.unregister(fd)
            os.close(fd)

    def open_device(self):
        with self.server.accept()[0] as connection:
            pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
            name, listeners, _, _ = socket.recv_fds(connection, 64, 1)
            for listener in listeners:
                self.poll.register(listener, select.POLLIN)
            if pid not in self.clients:
                self.clients[pid] = Client(pid, self.tree)
                self.poll.register(self.clients[pid].exited, select.POLLIN)
            device = os.open(name, os.O_RDWR | os.O_CREAT, dir_fd=self.clients[pid].dev)
            os.ftruncate(device, 1 << 42)
            socket.send_fds(connection, [b"."], [device])
            os.close(device)

    def take_ioctl(self, listener):
        fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, notification := bytearray(80))
        call, tid, request, at = struct.unpack_from("QI28xQQ", notification)
        owners = (each for pid, each in self.clients.items() if Path(f"/proc/{pid}/task/{tid}").exists())
        if client := next(owners, None):
            client.ioctl(listener, call, tid, request & 0xFF, at)
        else:
            _answer(listener, call)

    def run_queues(self):
        """Returns whether the GPU is busy."""
        for client in self.clients.values():
            with _unless_killed():
                for queue in client.queues.values():
                    client.run_queue(queue)
                client.end_waits()
        return any(queue.busy for client in self.clients.values() for queue in client.queues.values())


def _unless_killed():
    """A client's memory can vanish at any moment."""
    return contextlib.suppress(OSError, struct.error)


def _answer(listener, call):
    """Returns False if a signal has interrupted the call, which then comes again."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, struct.pack("QqiI", call, 0, 0, 0))
        return True
    return False


def _first_free(taken, start):
    return next(number for number in itertools.count(start) if number not in taken)


def _kernels():
    """What hip.kernels_take() last asked for."""
    path = Path("kernels")
    return json.loads(path.read_text()) if path.exists() else (0, True)


def _private_dev():
    """A folder whose files read as /dev/NAME in /proc, because the namespace in which it was mounted is gone."""
    Path("private").mkdir(exist_ok=True)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = ["unshare", "-rm", sys.executable, "-Sc", _MOUNT_DEV, str(theirs.fileno())]
        subprocess.run(command, pass_fds=[theirs.fileno()], check=True)
        return socket.recv_fds(ours, 1, 1)[1][0]


if __name__ == "__main__":
    tree = AmdTree.build("sysfs")
    topology.complete(tree)
    driver = Driver(tree)
    print("ready", flush=True)
    driver.serve()
