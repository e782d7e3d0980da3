"""What the timeline says of a cluster's workflow."""


def entries(cluster, workflow_id, event=None):
    timeline = cluster.queuety.workflow_timeline(workflow_id, limit=100_000)
    return [entry for entry in timeline if event in (None, entry.event)]


def events(cluster, workflow_id):
    return [entry.event for entry in entries(cluster, workflow_id)]
