"""Works out how a recorded command, or just some of its tests, can be run on this machine, or says why it cannot."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gputop_tests.commands.repro.invocation import Invocation, can_pass, knows_secrets, with_secrets
from gputop_tests.commands.repro.recorded import PytestFacts, Recorded
from gputop_tests.logformats import command_lines
from gputop_tests.model.errors import UserError
from gputop_tests.model.test_ids import TestId
from gputop_tests.model.text import one_line
from gputop_tests.recording.masking import MARK

# Linux allows 128 KiB for one argument, which is what a command is to "sh -c".
MAX_COMMAND_CHARACTERS = 100_000

# These options spread the tests over processes, choose or shuffle them, stop early, or overwrite the real run's
# reports.
_DROPPED = re.compile(
    r"-[nxdf]|--(numprocesses|maxprocesses|dist|tx|max-worker-restart|looponfail|exitfirst|maxfail|pdb|trace|gputop"
    r"|lf|last-failed|ff|failed-first|nf|new-first|sw|stepwise|sw-skip|stepwise-skip|reverse|random-order.*"
    r"|splits|shard-id|num-shards|junit-?xml|html|report-log|cov-report|cov-fail-under)"
)
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(.*)")

_ADVICE = "Change to your own checkout and give the command after the recording: gputop-tests repro DIR -- CMD..."


@dataclass(frozen=True)
class PytestCommand:
    # The command up to and including the word "pytest".
    program: tuple[str, ...]
    args: tuple[str, ...]
    cwd: str
    rootdir: str

    def help(self) -> Invocation:
        """Return the ``--help`` command. It keeps the arguments, since they decide which conftest files add options."""
        return Invocation((*self.program, "--help", *self.args), self.cwd)

    def options(self, known: dict[str, bool], random_seed: str | None) -> tuple[str, ...]:
        """Return the options for a trial: those that are kept, and any that undo a shuffle or xdist in addopts."""
        words = [word for group in _groups(self.args, known) if _is_kept(group, known) for word in group]
        if "--numprocesses" in known:
            words.append("-n0")
        if "--randomly-dont-reorganize" in known:
            words.append("--randomly-dont-reorganize")
            words += [f"--randomly-seed={random_seed}"] if random_seed else []
        if "--random-order-bucket" in known:
            words.append("--random-order-bucket=none")
        if self.rootdir != self.cwd and not any(word.startswith("--rootdir") for word in words):
            # Test ids are relative to the rootdir, and pytest would work out a different one from fewer files.
            words.append(f"--rootdir={os.path.relpath(self.rootdir, self.cwd)}")
        return tuple(words)

    def running(self, options: Sequence[str], tests: Sequence[str]) -> Invocation | None:
        """Return the command that runs just these tests, or None when they cannot be named on a command line."""
        if any(map(MARK.search, tests)):
            return None
        words = (*self.program, *options, *map(self._argument, tests))
        if sum(map(len, words)) + 3 * len(words) > MAX_COMMAND_CHARACTERS or not can_pass(words):
            return None
        return Invocation(words, self.cwd)

    def _argument(self, test: str) -> str:
        file = TestId(test).file
        path = os.path.relpath(os.path.join(self.rootdir, file), self.cwd)
        return f"{'./' if path.startswith(('-', '@')) else ''}{path}{test[len(file) :]}"


def known_options(help_text: str) -> dict[str, bool]:
    """From ``pytest --help``: every option of this pytest and its plugins, and whether it takes a value."""
    known: dict[str, bool] = {}
    for line in help_text.splitlines():
        if line.startswith("  -"):
            forms = [found for form in line[2:].split("  ")[0].split(", ") if (found := _FLAG.fullmatch(form))]
            known |= {form[1]: any(each[2].strip() for each in forms) for form in forms}
    return known


def _groups(args: Sequence[str], known: dict[str, bool]) -> Iterator[list[str]]:
    """Yield each option with its value, leaving out the arguments that name tests."""
    words = list(args[: args.index("--")] if "--" in args else args)
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            continue
        if not word.startswith("--") and len(word) > 2 and known.get(word[:2]) is False:
            # Several short options in one word, like -xvs.
            words.insert(0, f"-{word[2:]}")
            word = word[:2]
        takes_value = known.get(word) and words and (not words[0].startswith("-") or " " in words[0])
        yield [word, words.pop(0)] if takes_value else [word]


def _is_kept(group: list[str], known: dict[str, bool]) -> bool:
    name = group[0].partition("=")[0] if group[0].startswith("--") else group[0][:2]
    # --group is dropped only if pytest-split is installed, since a project may have its own option of that name.
    return not _DROPPED.fullmatch(name) and not (name == "--group" and "--splits" in known)


@dataclass(frozen=True)
class Stage:
    # The whole command, as recorded or given. It may be a wrapper such as make.
    whole: Invocation
    # pytest by itself, when that can be started here.
    pytest: PytestCommand | None
    # The tests ran under pytest, so their order can be chosen.
    can_order: bool


def prepare(recorded: Recorded, own_command: Sequence[str]) -> Stage:
    """Work out what the trials run. ``own_command`` replaces the recorded command, and runs in the current folder."""
    words, cwd = (tuple(own_command), os.getcwd()) if own_command else (recorded.start.command, recorded.start.cwd)
    facts, origin = recorded.pytest, f"The recording was made on {one_line(recorded.start.host, 100)}."
    words = words if own_command else with_secrets(words)
    if not can_pass([*words, cwd]) or not all(words[:1]):
        raise UserError(f"The recorded command is damaged. {_ADVICE}")
    if not os.path.isabs(cwd) or not os.path.isdir(cwd):
        raise UserError(f"The recorded directory {one_line(cwd) or '(none)'} does not exist here. {origin} {_ADVICE}")
    if facts and not can_pass([facts.executable, facts.cwd, facts.rootdir, *facts.args]):
        facts = None
    if facts and not own_command:
        words = _in_recorded_environment(words, facts.executable)
    if not _exists(words[0], cwd):
        if own_command:
            raise UserError(f"Cannot run '{one_line(words[0])}': command not found.")
        raise UserError(f"The recorded command '{one_line(words[0])}' does not exist here. {origin} {_ADVICE}")

    parts = command_lines.split_at_pytest(words)
    can_order = parts is not None or recorded.runner == "pytest"
    pytest = None
    if parts and (own_command or not facts or facts.cwd == cwd):
        rootdir = facts.rootdir if facts and not own_command else _find_rootdir(recorded, cwd)
        pytest = PytestCommand(*parts, cwd, rootdir)
    elif facts and not own_command and _can_start_alone(facts):
        args = with_secrets(facts.args)
        pytest = PytestCommand((facts.executable, "-m", "pytest"), args, facts.cwd, facts.rootdir)
    if pytest and can_order and recorded.spot.test:
        file = os.path.join(pytest.rootdir, TestId(recorded.spot.test).file)
        if not can_pass([file]) or (not os.path.exists(file) and "--pyargs" not in pytest.args):
            raise UserError(f"The test's file {one_line(file)} does not exist here. {origin} {_ADVICE}")
    return Stage(Invocation(words, cwd), pytest if can_order else None, can_order)


def _can_start_alone(facts: PytestFacts) -> bool:
    """Whether pytest can be started without its wrapper, which may alone know a secret among pytest's arguments."""
    return os.path.isdir(facts.cwd) and _exists(facts.executable, facts.cwd) and knows_secrets(facts.args)


