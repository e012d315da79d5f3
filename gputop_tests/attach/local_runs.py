"""The runs on this machine, as feeds.

This module loads no UI and reads no configuration, so it also works on the far side of ``attach --ssh``.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path

from gputop_tests.attach import ownership
from gputop_tests.attach.attached_run import AttachedRun, NewConsole
from gputop_tests.engine.incidents import Hook
from gputop_tests.model.errors import UserError
from gputop_tests.model.project import project_folder
from gputop_tests.model.settings import Settings
from gputop_tests.recording import home
from gputop_tests.recording.writer import new_name
from gputop_tests.sources.host import discovery

_SCAN_EVERY_S = 1.0
# Runs that have ended stay on the list, up to this many.
MAX_ENDED = 20


class LocalRuns:
    """Watches the run of ``pid``, or else every run that is found. The first scan is made in the constructor.

    ``hook`` takes the place of ``settings.hang_hook``. Options that end tests hold for every run only with
    ``watch_all``; otherwise only for the first, and only if it was found alone. ``had_run`` says that an earlier
    connection has had that first run already.
    """

    def __init__(
        self,
        settings: Settings,
        pid: int | None,
        *,
        hook: Hook | None = None,
        watch_all: bool = False,
        had_run: bool = False,
        new_console: NewConsole | None = None,
    ) -> None:
        for path in settings.log:
            _check_log(path)
        self._settings = settings
        self._hook = hook
        self._watch_all = watch_all
        self._new_console = new_console
        self._home = settings.out or home.for_visitor(project_folder())
        self._runs: list[AttachedRun] = []
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._had_run = had_run
        self.discovery = discovery.Discovery()
        if pid is not None:
            self._start(discovery.run_of(pid), is_chosen=True)
        else:
            self._scan()
            threading.Thread(target=self._keep_scanning, name="discovery", daemon=True).start()

    def feeds(self) -> Sequence[AttachedRun]:
        return self._runs

    def close(self) -> None:
        with self._lock:
            self._closing.set()
        for run in self._runs:
            run.leave()
        for run in self._runs:
            run.close()

    def _keep_scanning(self) -> None:
        while not self._closing.wait(_SCAN_EVERY_S):
            # The machine may be out of threads or files for a while.
            with contextlib.suppress(OSError, RuntimeError):
                self._scan()
                self._forget_old_runs()

    def _scan(self) -> None:
        found = self.discovery.scan(ownership.owned_pids())
        known = {each.run.handle for each in self._runs}
        live = {each.run.pid for each in self._runs if not each.is_over}
        with self._lock:
            for run in found if not self._closing.is_set() else ():
                # A wrapper may be recognised as a run only after a run inside it is being watched. Skip it then.
                if run.handle not in known and not discovery.contains(run, live):
                    self._start(run, is_chosen=not self._watch_all and not self._had_run and len(found) == 1)

    def _start(self, run: discovery.Found, is_chosen: bool) -> None:
        settings, warning = self._settings, ""
        folder = self._home / new_name(run.pid)
        if settings.out:
            folder = settings.out if is_chosen else folder
            settings = settings._replace(out=folder)
        if not is_chosen and not self._watch_all and settings.ends_tests:
            settings = settings.without_budgets()
            warning = "This run was not the only one, so no option ends its tests. For that, give its PID or --all."
        self._had_run = True
        self._runs = [*self._runs, AttachedRun(run, settings, folder, self._hook, self._new_console, warning)]

    def _forget_old_runs(self) -> None:
        ended = [each for each in self._runs if each.is_over and not each.run.is_alive()]
        for oldest in sorted(ended, key=lambda each: each.state.now)[:-MAX_ENDED]:
            self._runs = [each for each in self._runs if each is not oldest]
            # A runner sees thousands of runs, and nothing else prunes a folder that --out named.
            if self._watch_all and self._settings.out and not oldest.state.incidents:
                home.remove(oldest.folder)


def _check_log(path: Path) -> None:
    """Reject a --log path that cannot be followed. The log may appear later, but a missing folder is likely a typo."""
    if not os.path.exists(path):
        if not os.path.isdir(path.absolute().parent):
            raise UserError(f"--log {path}: neither it nor the folder around it exists.")
    elif not (os.path.isfile(path) or os.path.isdir(path)):
        raise UserError(f"--log {path} is not a file or a folder. Reading a pipe or a terminal would steal its output.")
    elif not os.access(path, os.R_OK):
        raise UserError(f"--log {path} is not yours to read.")
