"""The monitor's end of one helper: start it, restart it, and keep its latest reports. Nothing here blocks."""

from __future__ import annotations

import contextlib
import os
import subprocess
from typing import cast

from gputop_tests.sources.gpus.readings import Interest, Inventory, Report, pack, unpack
from gputop_tests.sources.proc import own_code

_MAX_RESTART_DELAY_S = 60.0
_EXIT_WAIT_S = 0.2


class Channel:
    """The connection to one helper. All times are on the caller's clock."""

    def __init__(self, backend: str, sysfs: str, interval_s: float, now: float) -> None:
        self.backend = backend
        self.inventory: Inventory | None = None
        self.started_at = self.listed_at = now
        # By topic, the latest report and when it came.
        self.reports: dict[str, tuple[Report, float]] = {}
        self.crashes = 0
        # The running helper, and any that were killed and have yet to die.
        self.living: list[subprocess.Popen[bytes]] = []
        self._arguments = [backend, sysfs, str(interval_s)]
        self._process: subprocess.Popen[bytes] | None = None
        self._restart_at: float | None = None
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._interest: Interest | None = {}
        self._start(now)

    @property
    def complete(self) -> bool:
        return self.inventory is not None and len(self.reports) >= self.inventory.topics

    def receive(self, now: float) -> None:
        self.living = [process for process in self.living if process.poll() is None]
        if self._restart_at is not None and now >= self._restart_at:
            self._start(now)
        if not self._process or not self._process.stdout:
            return
        closed = False
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._process.stdout.fileno(), 65536):
                self._incoming += data
            closed = True
        for message in unpack(self._incoming):
            if isinstance(message, Inventory):
                self._take_inventory(message, now)
            else:
                topic, report = cast(tuple[str, Report], message)
                self.reports[topic] = report, now
                if report.devices and self.inventory:
                    self._take_inventory(self.inventory._replace(devices=report.devices), now)
        if closed:
            self._stop()
            if self.inventory is None or self.inventory.topics:
                self._plan_restart(now)

    def tell(self, interest: Interest | None) -> None:
        """Say which processes matter. None pauses the helper until it is told again."""
        if not self._process or not self._process.stdin:
            return
        if not self._outgoing and interest != self._interest:
            self._interest = interest
            self._outgoing += pack(interest)
        if self._outgoing:
            with contextlib.suppress(OSError):
                del self._outgoing[: os.write(self._process.stdin.fileno(), self._outgoing)]

    def close(self) -> None:
        self._restart_at = None
        self._stop()
        for process in self.living:
            # A helper that is stuck in the driver outlives SIGKILL.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_WAIT_S)

    def _take_inventory(self, inventory: Inventory, now: float) -> None:
        if self.inventory is None:
            self.inventory, self.listed_at = inventory, now
            return
        # After a restart, a device that has gone stays listed, and shows as not responding.
        found = {device.key: device for device in (*self.inventory.devices, *inventory.devices)}
        self.inventory = inventory._replace(
            devices=tuple(found.values()), topics=max(inventory.topics, self.inventory.topics)
        )

    def _start(self, now: float) -> None:
        self._restart_at, self._interest = None, {}
        self._incoming.clear()
        self._outgoing.clear()
        try:
            self._process = subprocess.Popen(
                own_code.command("gputop_tests.sources.gpus.drivers.helper", *self._arguments),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                # Ctrl-C and Ctrl-Z are for the run.
                start_new_session=True,
            )
        except OSError:
            self._plan_restart(now)
            return
        self.living.append(self._process)
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            os.set_blocking(pipe.fileno(), False)

    def _plan_restart(self, now: float) -> None:
        self._restart_at = now + min(0.25 * 2 ** min(self.crashes, 10), _MAX_RESTART_DELAY_S)
        self.crashes += 1

    def _stop(self) -> None:
        if process := self._process:
            process.kill()
            for pipe in filter(None, (process.stdin, process.stdout)):
                pipe.close()
            self._process = None
