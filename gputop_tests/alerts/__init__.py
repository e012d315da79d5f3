"""Turn events into console lines, CI commands, webhooks, metrics and JUnit files."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from gputop_tests.model.settings import Settings

# This package loads before the test command starts, so it avoids imports that would delay that.
if TYPE_CHECKING:
    from gputop_tests.model.ports import Sink

# A callback that takes a warning's kind and summary. It may be called on any thread.
Warn = Callable[[str, str], None]


def build(settings: Settings, warn: Warn) -> list[Sink]:
    """The webhook and metrics sinks for one run. They start no thread before their first event."""
    sinks: list[Sink] = []
    if settings.webhook:
        from gputop_tests.alerts.webhooks import webhook_sinks

        sinks += webhook_sinks(settings.webhook, warn)
    if settings.metrics_file:
        from gputop_tests.alerts.metrics_file import MetricsSink

        sinks.append(MetricsSink(settings.metrics_file, warn))
    return sinks
