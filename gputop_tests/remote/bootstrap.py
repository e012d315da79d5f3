"""Takes a connection from a bare shell on the far side to a running agent."""

from __future__ import annotations

import getpass
import json
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gputop_tests.model.codec import BadLine
from gputop_tests.model.errors import UserError
from gputop_tests.model.text import one_line
from gputop_tests.remote import loader, parts, wire
from gputop_tests.remote.connection import Connection, LinkError
from gputop_tests.remote.wheels import Platform

CONNECT_PATIENCE_S, STEP_PATIENCE_S = 30.0, 90.0

_PYTHONS = (
    "python3 python python3.14 python3.13 python3.12 python3.11 python3.10 "
    "/usr/local/bin/python3 /opt/homebrew/bin/python3 /opt/*/bin/python3 /opt/hostedtoolcache/Python/*/*/bin/python3 "
    '"$HOME"/*conda3/bin/python3 "$HOME"/miniforge3/bin/python3 "$HOME"/.pyenv/versions/*/bin/python3 '
    '"$HOME"/.local/share/uv/python/*/bin/python3'
)
_PROBE = "import sys,zlib;assert sys.version_info>=(3,10);print(sys.executable)"
_RECEIVER = "import sys;print('@'+'gputop ready 0 0',flush=True);i=sys.stdin.buffer;exec(i.read(int(i.readline())))"
_SUDO_PROMPT = "[gputop-sudo-prompt]"

_T = TypeVar("_T")


class Refused(UserError):
    """The far side was reached, but refused to watch the run."""


class Sudo:
    """Runs sudo on one host. The password stays in memory, for reconnections."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._password: str | None = None

    def words(self, may_prompt: bool) -> list[str]:
        return ["sudo", "-H", *(["-S", "-p", _SUDO_PROMPT] if may_prompt or self._password else ["-n"]), "--"]

    def password(self, may_prompt: bool, was_wrong: bool) -> bytes:
        if was_wrong:
            self._password = None
        if self._password is None and may_prompt:
            try:
                self._password = getpass.getpass(f"{'Wrong password. ' * was_wrong}sudo password on {self._label}: ")
            except EOFError:
                raise LinkError("sudo needs a password.") from None
        if self._password is None:
            raise LinkError("sudo did not accept the password.", needs_a_person=True)
        return self._password.encode(errors="surrogateescape") + b"\n"


def log_in(connection: Connection, sudo: Sudo | None, may_prompt: bool) -> None:
    """Start Python on the far side, and return once it runs and all prompts are over."""
    connection.send(_script(sudo.words(may_prompt) if sudo else []))
    answered = False
    while not ((message := connection.receive(0.1)) and message.kind in ("ready", "error")):
        if sudo and _SUDO_PROMPT.encode() in connection.stderr:
            connection.stderr = b""
            connection.send(sudo.password(may_prompt, was_wrong=answered))
            answered = True
        connection.check(math.inf if may_prompt else CONNECT_PATIENCE_S)
    _read(message, int)
    connection.forget_stderr()


def start_agent(connection: Connection, watch: wire.Orders, warn: Callable[[str], None]) -> int:
    """Send the code and the orders, and return how many runs the far side has found."""
    connection.send(_sized(Path(loader.__file__).read_bytes()))
    platform = _read(connection.expect("platform", STEP_PATIENCE_S), Platform)
    if not platform.is_supported:
        raise UserError(f"It runs {one_line(f'{platform.system} on {platform.machine}', 60)}, not Linux or macOS.")
    needed = {part.name: part for part in parts.for_platform(platform, warn)}
    connection.send(json.dumps(list(needed)).encode() + b"\n")
    missing = _read(connection.expect("missing", STEP_PATIENCE_S), tuple[str, ...])
    for name, part in needed.items():
        if name in missing:
            connection.send(_sized(part.archive()))
    # The loader's reads are buffered, so nothing more is sent until the agent has taken over.
    _read(connection.expect("beat", STEP_PATIENCE_S), int)
    connection.send(wire.pack("watch", watch))
    return _read(connection.expect("hello", STEP_PATIENCE_S), int, Refused)


def _script(sudo: list[str]) -> bytes:
    """Return the shell script that finds a Python and starts it. No text from the user goes into the script.

    It is a single line, so the shell has read all of it before Python takes over the input.
    """
    start = f'exec {shlex.join(sudo)} "$found" -I -S -c {shlex.quote(_RECEIVER)} gputop-tests-agent'
    probe = f'found=$("$each" -I -S -c {shlex.quote(_PROBE)} </dev/null 2>/dev/null)'
    no_terminal = f"test -t 0 && {_failing('The command gives a terminal, which alters what is sent. Leave out -t.')}"
    no_python = _failing("It has no Python 3.10 or newer. Install one, or put it on the PATH there.")
    return f"\n{no_terminal}; for each in {_PYTHONS}; do {probe} && {start}; done; {no_python}\n".encode()


def _failing(why: str) -> str:
    """Return shell code that sends an error message and exits.

    The message's mark is printed in two pieces, so that a terminal's echo of the script is not taken for a message.
    """
    message = wire.pack("error", why).decode().strip()
    return f"{{ printf '%s%s\\n' {message[0]} {shlex.quote(message[1:])}; exit 1; }}"


def _sized(data: bytes) -> bytes:
    return b"%d\n%s" % (len(data), data)


def _read(message: wire.Message, shape: type[_T], refusal: type[UserError] = UserError) -> _T:
    """Decode the answer to a step of the start-up, or raise the error that came in its place."""
    try:
        if message.kind == "error":
            raise refusal(one_line(message.read(str)))
        return message.read(shape)
    except BadLine:
        raise LinkError("Its answer made no sense. Something may be altering the connection's data.") from None
