"""Digests of how far suspended coroutines' loops have got. No value leaves the process, and no user code is run."""

from __future__ import annotations

import gc
import operator
import re
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any

INSTALLED = r"[/\\]lib(64)?[/\\]python|-packages[/\\]"
_NUMBERED_WORD = r"[\w.:-]*\d[\w.:-]*"
_COLLECTIONS = (list, tuple, set, deque, dict)
_SEQUENCES: tuple[Any, ...] = ([], (), range(0), "", set(), deque(), {}, {}.values(), {}.items())
_ITERATORS: tuple[type, ...] = (*(type(iter(each)) for each in _SEQUENCES), type(reversed([])))
_MAX_ITEMS, _MAX_DEPTH, _MAX_TEXT = 20, 3, 200
# A whole number this large is most likely a time.
_CLOCKLIKE = 10**9


class Dwindling:
    """A count that shows progress only as it falls. A stuck loop can keep adding to it."""

    def __init__(self) -> None:
        self._count = self._sign = 0

    def sign(self, count: int) -> int:
        if count < self._count:
            self._sign = count
        self._count = count
        return self._sign


def mark(tasks: list[dict[str, Any]], chains: Iterable[Iterable[tuple[Any, Any]]], joined: int) -> list[int]:
    """Hashes of the user's own functions in the test's task and those that it awaits, and of the signs that they hold.

    ``chains`` has the coroutines of each of the described tasks, with their frames. ``joined`` is a sign of how
    many tasks are left of those that others wait for as a group.
    """
    own = {each["name"] for each in tasks if each["is_main"] or any(at[2].startswith("test") for at in each["frames"])}
    while more := {name for each in tasks if each["name"] in own for name in each["awaits"]} - own:
        own |= more
    functions, signs = [], []
    for coroutine, frame in (link for each, chain in zip(tasks, chains) if each["name"] in own for link in chain):
        if not re.search(INSTALLED, frame.f_code.co_filename):
            # Unlike f_locals, this has the iterators of `for` loops, and keeps nothing alive.
            held = gc.get_referents(coroutine, frame)
            values = (each for each in held if each is not frame.f_globals and each is not frame.f_builtins)
            functions.append(frame.f_code.co_name)
            signs += [repr(sign) for sign in map(_sign, values) if sign is not None]
    return [hash(frozenset(functions)), hash((frozenset(signs), joined))]


def _sign(value: Any, depth: int = 0) -> object:
    """What a value says of its loop's progress. A loop that is stuck has counters, clocks and fresh objects too."""
    kind = type(value)
    if kind in _ITERATORS:
        return operator.length_hint(value)
    if kind is str:
        return re.sub(_NUMBERED_WORD, "", value[:_MAX_TEXT]), len(value) > _MAX_TEXT and len(value)
    if kind is int:
        return value if depth and value < _CLOCKLIKE else None
    if kind in (enumerate, zip) and depth < _MAX_DEPTH:
        inner = [item for each in gc.get_referents(value) for item in (each if type(each) is tuple else (each,))]
        return [_sign(each) for each in inner if type(each) in _ITERATORS]
    if kind in _COLLECTIONS and depth < _MAX_DEPTH:
        items = islice(value.values() if kind is dict else value, _MAX_ITEMS)
        return len(value), [_sign(each, depth + 1) for each in items]
    return None
