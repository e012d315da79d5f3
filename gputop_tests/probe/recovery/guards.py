"""Keeps pytest from running what must not run after a kill."""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from .. import protocol
from ..channel import Channel
from ..hooks import first, outermost, unseen

__tracebackhide__ = True
_TRIES = 2


class Stop:
    """--max-hangs: once the monitor says so, pytest starts no further test, and gives its report."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._session: pytest.Session | None = None

    def pytest_plugin_registered(self, plugin: object) -> None:
        if isinstance(plugin, pytest.Session):
            self._session = plugin

    @first
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self.pytest_runtest_logfinish()
        if session.shouldfail:
            raise session.Failed(session.shouldfail)

    def pytest_runtest_logfinish(self) -> None:
        if self._session and (note := self._channel.note(protocol.STOP)):
            self._session.shouldfail = note["reason"]


class Uncollectable:
    """After a kill during collection, reports that file as an error instead of importing it again."""

    def __init__(self, reports: dict[str, str]) -> None:
        self._reports = reports

    def pytest_configure(self, config: pytest.Config) -> None:
        config.option.continue_on_collection_errors = True

    @first
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        report = self._reports.get(collector.nodeid)
        return None if report is None else pytest.CollectReport(collector.nodeid, "failed", report, [])


class SharedFixtures:
    """Says when a fixture that tests share is being set up, and gives up on one that has been stuck twice."""

    def __init__(self, channel: Channel, session: int) -> None:
        self._channel = channel
        self._session = session
        self.current: str | None = None
        self._unshared: set[object] = set()

    @outermost
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        if fixturedef in self._unshared or self._is_unshared(fixturedef):
            try:
                return (yield)
            except BaseException:
                # A `with` would cost every test.
                unseen.__exit__(*sys.exc_info())
                raise
        # Each module's or parameter's copy may load something else, so each has tries of its own.
        name = f"{fixturedef.baseid}:{fixturedef.argname}[{request.param_index}] for {request.node.nodeid}"
        notes = [note for note in self._channel.ended_in(self._session) if note["fixture"] == name]
        function, outer, self.current = fixturedef.func, self.current, name

        def give_up(*_: object, **__: object) -> NoReturn:
            earliest = min(notes, key=lambda note: note["time"])
            test = earliest["test"] or earliest.get("stuck")
            message = f"Fixture '{fixturedef.argname}' never finished its setup in {len(notes)} tries, so gputop-tests"
            pytest.fail(f"{message} did not try it again. See the failure of {test}.", pytrace=False)

        if len(notes) >= _TRIES:
            # Raised from the fixture's function, the error is cached for the fixture's other tests like any other.
            fixturedef.func = give_up
        self._channel.send("fixture", name)
        try:
            with unseen:
                return (yield)
        finally:
            if fixturedef.func is give_up:
                fixturedef.func = function
            self.current = outer
            self._channel.send("fixture", outer)

    def _is_unshared(self, fixturedef: Any) -> bool:
        # A parameter that is given a scope becomes a fixture too, and cannot hang.
        if fixturedef.scope == "function" or fixturedef.func.__name__ == "get_direct_param_fixture_func":
            self._unshared.add(fixturedef)
        return fixturedef in self._unshared
