"""What each thread has done from one scene to the next: stayed put, ticked on a timer, been woken, or computed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gputop_tests.diagnosis.catalogue import TICKING_PACKAGES
from gputop_tests.model.processes import INTERPRETER, Call, Process, Scene, Thing, Thread, Traffic
from gputop_tests.model.stacks import ThreadStack, is_plumbing

# A cluster's own processes chat at several KiB/s while they idle.
_OUTSIDE_BYTES_PER_S, _INSIDE_BYTES_PER_S = 2048, 65536
# An HTTP/2 ping inside TLS is 39 bytes.
_KEEP_ALIVE_BYTES = 64
_GIL_WAIT_S, _SAME_DEADLINE_S = 0.02, 0.005
# Trying for the GIL every 5 ms takes well under this share of a core.
_QUEUEING_CPU = 0.03
_MAX_PLACES = 256

_Line = tuple[tuple[str, int], ...]


@dataclass(frozen=True, slots=True)
class Rates:
    """A thread's counters, each as a rate per second."""

    cpu: float = 0.0
    kernel: float = 0.0
    # Time on a CPU or in line for one.
    demand: float = 0.0
    sleeps: float = 0.0
    faults: float = 0.0


@dataclass(frozen=True, slots=True)
class Trail:
    """What one thread has done over the scenes since it was first seen, or since its family last worked."""

    first_seen_s: float
    still_since_s: float
    # When the present wait times out, at the latest.
    expires_s: float | None = None
    # When the present wait times out, at the earliest.
    earliest_s: float | None = None
    # Its present wait is one that it has made before.
    looping: bool = False
    # In how many scenes it was found to have moved.
    moves: int = 0
    # The last two times that something other than a timeout ended its wait.
    woken_at: tuple[float, ...] = ()
    # Since the last scene it has reached a place where it had not been.
    advanced: bool = False
    # It has gone from a loop to such a place, which may be only a part of the loop that is seldom caught.
    strayed: bool = False
    # Its Python loops have got somewhere that they had not been: see ``ThreadStack.mark``.
    stepped: bool = False
    # Since the last scene, data has come on a TCP connection that it waits on, or on a pipe or local socket.
    received: bool = False
    read: bool = False
    # For how many readings in a row its Python variables have changed. None until there are two to compare.
    changes: int | None = None
    rates: Rates = Rates()
    # It is runnable, but was last seen in a brief wait and has done little else than sleep since. On busy cores, a
    # thread that queues for the GIL is often caught like this.
    between_tries: bool = False
    # It is runnable and keeps blocking, and has been seen in waits, none of them a plain sleep.
    between_waits: bool = False


@dataclass(frozen=True, slots=True)
class Trails:
    threads: Mapping[int, Trail] = field(default_factory=dict)
    # The time over which the rates were taken: 0 for a first scene.
    window_s: float = 0.0
    # The share of a core that went to the family's threads and processes which have ended.
    ended_cpu: float = 0.0
    # The family moves data over TCP in quantity.
    downloading: bool = False
    # The processes that have received anything over TCP since the last scene.
    receiving: frozenset[int] = frozenset()
    # Since the last scene, the family's GPU queues have finished something.
    packets_finished: bool = False


@dataclass(frozen=True, slots=True)
class _Places:
    """Where one thread has been."""

    sites: frozenset[tuple[Call, Hashable]] = frozenset()
    lines: frozenset[_Line] = frozenset()
    # A key by which to recognise the thread's replacement, as when a timer is set again in a new thread.
    role: Hashable = None
    state: int | None = None
    marks: tuple[tuple[int, int], ...] = ()
    # While the thread has strayed, where it had been until then.
    before: _Places | None = None


