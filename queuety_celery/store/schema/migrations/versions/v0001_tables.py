"""The first tables."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, SmallInteger, inspect

from queuety_celery.store.columns import NAME, PAYLOAD, SERIAL, TABLE_OPTIONS, Word, binary

revision = "0001"
down_revision = None


def _column(name: str, kind: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **options)


def _key(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def upgrade(prefix: str) -> None:
    def table(name: str, *columns: Column[Any], serial: bool = False, **indexes: list[str]) -> None:
        # MySQL commits each DDL statement, so a run that was interrupted has left some of this behind.
        name = prefix + name
        serial_column = [Column("id", SERIAL, primary_key=True)] if serial else []
        op.create_table(
            name, *serial_column, *columns, sqlite_autoincrement=serial, if_not_exists=True, **TABLE_OPTIONS
        )
        present = {index["name"] for index in inspect(op.get_bind()).get_indexes(name)}
        for index, keys in indexes.items():
            if f"{name}_{index}" not in present:
                op.create_index(f"{name}_{index}", name, keys)

    table("definitions", _key("hash", Word(64)), _column("document", PAYLOAD))
    table(
        "workflows",
        _column("revision", BigInteger),
        _column("record", PAYLOAD),
        _column("state", PAYLOAD),
        Column("bound", PAYLOAD),
        _column("created_at", BigInteger),
        Column("finished_at", BigInteger),
        _column("name", NAME),
        _column("status", Word(24)),
        Column("cleanup", Word(12)),
        _column("retries", Integer),
        Column("parent_id", BigInteger),
        serial=True,
        by_status=["status", "id", "cleanup"],
        by_name=["name", "status", "id"],
        by_parent=["parent_id", "id"],
    )
    table(
        "jobs",
        _key("workflow_id"),
        _key("slot"),
        _column("visit", BigInteger),
        _column("position", Integer),
        _column("role", Word(16)),
        Column("subject", BigInteger),
        _column("label", binary(520)),
        _column("queue", NAME),
        _column("priority", SmallInteger),
        _column("phase", Word(8)),
        _column("due_at", BigInteger),
        Column("hinted_at", BigInteger),
        _column("resends", Integer, server_default="0"),
        _column("passes", Integer, server_default="0"),
        _column("retries", Integer, server_default="0"),
        _column("attempts", Integer),
        Column("token", BigInteger),
        Column("lease_until", BigInteger),
        Column("reason", Word(8)),
        Column("progress", PAYLOAD),
        by_lane=["phase", "queue", "priority", "due_at"],
    )
    table(
        "history",
        _column("workflow_id", BigInteger),
        _column("transaction_id", BigInteger),
        _column("happened_at", BigInteger),
        _column("event", Word(24)),
        Column("position", Integer),
        Column("visit", BigInteger),
        Column("details", PAYLOAD),
        Column("data", PAYLOAD),
        serial=True,
        by_workflow=["workflow_id", "id"],
    )
    table(
        "joins",
        _key("workflow_id"),
        *(
            _column(name, BigInteger)
            for name in ("total", "started", "claimed", "succeeded", "failed", "size", "opened_at", "held")
        ),
    )
    table(
        "parts",
        _key("workflow_id"),
        _key("slot"),
        _column("input", PAYLOAD),
        Column("succeeded", Boolean),
        Column("place", BigInteger),
        Column("output", PAYLOAD),
    )
    table(
        "links",
        _key("workflow_id"),
        _key("target_id"),
        _column("slot", BigInteger),
        Column("seen", Word(12)),
        _column("retries", Integer),
        _column("queue", NAME),
        _column("priority", SmallInteger),
        by_target=["target_id"],
    )
    table(
        "signals",
        _column("workflow_id", BigInteger),
        _column("name", NAME),
        Column("position", Integer),
        _column("sent_at", BigInteger),
        _column("data", PAYLOAD),
        serial=True,
        by_name=["workflow_id", "name", "id"],
    )
    table(
        "chunks",
        _key("workflow_id"),
        _key("visit"),
        _key("seq"),
        _column("position", Integer),
        Column("content", PAYLOAD),
    )
    table(
        "keys",
        _key("name", NAME),
        _key("scope", binary(272)),
        _column("digest", Word(64)),
        Column("workflow_id", BigInteger),
        by_workflow=["workflow_id"],
    )
    table(
        "limits",
        _key("name", Word(32)),
        Column("concurrency", BigInteger),
        Column("rate", BigInteger),
        *(_column(name, BigInteger) for name in ("span", "starts", "arrivals", "idle_at")),
        by_idle=["idle_at"],
    )
    table(
        "tickets",
        _key("kind", Word(8)),
        _key("name", Word(32)),
        _key("number"),
        *(_column(name, BigInteger) for name in ("at", "workflow_id", "slot", "visit")),
    )
    table("purged", _key("workflow_id"))
    table("reconciler", _key("id", Integer), _column("passed_at", BigInteger), _column("by_beat", Boolean))
