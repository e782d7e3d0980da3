"""Definitions, stored once each by hash, and a bounded cache of those known to be committed."""

from typing import TypeVar

import msgspec

from ...definition.model import Definition
from ...errors import ConfigurationError
from ..db.database import Database
from ..db.sql import Sql, pack, unpack
from ..db.transaction import Row, Transaction
from . import constants
from .workflows import Workflow

T = TypeVar("T")

_INSERT = Sql("{insert_new} INTO {definitions} (hash, body) VALUES (:hash, :body)")
_DOCUMENT = Sql("SELECT body FROM {definitions} WHERE hash = :hash")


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

    def of(self, tx: Transaction, workflow: Workflow) -> Definition:
        key = workflow.uid if workflow.bound else workflow.definition
        if definition := self._parsed.get(key):
            return definition

        def document(reader: Transaction) -> Row | None:
            return reader.row(_DOCUMENT, hash=workflow.definition)

        # A caller's REPEATABLE READ snapshot may be older than the definition of its own workflow.
        if not (row := document(tx) or self._database.read(document)):
            raise ConfigurationError(
                f"The definition of workflow {workflow.id} is missing from the database. Restore the "
                "definitions table, or restart the process that dispatched it and dispatch again."
            )
        bound = constants.bound(tx, workflow.id) if workflow.bound else None
        try:
            return _remember(self._parsed, key, Definition.parse(unpack(row[0]), bound))
        except msgspec.ValidationError as error:
            raise ConfigurationError(
                f"The definition of workflow {workflow.id} uses a feature that this release of "
                f"queuety_celery does not have ({error}). Upgrade this process."
            ) from None


def insert(tx: Transaction, definition: Definition) -> None:
    for digest, member in sorted(definition.family.items()):
        tx.run(_INSERT, hash=digest, body=pack(member.stored.text))


def _remember(cache: dict[str, T], key: str, value: T) -> T:
    if len(cache) >= 1024:
        cache.clear()
    cache[key] = value
    return value
