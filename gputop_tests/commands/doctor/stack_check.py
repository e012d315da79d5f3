"""Checks that stacks can be read, by trying it on a child that is started as a run's processes are."""

from __future__ import annotations

import contextlib
import subprocess
import sys

from gputop_tests.commands.doctor.findings import Check
from gputop_tests.sources.gpus.sysfs import read_count
from gputop_tests.sources.host import blind_spots
from gputop_tests.sources.stacks import ancestors, mac_sample
from gputop_tests.sources.stacks.pyspy import read_stacks
from gputop_tests.sources.stacks.tools import StackError
from gputop_tests.sources.waits import timers

_TIMEOUT_S = 5.0
_FALLBACK = "Under 'run', pytest workers still give their Python stacks."
_NO_SOCKET_TIMEOUTS = (
    "Stacks can be read, but not a socket's timeout, so a test that is stuck on a socket is only a suspect until "
    "--patience. In Docker, add --cap-add SYS_PTRACE. Elsewhere this needs Linux 5.6."
)
# Like a rank or a server that a test starts, this child does nothing to permit ptrace.
_CHILD = """
import os
def wait_to_be_read():
    os.write(1, b"%d\\n" % os.getpid())
    os.read(0, 1)
wait_to_be_read()
"""


def check_stacks() -> Check:
    if problem := blind_spots.hidden_waits() or blind_spots.unreadable_descendants():
        return Check("warn", problem)
    scope = read_count("/proc/sys/kernel/yama/ptrace_scope")
    pipe = subprocess.PIPE
    try:
        with ancestors.above([sys.executable, "-I", "-S", "-c", _CHILD]) as command:
            child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, close_fds=False)
        with child, contextlib.ExitStack() as at_the_end:
            at_the_end.callback(ancestors.dismiss)
            assert child.stdout
            return _try_reading(int(child.stdout.readline() or child.pid), scope)
    except OSError as error:
        return Check("warn", f"No process could be started to try it on: {error.strerror}.")


def _try_reading(pid: int, scope: int | None) -> Check:
    try:
        stacks = read_stacks(pid, timeout_s=_TIMEOUT_S)
    except StackError as error:
        if sys.platform == "darwin" and mac_sample.native_stacks(pid, _TIMEOUT_S):
            return Check("ok", f"'sample' read a test process's native stacks; py-spy needs root. {_FALLBACK}")
        return Check("warn", f"Cannot read stacks: {error}. {_remedy(error, scope)} {_FALLBACK}")
    if not any(frame.function == "wait_to_be_read" for stack in stacks for frame in stack.frames):
        return Check("warn", f"py-spy ran, but gave a wrong stack for this version of Python. {_FALLBACK}")
    if problem := blind_spots.unknown_architecture():
        return Check("warn", problem)
    if sys.platform == "linux" and not timers.can_read_socket_timeouts():
        return Check("warn", _NO_SOCKET_TIMEOUTS)
    if ancestors.are_needed():
        limit = "'attach' and 'dump' need root or 'sysctl kernel.yama.ptrace_scope=0'."
        return Check("ok", f"A test process's stack was read, as all can be under 'run'. {limit}")
    return Check("ok", "py-spy read a test process's stack.")


def _remedy(error: StackError, scope: int | None) -> str:
    if not error.refused:
        return "Install py-spy 0.4.4 or newer beside gputop-tests."
    if sys.platform == "darwin":
        return "py-spy needs root on macOS."
    if scope == 3:
        return "kernel.yama.ptrace_scope is 3, which only a reboot undoes."
    return "Run 'sudo sysctl kernel.yama.ptrace_scope=1'." if scope == 2 else "In Docker, add --cap-add SYS_PTRACE."
