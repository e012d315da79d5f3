"""Stacks as plain text, for evidence files, logs and reports."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gputop_tests.model.stacks import Frame, StackGroup
from gputop_tests.model.text import location, one_line

MAX_NAMED_MEMBERS = 8


def stack_text(groups: Sequence[StackGroup]) -> str:
    """Innermost frame first. A ``>`` marks the user's own frames, each followed by its source line."""
    return "\n\n".join("\n".join([group_title(group), *frame_lines(group.frames)]) for group in groups)


def group_title(group: StackGroup) -> str:
    title = ", ".join(one_line(member, 120) for member in group.members[:MAX_NAMED_MEMBERS])
    if len(group.members) > MAX_NAMED_MEMBERS:
        title += f" and {len(group.members) - MAX_NAMED_MEMBERS} more"
    return f"{title}: {one_line(group.wait, 200)}" if group.wait else title


def frame_lines(frames: Sequence[Frame]) -> Iterator[str]:
    for frame in frames:
        place = f" ({one_line(location(frame), 300)})" if frame.file else ""
        yield f"  {'>' if frame.own else ' '} {one_line(frame.function, 300)}{place}{' [native]' * frame.native}"
        if frame.own and frame.source.strip():
            yield f"        {one_line(frame.source.strip(), 200)}"
