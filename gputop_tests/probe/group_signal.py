"""Tells a signal sent to one process from one sent to its whole group.

A process that stands in for its child must pass on the first kind only: the child has had the second already, and
a second SIGINT would cut pytest's clean-up short. The signal itself does not say which it was, so a ``cat`` sits in
the same group. If it still echoes, the signal was ours alone.
"""

from __future__ import annotations

import contextlib
import select
import subprocess
import time


class GroupSignalDetector:
    def __init__(self) -> None:
        self._cat: subprocess.Popen[bytes] | None = None
        self._start()

    @property
    def pid(self) -> int | None:
        return self._cat.pid if self._cat else None

    def saw_it_too(self) -> bool:
        cat = self._cat
        if cat is None or cat.stdin is None or cat.stdout is None:
            return False
        # The kernel signals a group's members one after another.
        time.sleep(0.02)
        with contextlib.suppress(OSError, ValueError):
            cat.stdin.write(b"?")
            if not select.select([cat.stdout], [], [], 1)[0] or cat.stdout.read(1):
                return False
        self.close()
        self._start()
        return True

    def close(self) -> None:
        cat, self._cat = self._cat, None
        if cat:
            with cat:
                cat.kill()

    def _start(self) -> None:
        with contextlib.suppress(OSError):
            pipe = subprocess.PIPE
            self._cat = subprocess.Popen(
                ["cat"], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0, cwd="/", env={}
            )
