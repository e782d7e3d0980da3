"""When a step has a message and a commit of its own, and what that message carries."""

import json
import re

from queuety_celery import step
from tests.support import history, ledger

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


def test_with_idle_workers_each_step_has_a_message_sent_after_its_commit(make_cluster):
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
    assert ledger.labels() == STEPS * 2


def test_without_bursts_each_step_has_a_message_and_a_commit_under_load_too(make_cluster):
    cluster = make_cluster(burst_seconds=0, **HINTS_ONLY)
    relay = cluster.start_relay()
    workflow_ids = [report(cluster).dispatch({"n": 0}) for _ in range(50)]
    cluster.start_worker()

    assert cluster.results(workflow_ids) == [{"n": 3}] * 50
    assert ledger.count() == len(relay.hints) == 150
    assert history.commits(cluster) == [1] * 150


def test_under_a_backlog_steps_share_messages_and_commits(make_cluster):
    cluster = make_cluster(**HINTS_ONLY)
    relay = cluster.start_relay()
    workflow_ids = [report(cluster).dispatch({"n": 0}) for _ in range(50)]
    cluster.start_worker()

    assert cluster.results(workflow_ids) == [{"n": 3}] * 50
    assert [ledger.labels(workflow_id) for workflow_id in workflow_ids] == [STEPS] * 50
    assert len(relay.hints) < 100
    assert len(history.commits(cluster)) < 100
    assert len({entry.task_id for entry in ledger.entries()}) == 150


def test_a_hint_shows_the_workflows_id_and_carries_no_state(cluster):
    cluster.queuety.list_workflows()
    cluster.sql("ALTER TABLE queuety_workflows AUTO_INCREMENT = 424242")
    builder = cluster.queuety.workflow("report").then(add_one, name="fetch")
    builder = builder.then(add_one, name="send", queue="unserved")
    workflow_id = builder.dispatch({"n": 0, "card": "4000-0000-0000-0002"})

    def check_hint(queue_name, step_name):
        with cluster.app.connection_for_read() as connection, connection.SimpleQueue(queue_name) as queue:
            hint = queue.get(timeout=30)
            hint.requeue()
        assert hint.headers["shadow"] == f"report.{step_name}"
        assert re.search(rf"\b{workflow_id}\b", hint.headers["argsrepr"])
        assert hint.payload[1].keys() == {"queue", "job"}
        assert "4000-0000" not in json.dumps([hint.headers, hint.payload])

    check_hint("celery", "fetch")  # The dispatcher's.
    cluster.start_worker(pool="solo", wait=False)
    check_hint("unserved", "send")  # A worker's.
