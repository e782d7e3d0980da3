"""Values as the JSON that people read, and the JSON that they type."""

import json
import re
from collections.abc import Callable
from datetime import datetime, time
from enum import Enum
from itertools import count, repeat
from typing import Any
from zoneinfo import ZoneInfo

from ..errors import InvalidArgument
from .text import Json
from .writing import MAX_DEPTH

_PLACEHOLDER = re.compile(r'(?<!\\)"(<unreadable: [^"]+>)(?: \(\d+\))?"')


def describe(value: object) -> str:
    """A value that JSON has no form for, in words."""
    if isinstance(value, datetime | time):
        return value.isoformat() + (f"[{value.tzinfo}]" if isinstance(value.tzinfo, ZoneInfo) else "")
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name or value.value}"
    return str(value)


def displayable(value: object, other: Callable[[Any], Json] = describe, most: int | None = None) -> Json:
    """Plain JSON data, in which `other` speaks for the rest. It ends after `most` items in all."""
    allowance = repeat(None) if most is None else repeat(None, most)

    def plain(value: Any) -> Json:
        if value is None or type(value) in (str, int, float, bool):
            return value
        if type(value) in (set, frozenset):
            value = sorted(value, key=repr)
        if isinstance(value, Enum) or not isinstance(value, dict | list | tuple):
            return other(value)
        if not isinstance(value, dict):
            return [plain(item) for item, _ in zip(value, allowance, strict=False)]
        shown: dict[str, Json] = {}
        for (key, item), _ in zip(value.items(), allowance, strict=False):
            name = text if isinstance(text := plain(key), str) else json.dumps(text, ensure_ascii=False)
            if name in shown:  # 1 and "1" must both be seen.
                name = next(each for number in count(2) if (each := f"{name} ({number})") not in shown)
            shown[name] = plain(item)
        return shown

    return plain(value)


def parse_typed(text: str | bytes, source: str) -> Any:
    """What is not JSON raises `JSONDecodeError` or `UnicodeDecodeError`."""
    try:
        value = json.loads(text, parse_int=_integer)
        placeholder = _PLACEHOLDER.search(json.dumps(value))
    except RecursionError:
        raise InvalidArgument(
            f"The JSON in {source} is nested more than {MAX_DEPTH} deep. Flatten it."
        ) from None
    if placeholder:
        raise InvalidArgument(
            f"The JSON in {source} holds {placeholder[1]:.200}, which only stands for a value that could "
            "not be shown. Leave it out."
        )
    return value


def _integer(digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        raise InvalidArgument(f"A number has {len(digits):,} digits. Put it in double quotes.") from None
