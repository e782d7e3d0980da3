"""State in layers, headers, jobs that are leased in sets, ancestors, and ids for questions.

MySQL commits each DDL statement, so every change here first checks whether an interrupted run has made it.
Each table that version 0001 writes first, or reads a state from, gets a column renamed. So its code fails
before it can change or misread anything.
"""

import functools
import json
import secrets
import time
from collections import Counter
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, inspect, text

from queuety_celery.errors import ConfigurationError
from queuety_celery.store.columns import NAME, PAYLOAD, TABLE_OPTIONS, Word

revision = "0002"
down_revision = "0001"

_RENAMED = {
    "jobs": {"visit": "step_seq", "passes": "bounces"},
    "history": {"visit": "step_seq"},
    "workflows": {"state": "state_patch"},
    "definitions": {"document": "body"},
    "purged": {"workflow_id": "id"},
    "reconciler": {"passed_at": "ran_at"},
    "chunks": {"visit": "step_seq"},
    "tickets": {"visit": "step_seq"},
    "joins": {"held": "to_retry"},
}
_IDS_AT_A_TIME = 5_000
_WAKE_SLOTS = 2**52  # Cancels shared these with wake jobs, and now lie below them.
_ANSWERS = {"approved", "rejected", "input"}
_CLAUSES = {  # On MySQL, and on SQLite. The package's own may change after this migration is released.
    "insert_new": ("INSERT IGNORE", "INSERT OR IGNORE"),
    "now": ("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))", ":now"),
    "server_identity": ("CONCAT(@@server_id /*!80000 , ' ', @@server_uuid */)", "''"),
}
_UNPACK = str.maketrans("\x01\x02\x03", "\"\\'")  # A large payload has control characters for these three.


def upgrade(prefix: str) -> None:
    tables = _Tables(prefix)
    if "visit" in tables.columns("jobs"):
        _refuse_live_leases(tables)
    for table, names in _RENAMED.items():
        present = tables.columns(table)
        for old, new in names.items():
            if old in present:
                tables.run(f"ALTER TABLE {{{table}}} RENAME COLUMN {old} TO {new}")
    tables.add_columns(
        "jobs",
        *(_counter(name, Integer) for name in ("reruns", "overtaken")),
        *(_counter(name, Boolean) for name in ("rerouted", "shared", "alone")),
        Column("lease_owner", BigInteger),
        Column("failure", PAYLOAD),
    )
    tables.add_columns("workflows", _counter("layer_bytes", BigInteger))
    tables.create(
        "state_layers", _key("workflow_id"), _key("start"), Column("patch", PAYLOAD, nullable=False)
    )
    tables.create("key_lists", _key("workflow_id"), _key("number"), Column("names", PAYLOAD, nullable=False))
    tables.create("constants", _key("workflow_id"), Column("bound", PAYLOAD), Column("headers", PAYLOAD))
    tables.create("compatible", _key("version", Word(32)))
    tables.add_columns("signals", Column("question", Word(16)), _counter("unlocked", Boolean))
    tables.add_index("signals", "by_unlocked", "workflow_id", "name", "unlocked", "id")
    tables.add_columns(
        "reconciler",
        _counter("unended", Integer),
        Column("ended_at", BigInteger),
        Column("failures", PAYLOAD),
    )
    tables.create(
        "markers",
        _key("queue", NAME),
        *(Column(name, BigInteger, nullable=False) for name in ("first_at", "last_at")),
    )
    tables.create("server", _key("id", Integer), Column("identity", Word(64), nullable=False))
    tables.run("{insert_new} INTO {server} (id, identity) VALUES (1, {server_identity})")
    _update_records(tables)
    _move_large_values(tables)
    _catch_up_leased_steps(tables)
    tables.run(f"""
        UPDATE {{jobs}} SET slot = slot - {_WAKE_SLOTS}
        WHERE role IN ('cancel', 'cancel_all') AND slot >= {-3 - _WAKE_SLOTS}
    """)
    tables.run("UPDATE {jobs} SET role = 'wake' WHERE role = 'look'")
    tables.run("UPDATE {jobs} SET phase = 'limited' WHERE phase = 'held'")
    tables.run("UPDATE {tickets} SET kind = 'waiting' WHERE kind = 'held'")
    # The hints of version 0001 name no queue, and are dropped. The reconciler hints these jobs afresh.
    tables.run("UPDATE {jobs} SET phase = 'timed' WHERE phase = 'hinted'")


