"""Looks for two versions of one GPU library, since which one a test loads then depends on its import order."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from itertools import combinations

from gputop_tests.commands.doctor.findings import Check, some_of
from gputop_tests.sources.gpus.sysfs import names_in, read_bytes

_LIBRARIES = {"libamdhip64": "HIP", "libhsa-runtime64": "the HSA runtime", "librccl": "RCCL", "libnccl": "NCCL"}
_FILE = re.compile(rf"({'|'.join(_LIBRARIES)})\.so((?:\.[0-9]+)*)(?:-\w+)?")
_MAX_CACHE_BYTES = 16 * 1024 * 1024
# A wheel's copy has no version in its name. By library: its folder, and the wheel that tells the version.
_WHEELS = {
    "libnccl": ("nvidia/nccl/lib", r"nvidia_nccl_cu\d+-(\d+\.\d+\.\d+).*\.dist-info"),
    "libamdhip64": ("torch/lib", r"torch-.*\+rocm(\d+\.\d+).*\.dist-info"),
}


def check_libraries(environment: Mapping[str, str], loader_cache: str = "/etc/ld.so.cache") -> Check:
    found: dict[str, dict[str, str]] = {}
    for library, version, path in (*_system_copies(environment, loader_cache), *_wheel_copies(environment)):
        found.setdefault(_LIBRARIES[library], {}).setdefault(version, os.path.dirname(path))
    conflicts = [
        f"{name} {' and '.join(f'{version} in {folder}' for version, folder in copies.items())}"
        for name, copies in found.items()
        if any(_differ(*pair) for pair in combinations(copies, 2))
    ]
    if conflicts:
        return Check(
            "warn",
            f"Different versions are in reach: {some_of(conflicts)}. A test may load the wrong one, or both. "
            "Remove one, or take its folder off LD_LIBRARY_PATH.",
        )
    listed = ", ".join(f"{name} {max(copies, key=len)}" for name, copies in found.items())
    return Check("ok", f"One version of each: {listed}." if found else "No HIP, RCCL or NCCL library found.")


def _differ(one: str, other: str) -> bool:
    """Whether two versions differ in a part that both have. 2 and 2.21.5 may be the same."""
    return any(a != b for a, b in zip(one.split("."), other.split("."), strict=False))


def _system_copies(environment: Mapping[str, str], loader_cache: str) -> Iterator[tuple[str, str, str]]:
    folders = environment.get("LD_LIBRARY_PATH", "").split(":")
    folders += [
        f"{environment[name]}/lib" for name in ("ROCM_PATH", "HIP_PATH", "CONDA_PREFIX") if environment.get(name)
    ]
    paths = re.split("[: ]", environment.get("LD_PRELOAD", ""))
    paths += [f"{folder}/{name}" for folder in filter(None, folders) for name in sorted(names_in(folder))]
    for path in (*paths, *_cached_paths(loader_cache)):
        if (named := _FILE.fullmatch(os.path.basename(path))) and os.path.exists(path):
            real = os.path.realpath(path)
            if (versioned := _FILE.fullmatch(os.path.basename(real))) and versioned[2]:
                yield named[1], versioned[2][1:], real


def _cached_paths(loader_cache: str) -> list[str]:
    try:
        strings = read_bytes(loader_cache, _MAX_CACHE_BYTES).split(b"\0")
    except OSError:
        return []
    return [os.fsdecode(string) for string in strings if string.startswith(b"/")]


def _wheel_copies(environment: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yield the copies that wheels installed in the tests' Python environment, which is not ours."""
    python = shutil.which("python3", path=environment.get("PATH", ""))
    prefix = environment.get("VIRTUAL_ENV") or (python and os.path.dirname(os.path.dirname(python)))
    for packages in glob.glob(f"{glob.escape(prefix)}/lib/python3*/site-packages") if prefix else ():
        installed = names_in(packages)
        for library, (folder, wheel) in _WHEELS.items():
            versions = (found[1] for name in installed if (found := re.fullmatch(wheel, name)))
            if any(name.startswith(f"{library}.so") for name in names_in(f"{packages}/{folder}")):
                yield from ((library, version, f"{packages}/{folder}/{library}") for version in versions)
