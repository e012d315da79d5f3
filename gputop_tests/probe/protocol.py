"""What the probe and the monitor agree on. They share one private folder, named by an environment variable."""

from __future__ import annotations

import os
from collections.abc import MutableMapping

FOLDER_VARIABLE = "GPUTOP_PROBE"
# Set by an xdist controller, so that its workers can tell themselves from a nested run.
SESSION_VARIABLE = "GPUTOP_PROBE_SESSION"
# Tests pass this on to what they start, which is how an orphan is traced to its worker.
WORKER_VARIABLE = "GPUTOP_WORKER_PID"
MONITOR_VARIABLE = "GPUTOP_MONITOR_PID"
# A session is known by the pid of its first process. A restarted group of ranks has no process in common with the group
# before, so all ranks use this number.
RANKS_SESSION = 0
MODULE = "gputop_probe"
# With plugin autoloading off, the probe must be named in PYTEST_PLUGINS, and pytest dies of a name that it cannot
# import. So we name a harmless module that every Python has. Where PYTHONPATH has survived, our copy of it comes first.
STAND_IN_MODULE = "tabnanny"

# {"monitor": pid, "may_kill": bool, "may_stop": bool, "quarantine": null or [file, entries]}
SETTINGS = "settings.json"
# Lines of [pid, kind, time, ...], appended by every process. A file never blocks its writer and outlives its reader.
# A probe that cannot write to it takes its permissions away, so that the monitor does not act on a stale picture.
CHANNEL = "channel"
# Each worker passes its capture files through this socket, so that they can be read after it has crashed.
CAPTURE_SOCKET = "capture"
# Added to PYTHONPATH.
SITE = "site"
# Followed by a pid: faulthandler's output.
STACKS = "stacks-"
# Followed by a pid: {"session", "test", "phase", "fixture", "time", "seconds", "report"}, written just before that
# worker is killed.
ENDED = "ended-"
# Followed by a pid: the same, written once that worker has crashed.
CRASHED = "crashed-"
# {"reason"}, once no further test is to start.
STOP = "stop"
# Followed by a rank's pid: the ids of its tests, in order.
TESTS = "tests-"
# {rank: [id, ...]}: what a fresh group of ranks leaves out.
DONE = "done"
# Two empty files. The first says that the launcher is to be started again, and the second that the monitor still lists
# some rank as a worker.
AGAIN, RANKS_ALIVE = "again", "ranks-alive"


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
