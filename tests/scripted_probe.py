"""Speaks to the monitor as pytest's probe would, for a run that is one sleeping process."""

import json
import os

from gputop_tests.launch.injection import ProbeFolder
from gputop_tests.probe import protocol
from gputop_tests.sources.proc.process_table import ProcessTable
from gputop_tests.sources.runners.pytest_probe import ProbedPytest


class ScriptedProbe:
    def __init__(self, pid):
        self.pid, self.table, self.folder = pid, ProcessTable(pid), ProbeFolder(may_kill=True)
        self.runner, self.slots = ProbedPytest(self.folder.path, None), f"{self.folder.path}/{protocol.PHASE_SLOTS}"

    def write(self, *lines):
        with open(f"{self.folder.path}/{protocol.CHANNEL}", "a") as channel:
            channel.writelines(f"{json.dumps(line, separators=',:')}\n" for line in lines)

    def say(self, kind, *values):
        self.write([self.pid, kind, 0, *values])

    def mark(self, mark):
        with open(self.slots, "r+b") as slots:
            os.pwrite(slots.fileno(), bytes([mark]), self.pid)

    def poll(self, *lines):
        """What the monitor has learnt, once these lines have been written too."""
        self.write(*lines)
        return list(self.runner.poll(self.table, {}, ""))

    def close(self):
        self.runner.close()
        self.folder.remove()
