"""When a worker last made progress. Its quiet time counts from then, and every verdict rests on that.

Progress is *proven* by a test or phase boundary, by data, or by a look. A test that merely runs may be making progress
that only a look can see, so that counts too until the first look finds none. The quiet time can so start late, but not
early. A look that cannot tell work from a spin *holds* the clock: its time is neither quiet nor progress.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gputop_tests.diagnosis.case import Finding, Level
from gputop_tests.diagnosis.catalogue import TICKING_PACKAGES
from gputop_tests.diagnosis.gpu import GpuActivity, activity
from gputop_tests.diagnosis.progress.effort import Account, Effort
from gputop_tests.diagnosis.progress.meter import Meter
from gputop_tests.diagnosis.progress.trails import Memory
from gputop_tests.model.gpus import GpuUse
from gputop_tests.model.processes import Scene, Usage


class Outsiders(NamedTuple):
    """What some processes beyond the family did between two ticks."""

    usage: Usage = Usage()
    gpus: tuple[GpuUse, ...] = ()


class Reading(NamedTuple):
    """What a family did between two ticks."""

    at: float
    usage: Usage
    printed_bytes: int = 0
    grown_bytes: int = 0
    children_ran: bool = False
    # We paused or signalled one of its processes.
    disturbed: bool = False
    gpus: tuple[GpuUse, ...] = ()
    dependencies: Outsiders | None = None
    bystanders: Outsiders | None = None


class Progress(NamedTuple):
    """What is known of a worker's progress since its last boundary. ``Progress(now)`` starts afresh."""

    began_at: float
    meter: Meter = Meter()
    # The work of the outsiders that the test waits for, and of those that its background threads wait for.
    dependency_meter: Meter = Meter()
    bystander_meter: Meter = Meter()
    # When a look last found progress.
    worked_at: float = -math.inf
    # The quiet time starts no earlier than this, although no progress was proven then.
    held_until: float = -math.inf
    # Looks have found no progress since the last that was proven.
    is_watched: bool = False
    # When any of its threads last ran, and whether they use enough CPU to be working.
    ran_at: float = -math.inf
    is_busy: bool = False
    # When one of its GPUs was last not idle, and that reading.
    restless_gpu: tuple[float, GpuUse | None] = (-math.inf, None)
    # The last look, and what its CPU time went to.
    look_began_at: float = -math.inf
    look_ended_at: float = -math.inf
    effort: Effort = Effort.WORK
    finding: Finding | None = None
    # The threads that were burning CPU to no end at the last look that could tell.
    spinners: frozenset[int] = frozenset()
    # What the full looks have seen so far, and the shallow ones, whose scenes cannot be compared with theirs.
    memories: tuple[Memory, Memory] = (Memory(), Memory())

    @property
    def proven_at(self) -> float:
        return max(self.began_at, self.meter.moved_data_at, self.worked_at)

    @property
    def quiet_since(self) -> float:
        return max(self.proven_at, self.held_until, self.dependency_meter.worked_at)


def after_running(progress: Progress, until: float) -> Progress:
    """The test's own thread, or something else that could be its progress, may have run until then."""
    return progress if progress.is_watched or until <= progress.held_until else progress._replace(held_until=until)


def after_gap(progress: Progress, now: float, gap_s: float) -> Progress:
    """Nothing could be seen for ``gap_s``, as when the machine slept. That time does not count as quiet."""
    full, shallow = (each.after_gap(now, gap_s) for each in progress.memories)
    return _held(progress, now, gap_s)._replace(finding=None, memories=(full, shallow))


def after_reading(progress: Progress, reading: Reading, hang_after_s: float) -> Progress:
    now, usage, grown_bytes = reading.at, reading.usage, reading.grown_bytes
    if reading.disturbed:
        # A pause cuts a blocked write short, and pages libraries in.
        usage, grown_bytes = Usage(usage.cpu_s), 0
    elif reading.printed_bytes:
        usage = usage._replace(io_bytes=usage.io_bytes - reading.printed_bytes)
    meter = progress.meter.plus(now, usage, hang_after_s, grown_bytes)
    restless = next((use for use in reading.gpus if activity(use) is not GpuActivity.IDLE), None)
    progress = progress._replace(
        meter=meter,
        dependency_meter=_plus_outsiders(progress.dependency_meter, reading.dependencies, now, hang_after_s),
        bystander_meter=_plus_outsiders(progress.bystander_meter, reading.bystanders, now, hang_after_s),
        ran_at=now if usage.cpu_s else progress.ran_at,
        is_busy=meter.computed_at > progress.look_began_at,
        restless_gpu=(now, restless) if restless else progress.restless_gpu,
    )
    if meter.moved_data_at == now:
        return _forget_waits(progress)
    return after_running(progress, now) if reading.children_ran or meter.computed_at == now else progress


