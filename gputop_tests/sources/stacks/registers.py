"""Samples a busy thread's registers. A computation keeps filling them with new values, and a spin does not.

Each sample stops that one thread for some microseconds.
"""

from __future__ import annotations

import os
import platform
import random
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from gputop_tests.model.processes import INTERPRETER, Call
from gputop_tests.sources.proc import procfs, ptrace
from gputop_tests.sources.proc.address_space import AddressSpace
from gputop_tests.sources.waits import syscalls

# Where the program counter and the flags are in struct user_regs_struct.
_LAYOUT = {"x86_64": (16, 18), "aarch64": (32, 33)}.get(platform.machine())
_GENERAL_REGISTERS = 1
# Only the last samples count: the first ones show what values a spin goes round.
_SAMPLES, _COUNTED, _LONGEST_S = 60, 20, 1.5
# This many new samples are enough for a computation to show, whatever the earlier ones held.
_FEWEST_NEW = 5
_LEAST_RUN_NS, _MAX_VALUES, _OBJECT_BYTES = 200_000, 20_000, 32


@dataclass
class Samples:
    """One thread's latest samples. On busy cores it takes several looks to collect enough."""

    were_new: deque[bool] = field(default_factory=lambda: deque(maxlen=_COUNTED))
    libraries: deque[str] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    cpu_ns: int = 0

    @property
    def novelty(self) -> float:
        return sum(self.were_new) / _COUNTED


def sample(pid: int, found: Mapping[int, Samples], seen: set[int]) -> dict[int, Samples]:
    """Add to each thread's samples, and return those that now have enough.

    ``seen`` holds the values that the process's registers have had so far, and is added to.
    """
    if len(seen) > _MAX_VALUES:
        seen.clear()
    taken = Counter[int]()
    memory, left, give_up_at = AddressSpace(pid), set(found), time.monotonic() + _LONGEST_S
    while _LAYOUT and left and time.monotonic() < give_up_at:
        for tid in list(left):
            samples, folder = found[tid], f"/proc/{pid}/task/{tid}"
            # Stop only a running thread, because a stop could make a blocked system call fail.
            if procfs.state(pid, tid) != "R":
                syscall = syscalls.of_thread(pid, tid)
                if syscall.call is not Call.RUNNING and not syscalls.survives_a_stop(syscall):
                    # It will make that call again, perhaps just as it is stopped.
                    left.remove(tid)
                continue
            registers = _read(tid)
            cpu_ns = procfs.on_cpu_ns(procfs.read(f"{folder}/schedstat"))
            # A thread that has not run since the last sample would show the same values again.
            if registers and (cpu_ns == 0 or cpu_ns - samples.cpu_ns >= _LEAST_RUN_NS):
                values = {value for place, value in enumerate(registers) if place not in _LAYOUT}
                # An interpreter keeps its numbers in objects, and only their addresses in registers.
                values |= {word for value in values for word in memory.heap_words(value, _OBJECT_BYTES)}
                if (library := memory.library_at(registers[_LAYOUT[0]])) == INTERPRETER:
                    values = set(map(_without_bytecode_counters, values))
                samples.were_new.append(not values <= seen)
                samples.libraries.append(library)
                seen |= values
                samples.cpu_ns = cpu_ns
                taken[tid] += 1
            if not registers or taken[tid] >= _SAMPLES:
                left.remove(tid)
        time.sleep(random.uniform(0.0005, 0.003))
    return {tid: each for tid, each in found.items() if len(each.libraries) == _SAMPLES and taken[tid] >= _FEWEST_NEW}


def _without_bytecode_counters(word: int) -> int:
    """Python 3.13 counts in a loop's bytecode how often it has run, which is no work.

    Each count has 16 bits, of which the low four soon stay at 12. Real numbers end that way only once in 16 times.
    """
    for shift in (0, 16, 32, 48):
        if word >> shift & 0xF == 12:
            word &= ~(0xFFF0 << shift)
    return word


def _read(tid: int) -> list[int]:
    import ctypes

    words = (ctypes.c_uint64 * 34)()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(words), ctypes.sizeof(words))
    if not ptrace.interrupt(tid):
        return []
    status = ptrace.next_stop(tid) or 0
    was_read = ptrace.request(ptrace.GET_REGISTERS, tid, _GENERAL_REGISTERS, ctypes.addressof(vector))
    # A signal that came first stopped it in our place, and has to be passed on.
    is_signal = os.WIFSTOPPED(status) and not status >> 16
    ptrace.restart_failed_call(tid)
    ptrace.request(ptrace.DETACH, tid, data=os.WSTOPSIG(status) if is_signal else 0)
    return list(words) if was_read else []
