"""The report as JSON. Its fields are listed in docs/trends.md: add to them, never rename them."""

from __future__ import annotations

from typing import Any

from gputop_tests.commands.report import phrases
from gputop_tests.commands.report.digest import Digest, GpuRecord, Story
from gputop_tests.model import codec
from gputop_tests.model.results import Attempt, Use, name_of


def render(digest: Digest) -> dict[str, Any]:
    """The report's fields. To serialise them, pass ``default=codec.to_plain`` to ``json.dumps``."""
    state = digest.state
    return {
        "recording": digest.name,
        "summary": phrases.headline(digest)[0],
        "command": state.start and state.start.command,
        "host": state.start and state.start.host,
        "started": digest.began_at,
        "duration_s": round(digest.length_s, 3),
        "exit_code": state.end and state.end.exit_code,
        "flaws": digest.flaws,
        "outcomes": dict(state.outcomes),
        "incidents": list(map(_incident, digest.stories)),
        "slow": list(state.slow),
        "warnings": [{"kind": each.kind, "summary": each.summary} for each in state.notices],
        "failures": [_test(each) | {"detail": each.detail} for each in digest.failures],
        "unfinished": list(map(_test, digest.unfinished)),
        "lost": list(map(_loss, digest.lost)),
        "slowest": list(map(_test, digest.slowest)),
        "gpu_use": [_use(test, use) for test, use in digest.gpu_use],
        "unsampled_tests": digest.unsampled_tests,
        "gpus": list(map(_gpu, digest.gpus)),
    }


def _incident(story: Story) -> dict[str, Any]:
    event = story.incident.event
    return {"type": event.type, **codec.to_plain(event), "outcome": story.incident.outcome, "stacks": story.stacks}


def _test(attempt: Attempt) -> dict[str, Any]:
    return {name: getattr(attempt, name) for name in ("test", "worker", "outcome", "duration_s", "usual_s")}


def _loss(attempt: Attempt) -> dict[str, Any]:
    test = name_of(attempt.test, attempt.phase)
    return {"test": test, "worker": attempt.worker, "fate": attempt.fate, "lost_s": round(attempt.lost_s, 3)}


def _use(test: str, use: Use) -> dict[str, Any]:
    load = use.busy_pct.value
    figures = {"peak_vram": use.peak_vram, "busy_pct": load and round(load, 1), "held_s": round(use.held_s, 1)}
    return {"test": test, **figures, "gpus": use.gpus}


def _gpu(record: GpuRecord) -> dict[str, Any]:
    load = record.busy_pct.value
    return {
        "index": record.gpu.index,
        "name": record.gpu.name,
        "mean_busy_pct": None if load is None else round(load, 1),
        "idle_s": None if load is None else round(record.idle_s, 1),
        "peak_vram": record.peak_vram,
    }
