"""Definitions, stored once each by hash, and a bounded cache of those known to be committed."""

from typing import TypeVar

from ...definition.model import Definition
from ...errors import ConfigurationError
from ..db.database import Database
from ..db.sql import Sql, pack, unpack
from ..db.transaction import Row, Transaction
from .workflows import Workflow

T = TypeVar("T")

_INSERT = Sql("{insert_new} INTO {definitions} (hash, document) VALUES (:hash, :document)")
_DOCUMENT = Sql("SELECT document FROM {definitions} WHERE hash = :hash")
_BOUND = Sql("SELECT bound FROM {workflows} WHERE id = :id")


class Definitions:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._committed: dict[str, None] = {}
        self._parsed: dict[str, Definition] = {}

    def store(self, definition: Definition) -> None:
        """Commit a definition and those inside it, ahead of any workflow that refers to them."""
        if definition.stored.hash in self._committed:
            return

        self._database.transact(lambda tx: insert(tx, definition))
        _remember(self._committed, definition.stored.hash, None)

    def cached(self, workflow: Workflow) -> Definition | None:
        return self._parsed.get(_cache_key(workflow))

    def of(self, tx: Transaction, workflow: Workflow) -> Definition:
        if definition := self.cached(workflow):
            return definition
        bound = tx.run(_BOUND, id=workflow.id) if workflow.bound else None

        def document(reader: Transaction) -> Row | None:
            return reader.row(_DOCUMENT, hash=workflow.definition)

        # A caller's REPEATABLE READ snapshot may be older than the definition of its own workflow.
        if not (row := document(tx) or self._database.read(document)):
            raise ConfigurationError(
                f"The definition of workflow {workflow.id} is missing from the database. Restore the "
                "definitions table, or restart the process that dispatched it and dispatch again."
            )
        definition = Definition.parse(unpack(row[0]), unpack(bound.rows[0][0]) if bound else None)
        return _remember(self._parsed, _cache_key(workflow), definition)


def insert(tx: Transaction, definition: Definition) -> None:
    for digest, member in sorted(definition.family.items()):
        tx.run(_INSERT, hash=digest, document=pack(member.stored.text))


def _cache_key(workflow: Workflow) -> str:
    return workflow.uid if workflow.bound else workflow.definition


def _remember(cache: dict[str, T], key: str, value: T) -> T:
    if len(cache) >= 1024:
        cache.clear()
    cache[key] = value
    return value
