"""What the far side is sent: our code and its libraries, each as an archive with a name that tells its version."""

from __future__ import annotations

import hashlib
import io
import re
import threading
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata, util
from pathlib import Path

import gputop_tests
from gputop_tests.model.errors import UserError
from gputop_tests.remote import wheels
from gputop_tests.remote.wheels import Platform
from gputop_tests.sources.stacks import tools

# The pure-Python libraries that the engine can do without: each module's name, and its distribution's.
_OPTIONAL = {"pynvml": "nvidia-ml-py", "watchdog": "watchdog"}
_OLDEST_PY_SPY = (0, 4, 4)
_NEAR_ONLY = ("tui", "widgets")
# Hosts connect side by side, and most need the same parts.
_packing = threading.Lock()


@dataclass(frozen=True)
class Part:
    name: str
    contents: Callable[[], Mapping[str, bytes]]

    def archive(self) -> bytes:
        with _packing:
            return _zipped(self)


def for_platform(platform: Platform, warn: Callable[[str], None]) -> list[Part]:
    parts = [_sources("gputop_tests"), _psutil(platform)]
    parts += [_sources(module) for module, library in _OPTIONAL.items() if _suits_python(library, platform)]
    try:
        parts.append(_py_spy(platform.for_static_programs()))
    except UserError as error:
        warn(f"{error} Watching goes on, with stacks only if py-spy is installed there.")
    return parts


@cache
def _sources(module: str) -> Part:
    """A module's Python files, which suit any platform."""
    files = {
        name: path.read_bytes()
        for name, path in _files(module).items()
        if name.endswith(".py") and not name.startswith(tuple(f"gputop_tests/{each}/" for each in _NEAR_ONLY))
    }
    digest = hashlib.sha256()
    for name, content in files.items():
        digest.update(b"%s %d %s" % (name.encode(), len(content), content))
    version = f"-{gputop_tests.__version__}" if module == "gputop_tests" else ""
    return Part(f"{module}{version}-{digest.hexdigest()[:16]}", lambda: files)


@cache
def _psutil(platform: Platform) -> Part:
    version, tag = _installed("psutil", platform)
    if tag:
        return Part(f"psutil-{version}-{tag}", partial(_read, _files("psutil")))
    wheel = wheels.fetch("psutil", version, platform)
    return Part(wheel.stem, lambda: {name: data for name, data in wheels.read(wheel) if name.startswith("psutil/")})


@cache
def _py_spy(platform: Platform) -> Part:
    version, tag = _installed("py-spy", platform)
    # A copy from the system's packages may be too old to read today's Pythons.
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST_PY_SPY:
        version, tag = ".".join(map(str, _OLDEST_PY_SPY)), None
    if tag and (program := tools.find("py-spy")):
        return Part(f"py_spy-{version}-{tag}", partial(_read, {"py-spy": Path(program)}))
    wheel = wheels.fetch("py-spy", version, platform)
    return Part(wheel.stem, lambda: {Path(name).name: data for name, data in wheels.read(wheel) if "/scripts/" in name})


def _installed(library: str, platform: Platform) -> tuple[str, str | None]:
    """Return the library's installed version, and its wheel tag if this build also works on ``platform``."""
    try:
        found = metadata.distribution(library)
    except metadata.PackageNotFoundError:
        raise UserError(f"{library} is not installed beside gputop-tests, so it cannot be sent.") from None
    tags = [line[4:].strip() for line in (found.read_text("WHEEL") or "").splitlines() if line.startswith("Tag:")]
    # A system's own package has no tags.
    if not tags and platform == Platform.here():
        return found.version, f"{platform.abi}-{platform.tags()[0]}"
    return found.version, next(filter(platform.accepts, tags), None)


def _suits_python(library: str, platform: Platform) -> bool:
    try:
        needs = "".join(metadata.metadata(library).get_all("Requires-Python") or ())
    except metadata.PackageNotFoundError:
        return False
    oldest = re.search(r">=\s*3\.(\d+)", needs)
    return not oldest or int(oldest[1]) <= platform.python_minor


def _files(module: str) -> dict[str, Path]:
    spec = util.find_spec(module)
    assert spec and spec.origin
    origin = Path(spec.origin)
    if not spec.submodule_search_locations:
        return {origin.name: origin}
    paths = sorted(path for path in origin.parent.rglob("*") if path.suffix in (".py", ".so"))
    return {str(path.relative_to(origin.parent.parent)): path for path in paths}


def _read(files: Mapping[str, Path]) -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in files.items()}


@cache
def _zipped(part: Part) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file, content in part.contents().items():
            archive.writestr(file, content)
    return buffer.getvalue()
