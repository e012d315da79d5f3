"""Finds logs as people download them: a file, a pipe, a zip file or a folder, in which GitHub repeats each step."""

from __future__ import annotations

import contextlib
import io
import os
import re
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from gputop_tests.commands.explain.reading import BLOCK_BYTES, ZIP_MAGIC, LogFile, Opener, Unreadable
from gputop_tests.model.errors import UserError
from gputop_tests.model.text import natural, size
from gputop_tests.recording import layout

# For all the logs of one input together. The longest real logs have a few hundred megabytes.
MAX_BYTES, MAX_LINES, MAX_FILES = 2 * 2**30, 50_000_000, 20_000
# A zip file within this many others is not opened.
_MAX_NESTING = 2
_KEPT_IN_MEMORY = 2**23
# GitHub has a file like "0_test.txt" for each job, and its steps once more as "test/3_Run pytest.txt".
_NUMBERED = re.compile(r"-?\d+_(.*)\.txt(?:\.gz)?")
_OF_A_JOB = ("1_Set up job.txt", "system.txt")

_Files = Iterator[tuple[PurePosixPath, Opener]]


class _Copy(tempfile.SpooledTemporaryFile[bytes]):
    def seekable(self) -> bool:
        """zipfile asks this, and Python 3.10's class has no answer."""
        return True


class LogFiles(contextlib.ExitStack):
    """The logs can be read until this is closed."""

    def __init__(self, path: str | None) -> None:
        super().__init__()
        self._path, self._name = path, "Standard input" if path is None else path
        self._bytes = self._lines = self._files = 0
        # Why some files of a folder or zip file were passed over.
        self.passed_over: list[str] = []

    def find(self) -> list[LogFile]:
        """At least one log. All are measured first, so that too much is refused at once."""
        try:
            logs = self._jobs(self._input())
        except OSError as error:
            raise UserError(f"{self._name} cannot be read: {error.strerror or error}.") from None
        readable = []
        for log in logs:
            try:
                for amounts in log.measure():
                    self._spend(*amounts)
                readable.append(log)
            except Unreadable as error:
                self.passed_over.append(str(error))
        if not readable:
            raise UserError(self.passed_over[0] if self.passed_over else f"{self._name} holds no log.")
        return readable

    def _input(self) -> _Files:
        if self._path is not None and os.path.isdir(self._path):
            return self._folder(Path(self._path))
        stream: IO[bytes] = self.enter_context(
            open(0 if self._path is None else self._path, "rb", closefd=self._path is not None)  # noqa: SIM115
        )
        stream = stream if stream.seekable() else self._copy(stream)
        return self._file(PurePosixPath(self._name), partial(_rewound, stream), 0)

    def _folder(self, top: Path) -> _Files:
        for parent, folders, files in os.walk(top, onerror=lambda error: self.passed_over.append(f"{error}.")):
            folders[:] = sorted(each for each in folders if not each.startswith(".") and layout.EVENTS not in files)
            if layout.EVENTS in files:
                self.passed_over.append(f"{parent} is a recording, not a log: give it to gputop-tests report.")
                continue
            for path in filter(Path.is_file, (Path(parent, each) for each in files if not each.startswith("."))):
                yield from self._file(PurePosixPath(path), partial(io.FileIO, path), 0)

    def _file(self, name: PurePosixPath, opener: Opener, nesting: int) -> _Files:
        """The file itself, or its members if it is a zip file."""
        self._spend(files=1)
        try:
            with opener() as stream:
                is_zip = stream.read(4) == ZIP_MAGIC and nesting < _MAX_NESTING
            if not is_zip:
                yield name, opener
                return
            stream = self.enter_context(opener())
            archive = self.enter_context(zipfile.ZipFile(self._copy(stream) if nesting else stream))
        except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            self.passed_over.append(f"{name} is damaged or cannot be read ({error}). Download it again.")
            return
        for member in archive.infolist():
            # Some Windows tools write backslashes, and macOS adds a hidden file beside each that it packs.
            path = name / member.filename.replace("\\", "/").lstrip("/")
            if not member.is_dir() and not path.name.startswith("."):
                yield from self._file(path, partial(archive.open, member), nesting + 1)

    def _jobs(self, files: _Files) -> list[LogFile]:
        """A log for each job. Its steps' files are joined, unless another file holds them all."""
        found = dict(sorted(files, key=lambda each: natural(str(each[0]))))
        whole = {(path.parent, _letters(job[1])) for path in found if (job := _NUMBERED.fullmatch(path.name))}
        logs: dict[PurePosixPath, list[Opener]] = defaultdict(list)
        for path, opener in found.items():
            is_step, folder = _NUMBERED.fullmatch(path.name), path.parent
            if (is_step or path.name in _OF_A_JOB) and (folder.parent, _letters(folder.name)) in whole:
                continue
            logs[folder if is_step and any(folder / each in found for each in _OF_A_JOB) else path].append(opener)
        return [LogFile(str(path), *parts) for path, parts in logs.items()]

    def _copy(self, stream: IO[bytes]) -> IO[bytes]:
        copy = self.enter_context(_Copy(_KEPT_IN_MEMORY))
        spent = self._bytes, self._lines
        while data := stream.read(BLOCK_BYTES):
            self._spend(len(data), data.count(b"\n"))
            copy.write(data)
        # A pipe's bytes are counted again as a log. A zip file's stay counted, since many may be copied.
        if not stream.seekable():
            self._bytes, self._lines = spent
        return copy

    def _spend(self, length: int = 0, lines: int = 0, files: int = 0) -> None:
        self._bytes, self._lines, self._files = self._bytes + length, self._lines + lines, self._files + files
        if self._bytes > MAX_BYTES or self._lines > MAX_LINES or self._files > MAX_FILES:
            raise UserError(
                f"{self._name} is past the limit of {size(MAX_BYTES)}, {MAX_LINES:,} lines or {MAX_FILES:,} files "
                "when unpacked. Give one job's log, or its end: tail -n 1000000 LOG | gputop-tests explain -"
            )


def _rewound(stream: IO[bytes]) -> contextlib.nullcontext[IO[bytes]]:
    stream.seek(0)
    return contextlib.nullcontext(stream)


def _letters(name: str) -> str:
    """GitHub drops or replaces a job's punctuation differently in the names of its file and its folder."""
    return re.sub(r"[\W_]", "", name)
