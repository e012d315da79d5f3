"""Fetches another platform's build of a library, on this side, with the user's own pip and its settings."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from importlib import util
from pathlib import Path

from gputop_tests.model.errors import UserError
from gputop_tests.model.text import one_line
from gputop_tests.remote import loader
from gputop_tests.remote.platforms import Platform

TIMEOUT_S = 180


def fetch(library: str, version: str, platform: Platform) -> Path:
    """Return the path of the library's wheel for ``platform``, downloading it unless it is in the cache."""
    try:
        folder = Path(loader.private_folder(), f"wheel-{library}-{version}-{platform.abi}-{platform.tags()[0]}")
        folder.mkdir(exist_ok=True)
        folder.touch()
        if not any(folder.glob("*.whl")):
            with tempfile.TemporaryDirectory(dir=folder) as draft:
                _download(f"{library}=={version}", platform, draft)
                for wheel in Path(draft).glob("*.whl"):
                    wheel.replace(folder / wheel.name)
        return min(folder.glob("*.whl"))
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot fetch {library} {version} for {platform}: {one_line(str(error), 300).rstrip('.')}. "
            "This machine needs pip and a package index for that, once."
        ) from None


def read(wheel: Path) -> Iterator[tuple[str, bytes]]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            yield from ((entry.filename, archive.read(entry)) for entry in archive.infolist() if not entry.is_dir())
    except zipfile.BadZipFile:
        raise UserError(f"{wheel} is damaged. Remove it, and it will be fetched again.") from None


def _download(requirement: str, platform: Platform, folder: str) -> None:
    command = [*_pip(), "download", "--quiet", "--no-input", "--disable-pip-version-check", "--no-deps"]
    command += ["--only-binary=:all:", f"--dest={folder}", f"--python-version=3.{platform.python_minor}"]
    command += ["--implementation=cp", f"--abi={platform.abi}", *(f"--platform={tag}" for tag in platform.tags())]
    try:
        done = subprocess.run(
            [*command, requirement],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=folder,
            env={**os.environ, "PIP_REQUIRE_VIRTUALENV": "0"},
            timeout=TIMEOUT_S,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"pip did not finish within {TIMEOUT_S} s") from None
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("ERROR: "))


def _pip() -> list[str]:
    """Return a command that runs pip. The environments that uv makes have no pip of their own."""
    if util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if program := shutil.which("pip3") or shutil.which("pip"):
        return [program]
    if program := shutil.which("uv"):
        return [program, "tool", "run", "pip"]
    raise OSError("neither pip nor uv is installed")
