"""Types of an application's own, and a value of each type that is stored."""

import datetime as dt
import enum
import secrets
import sys
import types
import uuid
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple
from zoneinfo import ZoneInfo

from kombu.utils import json as kombu_json

NEW_YORK = ZoneInfo("America/New_York")
MEETING = dt.datetime(2027, 3, 10, 9, tzinfo=NEW_YORK)
TWICE = dt.datetime(2027, 11, 7, 1, 30, tzinfo=NEW_YORK)  # The clocks go back at 2:00.


class Status(str, enum.Enum):  # noqa: UP042
    PAID = "paid"
    OPEN = "open"


class Size(enum.IntEnum):
    LARGE = 3


class Colour(enum.Enum):
    RED = object()


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Line(NamedTuple):
    sku: str
    size: Size


@dataclass(frozen=True)
class Card:
    """Its encoding differs each time, as a cipher's does."""

    number: str


class Token:
    """The same, and it has no __eq__."""

    def __init__(self, number):
        self.number = number


@dataclass(eq=False)
class Money:
    amount: int
    currency: str

    def __eq__(self, other):
        if self.currency != other.currency:
            raise TypeError("The currencies differ")
        return self.amount == other.amount


kombu_json.register_type(Money, "tests.money", vars, lambda fields: Money(**fields))


def register_encrypted(kind):
    kombu_json.register_type(
        kind,
        f"tests.{kind.__name__.lower()}",
        lambda value: secrets.token_hex(8) + value.number[::-1],
        lambda text: kind(text[16:][::-1]),
    )


register_encrypted(Card)
register_encrypted(Token)

EVERYDAY = {
    "zone": [MEETING, dt.time(9, tzinfo=NEW_YORK), NEW_YORK, dt.UTC],
    "fold": [TWICE, TWICE.replace(fold=1), dt.datetime(2027, 1, 1, fold=1), dt.time(1, fold=1)],
    "named offset": dt.datetime(2027, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=1), "CET")),
    "number keys": {7: 30, "7": 31, 2.5: 32},
    "other keys": {None: 1, True: 2, (1, "a"): 3, uuid.UUID(int=1): 4, dt.date(2027, 1, 1): 5, Size.LARGE: 6},
    "tuples": (1, [2, (3,)], ()),
    "sets": [{1, 2}, frozenset({(1, 2)}), set()],
    "timedelta": [dt.timedelta(days=-1, microseconds=1), dt.timedelta.max],
    "paths": [Path("/srv/a b.pdf"), PurePosixPath("a/../b"), PureWindowsPath("C:/x")],
    "enums": [Status.PAID, Size.LARGE, Colour.RED, Access.READ, Access.READ | Access.WRITE, Access(0)],
    "namedtuple": Line("A1", Size.LARGE),
    "counters": [Counter("aab"), Counter({1: -2}), defaultdict(list, a=[1]), defaultdict(int, {1: 2})],
    "bytearray": bytearray(b"\xff\0"),
    "tag among other keys": {"__type__": "decimal", 1: Decimal("1.50")},
}


@contextmanager
def known_for_a_while():
    """An enum's member and a value of a registered type, which nobody can read once the block has ended."""
    module = sys.modules["billing_models"] = types.ModuleType("billing_models")
    module.Plan = enum.Enum("Plan", {"PRO": "pro"}, type=str, module=module.__name__)
    vault = dataclass(type("Vault", (), {"__annotations__": {"number": str}}))
    register_encrypted(vault)
    try:
        yield module.Plan.PRO, vault("4111")
    finally:
        del sys.modules[module.__name__], kombu_json._encoders[vault], kombu_json._decoders["tests.vault"]
