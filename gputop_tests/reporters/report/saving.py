"""Writes the HTML page."""

from __future__ import annotations

import os
from pathlib import Path

from gputop_tests.model.errors import UserError
from gputop_tests.recording import layout
from gputop_tests.recording.reader import ALL_FILES
from gputop_tests.reporters.files import replacing
from gputop_tests.reporters.report import page
from gputop_tests.reporters.report.digest import Digest


def write_page(digest: Digest, path: Path) -> None:
    own_files = (digest.recording.folder / name for name in (*ALL_FILES, layout.TERMINAL_LOG, layout.JUNIT))
    if os.path.realpath(path) in map(os.path.realpath, own_files):
        raise UserError(f"--html would overwrite {path}, which is part of the recording. Name another file.")
    try:
        with replacing(path) as file:
            file.write(page.render(digest))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
