"""Whether stacks can be read, found by reading those of a child that stands where a worker would."""

from __future__ import annotations

import subprocess
import sys

from gputop_tests.doctor.findings import Check
from gputop_tests.sources import mac_sample
from gputop_tests.sources.gpus.files import read_count
from gputop_tests.sources.stacks.pyspy import read_stacks
from gputop_tests.sources.stacks.tools import StackError

_TIMEOUT_S = 5.0
_FALLBACK = "Under 'run', pytest workers still give their Python stacks."
# Like a worker under the probe, it names us as its tracer for Yama.
_CHILD = """
import os, sys
if sys.argv[1] == "1":
    import ctypes
    ctypes.CDLL(None).prctl(0x59616D61, *map(ctypes.c_ulong, (os.getppid(), 0, 0, 0)))
def wait_to_be_read():
    os.write(1, b".")
    os.read(0, 1)
wait_to_be_read()
"""


def check_stacks() -> Check:
    scope = read_count("/proc/sys/kernel/yama/ptrace_scope")
    command = [sys.executable, "-S", "-c", _CHILD, str(scope)]
    try:
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as child:
            assert child.stdout
            child.stdout.read(1)
            return _try_reading(child.pid, scope)
    except OSError as error:
        return Check("stacks", "warn", f"No process could be started to try it on: {error.strerror}.")


def _try_reading(pid: int, scope: int | None) -> Check:
    try:
        stacks = read_stacks(pid, timeout_s=_TIMEOUT_S)
    except StackError as error:
        if sys.platform == "darwin" and mac_sample.native_stacks(pid, _TIMEOUT_S):
            return Check(
                "stacks", "ok", f"'sample' read a test process's native stacks; py-spy needs root. {_FALLBACK}"
            )
        return Check("stacks", "warn", f"Cannot read stacks: {error}. {_remedy(error, scope)} {_FALLBACK}")
    if not any(frame.function == "wait_to_be_read" for stack in stacks for frame in stack.frames):
        return Check("stacks", "warn", f"py-spy ran, but gave a wrong stack for this version of Python. {_FALLBACK}")
    note = " 'attach' and 'dump' need root or 'sysctl kernel.yama.ptrace_scope=0'." if scope == 1 else ""
    return Check("stacks", "ok", f"py-spy read a test process's stack.{note}")


def _remedy(error: StackError, scope: int | None) -> str:
    if not error.refused:
        return "Install the latest py-spy beside gputop-tests."
    if sys.platform == "darwin":
        return "py-spy needs root on macOS."
    if scope == 3:
        return "kernel.yama.ptrace_scope is 3, which only a reboot undoes."
    return "Run 'sudo sysctl kernel.yama.ptrace_scope=1'." if scope == 2 else "In Docker, add --cap-add SYS_PTRACE."
