"""Builds a ``Scene``: the threads and waits of a worker's family, and of the processes that it waits for."""

from __future__ import annotations

import dataclasses
import os
import re
import signal
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import psutil

from gputop_tests.model.processes import Awaited, Call, Process, Scene, Thing, Thread, Traffic, Wait
from gputop_tests.sources.proc import procfs
from gputop_tests.sources.proc.address_space import AddressSpace
from gputop_tests.sources.proc.counters import cpu_clock_s
from gputop_tests.sources.waits import gpu_queues, syscalls, timers
from gputop_tests.sources.waits.ends import Ends
from gputop_tests.sources.waits.holders import Holders

MAX_OUTSIDERS = 64
_MOMENT_NS, _LONGEST_TURN_S = 2_000_000, 0.25
_PLAIN_WORD = re.compile(r"-m|[\w./][\w./-]*\.\w{1,4}|[a-z_.][a-z_.-]{0,23}|[\d.]{1,6}|/[\w./-]+")
_GO_ON_SIGNALS = (signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)
_FREEZER, _FREEZER_GROUP = "/sys/fs/cgroup/freezer", re.compile(r"[:,]freezer(?:,[^:]*)?:/(.+)")
_CACHES = ("/.cache/", "/torch_extensions/", "/torchinductor_", "/pytest-of-")
_DEBUGGERS = ("gdb", "lldb", "rr", "totalview", "ddt")


@dataclass(frozen=True)
class Bounds:
    """The processes at which a scene stops. Following a coordinator's message threads would take in the whole run."""

    monitor: frozenset[int]
    coordinators: frozenset[int]


@dataclass
class _Seen:
    """A process as it was last read. Threads that have not run since need not be read again."""

    cpu_s: float | None = None
    name: str = ""
    parent: int = 0
    step: str = ""
    threads: dict[int, tuple[str, syscalls.Syscall, Thread]] = field(default_factory=dict)
    # Those of them that had run since the reading before.
    restless: list[int] = field(default_factory=list)
    sockets: tuple[int, ...] = ()
    may_have_timer: bool = False
    handled_signals: tuple[str, ...] = ()
    reaped_cpu_s: float = 0.0
    forked: bool = False
    queue_pages: Sequence[int] = ()