@dataclass(frozen=True, slots=True)
class Memory:
    """What is kept from earlier scenes to work out the next scene's trails."""

    # Oldest first.
    scenes: tuple[Scene, ...] = ()
    trails: Trails = Trails()
    places: Mapping[int, _Places] = field(default_factory=dict)
    departed_roles: frozenset[Hashable] = frozenset()
    # The run may have been suspended since the last scene, which wakes its threads as our own pause does.
    follows_a_gap: bool = False

    @property
    def scene(self) -> Scene:
        return self.scenes[-1] if self.scenes else Scene(0.0)

    @property
    def has_unknown_receiver(self) -> bool:
        """Whether an event loop receives data and its stack has not been read. It may be an idle cluster's client."""
        receivers = (self.scene.threads[tid] for tid, each in self.trails.threads.items() if each.received)
        loops = (each for each in receivers if each.wait.call is Call.EVENT_LOOP and each.inner_library == INTERPRETER)
        return any(not self.places[each.tid].lines for each in loops)

    def after_gap(self, now_s: float, gap_s: float) -> Memory:
        """Keep where the threads were, so that a move during the gap is seen, and leave the gap out of their rates."""
        scenes = tuple(replace(each, at_s=min(now_s, each.at_s + gap_s)) for each in self.scenes[-1:])
        return replace(self, scenes=scenes, follows_a_gap=True)

    def after_work(self) -> Memory:
        """Forget where the threads have been, because a wait that follows real work is new wherever it is made."""
        now_s, threads = self.scene.at_s, self.trails.threads
        fresh = {tid: Trail(now_s, now_s, each.expires_s, changes=each.changes) for tid, each in threads.items()}
        places = {tid: _Places(state=each.state, marks=each.marks) for tid, each in self.places.items()}
        return Memory(self.scenes[-1:], Trails(fresh), places)


def extend(memory: Memory, scene: Scene, family: frozenset[int], window_s: float) -> Memory:
    """Add a scene and update the trails. Rates cover at least ``window_s``, if the scenes go back that far."""
    old_enough = sum(scene.at_s - each.at_s >= window_s for each in memory.scenes)
    scenes = (*memory.scenes[max(0, old_enough - 1) :], scene)
    base, before = scenes[0], memory.scene
    gone = {each.role for tid, each in memory.places.items() if tid not in scene.threads}
    departed = memory.departed_roles | gone if len(memory.departed_roles) < _MAX_PLACES else memory.departed_roles
    trails, places, receiving = {}, {}, set()
    # Our pause cuts a blocked write short, which can let a stuck loop go one turn further.
    writers = {each.pid for each in before.threads.values() if each.wait.call is Call.WRITE}
    was_pushed = any(each.disturbed and pid in writers for pid, each in scene.processes.items())
    for process in scene.processes.values():
        traffic = _traffic(before.processes.get(process.pid), process)
        disturbed = process.disturbed or memory.follows_a_gap
        if any(each.received_bytes for each in traffic.values()):
            receiving.add(process.pid)
        for thread in process.threads:
            tid, stack = thread.tid, scene.stacks.get(thread.tid)
            if thread is base.threads.get(tid) and _is_still_at_rest(memory, thread, stack):
                trails[tid], places[tid] = memory.trails.threads[tid], memory.places[tid]
                continue
            known = memory.places.get(tid, _Places())
            role = (process.name, thread.wait.call, tid == process.pid or thread.wait.site[1:])
            if was := before.threads.get(tid):
                old = memory.trails.threads[tid]
                step = _Step(old, known, was, thread, stack, before.at_s, scene.at_s, disturbed)
                trail = _with_data(_with_advance(_continue(step), step, was_pushed), step, traffic)
            else:
                trail = Trail(scene.at_s, scene.at_s, thread.wait.expires_s, looping=role in departed)
            changes, rates = _changes(trail, known, stack), _rates(base, scene, thread)
            tries = was is not None and _is_between_tries(trail, was, thread, rates, before.at_s)
            waits = _is_between_waits(known, thread, rates)
            # Most threads have not changed, and copying their trails would be most of the work.
            if (changes, rates, tries, waits) != (trail.changes, trail.rates, trail.between_tries, trail.between_waits):
                trail = replace(trail, changes=changes, rates=rates, between_tries=tries, between_waits=waits)
            trails[tid] = trail
            places[tid] = _visit(known, role, thread, stack, trail.strayed)
    span_s = scene.at_s - base.at_s
    ended_cpu = _ended_cpu_s(base, scene, family) / span_s if span_s else 0.0
    finished = scene.has_finished_packets_since(before)
    summary = Trails(trails, span_s, ended_cpu, _downloads(base, scene, family), frozenset(receiving), finished)
    return Memory(scenes, summary, places, departed)


