"""Words for threads and their waits."""

from __future__ import annotations

import math
import re

from gputop_tests.diagnosis import causes, native_places
from gputop_tests.diagnosis.case import Case
from gputop_tests.diagnosis.catalogue import Role
from gputop_tests.diagnosis.progress.effort import device_wait, in_mpi, mpi_function
from gputop_tests.diagnosis.ranks import collectives
from gputop_tests.diagnosis.waits import Step, WaitGraph
from gputop_tests.diagnosis.words import clue_phrases, jobs
from gputop_tests.logformats.command_lines import SHELLS, is_python
from gputop_tests.model.clues import Attempt
from gputop_tests.model.processes import INTERPRETER, Awaited, Call, Thing, Thread
from gputop_tests.model.stacks import Frame, is_plumbing
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import duration, location, plural, shorten

_STATES = {
    Call.RUNNING: "is running",
    Call.STOPPED: "is stopped by a signal",
    Call.SUSPENDED: "is suspended",
    Call.DEBUGGER: "is held by a debugger",
    Call.FIFO_OPEN: "is blocked opening a FIFO whose other end nobody has opened",
    Call.SIGNAL: "is idle, waiting for a signal",
}
_DECORATOR = re.compile(r"(wrapper|wrapped\w*|decorate\w*|<locals>\.inner)$")
_COMMUNICATE = ("subprocess.py", "communicate")
_PLAIN_CALLS = ("subprocess.py", "multiprocessing/", "concurrent/", "asyncio/", "libc.")
# The kernel cuts a process's name to this length.
_LONGEST_NAME = 15
# Libraries pass a timeout like this, or longer, when they mean none.
_ENDLESS_S = 23 * 3600
_RENEWING = (Role.RENEWED_WAIT, Role.LIVENESS_POLL)
_PIPE_CALLS, _PIPES = (Call.READ, Call.WRITE, Call.POLL), (Thing.PIPE_DATA, Thing.PIPE_ROOM)
_UNANSWERED = {
    Thing.REMOTE: "waits for {name}, on another machine",
    Thing.LISTENER: "waits for a connection to {name}",
    Thing.TERMINAL: "waits on the terminal {name}",
    Thing.FILE_LOCK: "waits for the lock on {name}, whose holder cannot be seen",
    Thing.FILE_WATCH: "watches for a file to change",
}
_ACTS: dict[Thing | Call | None, str] = {
    Call.RUNNING: "running",
    Call.SLEEP: "sleep",
    Call.POLL: "poll",
    Call.READ: "read",
    Call.WRITE: "write",
    Call.ACCEPT: "accept",
    Call.CONNECT: "connect",
    Call.FIFO_OPEN: "FIFO open",
    Call.STOPPED: "stopped",
    Call.SUSPENDED: "suspended",
    Call.DEBUGGER: "held by a debugger",
}
# Each of these reads well before "wait".
_LABELS: dict[Thing | Call | None, str] = {
    None: "GIL",
    Call.FUTEX: "futex",
    Call.EVENT_LOOP: "event loop",
    Call.CHILD: "child",
    Call.FILE_LOCK: "file lock",
    Call.SIGNAL: "signal",
    Call.GPU: "GPU driver",
    Call.DEVICE: "device",
    Call.DISK: "uninterruptible",
    Call.UNKNOWN: "unknown",
    Thing.MUTEX: "mutex",
    Thing.THREAD: "join",
    Thing.PIPE_DATA: "pipe",
    Thing.PIPE_ROOM: "pipe",
    Thing.SOCKET: "socket",
    Thing.FILE_LOCK: "file lock",
    Thing.CHILD: "child",
}


