"""``attach --ssh`` and ``attach --exec``: the engine works there; the TUI, the alerts and the recording are here."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from gputop_tests import alerts, tui
from gputop_tests.alerts.console import Console, closing_summary
from gputop_tests.alerts.hook import run_hook
from gputop_tests.alerts.metrics_file import kept_fresh
from gputop_tests.alerts.streams import say, to_stderr, warn
from gputop_tests.attach.signals import on_signals
from gputop_tests.model import events as ev
from gputop_tests.model import exit_codes
from gputop_tests.model.errors import UserError
from gputop_tests.model.ports import Feed
from gputop_tests.model.project import project_folder
from gputop_tests.model.settings import Settings
from gputop_tests.recording import home
from gputop_tests.recording.writer import default_folder
from gputop_tests.remote import wire
from gputop_tests.remote.connection import Route
from gputop_tests.remote.host import Host, Terminal
from gputop_tests.remote.mirror import Mirror
from gputop_tests.remote.runs import Outlets

# How long the first screen of a fleet waits for its slower hosts, one of which may need a prompt.
_FLEET_PATIENCE_S = 2.0
_CLOSE_WITHIN_S = 8.0
_KEEP_ENDED = 20


def main(settings: Settings, pid: int | None, prefixes: Sequence[str], sudo: bool, watch_all: bool) -> int:
    routes = [Route.ssh(host, settings.ssh_config) for host in settings.ssh] + [*map(Route.through, prefixes)]
    routes = list(dict.fromkeys(routes))
    if pid is not None and len(routes) > 1:
        raise UserError("A PID belongs to one host. Give one --ssh or --exec, or leave the PID out.")
    with kept_fresh(settings.metrics_file, warn):
        return _Fleet(settings, routes, pid, sudo, watch_all).watch()


class _Fleet:
    def __init__(self, settings: Settings, routes: list[Route], pid: int | None, sudo: bool, stays: bool) -> None:
        self._settings = settings
        self._stays = stays
        self._with_tui = not settings.headless
        self._was_shown = False
        self._signal: int | None = None
        self._folders: set[Path] = set()
        self._greeted: set[Host] = set()
        self._naming = threading.Lock()
        self._recent: list[Mirror] = []
        self._terminal = Terminal()
        watch = wire.Orders.of(settings, pid, stays)
        self._hosts = [Host(route, watch, sudo, self._outlets(route.label), self._terminal) for route in routes]
        self._hosts[0].fails_quietly = len(routes) == 1 and not stays

    def watch(self) -> int:
        on_signals(self._on_signal)
        for host in self._hosts:
            host.start()
        try:
            self._show() if self._with_tui else self._wait(self._is_over)
        finally:
            self._close()
        if self._was_shown:
            for summary in filter(None, (closing_summary(mirror.state) for mirror in self._recent)):
                to_stderr(summary)
            return 0
        if self._signal:
            return 0 if self._stays else exit_codes.for_signal(self._signal)
        return exit_codes.FAILED if any(host.runs.saw_lasting_hang for host in self._hosts) else 0

    def _show(self) -> None:
        hosts = self._hosts
        say(f"connecting to {', '.join(host.label for host in hosts)}")
        # Textual loads while the hosts connect.
        from gputop_tests.tui import app  # noqa: F401

        enough_at = time.monotonic() + _FLEET_PATIENCE_S

        def is_ready() -> bool:
            may_go_on = len(hosts) > 1 or hosts[0].expected is not None
            is_time = all(host.is_settled for host in hosts) or (may_go_on and time.monotonic() > enough_at)
            return is_time and not any(host.wants_terminal for host in hosts) and self._terminal.take_if_idle()

        self._wait(is_ready)
        if not self._signal:
            self._was_shown = True
            tui.show(self._feeds)

    def _feeds(self) -> list[Feed]:
        self._raise_crash()
        return [feed for host in self._hosts for feed in host.runs.feeds]

    def _is_over(self) -> bool:
        hosts = self._hosts
        for host in hosts:
            if host.expected == 0 and host not in self._greeted:
                self._greeted.add(host)
                say(f"connected to {host.label}; waiting for a test run there")
        is_quiet = all(host.is_settled and not host.runs.live for host in hosts)
        return not self._stays and is_quiet and any(host.runs.found for host in hosts)

    def _wait(self, condition: Callable[[], bool]) -> None:
        while not self._signal:
            is_met = condition()
            self._raise_crash()
            if not self._stays and all(host.failure for host in self._hosts):
                raise UserError("\n".join(f"Cannot watch {host.label}: {host.failure}" for host in self._hosts))
            if is_met:
                return
            time.sleep(0.05 if self._with_tui else 0.2)

    def _raise_crash(self) -> None:
        for host in self._hosts:
            if host.crash:
                raise host.crash

    def _close(self) -> None:
        for host in self._hosts:
            host.leave()
        give_up_at = time.monotonic() + _CLOSE_WITHIN_S
        for host in self._hosts:
            host.join(0.5 if host.expected is None else max(give_up_at - time.monotonic(), 0))
        self._terminal.close()

    def _on_signal(self, number: int) -> None:
        self._signal = number
        if self._with_tui:
            tui.close()

    def _outlets(self, label: str) -> Outlets:
        settings = self._settings
        return Outlets(
            new_mirror=partial(self._new_mirror, label),
            console=None if self._with_tui else Console(settings, prefix=label),
            hook=partial(run_hook, settings.hang_hook, timeout_s=settings.hook_timeout) if settings.hang_hook else None,
        )

    def _new_mirror(self, label: str, start: ev.RunStart) -> Mirror:
        mirror = Mirror(self._new_folder(label, start.pid), self._settings.readonly)
        self._remember(mirror)
        if not self._with_tui:
            mirror.sinks.append(Console(self._settings, prefix=label))
        mirror.alerts += alerts.build(self._settings, mirror.warn)
        return mirror

    def _remember(self, mirror: Mirror) -> None:
        with self._naming:
            old = [each for each in self._recent if each.state.end][:-_KEEP_ENDED]
            self._recent = [*(each for each in self._recent if each not in old), mirror]
        for each in old:
            # A fleet sees thousands of runs, and only the recordings of those with an incident are worth its disk.
            if self._stays and not each.state.incidents and each.recorder.folder:
                home.remove(each.recorder.folder)

    def _new_folder(self, label: str, pid: int) -> Path:
        out, name = self._settings.out, f"{re.sub(r'[^A-Za-z0-9.]+', '-', label).strip('.-')[:40]}-{abs(pid)}"
        is_alone = len(self._hosts) == 1 and not self._stays and (self._hosts[0].expected or 0) <= 1
        with self._naming:
            if out:
                folder = out if is_alone and not self._folders else out / name
            else:
                usual = default_folder(project_folder())
                folder = usual.with_name(f"{usual.name}-{name}")
            while folder in self._folders or (folder != out and os.path.exists(folder)):
                folder = folder.with_name(f"{folder.name}+")
            self._folders.add(folder)
        return folder