def _in_recorded_environment(words: tuple[str, ...], executable: str) -> tuple[str, ...]:
    """Resolve a bare "pytest" or "python" to the one in the environment that was active during the recording."""
    recorded = os.path.join(os.path.dirname(executable), words[0])
    is_bare = os.sep not in words[0] and (command_lines.is_python(words) or command_lines.split_at_pytest(words[:1]))
    if is_bare and os.path.isabs(recorded) and shutil.which(recorded) and shutil.which(words[0]) != recorded:
        return (recorded, *words[1:])
    return words


def _exists(program: str, cwd: str) -> bool:
    return shutil.which(os.path.join(cwd, program) if os.sep in program else program) is not None


def _find_rootdir(recorded: Recorded, cwd: str) -> str:
    """The folder that test ids start from."""
    facts = recorded.pytest
    file = TestId(recorded.spot.test or next(iter(recorded.earlier), "")).file
    folders = [cwd, *map(str, Path(cwd).parents)]
    if facts and os.path.isabs(facts.rootdir) and os.path.isabs(facts.cwd):
        folders.insert(0, os.path.normpath(os.path.join(cwd, os.path.relpath(facts.rootdir, facts.cwd))))
    return next((folder for folder in folders if os.path.exists(os.path.join(folder, file))), cwd)
