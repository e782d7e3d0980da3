"""The headers that the host adds at a dispatch reach every attempt of that workflow, and nothing else."""

import asyncio
import base64
import json

import pytest

from queuety_celery import Priority, UnstorableValue
from tests.guest import shop
from tests.guest.shop import acting_for, broken, clean_up, count_items, each, flaky, look, look_async, refuse
from tests.guest.support import backlog, settle, start_worker, wait_for_status, wait_until_ready
from tests.support import ledger
from tests.support.waiting import wait_until

OUR_TASKS = {"queuety.run", "queuety.marker", "queuety.reconcile"}
SECRET = "tenant-4111-1111"


def contexts(workflow_id=None):
    return [(entry.tenant, entry.request_id) for entry in shop.handlers(workflow_id)]


def published():
    return [(entry.label, entry.task) for entry in ledger.entries() if entry.label.endswith("_task_publish")]


def messages(host, queue):
    with host.redis.client() as redis:
        return [json.loads(raw) for raw in redis.lrange(queue, 0, -1)]


def test_an_ordinary_task_runs_as_its_tenant(host):
    with acting_for("acme", "r1"):
        host.app.send_task("shop.ordinary")

    ledger.wait_for("task_postrun")
    (seen,) = ledger.entries("ordinary")
    assert (seen.tenant, seen.header, seen.headers) == (
        "acme",
        "acme",
        {"tenant": "acme", "request_id": "r1"},
    )
    assert published() == [("before_task_publish", "shop.ordinary"), ("after_task_publish", "shop.ordinary")]
    assert {"task_received", "__call__", "on_success", "task_success"} <= set(ledger.labels())


def test_a_step_finds_the_headers_where_an_ordinary_task_does(host):
    with acting_for("acme", "r1"):
        host.results([host.queuety.workflow("order").then(look).then("shop.price").dispatch()])

    assert [(entry.header, entry.headers, entry.thread_tenant) for entry in shop.handlers()] == 2 * [
        ("acme", {"tenant": "acme", "request_id": "r1"}, "acme")
    ]


def test_quick_dispatches_each_run_as_their_own_tenant(host):
    flow = host.queuety.workflow("order").then(look).then("shop.price")
    tenants = {}
    for number in range(60):
        with acting_for(f"tenant {number}"):
            tenants[flow.dispatch()] = f"tenant {number}"

    host.results(tenants)

    assert {id_: contexts(id_) for id_ in tenants} == {id_: 2 * [(t, None)] for id_, t in tenants.items()}


def test_behind_a_backlog_no_priority_runs_as_another_tenant(host):
    flow = host.queuety.workflow("order").then(look).then(look)
    tenants = {}
    with backlog(host):
        for number, priority in enumerate(sorted(10 * list(Priority), key=list(Priority).index)):
            tenant = f"tenant {number}" if number % 3 else None
            with acting_for(tenant):
                tenants[flow.with_priority(priority).dispatch()] = tenant

    host.results(tenants)

    assert {id_: contexts(id_) for id_ in tenants} == {id_: 2 * [(t, None)] for id_, t in tenants.items()}


def test_all_of_a_dispatch_many_run_as_its_tenant(host):
    flow = host.queuety.workflow("order").then(look)
    ids = {}
    with backlog(host):
        for tenant in "acme", None, "globex":
            with acting_for(tenant):
                ids[tenant] = flow.dispatch_many(20 * [{}])

    for tenant, workflow_ids in ids.items():
        host.results(workflow_ids)
        assert [contexts(workflow_id) for workflow_id in workflow_ids] == 20 * [[(tenant, None)]]


def child(queuety):
    return queuety.workflow("child").then(look)


