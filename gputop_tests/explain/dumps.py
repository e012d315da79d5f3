"""Find the test in a stack dump from faulthandler or pytest-timeout."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gputop_tests.explain.ledger import CRASHED, RUNNING, TIMED_OUT

_OPENING = re.compile(r"(Timeout \(\d[\d:.]*\)!)|(\+{3} Timeout \+{3})|Fatal Python error: ")
_THREAD = re.compile(r"(?:Current thread|Thread) 0x|Stack \(most recent|~+ Stack of ")
# faulthandler prints the innermost frame first, and no comma before "in".
_FRAME = re.compile(r'\s*File "([^"]{1,500})", line (\d+)(,?) in (\S{1,300})')
_TEST_FILE = re.compile(r"(?:^|[/\\])(?:test[^/\\]*|[^/\\]*_tests?)\.py$")
_LIBRARY = re.compile(r"[/\\](?:(?:site|dist)-packages|python\d[\d.]*t?|Lib)[/\\]|^<|[/\\]bin[/\\][\w.]+$")


@dataclass(slots=True)
class Dump:
    # What it says of the test: faulthandler's timer only reports, and the test goes on.
    fate: str
    # The test's function, the file that it is in and the line that it had reached.
    function: str = ""
    file: str = ""
    line: str = ""
    # The innermost frame outside the libraries, for a stack that holds no test.
    own_place: str = ""
    _own_in_this_thread: bool = False

    @classmethod
    def opened_by(cls, text: str) -> Dump | None:
        if ("Timeout" not in text and "Fatal" not in text) or not (found := _OPENING.search(text)):
            return None
        return cls(RUNNING if found[1] else TIMED_OUT if found[2] else CRASHED)

    def take(self, text: str) -> bool:
        """Returns whether the line was part of a stack."""
        if _THREAD.match(text):
            self._own_in_this_thread = False
            return True
        if not (frame := _FRAME.match(text)):
            return False
        file, line, outermost_first, function = frame.groups()
        if not _LIBRARY.search(file) and (outermost_first or not self._own_in_this_thread):
            self.own_place, self._own_in_this_thread = f"{file}:{line} in {function}", True
        # Decorators wrap a test in functions with names like test_wrapper, and a test may call another.
        named_as_test = function.startswith("test") and (_TEST_FILE.search(file) or not _LIBRARY.search(file))
        if named_as_test and not (outermost_first and self.function):
            self.function, self.file, self.line = function, file, line
        return True
