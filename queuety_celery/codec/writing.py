"""From a value to its stored form. What would not come back as it is gets refused, with its path."""

import math
import re
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum, Flag
from functools import lru_cache
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from kombu.utils import json as kombu_json

from ..errors import UnstorableValue
from . import classes, tags
from .reading import Unreadable, restore
from .tags import TAG, VALUE, tagged
from .text import Json, dumps

MAX_DEPTH = 100
_MAX_INT_BITS = 14_000  # Python refuses to parse more than 4,300 digits.
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_REGISTER = "register the type with kombu.utils.json.register_type()."

# Subclasses that have methods of their own, and yet equal their base and behave like it.
_ALIKE = {
    "asyncpg.pgproto.pgproto.UUID",
    "collections.OrderedDict",
    "django.utils.safestring.SafeString",
    "freezegun.api.FakeDate",
    "freezegun.api.FakeDatetime",
    "numpy.float64",
    "numpy.str_",
    "rest_framework.utils.serializer_helpers.ReturnDict",
    "rest_framework.utils.serializer_helpers.ReturnList",
}
_HARMLESS_METHODS = {"__new__", "__init__", "__annotate_func__"}

_kombu_tagged: Callable[[object], Any] = kombu_json.JSONEncoder().default
_registered: dict[type, tuple[str | None, Callable[[Any], Any]]] = kombu_json._encoders