class Inspector:
    def __init__(self, holders: Holders, shallow: bool = False) -> None:
        self._holders = holders
        self._shallow = shallow
        self._seen: dict[int, _Seen] = {}
        self._lead_tid = 0

    def inspect(self, family: Collection[int], bounds: Bounds, lead_tid: int) -> Scene:
        """Read the family, then the processes that it waits for, and so on, up to ``MAX_OUTSIDERS`` of them."""
        self._lead_tid = lead_tid
        processes: dict[int, Process] = {}
        queue, queued, followed = list(family), {*family, *bounds.monitor}, set[int]()
        for pid in queue:
            process = self._process(pid, pid in family) if sys.platform == "linux" else _without_procfs(pid)
            if process is None:
                continue
            processes[pid] = process
            others: set[int] = set()
            for thread in process.threads:
                # A pool's processes share one list of holders, which need only be followed once.
                lists = [awaited.pids for awaited in thread.wait.awaited if id(awaited.pids) not in followed]
                pids = set[int]().union(*lists)
                carries_messages = thread.tid != pid and not bounds.coordinators.isdisjoint({pid, *pids})
                if thread.tid == lead_tid or not carries_messages:
                    others |= pids
                    followed.update(map(id, lists))
            room = len(family) + MAX_OUTSIDERS - len(queue)
            queue += (newcomers := sorted(each for each in others if each not in queued)[:room])
            queued.update(newcomers)
        self._seen = {pid: seen for pid, seen in self._seen.items() if pid in processes}
        return Scene(time.monotonic(), processes)

    def lock_files(self, pid: int, named: str) -> tuple[Awaited, ...]:
        """Others' open lock files that the process may be polling: under its folder, in a cache, or in ``named``."""
        folders = (f"{procfs.link(f'/proc/{pid}/cwd')}/", *_CACHES)
        return tuple(
            Awaited(Thing.FILE_LOCK, path, others)
            for path, pids in self._holders.lock_files().items()
            if (others := tuple(each for each in pids if each != pid))
            and (any(folder in path for folder in folders if folder != "//") or path in named)
        )

    def _process(self, pid: int, in_family: bool) -> Process | None:
        # A freeze and a thaw need not make any thread run, so what is read during one is not kept.
        is_frozen = _is_frozen(pid)
        seen = _Seen() if is_frozen else self._seen.setdefault(pid, _Seen())
        ends = Ends(pid, memory := AddressSpace(pid), self._holders, self._shallow)
        cpu_s = cpu_clock_s(pid)
        if cpu_s is None or cpu_s != seen.cpu_s or any(t.wait.call is Call.RUNNING for *_, t in seen.threads.values()):
            fields = procfs.stat(f"/proc/{pid}")
            if not fields:
                return None
            tids = procfs.listing(f"/proc/{pid}/task")
            self._read_threads(pid, tids, cpu_s, seen, ends, memory)
            seen.cpu_s, seen.name, seen.parent = cpu_s, fields[procfs.NAME], int(fields[procfs.PARENT])
            seen.step = "" if self._shallow else _step(procfs.read(f"/proc/{pid}/cmdline").split("\0"))
            seen.forked = procfs.is_fork(fields)
            seen.may_have_timer = timers.may_have_timer(pid, fields, is_worker=self._lead_tid in tids)
            caught = procfs.caught_signals(pid)
            seen.handled_signals = tuple(each.name for each in _GO_ON_SIGNALS if each in caught)
            seen.reaped_cpu_s = _seconds(fields, procfs.REAPED_USER, procfs.REAPED_SYSTEM)
            targets = procfs.open_files(pid).values() if in_family else ()
            seen.sockets = tuple(int(target[8:-1]) for target in targets if target.startswith("socket:["))
            seen.queue_pages = gpu_queues.candidates(pid) if "/dev/kfd" in targets and not self._shallow else ()
        if not seen.threads:
            return None
        # The other end of a wait can change hands while the waiter sleeps.
        threads = tuple(
            dataclasses.replace(thread, wait=ends.wait(syscall, thread.wait.kernel)) if thread.wait.awaited else thread
            for _, syscall, thread in seen.threads.values()
        )
        if is_frozen:
            threads = tuple(dataclasses.replace(each, wait=Wait(Call.SUSPENDED)) for each in threads)
        sockets = ((inode, self._holders.socket(inode)) for inode in seen.sockets)
        return Process(
            pid,
            seen.parent,
            seen.name,
            threads,
            seen.step,
            connections=tuple(
                Traffic(inode, each.peer, *each.totals) for inode, each in sockets if each and each.totals
            ),
            cpu_s=(cpu_s or sum(thread.cpu_s for thread in threads)) + seen.reaped_cpu_s,
            may_have_timer=seen.may_have_timer,
            handled_signals=seen.handled_signals,
            forked=seen.forked,
            packets=gpu_queues.read(pid, seen.queue_pages),
        )

    def _read_threads(
        self, pid: int, tids: list[int], cpu_s: float | None, seen: _Seen, ends: Ends, memory: AddressSpace
    ) -> None:
        """Most threads never run. If those that did last time account for all the CPU time, no other is read."""
        before = seen.threads
        fresh = {tid: read for tid in seen.restless if (read := self._thread(pid, tid, seen, ends, memory))}
        used_s = sum(thread.cpu_s - before[tid][2].cpu_s for tid, (*_, thread) in fresh.items())
        is_all = cpu_s and seen.cpu_s and abs(cpu_s - seen.cpu_s - used_s) < 1e-8 and len(fresh) == len(seen.restless)
        known = before | fresh if is_all else fresh
        seen.threads = {
            tid: read for tid in tids if (read := known.get(tid) or self._thread(pid, tid, seen, ends, memory))
        }
        if len(seen.threads) < len(tids):
            # A thread that has ended since the listing may have started its successor, as a repeating Timer does.
            later = set(procfs.listing(f"/proc/{pid}/task")).difference(tids)
            seen.threads |= {tid: read for tid in later if (read := self._thread(pid, tid, seen, ends, memory))}
        seen.restless = [
            tid
            for tid, read in seen.threads.items()
            if read is not before.get(tid) or read[2].wait.call is Call.RUNNING
        ]

    def _thread(
        self, pid: int, tid: int, seen: _Seen, ends: Ends, memory: AddressSpace
    ) -> tuple[str, syscalls.Syscall, Thread] | None:
        folder = f"/proc/{pid}/task/{tid}"
        schedule = procfs.read(f"{folder}/schedstat")
        before = seen.threads.get(tid)
        counted = schedule[:1] not in ("", "0")
        if before and counted and before[0] == schedule and before[2].wait.call is not Call.RUNNING:
            return before
        fields = procfs.stat(folder)
        if tid == self._lead_tid and before and before[2].wait.timed and fields[procfs.STATE :][:1] == ["R"]:
            schedule, fields = _after_its_turn(folder, schedule)
        # io_uring's threads are the kernel's: they make no system calls, and only act for the others.
        if not fields or fields[procfs.STATE] in "ZX" or (tid != pid and fields[procfs.NAME].startswith("iou-sqp-")):
            return None
        state, kernel = fields[procfs.STATE], procfs.read(f"{folder}/wchan").strip("0\n")
        # The last of a ring's workers stays for as long as the ring is open, even with nothing to do.
        if state == "S" and fields[procfs.NAME].startswith("iou-wrk-") and kernel.startswith("io_wq"):
            return None
        if state == "t" and _is_our_pause(folder):
            if before:
                return before
            state = "R"
        if state in "RTt":
            syscall = syscalls.Syscall(Call.RUNNING if state == "R" else _why_stopped(folder, fields))
            wait = Wait(syscall.call)
        else:
            syscall = syscalls.decode(pid, "" if self._shallow else procfs.read(f"{folder}/syscall"), kernel)
            if state == "D" and syscall.call not in (Call.GPU, Call.CHILD, Call.SUSPENDED):
                syscall = syscalls.Syscall(Call.DISK, site=syscall.site)
            wait = ends.wait(syscall, kernel)
        sleeps = procfs.field(procfs.read(f"{folder}/status"), "voluntary_ctxt_switches")
        if counted:
            on_cpu_ns, in_line_ns, runs = (int(count) for count in schedule.split())
            cpu_s, in_line_s = on_cpu_ns / 1e9, in_line_ns / 1e9
        else:
            cpu_s, in_line_s, runs = _seconds(fields, procfs.USER, procfs.SYSTEM), 0.0, int(sleeps or 0)
        was = before[2] if before else Thread(pid, tid, "", Wait(Call.UNKNOWN))
        library, inner_library = was.library, was.inner_library if was.wait.site == wait.site else ""
        if not self._shallow and state != "D":
            library = library or memory.outermost_library(tid)
            inner_library = inner_library or (memory.innermost_library(wait.site[0]) if wait.site else "")
        thread = Thread(
            pid,
            tid,
            fields[procfs.NAME],
            wait,
            uninterruptible=state == "D",
            runs=runs if counted or sleeps else None,
            demand_s=cpu_s + in_line_s,
            read_bytes=int(procfs.field(procfs.read(f"{folder}/io"), "rchar") or 0)
            if syscall.files
            else was.read_bytes,
            cpu_s=cpu_s,
            kernel_s=_seconds(fields, procfs.SYSTEM),
            sleeps=int(sleeps or 0),
            faults=int(fields[procfs.FAULTS]),
            library=library,
            inner_library=inner_library,
            started=int(fields[procfs.STARTED]),
        )
        return schedule, syscall, thread


