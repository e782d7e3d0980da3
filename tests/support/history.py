"""What the database recorded of a cluster's workflow."""

import json
from types import SimpleNamespace


def entries(cluster, workflow_id, event=None):
    """Oldest first, each with `event`, `position`, `at` (seconds since the epoch) and `details`."""
    rows = cluster.sql(
        "SELECT event, position, happened_at, details FROM queuety_history "
        "WHERE workflow_id = %s ORDER BY id",
        [workflow_id],
    )
    return [
        SimpleNamespace(event=name, position=position, at=at / 1e6, details=json.loads(details or "{}"))
        for name, position, at, details in rows
        if event in (None, name)
    ]


def events(cluster, workflow_id):
    return [entry.event for entry in entries(cluster, workflow_id)]
