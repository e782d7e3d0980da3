"""The workflows of `dispatch_many` share a backlog hint, and that changes nothing but the cost."""

from queuety_celery import step
from tests.support import history, ledger
from tests.support.backlog import OWN_HINTS
from tests.support.waiting import wait_until

HINTS_ONLY = {"reconcile_seconds": 300, "lease_seconds": 300}


@step
def quick(state):
    ledger.record()


@step
def slow(state):
    ledger.record()
    ledger.gate()


def start(cluster, handler, count):
    return cluster.queuety.workflow("w").then(handler).dispatch_many([{}] * count)


def ran(label):
    return sorted(entry.workflow_id for entry in ledger.entries(label))


def test_each_runs_once_and_slow_ones_fill_every_slot(make_cluster):
    cluster = make_cluster(**HINTS_ONLY)
    relay = cluster.start_relay()
    slots = OWN_HINTS + 2  # So that some can be filled only through the backlog hint.
    cluster.start_worker(pool="threads", concurrency=slots)

    quick_ids = start(cluster, quick, 200)
    cluster.results(quick_ids)
    assert ran("quick") == quick_ids
    assert len(relay.hints) < 200
    assert history.shared_commits(cluster)

    slow_ids = start(cluster, slow, 30)
    ledger.wait_for("slow", slots)
    ledger.open_gate()
    cluster.results(slow_ids)
    assert ran("slow") == slow_ids

    unknown = start(cluster, "not.deployed.yet", 30)
    status = cluster.queuety.workflow_status
    for workflow_id in unknown:
        wait_until(lambda each=workflow_id: status(each).wait_type == "handler", "the job to be left")


def test_without_bursts_each_has_a_message_and_a_commit(make_cluster):
    cluster = make_cluster(burst_seconds=0, **HINTS_ONLY)
    workflow_ids = start(cluster, quick, 60)
    assert cluster.redis.client().llen("celery") == 60
    cluster.start_worker()
    cluster.results(workflow_ids)

    assert ran("quick") == workflow_ids
    assert history.commits(cluster) == [1] * 60
