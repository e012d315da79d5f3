"""What a family's CPU time goes to: work, or only spins, device waits and wake-ups."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gputop_tests.diagnosis import catalogue
from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.catalogue import Role
from gputop_tests.diagnosis.gpu import GpuActivity, activity
from gputop_tests.diagnosis.progress.meter import CPU_SHARE
from gputop_tests.diagnosis.progress.trails import Rates
from gputop_tests.diagnosis.roles import matches, role_of
from gputop_tests.model.processes import INTERPRETER, Call, Motion, Process, Scene, Thread
from gputop_tests.model.stacks import Frame

# A thread that changes this many words of its stack is working. libcuda's spin changes about 15, and a compiler
# hundreds.
PLENTY_OF_MOTION = 128
# On an H100, one long wait changed 2 words below its own loop each second, and each turn of a loop of waits 17.
_WORDS_OF_A_LAUNCH = 8
# A thread that wants a CPU this much of the time is working, however little it gets.
_STARVED_DEMAND = 0.8
_BUSY_SHARE, _MOST_FOR_TICKS, _NOTICEABLE_SHARE = 0.1, 0.25, 0.01
_TICK_S, _EMPTY_TICK_S = 0.003, 0.00025
# On busy cores a catalogued event loop gets fewer turns, and has more ticks to catch up on in each.
_KNOWN_LOOP_TICK_S = 0.01
_POLLING_KERNEL_SHARE, _FEW_FAULTS_PER_S = 0.2, 200
_NOVELTY_OF_WORK = 0.25
# HIP repeats waits of 4 ms, and IREE's amdgpu driver of 1 ms.
_SHORT_WAIT_S = 0.05


class Effort(Enum):
    WORK = auto()
    # Another look is needed to tell work from a spin.
    UNSURE = auto()
    # Housekeeping, or a timer's ticks.
    CHORE = auto()
    SPIN = auto()
    DEVICE_WAIT = auto()


@dataclass(frozen=True)
class Account:
    """What each busy thread's CPU time goes to, and whether that adds up to work."""

    # By thread id, for the family's threads that have used a CPU.
    efforts: Mapping[int, Effort]
    # WORK or UNSURE, or else CHORE if the family's CPU time is known not to be progress.
    overall: Effort
    starved: bool


def account(case: Case) -> Account:
    efforts, shares, demands = {}, dict.fromkeys(Effort, 0.0), dict.fromkeys(Effort, 0.0)
    for process in case.family_processes:
        active = [each for each in process.threads if case.trail(each).rates.demand or each.motion]
        unlisted = [case.trail(each).rates for each in active if role_of(case, each) is None]
        # Threads that take turns at the GIL each look like a timer's.
        is_crowded = sum(rates.demand for rates in unlisted if rates.sleeps) >= _STARVED_DEMAND
        is_alone = sum(rates.demand >= _BUSY_SHARE for rates in unlisted) == 1
        for thread in active:
            rates = case.trail(thread).rates
            efforts[thread.tid] = effort = _effort(case, process, thread, is_crowded, is_alone)
            shares[effort] += rates.cpu
            if thread.wait.call is Call.RUNNING:
                demands[effort] += rates.demand
    shares[Effort.WORK] += case.trails.ended_cpu
    if not case.trails.window_s:
        overall = Effort.WORK if shows_plain_work(case) else Effort.UNSURE
    elif shares[Effort.WORK] >= CPU_SHARE or sum(shares.values()) - shares[Effort.WORK] < _NOTICEABLE_SHARE:
        overall = Effort.WORK
    elif shares[Effort.WORK] + shares[Effort.UNSURE] >= CPU_SHARE or demands[Effort.UNSURE] >= _STARVED_DEMAND:
        overall = Effort.UNSURE
    else:
        overall = Effort.CHORE
    return Account(efforts, overall, demands[Effort.WORK] >= _STARVED_DEMAND)