class _Refused(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[object] = []


def prepare(value: object, name: str) -> Json:
    """The stored form of `value`, or an error that gives the path, from `name`, of what is wrong."""
    try:
        return _prepare(value, MAX_DEPTH)
    except _Refused as refused:
        path = "".join(f"[{part!r:.60}]" for part in refused.path[::-1][:12])
        raise UnstorableValue(f"{name}{path} cannot be stored: {refused.reason}") from None


def prepare_entries(entries: dict[Any, Any], name: str) -> dict[str, Json]:
    """The stored form of what is to be merged into a state. It holds no control key."""
    prepared: dict[str, Json] = prepare(entries, name)
    if TAG in prepared:
        key = next(key for key in entries if not isinstance(prepare(key, name), str))
        raise UnstorableValue(
            f"{name}[{key!r:.60}] cannot be stored: a key at the top level of the state must be a string, "
            f"not {type(key).__name__}. Convert the key, or put this dict under one."
        )
    return prepared


def prepare_payload(payload: object, name: str = "payload") -> dict[str, Json]:
    """The stored form of a dict that is going to be a workflow's state."""
    if payload is None:
        return {}
    if not isinstance(payload, dict):
        raise UnstorableValue(f"The {name} must be a dict, not {type(payload).__name__}. Put it under a key.")
    for key in payload:
        if is_control_key(key):
            raise UnstorableValue(
                f"{name}[{key!r}] cannot be stored: keys that start with '_' are control values. Rename it."
            )
    return prepare_entries(payload if type(payload) is dict else dict(payload.items()), name)


def is_control_key(key: object) -> bool:
    return isinstance(key, str) and key.startswith("_")


def _prepare(value: Any, room: int) -> Json:
    """`room` is how many more levels the value may have."""
    kind = type(value)
    if kind is str:
        if not value.isascii() and _SURROGATE_PAIR.search(value):
            raise _Refused("it holds a UTF-16 surrogate pair. Decode the text properly, or store bytes.")
        return value
    if kind is int:
        if value.bit_length() > _MAX_INT_BITS:
            raise _Refused("it has more than 4,200 digits. Store it as a string.")
        return value
    if value is None or kind is bool:
        return value
    if kind is float:
        if not math.isfinite(value):
            raise _Refused(f"JSON has no {value}. Use None, a string or a Decimal.")
        return value
    if room <= 0:
        raise _Refused(f"it is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it.")
    return _WRITERS.get(kind, _other)(value, room - 1)


def _list(value: Iterable[Any], room: int) -> Json:
    items: list[Json] = []
    try:
        for item in value:
            items.append(_prepare(item, room))
    except _Refused as refused:
        refused.path.append(len(items))
        raise
    return items


def _dict(value: dict[Any, Any], room: int) -> Json:
    prepared: dict[str, Json] = {}
    for key, item in value.items():
        if type(key) is not str:
            return _dict_with_any_keys(value, room, prepared)
        try:
            prepared[key if key.isascii() else _prepare(key, room)] = _prepare(item, room)
        except _Refused as refused:
            refused.path.append(key)
            raise
    return tags.stored_dict(prepared) if TAG in prepared else prepared


def _dict_with_any_keys(value: dict[Any, Any], room: int, done: dict[str, Json]) -> Json:
    """`done` are the entries that have been prepared already."""
    pairs = []
    for key, item in value.items():
        try:
            pairs.append([_prepare(key, room), done[key] if key in done else _prepare(item, room)])
        except _Refused as refused:
            refused.path.append(key)
            raise
    if all(isinstance(key, str) for key, _ in pairs):
        return tags.stored_dict(dict(pairs))
    return tagged(tags.DICT, pairs)


def _defaultdict(value: defaultdict[Any, Any], room: int) -> Json:
    for name, factory in tags.FACTORIES.items():
        if factory is value.default_factory:
            return tagged(tags.DEFAULTDICT, [name, _dict(value, room)])
    raise _Refused("this defaultdict's factory would be lost. Convert it with dict().")


def _sorted(value: Iterable[Any], room: int) -> Json:
    """A set's own order differs between processes, and a definition's hash must not."""
    return sorted(_list(value, room), key=dumps)


def _clock(value: datetime | time, room: int) -> Json:
    zone = _zone(value.tzinfo) if value.tzinfo else None
    if not value.fold and (zone is None or (zone[TAG] == tags.TIMEZONE and not zone[VALUE][1:])):
        return _by_kombu(value, room)  # ISO 8601 says it all.
    tag = tags.TIME if isinstance(value, time) else tags.DATETIME
    return tagged(tag, [value.isoformat(), zone, value.fold])


def _zone(zone: tzinfo, room: int = 0) -> Json:
    if type(zone) is ZoneInfo and zone.key:
        return tagged(tags.ZONE, zone.key)
    try:
        offset, name = zone.utcoffset(None), zone.tzname(None)
    except (AttributeError, TypeError, NotImplementedError):  # It needs a date, so it is not fixed.
        offset = name = None
    if offset is None:
        raise _Refused(
            f"its time zone, {zone!r:.80}, would come back as a fixed offset. "
            "Use a zoneinfo.ZoneInfo, made from its key, or convert it to UTC."
        )
    own_name = [] if name in (None, timezone(offset).tzname(None)) else [_prepare(name, 1)]
    return tagged(tags.TIMEZONE, [_prepare(offset, 1), *own_name])


def _other(value: Any, room: int) -> Json:
    kind = type(value)
    if isinstance(value, Unreadable):
        raise _Refused(f"{value} only stands for a value whose type this process does not know.")
    if _registered.get(kind, (None,))[0]:
        return _by_kombu(value, room)
    if isinstance(value, Enum):
        return _member(value, room)
    if isinstance(value, tuple) and hasattr(kind, "_field_defaults") and not getattr(value, "__dict__", None):
        fields = dict(zip(kind._fields, value, strict=True))
        return tagged(tags.NAMEDTUPLE, [_findable_name(kind), _dict(fields, room)])
    if (base := _base_of(kind)) and _is_alike(value, base):
        return _WRITERS[base](value, room)
    return _by_inherited_encoder(value, room, base)


def _member(member: Enum, room: int) -> Json:
    kind = type(member)
    named = kind.__members__.get(member._name_) is member
    if not (named or isinstance(member, Flag)):
        raise _Refused(f"{kind.__name__} has no member of this name. Store its value.")
    plain = [_WRITERS[base](member, room)] if (base := _base_of(kind)) else []
    return tagged(tags.ENUM, [_findable_name(kind), member._name_ if named else member._value_, *plain])


def _findable_name(kind: type) -> str:
    if classes.find(name := classes.name_of(kind)) is not kind:
        raise _Refused(
            f"its class could not be found again as {name}. Define it once, at the top level of a module."
        )
    return name


def _base_of(kind: type) -> type | None:
    return next((base for base in kind.__mro__ if base in _WRITERS), None)


def _is_alike(value: object, base: type) -> bool:
    """Whether nothing but the name of its class would be lost, if it came back as a `base`."""
    kind: type = type(value)
    if classes.qualified_name(kind) in _ALIKE:
        return True
    return _adds_nothing(kind, base) and not getattr(value, "__dict__", None)


@lru_cache(maxsize=256)
def _adds_nothing(kind: type, base: type) -> bool:
    return all(
        name in _HARMLESS_METHODS or (name.startswith("__") and not callable(attribute))
        for each in kind.__mro__
        if each not in base.__mro__
        for name, attribute in vars(each).items()
    )


def _by_kombu(value: object, room: int) -> Json:
    """kombu takes the first registered class that fits, which may be a base. The nearest comes first here."""
    nearest = next((_registered[kind] for kind in type(value).__mro__ if kind in _registered), None)
    try:
        encoded = tagged(nearest[0], nearest[1](value)) if nearest and nearest[0] else _kombu_tagged(value)
    except (TypeError, ValueError):
        encoded = None
    if isinstance(encoded, dict) and encoded.keys() == {TAG, VALUE}:
        return tagged(encoded[TAG], _prepare(encoded[VALUE], room))
    if isinstance(encoded, str) and encoded == value:  # Django's lazy text
        return _prepare(str.__str__(encoded), room)
    raise _Refused(
        f"its type, {type(value).__name__}, would not come back as it is. Convert it, or {_REGISTER}"
    )


def _by_inherited_encoder(value: object, room: int, base: type | None) -> Json:
    """An encoder that was registered for a base class will do, if its decoder restores the subclass."""
    if base is None or any(kind in _registered and kind not in _WRITERS for kind in type(value).__mro__):
        if isinstance(stored := _by_kombu(value, room), str):
            return stored
        try:
            base = type(restore(stored))
        except UnstorableValue as error:
            raise _Refused(str(error)) from error
        if type(value) is base or (isinstance(value, base) and _is_alike(value, base)):
            return stored
    raise _Refused(
        f"its type, {type(value).__name__}, would come back as {base.__name__}. Convert it, or {_REGISTER}"
    )


def _path(tag: str) -> Callable[[Any, int], Json]:
    return lambda value, room: tagged(tag, _prepare(str(value), room))


# Each also takes an instance of a subclass, and stores what its base holds.
_WRITERS: dict[type, Callable[[Any, int], Json]] = {
    dict: _dict,
    list: _list,
    str: lambda value, room: _prepare(str.__str__(value), room),
    int: lambda value, room: _prepare(int.__int__(value), room),
    float: lambda value, room: _prepare(float.__float__(value), room),
    tuple: lambda value, room: tagged(tags.TUPLE, _list(value, room)),
    set: lambda value, room: tagged(tags.SET, _sorted(value, room)),
    frozenset: lambda value, room: tagged(tags.FROZENSET, _sorted(value, room)),
    Counter: lambda value, room: tagged(tags.COUNTER, _dict(value, room)),
    defaultdict: _defaultdict,
    bytearray: lambda value, _: tagged(tags.BYTEARRAY, b64encode(value).decode()),
    timedelta: lambda value, _: tagged(tags.TIMEDELTA, [value.days, value.seconds, value.microseconds]),
    **dict.fromkeys((datetime, time), _clock),
    **dict.fromkeys((ZoneInfo, timezone), _zone),
    **dict.fromkeys((date, Decimal, UUID, bytes), _by_kombu),
    **{kind: _path(tag) for kind, tag in tags.PATHS.items()},
}
