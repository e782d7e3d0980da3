"""A database fault is not a step's fault."""

import time

import pytest

from queuety_celery import step
from tests.support import ledger
from tests.support.waiting import wait_until


@step(max_attempts=1)
def charge(state):
    ledger.record()
    ledger.gate()
    ledger.record("charge returns")
    return {"charges": state.get("charges", 0) + 1}


@step(max_attempts=1)
def ship(state):
    ledger.record()
    return {"shipped": True}


def order(cluster):
    return cluster.queuety.workflow("order").then(charge).then(ship)


def assert_ran_once(cluster, workflow_id):
    assert cluster.queuety.result(workflow_id, timeout=30) == {"charges": 1, "shipped": True}
    assert ledger.labels() == ["charge", "charge returns", "ship"]


@pytest.mark.parametrize("fault", ["stop", "kill"])
def test_a_result_is_kept_while_the_database_is_away(make_cluster, fault):
    cluster = make_cluster(own_mysql=True, lease_seconds=30)
    cluster.start_worker()
    workflow_id = order(cluster).dispatch()
    ledger.wait_for("charge")

    getattr(cluster.mysql, fault)()
    ledger.open_gate()
    ledger.wait_for("charge returns")
    cluster.mysql.start()

    assert_ran_once(cluster, workflow_id)


@pytest.mark.parametrize("step_ends", ["during the outage", "after it"])
def test_an_outage_longer_than_the_lease_does_not_repeat_the_step(make_cluster, step_ends):
    cluster = make_cluster(own_mysql=True)
    cluster.start_worker()
    workflow_id = order(cluster).dispatch()
    ledger.wait_for("charge")
    lease = cluster.settings["lease_seconds"]

    cluster.mysql.stop()
    if step_ends == "during the outage":
        ledger.open_gate()
    time.sleep(1.5 * lease)
    cluster.mysql.start()
    if step_ends == "after it":
        time.sleep(1.5 * lease)
        ledger.open_gate()

    assert_ran_once(cluster, workflow_id)


@pytest.mark.parametrize("fault", ["lose_next_commit", "lose_next_commit_reply"])
def test_a_boundary_whose_commit_is_cut_off_is_recorded_once(make_cluster, fault):
    # Neither a renewal nor the reconciler comes round in time to meet the fault, or to cover for it.
    cluster = make_cluster(lease_seconds=300, reconcile_seconds=300)
    proxy = cluster.start_proxy()
    cluster.start_worker()
    workflow_id = order(cluster).dispatch()
    ledger.wait_for("charge")

    getattr(proxy, fault)()
    ledger.open_gate()
    wait_until(lambda: proxy.faults_fired, "the fault")

    assert_ran_once(cluster, workflow_id)


@pytest.mark.parametrize("fault", ["lose_next_commit", "lose_next_commit_reply"])
def test_a_dispatch_whose_commit_is_cut_off_starts_one_workflow(cluster, fault):
    proxy = cluster.start_proxy()
    first = order(cluster).dispatch()

    getattr(proxy, fault)()
    second = order(cluster).dispatch()

    assert proxy.faults_fired == 1
    assert [summary.workflow_id for summary in cluster.queuety.list_workflows()] == [second, first]
