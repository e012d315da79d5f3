"""Recordings written straight from events, for the commands that only read them."""

import itertools

from gputop_tests.model import codec
from gputop_tests.model import events as ev

_starts = itertools.count(1)


def write(folder, *events, command=("pytest",), cwd="/", **environment):
    """Each is a later run than the one before."""
    at = 1e9 + 1000 * next(_starts)
    head = [ev.RunStart(command=command, pid=1, host="runner-7", cwd=str(cwd)), ev.Environment(facts=environment)]
    flat = [*head, *(each for event in events for each in (event if isinstance(event, list) else [event]))]
    for event in flat:
        event.time = at
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "events.jsonl").write_bytes(b"".join(map(codec.encode, flat)))
    return folder


def ran(test, duration_s=1.0, outcome="passed", worker="main"):
    return [
        ev.TestStart(worker=worker, test=test),
        ev.TestEnd(worker=worker, test=test, outcome=outcome, duration_s=duration_s),
    ]


def hung(test, worker="main", id=1):
    fields = {"pid": 1, "phase": "call", "kind": "futex", "quiet_s": 60.0, "summary": "", "confidence": "likely"}
    return [ev.TestStart(worker=worker, test=test), ev.Hang(id=id, worker=worker, test=test, **fields)]
