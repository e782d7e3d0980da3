"""Whether two revived values are the same, for idempotency keys."""

from contextlib import suppress
from datetime import UTC, datetime, time
from enum import Enum
from typing import Any

from .text import dumps
from .writing import prepare

_EPOCH = datetime.fromtimestamp(0, UTC)


def equal(one: Any, other: Any) -> bool:
    """Like `==`, but a bool is no number, aware datetimes are instants, and a value equals its copy."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(equal(item, other[key]) for key, item in one.items())
    if any(isinstance(one, kind) and isinstance(other, kind) for kind in (list, tuple)):
        return len(one) == len(other) and all(map(equal, one, other))
    if isinstance(one, bool) or isinstance(other, bool):
        return one is other
    if all(isinstance(each, datetime) and each.tzinfo for each in (one, other)):
        return bool(one - _EPOCH == other - _EPOCH)  # Within one zone, == ignores the fold.
    if isinstance(one, time) and isinstance(other, time) and not (one.utcoffset() or other.utcoffset()):
        return one == other and one.tzinfo == other.tzinfo  # A zone has no offset here, so == ignores it.
    if isinstance(one, Enum) and isinstance(other, Enum):
        return one is other
    with suppress(Exception):  # A signalling NaN, an array, or money in two currencies gives no answer.
        if one == other:
            return True
        if type(one) is type(other) and one.__eq__(other) is NotImplemented:  # Go by the attributes.
            state = one.__getstate__()
            if state is not None and equal(state, other.__getstate__()):
                return True
    with suppress(ValueError):
        return dumps(prepare(one, "")) == dumps(prepare(other, ""))
    return False