# What comes after the first step, and how many attempts the workflow and its children make in all.
SEQUELS = {
    "delay": (lambda flow, q: flow.delay(0.2).then(look), 2),
    "timed-out wait": (
        lambda flow, q: flow.wait_for_signal("x", timeout=0.1, on_timeout="z").then(look, "z"),
        2,
    ),
    "retries": (lambda flow, q: flow.then(flaky, backoff=0.05), 4),
    "autoretries": (lambda flow, q: flow.then("shop.flaky"), 4),
    "coroutine": (lambda flow, q: flow.then(look_async), 2),
    "timeout": (lambda flow, q: flow.then(look, timeout=30), 2),
    "limit": (lambda flow, q: flow.then(look, concurrency_limit=1), 2),
    "parallel": (lambda flow, q: flow.parallel([look, "shop.price"]), 3),
    "items": (lambda flow, q: flow.for_each("items", each, reducer=count_items), 4),
    "child": (lambda flow, q: flow.run_workflow(child(q)).then(look), 3),
    "grandchild": (lambda flow, q: flow.run_workflow(child(q).delay(0.05).run_workflow(child(q))), 3),
    "child for each item": (lambda flow, q: flow.for_each("items", child(q)), 3),
    "started workflows": (
        lambda flow, q: flow.start_agents("items", child(q)).wait_for_agents().then(look),
        4,
    ),
    "cleanup": (
        lambda flow, q: (
            flow.compensate_with(clean_up).then(broken).compensate_on_failure().on_failure(clean_up)
        ),
        5,
    ),
}


@pytest.mark.parametrize("sequel", SEQUELS)
def test_the_headers_reach(host, sequel):
    extend, attempts = SEQUELS[sequel]
    flow = extend(host.queuety.workflow("order").then(look), host.queuety)
    with acting_for("acme", "r1"):
        workflow_id = flow.dispatch({"items": [{}, {}]})

    settle(host, [workflow_id])

    assert contexts() == attempts * [("acme", "r1")]


@pytest.mark.parametrize("tenant", ["acme", None])
def test_an_approver_lends_no_headers(host, tenant):
    with acting_for(tenant):
        workflow_id = host.queuety.workflow("order").then(look).wait_for_approval().then(look).dispatch()
    wait_for_status(host, workflow_id, "waiting_for_signal")

    with acting_for("the approver's", "r2"):
        host.queuety.approve_workflow(workflow_id)

    host.results([workflow_id])
    assert contexts() == 2 * [(tenant, None)]


def test_an_awaited_workflow_lends_no_headers(host):
    with acting_for("globex"):
        awaited = host.queuety.workflow("stock").wait_for_signal("arrived").then(look).dispatch()
    with acting_for("acme"):
        waiting = host.queuety.workflow("order").wait_for_workflow(awaited).then(look).dispatch()
    wait_for_status(host, waiting, "waiting_for_workflows")

    with acting_for("the sender's"):
        host.queuety.signal(awaited, "arrived")

    host.results([waiting])
    assert (contexts(awaited), contexts(waiting)) == ([("globex", None)], [("acme", None)])


def test_the_cleanup_after_a_cancel_runs_as_the_dispatcher(host):
    flow = host.queuety.workflow("order").then(look).compensate_with(clean_up).wait_for_approval()
    with acting_for("acme", "r1"):
        workflow_id = flow.on_cancel(clean_up).dispatch()
    wait_for_status(host, workflow_id, "waiting_for_signal")

    with acting_for("the operator's", "r2"):
        host.queuety.cancel_workflow(workflow_id)

    settle(host, [workflow_id])
    assert contexts() == 3 * [("acme", "r1")]


def test_a_retried_workflow_runs_as_the_dispatcher(host):
    with acting_for("acme", "r1"):
        workflow_id = host.queuety.workflow("order").then(refuse).dispatch()
    settle(host, [workflow_id])

    with acting_for("the operator's", "r2"):
        host.queuety.retry_workflow(workflow_id)

    settle(host, [workflow_id])
    assert contexts() == 2 * [("acme", "r1")]


def test_a_fork_has_the_headers_of_its_original(host):
    with acting_for("acme", "r1"):
        original = host.queuety.workflow("order").then(look, "first").then(look).dispatch()
    host.results([original])

    with acting_for("the operator's", "r2"):
        fork = host.queuety.fork_workflow(original, "first")

    host.results([fork])
    assert contexts(fork) == [("acme", "r1")]


def test_a_repeated_dispatch_keeps_the_first_headers(host):
    flow = host.queuety.workflow("order").delay(0.2).then(look)
    for tenant in "acme", "globex":
        with acting_for(tenant):
            workflow_id = flow.dispatch(idempotency_key="once")

    host.results([workflow_id])
    assert contexts() == [("acme", None)]


