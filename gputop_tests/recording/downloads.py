"""Finds recordings as people download them: at any depth in folders, zip files and tar files."""

from __future__ import annotations

import contextlib
import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from gputop_tests.model.errors import UserError
from gputop_tests.model.text import size
from gputop_tests.recording import home, layout
from gputop_tests.recording.reader import ALL_FILES, began_at

# A run of six hours records about 50 MB in 200,000 lines.
MAX_BYTES, MAX_LINES = 2**30, 10_000_000
MAX_MEMBERS, MAX_NESTED_ARCHIVES = 100_000, 3

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_OTHER_ARCHIVES = (".7z", ".rar", ".tar.zst", ".tzst", f"{layout.EVENTS}.gz", f"{layout.EVENTS}.zst")

# A member's name, its size, and how to open it if it is a file.
_Member = tuple[str, int, Callable[[], IO[bytes] | None]]


@dataclass(frozen=True)
class Found:
    """A folder with a recording or a history."""

    folder: Path
    # What to call it: its path, or its archive's path followed by its path in there.
    name: str


@dataclass(frozen=True)
class Flaw:
    path: str
    problem: str

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}"


class Downloads(contextlib.ExitStack):
    """What has been unpacked lasts until this is closed. ``flaws`` names all that was passed over."""

    def __init__(self) -> None:
        super().__init__()
        self.flaws: list[Flaw] = []
        self._visited: set[tuple[int, int]] = set()
        # The archives within an archive share its limits.
        self._bytes_left = self._members_left = 0

    def find(self, path: Path) -> list[Found]:
        """Every recording and history at or under ``path`` that an earlier call has not given."""
        if not os.path.exists(path):
            raise UserError(f"{path} is not a recording: it does not exist.")
        if path.name in (layout.EVENTS, home.HISTORY):
            return list(self._checked(Found(path.parent, str(path.parent))))
        return list((self._search if path.is_dir() else self._unpack)(path, str(path), 0))

    def recordings(self, path: Path) -> list[Found]:
        """The recording that ``path`` is, or else those under it, newest first. There is at least one."""
        self._visited.clear()
        known_flaws = len(self.flaws)
        found = self.find(path / layout.EVENTS if os.path.exists(path / layout.EVENTS) else path)
        found = [each for each in found if os.path.exists(each.folder / layout.EVENTS)]
        # Those inside another are earlier runs or trials.
        folders = {each.folder for each in found}
        found = [each for each in found if folders.isdisjoint(each.folder.parents)]
        if not found:
            reasons = "".join(f" {flaw}." for flaw in self.flaws[known_flaws:][:5])
            raise UserError(
                f"Cannot read a recording from {path}.{reasons}"
                if reasons
                else f"{path} is not a recording: it has no {layout.EVENTS}. "
                f"Give the folder that --out named, one under {layout.HOME}/, or an archive of one."
            )
        # Go by the first event's time, since the files of a downloaded artifact have the time of the download.
        return sorted(found, key=lambda each: began_at(each.folder))[::-1]

    def _search(self, top: Path, top_name: str, depth: int) -> Iterator[Found]:
        def refused(error: OSError) -> None:
            self.flaws.append(Flaw(str(error.filename), f"it cannot be read ({error.strerror})"))

        for parent, folders, files in os.walk(top, onerror=refused, followlinks=True):
            folder, status = Path(parent), os.stat(parent)
            if (status.st_dev, status.st_ino) in self._visited:
                folders.clear()
                continue
            self._visited.add((status.st_dev, status.st_ino))
            folders.sort()
            name = Path(top_name, folder.relative_to(top))
            if layout.EVENTS in files or home.HISTORY in files:
                yield from self._checked(Found(folder, str(name)))
            for file in sorted(each for each in files if each.lower().endswith(_ARCHIVES + _OTHER_ARCHIVES)):
                yield from self._unpack(folder / file, str(name / file), depth)

    def _checked(self, found: Found) -> Iterator[Found]:
        if excess := next(filter(None, (_excess(found.folder / name) for name in ALL_FILES)), None):
            self.flaws.append(Flaw(found.name, excess))
        else:
            yield found

    def _unpack(self, archive: Path, name: str, depth: int) -> Iterator[Found]:
        if depth == 0:
            self._bytes_left, self._members_left = MAX_BYTES, MAX_MEMBERS
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="gputop-")))
        try:
            if depth >= MAX_NESTED_ARCHIVES:
                raise UserError(f"it is past the limit of {MAX_NESTED_ARCHIVES} archives within each other")
            for member in _members(archive):
                self._extract(member, folder)
        # Each format and each decompressor has errors of its own.
        except Exception as error:
            shutil.rmtree(folder)
            why = getattr(error, "strerror", None) or str(error)
            self.flaws.append(Flaw(name, why if isinstance(error, UserError) else f"it cannot be unpacked ({why})"))
            return
        known_flaws = len(self.flaws)
        found = list(self._search(folder, name, depth + 1))
        if not found and len(self.flaws) == known_flaws:
            self.flaws.append(Flaw(name, f"it holds no {layout.EVENTS}"))
        yield from found

    def _extract(self, member: _Member, folder: Path) -> None:
        name, length, opener = member
        self._bytes_left -= length
        self._members_left -= 1
        if min(self._bytes_left, self._members_left) < 0:
            raise UserError(f"it unpacks past the limit of {size(MAX_BYTES)} or {MAX_MEMBERS:,} files")
        if _is_wanted(name) and (source := opener()):
            path = folder.joinpath(*_parts(name))
            path.parent.mkdir(parents=True, exist_ok=True)
            with source, path.open("wb") as file:
                shutil.copyfileobj(source, file, 2**20)


def _members(archive: Path) -> Iterator[_Member]:
    if archive.is_file() and zipfile.is_zipfile(archive) and not archive.name.lower().endswith(_ARCHIVES[1:]):
        with zipfile.ZipFile(archive) as zipped:
            # A zip's other files cost nothing to pass over. The largest goes first, so that a refusal comes at once.
            wanted = (each for each in zipped.infolist() if _is_wanted(each.filename))
            for each in sorted(wanted, key=lambda each: -each.file_size):
                yield each.filename, each.file_size, partial(zipped.open, each)
    elif archive.is_file() and tarfile.is_tarfile(archive):
        with tarfile.open(archive) as packed:
            for entry in packed:
                yield entry.name if entry.isfile() else "", entry.size, partial(packed.extractfile, entry)
    else:
        raise UserError("it is no folder, and no whole zip or tar file; if it is another kind of archive, unpack it")


def _parts(name: str) -> list[str]:
    """A member's path, kept inside the folder. Some Windows tools write backslashes."""
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def _is_wanted(name: str) -> bool:
    *_, parent, file = ["", "", *_parts(name)]
    # macOS adds a "._" file beside each file that it packs.
    if name.endswith(("/", "\\")) or file.startswith("._"):
        return False
    is_archive = file.lower().endswith(_ARCHIVES + _OTHER_ARCHIVES)
    return is_archive or file in (*ALL_FILES, home.HISTORY) or parent == layout.EVIDENCE


def _excess(path: Path) -> str | None:
    """The limit that a recording's file is past, if any."""
    with contextlib.suppress(OSError):
        length = path.stat().st_size
        if length > MAX_BYTES:
            return f"its {path.name} is past the limit of {size(MAX_BYTES)}"
        if length > MAX_LINES:
            with path.open("rb") as file:
                if sum(block.count(b"\n") for block in iter(partial(file.read, 2**20), b"")) > MAX_LINES:
                    return f"its {path.name} is past the limit of {MAX_LINES:,} lines"
    return None