def is_queueing(thread: Thread, now_s: float) -> bool:
    """Whether the thread queues for the GIL, which is a brief wait that the interpreter itself makes."""
    return thread.wait.call is Call.FUTEX and thread.inner_library == INTERPRETER and is_brief(thread, now_s)


def is_brief(thread: Thread, now_s: float) -> bool:
    """Whether the thread is running, or in a wait as short as one try for the GIL."""
    wait = thread.wait
    is_short = wait.call is Call.FUTEX and wait.expires_s is not None and wait.expires_s - now_s < _GIL_WAIT_S
    return is_short or wait.call is Call.RUNNING


def _is_still_at_rest(memory: Memory, thread: Thread, stack: ThreadStack | None) -> bool:
    """Whether nothing could change in the thread's trail, as holds for most. This only saves working it out."""
    before, tid = memory.scene, thread.tid
    if thread is not before.threads.get(tid) or stack is not before.stacks.get(tid):
        return False
    trail, known = memory.trails.threads[tid], memory.places.get(tid, _Places())
    changes = None if stack is None or stack.state is None else 0
    is_blank = trail == Trail(trail.first_seen_s, trail.still_since_s, changes=changes)
    return is_blank and bool(known.sites) and not known.before and thread.wait.call is not Call.RUNNING


def _is_between_tries(trail: Trail, was: Thread, thread: Thread, rates: Rates, then_s: float) -> bool:
    if thread.wait.call is not Call.RUNNING or not rates.sleeps or rates.cpu >= _QUEUEING_CPU:
        return False
    return trail.between_tries or is_queueing(was, then_s)


def _is_between_waits(known: _Places, thread: Thread, rates: Rates) -> bool:
    if thread.wait.call is not Call.RUNNING or not rates.sleeps:
        return False
    waits = {call for call, _ in known.sites} - {Call.RUNNING}
    return bool(waits) and Call.SLEEP not in waits


def _with_advance(trail: Trail, step: _Step, was_pushed: bool) -> Trail:
    """Note whether the thread has got anywhere new. One that leaves a loop must be seen outside it twice."""
    known, was, thread = step.known, step.was, step.thread
    mark = step.stack.mark if step.stack and not was_pushed else None
    stepped = bool(mark and mark not in known.marks and any(place == mark[0] for place, _ in known.marks))
    is_passing = _is_passing(step)
    if known.before:
        is_away = not is_at_a_known_place(step._replace(known=known.before))
        stays = not is_passing or (thread.motion is not None and thread.sleeps == was.sleeps)
        advanced, strayed = is_away and stays, is_away and not stays
    else:
        # A spin goes from line to line, and none of them is news.
        has_left = trail.moves > step.trail.moves and not (is_passing and is_brief(was, step.then_s))
        # Python optimises a call as it repeats, so the next turn of a loop of writes can have another native stack.
        is_next_turn = was_pushed and thread.wait.call is Call.WRITE
        is_away = has_left and bool(known.sites) and not (is_next_turn or is_at_a_known_place(step))
        advanced, strayed = is_away and not step.trail.looping, is_away and step.trail.looping
    if (advanced, strayed, stepped) == (trail.advanced, trail.strayed, trail.stepped):
        return trail
    return replace(trail, advanced=advanced, strayed=strayed, stepped=stepped)


def _with_data(trail: Trail, step: _Step, traffic: Mapping[int, Traffic]) -> Trail:
    was, thread, now_s = step.was, step.thread, step.now_s
    if trail.still_since_s < now_s or not was.wait.awaited:
        return replace(trail, received=False, read=False) if trail.received or trail.read else trail
    things = {each.thing for each in thread.wait.awaited}
    arrivals = [traffic[each.inode] for each in thread.wait.awaited if each.inode in traffic]
    received = any(each.received_bytes and not _is_keep_alive(each, step) for each in arrivals)
    # recv leaves no trace in the counters, but nothing else ends a wait on one socket before its time.
    got_an_answer = now_s in trail.woken_at and things == {Thing.SOCKET} and thread.wait.call in (Call.READ, Call.POLL)
    return replace(
        trail,
        received=received,
        read=got_an_answer or (Thing.PIPE_DATA in things and thread.read_bytes > was.read_bytes),
    )


