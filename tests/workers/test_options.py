"""Queues, priorities, retries and time-outs on real workers."""

import asyncio
import os

import pytest

from queuety_celery import WorkflowFailed, current_step, step
from tests.support import ledger
from tests.support.waiting import wait_until


@step
def where(state):
    ledger.record()
    return {current_step().name: os.environ.get("WORKER_LABEL")}


@step(queue="llm")
async def ask_model(state):
    await asyncio.sleep(0)
    return where(state)


@step
def fail_until_fixed(state):
    ledger.record()
    if not ledger.count("fixed"):
        raise ConnectionError("gateway down")


@step(timeout=0.5, backoff=0)
def hang_at_first(state):
    ledger.record()
    if current_step().attempt == 1:
        ledger.gate()
    return {"attempt": current_step().attempt}


if "WORKER_LABEL" in os.environ:
    step(name="shop.render", queue="gpu")(lambda state: where(state))
if os.environ.get("WORKER_LABEL") == "upgraded":
    step(name="shop.new_step", max_attempts=1)(lambda state: {"attempt": current_step().attempt})


def test_steps_run_on_the_queue_that_their_options_name(cluster):
    for queue in ("reports", "llm", "mail"):
        cluster.start_worker(queues=[queue], pool="solo", env={"WORKER_LABEL": queue}, wait=False)
    workflow = (
        cluster.queuety.workflow("w")
        .on_queue("reports")
        .then(where, name="workflow's")
        .then(ask_model, name="decorator's")
        .then(ask_model, name="builder's", queue="mail")
    )

    assert cluster.results([workflow.dispatch()]) == [
        {"workflow's": "reports", "decorator's": "llm", "builder's": "mail"}
    ]


def test_a_job_on_the_wrong_queue_is_passed_on(cluster):
    # Only the workers know this handler's queue, as when a web app does not import worker code.
    for queue in ("celery", "gpu"):
        cluster.start_worker(queues=[queue], pool="solo", env={"WORKER_LABEL": queue}, wait=False)

    assert cluster.results([cluster.queuety.workflow("w").then("shop.render").dispatch()]) == [
        {"render": "gpu"}
    ]


def test_an_urgent_workflow_overtakes_a_backlog(cluster):
    workflow = cluster.queuety.workflow("w")
    workflow_ids = [workflow.then(where, name="normal").dispatch() for _ in range(20)]
    workflow_ids.append(workflow.with_priority("urgent").then(where, name="urgent").dispatch())
    cluster.start_worker(concurrency=1)

    cluster.results(workflow_ids)
    assert ledger.labels() == ["urgent"] + ["normal"] * 20


def test_a_worker_leaves_a_step_that_it_does_not_know_to_one_that_does(cluster):
    old = cluster.start_worker()
    workflow_id = cluster.queuety.workflow("w").then("shop.new_step").dispatch()
    wait_until(lambda: cluster.queuety.workflow_status(workflow_id).wait_type == "handler")
    wait_until(lambda: "shop.new_step" in old.log)

    old.stop()
    cluster.start_worker(env={"WORKER_LABEL": "upgraded"})

    assert cluster.results([workflow_id]) == [{"attempt": 1}]


@pytest.mark.parametrize("backoff", [0.2, 1.5], ids=["before the reconciler's next pass", "after it"])
def test_a_retry_waits_for_its_backoff_and_a_failed_workflow_can_be_retried(module_cluster, backoff):
    queuety = module_cluster.queuety
    workflow_id = queuety.workflow("w").then(fail_until_fixed, backoff=backoff, max_attempts=2).dispatch()
    with pytest.raises(WorkflowFailed, match="gateway down"):
        queuety.result(workflow_id, timeout=30)
    first, second = ledger.entries()
    assert second.time - first.time >= backoff

    ledger.note("fixed")
    queuety.retry_workflow(workflow_id)

    assert queuety.result(workflow_id, timeout=30) == {}


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_hung_attempt_is_retried_at_its_timeout_and_cannot_commit(cluster, pool):
    worker = cluster.start_worker(pool=pool)
    workflow_id = cluster.queuety.workflow("w").then(hang_at_first).dispatch()
    assert cluster.results([workflow_id]) == [{"attempt": 2}]

    ledger.open_gate()
    worker.stop()

    assert cluster.results([workflow_id]) == [{"attempt": 2}]
