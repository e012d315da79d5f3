"""What the user asked for. ``cli.options`` fills it from flags, the environment and pyproject.toml."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    headless: bool = False
    hang_after: float = 60.0
    on_hang: str = "dump"
    test_timeout: float | None = None
    deadline: float | None = None
    slow_factor: float | None = None
    out: Path | None = None
    sysfs: Path = Path("/sys")
    readonly: bool = False
    status_every: float = 60.0
    # Webhook URLs are secrets.
    webhook: tuple[str, ...] = field(default=(), repr=False)
    hang_hook: str | None = None
    metrics_file: Path | None = None
    preflight: bool = False
    require_gpus: int | None = None
    log: tuple[Path, ...] = ()
    ssh: tuple[str, ...] = ()
    ssh_config: Path | None = None
