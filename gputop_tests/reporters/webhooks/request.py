"""What is sent to a receiver, and what can come of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
    body: bytes
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    why: str
    # Another attempt may succeed.
    passing: bool = True
    retry_after_s: float | None = None
