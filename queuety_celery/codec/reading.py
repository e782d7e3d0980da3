"""From the stored form to a value, and what stands for one that this process cannot read."""

import json
from base64 import b64decode
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import datetime, time, timedelta, timezone
from enum import Enum, Flag
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from kombu.utils import json as kombu_json

from ..errors import UnstorableValue
from . import classes, tags
from .tags import TAG, VALUE
from .text import Json, dumps, loads

MISSING = object()


class Unreadable:
    """Stands, in a status or a timeline, for a value whose type this process does not know."""

    def __init__(self, stored: Json) -> None:
        self.type = _type_name(stored)
        self._text = dumps(stored)
        self._member = f".{stored[VALUE][1]}" if stored[TAG] == tags.ENUM else ""

    def __repr__(self) -> str:
        return f"<unreadable: {self.type}{self._member}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unreadable) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


class _Compared(Unreadable):
    """Refuses to guess: two encodings of a registered type may differ and yet hold the same value."""

    def __eq__(self, other: object) -> bool:
        if (same := super().__eq__(other)) or self._member:
            return same
        if isinstance(other, Unreadable) and other.type == self.type:
            revive(self._text)  # This raises the error that says why it cannot be read.
        return False

    __hash__ = Unreadable.__hash__


def revive(text: str) -> Any:
    """A fresh copy of the value that was stored as `text`."""
    return _loads_tagged(text) if TAG in text else loads(text)


def restore(stored: Json) -> Any:
    """A fresh copy of the value whose stored form is `stored`."""
    return revive(dumps(stored))


def preview(text: str, placeholder: type[Unreadable] = Unreadable) -> Any:
    """Like `revive`, with a placeholder for each part that cannot be read here. Never for a handler."""
    try:
        return revive(text)
    except UnstorableValue:
        return _salvage(placeholder, loads(text))


def comparable(text: str) -> Any:
    """A value as the engine looks at it: flattened, so that it equals what a webhook sends for it."""
    return preview(tags.flattened_text(text), _Compared)


def at_path(value: Any, path: str) -> Any:
    """The value under a key or a dotted path of keys and indexes, or `MISSING`."""
    if isinstance(value, dict) and path in value:
        return value[path]
    for part in path.split("."):
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, dict):
            value = next((item for key, item in value.items() if str(key) == part), MISSING)
        elif isinstance(value, list | tuple) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return MISSING
    return value


def _untag(data: dict[str, Any]) -> Any:
    if TAG not in data:
        return data
    try:
        return read(data[VALUE]) if (read := _READERS.get(data[TAG])) else kombu_json.object_hook(data)
    except Exception as error:  # A registered decoder may raise anything, as when it lacks a key.
        raise UnstorableValue(
            f"A stored {_type_name(data)!r} cannot be read in this process. {_remedy(data[TAG], error)}"
        ) from error


def _type_name(data: dict[str, Any]) -> str:
    by_class = data[TAG] in (tags.ENUM, tags.NAMEDTUPLE)
    return str(data[VALUE][0]).replace(":", ".") if by_class else str(data[TAG])


def _remedy(tag: str, error: Exception) -> str:
    if tag in _READERS:
        return str(error.args[0] if isinstance(error, KeyError) else error)
    if tag in kombu_json._decoders:
        return f"Its decoder raised {type(error).__name__}."
    return "Register its type here too, with kombu.utils.json.register_type()."


def _salvage(placeholder: type[Unreadable], stored: Json) -> Any:
    """From the top down, so that no registered decoder is ever given a placeholder."""
    inner = partial(_salvage, placeholder)
    if isinstance(stored, list):
        return list(map(inner, stored))
    if not isinstance(stored, dict):
        return stored
    if TAG not in stored:
        return dict(zip(stored, map(inner, stored.values()), strict=True))
    try:
        if stored[TAG] in _CONTAINERS:
            return _untag(stored | {VALUE: inner(stored[VALUE])})
        return restore(stored)
    except UnstorableValue:
        return placeholder(stored)


def _loaded(name: str, base: type) -> Any:
    if not ((kind := classes.find(name)) and issubclass(kind, base)):
        raise LookupError(f"Import {name.partition(':')[0]} here too, and keep the class's name in it.")
    return kind


def _member(parts: list[Any]) -> Any:
    name, member, *_ = parts
    if isinstance(member, int):
        return _loaded(name, Flag)(member)
    if member not in (members := _loaded(name, Enum).__members__):
        raise LookupError(f"It has no member {member} any more. Keep that name, as an alias if need be.")
    return members[member]


def _namedtuple(parts: list[Any]) -> Any:
    kind = _loaded(parts[0], tuple)
    if (fields := kind._field_defaults | parts[1]).keys() != set(kind._fields):
        raise LookupError(f"Its fields were {', '.join(parts[1])}. Keep them, and give new ones defaults.")
    return kind._make(map(fields.get, kind._fields))


def _clock(parse: Callable[[str], datetime | time], parts: list[Any]) -> datetime | time:
    text, zone, fold = parts
    return parse(text).replace(tzinfo=zone, fold=fold)


_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    tags.DICT: dict,
    tags.COUNTER: Counter,
    tags.DEFAULTDICT: lambda parts: defaultdict(tags.FACTORIES[parts[0]], parts[1]),
    tags.TUPLE: tuple,
    tags.NAMEDTUPLE: _namedtuple,
    tags.SET: set,
    tags.FROZENSET: frozenset,
}
_READERS: dict[str, Callable[[Any], Any]] = {
    **_CONTAINERS,
    tags.ENUM: _member,
    tags.DATETIME: partial(_clock, datetime.fromisoformat),
    tags.TIME: partial(_clock, time.fromisoformat),
    tags.ZONE: ZoneInfo,
    tags.TIMEZONE: lambda parts: timezone(*parts),
    tags.TIMEDELTA: lambda parts: timedelta(*parts),
    tags.BYTEARRAY: lambda text: bytearray(b64decode(text)),
    **{tag: kind for kind, tag in tags.PATHS.items()},
}
_loads_tagged = json.JSONDecoder(object_hook=_untag).decode
