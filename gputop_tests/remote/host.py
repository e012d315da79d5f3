"""Keeps one host connected, on a thread of its own, so that a dead one holds up no other."""

from __future__ import annotations

import contextlib
import os
import termios
import threading
import time
from dataclasses import replace

from gputop_tests.model.codec import BadLine
from gputop_tests.model.errors import UserError
from gputop_tests.remote import bootstrap, wire
from gputop_tests.remote.connection import Connection, LinkError, Route
from gputop_tests.remote.runs import HostRuns, Outlets

RETRY_DELAYS_S = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
# Failed logins in quick succession get an address banned.
RETRY_LOGIN_S = 600.0
# A connection that lasts this long starts the delays afresh.
_STEADY_S = 10.0
_GOODBYE_S = 3.0


class Terminal:
    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.is_free = False
        with contextlib.suppress(OSError, termios.error):
            self._modes = termios.tcgetattr(0)
            # A prompt would stop a job that runs in the background.
            self.is_free = os.tcgetpgrp(0) == os.getpgrp()

    def take_if_idle(self) -> bool:
        """Take the terminal for the TUI, unless a host is prompting on it. No host may prompt afterwards."""
        if not self.turn.acquire(blocking=False):
            return False
        self.is_free = False
        self.turn.release()
        return True

    def close(self) -> None:
        """Restore the terminal if a prompt is open, so that Ctrl-C at a password prompt does not leave the echo off."""
        if self.is_free and self.turn.locked():
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._modes)


class Host(threading.Thread):
    def __init__(self, route: Route, watch: wire.Orders, sudo: bool, outlets: Outlets, terminal: Terminal) -> None:
        super().__init__(name="host", daemon=True)
        self.label = route.label
        self.runs = HostRuns(route.label, outlets, self._send)
        # How many runs the first connection found.
        self.expected: int | None = None
        # Why the first attempt failed, until one succeeds.
        self.failure: str | None = None
        self.wants_terminal = False
        self.crash: Exception | None = None
        self._route = route
        self._watch = watch
        self._sudo = bootstrap.Sudo(route.label) if sudo else None
        self._terminal = terminal
        self._connection: Connection | None = None
        self._leaving = threading.Event()
        # True when the caller reports a failed first attempt itself.
        self.fails_quietly = False

    @property
    def is_settled(self) -> bool:
        """Whether the first attempt to connect has failed, or all the runs that it found have been heard from."""
        return self.failure is not None or (self.expected is not None and self.runs.found >= self.expected)

    def leave(self) -> None:
        self._leaving.set()

    def run(self) -> None:
        try:
            self._stay_connected()
        except Exception as error:
            self.crash = error
        finally:
            self.runs.close()

    def _stay_connected(self) -> None:
        failures = 0
        while self._has_work():
            began_at, delay_s = time.monotonic(), 0.0
            try:
                self._listen(self._connect())
            except bootstrap.Refused as error:
                if self._watch.pid is not None and self.runs.live:
                    self.runs.link(True)
                    self.runs.end_unseen(self.runs.live[0])
                    return
                if not self.runs.found:
                    self.expected = None
                self._lose(str(error))
            except UserError as error:
                self._lose(str(error))
                delay_s = RETRY_DELAYS_S[-1]
            except LinkError as error:
                advice = " A prompt cannot be answered now: use a key, an agent or ControlMaster."
                self._lose(f"{error}{advice * (error.needs_a_person and self.expected is not None)}")
                delay_s = RETRY_LOGIN_S if error.needs_a_person else 0.0
            finally:
                self._disconnect()
            failures = 0 if time.monotonic() - began_at > _STEADY_S else failures
            self._pause(delay_s or RETRY_DELAYS_S[min(failures, len(RETRY_DELAYS_S) - 1)])
            failures += 1
        self._leaving.wait()

    def _has_work(self) -> bool:
        its_run_has_ended = self._watch.pid is not None and self.runs.found > 0 and not self.runs.live
        return not self._leaving.is_set() and not its_run_has_ended

    def _connect(self) -> Connection:
        try:
            connection = self._log_in(may_prompt=False)
        except LinkError as error:
            if not error.needs_a_person or self.expected is not None or self.failure:
                raise
            self._disconnect()
            self.wants_terminal = True
            try:
                with self._terminal.turn:
                    if not self._terminal.is_free or self._leaving.is_set():
                        raise
                    connection = self._log_in(may_prompt=True)
            finally:
                self.wants_terminal = False
        found = bootstrap.start_agent(connection, self._orders(), self.runs.warn)
        connection.forget_stderr()
        self.failure = None
        if self.expected is None or self.runs.found < self.expected:
            self.expected = found
        self.runs.connected()
        return connection

    def _orders(self) -> wire.Orders:
        runs, watch = self.runs, self._watch
        if not runs.found:
            return watch
        if runs.found > 1 or not runs.live or not (start := runs.live[0].mirror.state.start):
            return replace(watch, identity="")
        # The pid that was given may have been that of a worker which has gone since.
        return replace(watch, pid=watch.pid and start.pid, identity=runs.live[0].identity)

    def _log_in(self, may_prompt: bool) -> Connection:
        self._connection = connection = Connection(self._route, may_prompt, self._leaving)
        bootstrap.log_in(connection, self._sudo, may_prompt)
        return connection

    def _listen(self, connection: Connection) -> None:
        beat_at = tend_at = 0.0
        while self._has_work():
            if message := connection.receive(0.2):
                self.runs.link(True)
                try:
                    self.runs.take(message)
                except BadLine:
                    connection.channel.unpacker.dropped += 1
            now = time.monotonic()
            if now >= beat_at:
                beat_at = now + wire.BEAT_EVERY_S
                connection.send(wire.pack("beat"))
            if now >= tend_at:
                tend_at = now + 0.1
                self.runs.tend()
                if connection.channel.unpacker.dropped:
                    self.runs.warn(f"{self.label} sent a message that was damaged or too long. It was skipped.")
            if not message and not self._leaving.is_set():
                connection.check(wire.NEAR_PATIENCE_S)
                if now - connection.heard_at > wire.STALE_AFTER_S:
                    self.runs.link(False, "It has stopped answering.")
        connection.send(wire.pack("bye"))
        self._disconnect(_GOODBYE_S)

    def _lose(self, why: str) -> None:
        if self._leaving.is_set():
            return
        if "sudo" in why and not self._sudo:
            why += " Add --sudo to watch as root there."
        self.runs.disconnected(why, quietly=self.fails_quietly and self.expected is None)
        if self.expected is None:
            self.failure = why

    def _disconnect(self, wait_s: float = 0.0) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close(wait_s)

    def _pause(self, delay_s: float) -> None:
        until = time.monotonic() + delay_s
        while time.monotonic() < until and not self._leaving.wait(0.2):
            self.runs.tend()

    def _send(self, data: bytes) -> None:
        if connection := self._connection:
            connection.send(data)
