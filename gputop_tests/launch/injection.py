"""Puts the probe in reach of any pytest that the command starts, in any Python environment."""

from __future__ import annotations

import fcntl
import json
import os
import socket
from contextlib import suppress

from gputop_tests import __version__
from gputop_tests.probe import protocol

# From linux/fcntl.h, since conda's Python lacks them.
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2
_ENTRY_POINTS = f"""\
[pytest11]
{protocol.MODULE} = {protocol.MODULE}.plugin
[tox]
{protocol.MODULE} = {protocol.MODULE}.tox_plugin
"""
# This file shadows a standard module in order to load the probe. It runs the real module's code first, so other
# importers see no difference.
_STAND_IN = f"""\
import os
with open(os.path.join(os.path.dirname(os.__file__), "{protocol.STAND_IN_MODULE}.py"), "rb") as real:
    exec(real.read())
pytest_plugins = ["{protocol.MODULE}.plugin"]
"""


class ProbeFolder:
    """A private folder shared with the probe.

    ``may_kill`` tells the probe to prepare for a kill, which has a small cost.
    """

    def __init__(self, may_kill: bool, may_stop: bool = False, quarantine: tuple[str, list[str]] | None = None) -> None:
        self.path = os.path.join(_away_from_the_tests(), f"gputop-{os.urandom(6).hex()}")
        os.mkdir(self.path, 0o700)
        self.quarantined = quarantine[1] if quarantine else []
        # The socket on which workers pass their capture files. None if it cannot be bound, as when its path is too
        # long.
        self.listener: socket.socket | None = None
        try:
            self._fill({"monitor": os.getpid(), "may_kill": may_kill, "may_stop": may_stop, "quarantine": quarantine})
        except OSError:
            self.remove()
            raise
        with suppress(OSError):
            listener = socket.socket(socket.AF_UNIX)
            listener.setblocking(False)
            listener.bind(os.path.join(self.path, protocol.CAPTURE_SOCKET))
            listener.listen(1024)
            self.listener = listener

    def inject(self, environment: dict[str, str]) -> None:
        protocol.inject(environment, self.path)

    def remove(self) -> None:
        # Like tempfile, this takes too long to import before the command starts.
        import shutil

        shutil.rmtree(self.path, ignore_errors=True)

    def _fill(self, settings: dict[str, object]) -> None:
        distribution = f"{protocol.SITE}/{protocol.MODULE}-{__version__}.dist-info"
        os.makedirs(os.path.join(self.path, distribution))
        os.symlink(os.path.dirname(protocol.__file__), os.path.join(self.path, protocol.SITE, protocol.MODULE))
        files = {
            f"{distribution}/METADATA": f"Metadata-Version: 2.1\nName: {protocol.MODULE}\nVersion: {__version__}\n",
            f"{distribution}/entry_points.txt": _ENTRY_POINTS,
            f"{protocol.SITE}/{protocol.STAND_IN_MODULE}.py": _STAND_IN,
            protocol.CHANNEL: "",
            protocol.SPARE_CHANNEL: "",
        }
        # A full disk must not cut the probe off.
        protocol.keep_in_memory(os.path.join(self.path, protocol.CHANNEL))
        if (slots := protocol.keep_in_memory(os.path.join(self.path, protocol.PHASE_SLOTS))) is not None:
            with suppress(OSError):
                # If the file shrank, a test that has it mapped would die of SIGBUS.
                fcntl.fcntl(slots, _F_ADD_SEALS, _F_SEAL_SHRINK)
                os.ftruncate(slots, protocol.MOST_PIDS)
        for name, text in files.items():
            with open(os.path.join(self.path, name), "w") as file:
                file.write(text)
        channel = os.stat(os.path.join(self.path, protocol.CHANNEL))
        settings |= {"namespace": protocol.pid_namespace(), "channel": [channel.st_dev, channel.st_ino]}
        with open(os.path.join(self.path, protocol.SETTINGS), "w") as file:
            json.dump(settings, file)


def _away_from_the_tests() -> str:
    """Tests fill, empty and list their temporary folder, so ours goes into another if there is one."""
    theirs = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
    others = (each for each in ("/tmp", "/var/tmp") if os.path.realpath(each) != theirs)
    return next((each for each in others if os.access(each, os.W_OK)), theirs)
