"""How the engine meets the things that show a run or act on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gputop_tests.model.events import Event
from gputop_tests.model.state import RunState


@dataclass(frozen=True, slots=True)
class Command:
    """A person's request to the engine."""

    # dump or kill (a worker); focus (sample this worker's stack and output more often);
    # interrupt (Ctrl-C for the run); input (type ``text`` into the run's terminal, for a debugger prompt).
    action: str
    worker: str = ""
    # The test that the person saw. A kill is refused once the worker has moved on from it.
    test: str | None = None
    text: str = ""


class Sink(Protocol):
    """Receives every event, on the engine's thread, after the state has taken it in. It must not block."""

    def handle(self, event: Event, state: RunState) -> None: ...

    def close(self) -> None:
        """Finish pending work, within a second or two."""


class Feed(Protocol):
    """One run as a viewer sees it: in this process, through its owner, on another host or from a recording."""

    @property
    def label(self) -> str: ...

    @property
    def can_act(self) -> bool:
        """Whether ``send`` reaches an engine. ``RunStart.readonly`` still rules out a kill."""

    def poll(self) -> Sequence[Event]:
        """The events since the last call, from the start of the run. It never blocks."""

    def send(self, command: Command) -> None: ...

    def close(self) -> None: ...
