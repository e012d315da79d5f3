"""Starts the command, under its keeper, as nearly as it would have started without us."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import marshal
import os
import selectors
import signal
import socket
import sys
import termios
import threading
from collections.abc import Callable

from gputop_tests.engine.target import Printout, Target
from gputop_tests.launch import adoption, keeper
from gputop_tests.launch.relay import CHUNK_BYTES, Relay, Tail, merged
from gputop_tests.model.settings import without_secrets
from gputop_tests.sources.stacks import ancestors

_OUTPUT_FLAGS = 1
_WAKE_KEEPER_S = 0.5


class LaunchError(Exception):
    def __init__(self, program: str, number: int) -> None:
        self.not_found = number == errno.ENOENT
        reason = "command not found" if self.not_found and not os.path.exists(program) else os.strerror(number)
        super().__init__(f"Cannot run '{program}': {reason}.")


class Launched(Target):
    """A command that we started, with its keeper and the relays of its output.

    With ``own_terminal`` the command gets a terminal to itself, and its output goes nowhere until it is redirected.
    """

    mode = "run"

    def __init__(self, command: list[str], environment: dict[str, str], own_terminal: bool, folder: str | None) -> None:
        streams = [(*_terminal(raw=False), [0, 1, 2])] if own_terminal else _streams()
        self._control, theirs = socket.socketpair()
        passed = [theirs.detach(), *(fd for reader, writer, _ in streams for fd in (reader, writer))]
        for fd in passed:
            os.set_inheritable(fd, True)
        with ancestors.above([sys.executable, "-I", "-S", keeper.__file__, str(passed[0])]) as arguments:
            os.posix_spawn(sys.executable, arguments, os.environ)
        os.close(passed[0])
        for reader, writer, _ in streams:
            os.set_inheritable(reader, False)
            os.close(writer)
        # If the keeper is killed, we become the command's parent and can still collect its exit code.
        keeper.adopt_orphans()
        self._control.sendall(marshal.dumps((command, environment, streams, own_terminal, folder)))
        self._replies = self._control.makefile("rb", buffering=0)
        self._keeper_lost = self._exit_code_lost = False
        self.keeper, pid = map(int, self._reply().split() or (0, 0))
        if error := int(self._reply() or 0) if pid else errno.EAGAIN:
            self.close()
            raise LaunchError(command[0], error)
        super().__init__(pid, tuple(command), os.getcwd())
        self._terminal = streams[0][0] if own_terminal else None
        self._tails = [Tail() for _ in streams]
        # What the terminal would have shown while the TUI had it.
        self.unseen = Tail()
        self.relays = [
            Relay(reader, None, [tail, self.unseen]) if own_terminal else Relay(reader, targets[0], [tail])
            for (reader, _, targets), tail in zip(streams, self._tails, strict=True)
        ]
        self._terminals = [reader for reader, _, _ in streams if os.isatty(reader)]
        self.on_exit: Callable[[], None] = lambda: None
        self._waiter = threading.Thread(target=self._hear_exit, name="exit", daemon=True)
        self._waiter.start()

    def has_ended(self, root_is_alive: bool) -> bool:
        return self.exit_code is not None or (self._exit_code_lost and not root_is_alive)

    def take_output(self, limit_bytes: int) -> Printout:
        return merged(*(tail.take(limit_bytes) for tail in self._tails))

    def mid_line(self) -> bool:
        return self.relays[-1].mid_line

    def catch_up(self) -> None:
        for relay in self.relays:
            relay.catch_up()

    def drain(self) -> None:
        for relay in self.relays:
            relay.drain()

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            if not self._keeper_lost:
                self._wake_keeper()
                self._control.send(bytes([number]))
            elif number != keeper.DONE and self.exit_code is None:
                self._signal_directly(number)

    def type(self, text: str) -> None:
        if self._terminal is not None:
            with contextlib.suppress(OSError):
                os.write(self._terminal, text.encode()[:1024])

    def resize(self) -> None:
        for terminal in self._terminals:
            _copy_size(terminal)

    def close(self) -> None:
        self.signal(keeper.DONE)
        ancestors.dismiss()

    def wait(self) -> None:
        self._waiter.join()

    def _hear_exit(self) -> None:
        if reply := self._reply():
            self.exit_code = int(reply)
        else:
            self._keeper_lost = True
            self.exit_code = adoption.wait_for(self.pid)
            self._exit_code_lost = self.exit_code is None
        self.on_exit()

    def _reply(self) -> bytes:
        """The keeper's next line, or nothing if it has died."""
        with contextlib.suppress(OSError), selectors.DefaultSelector() as selector:
            selector.register(self._control, selectors.EVENT_READ)
            while not selector.select(_WAKE_KEEPER_S):
                self._wake_keeper()
            return self._replies.readline()
        return b""

    def _wake_keeper(self) -> None:
        """Continue the keeper in case it was stopped, which would hold up signals and the exit code.

        This does not undo Ctrl-Z, because that stops the monitor too.
        """
        with contextlib.suppress(OSError):
            # While its socket is open, the pid is still the keeper's.
            if self.keeper and self._control.send(b"") == 0:
                os.kill(self.keeper, signal.SIGCONT)

    def _signal_directly(self, number: int) -> None:
        if self._terminal is not None and number != signal.SIGTERM:
            os.killpg(self.pid, number)
        elif number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
            os.kill(self.pid, number)


def initial_environment() -> dict[str, str]:
    """Return the command's environment: ours, without our secrets or the LC_CTYPE that Python adds in the C locale."""
    environment = without_secrets(os.environ)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as initial:
        if b"\0LC_CTYPE=" not in b"\0" + initial.read():
            environment.pop("LC_CTYPE", None)
    return environment


def _is_in_foreground() -> bool:
    """Whether our process group is in the terminal's foreground.

    If so, the command has had the terminal's Ctrl-C already, and a second would cut its clean-up short.
    """
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _streams() -> list[tuple[int, int, list[int]]]:
    """Make the command's output streams, each as (read end, write end, descriptors that it replaces).

    stdout and stderr share one stream when they go to the same place, since two would lose their order.
    """
    groups = [[1, 2]] if os.path.samestat(os.fstat(1), os.fstat(2)) else [[1], [2]]
    return [(*(_terminal(raw=True) if os.isatty(targets[0]) else _pipe()), targets) for targets in groups]


def _pipe() -> tuple[int, int]:
    reader, writer = os.pipe()
    with contextlib.suppress(OSError, AttributeError):
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
    return reader, writer


def _terminal(raw: bool) -> tuple[int, int]:
    ours, theirs = os.openpty()
    _copy_size(ours)
    if raw:
        # The real terminal will turn line feeds into CRLF itself.
        modes = termios.tcgetattr(theirs)
        modes[_OUTPUT_FLAGS] &= ~termios.OPOST
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
    return ours, theirs


def _copy_size(terminal: int) -> None:
    with contextlib.suppress(OSError):
        size = fcntl.ioctl(1 if os.isatty(1) else 2, termios.TIOCGWINSZ, bytes(8))
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)
