"""The list that ``run --quarantine`` reads."""

from __future__ import annotations

import re
from pathlib import Path

from gputop_tests.model.errors import UserError

MAX_BYTES = 16 * 1024 * 1024


def read_entries(file: Path) -> list[str]:
    try:
        with open(file, encoding="utf-8-sig") as opened:
            text = opened.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"--quarantine: cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"--quarantine: {file} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_BYTES or "\0" in text:
        raise UserError(f"--quarantine: {file} is not a list of test ids in UTF-8, of at most 16 MiB.")
    lines = (line for line in map(str.strip, text.split("\n")) if line and not line.startswith("#"))
    return list(dict.fromkeys(map(_without_comment, lines)))


def _without_comment(line: str) -> str:
    """Strip a trailing comment. A "#" inside a test's parameters does not start one."""
    for comment in re.finditer(r"\s#", line):
        entry = line[: comment.start()].rstrip()
        if "[" not in entry or entry.endswith("]"):
            return entry
    return line
