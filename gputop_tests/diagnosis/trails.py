"""What each thread has done from one scene to the next: stayed put, ticked on a timer, or been woken."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from gputop_tests.model.processes import Call, Process, Scene, Thread
from gputop_tests.model.stacks import ThreadStack

TCP_BYTES_PER_S = 2048
# A thread that wants a CPU this much of the time is working, however little it gets.
STARVED_DEMAND = 0.8
_GIL_WAIT_S = 0.02
_MAX_PLACES = 256


@dataclass(frozen=True, slots=True)
class Trail:
    thread: Thread
    first_seen_s: float
    still_since_s: float
    # When the present wait times out, at the latest.
    expires_s: float | None
    sites: frozenset[Hashable]
    lines: frozenset[Hashable]
    # Its present wait is one that it has made before.
    looping: bool = False
    # In how many scenes it was found to have moved.
    moves: int = 0
    # The last two times that something other than a timeout ended its wait.
    woken_at: tuple[float, ...] = ()
    # Since the last scene it has reached a place where it had not been.
    advanced: bool = False
    # What it would be known by if it were replaced, as a timer that is set again in a new thread is.
    role: Hashable = None


@dataclass(frozen=True, slots=True)
class Trails:
    scene: Scene | None = None
    trails: Mapping[int, Trail] = field(default_factory=dict)
    departed_roles: frozenset[Hashable] = frozenset()
    # The processes in which, since the last scene, a thread was short of CPU, or data moved over TCP.
    starved: frozenset[int] = frozenset()
    downloading: frozenset[int] = frozenset()


def extend(history: Trails, scene: Scene) -> Trails:
    before = history.scene
    elapsed_s = scene.at_s - before.at_s if before else 0.0
    present = {thread.tid for process in scene.processes.values() for thread in process.threads}
    departed = history.departed_roles | {trail.role for tid, trail in history.trails.items() if tid not in present}
    trails, starved, downloading = {}, set(), set()
    for process in scene.processes.values():
        earlier = before.processes.get(process.pid) if before else None
        tcp_bytes = process.tcp_bytes - earlier.tcp_bytes if earlier else 0
        if elapsed_s and tcp_bytes >= TCP_BYTES_PER_S * elapsed_s:
            downloading.add(process.pid)
        if elapsed_s and _starved(process, history.trails, elapsed_s):
            starved.add(process.pid)
        stacks = {stack.tid: stack for stack in process.stacks}
        for thread in process.threads:
            trail, stack = history.trails.get(thread.tid), stacks.get(thread.tid)
            if trail is None:
                trails[thread.tid] = _begin(thread, process, stack, scene.at_s, departed)
            elif trail.thread is thread and stack is None and thread.wait.timed is False and not trail.advanced:
                trails[thread.tid] = trail
            else:
                trails[thread.tid] = _continue(trail, thread, stack, scene.at_s, process.disturbed, tcp_bytes > 0)
    roles = departed if len(departed) < _MAX_PLACES else history.departed_roles
    return Trails(scene, trails, roles, frozenset(starved), frozenset(downloading))


def is_brief(thread: Thread, now_s: float) -> bool:
    """Running, or in a wait as short as those that a thread makes while it queues for the GIL."""
    wait = thread.wait
    queueing = wait.call is Call.FUTEX and wait.expires_s is not None and wait.expires_s - now_s < _GIL_WAIT_S
    return wait.call is Call.RUNNING or queueing


def _begin(
    thread: Thread, process: Process, stack: ThreadStack | None, now_s: float, departed: frozenset[Hashable]
) -> Trail:
    role = (process.name, thread.wait.call, thread.tid == process.pid or thread.wait.site[1:])
    sites, lines = frozenset([_site(thread)]), frozenset([_line(stack)] if stack else [])
    return Trail(thread, now_s, now_s, thread.wait.expires_s, sites, lines, looping=role in departed, role=role)


def _continue(
    trail: Trail, thread: Thread, stack: ThreadStack | None, now_s: float, disturbed: bool, tcp_moved: bool
) -> Trail:
    was, site, line = trail.thread, _site(thread), _line(stack)
    lines = trail.lines | {line} if stack and len(trail.lines) < _MAX_PLACES else trail.lines
    overdue = trail.expires_s is not None and now_s > trail.expires_s + 1
    ran = thread.runs != was.runs or site != _site(was) or overdue
    new_line = bool(stack and trail.lines and line not in trail.lines)
    moved = new_line or (ran and not (disturbed and site == _site(was) and not overdue))
    # Every Python wait is made at one native site, so the moves before a first stack may have been from line to line.
    unproven = bool(stack and not trail.lines and not stack.loop and (moved or trail.moves))
    if not moved:
        return replace(trail, thread=thread, lines=lines, looping=trail.looping and not unproven, advanced=False)
    brief = is_brief(thread, now_s)
    new_place = new_line or site not in trail.sites
    early = was.wait.exact and trail.expires_s is not None and now_s < trail.expires_s
    got_data = thread.read_bytes != was.read_bytes or (tcp_moved and bool(was.wait.awaited))
    was_waiting = was.wait.call is not Call.RUNNING
    woken = was_waiting and was.wait.call is not Call.SLEEP and (not was.wait.timed or early or got_data)
    return replace(
        trail,
        thread=thread,
        still_since_s=now_s,
        moves=trail.moves + 1,
        expires_s=thread.wait.expires_s,
        sites=trail.sites | {site} if len(trail.sites) < _MAX_PLACES else trail.sites,
        lines=lines,
        looping=((brief and trail.looping) or not new_place) and not unproven,
        woken_at=(*trail.woken_at[-1:], now_s) if woken else trail.woken_at,
        advanced=new_place and not brief,
    )


def _starved(process: Process, trails: Mapping[int, Trail], elapsed_s: float) -> bool:
    pairs = [(trails[thread.tid].thread, thread) for thread in process.threads if thread.tid in trails]
    runnable = [(was, now) for was, now in pairs if now.wait.call is Call.RUNNING]
    # Time in line is only counted once the thread gets its turn.
    if any(was.wait.call is Call.RUNNING and was.runs == now.runs for was, now in runnable):
        return True
    return bool(runnable) and sum(now.demand_s - was.demand_s for was, now in pairs) >= STARVED_DEMAND * elapsed_s


def _site(thread: Thread) -> Hashable:
    return thread.wait.call, thread.wait.site


def _line(stack: ThreadStack | None) -> Hashable:
    frames = stack.frames if stack else ()
    return tuple((frame.file, frame.line) for frame in [each for each in frames if each.own] or frames[:1])
