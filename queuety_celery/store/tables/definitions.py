"""Definitions, stored once each by hash, and a bounded cache of those that have been read."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from ...definition.model import Definition, UnreadableDefinition
from ...definition.options import Options
from ...errors import ConfigurationError
from ..db.database import Database
from ..db.sql import Sql, pack, unpack
from ..db.transaction import Row, Transaction
from . import constants
from .workflows import Workflow

T = TypeVar("T")

_INSERT = Sql("{insert_new} INTO {definitions} (hash, body) VALUES (:hash, :body)")
_STORED = Sql("SELECT 1 FROM {definitions} WHERE hash = :hash")
_DOCUMENT = Sql("SELECT body FROM {definitions} WHERE hash = :hash")
_NAME_AND_QUEUE = Sql("""
    SELECT (SELECT name FROM {workflows} WHERE id = :id), COALESCE(
        (SELECT queue FROM {links} WHERE workflow_id = :id LIMIT 1),
        (SELECT queue FROM {jobs} WHERE workflow_id = :id LIMIT 1)
    )
""")


class Definitions:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._parsed: dict[str, Definition] = {}

    def store(self, definition: Definition) -> None:
        """Commit a definition and those inside it, ahead of any workflow that refers to them."""
        if not self._database.read(lambda tx: tx.row(_STORED, hash=definition.stored.hash)):
            self._database.transact(lambda tx: insert(tx, definition))

    def of(self, tx: Transaction, workflow: Workflow, *, strict: bool = True) -> Definition:
        """If it cannot be read: an error or, unless `strict`, an `UnreadableDefinition`."""
        key = workflow.uid if workflow.bound else workflow.definition
        if definition := self._parsed.get(key):
            return definition
        definition = self._read(tx, workflow)
        if not isinstance(definition, UnreadableDefinition):
            if len(self._parsed) >= 1024:
                self._parsed.clear()
            self._parsed[key] = definition
        elif strict:
            raise ConfigurationError(definition.problem)
        return definition

    def _read(self, tx: Transaction, workflow: Workflow) -> Definition:
        def document(reader: Transaction) -> Row | None:
            return reader.row(_DOCUMENT, hash=workflow.definition)

        # A caller's REPEATABLE READ snapshot may be older than the definition of its own workflow.
        row = document(tx) or self._database.read(document)
        bound = constants.bound(tx, workflow.id) if row and workflow.bound else None
        if not row or (workflow.bound and not bound):
            problem = "is missing from the database. Restore it, or dispatch the same one again."
            return _unreadable(tx, workflow.id, problem)
        try:
            return Definition.parse(unpack(row[0]), bound)
        except msgspec.ValidationError as error:
            problem = f"uses a feature that this release does not have ({error}). Upgrade this process."
            return _unreadable(tx, workflow.id, problem, newer=True)
        except (ValueError, StopIteration):
            problem = "is damaged. Restore it, or delete its row and dispatch the same one again."
            return _unreadable(tx, workflow.id, problem)


def _unreadable(tx: Transaction, workflow_id: int, problem: str, *, newer: bool = False) -> Definition:
    name, queue = (text and text.decode() for text in tx.rows(_NAME_AND_QUEUE, id=workflow_id)[0])
    problem = f"The definition of workflow {workflow_id} {problem}"
    return UnreadableDefinition(
        name=name, defaults=Options(queue=queue or None), problem=problem, newer=newer
    )


def storing(definition: Definition, work: Callable[[Transaction], T], tx: Transaction) -> T:
    """Run `work`, and store the definition with it if the database lacks it.

    The database is asked each time, within `work`'s first round trip: a failover or a restore can lose it.
    """
    stored = tx.run(_STORED, hash=definition.stored.hash)
    result = work(tx)
    if not stored.rows:
        insert(tx, definition)
    return result


def insert(tx: Transaction, definition: Definition) -> None:
    for digest, member in sorted(definition.family.items()):
        tx.run(_INSERT, hash=digest, body=pack(member.stored.text))
