"""``gputop-tests demo``."""

from __future__ import annotations

from gputop_tests.alerts.streams import wants_tui
from gputop_tests.cli.options import WATCHING, Parser, check_watching
from gputop_tests.launch.demo import run_demo

_HANG_AFTER_S = 6.0


def main(arguments: list[str]) -> int:
    parser = Parser(
        "demo",
        "Watch a bundled suite, run by pytest and xdist, with passing, failing, slow and really hung tests.\n"
        "It needs no GPU. In the TUI, press d and then k on the red row;\n"
        "headless, the hung test is killed. The exit code is 1, as two tests fail.",
        "gputop-tests demo\ngputop-tests demo --headless --out demo-run",
        WATCHING,
        hang_after=f"time without progress before a verdict (default {_HANG_AFTER_S:g}s)",
        on_hang="what a hang verdict does; evidence is saved first (default dump in the TUI, kill headless)",
    )
    parser.usage = "%(prog)s [OPTIONS]"
    # The default for --on-hang depends on the other settings.
    settings = parser.settings(parser.parse_args(arguments), hang_after=_HANG_AFTER_S, on_hang=None)
    usual = "dump" if wants_tui(settings) or settings.readonly else "kill"
    settings = settings._replace(on_hang=settings.on_hang or usual)
    check_watching(settings)
    return run_demo(settings)
