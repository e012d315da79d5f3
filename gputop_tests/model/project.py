"""Where the project is: its settings and its recordings are found from there."""

from __future__ import annotations

import os
from pathlib import Path

from gputop_tests.model.errors import UserError


def project_folder() -> Path:
    """The nearest folder with a pyproject.toml or a .git, or else the current one."""
    try:
        here = Path.cwd()
    except OSError:
        raise UserError("The current folder no longer exists. Change to one that does.") from None
    marked = (f for f in (here, *here.parents) if any(os.path.exists(f / n) for n in ("pyproject.toml", ".git")))
    return next(marked, here)
