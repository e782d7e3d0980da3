"""What a cluster's history says: of one workflow, and of the commits that workflows shared."""


def entries(cluster, workflow_id, event=None):
    timeline = cluster.queuety.workflow_timeline(workflow_id, limit=100_000)
    return [entry for entry in timeline if event in (None, entry.event)]


def events(cluster, workflow_id):
    return [entry.event for entry in entries(cluster, workflow_id)]


def commits(cluster):
    """For each transaction that recorded finished steps or items, how many workflows they belonged to."""
    counts = cluster.sql("""
        SELECT COUNT(DISTINCT workflow_id) FROM queuety_history
        WHERE event IN ('step_completed', 'item_completed') GROUP BY transaction_id
    """)
    return [count for (count,) in counts]


def shared_commits(cluster):
    return [count for count in commits(cluster) if count > 1]
