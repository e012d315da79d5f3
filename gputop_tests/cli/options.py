"""The options that commands share. A flag beats GPUTOP_<NAME>, which beats [tool.gputop-tests] in pyproject.toml."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from gputop_tests.alerts.streams import say
from gputop_tests.model.durations import seconds
from gputop_tests.model.errors import UserError
from gputop_tests.model.project import project_folder
from gputop_tests.model.settings import Settings
from gputop_tests.model.text import duration, one_line, size
from gputop_tests.recording import layout


def count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"'{text}' is not a whole number.")
    return int(text)


def positive(text: str) -> int:
    if count(text) == 0:
        raise ValueError("it must be at least 1.")
    return int(text)


def process_id(text: str) -> int:
    if not text.isdecimal() or len(text) > 10 or int(text) == 0:
        raise UserError(f"'{text}' is not a process id. Give a number, as ps or pgrep prints it.")
    return int(text)


def _factor(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d*)?", text.strip()) or float(text) <= 1:
        raise ValueError(f"'{text}' is not a number above 1.")
    return float(text)


def _switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"'{text}' is neither true nor false.")
    return word in ("1", "true", "yes", "on")


def _action(text: str) -> str:
    word = text.strip().lower()
    if word not in ("dump", "kill"):
        raise ValueError(f"'{text}' is neither dump nor kill.")
    return word


def _pattern(text: str) -> str:
    if not text.strip():
        raise ValueError("the pattern is empty.")
    return text.strip()


def _path(text: str) -> Path:
    if not text:
        raise ValueError("the path is empty.")
    return Path(os.path.expanduser(text))


class Option(NamedTuple):
    parse: Callable[[str], Any]
    metavar: str
    help: str
    repeatable: bool = False


OPTIONS = {
    "headless": Option(_switch, "", "no TUI: output passes through, alerts go to stderr (default without a terminal)"),
    "hang-after": Option(seconds, "T", "time without progress before a verdict (default 60s)"),
    "on-hang": Option(_action, "dump|kill", "what a hang verdict does; evidence is saved first (default dump)"),
    "patience": Option(
        seconds,
        "T",
        "how long a suspect may go without progress (default: 10 times --hang-after)",
    ),
    "on-suspect": Option(_action, "dump|kill", "what becomes of a suspect when the patience is up (default dump)"),
    "housekeeping": Option(
        _pattern, "PATTERN", "a thread name or library that never ends a test's wait; repeatable", repeatable=True
    ),
    "test-timeout": Option(seconds, "T", "end any test that runs longer than this, whatever the verdict"),
    "deadline": Option(seconds, "T", "end the whole run after this long"),
    "slow-factor": Option(_factor, "N", "end a test that takes N times its usual duration"),
    "max-hangs": Option(positive, "N", "stop the run, with its report, after this many kills"),
    "quarantine": Option(_path, "FILE", "skip the pytest tests that FILE lists, one id a line"),
    "out": Option(_path, "DIR", "the recording (default: a new folder under .gputop/)"),
    "sysfs": Option(_path, "PATH", "where sysfs is mounted (default /sys)"),
    "readonly": Option(_switch, "", "never signal or pause a process"),
    "status-every": Option(seconds, "T", "headless: print a status line after this much silence (default 60s)"),
    "webhook": Option(str, "URL", "send alerts there; repeatable", repeatable=True),
    "hang-hook": Option(str, "CMD", "run this on a hang, and before a suspect or a timeout is ended"),
    "hook-timeout": Option(seconds, "T", "how long the hang hook may take (default 30s)"),
    "metrics-file": Option(_path, "FILE", "keep Prometheus text metrics there"),
    "preflight": Option(_switch, "", "run doctor first, and start nothing if a check fails"),
    "require-gpus": Option(count, "N", "fail the check unless N GPUs respond"),
    "log": Option(_path, "PATH", "a file or folder of output to follow; repeatable", repeatable=True),
    "ssh": Option(str, "HOST", "watch that host; repeatable", repeatable=True),
    "ssh-config": Option(_path, "FILE", "passed to ssh -F"),
}
RUN_ONLY = ("max-hangs", "quarantine", "preflight", "require-gpus")
# What run, attach and demo all take.
WATCHING = tuple(name for name in OPTIONS if name not in (*RUN_ONLY, "log", "ssh", "ssh-config"))
# `run` runs the checkout's code anyway. Any other command may be typed in anyone's checkout, even under sudo, so it
# takes only these from pyproject.toml.
HARMLESS = (
    "headless", "hang-after", "patience", "housekeeping", "status-every", "hook-timeout", "readonly", "require-gpus",
    "sysfs",
)  # fmt: skip
MAX_PYPROJECT_BYTES = 1024 * 1024
# The time to parse a dotted key grows with the square of its depth.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){50}""")


