"""pytest as one rank of a job. A rank is never resumed alone: its launcher starts a fresh group."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Generator
from typing import Any

import pytest

from . import protocol
from .channel import Channel
from .hooks import first, outermost, unseen


class RankPlugin:
    def __init__(self, channel: Channel, rank: int) -> None:
        self._channel = channel
        # The tests that earlier groups have dealt with.
        self._done: list[str] = (channel.note(protocol.DONE) or {}).get(str(rank), [])

    @outermost
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, Any, Any]:
        with unseen:
            result = yield
        done = set(self._done)
        dropped = [item for item in items if item.nodeid in done]
        if len(dropped) != len(self._done):
            # The tests' ids have changed. Their order must be the same for ranks to work together, so go by position.
            dropped = items[: len(self._done)]
        if dropped:
            gone = set(dropped)
            items[:] = [item for item in items if item not in gone]
            config.hook.pytest_deselected(items=dropped)
        return result

    @first
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        path = self._channel.path(f"{protocol.TESTS}{self._channel.key}")
        with contextlib.suppress(OSError), open(path, "w") as file:
            json.dump([item.nodeid for item in session.items], file)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # The launcher would take "no tests collected" for a failure, and end the ranks that still have tests.
        if self._done and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