def busy_threads(case: Case, process: Process, before: Scene) -> list[int]:
    """The ids of the threads that are busy enough for their stack memory to be worth watching."""

    def is_busy(thread: Thread) -> bool:
        rates, was = case.trail(thread).rates, before.threads.get(thread.tid)
        # The kernel counts our own pauses as sleeps, so a thread that was watched stays watched for as long as it runs.
        never_rests = not rates.sleeps or bool(was and was.motion)
        renews = is_in_a_short_gpu_wait(thread, case.scene) and role_of(case, thread) is not Role.EVENT_THREAD
        return rates.cpu >= _BUSY_SHARE or renews or (thread.wait.call is Call.RUNNING and never_rests)

    return [each.tid for each in process.threads if is_busy(each) and role_of(case, each) is not Role.HOUSEKEEPING]


def is_in_a_short_gpu_wait(thread: Thread, scene: Scene) -> bool:
    """Whether the thread may be in one long wait that ROCm makes of many short ones. It is watched like a spin."""
    is_short = thread.wait.expires_s is not None and thread.wait.expires_s - scene.at_s < _SHORT_WAIT_S
    return is_short and matches(thread.inner_library, catalogue.ROCM)


def uses_cpu(case: Case, process: Process) -> bool:
    share = sum(case.trail(thread).rates.cpu for thread in process.threads)
    return process.pid in case.family and (share >= _NOTICEABLE_SHARE or any(each.motion for each in process.threads))


def shows_plain_work(case: Case) -> bool:
    """Whether a thread's stack memory changes so much that it is clearly working, so no Python stack need be read."""
    return any(
        thread.motion
        and thread.motion.changed >= PLENTY_OF_MOTION
        and (case.trail(thread).rates.cpu >= _MOST_FOR_TICKS or not case.trails.window_s)
        and not device_wait(thread.motion, thread.motion.held)
        # Only its stack tells whether a Python thread beside the test's own is housekeeping.
        and (thread.tid in (case.tid, thread.pid) or thread.library != INTERPRETER)
        for process in case.family_processes
        for thread in process.threads
    )


def need_registers(case: Case) -> list[Thread]:
    """The threads whose registers must be sampled, because nothing else tells their spin from a tight computation."""
    if not any(each.motion for each in case.scene.threads.values()):
        return []
    found = account(case)
    threads = (case.scene.threads[tid] for tid, each in found.efforts.items() if each is Effort.UNSURE)
    unsure = [each for each in threads if each.motion and _changes(case, case.scene.processes[each.pid], each) == 0]
    return unsure if found.overall is Effort.UNSURE and case.trails.window_s else []


def needs_native_frames(case: Case, process: Process) -> bool:
    """Whether native frames are needed to tell a GPU or MPI wait from work that changes as little memory.

    Reading them pauses the process, so every other sign is tried first.
    """
    uses_mpi = case.is_rank or any(matches(each.library, catalogue.MPI_LIBRARIES) for each in process.threads)
    return bool(case.gpus or uses_mpi) and any(
        thread.motion
        and thread.motion.changed < PLENTY_OF_MOTION
        and _changes(case, process, thread) == 0
        and not device_wait(thread.motion, thread.motion.visited)
        and not _is_inside(thread.motion, thread.motion.held, catalogue.GPU_RUNTIMES)
        and not in_mpi(thread.motion)
        and role_of(case, thread) is not Role.EVENT_THREAD
        for thread in process.threads
    )


def device_wait(motion: Motion, depth: int) -> str | None:
    """The name of the first device wait in the thread's stack, looking at ``depth`` frames from the outside in."""
    functions = (frame.function.partition("(")[0] for frame in _outer_frames(motion, depth))
    return next((function for function in functions if matches(function, catalogue.DEVICE_WAITS)), None)


def in_mpi(motion: Motion) -> bool:
    """Whether the thread has stayed inside an MPI library since the last look. MPI waits by spinning."""
    return _held_in(motion, catalogue.MPI_LIBRARIES) is not None


