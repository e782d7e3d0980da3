"""Whether a signal's data passes a wait's `match_payload` and `correlation_key`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import UUID

from .. import codec
from ..definition.model import SignalWait
from ..errors import UnstorableValue
from ..store.tables.workflows import Waiting


def fits(step: SignalWait, waiting: Waiting, text: str) -> bool:
    if not (step.match_payload or waiting.correlation):
        return True
    data = codec.comparable(text)
    if step.match_payload and not _includes(data, codec.comparable(step.match_payload)):
        return False
    if step.correlation_key and waiting.correlation:
        return _agree(
            codec.at_path(data, step.correlation_key), codec.comparable(waiting.correlation), _same_id
        )
    return True


def _includes(data: Any, part: Any) -> bool:
    if not isinstance(part, dict):
        return _agree(data, part, _equal)
    return isinstance(data, dict) and all(key in data and _includes(data[key], part[key]) for key in part)


def _agree(one: Any, other: Any, same: Callable[[Any, Any], bool]) -> bool:
    """Compare part by part. A tuple agrees with a list, which is all that a webhook's JSON can make of it."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(_agree(a, b, same) for a, b in zip(one, other, strict=True))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_agree(one[key], other[key], same) for key in one)
    return same(one, other)


def _equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)
    except UnstorableValue:  # Only a process that knows the type can tell.
        raise
    except Exception:  # As for money in two currencies. The signals behind this one must get their turn.
        return False


def _same_id(one: Any, other: Any) -> bool:
    return _equal(one, other) or _spells(one, other) or _spells(other, one)


def _spells(text: Any, value: Any) -> bool:
    if isinstance(text, str) and isinstance(value, UUID):
        with suppress(ValueError):
            return UUID(text) == value
    return isinstance(value, int) and not isinstance(value, bool) and text == f"{value:d}"
