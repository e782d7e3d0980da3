"""The schema as it stands. The migrations must add up to this.

Times are microseconds since 1970 on the database's clock. Payloads are our own ASCII JSON. Names that
users choose are bytes, so that no collation can equate two of them. There are no foreign keys.
"""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, MetaData, SmallInteger, Table

from ..columns import NAME, PAYLOAD, SERIAL, TABLE_OPTIONS, Word, binary

NAMES = (
    *("definitions", "workflows", "jobs", "history", "joins", "parts"),
    *("links", "signals", "chunks", "keys", "limits", "tickets", "purged", "reconciler"),
    *("state_layers", "key_lists", "constants", "compatible", "markers", "server"),
)


def _column(name: str, kind: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **options)


def _key(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


class Tables:
    def __init__(self, prefix: str) -> None:
        self.metadata = MetaData()

        def table(name: str, *columns: Column[Any], serial: bool = False, **indexes: list[str]) -> None:
            Table(
                prefix + name,
                self.metadata,
                *([Column("id", SERIAL, primary_key=True)] if serial else []),
                *columns,
                *(Index(f"{prefix}{name}_{index}", *keys) for index, keys in indexes.items()),
                sqlite_autoincrement=serial,
                **TABLE_OPTIONS,
            )

        table("definitions", _key("hash", Word(64)), _column("body", PAYLOAD))
        table(
            "workflows",
            _column("revision", BigInteger),
            _column("record", PAYLOAD),
            _column("state_patch", PAYLOAD),
            _column("created_at", BigInteger),
            Column("finished_at", BigInteger),
            # Copies of what the record says, for the queries that look at many workflows.
            _column("name", NAME),
            _column("status", Word(24)),
            Column("cleanup", Word(12)),
            _column("retries", Integer),
            Column("parent_id", BigInteger),
            _column("layer_bytes", BigInteger, server_default="0"),
            serial=True,
            by_status=["status", "id", "cleanup"],
            by_name=["name", "status", "id"],
            by_parent=["parent_id", "id"],
        )
        table(
            "jobs",
            _key("workflow_id"),
            _key("slot"),
            _column("step_seq", BigInteger),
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
            _column("bounces", Integer, server_default="0"),
            _column("retries", Integer, server_default="0"),
            _column("attempts", Integer),
            Column("token", BigInteger),
            Column("lease_until", BigInteger),
            Column("reason", Word(8)),
            Column("progress", PAYLOAD),
            *(_column(name, Integer, server_default="0") for name in ("reruns", "overtaken")),
            *(_column(name, Boolean, server_default="0") for name in ("rerouted", "shared", "alone")),
            Column("lease_owner", BigInteger),
            Column("failure", PAYLOAD),
            by_lane=["phase", "queue", "priority", "due_at"],
        )
        table(
            "history",
            _column("workflow_id", BigInteger),
            _column("transaction_id", BigInteger),
            _column("happened_at", BigInteger),
            _column("event", Word(24)),
            Column("position", Integer),
            Column("step_seq", BigInteger),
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
                for name in (
                    "total",
                    "started",
                    "claimed",
                    "succeeded",
                    "failed",
                    "size",
                    "opened_at",
                    "to_retry",
                )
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
            Column("question", Word(16)),
            _column("unlocked", Boolean, server_default="0"),
            serial=True,
            by_name=["workflow_id", "name", "id"],
            by_unlocked=["workflow_id", "name", "unlocked", "id"],
        )
        table(
            "chunks",
            _key("workflow_id"),
            _key("step_seq"),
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
            *(_column(name, BigInteger) for name in ("at", "workflow_id", "slot", "step_seq")),
        )
        table("state_layers", _key("workflow_id"), _key("start"), _column("patch", PAYLOAD))
        table("key_lists", _key("workflow_id"), _key("number"), _column("names", PAYLOAD))
        table("constants", _key("workflow_id"), Column("bound", PAYLOAD), Column("headers", PAYLOAD))
        # The earlier versions whose code may still run on these tables. Each migration sets the list.
        table("compatible", _key("version", Word(32)))
        # One row: the server on which the tables were last used. Another one means a failover or a restore.
        table("server", _key("id", Integer), _column("identity", Word(64)))
        table("purged", _key("id"))
        table(
            "reconciler",
            _key("id", Integer),
            _column("ran_at", BigInteger),
            _column("by_beat", Boolean),
            _column("unended", Integer, server_default="0"),
            Column("ended_at", BigInteger),
            Column("failures", PAYLOAD),
        )
        table("markers", _key("queue", NAME), _column("first_at", BigInteger), _column("last_at", BigInteger))
