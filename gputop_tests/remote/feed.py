"""A remote run, or a host that has none yet, as the TUI sees it."""

from __future__ import annotations

from collections.abc import Callable

from gputop_tests.engine.local_feed import LocalFeed
from gputop_tests.model.ports import Command


class RemoteFeed(LocalFeed):
    """A feed that stands for its host until a run takes it over, so that a screen which is open stays useful."""

    def __init__(self, label: str) -> None:
        super().__init__(label, lambda _command: None)
        self.can_act = False

    def lead_to(self, send: Callable[[Command], None]) -> None:
        self._send = send