def _is_keep_alive(arrival: Traffic, step: _Step) -> bool:
    """An event loop serves its libraries' connections too, and a keep-alive is a few bytes that are answered in kind.

    A cluster's client also asks for a whole report now and then, while results come unasked.
    """
    if step.thread.wait.call is not Call.EVENT_LOOP or not arrival.sent_segments:
        return False
    lines = (*step.known.lines, _line(step.stack) if step.stack else ())
    ticks = any(file.startswith(TICKING_PACKAGES) for line in lines for file, _ in line)
    return ticks or arrival.received_bytes <= _KEEP_ALIVE_BYTES * arrival.received_segments


def _visit(known: _Places, role: Hashable, thread: Thread, stack: ThreadStack | None, strayed: bool) -> _Places:
    mark = stack and stack.mark
    return _Places(
        known.sites | {_site(thread)} if len(known.sites) < _MAX_PLACES else known.sites,
        known.lines | {_line(stack)} if stack and len(known.lines) < _MAX_PLACES else known.lines,
        known.role or role,
        known.state if stack is None or stack.state is None else stack.state,
        (*known.marks[-_MAX_PLACES:], mark) if mark and mark not in known.marks else known.marks,
        (known.before or known) if strayed else None,
    )


def _changes(trail: Trail, known: _Places, stack: ThreadStack | None) -> int | None:
    if stack is None or stack.state is None or known.state is None:
        # A change that was seen must not be counted again.
        return None if trail.changes else trail.changes
    return 0 if stack.state == known.state else (trail.changes or 0) + 1


def _rates(base: Scene, scene: Scene, thread: Thread) -> Rates:
    span_s = scene.at_s - base.at_s
    was = base.threads.get(thread.tid) or Thread(thread.pid, thread.tid, "", thread.wait)
    if not span_s or was is thread:
        return Rates()
    # The kernel counts time spent waiting for a CPU only once the thread gets one.
    still_in_line = was.wait.call is thread.wait.call is Call.RUNNING and was.runs == thread.runs
    return Rates(
        (thread.cpu_s - was.cpu_s) / span_s,
        (thread.kernel_s - was.kernel_s) / span_s,
        1.0 if still_in_line else (thread.demand_s - was.demand_s) / span_s,
        (thread.sleeps - was.sleeps) / span_s,
        (thread.faults - was.faults) / span_s,
    )


def _ended_cpu_s(base: Scene, scene: Scene, family: frozenset[int]) -> float:
    def beyond_live_threads(each: Scene) -> float:
        processes = (process for pid, process in each.processes.items() if pid in family or pid not in scene.processes)
        live = scene.threads
        return sum(p.cpu_s - sum(thread.cpu_s for thread in p.threads if thread.tid in live) for p in processes)

    return max(0.0, beyond_live_threads(scene) - beyond_live_threads(base))


def _traffic(before: Process | None, process: Process) -> dict[int, Traffic]:
    """What each connection that was open in both scenes has moved between them."""
    earlier = {each.inode: each for each in before.connections} if before else {}
    return {
        each.inode: replace(
            each,
            received_bytes=each.received_bytes - was.received_bytes,
            sent_bytes=each.sent_bytes - was.sent_bytes,
            sent_segments=each.sent_segments - was.sent_segments,
            received_segments=each.received_segments - was.received_segments,
        )
        for each in process.connections
        if (was := earlier.get(each.inode))
    }


def _downloads(base: Scene, scene: Scene, family: frozenset[int]) -> bool:
    processes = (each for pid, each in scene.processes.items() if pid in family)
    traffic = {inode: each for p in processes for inode, each in _traffic(base.processes.get(p.pid), p).items()}
    seconds_worth = sum(
        (each.received_bytes + each.sent_bytes)
        / (_INSIDE_BYTES_PER_S if each.peer in traffic else _OUTSIDE_BYTES_PER_S)
        for each in traffic.values()
    )
    return seconds_worth > scene.at_s - base.at_s


def _site(thread: Thread) -> tuple[Call, Hashable]:
    return thread.wait.call, thread.wait.site


