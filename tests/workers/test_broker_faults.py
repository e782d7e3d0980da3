"""Hints may be lost or repeated, and Redis may be away. That costs time and nothing else."""

import collections
import time

import pytest

from queuety_celery import step
from tests.support import ledger
from tests.support.backlog import hints_by_workflow
from tests.support.waiting import wait_until


@step
def add_one(state):
    ledger.record()
    return {"n": state["n"] + 1}


def dispatch(cluster, count):
    chain = cluster.queuety.workflow("sum").then(add_one).then(add_one).then(add_one)
    return [chain.dispatch({"n": n}) for n in range(count)]


def assert_every_step_runs_once(cluster, workflow_ids):
    assert cluster.results(workflow_ids) == [{"n": n + 3} for n in range(len(workflow_ids))]
    runs = collections.Counter((entry.workflow_id, entry.label) for entry in ledger.entries())
    assert list(runs.values()) == [1] * 3 * len(workflow_ids)


@pytest.mark.parametrize("beat", [True, False], ids=["with beat", "without beat"])
def test_emptying_redis_loses_no_workflow(cluster, beat):
    workflow_ids = dispatch(cluster, 200)
    hinted = [each for (each,) in cluster.sql("SELECT workflow_id FROM queuety_jobs WHERE phase = 'hinted'")]
    hints = hints_by_workflow(cluster)
    assert bool(hints.pop(None, 0)) == (len(hinted) < len(workflow_ids))  # The others rely on a backlog hint.
    assert hints == dict.fromkeys(hinted, 1)
    cluster.redis.flushall()

    if beat:
        cluster.start_beat()
    cluster.start_worker()

    assert_every_step_runs_once(cluster, workflow_ids)
    if beat:
        wait_until(lambda: cluster.queuety.health().reconciled_by_beat, "beat's tick to reach the worker")


@pytest.mark.parametrize("burst_seconds", [0, 0.1])
def test_hints_delivered_three_times_run_every_step_once(make_cluster, burst_seconds):
    cluster = make_cluster(burst_seconds=burst_seconds, lease_seconds=30)
    relay = cluster.start_relay(copies=3)
    worker = cluster.start_worker(concurrency=3)

    workflow_ids = dispatch(cluster, 20)
    cluster.results(workflow_ids)
    last = cluster.app.send_task("celery.accumulate", [0])  # It queues behind every copy.
    wait_until(lambda: f"[{last.id}] succeeded" in worker.log, "every copy to be started")
    worker.stop()  # This waits for those that are still running.
    assert relay.hints

    assert_every_step_runs_once(cluster, workflow_ids)


@pytest.mark.parametrize(("fault", "repair"), [("stop", "start"), ("freeze", "thaw")])
def test_dispatch_is_prompt_without_redis_and_the_work_runs_when_it_is_back(cluster, fault, repair):
    cluster.start_worker()
    chain = cluster.queuety.workflow("sum").then(add_one).then(add_one).then(add_one)
    workflow_ids = [chain.dispatch({"n": 0})]
    cluster.results(workflow_ids)

    getattr(cluster.redis, fault)()
    # Long enough to meet the open connection, the pause after a failure, and a fresh connection.
    outage_ends = time.monotonic() + 3
    while (started := time.monotonic()) < outage_ends:
        workflow_ids.append(chain.dispatch({"n": len(workflow_ids)}))
        assert time.monotonic() - started < 1
        time.sleep(0.2)
    getattr(cluster.redis, repair)()

    assert_every_step_runs_once(cluster, workflow_ids)
