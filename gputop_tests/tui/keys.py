"""How key bindings are declared."""

from __future__ import annotations

from textual.binding import Binding

FAR = 10**9


def key(keys: str, action: str, hint: str = "", command: str = "", display: str | None = None) -> Binding:
    """Declare a binding. ``hint`` puts it in the footer and ``command`` in the command palette.

    Every binding has priority, so that keys act in the order typed: a quick "/k" must search, not kill.
    """
    return Binding(keys, action, hint, show=bool(hint), key_display=display, priority=True, tooltip=command)


def moving(hint: str = "") -> list[Binding]:
    return [
        key("up", "move(-1)", hint, display="↑↓"),
        key("down", "move(1)"),
        key("pageup", "page(-1)"),
        key("pagedown", "page(1)"),
        key("home", f"move(-{FAR})"),
        key("end", f"move({FAR})"),
    ]