def _line(stack: ThreadStack) -> _Line:
    return tuple((frame.file, frame.line) for frame in stack.frames if not is_plumbing(frame.file))


class _Step(NamedTuple):
    """One thread in two scenes in a row. ``trail`` and ``known`` go up to the first."""

    trail: Trail
    known: _Places
    was: Thread
    thread: Thread
    stack: ThreadStack | None
    then_s: float
    now_s: float
    disturbed: bool


def _continue(step: _Step) -> Trail:
    trail, expires_s, now_s = step.trail, step.thread.wait.expires_s, step.now_s
    if not _answer(MOVED, step):
        looping = trail.looping and not (trail.moves and shows_its_first_stack(step))
        return replace(trail, looping=looping) if looping != trail.looping else trail
    return replace(
        trail,
        still_since_s=now_s,
        moves=trail.moves + 1,
        expires_s=expires_s,
        # The wait began after the last scene, which bounds how soon it can time out.
        earliest_s=None if expires_s is None else expires_s - (now_s - step.then_s),
        looping=_answer(LOOPS, step),
        woken_at=(*trail.woken_at[-1:], now_s) if _answer(WAS_WOKEN, step) else trail.woken_at,
    )


def is_on_a_new_line(step: _Step) -> bool:
    return bool(step.stack and 0 < len(step.known.lines) < _MAX_PLACES and _line(step.stack) not in step.known.lines)


def is_in_another_call(step: _Step) -> bool:
    return _site(step.thread) != _site(step.was)


def is_past_its_timeout(step: _Step) -> bool:
    return step.trail.expires_s is not None and step.now_s > step.trail.expires_s + 1


def was_only_paused(step: _Step) -> bool:
    return step.disturbed or step.thread.wait.resumed


def keeps_its_deadline(step: _Step) -> bool:
    wait = step.thread.wait
    return wait.exact and abs((wait.expires_s or 0) - (step.trail.expires_s or 0)) < _SAME_DEADLINE_S


def has_run(step: _Step) -> bool:
    return step.thread.runs != step.was.runs


def shows_its_first_stack(step: _Step) -> bool:
    """All Python waits look alike to the kernel. Without stacks, going on to the next line looked like a loop."""
    return step.stack is not None and not step.known.lines


def _is_passing(step: _Step) -> bool:
    """A stack is read a moment before the wait, so it can be from between two waits although the wait is not."""
    return is_brief(step.thread, step.now_s) or bool(step.stack and step.stack.running)


def is_caught_in_mid_turn(step: _Step) -> bool:
    return step.trail.looping and _is_passing(step)


def is_at_a_known_place(step: _Step) -> bool:
    sites = step.known.sites
    return (_site(step.thread) in sites or len(sites) >= _MAX_PLACES) and not is_on_a_new_line(step)


def was_not_waiting(step: _Step) -> bool:
    return step.was.wait.call in (Call.RUNNING, Call.SLEEP)


def had_no_known_timeout(step: _Step) -> bool:
    return step.was.wait.timed is False or step.was.wait.hides_only_its_timeout


def left_before_its_timeout(step: _Step) -> bool:
    soonest_s = step.trail.expires_s if step.was.wait.exact else step.trail.earliest_s
    return soonest_s is not None and step.now_s < soonest_s


_Table = tuple[tuple[bool, Callable[[_Step], bool]], ...]


def _answer(table: _Table, step: _Step) -> bool:
    """The first rule that holds gives the answer. If none does, it is no."""
    return next((answer for answer, rule in table if rule(step)), False)


# Has the thread left the wait that it was in?
MOVED: _Table = (
    (True, is_on_a_new_line),
    (True, is_in_another_call),
    (True, is_past_its_timeout),
    (False, was_only_paused),
    (False, keeps_its_deadline),
    (True, has_run),
)
# If it has: is it going round a loop, and did something other than a timeout end that wait?
LOOPS: _Table = ((False, shows_its_first_stack), (True, is_caught_in_mid_turn), (True, is_at_a_known_place))
WAS_WOKEN: _Table = ((False, was_not_waiting), (True, had_no_known_timeout), (True, left_before_its_timeout))
