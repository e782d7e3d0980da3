"""When a step is a Celery task of its own, and what that task carries."""

import json
import re

from queuety_celery import step
from tests.support import ledger

# With the reconciler this slow, only hints can move a workflow on.
HINTS_ONLY = {"reconcile_seconds": 300, "lease_seconds": 300}
STEPS = ["fetch", "summarise", "send"]


@step
def add_one(state):
    ledger.record()
    return {"n": state["n"] + 1}


def report(cluster):
    builder = cluster.queuety.workflow("report")
    for name in STEPS:
        builder = builder.then(add_one, name=name)
    return builder


def tasks_that_ran_steps():
    return {entry.task_id for entry in ledger.entries()}


def test_with_idle_workers_each_step_is_a_task_sent_after_its_commit(make_cluster):
    # A job picked up within burst_seconds shows no backlog. Five seconds allow for the slow commits.
    cluster = make_cluster(burst_seconds=5, **HINTS_ONLY)
    committed_steps = []

    def look_at_the_database(headers):
        newest = cluster.queuety.list_workflows(limit=1)
        committed_steps.extend(
            cluster.queuety.workflow_status(w.workflow_id).current_step_name for w in newest
        )

    proxy = cluster.start_proxy()
    relay = cluster.start_relay(on_hint=look_at_the_database)
    cluster.start_worker(concurrency=1)
    cluster.queuety.list_workflows()
    proxy.commit_delay = 0.1  # A hint sent before its commit would now arrive well ahead of it.

    for _ in range(2):  # The second time, the worker knows that the handler is quick.
        assert cluster.results([report(cluster).dispatch({"n": 0})]) == [{"n": 3}]

    assert committed_steps == STEPS * 2
    assert [hint["shadow"] for hint in relay.hints] == [f"report.{name}" for name in STEPS * 2]
    assert [hint["id"] for hint in relay.hints] == [entry.task_id for entry in ledger.entries()]


def test_without_bursts_each_step_is_a_task_under_load_too(make_cluster):
    cluster = make_cluster(burst_seconds=0, **HINTS_ONLY)
    workflow_ids = [report(cluster).dispatch({"n": 0}) for _ in range(50)]
    cluster.start_worker()

    assert cluster.results(workflow_ids) == [{"n": 3}] * 50
    assert ledger.count() == len(tasks_that_ran_steps()) == 150


def test_under_a_backlog_one_task_runs_several_steps(make_cluster):
    cluster = make_cluster(**HINTS_ONLY)
    workflow_ids = [report(cluster).dispatch({"n": 0}) for _ in range(50)]
    cluster.start_worker()

    assert cluster.results(workflow_ids) == [{"n": 3}] * 50
    assert [ledger.labels(workflow_id) for workflow_id in workflow_ids] == [STEPS] * 50
    assert len(tasks_that_ran_steps()) < 100


def test_a_hint_shows_the_workflows_id_and_carries_no_state(cluster):
    cluster.queuety.list_workflows()
    cluster.sql("ALTER TABLE queuety_workflows AUTO_INCREMENT = 424242")
    workflow_id = report(cluster).dispatch({"card": "4000-0000-0000-0002"})

    with cluster.app.connection_for_read() as connection, connection.SimpleQueue("celery") as queue:
        hint = queue.get(timeout=5)
    assert re.search(rf"\b{workflow_id}\b", hint.headers["argsrepr"] + hint.headers["kwargsrepr"])
    assert "4000-0000" not in json.dumps([hint.headers, hint.payload])
