"""The footer: the keys that work now."""

from __future__ import annotations

from gputop_tests.widgets.canvas import Canvas
from gputop_tests.widgets.lines import Line, fit, joined, spread, under, width_of

# These stay at the right end however narrow the terminal is.
_ALWAYS = ("help", "quit")


class KeyBar(Canvas):
    def draw(self, width: int, height: int) -> list[Line]:
        hints: dict[str, Line] = {}
        # The screen's own keys, such as dump and kill, matter most and come first.
        for active in sorted(self.screen.active_bindings.values(), key=lambda each: each.node is not self.screen):
            binding = active.binding
            if binding.show and active.enabled and binding.description not in hints:
                key = binding.key_display or self.app.get_key_display(binding)
                hint = [(key, "bold accent"), (f" {binding.description}", "muted")]
                hints[binding.description] = under(f"@app.simulate_key('{binding.key}')", hint)
        right = [*joined([hints.pop(name) for name in _ALWAYS if name in hints]), (" ", "")]
        shown = list(hints.values())
        while shown and width_of(joined(shown) + right) + 3 > width:
            shown.pop()
        return [under("on:text/6", fit(spread([(" ", ""), *joined(shown)], right, width), width))]
