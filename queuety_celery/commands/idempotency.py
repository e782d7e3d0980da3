"""Whether a call with a key that was used before repeats the first one.

Equal digests settle that at once. Equal values may yet be encoded differently, as an encrypting type is each
time. So otherwise the first call's data is read from the history, and the values themselves are compared.
"""

from collections.abc import Callable
from functools import partial

from .. import codec
from ..codec import Json
from ..engine.core import Engine
from ..errors import UnstorableValue
from ..store.db.transaction import Transaction
from ..store.tables import history, keys
from ..store.tables.keys import Key, Use

# What a key stands for, given the call's stored data.
Request = Callable[[Json], Json]

_EXACT = "x"  # A digest without this prefix was stored by 0.1.0, which flattened values first.


def digest(request: Json) -> str:
    return _EXACT + codec.digest(request)[1:]


def repeats(
    engine: Engine, tx: Transaction, key: Key, use: Use, data: Json, request: Request = lambda data: data
) -> bool:
    if not use.digest.startswith(_EXACT):
        data = codec.flattened(data)
    if _covers(use, request(data)):
        return True
    find = partial(_first_data, use=use, request=request)
    # A caller's REPEATABLE READ snapshot may be older than the first call.
    first = find(tx) if keys.find(tx, key) else engine.database.read(find)
    try:
        return first is not None and codec.equal(codec.revive(first), codec.restore(data))
    except UnstorableValue:  # The first holds a type that this process does not have.
        return False


def _covers(use: Use, request: Json) -> bool:
    return use.digest[1:] == codec.digest(request)[1:]


def _first_data(tx: Transaction, use: Use, request: Request) -> str | None:
    for entry in history.scan(tx, use.workflow_id):
        given = entry.event in (history.Event.STARTED, history.Event.SIGNAL)
        if given and entry.data and _covers(use, request(codec.loads(entry.data))):
            return entry.data
    return None