class Phrases:
    def __init__(self, case: Case, graph: WaitGraph, where: clue_phrases.Where = location) -> None:
        self.where = where
        self._case = case
        self._graph = graph
        # While the test's thread runs an event loop, its coroutines are what waits.
        self.awaiting = causes.awaiting(case, graph)

    def subject(self, lead: Thread) -> str:
        case = self._case
        name = shorten(TestId(case.test).name, 200) if case.test else None
        comma = ""
        if case.phase == "collection":
            subject, comma = (f"The import of {name}", "") if name else (f"{case.worker}, before its first test", ",")
        elif case.phase == "exit":
            subject, comma = f"{case.worker}, while exiting", ","
        elif name is None:
            subject = f"{case.worker} ({self._program(case.pid)})"
        else:
            subject = name if case.phase == "call" else f"The {case.phase} of {name}"
        return subject + self._at(lead) + comma

    def brief_subject(self, lead: Thread) -> str:
        """The subject for a reader who has just been told the test's name."""
        if not self._case.test or self._case.phase in ("collection", "exit"):
            return self.subject(lead)
        return "It" if self._case.phase == "call" else f"The {self._case.phase}"

    def who(self, thread: Thread, brief: bool = False) -> str:
        case, stack = self._case, self._graph.stack(thread)
        process = case.scene.processes[thread.pid]
        if thread is self._graph.lead:
            return "this test" if case.test and case.phase != "collection" else case.worker
        if thread.pid in case.colleagues:
            name = f"worker {case.colleagues[thread.pid]}"
        elif stack and stack.rank is not None:
            name = f"rank {stack.rank} (pid {thread.pid})"
        elif thread.pid in case.family:
            name = (
                f"{'child' if process.parent in case.family else 'orphan'} {thread.pid} ({self._program(thread.pid)})"
            )
        else:
            name = f"pid {thread.pid} ({process.name}) outside this worker"
        if thread.tid != thread.pid or thread.pid == case.pid:
            own = f"thread '{stack.name if stack and stack.name else thread.name}'"
            if not stack and thread.name == process.name and thread.library not in ("", INTERPRETER):
                own = f"thread {thread.tid} in {thread.library}"
            name = own if thread.pid == case.pid else f"{own} of {name}"
        return name if brief else name + self._at(thread)

    def step(self, step: Step, brief: bool = False) -> str:
        awaited, target = step.awaited, self.who(step.target, brief)
        if step.for_gil:
            return f"waits for the GIL, held by {target}"
        if awaited is None:
            return f"{self.state(step.waiter)}, perhaps for {target}"
        others = len({pid for each in step.waiter.wait.awaited for pid in each.pids} - {step.waiter.pid}) - 1
        if others > 0:
            return f"waits for {plural(others + 1, 'process')}, among them {target}"
        only = "only " if len(awaited.pids) == 1 else ""
        match awaited.thing:
            case Thing.MUTEX:
                holder = "that it holds itself" if step.target is step.waiter else f"held by {target}"
                if step.target is not step.waiter and self._with_gil(step.waiter):
                    return f"holds the GIL and waits for a mutex {holder}"
                return f"waits for a mutex {holder}{self._with_gil(step.waiter)}"
            case Thing.PIPE_DATA if (stack := self._graph.stack(step.waiter)) and stack.is_inside(*_COMMUNICATE):
                return f"waits for the output of {target}"
            case Thing.PIPE_DATA:
                return f"waits on {awaited.name or 'a pipe'} that {only}{target} could write to"
            case Thing.PIPE_ROOM:
                return f"is blocked writing to {awaited.name or 'a pipe'} that {only}{target} could read"
            case Thing.SOCKET:
                return f"waits on {_socket(awaited)} for {target}"
            case Thing.FILE_LOCK:
                return f"waits for the lock on {awaited.name}, held by {target}"
            case Thing.SHARED_MEMORY:
                return f"waits on memory that it shares with {target}"
        return f"waits{', uninterruptibly,' * step.waiter.uninterruptible} for {target}"

    def state(self, thread: Thread, polling: bool = False) -> str:
        wait, retry, loop = thread.wait, self._case.clues.retry, self._loop(thread)
        if retry and retry.tid == thread.tid:
            # A server that answers is not the cause, but what the loop wants of it may be.
            is_answered = retry.attempt is Attempt.CONNECT and not retry.refused
            return clue_phrases.retry(retry, thread.pid) + f" in a loop{loop}" * is_answered
        if polling:
            if wait.call is Call.RUNNING:
                return f"goes round a loop with almost nothing to do{loop}"
            if wait.call is Call.SLEEP:
                return f"sleeps and retries in a loop{loop}"
            return f"keeps waking from its {wait_name(wait.call)} with almost nothing to do{loop}"
        if wait.call is Call.CONNECT:
            address = next((each.name for each in wait.awaited if each.name), "a socket")
            return f"is blocked connecting to {address}, which has neither accepted nor refused"
        if self._has_the_tests_request(thread):
            return "has accepted the connection, and is idle in its event loop without having answered"
        if unanswered := next(filter(None, map(_unanswered, wait.awaited)), None):
            return unanswered
        if wait.call is Call.UNKNOWN:
            return f"is blocked{self._inside(thread, comma='') or ' in a wait that cannot be made out'}"
        if wait.call is Call.DEVICE and thread.motion:
            call, inside = device_wait(thread.motion, thread.motion.held) or "the GPU runtime", self._inside(thread)
            return f"stays in one wait for its GPU, in {call}{'' if call in inside else inside}{self._with_gil(thread)}"
        if wait.call in _STATES:
            return _STATES[wait.call]
        if wait.call in _PIPE_CALLS and wait.awaited and all(each.thing in _PIPES for each in wait.awaited):
            return f"waits on a pipe that no other process has open{self._inside(thread)}"
        if wait.call in _PIPE_CALLS and wait.awaited and all(each.pids == (thread.pid,) for each in wait.awaited):
            return f"waits on {_socket(wait.awaited[0])} whose other end is in its own process{self._inside(thread)}"
        if wait.call is Call.SLEEP:
            if self._case.trail(thread).looping:
                return self.state(thread, polling=True)
            return f"is asleep{self._time_left(thread, ' for up to {} more')}"
        kernel = f" ({wait.kernel})" if wait.kernel and wait.call in (Call.GPU, Call.DISK) else ""
        name = "an event loop with nothing to do" if wait.call is Call.EVENT_LOOP else _a(wait_name(wait.call))
        inside = self._inside(thread) or (self._own_line(thread) if wait.call is Call.FUTEX else "")
        return f"is in {name}{kernel}{self._timeout(thread)}{inside}{self._with_gil(thread)}"

    def spin(self, thread: Thread) -> str:
        share = self._case.trail(thread).rates.cpu
        if self._case.clues.retry and self._case.clues.retry.tid == thread.tid:
            return f"burns {share:.0%} of a core as it {self.state(thread)}"
        if thread.motion and in_mpi(thread.motion):
            call = mpi_function(thread.motion) or jobs.call_name(collectives.IN_MPI)
            return f"spins in {call}, which is how MPI waits"
        still = "while its memory and I/O stand still, which may be a spin or a computation"
        return f"burns {share:.0%} of a core{self._loop(thread) or self._inside(thread, comma='')} {still}"

    def stirring(self, thread: Thread) -> str:
        trail = self._case.trail(thread)
        # A thread that has just been traced has also blocked at each of its system calls.
        if trail.looping and trail.rates.sleeps >= 1.5 and not self._case.scene.processes[thread.pid].disturbed:
            return f"wakes {trail.rates.sleeps:.0f} times a second"
        if trail.looping or trail.woken_at[1:]:
            return "keeps waking"
        return self._time_left(thread, "has a timer that is due within {}") or "has just woken"

    def within(self, thread: Thread, phrase: str) -> str:
        """Put the library call that a thread is in before what it does there, unless the phrase names it already."""
        called, retry = self._called(thread), self._case.clues.retry
        if not called or (retry and retry.tid == thread.tid):
            return phrase
        is_named = re.search(rf" in(side)? {re.escape(_function(called) or called.file)}", phrase)
        # The standard library's calls are named by the wait itself.
        is_plain = is_plumbing(called.file) or called.file.startswith(_PLAIN_CALLS)
        return phrase if is_named or is_plain else f"is{self._inside(thread, comma='')}, where it {phrase}"

    def _program(self, pid: int) -> str:
        """The start of the process's command where its name says little: an interpreter's, or one that was cut."""
        process = self._case.scene.processes[pid]
        is_vague = is_python([process.name]) or process.name in SHELLS or len(process.name) == _LONGEST_NAME
        return (process.step if is_vague or not self._case.test else "") or process.name

    def _at(self, thread: Thread) -> str:
        """Like " at test_io.py:5". Empty for other programs, whose paths are not ours to put in a public log."""
        place = causes.place(self._case, self._graph, thread)
        known = thread.pid in self._case.family and (self._graph.in_own_code(thread) or thread is self._graph.lead)
        if own := native_places.find(self._case, thread).own:
            return f" in {_function(own[0])}" + (f" at {self.where(own[0])}" if own[0].line else "")
        if not (known and place):
            return ""
        is_the_test = place.function.rpartition(".")[2] in (TestId(self._case.test or "").function, "<module>")
        return f" at {self.where(place)}" + f" in {place.function.rpartition('<locals>.')[2]}" * (not is_the_test)

    def _has_the_tests_request(self, thread: Thread) -> bool:
        lead = self._graph.lead
        asked = {each.name for each in lead.wait.awaited if thread.pid in each.pids} if lead else set()
        listens = any(each.thing is Thing.LISTENER and each.name in asked for each in thread.wait.awaited)
        accepted = any(each.thing is Thing.SOCKET and self._case.pid in each.pids for each in thread.wait.awaited)
        return thread.wait.call is Call.EVENT_LOOP and thread.pid != self._case.pid and listens and accepted

    def _loop(self, thread: Thread) -> str:
        stack = self._graph.stack(thread)
        return f" ({stack.loop})" if stack and stack.loop and thread.pid in self._case.family else ""

    def _own_line(self, thread: Thread) -> str:
        """Quote the user's innermost line, which names a native call that has no Python frame of its own."""
        stack = self._graph.stack(thread)
        line = stack.frames[0] if stack and stack.frames and thread.pid in self._case.family else None
        return f', on the line "{shorten(line.source, 80)}"' if line and line.own and line.source else ""

    def _inside(self, thread: Thread, comma: str = ",") -> str:
        """The library call that the user's code made, past any decorators."""
        called = self._called(thread)
        if called and not called.function:
            return f"{comma} inside {called.file}"
        return f"{comma} inside {_function(called)} ({called.file})" if called else ""

    def _called(self, thread: Thread) -> Frame | None:
        if self.awaiting and thread is self._graph.lead:
            return None
        stack = self._graph.stack(thread)
        frames = stack.frames_since_fork if stack and thread.pid in self._case.family else ()
        depth = next((index for index, frame in enumerate(frames) if frame.own), 0)
        called = (frame for frame in reversed(frames[:depth]) if not _DECORATOR.search(frame.function))
        return next(called, None) or native_places.find(self._case, thread).call

    def _with_gil(self, thread: Thread) -> str:
        stack = self._graph.stack(thread)
        return ", while holding the GIL" if stack and stack.owns_gil else ""

    def _timeout(self, thread: Thread) -> str:
        trail = self._case.trail(thread)
        if thread.wait.timed and (trail.looping or self._graph.role(thread) in _RENEWING):
            is_loop = thread.wait.call is Call.EVENT_LOOP
            return " but wake on a timer" if is_loop else " that keeps timing out and being made again"
        if thread.wait.timed is False and thread.wait.call in (Call.FUTEX, Call.POLL):
            return " with no timeout"
        left_s = (trail.expires_s or math.inf) - self._case.scene.at_s
        if thread.wait.call is Call.EVENT_LOOP:
            return self._time_left(thread, " for up to {} more") if left_s <= self._case.patience_s else ""
        # The test has been stuck for longer than this timeout, so the wait has been repeated, or is about to be.
        if left_s < self._case.hang_after_s <= self._case.quiet_s:
            return " with a short timeout"
        return self._time_left(thread, " that times out within {}") if left_s < _ENDLESS_S else ""

    def _time_left(self, thread: Thread, form: str) -> str:
        expires_s = self._case.trail(thread).expires_s
        return "" if expires_s is None else form.format(duration(max(0.0, expires_s - self._case.scene.at_s)))


