"""Julia's Distributed: a row for the master, and one for each worker on this machine."""

from __future__ import annotations

import ipaddress
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gputop_tests.logformats import julia
from gputop_tests.model.processes import Call
from gputop_tests.sources.proc import memory, procfs
from gputop_tests.sources.proc.counters import cpu_time_s
from gputop_tests.sources.proc.side_threads import Background
from gputop_tests.sources.runners.base import Printed, ProcessTree, Runner, Update, WorkerInfo
from gputop_tests.sources.runners.outside import Current, coordinator, lines_with, program, unclaimed
from gputop_tests.sources.waits import syscalls

# Only the lines with one of these are parsed.
_CUES = ("From worker ", ") |", ") \u2502")
_ON_KILL_MASTER = "Julia ends, with all its workers."
_ON_KILL_WORKER = "The master gets a ProcessExitedException for this worker; the others go on."
_STACK_SIGNAL = getattr(signal, "SIGINFO", signal.SIGUSR1)
# A master that was this young when the watching began cannot have started and lost a worker yet.
_YOUNG_S = 2.0
# The engine drops output that comes faster than this in one poll.
_FLOOD_CHARACTERS = 16 * 1024
_BUSY_SHARE = 0.05
_MAX_EARLY_LINES = 1000

MAX_DATA_BYTES = 16 * 2**20
# A worker has this number until the master has given it its own.
NOT_JOINED = 1

_COOKIE_LENGTH = 16


@dataclass
class _Worker:
    current: Current
    number: int | None
    cpu_s: float | None = None
    looked_s: float = 0.0
    # Whether the kernel shows the worker waiting in its event loop, whatever the output says.
    in_event_loop: bool = False
    # Output may have been lost since the worker's last row in the table of tests, including the row that ends its test.
    doubtful: bool = False


@dataclass
class _Master:
    info: WorkerInfo
    # The number that the next worker will get, if every earlier one has been seen.
    next_number: int | None
    # Julia holds back what it writes to a file, so the table there may be out of date.
    table_is_live: bool
    # For each worker that has yet to join: the number that it should get, and a reader of the one in its memory.
    joining: dict[int, tuple[int | None, Background[int | None]]] = field(default_factory=dict)
    workers: dict[int, _Worker] = field(default_factory=dict)
    early_lines: list[str] = field(default_factory=list)


class JuliaRunner(Runner):
    def __init__(self) -> None:
        self._masters: dict[int, _Master] = {}
        self._began_s = time.monotonic()

    def poll(self, tree: ProcessTree, claimed: Mapping[int, WorkerInfo], output: str) -> Iterator[Update]:
        for pid in unclaimed(tree, claimed):
            if program(tree, pid).startswith("julia") and not _is_worker(tree, pid) and _workers_of(tree, pid):
                info = coordinator("master", pid, "julia", _ON_KILL_MASTER)
                info.stack_signal = _STACK_SIGNAL
                live = not os.path.isfile(f"/proc/{pid}/fd/1")
                seen_from_birth = tree.age_s(pid) < time.monotonic() - self._began_s + _YOUNG_S
                self._masters[pid] = _Master(info, 2 if seen_from_birth else None, live)
                yield info
        lines = lines_with(_CUES, output)
        for master in list(self._masters.values()):
            yield from self._welcome(master, tree, claimed)
            # With several masters, there is no telling whose lines they are.
            if len(self._masters) == 1:
                yield from self._hear(master, lines)
            for worker in master.workers.values():
                worker.doubtful |= len(output) >= _FLOOD_CHARACTERS or len(self._masters) > 1
                _look(worker)

    def forget(self, info: WorkerInfo) -> None:
        self._masters.pop(info.pid, None)
        for master in self._masters.values():
            master.info.steps += master.workers.pop(info.pid, None) is not None

    def close(self) -> None:
        self._masters.clear()

    def _welcome(self, master: _Master, tree: ProcessTree, claimed: Mapping[int, WorkerInfo]) -> Iterator[Update]:
        for pid in _workers_of(tree, master.info.pid):
            if pid not in claimed and pid not in master.joining and pid not in master.workers:
                # Workers are numbered in the order in which they were started.
                master.joining[pid] = (master.next_number, Background(_numbers_in_memory(pid), every_s=0.1))
                master.next_number = master.next_number and master.next_number + 1
        for pid, (expected, reading) in list(master.joining.items()):
            if pid not in tree.parents:
                del master.joining[pid]
            elif reading.done:
                del master.joining[pid]
                number = reading.latest or expected
                name = f"worker{number}" if number else f"pid{pid}"
                info = WorkerInfo(name, pid, "julia", _ON_KILL_WORKER, phase="call", stack_signal=_STACK_SIGNAL)
                master.workers[pid] = _Worker(Current(info), number)
                master.info.steps += 1
                yield info

    def _hear(self, master: _Master, lines: list[str]) -> Iterator[Update]:
        by_number = {worker.number: worker for worker in master.workers.values()}
        lines, master.early_lines = master.early_lines + lines, []
        for line in lines:
            relayed = julia.relayed(line)
            row = None if relayed or not master.table_is_live else julia.row(line)
            worker = by_number.get(relayed[0] if relayed else row.worker if row else 0)
            if worker is None:
                if master.joining and len(master.early_lines) < _MAX_EARLY_LINES:
                    master.early_lines.append(line)
            elif relayed:
                yield Printed(worker.current.info, relayed[1] + "\n")
            elif row:
                worker.doubtful = False
                if row.test != worker.current.test:
                    yield from worker.current.begin(row.test, row.duration_s or 0.0)
                if row.outcome is not None:
                    yield from worker.current.finish(row.outcome, row.duration_s)


