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
from itertools import chain, compress, count, repeat, starmap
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
    """``save`` runs after every test, under coverage.py's tracer, so it leaves each pass over the files to C."""

    def __init__(self, channel: Channel, session: int, collector: Any) -> None:
        self._data, self._tracer_of, self._form = collector.data, collector.file_tracers.get, _form(collector)
        self._append = PrivateFile(channel.path(f"{_LOG}{session}-{channel.key}"), os.O_CREAT).append
        self._logged: dict[str, set[Any]] = defaultdict(set)
        # Each file's set of lines, as the arguments of ``len``.
        self._lines: list[tuple[set[Any]]] = []
        # The files and how many lines each had, in groups. Comparing each file by itself would cost too much.
        self._groups: list[slice] = []
        self._files: list[list[str]] = []
        self._sizes: list[Sequence[int]] = []

    def save(self) -> None:
        data, logged, news = self._data, self._logged, {}
        if len(data) != len(self._lines):
            self._regroup()
        old, self._sizes = self._sizes, list(map(getitem, repeat(list(starmap(len, self._lines))), self._groups))
        for group in compress(count(), map(ne, self._sizes, old)):
            for file in compress(self._files[group], map(ne, self._sizes[group], old[group])):
                new = news[file] = list(data[file] - logged[file])
                logged[file].update(new)
        if news:
            self._append(marshal.dumps((self._form, news, list(map(self._tracer_of, news))), 2))

    def _regroup(self) -> None:
        # Other threads add to the data meanwhile, but not during one call into C.
        now = self._data.copy()
        files, self._lines = list(now), list(zip(now.values()))
        sizes = [*chain.from_iterable(self._sizes), *repeat(0, len(files))][: len(files)]
        self._groups = [slice(at, at + _GROUP) for at in range(0, len(files), _GROUP)]
        self._files, self._sizes = [files[each] for each in self._groups], [sizes[each] for each in self._groups]


def restore(channel: Channel, session: int) -> None:
    """Add all that the session's processes have logged to this one's measurement."""
    collector = current_collector()
    for name in os.listdir(channel.folder) if collector else ():
        if name.startswith(f"{_LOG}{session}-"):
            # The last record may have been cut short.
            with contextlib.suppress(Exception), open(channel.path(name), "rb") as log:
                while True:
                    form, news, tracers = marshal.load(log)
                    for (file, lines), tracer in zip(news.items(), tracers) if form == _form(collector) else ():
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