class _Tables:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._connection = op.get_bind()
        self.sqlite = self._connection.dialect.name == "sqlite"

    def __getitem__(self, name: str) -> str:
        """What `{name}` stands for in a statement: a clause, or else a table."""
        return _CLAUSES[name][self.sqlite] if name in _CLAUSES else f"`{self._prefix}{name}`"

    def run(self, statement: str, **parameters: Any) -> Any:
        return self._connection.execute(text(statement.format_map(self)), parameters)

    def checkpoint(self) -> None:
        """Keep the work so far. On SQLite the whole migration is one transaction."""
        if not self.sqlite:
            self._connection.execute(text("COMMIT"))

    def columns(self, table: str) -> set[str]:
        return {column["name"] for column in inspect(self._connection).get_columns(self._prefix + table)}

    def add_columns(self, table: str, *columns: Column[Any]) -> None:
        present = self.columns(table)
        for column in columns:
            if column.name not in present:
                op.add_column(self._prefix + table, column)

    def add_index(self, table: str, name: str, *columns: str) -> None:
        table, name = self._prefix + table, f"{self._prefix}{table}_{name}"
        if name not in {index["name"] for index in inspect(self._connection).get_indexes(table)}:
            op.create_index(name, table, list(columns))

    def create(self, table: str, *columns: Column[Any]) -> None:
        op.create_table(self._prefix + table, *columns, if_not_exists=True, **TABLE_OPTIONS)


