"""The local command that leads to a shell on the far side, and carries messages to and from it."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
import threading
import time
from collections import deque
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gputop_tests.model.errors import UserError
from gputop_tests.model.settings import without_secrets
from gputop_tests.model.text import one_line
from gputop_tests.remote import wire

MAX_STDERR_BYTES = 4096
# In the words of ssh, sudo and sudo-rs.
_NEEDS_A_PERSON = re.compile(
    rb"Permission denied \(|Too many authentication failures|Host key verification failed|"
    rb"(password|terminal|[Ii]nteractive authentication) is required"
)
# A terminal would echo and alter what is sent, and the forwardings of the user's config may be in use already.
_SSH_OPTIONS = ("-T", "-o", "RemoteCommand=none", "-o", "ClearAllForwardings=yes")
# A host's entry for a tunnel may leave out the shell or its input. OpenSSH has these options from 8.7.
_SESSION_OPTIONS = ("-o", "SessionType=default", "-o", "StdinNull=no", "-o", "ForkAfterAuthentication=no")


@cache
def _ssh_options() -> tuple[str, ...]:
    """Ask ssh whether it knows the newer options. IgnoreUnknown would take the place of the user's own."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        subprocess.check_output(
            ["ssh", *_SESSION_OPTIONS, "-V"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            timeout=10,
            env=without_secrets(os.environ),
        )
        return (*_SSH_OPTIONS, *_SESSION_OPTIONS)
    return _SSH_OPTIONS


@dataclass(frozen=True)
class Route:
    label: str
    prefix: tuple[str, ...]
    is_ssh: bool = False

    @classmethod
    def ssh(cls, host: str, config: Path | None) -> Route:
        # An old ssh puts the name into a ProxyCommand's shell line as it is.
        if not re.fullmatch(r"[\w\[][\w.@:%+=/\[\]-]*", host):
            raise UserError(
                f"--ssh: '{one_line(host, 80)}' is not a host. Give a name from your SSH config, [USER@]HOST or "
                "ssh://[USER@]HOST:PORT. Other options of ssh go in a file named by --ssh-config."
            )
        if config and not os.access(config, os.R_OK):
            raise UserError(f"--ssh-config: cannot read {config}.")
        return cls(host, ("ssh", *(("-F", str(config)) if config else ()), *_ssh_options(), "--", host), is_ssh=True)

    @classmethod
    def through(cls, prefix: str) -> Route:
        try:
            words = shlex.split(prefix)
        except ValueError as error:
            raise UserError(f"--exec cannot be split into words: {str(error).lower()}.") from None
        if not words or not words[0]:
            raise UserError("--exec names no command. Give one such as 'docker exec -i NAME'.")
        return cls(one_line(prefix.strip(), 200), (os.path.expanduser(words[0]), *words[1:]))

    def command(self, may_prompt: bool) -> list[str]:
        """Return the command that starts a shell on the far side.

        Only the bare word ``sh`` follows the prefix, so it means the same whether or not a login shell reads it on the
        way.
        """
        batch = ["-o", "BatchMode=yes"] if self.is_ssh and not may_prompt else []
        return [self.prefix[0], *batch, *self.prefix[1:], "sh"]


class LinkError(Exception):
    """``needs_a_person`` means that a password or a confirmation might help, and that trying again will not."""

    def __init__(self, message: str, needs_a_person: bool = False) -> None:
        super().__init__(message)
        self.needs_a_person = needs_a_person


class Connection:
    """A connection to the far side. It belongs to one thread, and other threads may call only ``send``."""

    def __init__(self, route: Route, may_prompt: bool, leaving: threading.Event) -> None:
        self._program = os.path.basename(route.prefix[0])
        self._leaving = leaving
        try:
            self._process = subprocess.Popen(
                route.command(may_prompt),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=without_secrets(os.environ),
                # Without a terminal, neither this process nor a jump host's ssh can prompt over the TUI.
                start_new_session=not may_prompt,
            )
        except OSError as error:
            raise LinkError(f"{self._program} cannot be run: {error.strerror}.") from None
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._stdout, self._stderr = self._process.stdout, self._process.stderr
        os.set_blocking(self._stderr.fileno(), False)
        self.channel = wire.Channel(self._stdout, self._process.stdin)
        self.send = self.channel.send
        self._incoming: deque[wire.Message] = deque()
        self._was_answered = False
        self.stderr = b""
        self.heard_at = time.monotonic()

    def receive(self, wait_s: float) -> wire.Message | None:
        """The next message, if one comes in time. Raises LinkError after the last one."""
        if not self._incoming:
            if self.channel.has_ended:
                raise self._failure()
            self._exchange(wait_s)
        return self._incoming.popleft() if self._incoming else None

    def expect(self, kind: str, patience_s: float) -> wire.Message:
        """Wait for a step of the start-up. An ``error`` message is returned too."""
        self.heard_at = time.monotonic()
        while not ((message := self.receive(0.2)) and message.kind in (kind, "error")):
            self.check(patience_s)
        return message

    def check(self, patience_s: float) -> None:
        if self._leaving.is_set() or time.monotonic() - self.heard_at > patience_s:
            raise LinkError(self._with_last_words(f"No answer for {patience_s:.0f} s"))

    def forget_stderr(self) -> None:
        """Discard the stderr read so far, since banners and the noise of start-up files explain no later failure."""
        self._read_stderr()
        self.stderr = b""

    def close(self, wait_s: float = 0.0) -> None:
        """Close the far side's input, which makes it stop. After at most ``wait_s``, end the local process."""
        self.channel.stop_sending()
        give_up_at = time.monotonic() + wait_s
        while not self.channel.has_ended and time.monotonic() < give_up_at:
            self._exchange(0.05)
        # ssh restores the terminal on SIGTERM. A prefix that runs as another user takes no signal from us.
        for end in (self._process.terminate, self._process.kill):
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                end()
                self._process.wait(0.5)
        self._stdout.close()
        self._stderr.close()

    def _exchange(self, wait_s: float) -> None:
        backlog = len(self.channel.unsent)
        self._incoming += self.channel.exchange(wait_s)
        self._was_answered |= bool(self._incoming)
        self._read_stderr()
        # A long upload that moves is a sign of life; mere noise is not.
        if self._incoming or len(self.channel.unsent) < backlog:
            self.heard_at = time.monotonic()

    def _read_stderr(self) -> None:
        self.stderr = (self.stderr + (self._stderr.read(wire.CHUNK_BYTES) or b""))[-MAX_STDERR_BYTES:]

    def _failure(self) -> LinkError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._read_stderr()
        code = self._process.returncode
        ending = f"{self._program} exited with code {code}" if code and code > 0 else "The connection closed"
        why = self._with_last_words(ending)
        if code == 0 and not self._was_answered:
            why += " The command must pass on its input, as docker exec does with -i."
        return LinkError(why, bool(_NEEDS_A_PERSON.search(self.stderr)))

    def _with_last_words(self, what: str) -> str:
        said = self.stderr.decode(errors="replace").split("\n")
        lines = [line.rstrip(".") + "." for each in said if (line := one_line(each, 300).strip())]
        return f"{what}: {' '.join(lines[-2:])}" if lines else f"{what}."
