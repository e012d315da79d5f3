"""The one place that signals or pauses a watched process."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from weakref import WeakKeyDictionary

import psutil

from gputop_tests.model.processes import Motion
from gputop_tests.model.stacks import ThreadStack
from gputop_tests.sources.gpus import debuggers
from gputop_tests.sources.proc import procfs, ptrace
from gputop_tests.sources.proc.process_table import ProcessTable
from gputop_tests.sources.stacks import native, pyspy
from gputop_tests.sources.stacks.faulthandler import parse_stacks
from gputop_tests.sources.stacks.motion import MotionReader
from gputop_tests.sources.stacks.tools import StackError
from gputop_tests.sources.waits import turns

TERM_GRACE_S = 2.0
KILL_GRACE_S = 2.0
STACK_GRACE_S = 1.5
_TOOL_TIMEOUT_S, _DEBUGGER_TIMEOUT_S, _ANSWER_S = 8.0, 15.0, 4.0

Processes = list[psutil.Process]
Send = Callable[[psutil.Process, int], object]


class Signaller:
    """Acts only on a process that ``table`` knows as the run's, and that still has its pid.

    Every method but ``send`` can block. Those that pause raise ``StackError`` for any other process.
    """

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._disturbed_at: WeakKeyDictionary[psutil.Process, float] = WeakKeyDictionary()

    def send(self, process: psutil.Process, number: int) -> bool:
        """Send a signal, and return False if permission is denied. A process that is gone is not an error."""
        return _send(process, number) if self._belongs(process) else True

    def send_if_handled(self, process: psutil.Process, number: int) -> None:
        if self._handles(process, number):
            self._send_to_python(process, number)

    def disturbed_at(self, process: psutil.Process) -> float:
        """When the process was last paused, or signalled for its stacks. It is infinity while that is under way."""
        return self._disturbed_at.get(process, -math.inf)

    def mixed_stacks(self, process: psutil.Process) -> tuple[ThreadStack, ...]:
        """The Python threads' stacks, with their native frames."""
        with self._pausing(process):
            return pyspy.read_stacks(process.pid, native=True, timeout_s=_TOOL_TIMEOUT_S)

    def native_stacks(self, process: psutil.Process) -> tuple[ThreadStack, ...]:
        with self._pausing(process):
            return native.read_stacks(process.pid, _TOOL_TIMEOUT_S)

    def unwind(self, process: psutil.Process, reader: MotionReader) -> None:
        with self._pausing(process):
            reader.learn_frames(native.unwind(process.pid, _TOOL_TIMEOUT_S))

    def registers(
        self, process: psutil.Process, reader: MotionReader, known: Mapping[int, Motion]
    ) -> dict[int, Motion]:
        # This stops only threads that are running, so it does not count as a disturbance.
        return reader.with_registers(known) if self._belongs(process) and process.is_running() else {}

    def watch_turn(self, process: psutil.Process, tid: int, nap_s: float) -> list[turns.Made]:
        with self._pausing(process):
            return turns.watch_turn(process.pid, tid, nap_s)

    def running_kernels(self, process: psutil.Process, debugger: str) -> list[str]:
        if not debuggers.find(debugger):
            return []
        with self._pausing(process):
            return debuggers.running_kernels(debugger, process.pid, _DEBUGGER_TIMEOUT_S)

    def ask(self, process: psutil.Process, number: int, is_answered: Callable[[], bool]) -> bool:
        """Send a signal that the probe handles, and wait for its answer. Returns whether the signal could be sent."""
        return self._ask(self._send_to_python, process, number, is_answered, _ANSWER_S)

    def probe_stacks(self, process: psutil.Process, number: int, file: str) -> tuple[ThreadStack, ...]:
        """Python stacks without ptrace, which the probe writes to ``file`` on that signal."""
        sizes = [0]

        def has_settled() -> bool:
            sizes.append(os.path.getsize(file))
            return 0 < sizes[-1] == sizes[-2]

        # A test may have closed the probe's descriptor, and opened a file of its own under that number.
        # Without ptrace rights the descriptors cannot be read, and these stacks are the only ones there are.
        open_files = set(filter(None, procfs.open_files(process.pid).values()))
        if open_files and os.path.realpath(file) not in open_files:
            return ()
        with contextlib.suppress(OSError):
            os.truncate(file, 0)
            # faulthandler answers on any thread, even while the main one is beyond signals.
            was_asked = self._ask(self.send, process, number, has_settled, 1)
            stacks = parse_stacks(process.pid, procfs.read_all(file)) if was_asked else ()
            # Anything found there later must have been written as the worker died.
            os.truncate(file, 0)
            return stacks
        return ()

    def _ask(
        self, send: Send, process: psutil.Process, number: int, is_answered: Callable[[], bool], wait_s: float
    ) -> bool:
        if not self._handles(process, number):
            return False
        with contextlib.suppress(StackError), self._pausing(process):
            send(process, number)
            give_up_at = time.monotonic() + wait_s
            while not is_answered() and time.monotonic() < give_up_at:
                time.sleep(0.03)
        return True

    def _send_to_python(self, process: psutil.Process, number: int) -> None:
        """Python runs its handlers on the main thread, which a signal that another thread takes does not wake.

        The kernel does pick another while the main one is paused, or has yet to run after a pause.
        """
        if not (self._belongs(process) and process.is_running() and ptrace.signal_main_thread(process.pid, number)):
            self.send(process, number)

    def _handles(self, process: psutil.Process, number: int) -> bool:
        # Without its handler, as late in the interpreter's exit, the signal would be fatal.
        return not _is_stopped(process) and (sys.platform != "linux" or number in procfs.caught_signals(process.pid))

    def _belongs(self, process: psutil.Process) -> bool:
        tracked = self._table.tracked.get(process.pid)
        return tracked is not None and tracked.in_run and tracked.handle is process

    @contextlib.contextmanager
    def _pausing(self, process: psutil.Process) -> Iterator[None]:
        if not (self._belongs(process) and process.is_running()):
            raise StackError("it has ended")
        was_stopped = _is_stopped(process)
        self._disturbed_at[process] = math.inf
        try:
            yield
        finally:
            time.sleep(0.02)
            # A tool that dies while attaching leaves its SIGSTOP behind.
            if not was_stopped and _is_stopped(process):
                self.send(process, signal.SIGCONT)
            self._disturbed_at[process] = time.monotonic()


