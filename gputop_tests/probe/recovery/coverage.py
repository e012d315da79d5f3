"""Keeps what coverage.py has measured in a process that may be killed.

coverage.py holds it in memory until the end, and saving its database takes far longer than a short test. So only the
new lines are logged after each test, and the process that writes the report adds those of the dead to its own.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, compress, count, repeat
from operator import getitem, ne
from typing import Any

from ..channel import Channel, PrivateFile

_LOG = "coverage-"
_GROUP = 32


def current_collector() -> Any:
    with contextlib.suppress(AttributeError, KeyError):
        return sys.modules["coverage"].Coverage.current()._collector
    return None


class Log:
    def __init__(self, channel: Channel, session: int, collector: Any) -> None:
        self._collector, self._form = collector, _form(collector)
        self._file = PrivateFile(channel.path(f"{_LOG}{session}-{channel.key}"), os.O_CREAT)
        self._files: list[str] = []
        self._lines: list[set[Any]] = []
        # How many lines each file had, in groups. Comparing each file by itself would cost too much.
        self._sizes: list[Sequence[int]] = []
        self._groups: list[slice] = []
        self._logged: dict[str, set[Any]] = defaultdict(set)

    def save(self) -> None:
        data, old = self._collector.data, self._sizes
        if len(data) != len(self._files):
            # Other threads add to the data meanwhile, but not during one call into C.
            now = data.copy()
            self._files, self._lines = list(now), list(now.values())
            self._groups = [slice(at, at + _GROUP) for at in range(0, len(now), _GROUP)]
            old += [[]] * (len(self._groups) - len(old))
        self._sizes = sizes = list(map(getitem, repeat(list(map(len, self._lines))), self._groups))
        news = []
        for group in compress(count(), map(ne, sizes, old)):
            for at in compress(count(group * _GROUP), map(ne, sizes[group], chain(old[group], repeat(0)))):
                file = self._files[at]
                new = data[file] - self._logged[file]
                self._logged[file] |= new
                news.append((file, list(new), self._collector.file_tracers.get(file)))
        if news:
            self._file.append(marshal.dumps((self._form, news), 2))


def restore(channel: Channel, session: int) -> None:
    """Add all that the session's processes have logged to this one's measurement."""
    collector = current_collector()
    for name in os.listdir(channel.folder) if collector else ():
        if name.startswith(f"{_LOG}{session}-"):
            # The last record may have been cut short.
            with contextlib.suppress(Exception), open(channel.path(name), "rb") as log:
                while True:
                    form, news = marshal.load(log)
                    for file, lines, tracer in news if form == _form(collector) else ():
                        collector.data.setdefault(file, set()).update(lines)
                        if tracer:
                            collector.file_tracers[file] = tracer


def adopt_data_file(began: float) -> None:
    """In a fork of ``coverage run``: go on with its data file, which coverage.py would erase in a new process."""
    with contextlib.suppress(Exception):
        data = current_collector().covdata
        data._pid = os.getpid()
        # The first is so under --append, and the second once a process with dynamic contexts has been replaced.
        if data._have_used or os.path.getmtime(data._filename) >= began:
            data._reset()
            data.read()


def _form(collector: Any) -> tuple[bool, bool]:
    """Whether the data holds branches, and whether each is packed into one number."""
    return bool(collector.branch), bool(getattr(getattr(collector, "core", collector), "packed_arcs", False))
