"""The first code to run on the far side: it fills the cache and starts the agent from it.

Its source is sent over the connection, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import platform
import pwd
import shutil
import stat
import sys
import sysconfig
import tempfile
import time

# Lists a part's files and their sizes, since a cleaner of temporary folders may remove some of them.
INDEX = ".index"
KEEP_UNUSED_S = 30 * 86400


def main() -> None:
    try:
        cache = private_folder()
        _say("platform", describe_platform())
        parts = json.loads(sys.stdin.buffer.readline())
        folders = [os.path.join(cache, part) for part in parts]
        missing = [part for part in parts if not is_whole(os.path.join(cache, part))]
        _say("missing", missing)
        for part in missing:
            install(os.path.join(cache, part), sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))
        _prune(cache, folders)
    except OSError as error:
        _say("error", f"Cannot fill the cache: {error}. Free some space, or set XDG_CACHE_HOME there.")
        return
    sys.path[:0] = folders
    # The engine looks for py-spy beside the program.
    tools = next((each for each in folders if os.path.exists(os.path.join(each, "py-spy"))), folders[0])
    sys.argv[:] = [os.path.join(tools, "gputop-tests")]
    from gputop_tests.remote import far_side

    far_side.main(cache)


def describe_platform() -> dict[str, object]:
    release = platform.mac_ver()[0]
    if sys.platform == "linux":
        # musl does not know this confstr name, so the release stays empty there.
        with contextlib.suppress(OSError, ValueError):
            release = (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
    return {
        "system": sys.platform,
        "machine": platform.machine(),
        "release": release,
        "python_minor": sys.version_info.minor,
        "free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    }


def private_folder() -> str:
    """Return a cache folder that only this user can reach and that may hold programs.

    It must be private because code is run from it, perhaps as root.
    """
    user, homes = os.geteuid(), [os.environ.get("HOME", "")]
    with contextlib.suppress(KeyError):
        homes.append(pwd.getpwuid(user).pw_dir)
    # sudo may keep the caller's HOME, where root should leave nothing.
    bases = [os.environ.get("XDG_CACHE_HOME", ""), *(f"{home}/.cache" for home in homes if _owner(home) == user)]
    places = [f"{base}/gputop-tests" for base in bases if os.path.isabs(base) and _owner(base) in (user, None)]
    shared = dict.fromkeys(filter(os.path.isabs, [os.environ.get("TMPDIR", ""), "/var/tmp", "/tmp", "/dev/shm"]))
    places += [f"{base}/gputop-tests-{user}" for base in shared if os.path.isdir(base)]
    for place in places:
        with contextlib.suppress(OSError):
            os.makedirs(place, 0o700, exist_ok=True)
            status = os.lstat(place)
            is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == user and not status.st_mode & 0o077
            if is_private and os.access(place, os.W_OK) and not os.statvfs(place).f_flag & getattr(os, "ST_NOEXEC", 0):
                return place
    raise OSError(f"none of {', '.join(dict.fromkeys(places))} is private, writable and allowed to hold programs")


def is_whole(folder: str) -> bool:
    try:
        with open(os.path.join(folder, INDEX)) as file:
            return all(os.path.getsize(os.path.join(folder, name)) == size for name, size in json.load(file).items())
    except (OSError, ValueError):
        return False


def install(folder: str, archive: bytes) -> None:
    """Unpack a part and rename it into place, so that monitors which start together never see half of one."""
    import zipfile

    draft = tempfile.mkdtemp(prefix="draft-", dir=os.path.dirname(folder))
    try:
        filled = os.path.join(draft, "new")
        with zipfile.ZipFile(io.BytesIO(archive)) as files:
            for entry in files.infolist():
                os.chmod(files.extract(entry, filled), 0o700)
            with open(os.path.join(filled, INDEX), "w") as index:
                json.dump({entry.filename: entry.file_size for entry in files.infolist()}, index)
        if os.path.exists(folder) and not is_whole(folder):
            with contextlib.suppress(FileNotFoundError):
                os.rename(folder, os.path.join(draft, "damaged"))
        try:
            os.rename(filled, folder)
        except OSError:
            if not is_whole(folder):
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _prune(cache: str, in_use: list[str]) -> None:
    for folder in in_use:
        os.utime(folder)
    for entry in os.scandir(cache):
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > KEEP_UNUSED_S:
                shutil.rmtree(entry.path)


def _owner(path: str) -> int | None:
    try:
        return os.stat(path).st_uid
    except OSError:
        return None


def _say(kind: str, body: object) -> None:
    print(f"@gputop {kind} 0 {json.dumps(body)}", flush=True)


if __name__ == "__main__":
    main()