def _look(worker: _Worker) -> None:
    info, running = worker.current.info, worker.current.test is not None
    _watch_event_loop(worker)
    idle = worker.in_event_loop and (worker.doubtful or not running)
    info.steps += idle != info.idle
    # The master dismisses idle workers, and replaces those that have grown too large.
    info.idle, info.phase, info.finished = idle, "call", not running


def _is_worker(tree: ProcessTree, pid: int) -> bool:
    return any(word == "--worker" or word.startswith("--worker=") for word in tree.command(pid))


def _workers_of(tree: ProcessTree, master: int) -> list[int]:
    """Return the master's local workers. An ssh to a remote worker has --worker inside a longer argument."""
    return sorted(pid for pid, parent in tree.parents.items() if parent == master and _is_worker(tree, pid))


def _is_listening(pid: int) -> bool:
    """Whether the worker has opened a socket, by which time it has loaded Distributed."""
    return sys.platform != "linux" or any(file.startswith("socket:") for file in procfs.open_files(pid).values())


def _watch_event_loop(worker: _Worker) -> None:
    pid, now_s = worker.current.info.pid, time.monotonic()
    cpu_s = cpu_time_s(pid)
    before_s, since_s = worker.cpu_s, now_s - worker.looked_s
    worker.cpu_s, worker.looked_s = cpu_s, now_s
    if cpu_s is not None and before_s is not None and cpu_s - before_s > _BUSY_SHARE * since_s:
        worker.in_event_loop = False
    elif cpu_s != before_s or not worker.in_event_loop:
        kernel = procfs.read(f"/proc/{pid}/wchan")
        call = syscalls.call_in_kernel(kernel)
        if call is Call.UNKNOWN:
            call = syscalls.of_thread(pid, pid).call
        # What cannot be seen is taken to be idle: a false hang would end a healthy worker.
        unseen = call is Call.UNKNOWN and kernel in ("", "0")
        worker.in_event_loop = call is Call.EVENT_LOOP or unseen


def _numbers_in_memory(pid: int) -> Iterator[int | None]:
    """Yield the worker's number until it has joined. Yield None without ptrace permission, or before Julia 1.11.

    Nothing but its memory says what ``myid()`` is.
    """
    while not _is_listening(pid):
        yield None
    address = next(_local_processes(pid), None)
    while address and (number := memory.words(pid, address, 1)):
        yield number[0]
        if number[0] != NOT_JOINED:
            return
    yield None


def _local_processes(pid: int) -> Iterator[int]:
    for start, data in memory.static_data(pid, lambda path: "/Distributed/" in path, MAX_DATA_BYTES):
        values = memoryview(data).cast("Q")
        for index, number in enumerate(values[:-3]):
            # Distributed.LPROC: the number, a String with an address, a port, and a String with the cookie.
            if 0 < number < 2**16 and 0 < values[index + 2] < 2**16 and values[index + 1] > 2**16:
                host, cookie = values[index + 1], values[index + 3]
                if memory.words(pid, cookie, 1) == [_COOKIE_LENGTH] and _is_address(pid, host):
                    yield start + 8 * index


def _is_address(pid: int, string: int) -> bool:
    length = memory.words(pid, string, 1)
    try:
        ipaddress.ip_address(memory.read(pid, string + 8, min(length[0], 64)).decode() if length else "")
    except ValueError:
        return False
    return True
