"""What the tab adds to Flower's /metrics."""

import asyncio
import math

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from .gateway import Gateway

_PATIENCE = 0.5


async def exposition(gateway: Gateway) -> bytes:
    """The last figures that the database gave. It is waited for only briefly."""
    readings = gateway.counts(None), gateway.health
    counts, health = await asyncio.gather(readings[0].latest(_PATIENCE), readings[1].latest(_PATIENCE))
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"queuety_{name}", meaning, labels, registry=registry)

    gauge("metrics_age_seconds", "Time since these figures were read from the database.").set(
        max(reading.age for reading in readings)
    )
    if counts:
        workflows = gauge("workflows", "Workflows, by status.", "status")
        for status, count in counts.items():
            workflows.labels(status.value).set(count)
    if health:
        due = gauge("due_jobs", "Jobs that are due and have not started.", "queue")
        oldest = gauge("oldest_due_job_age_seconds", "How long the oldest of them has been due.", "queue")
        for backlog in health.backlogs:
            due.labels(backlog.queue).set(backlog.due)
            oldest.labels(backlog.queue).set(backlog.oldest_seconds)
        gauge("failed_cleanups", "Workflows whose compensation or hook has failed.").set(
            len(health.failed_cleanups)
        )
        gauge("reconciler_age_seconds", "Time since the reconciler's last pass.").set(
            math.inf if health.reconciler_age is None else health.reconciler_age
        )
    return generate_latest(registry)
