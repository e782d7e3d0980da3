"""The chunks of streaming steps. Each pass of a step is a stream of its own.

Numbers rise across a workflow's streams, so a reader's last one says which stream it was following.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ... import codec
from ..db.sql import Sql, pack, unpack
from ..db.transaction import Transaction

_PAGE = 500


class Chunk(NamedTuple):
    """A piece of a stream. One with `reset` has no text, and means: discard what came before."""

    seq: int
    text: str
    reset: bool


class Stream(NamedTuple):
    workflow_id: int
    step_seq: int


_STREAM = "workflow_id = :workflow_id AND step_seq = :step_seq"
# Repeating it, after a COMMIT whose reply was lost, does nothing.
_INSERT = Sql("""
    {insert_new} INTO {chunks} (workflow_id, step_seq, seq, position, content)
    VALUES (:workflow_id, :step_seq, :seq, :position, :content)
""")
_AFTER = Sql(
    "SELECT seq, content FROM {chunks} WHERE " + _STREAM + " AND seq > :after ORDER BY seq LIMIT :limit"
)
_AMONG = """
    SELECT step_seq FROM {chunks}
    WHERE workflow_id = :workflow_id AND step_seq >= :step_seq AND (:position IS NULL OR position = :position)
"""
_FIRST = Sql(_AMONG + "ORDER BY step_seq LIMIT 1")
_LAST = Sql(_AMONG + "ORDER BY step_seq DESC LIMIT 1")
_LAST_SEQ = Sql(
    "SELECT seq FROM {chunks} WHERE workflow_id = :workflow_id ORDER BY step_seq DESC, seq DESC LIMIT 1"
)
_STREAMS = Sql(
    "SELECT DISTINCT step_seq, position FROM {chunks} WHERE workflow_id = :workflow_id ORDER BY step_seq"
)
_HOLDING = Sql(_AMONG + "AND seq = :seq")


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


def first_stream(
    tx: Transaction, workflow_id: int, position: int | None, from_step_seq: int
) -> Stream | None:
    row = tx.row(_FIRST, workflow_id=workflow_id, position=position, step_seq=from_step_seq)
    return Stream(workflow_id, *row) if row else None


def last_stream(tx: Transaction, workflow_id: int, position: int | None = None) -> Stream | None:
    row = tx.row(_LAST, workflow_id=workflow_id, position=position, step_seq=0)
    return Stream(workflow_id, *row) if row else None


def stream_of(tx: Transaction, workflow_id: int, position: int | None, seq: int) -> Stream | None:
    row = tx.row(_HOLDING, workflow_id=workflow_id, position=position, step_seq=0, seq=seq)
    return Stream(workflow_id, *row) if row else None


def last_seq(tx: Transaction, workflow_id: int) -> int:
    row = tx.row(_LAST_SEQ, workflow_id=workflow_id)
    return row[0] if row else 0


def streams(tx: Transaction, workflow_id: int) -> list[tuple[Stream, int]]:
    """Each of a workflow's streams, with its step's position."""
    return [
        (Stream(workflow_id, step_seq), position)
        for step_seq, position in tx.rows(_STREAMS, workflow_id=workflow_id)
    ]


def tail(tx: Transaction, workflow_id: int, count: int) -> list[Chunk]:
    """The last chunks so far of the newest stream."""
    stream = last_stream(tx, workflow_id)
    return page(tx, stream, last_seq(tx, workflow_id) - min(count, _PAGE)) if stream else []


def text_of(chunks: Iterable[Chunk]) -> str:
    """What a reader shows after these chunks."""
    texts: list[str] = []
    for chunk in chunks:
        if chunk.reset:
            texts.clear()
        texts.append(chunk.text)
    return "".join(texts)
