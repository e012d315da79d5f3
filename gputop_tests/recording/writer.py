"""Writes a recording. A disk that fails costs one warning and never the run."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import tempfile
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gputop_tests.model import codec
from gputop_tests.model import events as ev
from gputop_tests.model.files import replacing
from gputop_tests.model.state import RunState
from gputop_tests.recording import home, layout
from gputop_tests.recording.masking import Secrets

MAX_OUTPUT_FILE_BYTES = 4 * 1024 * 1024
# Samples are kept densely at first, so that a short run replays smoothly, then thinly, so that a long one stays small.
DENSE_FOR_S, DENSE_EVERY_S, THIN_EVERY_S = 120.0, 0.9, 10.0
# A sample has a row for each worker, so a crowd's samples are further apart, up to a limit.
_EVERY_S_PER_WORKER, _LONGEST_EVERY_S = 0.1, 20.0
_TEST_EVENTS = (ev.TestStart, ev.TestEnd)
_MAX_CAPTURED_CHARACTERS, _MAX_CAPTURED_PIECES = 128 * 1024, 256


def default_folder(project: Path) -> Path:
    return home.for_visitor(project) / new_name(os.getpid())


def new_name(pid: int) -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{pid}"


def open_private(path: Path, flags: int = os.O_APPEND) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | flags, 0o600)


class Recorder:
    """The sink that writes the recording.

    ``folder`` is None when nothing can be written. Events arrive masked, and whole files are masked here.
    """

    def __init__(self, folder: Path | None, warn: Callable[[str], None], secrets: Secrets | None = None) -> None:
        self.secrets = secrets or Secrets()
        # The last of what each worker's running test has printed. The runner hides that if the test passes, so it is
        # written only for a test that hangs, crashes or is ended.
        self.captured: dict[str, deque[ev.Output]] = {}
        self._warn = warn
        self._warned = False
        self._files: dict[str, int] = {}
        self._pending: dict[str, list[bytes]] = {}
        self._torn: set[str] = set()
        self._output_bytes = 0
        self._evidence_count = 0
        self._sampled_at = 0.0
        self._statuses: list[str] = []
        self._stacked_at: dict[str, float] = {}
        self.folder = folder and folder.absolute()
        if self.folder is None:
            return
        try:
            _prepare(self.folder)
            self._files[layout.EVENTS] = open_private(self.folder / layout.EVENTS, os.O_EXCL)
        except OSError as error:
            self._fail(error)
            self.folder = None

    def handle(self, event: ev.Event, state: RunState) -> None:
        # Tests end by the thousand, so their events wait for the flush that ends each batch.
        if isinstance(event, _TEST_EVENTS):
            self._pending.setdefault(layout.EVENTS, []).append(codec.encode(event))
            if pieces := self.captured.get(event.worker):
                # The next test's first words can be read before we hear of this boundary.
                self.captured[event.worker] = deque((each for each in pieces if each.time > event.time), pieces.maxlen)
            return
        match event:
            case ev.Output(worker=str(worker)):
                pieces = self.captured.setdefault(worker, deque(maxlen=_MAX_CAPTURED_PIECES))
                pieces.append(event)
                while len(pieces) > 1 and sum(len(each.text) for each in pieces) > _MAX_CAPTURED_CHARACTERS:
                    pieces.popleft()
                return
            case ev.Hang() | ev.Kill() | ev.Crash() if event.worker in self.captured:
                # Readers expect a file's events in order of time.
                restamped = (replace(each, time=event.time) for each in self.captured.pop(event.worker))
                self._pending[layout.OUTPUT] = list(map(codec.encode, restamped))
            case ev.WorkerEnd():
                self.captured.pop(event.worker, None)
        name = layout.OUTPUT if isinstance(event, ev.Output) else layout.EVENTS
        if isinstance(event, ev.Sample | ev.Stack):
            if not self._keeps(event, state):
                return
            name = layout.SAMPLES
        if not isinstance(event, ev.Link):
            self._pending.setdefault(name, []).append(codec.encode(event))
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, {}
        for name, lines in pending.items():
            try:
                self._append(name, b"".join(lines))
            except OSError as error:
                self._fail(error)

    def evidence_name(self, worker: str, label: str) -> str:
        self._evidence_count += 1
        return f"{layout.EVIDENCE}/{self._evidence_count:03}-{re.sub(r'[^A-Za-z0-9-]', '_', worker)[:40]}-{label}.txt"

    def save(self, name: str, text: str) -> str | None:
        """Write or replace a whole file. Returns ``name``, or None when it could not be written."""
        return self.save_masked(name, self.secrets.mask(text))

    def save_masked(self, name: str, text: str) -> str | None:
        """As ``save``, for a text that has been masked already."""
        if self.folder is None:
            return None
        try:
            path = self.folder / name
            path.parent.mkdir(mode=0o700, exist_ok=True)
            if path.is_symlink():
                raise FileExistsError(errno.EEXIST, f"{name} is a link")
            with replacing(path, 0o600) as file:
                file.write(text)
        except OSError as error:
            self._fail(error)
            return None
        return name

    def close(self) -> None:
        self.flush()
        while self._files:
            os.close(self._files.popitem()[1])

    def _keeps(self, event: ev.Sample | ev.Stack, state: RunState) -> bool:
        is_young = state.start is None or event.time - state.start.time < DENSE_FOR_S
        if isinstance(event, ev.Stack):
            # Stacks are large, so all the workers share one allowance.
            every_s = DENSE_EVERY_S if is_young else THIN_EVERY_S * max(1, len(state.workers) / 2)
            if 0 <= event.time - self._stacked_at.get(event.worker, 0.0) < every_s:
                return False
            self._stacked_at = {name: at for name, at in self._stacked_at.items() if name in state.workers}
            self._stacked_at[event.worker] = event.time
            return True
        statuses = [each.status for each in event.workers if each.status not in ("working", "waiting", "idle")]
        for_crowd_s = min(_EVERY_S_PER_WORKER * len(state.workers), _LONGEST_EVERY_S)
        every_s = max(DENSE_EVERY_S if is_young else THIN_EVERY_S, for_crowd_s)
        if statuses == self._statuses and 0 <= event.time - self._sampled_at < every_s:
            return False
        self._sampled_at, self._statuses = event.time, statuses
        return True

    def _append(self, name: str, data: bytes) -> None:
        if self.folder is None:
            return
        if name == layout.OUTPUT:
            if self._output_bytes > MAX_OUTPUT_FILE_BYTES:
                self._output_bytes = 0
                (self.folder / name).replace(self.folder / layout.OLDER_OUTPUT)
                os.close(self._files.pop(name))
            self._output_bytes += len(data)
        if name not in self._files:
            self._files[name] = open_private(self.folder / name, os.O_EXCL)
        # After a short write, start a new line, so that only the torn event is lost.
        view = memoryview(b"\n" + data if name in self._torn else data)
        while view:
            view = view[os.write(self._files[name], view) :]
            self._torn.add(name)
        self._torn.discard(name)

    def _fail(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            self._warn(
                f"Cannot write the recording in {self.folder}: {error.strerror}. "
                "Free some space or choose another folder with --out. The run and its alerts continue."
            )


def _prepare(folder: Path) -> None:
    if folder.parent.name == layout.HOME:
        home.prepare(folder.parent)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if taken := layout.in_the_way(folder):
        raise FileExistsError(errno.EEXIST, f"its {taken.name} is not part of a recording")
    if files := layout.own_files(folder):
        # An earlier recording is set aside, never overwritten.
        earlier = Path(tempfile.mkdtemp(prefix=layout.EARLIER, dir=folder))
        for path in files:
            moved = earlier / path.relative_to(folder)
            moved.parent.mkdir(mode=0o700, exist_ok=True)
            path.rename(moved)
        with contextlib.suppress(OSError):
            (folder / layout.EVIDENCE).rmdir()
