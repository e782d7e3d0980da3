"""The chunks of streaming steps. Each pass of a step is a stream of its own, numbered from 1."""

from collections.abc import Iterator
from typing import NamedTuple

from .. import codec
from .sql import Sql, pack, unpack
from .transaction import Transaction

_PAGE = 500


class Chunk(NamedTuple):
    """A piece of a stream. One with `reset` has no text, and means: discard what came before."""

    seq: int
    text: str
    reset: bool


class Stream(NamedTuple):
    workflow_id: int
    visit: int
    slot: int


_STREAM = "workflow_id = :workflow_id AND visit = :visit AND slot = :slot"
# Repeating it, after a COMMIT whose reply was lost, does nothing.
_INSERT = Sql("""
    {insert_new} INTO {chunks} (workflow_id, visit, slot, seq, position, content)
    VALUES (:workflow_id, :visit, :slot, :seq, :position, :content)
""")
_AFTER = Sql(
    "SELECT seq, content FROM {chunks} WHERE " + _STREAM + " AND seq > :after ORDER BY seq LIMIT :limit"
)
_AMONG = """
    SELECT visit, slot FROM {chunks}
    WHERE workflow_id = :workflow_id AND visit >= :visit AND (:position IS NULL OR position = :position)
"""
_FIRST = Sql(_AMONG + "ORDER BY visit, slot LIMIT 1")
_LAST = Sql(_AMONG + "ORDER BY visit DESC, slot DESC LIMIT 1")


def add(tx: Transaction, stream: Stream, position: int, chunk: Chunk) -> None:
    content = None if chunk.reset else pack(codec.dumps(chunk.text))
    tx.run(_INSERT, **stream._asdict(), seq=chunk.seq, position=position, content=content)


def page(tx: Transaction, stream: Stream, after: int) -> list[Chunk]:
    return [
        Chunk(seq, codec.loads(unpack(content)) if content else "", content is None)
        for seq, content in tx.rows(_AFTER, **stream._asdict(), after=after, limit=_PAGE)
    ]


def scan(tx: Transaction, stream: Stream) -> Iterator[Chunk]:
    after = 0
    while chunks := page(tx, stream, after):
        yield from chunks
        after = chunks[-1].seq


def first_stream(tx: Transaction, workflow_id: int, position: int | None, from_visit: int) -> Stream | None:
    row = tx.row(_FIRST, workflow_id=workflow_id, position=position, visit=from_visit)
    return Stream(workflow_id, *row) if row else None


def last_stream(tx: Transaction, workflow_id: int, position: int | None = None) -> Stream | None:
    row = tx.row(_LAST, workflow_id=workflow_id, position=position, visit=0)
    return Stream(workflow_id, *row) if row else None
