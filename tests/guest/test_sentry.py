"""In Sentry, every final failure is one event under its step's name, and a retried attempt is none."""

import pytest

from tests.guest import journey, shop
from tests.guest.shop import broken, clean_up, each, flaky, look, refuse
from tests.guest.support import backlog, drain, settle, start_worker_and_web
from tests.support import ledger
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def sentry(make_module_cluster):
    # With a short wait, whatever Celery has to say of a dead process is said before the test ends.
    cluster = make_module_cluster(imports=(), celery={"worker_lost_wait": 0.1})
    shop.add_tasks(cluster.app)
    return start_worker_and_web(cluster, "monitored")


def events():
    """All but billiard's own line about a dead process, which any Celery task would cause."""
    sent = [entry.event for entry in ledger.entries("sentry")]
    return [event for event in sent if event.get("logger") != "multiprocessing"]


def task_of(event):
    return event.get("extra", {}).get("celery-job", {}).get("task_name")


def exception_of(event):
    return event["exception"]["values"][-1] if "exception" in event else {"type": event.get("logentry")}


def trace_of(event):
    return event["contexts"]["trace"]["trace_id"]


def alarms(sentry, at_least=0):
    """The task and the exception of each event, once the worker has nothing left to do."""
    wait_until(lambda: len(events()) >= at_least, f"{at_least} events in Sentry", timeout=10)
    drain(sentry)
    return [(task_of(event), exception_of(event)["type"]) for event in events()]


def test_an_ordinary_task_that_fails_is_one_event_in_its_requests_trace(sentry):
    _, trace_id = sentry.web.send_ordinary_task()

    assert alarms(sentry, 1) == [("shop.fail", "OutOfStock")]
    assert trace_of(events()[0]) == trace_id


@pytest.mark.parametrize(
    ("handler", "task", "exception", "function"),
    [
        (refuse, "order.refuse", "PermanentError", "refuse"),
        (broken, "order.broken", "OutOfStock", "broken"),
        ("shop.broken", "shop.broken", "ConnectionError", "broken"),
    ],
    ids=["permanent", "out of attempts", "task"],
)
def test_a_failure_is_one_event_with_the_handlers_exception(sentry, handler, task, exception, function):
    flow = sentry.queuety.workflow("order").then(look).then(handler).on_failure(clean_up)
    settle(sentry, [flow.dispatch({"card": "4111-1111"})])

    assert alarms(sentry) == [(task, exception)]
    (event,) = events()
    assert exception_of(event)["stacktrace"]["frames"][-1]["function"] == function
    assert "4111-1111" not in str(event["extra"])


def test_behind_a_backlog_each_failure_is_one_event_with_only_its_own_tags(sentry):
    flow = sentry.queuety.workflow("order").then(look).then("monitored.tag", "tag")
    with backlog(sentry):
        ids = flow.dispatch_many([{"number": number} for number in range(30)])
    settle(sentry, ids)

    assert alarms(sentry) == 30 * [("order.tag", "PermanentError")]
    assert {
        exception_of(event)["value"]: [tag for tag in event["tags"] if tag.startswith("order-")]
        for event in events()
    } == {f"Order {number} is refused": [f"order-{number}"] for number in range(30)}


@pytest.mark.parametrize("handler", [flaky, "shop.flaky"], ids=["step", "autoretry"])
def test_an_attempt_that_will_be_retried_is_no_event(sentry, handler):
    sentry.results([sentry.queuety.workflow("order").then(handler).dispatch()])

    assert alarms(sentry) == []


def test_an_item_that_fails_its_workflow_is_one_event(sentry):
    flow = sentry.queuety.workflow("order").for_each("items", each, name="pick")
    settle(sentry, [flow.dispatch({"items": [{}, {"failures": 1}, {"failures": 3}]})])

    assert alarms(sentry) == [("order.pick", "OutOfStock")]


def test_a_parent_adds_no_event_to_its_childs(sentry):
    child = sentry.queuety.workflow("child").then(refuse)
    (status,) = settle(sentry, [sentry.queuety.workflow("parent").run_workflow(child).dispatch()])

    assert status.status == "failed"
    assert alarms(sentry) == [("child.refuse", "PermanentError")]


def test_one_trace_runs_through_a_delay_an_approval_and_a_child(sentry):
    trace_id = journey.travel(sentry)

    assert [(event["message"], trace_of(event)) for event in events()] == [
        (stop, trace_id) for stop in journey.STOPS
    ]


@pytest.mark.parametrize(
    ("exception", "extend"),
    [
        ("GuardrailExceeded", lambda flow: flow.wait_for_signal("never").must_complete_within(0.1)),
        ("GuardrailExceeded", lambda flow: flow.then(look).goto("look").max_transitions(4)),
        ("GuardrailExceeded", lambda flow: flow.then(look).max_state_bytes(5)),
        ("WaitTimeout", lambda flow: flow.wait_for_signal("never", timeout=0.1)),
        ("StepTimeout", lambda flow: flow.then("monitored.dawdle", "dawdle", timeout=0.1, max_attempts=2)),
        ("WorkerLost", lambda flow: flow.then("monitored.die", "die", max_attempts=1)),
    ],
    ids=["deadline", "transitions", "state size", "wait", "timeout", "lost worker"],
)
def test_a_failure_that_no_handler_raised_is_one_event(sentry, exception, extend):
    (status,) = settle(sentry, [extend(sentry.queuety.workflow("order")).dispatch()])

    assert status.error.type == exception
    assert alarms(sentry, 1) == [(f"order.{status.error.step}", exception)]


def test_a_lost_attempt_that_will_be_retried_is_no_event(sentry):
    sentry.results([sentry.queuety.workflow("order").then("monitored.die").dispatch()])

    assert alarms(sentry) == []
