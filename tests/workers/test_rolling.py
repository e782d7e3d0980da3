"""Old and new workers side by side, and the order in which a backlog is served."""

import os

from queuety_celery import current_step, step
from tests.support import ledger
from tests.support.waiting import wait_until


@step
def known_to_all(state):
    ledger.record()


def added_in_the_new_release(state):
    return {"attempt": current_step().attempt, "release": os.environ["RELEASE"]}


if os.environ.get("RELEASE") == "new":
    step(name="shop.added", max_attempts=1)(added_in_the_new_release)


def test_a_step_that_only_new_workers_know_spends_no_attempt(cluster):
    old = cluster.start_worker(env={"RELEASE": "old"}, pool="threads", wait=False)
    cluster.start_worker(env={"RELEASE": "new"}, pool="threads")
    wait_until(lambda: " ready." in old.log)
    workflow = cluster.queuety.workflow("w").then(known_to_all).then("shop.added").then(known_to_all)

    results = cluster.results([workflow.dispatch() for _ in range(20)])

    assert results == [{"attempt": 1, "release": "new"}] * 20
    assert "does not know the handler 'shop.added'" in old.log
    assert ledger.count() == 40


def backlog(cluster, priorities):
    """The order in which one worker runs jobs that were dispatched with these priorities."""
    workflow = cluster.queuety.workflow("w")
    ids = [workflow.with_priority(each).then(known_to_all, name=each).dispatch() for each in priorities]
    cluster.start_worker(pool="solo", reconcile_seconds=60)
    cluster.results(ids)
    return ledger.labels()


def test_a_late_worker_takes_the_highest_priority_first(cluster):
    assert backlog(cluster, ["low", "normal", "high", "urgent"]) == ["urgent", "high", "normal", "low"]


def test_low_priority_does_not_starve(cluster):
    queuety = cluster.queuety
    endless = queuety.workflow("w").with_priority("urgent").then(known_to_all, name="urgent").goto("urgent")
    for _ in range(4):
        endless.dispatch()
    low = queuety.workflow("w").with_priority("low").then(known_to_all, name="low").dispatch()
    cluster.start_worker(pool="solo")

    assert queuety.result(low, timeout=30) == {}
    assert ledger.labels()[0] == "urgent"
