"""On every pool, one coroutine's harm to the shared loop ends with its attempt."""

import pytest

from tests.guest.support import settle, wait_until_ready
from tests.support import ledger, vandals
from tests.support.vandals import Bystander, connect, harm, use_the_connection

POOLS = {"prefork": 1, "solo": 1, "threads": 4, "gevent": 4}  # An async client belongs to one process.


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    cluster = make_module_cluster(lease_seconds=30)
    workers = [
        cluster.start_worker(pool=pool, concurrency=concurrency, queues=[pool], wait=False)
        for pool, concurrency in POOLS.items()
    ]
    for worker in workers:
        wait_until_ready(worker)
    return cluster


def on_every_pool(cluster, handler, **state):
    flow = cluster.queuety.workflow("w")
    statuses = settle(cluster, [flow.then(handler, queue=pool).dispatch(state) for pool in POOLS])
    return {pool: status.error or status.state for pool, status in zip(POOLS, statuses, strict=True)}


def test_the_loop_and_its_clients_outlast_harm(cluster):
    on_every_pool(cluster, connect)
    for how in vandals.OTHERS:
        on_every_pool(cluster, harm, how=how.__name__)

    assert on_every_pool(cluster, Bystander) == {pool: {"said": "still works"} for pool in POOLS}
    assert on_every_pool(cluster, use_the_connection) == {pool: {"heard": "pong"} for pool in POOLS}


def test_a_step_that_blocks_the_loop_makes_no_later_one_time_out(cluster):
    for blocked, how in enumerate(["block", "block_in_the_background"], 1):
        on_every_pool(cluster, harm, how=how)
        ledger.wait_for("holding", blocked * len(POOLS))

        assert on_every_pool(cluster, Bystander) == {pool: {"said": "still works"} for pool in POOLS}
