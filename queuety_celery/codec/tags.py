"""The type tags, and what can be told from a stored value without loading any of its types.

The form of a tag is kombu's, and so are the tags of dates, decimals, UUIDs, bytes and registered types.
"""

from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath

from .text import Json, dumps, loads

TAG, VALUE = "__type__", "__value__"

_OURS = "queuety."
DICT = "queuety.dict"  # Pairs, where a key is not a string or is TAG.
COUNTER = "queuety.counter"  # A dict.
DEFAULTDICT = "queuety.defaultdict"  # The factory's name, and a dict.
TUPLE = "queuety.tuple"
NAMEDTUPLE = "queuety.namedtuple"  # The class's name, and a dict of the fields.
SET = "queuety.set"
FROZENSET = "queuety.frozenset"
ENUM = "queuety.enum"  # The class's name; the member's, or a flag's bits; and its value, if it equals that.
DATETIME = "queuety.datetime"  # ISO 8601, the zone and the fold.
TIME = "queuety.time"  # The same.
ZONE = "queuety.zone"
TIMEZONE = "queuety.timezone"  # The offset and, if it has one, the name.
TIMEDELTA = "queuety.timedelta"  # Days, seconds and microseconds.
BYTEARRAY = "queuety.bytearray"
PATHS = {
    kind: _OURS + kind.__name__.lower() for kind in (PosixPath, WindowsPath, PurePosixPath, PureWindowsPath)
}
FACTORIES = {repr(factory): factory for factory in (None, bool, int, float, str, list, dict, set)}


def tagged(tag: str, value: Json) -> Json:
    return {TAG: tag, VALUE: value}


def tag_of(stored: Json) -> str | None:
    return stored.get(TAG) if isinstance(stored, dict) else None


def stored_dict(entries: dict[str, Json]) -> Json:
    """The stored form of a dict of stored values. One that looks like a type tag is wrapped."""
    return tagged(DICT, [list(pair) for pair in entries.items()]) if TAG in entries else entries


def entries_of(stored: Json) -> list[tuple[Json, Json]] | None:
    """The stored keys and values, if `stored` stands for a dict."""
    if (tag := tag_of(stored)) is None:
        return list(stored.items()) if isinstance(stored, dict) else None
    if tag in (COUNTER, DEFAULTDICT):
        return entries_of(stored[VALUE] if tag == COUNTER else stored[VALUE][1])
    return [(key, item) for key, item in stored[VALUE]] if tag == DICT else None


def items_of(stored: Json) -> list[Json] | None:
    """The stored items, if `stored` stands for a list, a tuple or a set."""
    if (tag := tag_of(stored)) == NAMEDTUPLE:
        return list(stored[VALUE][1].values())
    items = stored[VALUE] if tag in (TUPLE, SET, FROZENSET) else stored
    return items if isinstance(items, list) else None


def flattened(stored: Json) -> Json:
    """The stored form of what kombu's JSON would make of a value.

    Tuples become lists, keys strings, zones offsets, and a member of a `(str, Enum)` or the like its
    value. What kombu would refuse stays as it is.
    """
    if (tag := tag_of(stored)) in (SET, FROZENSET):
        return stored
    if (items := items_of(stored)) is not None:
        return list(map(flattened, items))
    if (entries := entries_of(stored)) is not None:
        values = [flattened(item) for _, item in entries]
        names = [_key_as_text(flattened(key)) for key, _ in entries]
        if None in names or len(set(names)) < len(names):
            return tagged(DICT, [[key, item] for (key, _), item in zip(entries, values, strict=True)])
        return stored_dict(dict(zip(map(str, names), values, strict=True)))
    if tag in (DATETIME, TIME):
        return tagged(tag.removeprefix(_OURS), stored[VALUE][0])
    return flattened(stored[VALUE][2]) if tag == ENUM and stored[VALUE][2:] else stored


def flattened_text(text: str) -> str:
    return dumps(flattened(loads(text))) if _OURS in text else text


def _key_as_text(key: Json) -> str | None:
    return key if isinstance(key, str) else None if isinstance(key, dict | list) else dumps(key)
