"""Long lists of state keys, kept out of the workflow's row, which every step updates.

In a workflow's record, such a list holds keys and numbers. A number stands for the keys in a row here.
"""

import secrets

from ... import codec
from ..db.sql import Rows, Sql, pack, unpack
from ..db.transaction import Transaction

KeyList = list[str | int]

_IN_ROW_BYTES = 1_024
_ADD = Rows("key_lists", "workflow_id number names")
_READ = Sql("SELECT number, names FROM {key_lists} WHERE workflow_id = :workflow_id AND number IN [numbers]")


def shortened(tx: Transaction, workflow_id: int, keys: KeyList) -> KeyList:
    text = codec.dumps([key for key in keys if isinstance(key, str)])
    if len(text) <= _IN_ROW_BYTES:
        return keys
    tx.put(_ADD, (workflow_id, number := secrets.randbits(52), pack(text)), size=len(text))
    return [*(key for key in keys if isinstance(key, int)), number]


def expanded(tx: Transaction, workflow_id: int, keys: KeyList) -> list[str]:
    numbers = [key for key in keys if isinstance(key, int)]
    stored: dict[int, str] = dict(tx.rows(_READ, workflow_id=workflow_id, numbers=numbers)) if numbers else {}
    return [
        name for key in keys for name in ([key] if isinstance(key, str) else codec.loads(unpack(stored[key])))
    ]