def mpi_function(motion: Motion) -> str | None:
    """The name of the MPI call that the thread has stayed inside, if its frame has one."""
    frame = _held_in(motion, catalogue.MPI_LIBRARIES)
    return frame.function.removeprefix("P") if frame and frame.function.startswith(("MPI_", "PMPI_")) else None


def _outer_frames(motion: Motion, depth: int) -> tuple[Frame, ...]:
    return motion.frames[::-1][:depth]


def _held_in(motion: Motion, libraries: tuple[str, ...]) -> Frame | None:
    return next((each for each in _outer_frames(motion, motion.held) if matches(each.file, libraries)), None)


def _is_inside(motion: Motion, depth: int, libraries: tuple[str, ...]) -> bool:
    """Whether the thread has entered these libraries within ``depth`` frames, and has not called back out of them."""
    innermost = next((each.file for each in motion.frames if not matches(each.file, catalogue.SYSTEM_LIBRARIES)), "")
    return matches(innermost, libraries) and any(matches(each.file, libraries) for each in _outer_frames(motion, depth))


def _changes(case: Case, process: Process, thread: Thread) -> int | None:
    """The thread's ``Trail.changes``, or 0 if it runs no Python and so has no variables to change."""
    return case.trail(thread).changes if thread.tid in case.scene.stacks or process.stacks_failed else 0


class _Busy(NamedTuple):
    """What the rules know about one thread that has used a CPU."""

    case: Case
    thread: Thread
    role: Role | None
    rates: Rates
    # Empty if the thread's stack memory was not watched.
    motion: Motion
    changes: int | None
    # Its process's uncatalogued threads that keep blocking want a whole core between them.
    is_crowded: bool
    # Exactly one of its process's uncatalogued threads is busy.
    is_alone: bool

    @property
    def gpu_works(self) -> bool:
        return any(activity(use) is not GpuActivity.IDLE for use in self.case.gpus)


def _effort(case: Case, process: Process, thread: Thread, is_crowded: bool, is_alone: bool) -> Effort:
    role, rates, changes = role_of(case, thread), case.trail(thread).rates, _changes(case, process, thread)
    busy = _Busy(case, thread, role, rates, thread.motion or Motion(), changes, is_crowded, is_alone)
    effort = next((effort for effort, rule in RULES if rule(busy)), Effort.WORK)
    return Effort.CHORE if effort is Effort.SPIN and role is Role.GPU_FEEDER else effort


def is_housekeeping(busy: _Busy) -> bool:
    return busy.role is Role.HOUSEKEEPING or (busy.role is Role.EVENT_THREAD and not changes_much_memory(busy))


def only_ticks(busy: _Busy) -> bool:
    rates, stack = busy.rates, busy.case.scene.stacks.get(busy.thread.tid)
    if busy.is_crowded or not rates.sleeps or rates.cpu >= _MOST_FOR_TICKS or stays_in_a_gpu_runtime(busy):
        return False
    files = [each.file for each in stack.frames] if stack else []
    if "asyncio/base_events.py" in files and any(file.startswith(catalogue.TICKING_PACKAGES) for file in files):
        return rates.cpu / rates.sleeps < _KNOWN_LOOP_TICK_S
    return rates.cpu / rates.sleeps < (_TICK_S if rates.cpu < CPU_SHARE else _EMPTY_TICK_S)


def is_too_light_to_watch(busy: _Busy) -> bool:
    return busy.thread.motion is None and busy.rates.cpu < _BUSY_SHARE


def needs_another_reading(busy: _Busy) -> bool:
    return busy.thread.motion is None or (busy.changes is None and not changes_much_memory(busy))


def returns_from_device_waits(busy: _Busy) -> bool:
    launches = busy.gpu_works and busy.motion.deeper >= _WORDS_OF_A_LAUNCH
    return (is_in_a_named_device_wait(busy) or stays_in_a_gpu_runtime(busy)) and (busy.changes != 0 or launches)


