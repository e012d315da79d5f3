"""Runs the user's command on a hang, so that a vendor's tool sees the process before it is ended."""

from __future__ import annotations

import atexit
import contextlib
import os
import selectors
import shlex
import signal
import subprocess
import time

from gputop_tests.alerts import Warn
from gputop_tests.model import codec
from gputop_tests.model.errors import UserError
from gputop_tests.model.events import Event
from gputop_tests.model.settings import without_secrets
from gputop_tests.model.text import duration, one_line, plain, size

MAX_OUTPUT_BYTES = 1024 * 1024
_CHUNK_BYTES = 65536
_SHELL_OPERATORS = {"|", "||", "&&", "<", ">", ">>", "2>&1"}


def check_hook(command: str) -> list[str]:
    """Return the command's words, or raise UserError if it cannot work."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UserError(f"--hang-hook cannot be split into words: {str(error).lower()}.") from None
    if not words or "\0" in command:
        raise UserError("--hang-hook names no command.")
    if operators := _SHELL_OPERATORS.intersection(words, command.split()):
        raise UserError(
            f"--hang-hook runs without a shell, so '{min(operators)}' would be an argument. "
            "Use a script, or sh -c '...'."
        )
    return [os.path.expanduser(words[0]), *words[1:]]


def run_hook(command: str, event: Event, warn: Warn, timeout_s: float = 30) -> str:
    """Blocks until the hook ends or its time is up. Returns what it printed, and how it failed if it did."""
    words = check_hook(command)
    name = f"The hang hook {one_line(words[0], 200)}"
    try:
        hook = subprocess.Popen(
            words,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=without_secrets(os.environ),
            start_new_session=True,
        )
    except OSError as error:
        problem = f"{name} cannot be run: {error.strerror}. Check --hang-hook."
        warn("hook", problem)
        return f"[{problem}]\n"

    def end_hook() -> None:
        # While the leader is not reaped, its group's id cannot belong to anyone else.
        if hook.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(hook.pid, signal.SIGKILL)

    atexit.register(end_hook)
    try:
        output = _converse(hook, codec.encode(event), time.monotonic() + timeout_s)
        code = hook.poll()
    finally:
        end_hook()
        atexit.unregister(end_hook)
    # A tool that is stuck in a wedged driver outlives SIGKILL.
    with contextlib.suppress(subprocess.TimeoutExpired):
        hook.wait(1)
    if code == 0:
        return output
    if code is None:
        problem = f"{name} was ended, since it did not finish within {duration(timeout_s)}."
    else:
        problem = f"{name} exited with code {code}." if code > 0 else f"{name} died of signal {-code}."
    warn("hook", f"{problem} Its output is in the evidence.")
    return f"{output}[{problem}]\n"


def _converse(hook: subprocess.Popen[bytes], unsent: bytes, until: float) -> str:
    """Feed and drain the hook until it exits or its time is up, and return its output.

    This does not wait for the output to end, since a child of the hook may keep the pipe open.
    """
    assert hook.stdin and hook.stdout
    kept, dropped = bytearray(), 0
    with hook.stdin, hook.stdout, selectors.DefaultSelector() as selector:
        os.set_blocking(hook.stdin.fileno(), False)
        selector.register(hook.stdin, selectors.EVENT_WRITE)
        selector.register(hook.stdout, selectors.EVENT_READ)
        while time.monotonic() < until:
            exited = hook.poll() is not None
            ready = selector.select(0 if exited else 0.05)
            if exited and not ready:
                break
            for key, _ in ready:
                if key.fileobj is hook.stdin:
                    try:
                        unsent = unsent[hook.stdin.write(unsent[:_CHUNK_BYTES]) or 0 :]
                    except BrokenPipeError:
                        unsent = b""
                    if not unsent:
                        selector.unregister(hook.stdin)
                        hook.stdin.close()
                elif chunk := hook.stdout.read(_CHUNK_BYTES):
                    room = MAX_OUTPUT_BYTES - len(kept)
                    kept += chunk[:room]
                    dropped += len(chunk[room:])
                else:
                    selector.unregister(hook.stdout)
    output = plain(kept.decode(errors="replace"))
    if output and not output.endswith("\n"):
        output += "\n"
    return f"{output}[{size(dropped)} more left out]\n" if dropped else output
