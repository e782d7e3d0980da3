"""A crash that the chaos run meets only by luck: Redis dies while a worker holds prefetched messages."""

from queuety_celery import step
from tests.support import ledger
from tests.support.waiting import wait_until


@step
def held(state):
    ledger.record()
    ledger.gate()


def test_a_busy_worker_outlives_redis(cluster):
    worker = cluster.start_worker(concurrency=1)
    workflow_ids = [cluster.queuety.workflow("held").then(held).dispatch() for _ in range(3)]
    ledger.wait_for("held")
    with cluster.redis.client() as redis:
        wait_until(lambda: redis.hlen("unacked") >= 2, "prefetched hints")
    # The crash needs the worker to learn of the death on its control channel first.
    worker.freeze()
    with cluster.redis.client() as redis:
        redis.client_kill_filter(_type="pubsub")
    cluster.redis.kill()
    worker.thaw()
    wait_until(lambda: "Cannot connect" in worker.log or "Unrecoverable" in worker.log, "it to notice")
    assert "Unrecoverable" not in worker.log
    cluster.redis.start()
    ledger.open_gate()
    assert cluster.results(workflow_ids) == [{}] * 3
