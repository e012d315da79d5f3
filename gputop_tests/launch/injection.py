"""Puts the probe in reach of any pytest that the command starts, in any Python environment."""

from __future__ import annotations

import json
import os
import shutil
import socket
import tempfile
from contextlib import suppress

from gputop_tests import __version__
from gputop_tests.probe import protocol


class ProbeFolder:
    """A private folder shared with the probe. ``may_kill`` has it prepare for a kill, which is not quite free."""

    def __init__(self, may_kill: bool) -> None:
        self.path = tempfile.mkdtemp(prefix="gputop-")
        # The socket on which workers pass their capture files. Its path can be too long.
        self.listener: socket.socket | None = None
        try:
            self._fill(may_kill)
        except OSError:
            self.remove()
            raise
        with suppress(OSError):
            listener = socket.socket(socket.AF_UNIX)
            listener.setblocking(False)
            listener.bind(os.path.join(self.path, protocol.CAPTURE_SOCKET))
            listener.listen(1024)
            self.listener = listener

    def inject(self, environment: dict[str, str], command: list[str]) -> None:
        def prepend(name: str, value: str, separator: str) -> None:
            environment[name] = separator.join(filter(None, [value, environment.get(name)]))

        environment[protocol.FOLDER_VARIABLE] = self.path
        environment.pop(protocol.SESSION_VARIABLE, None)
        prepend("PYTHONPATH", os.path.join(self.path, protocol.SITE), os.pathsep)
        passed = f"PYTHONPATH,{protocol.FOLDER_VARIABLE},{protocol.MONITOR_VARIABLE}"
        overrides = [environment.get("TOX_OVERRIDE"), f"testenv.pass_env+={passed}", f"env_run_base.pass_env+={passed}"]
        environment["TOX_OVERRIDE"] = ";".join(filter(None, overrides))
        # A named plugin that cannot be imported is fatal, and a wrapper might replace PYTHONPATH.
        is_pytest = os.path.basename(command[0]) in ("pytest", "py.test") or command[1:3] == ["-m", "pytest"]
        if environment.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") and is_pytest:
            prepend("PYTEST_PLUGINS", f"{protocol.MODULE}.plugin", ",")

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _fill(self, may_kill: bool) -> None:
        distribution = f"{protocol.SITE}/{protocol.MODULE}-{__version__}.dist-info"
        os.makedirs(os.path.join(self.path, distribution))
        os.symlink(os.path.dirname(protocol.__file__), os.path.join(self.path, protocol.SITE, protocol.MODULE))
        files = {
            f"{distribution}/METADATA": f"Metadata-Version: 2.1\nName: {protocol.MODULE}\nVersion: {__version__}\n",
            f"{distribution}/entry_points.txt": f"[pytest11]\n{protocol.MODULE} = {protocol.MODULE}.plugin\n",
            protocol.SETTINGS: json.dumps({"monitor": os.getpid(), "may_kill": may_kill}),
            protocol.CHANNEL: "",
        }
        for name, text in files.items():
            with open(os.path.join(self.path, name), "w") as file:
                file.write(text)
