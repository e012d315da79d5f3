"""The command that runs one test of a run again, by itself."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence

from gputop_tests.logformats.command_lines import split_at_pytest
from gputop_tests.model.state import RunState
from gputop_tests.model.test_ids import TestId

# These options of pytest's choose tests, share them out or name a report. Each takes a value.
_DROPPED = re.compile(
    r"(-[nkm])(.*)|(--(?:numprocesses|maxprocesses|dist|tx|junit-?xml|splits|group))(=.*)?", re.DOTALL
)


def rerun_command(test: str | None, state: RunState) -> str:
    """Empty where the runner is unknown, or is behind a script that takes no test's name."""
    if not (test and state.start and state.start.command):
        return ""
    command, facts = state.start.command, state.environment.get("pytest", {})
    if os.path.basename(command[0]) == "ctest":
        return shlex.join([*command, "-R", "^" + re.sub(r"[][\\^$.|?*+()]", r"\\\g<0>", test) + "$"])
    if "::" not in test and not test.endswith(".py"):
        return ""
    program, _ = split_at_pytest(command) or ((facts.get("executable", "python"), "-m", "pytest"), ())
    cwd = facts.get("cwd", state.start.cwd)
    file, separator, name = TestId(test).without_group.partition("::")
    if "rootdir" in facts:
        file = os.path.relpath(os.path.join(facts["rootdir"], file), cwd)
    arguments, targets = _words(facts.get("args")), _words(facts.get("targets"))
    # An installed package's test ids are not paths from any folder that we know.
    by_name = name and "--pyargs" in arguments
    choice = [*targets, "-k", TestId(test).function] if by_name else [file + separator + name]
    move = f"cd {shlex.quote(cwd)} && " * (cwd != state.start.cwd)
    return move + shlex.join([*program, *choice, *_options(arguments, targets)])


def _options(arguments: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if dropped := _DROPPED.fullmatch(word):
            if not (dropped[2] or dropped[4]):
                next(words, None)
        elif word not in (*targets, "--"):
            yield word


def _words(listed: str | None) -> list[str]:
    try:
        return [str(word) for word in json.loads(listed or "[]")]
    except (ValueError, TypeError, RecursionError):
        return []
