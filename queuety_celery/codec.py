"""Users' values on their way to the database and back.

`prepare` checks a value once, as it comes in, and turns it into plain JSON data with kombu's type
tags. The engine moves that stored form around untouched; `revive` makes a handler's own copy.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Collection
from itertools import repeat
from json.encoder import encode_basestring_ascii
from typing import Any

import msgspec
from kombu.utils import json as kombu_json

from .errors import UnstorableValue

Json = Any

MISSING = object()
MAX_DEPTH = 100
_MAX_INT_BITS = 14_000  # Python refuses to parse more than 4,300 digits.
_TAG, _VALUE, _PLAIN_DICT = "__type__", "__value__", "queuety.dict"
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")

dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode
loads = json.JSONDecoder().decode
_entries = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_tagged: Callable[[object], Any] = kombu_json.JSONEncoder().default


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


def _prepare(value: Any, room: int) -> Json:
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE_PAIR.search(value):
            raise _Refused("it holds a UTF-16 surrogate pair. Decode the text properly, or store bytes.")
        return value
    if value is None:
        return None
    if isinstance(value, int):
        if value.bit_length() > _MAX_INT_BITS:
            raise _Refused("it has more than 4,200 digits. Store it as a string.")
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _Refused(f"JSON has no {value}. Use None, a string or a Decimal.")
        return value
    if not room:
        raise _Refused(f"it is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it.")
    if isinstance(value, dict):
        return _prepare_dict(value, room - 1)
    if isinstance(value, list | tuple):
        items: list[Json] = []
        try:
            for item in value:
                items.append(_prepare(item, room - 1))
        except _Refused as refused:
            refused.path.append(len(items))
            raise
        return items
    return _prepare_tagged(value, room - 1)


def _prepare_dict(value: dict[Any, Any], room: int) -> Json:
    prepared = {}
    for key, item in value.items():
        try:
            name = key if type(key) is str and key.isascii() else _prepare_key(key)
            if name in prepared:
                raise _Refused(f"two keys are both stored as {name!r}. Use string keys.")
            prepared[name] = _prepare(item, room)
        except _Refused as refused:
            refused.path.append(key)
            raise
    return stored_dict(prepared)


def stored_dict(entries: dict[str, Json]) -> Json:
    """The stored form of a dict of stored values. One that looks like a type tag is wrapped."""
    return (
        {_TAG: _PLAIN_DICT, _VALUE: [list(pair) for pair in entries.items()]} if _TAG in entries else entries
    )


def keys_of(stored: Json) -> list[str] | None:
    """The keys of a stored value, if it stands for a dict."""
    if not isinstance(stored, dict) or stored.get(_TAG, _PLAIN_DICT) != _PLAIN_DICT:
        return None
    return [key for key, _ in stored[_VALUE]] if _TAG in stored else list(stored)


def _prepare_key(key: object) -> str:
    if isinstance(key, bool) or not isinstance(key, str | int | float):
        raise _Refused(f"a key must be a string or a number, not {type(key).__name__}. Use a string key.")
    _prepare(key, 0)
    return str.__str__(key) if isinstance(key, str) else dumps(key)


def _prepare_tagged(value: object, room: int) -> Json:
    try:
        tagged = _tagged(value)
    except (TypeError, ValueError):
        tagged = None
    if isinstance(tagged, dict) and tagged.keys() == {_TAG, _VALUE}:
        return {_TAG: tagged[_TAG], _VALUE: _prepare(tagged[_VALUE], room)}
    if isinstance(tagged, str) and tagged == value:  # Django's lazy text
        return tagged
    raise _Refused(
        f"its type, {type(value).__name__}, would not come back as it is. Use JSON values, datetime, date, "
        "time, Decimal, UUID or bytes, or register the type with kombu.utils.json.register_type()."
    )


def _untag(data: dict[str, Any]) -> Any:
    if _TAG not in data:
        return data
    if data[_TAG] == _PLAIN_DICT:
        return dict(data[_VALUE])
    try:
        return kombu_json.object_hook(data)
    except ValueError as error:
        raise UnstorableValue(
            f"A stored {data[_TAG]!r} cannot be read in this process. Register its type here too, with "
            "kombu.utils.json.register_type()."
        ) from error


_loads_tagged = json.JSONDecoder(object_hook=_untag).decode


def revive(text: str) -> Any:
    """A fresh copy of the value that was stored as `text`."""
    return _loads_tagged(text) if _TAG in text else loads(text)


def restore(stored: Json) -> Any:
    """A fresh copy of the value whose stored form is `stored`."""
    return revive(dumps(stored))


def dumps_within(stored: Json, limit: int, name: str) -> str:
    text = dumps(stored)
    if len(text) > limit:
        raise UnstorableValue(
            f"{name} takes {len(text):,} bytes, and max_state_bytes allows {limit:,}. "
            "Keep large data elsewhere and pass a reference to it."
        )
    return text


def patch(entries: str, dropped: Collection[str]) -> str:
    """A change to a stored dict: keys to drop, if any, on a line before the entries to set."""
    return f"{dumps(list(dropped))}\n{entries}" if dropped else entries


def patched(*patches: str) -> str:
    """The dict that these patches build. Values stay text: parsing a large state outweighs most steps."""
    entries: dict[str, Any] = {}
    for each in patches:
        dropped, _, text = each.rpartition("\n")
        for key in loads(dropped) if dropped else ():
            entries.pop(key, None)
        try:
            entries |= _entries(text)
        except msgspec.DecodeError:  # It refuses a lone surrogate, which a state may hold.
            entries |= {key: dumps(value).encode() for key, value in loads(text).items()}
    values = map(str, entries.values(), repeat("ascii"))
    return "{" + ",".join(map("{}:{}".format, map(encode_basestring_ascii, entries), values)) + "}"


def combined(*patches: str) -> str:
    """One patch that does what these do in turn."""
    dropped = (key for each in patches for key in loads(each.rpartition("\n")[0] or "[]"))
    return patch(patched(*patches), dict.fromkeys(dropped))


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
    prepared: dict[str, Json] = prepare(payload, name)
    return prepared


def is_control_key(key: object) -> bool:
    return isinstance(key, str) and key.startswith("_")


def at_path(value: Any, path: str) -> Any:
    """The value under a key or a dotted path of keys and list indexes, or `MISSING`."""
    if isinstance(value, dict) and path in value:
        return value[path]
    for part in path.split("."):
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        elif isinstance(value, dict) and part in value:
            value = value[part]
        else:
            return MISSING
    return value


def digest(stored: Json) -> str:
    """The same for equal values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
