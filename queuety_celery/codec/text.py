"""The stored form as text, and changes to a stored dict."""

import hashlib
import json
from collections.abc import Collection
from itertools import repeat
from json.encoder import encode_basestring_ascii
from typing import Any

import msgspec

from ..errors import UnstorableValue

Json = Any

dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode
loads = json.JSONDecoder().decode
_entries = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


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


def digest(stored: Json) -> str:
    """The same for equal values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