def kernel_call(pid: int, tid: int) -> Call | None:
    """One thread's wait, if the kernel names it. It costs one read."""
    call = syscalls.call_in_kernel(procfs.read(f"/proc/{pid}/task/{tid}/wchan"))
    return None if call is Call.UNKNOWN else call


def under_debugger(pid: int) -> bool:
    """Whether a debugger is attached. Tracers such as strace do not count, as the process runs freely under them."""
    tracer = procfs.field(procfs.read(f"/proc/{pid}/status"), "TracerPid")
    name = procfs.read(f"/proc/{tracer}/comm").strip() if tracer.strip("0") else ""
    return any(name.startswith(debugger) or name.endswith(debugger) for debugger in _DEBUGGERS)


def _after_its_turn(folder: str, schedule: str) -> tuple[str, list[str]]:
    """A thread's schedstat and stat, once it is back in its wait or has proved to be at work.

    On busy cores, a loop that wakes for a moment stands in line for far longer, and only its wait explains it.
    """
    give_up_at, worked_at_ns = time.monotonic() + _LONGEST_TURN_S, procfs.on_cpu_ns(schedule) + _MOMENT_NS
    while True:
        time.sleep(0.005)
        schedule, fields = procfs.read(f"{folder}/schedstat"), procfs.stat(folder)
        has_worked = procfs.on_cpu_ns(schedule) > worked_at_ns
        if not fields or fields[procfs.STATE] != "R" or has_worked or time.monotonic() > give_up_at:
            return schedule, fields