def _send(process: psutil.Process, number: int) -> bool:
    """psutil checks that the pid has not been reused."""
    try:
        process.send_signal(number)
    except psutil.AccessDenied:
        return False
    except psutil.Error:
        pass
    return True


def end_family(
    head: psutil.Process | None,
    family: Callable[[], Processes],
    stack_signal: int | None = None,
    patient: bool = True,
    send: Send = _send,
    now: Callable[[], float] = time.monotonic,
) -> Iterator[Processes]:
    """Signal a family with rising force, yielding the living members at each wait and the survivors at the end.

    The head goes first, because its test might pass if its stuck child died before it. Unless ``patient``, the others
    follow at once.
    """

    def just_head() -> Processes:
        return [each for each in family() if each is head]

    def signal_and_wait(members: Callable[[], Processes], number: int, grace_s: float) -> Iterator[Processes]:
        signalled: set[int] = set()
        give_up_at = now() + grace_s
        while alive := members():
            for process in (each for each in alive if each.pid not in signalled):
                signalled.add(process.pid)
                send(process, number)
                if number == signal.SIGTERM:
                    # A stopped process does not handle SIGTERM until it is continued.
                    send(process, signal.SIGCONT)
            if now() >= give_up_at:
                return
            yield alive

    if stack_signal and head:
        yield from signal_and_wait(just_head, stack_signal, STACK_GRACE_S)
    yield from signal_and_wait(just_head, signal.SIGTERM, TERM_GRACE_S if patient else 0)
    if patient:
        yield from signal_and_wait(just_head, signal.SIGKILL, 0)
    yield from signal_and_wait(family, signal.SIGTERM, TERM_GRACE_S / 2)
    yield from signal_and_wait(family, signal.SIGKILL, KILL_GRACE_S)
    yield family()


def _is_stopped(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_STOPPED)
    except psutil.Error:
        return False
