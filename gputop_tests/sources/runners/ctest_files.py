"""Which test a command line is, from a build's CTestTestfile.cmake files.

They are read here and never run. Asking ``ctest --show-only`` would run the project's own CMake code, and would
overwrite the log of the ctest that is being watched.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

MAX_TOTAL_BYTES = 32 * 2**20
MAX_TESTS = 50_000

_TOKEN = re.compile(
    r"(?s)\#[^\n]*"
    r'|"(?P<quoted>[^"\\]*(?:\\.[^"\\]*)*)(?:"|\\?\Z)'
    r"|\[(?P<level>=*)\[(?P<bracketed>.*?)(?:\](?P=level)\]|\Z)"
    r"|(?P<bracket>[()])"
    r'|(?P<bare>(?:[^\s()"\\]|\\.)+)'
)
_ESCAPED = re.compile(r"(?s)\\(.)")
_CONTROLS = {"n": "\n", "t": "\t", "r": "\r", ";": "\\;"}
# A script's process has its interpreter, and perhaps an option, in front.
_MAX_WORDS_IN_FRONT = 3


@dataclass(slots=True)
class _Test:
    name: str
    folder: str
    environment: str = ""


class TestList:
    __test__ = False

    def __init__(self, build_folder: str, root: str = "") -> None:
        """Read a build's tests. ``root`` is put before each path, to reach the files of a ctest in a container."""
        self._root = root
        # Keyed by the hash of a command, which is far smaller than the command.
        self._by_command: dict[int, list[_Test]] = {}
        self._by_name: dict[str, _Test] = {}
        self._bytes_left = MAX_TOTAL_BYTES
        seen = set()
        files = [(os.path.join(build_folder, "CTestTestfile.cmake"), build_folder)]
        while files:
            path, folder = files.pop()
            if (path := os.path.normpath(path)) not in seen:
                seen.add(path)
                files += self._read(path, folder)
        self._by_name.clear()

    def names(self, command: Sequence[str], folder: str, environment: Mapping[str, str]) -> Collection[str]:
        """The tests that a process could be: more than one only where nothing tells them apart."""
        starts = range(min(len(command), _MAX_WORDS_IN_FRONT + 1))
        tests = next(filter(None, (self._by_command.get(_key(command[start:])) for start in starts)), [])
        tests = [test for test in tests if _is_set(test.environment, environment)] or tests
        tests = [test for test in tests if os.path.normpath(test.folder) == folder] or tests
        # A test that sets no variables fits any process, so prefer one whose variables the process has.
        return {test.name for test in [test for test in tests if test.environment] or tests}

    def _read(self, path: str, folder: str) -> Iterator[tuple[str, str]]:
        """Add the file's tests, and yield each file that it refers to, with that file's folder."""
        for name, arguments in commands(self._text(path)):
            if name == "add_test" and len(arguments) > 1 and len(self._by_name) < MAX_TESTS:
                test = self._by_name[arguments[0]] = _Test(arguments[0], folder)
                for key in set(map(_key, _forms(arguments[1:]))):
                    self._by_command.setdefault(key, []).append(test)
            elif name == "set_tests_properties" and arguments and arguments[0] in self._by_name:
                test = self._by_name[arguments[0]]
                properties = dict(zip(arguments[2::2], arguments[3::2], strict=False))
                test.folder = properties.get("WORKING_DIRECTORY", test.folder)
                test.environment = properties.get("ENVIRONMENT", test.environment)
            elif name in ("subdirs", "add_subdirectory"):
                for below in (os.path.join(folder, each) for each in arguments):
                    yield os.path.join(below, "CTestTestfile.cmake"), below
            elif name == "include" and arguments:
                included = arguments[0].replace("${CMAKE_CURRENT_LIST_DIR}", os.path.dirname(path))
                yield os.path.join(folder, included), folder

    def _text(self, path: str) -> str:
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISREG(os.stat(self._root + path).st_mode):
                with open(self._root + path, "rb") as file:
                    data = file.read(min(self._bytes_left, os.fstat(file.fileno()).st_size))
                self._bytes_left -= len(data)
                return os.fsdecode(data)
        return ""


def commands(text: str) -> Iterator[tuple[str, list[str]]]:
    """Each command in CMake code, with its arguments. Conditions are ignored and variables are left as they are."""
    name, depth = "", 0
    arguments: list[str] = []
    for token in _TOKEN.finditer(text):
        if token["bracket"]:
            depth = depth + 1 if token["bracket"] == "(" else max(depth - 1, 0)
            if depth == 0:
                yield name, arguments
                name, arguments = "", []
        elif token.lastgroup and depth == 0:
            name = token[0].lower()
        elif token["bracketed"] is not None:
            arguments.append(token["bracketed"])
        elif token.lastgroup:
            arguments.append(_ESCAPED.sub(lambda found: _CONTROLS.get(found[1], found[1]), token[token.lastgroup]))


def _forms(command: Sequence[str]) -> Iterator[Sequence[str]]:
    """The command, and what it becomes if it is a wrapper that ends in exec."""
    yield command
    for start in range(1, len(command)):
        if command[start].startswith("/") or (os.path.basename(command[0]) == "env" and "=" not in command[start]):
            yield command[start:]
        elif command[start - 1] == "-c":
            with contextlib.suppress(ValueError):
                yield [word for word in shlex.split(command[start]) if word != "exec"] or command


def _key(command: Sequence[str]) -> int:
    # ctest looks a bare name up on the PATH.
    return hash((os.path.basename(command[0]), *command[1:]))


def _is_set(assignments: str, environment: Mapping[str, str]) -> bool:
    pairs = (each.partition("=") for each in assignments.split(";") if "=" in each)
    return all(environment.get(name) == value for name, _, value in pairs)
