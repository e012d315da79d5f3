"""Times as users write them, in options and markers."""

import math
import re

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_DURATION = re.compile(rf"(?:{_NUMBER}\s*h)?\s*(?:{_NUMBER}\s*m(?:in)?)?\s*(?:{_NUMBER}\s*s?)?")


def seconds(text: str) -> float:
    found = _DURATION.fullmatch(text.strip().lower())
    parts = zip(found.groups(), (3600, 60, 1), strict=True) if found else ()
    total = sum(float(count or 0) * scale for count, scale in parts)
    if not 0 < total < math.inf:
        raise ValueError(f"'{text}' is not a time above zero. Write seconds, or use units: 90, 90s, 5m, 1h30m.")
    return total
