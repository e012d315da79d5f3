"""When a worker is to be ended."""

from __future__ import annotations

from gputop_tests.model.settings import Settings

# A test that usually takes milliseconds can take far longer on a busy machine and still be healthy.
SHORTEST_USUAL_BUDGET_S = 10.0


def budget_s(settings: Settings, marked_s: float | None, exempt: bool, usual_s: float | None) -> float | None:
    """How long a test may run. Its marker beats the options."""
    if exempt or marked_s is not None:
        return marked_s
    budgets = [settings.test_timeout]
    if settings.slow_factor and usual_s is not None:
        floor_s = min(SHORTEST_USUAL_BUDGET_S, settings.hang_after)
        budgets.append(max(settings.slow_factor * usual_s, floor_s))
    return min(filter(None, budgets), default=None)
