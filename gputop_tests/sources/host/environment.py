"""What a run was made of: packages, GPU libraries, settings and the commit. Nothing is imported or run to learn it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath

from gputop_tests.probe import protocol
from gputop_tests.sources.gpus import GPU_VARIABLES
from gputop_tests.sources.proc import memory, procfs
from gputop_tests.sources.proc.live_environment import initial_environment

MAX_PACKAGES = 5000
MAX_FILE_CHARACTERS = 8 * 1024 * 1024
MAX_VALUE_CHARACTERS = 300

_METADATA_FOLDER = re.compile(r"([^-]+)(?:-([^-]+).*)?\.(?:dist|egg)-info")
_GPU_LIBRARY = re.compile(
    r"lib(amd(hip|ocl|_comgr|_smi|vlk)|hip|hsa|roc(?!ksdb)|rccl|MIOpen|drm_amdgpu|nccl|nv[a-z]|nvJit|OpenCL|vulkan|ze_"
    r"|cu(da|blas|dnn|fft|file|pti|rand|solver|sparse|tensor)|torch_(cuda|hip)|IREE|triton)[\w+.-]*?\.so((?:\.\d+)*)"
)
_PACKAGES_FOLDER = re.compile(r"(.*/(?:site|dist)-packages)/(.*)")
_LIMITS = ("open files", "processes", "locked memory", "address space", "stack size")


def packages(folders: Iterable[str]) -> dict[str, str]:
    """The versions installed in the folders of a ``sys.path``. As with an import, the first wins."""
    found: dict[str, str] = {}
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            for entry in sorted(os.listdir(folder)):
                named = _METADATA_FOLDER.fullmatch(entry) if entry.endswith("-info") else None
                if named and named[1] != protocol.MODULE and len(found) < MAX_PACKAGES:
                    version = named[2] or procfs.field(_read(f"{folder}/{entry}/PKG-INFO"), "Version")
                    found.setdefault(re.sub(r"[_.]+", "-", named[1]).lower(), version[:MAX_VALUE_CHARACTERS] or "?")
    return found


def mapped_files(pid: int) -> set[str]:
    """The shared libraries that a process has loaded. This blocks while the process is wedged in a driver."""
    return libraries_in_maps(_read(f"/proc/{pid}/maps"))


def libraries_in_maps(maps: str) -> set[str]:
    # Most of a map is threads' stacks and heaps.
    libraries = "\n".join(line for line in maps.split("\n") if ".so" in line)
    return {each.path.removesuffix(" (deleted)") for each in memory.parse_maps(libraries)}


def gpu_libraries(pid: int, files: Iterable[str]) -> dict[str, set[str]]:
    """Each library's copies, like "6.2.60204 in /opt/rocm/lib"."""
    copies: dict[str, set[str]] = defaultdict(set)
    for path in files:
        folder, name = os.path.split(path)
        if not _GPU_LIBRARY.fullmatch(name):
            continue
        library, _, version = name.partition(".so")
        marks = [version[1:]] if version else []
        if version.count(".") < 2:
            # A name without a full version stays the same between releases, so the size tells them apart.
            with contextlib.suppress(OSError, ValueError):
                marks.append(f"({os.stat(f'/proc/{pid}/root{path}').st_size} bytes)")
        # Drop the path to site-packages, because each CI job may have its environment somewhere else.
        inside = _PACKAGES_FOLDER.fullmatch(folder)
        copies[library].add(" ".join([*marks, "in", inside[2] if inside else folder])[:MAX_VALUE_CHARACTERS])
    return copies


def package_folders(pid: int, files: Iterable[str]) -> list[str]:
    """The package folders of a Python without the probe: its virtual environment's, and those of loaded extensions."""
    folders: list[str] = []
    program = _read(f"/proc/{pid}/cmdline").partition("\0")[0]
    if program.startswith("python") and os.sep not in program:
        # /proc/PID/exe would lead out of the virtual environment, to the Python that it was made from.
        program = shutil.which(program, path=initial_environment(pid).get("PATH")) or program
    program = os.path.join(procfs.link(f"/proc/{pid}/cwd"), program)
    prefix = os.path.dirname(os.path.dirname(program))
    if os.path.basename(program).startswith("python") and os.path.isfile(f"/proc/{pid}/root{prefix}/pyvenv.cfg"):
        with contextlib.suppress(OSError):
            folders += (f"{prefix}/lib/{name}/site-packages" for name in os.listdir(f"/proc/{pid}/root{prefix}/lib"))
    folders += sorted({inside[1] for path in files if (inside := _PACKAGES_FOLDER.fullmatch(path))})
    return [f"/proc/{pid}/root{folder}" for folder in folders]


def gpu_variables(pid: int) -> dict[str, str] | None:
    """The process's GPU-related variables, or None if it cannot be read. Like ``mapped_files``, this can block."""
    if not (variables := initial_environment(pid)):
        return None
    return {name: variables[name][:MAX_VALUE_CHARACTERS] for name in GPU_VARIABLES if name in variables}


def limits(pid: int) -> dict[str, str]:
    text = procfs.read(f"/proc/{pid}/limits")
    found = {name: soft[1] for name in _LIMITS if (soft := re.search(rf"^Max {name} +(\S+)", text, re.MULTILINE))}
    with contextlib.suppress(OSError):
        shm = os.statvfs(f"/proc/{pid}/root/dev/shm")
        found["/dev/shm bytes"] = str(shm.f_blocks * shm.f_frsize)
    return found


def system() -> dict[str, str]:
    name = os.uname()
    return {"kernel": f"{name.sysname} {name.release}", "machine": name.machine}


def git_commit(folder: str) -> str | None:
    """The checked-out commit, read from .git's files, since git may be missing or refuse another user's checkout."""
    upwards = (folder, *PurePath(folder).parents) if os.path.isabs(folder) else ()
    marker = next(filter(os.path.exists, (f"{each}/.git" for each in upwards)), None)
    if marker is None:
        return None
    # In a worktree or a submodule, .git is a file that names the real folder.
    linked = procfs.field(_read(marker), "gitdir")
    git = os.path.join(os.path.dirname(marker), linked) if linked else marker
    common = os.path.join(git, _read(f"{git}/commondir").strip())
    commit = _read(f"{git}/HEAD").strip()
    if branch := procfs.field(commit, "ref"):
        packed = (line.split()[0] for line in _read(f"{common}/packed-refs").split("\n") if line.endswith(f" {branch}"))
        commit = _read(f"{common}/{branch}").strip() or next(packed, "")
    return commit if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", commit) else None


def _read(path: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, errors="replace") as file:
                return file.read(MAX_FILE_CHARACTERS)
    return ""