class Parser(argparse.ArgumentParser):
    """A command's parser, with the shared options that it names. ``helps`` replaces the help of some."""

    def __init__(
        self, command: str, description: str, examples: str, options: Iterable[str] = (), **helps: str
    ) -> None:
        super().__init__(
            prog=f"gputop-tests {command}",
            description=description,
            epilog="examples:\n" + "".join(f"  {line}\n" for line in examples.splitlines()),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            # A new option must not change what an abbreviation in someone's script means.
            allow_abbrev=False,
        )
        self._options = tuple(options)
        self._obeyed = OPTIONS.keys() if command == "run" else HARMLESS
        for name in self._options:
            option = OPTIONS[name]
            text = helps.get(name.replace("-", "_"), option.help)
            if option.parse is _switch:
                self.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, help=text)
            else:
                action = "append" if option.repeatable else "store"
                self.add_argument(f"--{name}", action=action, metavar=option.metavar, help=text)

    def error(self, message: str) -> NoReturn:
        # A mistyped --webhook would otherwise put its secret into the log.
        raise UserError(f"{re.sub(r'://[^ ]+', '://...', message)}. See '{self.prog} --help'.")

    def settings(self, flags: argparse.Namespace, **defaults: Any) -> Settings:
        values = dict(defaults)
        file = project_folder() / "pyproject.toml"
        table = _read_pyproject(file)
        for name in self._options:
            key, option = name.replace("-", "_"), OPTIONS[name]
            variable = f"GPUTOP_{key.upper()}"
            if getattr(flags, key) is not None:
                values[key] = _parse(option, getattr(flags, key), f"--{name}")
            elif text := os.environ.get(variable):
                values[key] = _parse(option, text.split() if option.repeatable else text, variable)
            elif name in table and name in self._obeyed:
                values[key] = _parse(option, table[name], f"{name} in {file}")
            elif name in table:
                say(f"{name} in {file} is only for 'run'. To use it here, give --{name} or set {variable}.")
        return Settings(**values)


def check_watching(settings: Settings) -> None:
    """Raise UserError if the settings conflict or cannot work, before anything has been started."""
    enders = {
        "--on-hang kill": settings.on_hang == "kill",
        "--on-suspect kill": settings.on_suspect == "kill",
        "--test-timeout": settings.test_timeout,
        "--deadline": settings.deadline,
        "--slow-factor": settings.slow_factor,
    }
    if settings.readonly and (ender := next((name for name, value in enders.items() if value), None)):
        raise UserError(f"--readonly never signals a process, so it cannot go with {ender}. Leave one of them out.")
    if settings.patience and settings.patience < settings.hang_after:
        raise UserError(
            f"--patience ({duration(settings.patience)}) is shorter than --hang-after "
            f"({duration(settings.hang_after)}). Raise the one or lower the other."
        )
    if settings.out and (taken := layout.in_the_way(settings.out)):
        raise UserError(f"--out would write to {taken}, which is not part of a recording. Name another folder.")
    if settings.hang_hook:
        from gputop_tests.alerts.hook import check_hook

        check_hook(settings.hang_hook)
    if settings.webhook:
        from gputop_tests.alerts.webhooks import webhook_sinks

        webhook_sinks(settings.webhook, lambda _kind, _summary: None)


def _parse(option: Option, value: object, origin: str) -> Any:
    values = value if option.repeatable and isinstance(value, list) else [value]
    try:
        if any(isinstance(each, list | dict) for each in values):
            raise ValueError(f"it takes {'a plain list' if option.repeatable else 'a single value'}.")
        parsed = tuple(option.parse(str(each)) for each in values)
        return parsed if option.repeatable else parsed[0]
    except ValueError as error:
        raise UserError(f"{origin}: {one_line(str(error), 300)}") from None


def _read_pyproject(file: Path) -> dict[str, object]:
    try:
        if not file.is_file():
            return {}
        with file.open("rb") as stream:
            data = stream.read(MAX_PYPROJECT_BYTES + 1)
    except OSError:
        return {}
    if len(data) > MAX_PYPROJECT_BYTES:
        raise UserError(f"{file} is larger than the limit of {size(MAX_PYPROJECT_BYTES)}.")
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    # A file that does not mention us is not ours to reject.
    if "gputop-tests" not in text:
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        tools = tomllib.loads(text).get("tool", {})
    except RecursionError:
        raise UserError(f"{file} nests its values too deeply to be read.") from None
    except ValueError as error:
        raise UserError(f"{file} is not valid TOML: {one_line(str(error), 300)}.") from None
    section = tools.get("gputop-tests", {}) if isinstance(tools, dict) else {}
    if not isinstance(section, dict):
        raise UserError(f"tool.gputop-tests in {file} must be a table.")
    table = {key.lower().replace("_", "-"): value for key, value in section.items()}
    if unknown := sorted(table.keys() - OPTIONS.keys()):
        key = one_line(unknown[0], 80)
        raise UserError(f"[tool.gputop-tests] in {file} has no key '{key}'. The keys are {', '.join(OPTIONS)}.")
    return table
