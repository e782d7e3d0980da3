"""Many workflows from a few: their rows, copied in SQL under new ids."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.scale.site import DATABASE

COPIES_PER_COMMIT = 50

# What a copy has in place of the original's value. The first column says whose row it is.
_OWNER = {"workflow_id": "workflow_id + {offset}"}
_CHANGES = {
    "queuety_workflows": {
        "id": "id + {offset}",
        "parent_id": "parent_id + {offset}",
        "record": """REPLACE(
            REPLACE(record, '"idempotency_key":"', '"idempotency_key":"{offset}-'),
            CONCAT('"parent_id":', COALESCE(parent_id, 0)),
            CONCAT('"parent_id":', COALESCE(parent_id, 0) + {offset})
        )""",
    },
    "queuety_history": _OWNER,
    "queuety_jobs": _OWNER,
    "queuety_joins": _OWNER,
    "queuety_parts": _OWNER,
    "queuety_state_layers": _OWNER,
    "queuety_key_lists": _OWNER,
    "queuety_constants": _OWNER,
    "queuety_links": _OWNER | {"target_id": "target_id + {offset}"},
    "queuety_keys": _OWNER | {"name": "CONCAT('{offset}-', name)"},
}


def multiply(site, first, last, sets):
    """Copy the workflows from `first` to `last` until there are `sets` of them. Return each set's offset."""
    offsets = [(last - first + 1) * number for number in range(sets)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda table: _copy(site, table, first, last, offsets[1:]), _CHANGES))
    return offsets


def _copy(site, table, first, last, offsets):
    changes = _CHANGES[table]
    with site.mysql.connect(DATABASE, autocommit=False) as connection, connection.cursor() as cursor:
        cursor.execute(f"SHOW COLUMNS FROM {table}")
        # Any other `id` is a serial number, which the server gives.
        columns = [name for name, *_ in cursor.fetchall() if name != "id" or name in changes]
        names = ", ".join(f"`{name}`" for name in columns)
        values = ", ".join(changes.get(name, f"`{name}`") for name in columns)
        originals = f"FROM {table} WHERE {next(iter(changes))} BETWEEN {first} AND {last}"
        if cursor.execute(f"CREATE TEMPORARY TABLE originals SELECT * {originals}"):
            for number, offset in enumerate(offsets):
                cursor.execute(
                    f"INSERT INTO {table} ({names}) SELECT {values.format(offset=offset)} FROM originals"
                )
                if number % COPIES_PER_COMMIT == 0:
                    connection.commit()
        connection.commit()