def wait_name(wait: Thing | Call | None) -> str:
    """A finding's wait in a word or two, like "futex wait"."""
    return _ACTS[wait] if wait in _ACTS else f"{wait_word(wait)} wait"


def wait_word(wait: Thing | Call | None) -> str:
    """The same for a column of waits, like "futex"."""
    return _ACTS.get(wait) or _LABELS.get(wait, "unknown")


def _unanswered(awaited: Awaited) -> str | None:
    if awaited.dead:
        return f"waits for a mutex whose owner, thread {awaited.name}, does not exist in its process"
    if awaited.thing in _UNANSWERED:
        return _UNANSWERED[awaited.thing].format(name=awaited.name or "a socket")
    if awaited.hidden and awaited.thing is not Thing.OTHER:
        return f"waits on {awaited.name or _a(_LABELS.get(awaited.thing, 'file'))}, whose other end cannot be seen"
    return f"waits on {awaited.name}" if awaited.hidden and awaited.name else None


def _socket(awaited: Awaited) -> str:
    return f"a socket ({awaited.name})" if awaited.name else "a socket"


def _a(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"


def _function(frame: Frame) -> str:
    """The function's name, without a C++ signature."""
    return shorten(frame.function.replace("(anonymous namespace)::", "").partition("(")[0], 120)