def after_look(
    progress: Progress, began_at: float, now: float, finding: Finding, account: Account, memory: Memory, shallow: bool
) -> Progress:
    if progress.meter.moved_data_at > began_at:
        return progress
    progress, has_computed = _after_account(progress, now, account, memory)
    trail, worked_at = memory.trails.threads.get(finding.about), progress.worked_at
    works_now = finding.level is Level.HEALTHY
    if works_now and trail and trail.advanced and trail.still_since_s < memory.scene.at_s:
        # This look has only confirmed a new wait, which dates from the look that found it.
        works_now, worked_at = False, max(worked_at, trail.still_since_s)
    elif works_now or (not shallow and _moved_before_the_first_full_look(progress, memory, finding.about)):
        worked_at = now
    if has_computed or (works_now and trail and trail.stepped):
        memory = memory.after_work()
    return progress._replace(
        worked_at=worked_at,
        is_watched=not (works_now or has_computed),
        look_began_at=began_at,
        look_ended_at=now,
        finding=finding,
        spinners=frozenset() if works_now else progress.spinners,
        memories=(progress.memories[0], memory) if shallow else (memory, Memory()),
    )


def _after_account(progress: Progress, now: float, account: Account, memory: Memory) -> tuple[Progress, bool]:
    """Take in what a look says of the CPU time since the last one, and return whether that was work too.

    Looks that cannot tell count as work once there are two in a row. In a spin, they do once the spin is over.
    """
    effort, spinners, was_unsure = account.overall, progress.spinners, progress.effort is Effort.UNSURE
    if effort is not Effort.UNSURE:
        idle = (tid for tid, each in account.efforts.items() if each in (Effort.SPIN, Effort.CHORE))
        spinning = (tid for tid in idle if _burns_cpu(memory.scene, tid))
        spinners = frozenset(spinning if effort is Effort.CHORE else ())
    elif progress.is_watched and memory.trails.window_s:
        progress = _held(progress, now, now - progress.look_ended_at)
    is_work = effort is Effort.WORK or (effort is Effort.UNSURE and was_unsure and not spinners)
    has_computed = is_work and progress.meter.computed_at > max(progress.look_began_at, progress.proven_at)
    if has_computed:
        progress = progress._replace(worked_at=progress.meter.computed_at)
    elif was_unsure and progress.spinners and progress.spinners.isdisjoint(spinners):
        progress = progress._replace(worked_at=progress.look_ended_at)
    return progress._replace(effort=effort, spinners=spinners), has_computed


def _burns_cpu(scene: Scene, tid: int) -> bool:
    """Whether a thread that does no work is a busy one, or a cluster's event loop. Either can pass for work."""
    files = [each.file for each in scene.stacks[tid].frames] if tid in scene.stacks else []
    ticks = "asyncio/base_events.py" in files and any(each.startswith(TICKING_PACKAGES) for each in files)
    return ticks or scene.threads[tid].motion is not None


def _moved_before_the_first_full_look(progress: Progress, memory: Memory, tid: int) -> bool:
    """Of a full scene and a shallow one, only the calls can be compared."""
    full, shallow = progress.memories
    was, thread = shallow.scene.threads.get(tid), memory.scene.threads.get(tid)
    return bool(not full.scenes and was and thread and was.wait.call is not thread.wait.call)


def _held(progress: Progress, now: float, seconds: float) -> Progress:
    return progress._replace(held_until=min(now, progress.quiet_since + seconds))


def _forget_waits(progress: Progress) -> Progress:
    """What looks have learnt about a worker's waits no longer holds once it has moved data."""
    finding = progress.finding if progress.finding and progress.finding.level is Level.HEALTHY else None
    return progress._replace(
        is_watched=False, effort=Effort.WORK, finding=finding, spinners=frozenset(), memories=(Memory(), Memory())
    )


def _plus_outsiders(meter: Meter, outsiders: Outsiders | None, now: float, hang_after_s: float) -> Meter:
    """Outsiders are never paused, so any CPU or GPU load of theirs is trusted."""
    if outsiders is None:
        return meter
    meter = meter.plus(now, outsiders.usage, hang_after_s)
    is_busy = any(activity(use) is GpuActivity.BUSY for use in outsiders.gpus)
    return meter._replace(computed_at=now) if is_busy else meter
