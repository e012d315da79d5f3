"""Small reads of sysfs and /proc, where any file may be absent, padded with NULs or refuse to be read."""

from __future__ import annotations

import os

# A sysfs attribute is one page; what lies beyond this is ignored.
MAX_FILE_BYTES = 16 * 1024
_MAX_DIGITS = 20


def read_bytes(path: str, limit: int = MAX_FILE_BYTES) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, limit)
    finally:
        os.close(descriptor)


def to_text(data: bytes) -> str:
    return data.replace(b"\0", b"").decode("utf-8", "replace").strip()


def read_text(path: str, limit: int = MAX_FILE_BYTES) -> str:
    """Empty when the file cannot be read."""
    try:
        return to_text(read_bytes(path, limit))
    except OSError:
        return ""


def to_count(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS else None


def read_count(path: str) -> int | None:
    return to_count(read_text(path))


def to_fields(text: str, separator: str) -> dict[str, str]:
    pairs = (line.partition(separator) for line in text.splitlines())
    return {name.strip(): value.strip() for name, found, value in pairs if found}


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def numbers_in(folder: str, prefix: str = "") -> list[int]:
    """The N of each entry called PREFIX + N, in order."""
    numbers = (to_count(name[len(prefix) :]) for name in names_in(folder) if name.startswith(prefix))
    return sorted(number for number in numbers if number is not None)