DISPATCHES = {
    "dispatch": lambda flow: [flow.dispatch()],
    "dispatch_many": lambda flow: flow.dispatch_many(3 * [{}]),
    "adispatch": lambda flow: [asyncio.run(flow.adispatch())],
    "adispatch_many": lambda flow: asyncio.run(flow.adispatch_many(3 * [{}])),
}


@pytest.mark.parametrize("call", DISPATCHES)
def test_the_publish_signals_fire_once_for_a_dispatch_and_never_for_a_hint(host, call):
    flow = host.queuety.workflow("order").then(look).delay(0.05).run_workflow(child(host.queuety))

    with acting_for("acme"):
        workflow_ids = DISPATCHES[call](flow)

    host.results(workflow_ids)
    assert published() == [
        ("before_task_publish", "queuety.dispatch"),
        ("after_task_publish", "queuety.dispatch"),
    ]
    assert contexts() == 2 * len(workflow_ids) * [("acme", None)]
    assert not [entry for entry in ledger.entries("task_received") if entry.task == "queuety.dispatch"]


@pytest.mark.parametrize("call", ["dispatch", "dispatch_many"])
def test_headers_over_16_kb_start_nothing(host, call):
    flow = host.queuety.workflow(f"large_{call}").then(look, queue="nowhere")

    with acting_for("x" * 17_000), pytest.raises(UnstorableValue, match="header"):
        DISPATCHES[call](flow)

    assert host.queuety.list_workflows(name=f"large_{call}") == []


def test_headers_under_16_kb_arrive_whole(host):
    with acting_for("x" * 15_000):
        host.results([host.queuety.workflow("order").delay(0.05).then(look).dispatch()])

    assert contexts() == [("x" * 15_000, None)]


def test_the_headers_are_in_no_status_timeline_or_export(host):
    flow = host.queuety.workflow("order").then(look).run_workflow(child(host.queuety)).then(refuse)
    with acting_for(SECRET):
        parent = flow.dispatch()
    settle(host, [parent])

    queuety = host.queuety
    for workflow_id in parent, queuety.list_workflows(parent=parent)[0].workflow_id:
        for read in queuety.workflow_status, queuety.workflow_timeline, queuety.export_workflow:
            assert SECRET not in repr(read(workflow_id))
    assert SECRET not in repr(queuety.list_workflows())
    assert contexts() == 3 * [(SECRET, None)]


@pytest.mark.parametrize("sender", ["client", "worker"])
def test_the_headers_are_in_no_hint(host, sender):
    flow = host.queuety.workflow("order")
    flow = flow.then(look) if sender == "worker" else flow
    with acting_for(SECRET):
        workflow_id = flow.then(look, queue=sender).dispatch()

    sent = wait_until(lambda: messages(host, sender), "the hint")
    host.queuety.cancel_workflow(workflow_id)

    for message in sent:
        assert SECRET not in f"{message} {base64.b64decode(message['body'])}"


def test_the_hosts_signals_and_base_class_never_see_our_own_tasks(host):
    beat = host.start_beat(app="tests.guest.apps.shop")
    workflow_id = host.queuety.workflow("order").then(look, queue="late").then(look).dispatch()
    wait_until(
        lambda: any(message["headers"]["task"] == "queuety.marker" for message in messages(host, "late")),
        "a marker behind the overdue hint",
    )
    worker = start_worker(host, "shop", queues=["late"], wait=False)
    wait_until(lambda: host.queuety.health().reconciled_by_beat, "beat's task to reconcile")
    beat.kill()
    wait_until_ready(worker)
    host.app.send_task("shop.ordinary", queue="late")  # It queues behind the marker.
    ledger.wait_for("ordinary")
    host.results([workflow_id])
    worker.kill()

    seen = {(entry.label, getattr(entry, "task", None)) for entry in ledger.entries()}
    assert sorted((label, task) for label, task in seen if task in OUR_TASKS) == []
    assert {("task_prerun", "order.look"), ("__call__", "order.look")} <= seen
