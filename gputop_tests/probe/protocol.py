"""What the probe and the monitor agree on. They share one private folder, named by an environment variable."""

FOLDER_VARIABLE = "GPUTOP_PROBE"
# Set by an xdist controller, so that its workers can tell themselves from a nested run.
SESSION_VARIABLE = "GPUTOP_PROBE_SESSION"
# Tests pass this on to what they start, which is how an orphan is traced to its worker.
WORKER_VARIABLE = "GPUTOP_WORKER_PID"
MONITOR_VARIABLE = "GPUTOP_MONITOR_PID"
MODULE = "gputop_probe"

# {"monitor": pid, "may_kill": bool}
SETTINGS = "settings.json"
# Lines of [pid, kind, time, ...], appended by every process. A file never blocks its writer and outlives its reader.
# A probe that cannot write to it removes it, so that the monitor does not act on a stale picture.
CHANNEL = "channel"
# Each worker passes its capture files through this socket, so that they can be read after it has crashed.
CAPTURE_SOCKET = "capture"
# Added to PYTHONPATH.
SITE = "site"
# Followed by a pid: faulthandler's output.
STACKS = "stacks-"
# Followed by a pid: {"session", "test", "phase", "seconds", "report"}, written just before that worker is killed.
ENDED = "ended-"
# Followed by a pid: the same, written once that worker has crashed.
CRASHED = "crashed-"
