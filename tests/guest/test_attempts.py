"""Every attempt is a Celery task of its own: for sessions, context variables, signals and the log."""

import re
from collections import Counter

import pytest

from tests.guest import shop
from tests.guest.shop import acting_for, broken, each, flaky, look, look_async, refuse, save_order
from tests.guest.support import backlog, drain, settle, start_worker, wait_until_ready
from tests.support import ledger

SUCCESS = ["task_prerun", "before_start", "__call__", "handler", "on_success", "task_success"]
SUCCESS += ["after_return", "task_postrun"]


def numbers(count):
    return [{"number": number} for number in range(count)]


def seen(label, task):
    return [entry for entry in ledger.entries(label) if getattr(entry, "task", None) == task]


@pytest.fixture
def orders(host):
    host.sql(shop.CREATE_ORDERS)
    yield lambda: {number for (number,) in host.sql("SELECT number FROM orders")}
    host.sql("DROP TABLE orders")


def test_an_ordinary_tasks_uncommitted_row_goes_with_its_session(host, orders):
    for number in 5, 6:
        host.app.send_task("shop.save_order", [number])

    ledger.wait_for("task_postrun", 2)
    assert orders() == {6}
    assert [entry.exception for entry in ledger.entries("task_failure")] == ["PermanentError"]


@pytest.mark.parametrize("handler", [save_order, "shop.save_order"], ids=["step", "task"])
def test_no_workflow_commits_the_row_that_another_left_in_a_scoped_session(host, orders, handler):
    with backlog(host):
        ids = host.queuety.workflow("order").then(handler).max_attempts(3).dispatch_many(numbers(200))

    assert Counter(status.status for status in settle(host, ids)) == {"completed": 180, "failed": 20}
    assert orders() == {number for number in range(200) if number % 10 != 5}


@pytest.mark.parametrize("handler", [look, look_async, "shop.price"], ids=["step", "coroutine", "task"])
def test_no_attempt_sees_a_context_variable_that_another_set(host, handler):
    with backlog(host):
        ids = host.queuety.workflow("order").then(handler).then(handler).dispatch_many(numbers(50))

    host.results(ids)
    assert [entry.scratch for entry in shop.handlers()] == 100 * [None]


def test_no_item_sees_a_context_variable_that_another_set(host):
    host.results([host.queuety.workflow("order").for_each("items", each).dispatch({"items": 120 * [{}]})])

    assert [entry.scratch for entry in shop.handlers()] == 120 * [None]


def test_no_attempt_sees_a_context_variable_that_an_ordinary_task_set(host):
    with acting_for("globex"):
        host.app.send_task("shop.ordinary")
    ordinary = ledger.wait_for("ordinary")

    host.results([host.queuety.workflow("order").then(look).then("shop.price").dispatch()])

    assert [(entry.pid, entry.scratch) for entry in shop.handlers()] == 2 * [(ordinary.pid, None)]
    (prerun,) = seen("task_prerun", "order.look")
    assert prerun.before == {"tenant": None, "request_id": None, "scratch": None}


def test_an_attempt_sees_the_context_variables_that_the_workers_start_up_set(host):
    host.results([host.queuety.workflow("order").then(look).then(look_async).then("shop.price").dispatch()])

    assert [entry.start_up for entry in shop.handlers()] == 3 * [[True, True]]


def test_no_attempt_is_eager(host):
    host.results([host.queuety.workflow("order").then(look).then("shop.price").dispatch()])

    assert [entry.is_eager for entry in shop.handlers()] == [False, False]


def test_a_step_is_a_task_under_its_own_name_with_only_ids_and_no_result(host):
    workflow_id = host.queuety.workflow("order").then(look).dispatch({"card": "4111"})
    host.results([workflow_id])

    attempt = [entry for entry in ledger.entries() if getattr(entry, "task", None) == "order.look"]
    assert [entry.label for entry in attempt] == SUCCESS
    assert len({entry.task_id for entry in attempt}) == 1
    (prerun,), (success,) = seen("task_prerun", "order.look"), seen("task_success", "order.look")
    assert (prerun.args, prerun.kwargs["workflow_id"], success.result) == ([], workflow_id, None)
    assert "card" not in str(prerun.kwargs)


def test_a_celery_task_keeps_its_name_arguments_and_result(host):
    host.results([host.queuety.workflow("order").then("shop.price").dispatch({"number": 2})])

    attempt = [entry for entry in ledger.entries() if entry.label in SUCCESS]
    assert [(entry.label, entry.task) for entry in attempt] == [(label, "shop.price") for label in SUCCESS]
    (prerun,), (success,) = ledger.entries("task_prerun"), ledger.entries("task_success")
    assert (prerun.args, prerun.kwargs, success.result) == ([], {"number": 2}, {"price": 40})


