"""The past events that are sent to a viewer when it joins a run."""

from __future__ import annotations

import contextlib
import heapq
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from gputop_tests.engine.journal import Journal
from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.state import RunState
from gputop_tests.recording import layout

_TIME = re.compile(rb'"time":(\d+(?:\.\d+)?)')


def story_so_far(journal: Journal, with_samples: bool) -> Iterator[bytes]:
    """Return the run's events so far, as encoded lines.

    Call this on the engine's thread, which fixes where the lines end. Any thread may then iterate over them.
    """
    state, folder = journal.state, journal.recorder.folder
    journal.recorder.flush()
    files = {}
    names = (layout.EVENTS, layout.SAMPLES, layout.OUTPUT) if with_samples else (layout.EVENTS,)
    if folder and not any(notice.kind == "recording" for notice in state.notices):
        for name in names:
            with contextlib.suppress(OSError):
                file = open(folder / name, "rb")  # noqa: SIM115
                files[name] = _lines(file, os.fstat(file.fileno()).st_size)
    if layout.EVENTS not in files:
        return map(codec.encode, _present(state))
    return heapq.merge(*files.values(), key=lambda line: float(found[1]) if (found := _TIME.search(line)) else 0.0)


def _lines(file: BinaryIO, size: int) -> Iterator[bytes]:
    with file:
        while size > 0 and (line := file.readline(size)).endswith(b"\n"):
            size -= len(line)
            yield line


def _present(state: RunState) -> list[ev.Event]:
    """Return events that describe the current state, for when there is no recording to take the past from."""
    events: list[ev.Event | None] = [state.start, *state.notices]
    for worker in (each for each in state.workers.values() if not each.ended):
        events += [worker.start, worker.running, worker.stack, worker.incident.event if worker.incident else None]
    return [event for event in events if event]
