"""Events to and from lines of JSON. Reading checks every type: a line may be damaged or come from another host."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import types
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any, TypeVar

from gputop_tests.model.events import EVENT_TYPES, Event, TestEnd, TestStart

FORMAT_VERSION = 1
MAX_LINE_BYTES = 4 * 1024 * 1024

_HUGE = 2**63

_TEXT, _NUMBER = rb'"([ !#-\[\]-~]*)"', rb"(\d{1,10}(?:\.\d+)?)"
# Nearly every line of a recording is a test's start or end, and this reads one as ``encode`` writes it three times as
# fast as the general way. The last group is missing if the line goes on, as with a failure's report.
TEST_LINE = re.compile(
    rb'\{"v":1,"type":"test_(?:(start)|end)","time":%b,"worker":%b,"test":%b,' % (_NUMBER, _TEXT, _TEXT)
    + rb'(?(1)"usual_s":(?:null|%b)|"outcome":"(\w+)","duration_s":%b,"detail":(?:null|(?=")))' % (_NUMBER, _NUMBER)
    + rb'((?:,"quiet_s":null)?\}\r?\n\Z)?'
)

_T = TypeVar("_T")
_Reader = Callable[[Any], Any]


class BadLine(ValueError):
    """The line is not an event."""


def to_plain(value: Any) -> dict[str, Any]:
    """One dataclass as a dict; use it as ``json.dumps(..., default=to_plain)`` for nested ones."""
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def without_defaults(value: Any) -> Any:
    """Turn observations into plain data for ``from_plain``, leaving out the many fields that hold their default."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: without_defaults(each) for field, each in fields if each != field.default}
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: without_defaults(each) for key, each in value.items()}
    if isinstance(value, tuple | frozenset):
        return [without_defaults(each) for each in value]
    return value.value if isinstance(value, Enum) else value


_dumps = json.JSONEncoder(separators=(",", ":"), default=to_plain, check_circular=False).encode
_scan = json.JSONDecoder().raw_decode


def encode(event: Event) -> bytes:
    line = _test_line(event) or _dumps({"v": FORMAT_VERSION, "type": event.type, **vars(event)})
    most = 4096
    while len(line) >= MAX_LINE_BYTES:
        line, most = _dumps(_cut(json.loads(line), most)), most // 2
    return line.encode() + b"\n"


def _test_line(event: Event) -> str | None:
    """What ``_dumps`` gives for a test's start or plain end, in a quarter of the time."""
    if type(event) is TestStart:
        rest = f'"usual_s":{"null" if event.usual_s is None else event.usual_s}'
    elif type(event) is TestEnd and (event.detail, event.quiet_s) == (None, None) and math.isfinite(event.duration_s):
        rest = f'"outcome":{_quoted(event.outcome)},"duration_s":{event.duration_s},"detail":null,"quiet_s":null'
    else:
        return None
    names = f'"worker":{_quoted(event.worker)},"test":{_quoted(event.test)}'
    return f'{{"v":{FORMAT_VERSION},"type":"{event.type}","time":{event.time},{names},{rest}}}'


def _cut(value: Any, most: int) -> Any:
    """Truncate long lists, dicts and strings, because a reader skips a line that is too long."""
    if isinstance(value, dict):
        return {key: _cut(each, most) for key, each in list(value.items())[: max(most, 64)]}
    if isinstance(value, list):
        return [_cut(each, most) for each in value[:most]]
    return value[: max(most, 64)] if isinstance(value, str) else value


def decode(line: bytes | str) -> Event | None:
    """The line's event, or None when its type is one that this version does not know."""
    if isinstance(line, bytes) and (found := TEST_LINE.match(line)) and found[8]:
        is_start, at, worker, test, usual_s, outcome, took_s, _ = found.groups()
        time, worker, test = float(at), worker.decode(), test.decode()
        if is_start:
            return TestStart(time=time, worker=worker, test=test, usual_s=float(usual_s) if usual_s else None)
        return TestEnd(time=time, worker=worker, test=test, outcome=outcome.decode(), duration_s=float(took_s))
    try:
        fields = loads(line)
    except (ValueError, RecursionError) as error:
        raise BadLine(f"not JSON: {error}") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("type"), str) or "time" not in fields:
        raise BadLine("not an event: it needs a type and a time")
    kind = EVENT_TYPES.get(fields["type"])
    return None if kind is None else from_plain(kind, fields)


def loads(line: bytes | str) -> Any:
    """A faster ``json.loads`` for short lines, where checking the encoding and white space takes half the time."""
    if isinstance(line, bytes) and line[:1] in b"[{":
        text = line.decode(errors="surrogatepass")
        value, end = _scan(text)
        if text[end:] in "\n":
            return value
    return json.loads(line)


def from_plain(kind: type[_T], fields: Any) -> _T:
    """Build a dataclass from parsed JSON, skipping the fields that it does not have."""
    try:
        return _reader(kind)(fields)  # type: ignore[arg-type, no-any-return]
    except (TypeError, OverflowError) as error:
        raise BadLine(f"bad {kind.__name__}: {error}") from None


@cache
def _reader(hint: Any) -> _Reader:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin in (tuple, frozenset):
        item = _reader(arguments[0])
        return lambda value: origin(map(item, _checked(list, value)))
    if origin is Mapping:
        item = _reader(arguments[1])
        return lambda value: {int(key): item(each) for key, each in _checked(dict, value).items()}
    if isinstance(hint, type) and issubclass(hint, Enum):
        return hint
    if origin is dict:
        item = _reader(arguments[1])
        return lambda value: {key: item(each) for key, each in _checked(dict, value).items()}
    if isinstance(hint, type) and (dataclasses.is_dataclass(hint) or hasattr(hint, "_fields")):
        return _dataclass_reader(hint)
    if hint in (float, int):
        return _number if hint is float else _integer
    return lambda value: value if type(value) is hint else _checked(hint, value)


def _dataclass_reader(kind: Any) -> _Reader:
    hints = typing.get_type_hints(kind)
    names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
    readers = {name: _reader(hints[name]) for name in names}
    # Most fields are texts and nulls, which need no more than a look at their type.
    plain = {(name, each) for name in readers for each in (str, bool, types.NoneType) if _allows(hints[name], each)}

    def read(value: Any) -> Any:
        fields = {}
        for name, each in _checked(dict, value).items():
            if (name, type(each)) in plain:
                fields[name] = each
            elif name in readers:
                fields[name] = readers[name](each)
        return kind(**fields)

    return read


def _allows(hint: Any, kind: type) -> bool:
    return hint is kind or (typing.get_origin(hint) is types.UnionType and kind in typing.get_args(hint))


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not -_HUGE < value < _HUGE:
        raise TypeError("expected a number of a sensible size")
    return float(value)


def _integer(value: Any) -> int:
    if type(value) is not int or not -_HUGE < value < _HUGE:
        raise TypeError("expected a whole number of a sensible size")
    return value


def _checked(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value
