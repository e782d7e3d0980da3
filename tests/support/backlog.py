"""The hints that a cluster's Redis holds."""

import base64
import json
from collections import Counter

OWN_HINTS = 8  # So many of a commit's due jobs get a hint each. The rest share one backlog hint.


def hints_by_workflow(cluster, queue="celery"):
    """How many hints each workflow has, queued or reserved by a worker. A backlog hint counts under None."""
    with cluster.redis.client() as client:
        queued, reserved = client.pipeline().lrange(queue, 0, -1).hvals("unacked").execute()
    messages = [*map(json.loads, queued), *(json.loads(entry)[0] for entry in reserved)]
    return Counter(
        json.loads(base64.b64decode(message["body"]))[1].get("job", [None])[0]
        for message in messages
        if message["headers"]["task"] == "queuety.run"
    )


def reserved_messages(cluster):
    """How many messages workers have prefetched and not started."""
    with cluster.redis.client() as client:
        return client.hlen("unacked")
