"""Which test one of lit's workers is running. lit prints a name only when the test is over."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence

import psutil

from gputop_tests.sources.stacks import pyspy, tools

# A stack costs tens of milliseconds, so it is read only for a command that has run this long.
_STACK_AFTER_S = 1.0


def test_name(worker: int, commands: Sequence[int], folder_of: int) -> str | None:
    """Name the test that ``commands``, the worker's children, belong to. This can block.

    Return None if the commands end before the name is known.
    """
    for pid in commands:
        with contextlib.suppress(psutil.Error, OSError):
            if name := _from_environment(psutil.Process(pid)):
                return name
    time.sleep(_STACK_AFTER_S)
    with contextlib.suppress(psutil.Error, OSError):
        command = psutil.Process(commands[0])
        # The command may not have reached its exec at the first try.
        name = _from_environment(command) or _from_stack(worker, psutil.Process(folder_of).cwd())
        return name or command.name()
    return None


def is_same_test(ours: str, lits: str) -> bool:
    """Whether our name for a test and the name that lit printed mean the same test.

    A name that did not come from lit itself has no suite, and its path may start in another folder.
    """
    if " :: " in ours:
        return ours == lits
    path, other = f"/{ours}", f"/{lits.partition(' :: ')[2]}"
    return path.endswith(other) or other.endswith(path)


def _from_environment(command: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.ZombieProcess):
        variables = command.environ()
        if name := variables.get("LIT_CURRENT_TESTCASE"):
            return str(name)
        # The googletest format runs each binary in shards, and asks it for a report.
        if variables.get("GTEST_OUTPUT", "").startswith("json:") and (words := command.cmdline()):
            shard = (variables.get("GTEST_SHARD_INDEX"), variables.get("GTEST_TOTAL_SHARDS"))
            return "/".join(filter(None, (os.path.basename(words[-1]), *shard)))
    return None


def _from_stack(worker: int, folder: str) -> str | None:
    """Name the test from the worker's stack, for a lit that is too old to set LIT_CURRENT_TESTCASE.

    lit's variable tmpBase is FOLDER/Output/NAME for the test FOLDER/NAME.
    """
    with contextlib.suppress(tools.StackError, ValueError, KeyError, TypeError):
        # Each of py-spy's levels of detail for locals lets a value be 128 characters longer.
        threads = pyspy.dump(worker, 8, 5)
        for frame in (frame for thread in threads for frame in thread["frames"]):
            for variable in frame["locals"] or ():
                if variable["name"] == "tmpBase" and "/Output/" in (variable["repr"] or ""):
                    test_folder, _, name = variable["repr"].strip("\"'").rpartition("/Output/")
                    return str(f"{test_folder}/{name}".removeprefix(f"{folder}/"))
    return None