def is_in_a_named_device_wait(busy: _Busy) -> bool:
    return device_wait(busy.motion, busy.motion.held) is not None


def stays_in_a_gpu_runtime(busy: _Busy) -> bool:
    """This finds the waits that have no name, as in a stripped library, or in a launch into a full queue."""
    motion = busy.motion
    if changes_much_memory(busy) or compiles(busy) or busy.rates.faults >= _FEW_FAULTS_PER_S:
        return False
    # The runtime's caller may be the one that repeats a short wait. Then it is the last frame that is held.
    is_repeated = not busy.gpu_works and busy.rates.sleeps >= 1 / _SHORT_WAIT_S and motion.deeper < _WORDS_OF_A_LAUNCH
    return _is_inside(motion, motion.held, catalogue.GPU_RUNTIMES) or (
        is_repeated and _is_inside(motion, motion.held + 1, catalogue.ROCM)
    )


def stays_in_an_mpi_call(busy: _Busy) -> bool:
    return in_mpi(busy.motion) and busy.changes == 0


def changes_its_variables(busy: _Busy) -> bool:
    """A poller must change them twice in a row, since what it counts or logs now and then is not work."""
    return (busy.changes or 0) >= (2 if keeps_making_system_calls(busy) else 1)


def changes_much_memory(busy: _Busy) -> bool:
    return busy.motion.changed >= PLENTY_OF_MOTION


def has_left_a_device_wait(busy: _Busy) -> bool:
    return busy.gpu_works and bool(device_wait(busy.motion, busy.motion.visited))


def keeps_making_system_calls(busy: _Busy) -> bool:
    """As a loop around sched_yield does. Page faults, and threads that contend, use the kernel for real work."""
    rates = busy.rates
    return busy.is_alone and rates.faults < _FEW_FAULTS_PER_S and rates.kernel >= _POLLING_KERNEL_SHARE * rates.cpu > 0


def compiles(busy: _Busy) -> bool:
    return any(matches(each.function, catalogue.COMPILES) for each in _outer_frames(busy.motion, busy.motion.held))


def stands_still_under_readonly(busy: _Busy) -> bool:
    """--readonly forbids reading registers. It also ends nothing, so a wrong guess costs only an alert."""
    return busy.case.readonly and needs_its_registers_read(busy) and not busy.motion.changed


def needs_its_registers_read(busy: _Busy) -> bool:
    return busy.motion.novelty is None


def repeats_its_registers(busy: _Busy) -> bool:
    return (busy.motion.novelty or 0) < _NOVELTY_OF_WORK


def is_mostly_in_a_spinning_library(busy: _Busy) -> bool:
    samples = busy.motion.caught_in
    return sum(matches(library, catalogue.SPINNING_LIBRARIES) for library in samples) > len(samples) / 2


# The first rule that holds decides. A thread that none fits is working.
RULES: tuple[tuple[Effort, Callable[[_Busy], bool]], ...] = (
    (Effort.CHORE, is_housekeeping),
    (Effort.CHORE, only_ticks),
    (Effort.WORK, is_too_light_to_watch),
    (Effort.UNSURE, needs_another_reading),
    (Effort.WORK, returns_from_device_waits),
    (Effort.DEVICE_WAIT, is_in_a_named_device_wait),
    (Effort.DEVICE_WAIT, stays_in_a_gpu_runtime),
    (Effort.SPIN, stays_in_an_mpi_call),
    (Effort.WORK, changes_its_variables),
    (Effort.WORK, changes_much_memory),
    (Effort.WORK, has_left_a_device_wait),
    (Effort.SPIN, keeps_making_system_calls),
    (Effort.WORK, compiles),
    (Effort.SPIN, stands_still_under_readonly),
    (Effort.UNSURE, needs_its_registers_read),
    (Effort.SPIN, repeats_its_registers),
    (Effort.SPIN, is_mostly_in_a_spinning_library),
)
