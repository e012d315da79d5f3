"""A shell in a tmux server of our own, to use the TUI as a person would."""

import os
import shlex
import subprocess
import tempfile

from harness import wait_for


class TmuxWindow:
    def __init__(self, folder, env, size=(132, 40)):
        # A socket's path must be short.
        self._sockets = tempfile.TemporaryDirectory(dir="/tmp")
        self._env = {name: value for name, value in env.items() if name not in ("TMUX", "COLUMNS", "LINES", "LC_ALL")}
        self._env |= {"LANG": "C.UTF-8", "COLORTERM": "truecolor", "PS1": "$ "}
        self._tmux("new-session", "-d", "-x", size[0], "-y", size[1], "-c", folder, "sh")

    def run(self, *command):
        """Its exit code is printed after it, as "exit=N"."""
        self.keys("-l", shlex.join(map(str, command)) + "; echo exit=$?\n")

    def keys(self, *keys):
        self._tmux("send-keys", *keys)

    def resize(self, width, height):
        self._tmux("resize-window", "-x", width, "-y", height)

    def text(self, *options):
        return self._tmux("capture-pane", "-p", *options)

    def shows(self, *words, **patience):
        """Wait for a screen that holds all of them, and return it."""

        def screen():
            text = self.text()
            return all(each in text for each in words) and text

        return wait_for(screen, lambda: f"{words} in\n{self.text()}", **patience)

    def close(self):
        self._tmux("kill-server")
        self._sockets.cleanup()

    def _tmux(self, *words):
        command = ["tmux", "-u", "-f", os.devnull, "-S", f"{self._sockets.name}/socket", *map(str, words)]
        return subprocess.run(command, env=self._env, check=True, capture_output=True, encoding="utf-8").stdout