def _seconds(stat: list[str], *positions: int) -> float:
    return sum(int(stat[position]) for position in positions) / procfs.TICKS_PER_S


def _step(command: list[str]) -> str:
    """The program and its first plain words. An option's value may be a secret, so the first option ends it."""
    words = takewhile(_PLAIN_WORD.fullmatch, command[1:5])
    return " ".join([os.path.basename(command[0])[:40], *(os.path.basename(word) for word in words)])


def _is_frozen(pid: int) -> bool:
    """Whether a cgroup v1 freezer holds the process. Since Linux 6.1, its threads look as if they waited for a disk."""
    group = _FREEZER_GROUP.search(procfs.read(f"/proc/{pid}/cgroup"))
    # In a container, the group's path may begin above the mount.
    parts = group[1].split("/") if group else []
    states = (procfs.read("/".join([_FREEZER, *parts[skipped:], "freezer.state"])) for skipped in range(len(parts)))
    return next(filter(None, states), "").startswith(("FROZEN", "FREEZING"))


def _is_our_pause(folder: str) -> bool:
    """Whether a thread that was seen in a tracing stop is held by this monitor or its tools, or has been let go."""
    tracer = procfs.field(procfs.read(f"{folder}/status"), "TracerPid")
    status = procfs.read(f"/proc/{tracer}/status")
    return not status or str(os.getpid()) in (procfs.field(status, "Tgid"), procfs.field(status, "PPid"))


def _why_stopped(folder: str, fields: list[str]) -> Call:
    if fields[procfs.STATE] == "t":
        return Call.DEBUGGER
    pid = int(folder.split("/")[2])
    leader = procfs.stat(f"/proc/{pid}")
    # The stop signal stays here until a parent that does job control has asked for it.
    number = int(leader[procfs.EXIT_CODE]) & 0x7F if len(leader) > procfs.EXIT_CODE else 0
    if number in (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
        return Call.SUSPENDED
    if number == signal.SIGSTOP:
        # A scheduler suspends a job by stopping all of it.
        parent = procfs.stat(f"/proc/{fields[procfs.PARENT]}")
        return Call.SUSPENDED if parent and parent[procfs.STATE] == "T" else Call.STOPPED
    return _stopped_alone(pid)


def _stopped_alone(pid: int) -> Call:
    """Tell Ctrl-Z from a lone stop when the signal is unknown. Ctrl-Z stops the whole group, including its leader."""
    try:
        whole_group = psutil.Process(os.getpgid(pid)).status() == psutil.STATUS_STOPPED
    except (OSError, psutil.Error):
        whole_group = True
    return Call.SUSPENDED if whole_group else Call.STOPPED


def _without_procfs(pid: int) -> Process | None:
    try:
        process = psutil.Process(pid)
        states = {psutil.STATUS_STOPPED: _stopped_alone(pid)}
        call = states.get(process.status(), Call.UNKNOWN)
        wait = Wait(call, timed=None) if call is Call.UNKNOWN else Wait(call)
        # Only the number of threads is known; the others get ids that no real thread has.
        tids = [pid, *(-(pid << 16 | number) for number in range(1, process.num_threads()))]
        runs = process.num_ctx_switches().voluntary
        return Process(pid, process.ppid(), process.name(), tuple(Thread(pid, t, "", wait, runs=runs) for t in tids))
    except psutil.Error:
        return None
