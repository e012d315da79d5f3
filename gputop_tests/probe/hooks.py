"""Hook decorators that suit every supported pluggy."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar, cast

import pytest

_STYLE = "wrapper" if "wrapper" in inspect.signature(pytest.hookimpl.__call__).parameters else "hookwrapper"
_Hook = TypeVar("_Hook")

first = pytest.hookimpl(tryfirst=True)
first_if_xdist = pytest.hookimpl(tryfirst=True, optionalhook=True)


def outermost(hook: _Hook) -> _Hook:
    """Mark a generator as a hook's outermost wrapper.

    It must end with ``return (yield)`` or the like, which both of pluggy's styles accept.
    """
    options: dict[str, Any] = {_STYLE: True, "tryfirst": True}
    return cast(_Hook, pytest.hookimpl(**options)(hook))