@pytest.mark.parametrize(
    ("handler", "task", "exception", "message"),
    [
        (refuse, "order.refuse", "PermanentError", "Order {} is refused"),
        (broken, "order.broken", "OutOfStock", "Order {} cannot be filled"),
        ("shop.broken", "shop.broken", "ConnectionError", "Order {} cannot be sent"),
    ],
    ids=["permanent", "out of attempts", "task"],
)
def test_every_failure_reaches_task_failure_and_the_log_once(host, handler, task, exception, message):
    start = len(host.worker.log)
    with backlog(host):
        ids = host.queuety.workflow("order").then(look).then(handler).dispatch_many(numbers(50))
    settle(host, ids)
    drain(host)

    messages = [message.format(number) for number in range(50)]
    failures = ledger.entries("task_failure")
    assert Counter((entry.task, entry.exception) for entry in failures) == {(task, exception): 50}
    assert sorted(entry.message for entry in failures) == sorted(messages)
    assert all(re.search(r'shop\.py", line \d+, in (refuse|broken)', entry.traceback) for entry in failures)
    assert len(seen("on_failure", task)) == 50
    records = re.split(r"(?m)^(?=\[\d{4}-)", host.worker.log[start:])
    errors = [record for record in records if ": ERROR/" in record]
    assert len(errors) == 50
    assert all(f"Task {task}[" in record and "Traceback (most recent" in record for record in errors)
    assert all(any(f"{exception}: {each}\n" in record for record in errors) for each in messages)


@pytest.mark.parametrize(
    ("handler", "task", "ids"),
    [(flaky, "order.flaky", 3), ("shop.flaky", "shop.flaky", 1)],
    ids=["step", "autoretry"],
)
def test_two_retries_and_a_success_raise_no_alarm(host, handler, task, ids):
    start = len(host.worker.log)

    host.results([host.queuety.workflow("order").then(handler).dispatch()])
    drain(host)

    assert [(entry.task, entry.exception) for entry in ledger.entries("task_failure")] == []
    assert ": ERROR/" not in host.worker.log[start:]
    assert [entry.status for entry in seen("task_postrun", task)] == ["RETRY", "RETRY", "SUCCESS"]
    assert len(seen("task_retry", task)) == len(seen("on_retry", task)) == 2
    assert len({entry.task_id for entry in shop.handlers()}) == ids


@pytest.mark.parametrize(
    ("exception", "extend"),
    [
        ("WaitTimeout", lambda flow: flow.wait_for_signal("never", timeout=0.1)),
        ("GuardrailExceeded", lambda flow: flow.wait_for_signal("never").must_complete_within(0.1)),
        ("GuardrailExceeded", lambda flow: flow.then(look).goto("look").max_transitions(4)),
    ],
    ids=["wait", "deadline", "budget"],
)
def test_a_failure_that_no_handler_raised_reaches_task_failure_as_its_tenant(host, exception, extend):
    with acting_for("acme"):
        (status,) = settle(host, [extend(host.queuety.workflow("order")).dispatch()])

    ledger.wait_for("task_failure", timeout=10)
    drain(host)

    assert [(entry.task, entry.exception, entry.tenant) for entry in ledger.entries("task_failure")] == [
        (f"order.{status.error.step}", exception, "acme")
    ]


@pytest.fixture(scope="module")
def recycling(make_shop):
    """Workers with `worker_max_tasks_per_child` at 1 and at 7, each on a queue named after its limit."""
    cluster = make_shop()
    workers = [
        start_worker(cluster, "shop", queues=[f"q{n}"], celery={"worker_max_tasks_per_child": n}, wait=False)
        for n in (1, 7)
    ]
    for worker in workers:
        wait_until_ready(worker)
    return cluster


@pytest.mark.parametrize(("limit", "workflows"), [(1, 2), (7, 10)])
def test_no_process_runs_more_than_max_tasks_per_child(recycling, limit, workflows):
    flow = recycling.queuety.workflow("order").on_queue(f"q{limit}").then(look).then(look).then(look)
    with backlog(recycling, f"q{limit}"):
        ids = flow.then("shop.price").dispatch_many(numbers(workflows))

    recycling.results(ids)

    ordinary = seen("task_prerun", "host.hold")
    assert max(Counter(entry.pid for entry in [*ordinary, *shop.handlers()]).values()) <= limit
    assert [entry.attempt for entry in shop.handlers()] == 4 * workflows * [1]