def _key(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _counter(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, server_default="0")


def _refuse_live_leases(tables: _Tables) -> None:
    if live := tables.run(
        "SELECT COUNT(*) FROM {jobs} WHERE phase = 'leased' AND lease_until > {now}",
        now=time.time_ns() // 1000,
    ).scalar():
        raise ConfigurationError(
            f"Workers still hold live leases on {live:,} jobs, and could not commit them afterwards. "
            "Stop every worker with TERM, wait for it to exit, and migrate again. A killed worker's leases "
            "run out after lease_seconds."
        )


def _update_records(tables: _Tables) -> None:
    """Give each workflow that can go on its ancestors, and the count and id of its questions."""

    @functools.lru_cache(maxsize=1_000)
    def lineage(workflow_id: int) -> tuple[list[int], int]:
        row = tables.run("SELECT parent_id, record FROM {workflows} WHERE id = :id", id=workflow_id).first()
        if not (row and row.parent_id):
            return [], 0
        ancestors, depth = lineage(row.parent_id)
        # In version 0001, only a child that is part of a step keeps what it has `written`.
        return [row.parent_id, *ancestors], depth + 1 if "written" in _parse(row.record) else 0

    asking_steps = functools.cache(functools.partial(_asking_steps, tables))
    after = 0
    while workflows := tables.run(
        """
        SELECT id, record FROM {workflows} WHERE id > :after AND status NOT IN ('completed', 'cancelled')
        ORDER BY id LIMIT 500
        """,
        after=after,
    ).all():
        for after, stored in workflows:
            if "definition" not in (record := _parse(stored)):
                continue
            if record.get("parent_id"):
                record["ancestors"], record["owned_depth"] = lineage(after)
            if (steps := asking_steps(record["definition"])) and "asked" not in record:
                _name_question(tables, after, record, steps)
            if (updated := json.dumps(record, separators=(",", ":"))) != stored:
                tables.run("UPDATE {workflows} SET record = :record WHERE id = :id", record=updated, id=after)
        tables.checkpoint()


def _parse(stored: str | None) -> dict[str, Any]:
    """Empty for a missing or damaged row. Its workflow cannot run, and must not stop the migration."""
    try:
        return dict(json.loads((stored or "").translate(_UNPACK)))
    except (ValueError, TypeError):
        return {}


def _definition(tables: _Tables, digest: str | None) -> dict[str, Any]:
    return _parse(tables.run("SELECT body FROM {definitions} WHERE hash = :hash", hash=digest).scalar())


def _asking_steps(tables: _Tables, digest: str) -> dict[int, Any]:
    """By position, the steps that take answers."""
    steps = _definition(tables, digest).get("steps", ())
    return {position: step for position, step in enumerate(steps) if _ANSWERS & {*step.get("signals", ())}}


def _name_question(tables: _Tables, workflow_id: int, record: dict[str, Any], steps: dict[int, Any]) -> None:
    events = tables.run(
        """
        SELECT position, event FROM {history} WHERE workflow_id = :id
          AND event IN ('waiting', 'step_completed', 'failed') ORDER BY id
        """,
        id=workflow_id,
    )
    asked, waited = Counter[int](), False
    for position, event in (row for row in events.all() if row.position in steps):
        asked[position] += not waited  # A question that was answered early ends without having waited.
        waited = event == "waiting"
    if not asked:
        return
    record["asked"], position = asked, record.get("position", 0)
    if record.get("waiting") and position in steps:
        question = record["waiting"]["question"] = f"q{secrets.token_hex(6)}"
        # What no worker has acted on yet was sent to this question. For an approval or a decision, so was
        # a plain signal of an answer's name.
        tables.run(
            """
            UPDATE {signals} SET question = :question
            WHERE workflow_id = :id
              AND (position = :position OR (position IS NULL AND :decides AND name IN (:approved, :rejected)))
            """,
            question=question,
            id=workflow_id,
            position=position,
            decides=steps[position]["stores"] in ("approval", "decision"),
            approved=b"approved",
            rejected=b"rejected",
        )


def _move_large_values(tables: _Tables) -> None:
    """Out of the rows that every step updates. The state of a workflow that cannot go on may stay."""
    if "bound" not in tables.columns("workflows"):
        return
    start = 0
    while first := tables.run("SELECT MIN(id) FROM {workflows} WHERE id >= :start", start=start).scalar():
        start = first + _IDS_AT_A_TIME
        some = f"id >= {first:d} AND id < {start:d}"
        large = f"{some} AND status NOT IN ('completed', 'cancelled') AND LENGTH(state_patch) > 4096"
        tables.run(f"""
            {{insert_new}} INTO {{constants}} (workflow_id, bound)
            SELECT id, bound FROM {{workflows}} WHERE {some} AND bound IS NOT NULL
        """)
        tables.run(f"""
            INSERT INTO {{state_layers}} (workflow_id, start, patch)
            SELECT id, 0, state_patch FROM {{workflows}} WHERE {large}
        """)
        tables.run(
            f"UPDATE {{workflows}} SET layer_bytes = LENGTH(state_patch), state_patch = :empty WHERE {large}",
            empty="{}",
        )
        tables.checkpoint()
    tables.run("ALTER TABLE {workflows} DROP COLUMN bound")


def _catch_up_leased_steps(tables: _Tables) -> None:
    """A worker of version 0001 could run several steps without updating the row of its job."""
    leased = tables.run("""
        SELECT w.id, w.record FROM {jobs} j JOIN {workflows} w ON w.id = j.workflow_id
        WHERE j.phase = 'leased' AND j.role = 'step'
    """)
    for workflow_id, stored in leased.all():
        record = _parse(stored)
        if not (definition := _definition(tables, record.get("definition"))):
            continue
        position = record.get("position", 0)
        tables.run(
            """
            UPDATE {jobs} SET step_seq = :step_seq, position = :position, label = :label
            WHERE workflow_id = :workflow_id AND slot = -1
            """,
            workflow_id=workflow_id,
            step_seq=record.get("visit", 0),
            position=position,
            label=f"{definition['name']}.{definition['steps'][position]['name']}".encode(),
        )
