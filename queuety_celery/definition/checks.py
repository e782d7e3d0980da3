"""Checks of the plain arguments that many calls share."""

from collections.abc import Collection, Iterable
from datetime import timedelta
from difflib import get_close_matches
from enum import StrEnum
from typing import TypeVar

from ..errors import DefinitionError, QueuetyError

Duration = float | timedelta
Choice = TypeVar("Choice", bound=StrEnum)
_Error = type[QueuetyError]

MAX_NAME_BYTES = 255
_MAX_SECONDS = 100 * 366 * 86_400


def seconds(value: object, what: str, *, positive: bool = False, error: _Error = DefinitionError) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise error(f"{what} must be a number of seconds or a timedelta, not {value!r}.")
    if not 0 <= number <= _MAX_SECONDS or (positive and not number):
        least = "be more than zero" if positive else "not be negative"
        raise error(f"{what} must {least}, and be at most 100 years; it is {value!r}.")
    return float(number)


def count(value: object, what: str, *, least: int = 1, error: _Error = DefinitionError) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**63:
        raise error(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return value


def name(value: object, what: str, *, error: _Error = DefinitionError) -> str:
    if not isinstance(value, str) or not value:
        raise error(f"{what} must be a string that is not empty, not {value!r:.80}.")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise error(f"{what} {value!r:.80} is not valid Unicode. Remove its lone surrogate.") from None
    if size > MAX_NAME_BYTES:
        raise error(f"{what} takes {size:,} bytes, and at most {MAX_NAME_BYTES} are allowed. Shorten it.")
    return str.__str__(value)


def state_key(value: object, what: str) -> str:
    key = name(value, what)
    if key.startswith("_"):
        raise DefinitionError(f"{what} cannot be {key!r}: keys that start with '_' are control values.")
    return key


def choice(value: object, choices: type[Choice], what: str, *, error: _Error = DefinitionError) -> Choice:
    for member in choices:
        if member == value:
            return member
    raise error(f"{what} must be one of {listing(member.value for member in choices)}, not {value!r}.")


def listing(names: Iterable[object], most: int = 30, *, quoted: bool = True) -> str:
    shown = [repr(name) if quoted else str(name) for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more or "none"


def suggestion(wrong: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(wrong, list(known), 1))


def known_options(given: Iterable[str], known: Collection[str]) -> None:
    for option in given:
        if option not in known:
            advice = suggestion(option, known) or f" The options are {listing(known)}."
            raise DefinitionError(f"There is no option {option!r}.{advice}")


def workflow_id(value: object) -> int | None:
    """An integer, or a string of digits, that could be a workflow's id."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20:
        value = int(value)
    return value if isinstance(value, int) and not isinstance(value, bool) and 0 <= value < 2**63 else None
