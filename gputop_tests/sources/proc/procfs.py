"""Small readers for /proc. A file that is gone or forbidden reads as empty."""

from __future__ import annotations

import os
import re
import time

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
# Positions in what ``stat`` returns.
NAME, STATE, PARENT, REAPED_USER, REAPED_SYSTEM, THREADS, STARTED, RSS_PAGES = 0, 1, 2, 14, 15, 18, 20, 22
FAULTS, REAPED_FAULTS, USER, SYSTEM, EXIT_CODE = 8, 9, 12, 13, 50
_FLAGS, _FORKED_WITHOUT_EXEC, _KERNEL_THREAD = 7, 0x40, 0x200000


def read(path: str) -> str:
    """Read a file that is small enough for one read."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        return os.read(fd, 8192).decode(errors="replace")
    except OSError:
        return ""
    finally:
        os.close(fd)


def read_all(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def listing(path: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(path) if name.isdecimal()]
    except OSError:
        return []


def link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def stat(folder: str) -> list[str]:
    """The fields of a stat file: the name, which may hold spaces and brackets, and then those that follow it."""
    head, _, rest = read(f"{folder}/stat").rpartition(") ")
    return [head.partition("(")[2], *rest.split()] if rest else []


def state(pid: int, tid: int) -> str:
    """A thread's state as a letter, such as R or Z. Empty if it is gone."""
    return "".join(stat(f"/proc/{pid}/task/{tid}")[STATE : STATE + 1])


def on_cpu_ns(schedule: str) -> int:
    """How long a thread has run, from the text of its schedstat. It is 0 if the kernel does not tell."""
    return int(schedule.partition(" ")[0] or 0)


def is_fork(fields: list[str]) -> bool:
    """Whether the process with these ``stat`` fields has not called exec since it was forked."""
    return bool(int(fields[_FLAGS]) & _FORKED_WITHOUT_EXEC)


def is_kernel_thread(fields: list[str]) -> bool:
    return bool(int(fields[_FLAGS]) & _KERNEL_THREAD)


def age_s(started: str) -> float:
    """A process's age, from the ``STARTED`` field of its ``stat``."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - int(started) / TICKS_PER_S


def field(text: str, name: str) -> str:
    """The value on the "name: value" line of a status or fdinfo file."""
    found = re.search(rf"^{name}:\s*(.*)$", text, re.MULTILINE)
    return found[1] if found else ""


def open_files(pid: int) -> dict[int, str]:
    return {fd: link(f"/proc/{pid}/fd/{fd}") for fd in listing(f"/proc/{pid}/fd")}


def children(pid: int) -> list[int]:
    tasks = [f"/proc/{pid}/task/{tid}/children" for tid in listing(f"/proc/{pid}/task")]
    if tasks and os.path.exists(tasks[0]):
        return [int(child) for task in tasks for child in read_all(task).split()]
    return [other for other in listing("/proc") if stat(f"/proc/{other}")[PARENT : PARENT + 1] == [str(pid)]]


def caught_signals(pid: int) -> set[int]:
    return signal_set(pid, "SigCgt")


def signal_set(pid: int, which: str) -> set[int]:
    mask = int(field(read(f"/proc/{pid}/status"), which) or "0", 16)
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


def inner_id(task: int) -> int:
    """The id that a process or thread has in its own PID namespace."""
    ids = field(read(f"/proc/{task}/status"), "NSpid").split()
    return int(ids[-1]) if ids else task


def thread_ids(pid: int) -> dict[int, int]:
    """Map each thread's id in the process's own PID namespace to its id in ours."""
    contained = inner_id(pid) != pid
    return {inner_id(tid) if contained else tid: tid for tid in listing(f"/proc/{pid}/task")}
