"""What the user asked for. ``cli.options`` fills it from flags, the environment and pyproject.toml."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# The patience, unless it is given, is this many times --hang-after.
PATIENCE_FACTOR = 10


class Settings(NamedTuple):
    """The user's options. This is not a dataclass, because importing that module would delay the command's start."""

    headless: bool = False
    hang_after: float = 60.0
    on_hang: str = "dump"
    patience: float | None = None
    on_suspect: str = "dump"
    housekeeping: tuple[str, ...] = ()
    test_timeout: float | None = None
    deadline: float | None = None
    slow_factor: float | None = None
    max_hangs: int | None = None
    quarantine: Path | None = None
    out: Path | None = None
    sysfs: Path = Path("/sys")
    readonly: bool = False
    status_every: float = 60.0
    webhook: tuple[str, ...] = ()
    hang_hook: str | None = None
    hook_timeout: float = 30.0
    metrics_file: Path | None = None
    preflight: bool = False
    require_gpus: int | None = None
    log: tuple[Path, ...] = ()
    ssh: tuple[str, ...] = ()
    ssh_config: Path | None = None

    def __repr__(self) -> str:
        """Leave out the webhook URLs, which are secrets."""
        return f"Settings({self._replace(webhook=())._asdict()})"

    @property
    def ends_tests(self) -> bool:
        return self != self.without_budgets()

    def without_budgets(self) -> Settings:
        return self._replace(on_hang="dump", on_suspect="dump", test_timeout=None, deadline=None, slow_factor=None)


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a process that we start. Tests and hooks may print theirs, and their output is recorded."""
    return {name: value for name, value in environment.items() if name != "GPUTOP_WEBHOOK"}
