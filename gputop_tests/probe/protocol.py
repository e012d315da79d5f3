"""What the probe and the monitor agree on. They share one private folder, named by an environment variable."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections.abc import MutableMapping

FOLDER_VARIABLE = "GPUTOP_PROBE"
# Set by an xdist controller, so that its workers can tell themselves from a nested run.
SESSION_VARIABLE = "GPUTOP_PROBE_SESSION"
# Tests pass this on to what they start, which is how an orphan is traced to its worker.
WORKER_VARIABLE = "GPUTOP_WORKER_PID"
MONITOR_VARIABLE = "GPUTOP_MONITOR_PID"
# In this folder a process is known by its key. That is its pid, plus a random multiple of this number if it is outside
# the monitor's PID namespace, where pids mean other processes.
KEYS_PER_NAMESPACE = 2**32
# A session is known by the key of its first process. A restarted group of ranks has no process in common with the group
# before, so all ranks use this number.
RANKS_SESSION = 0
# Makes a worker write its stacks. Tests use SIGUSR1 and SIGUSR2 themselves.
STACK_SIGNAL = int(signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGINFO", signal.SIGURG))
# The probe takes the first of these that the suite has left alone, to raise in a test.
INTERRUPT_SIGNALS = (
    range(STACK_SIGNAL + 2, STACK_SIGNAL + 12) if hasattr(signal, "SIGRTMIN") else [signal.Signals["SIGEMT"]]
)
# Where the details begin in the report on an ended test. The terminal shows what comes before, and JUnit all.
DETAILS = "\n\nworker  "
MODULE = "gputop_probe"
# With plugin autoloading off, the probe must be named in PYTEST_PLUGINS, and pytest dies of a name that it cannot
# import. So we name a harmless module that every Python has. Where PYTHONPATH has survived, our copy of it comes first.
STAND_IN_MODULE = "tabnanny"

# {"monitor": pid, "namespace", "channel": [device, inode], "may_kill", "may_stop", "quarantine": null or [file, ids]}
SETTINGS = "settings.json"
# Lines of [key, kind, perf_counter, ...] from every process. A file never blocks its writer and outlives its reader.
# A probe that cannot write to it takes its permissions away, so that the monitor does not act on a stale picture.
CHANNEL = "channel"
# The same, for processes with a /proc of their own, through which the first cannot be reached.
SPARE_CHANNEL = "spare-channel"
# A byte for each pid, in which that process marks each phase of a test. A line would take two system calls, which
# cost a trivial test more than all our hooks do. A process that cannot reach its slot sends its marks as lines.
PHASE_SLOTS, MOST_PIDS = "phases", 2**22
# A mark is one of these, plus a count that tells a second try at a phase from the first.
SETUP, CALL, TEARDOWN = range(3)
MARK_COUNTS = range(0, 256, 4)
# Each worker passes its capture files through this socket, so that they can be read after it has crashed.
CAPTURE_SOCKET = "capture"
# Added to PYTHONPATH.
SITE = "site"
# Followed by a key: faulthandler's output.
STACKS = "stacks-"
# Followed by a key: {"session", "test", "phase", "fixture", "time", "seconds", "report"}, written just before that
# worker is killed.
ENDED = "ended-"
# Followed by a key: the same, written once that worker has crashed.
CRASHED = "crashed-"
# Followed by a key: {"session", "test": null, "phase", "fixture", "time", "stuck"}, once a worker retires.
RETIRED = "retired-"
# Followed by a key: {"aim": [test, phase], "report"} before an interrupt, and once it is over
# {"retire": null or why, "ended": [pid, ...]}.
INTERRUPT = "interrupt-"
# Followed by a key: a test's id and its last log records, each ended by a zero byte.
LOG = "log-"
# Followed by a key: the monitor's answer to that process's last question about GPUs.
ANSWER = "answer-"
# {"reason"}, once no further test is to start.
STOP = "stop"
# Followed by a rank's key: the ids of its tests, in order.
TESTS = "tests-"
# {rank: [id, ...]}: what a fresh group of ranks leaves out.
DONE = "done"
# Two empty files. The first says that the launcher is to be started again, and the second that the monitor still lists
# some rank as a worker.
AGAIN, RANKS_ALIVE = "again", "ranks-alive"
# From linux/memfd.h.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2


def phase_of(mark: int) -> str:
    return ("setup", "call", "teardown")[min(mark % MARK_COUNTS.step, TEARDOWN)]


def is_pytest(program: str) -> bool:
    """Whether this word of a command line names pytest's script or module."""
    return bool(re.fullmatch(r"(?:.*/)?py\.?test(?:-?[\d.]+|/__main__\.py)?", program))


def pid_namespace(pid: int | str = "self") -> str:
    """The name of a process's PID namespace, or nothing if it cannot be read."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/pid")
    return ""


def keep_in_memory(path: str, content: bytes = b"") -> int | None:
    """Make the path lead to a new file that takes no disk space, if possible. The descriptor keeps it in being."""
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import ctypes

        # conda's Python is built for old kernels, and has no os.memfd_create.
        fd: int = ctypes.CDLL(None).memfd_create(b"gputop", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        if fd < 0:
            return None
        target = f"/proc/{os.readlink('/proc/self')}/fd/{fd}"
        os.write(fd, content)
        os.chmod(target, 0o600)
        os.symlink(target, path)
        return fd
    return None


def list_entries(folder: str) -> dict[str, tuple[str, str]]:
    """The variables that hold lists, each with its separator and our entry."""
    return {"PYTHONPATH": (os.pathsep, os.path.join(folder, SITE)), "PYTEST_PLUGINS": (",", STAND_IN_MODULE)}


def inject(environment: MutableMapping[str, str], folder: str, with_path: bool = True) -> None:
    environment[FOLDER_VARIABLE] = folder
    environment.pop(SESSION_VARIABLE, None)
    wanted = {"PYTHONPATH": with_path, "PYTEST_PLUGINS": environment.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD")}
    for name, (separator, entry) in list_entries(folder).items():
        if wanted[name]:
            environment[name] = separator.join(filter(None, [entry, environment.get(name)]))
