"""The bell and the desktop notification, for someone who is looking at another window."""

from __future__ import annotations

import os

from gputop_tests.model import events as ev
from gputop_tests.model.text import one_line
from gputop_tests.widgets.words import label_of


def alert_sequence(event: ev.Verdict | ev.Crash) -> str:
    """The bell and two kinds of desktop notification. A terminal ignores a kind that it does not know."""
    title = f"gputop-tests: {label_of(event).word}"
    about = event.headline if isinstance(event, ev.Verdict) and event.headline else event.summary
    body = one_line(f"{event.test or event.worker}: {about}", 240).replace(";", ",")
    notifications = [f"\x1b]9;{title}: {body}\x1b\\", f"\x1b]777;notify;{title};{body}\x1b\\"]
    if os.environ.get("TMUX"):
        notifications = ["\x1bPtmux;" + each.replace("\x1b", "\x1b\x1b") + "\x1b\\" for each in notifications]
    return "".join(notifications) + "\a"
