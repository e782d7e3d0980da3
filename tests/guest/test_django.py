"""Django's connections and django-structlog treat an attempt as they treat any Celery task."""

import contextlib

import pymysql
import pytest

from tests.guest import journey
from tests.guest.support import backlog, drain, settle, start_worker_and_web
from tests.support import ledger
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def django(make_shop):
    return start_worker_and_web(make_shop(), "django_shop")


def logged(event, *names):
    return [tuple(entry.fields.get(name) for name in names) for entry in ledger.entries(event)]


def test_an_ordinary_task_has_its_requests_id_and_a_fresh_connection(django):
    _, request_id = django.web.post("ordinary")
    for number in 1, 2:
        django.app.send_task("shop.price", [number])

    ledger.wait_for("task_succeeded", 3)
    assert logged("visit", "request_id") == [(request_id,)]
    assert [entry.inherited for entry in ledger.entries("connection")] == [None, None]


@pytest.mark.parametrize("handler", ["django_shop.use_connection", "shop.price"], ids=["step", "task"])
def test_no_attempt_inherits_anothers_session_variables(django, handler):
    flow = django.queuety.workflow("order").then(handler).then(handler).max_attempts(3)
    with backlog(django):
        ids = flow.dispatch_many([{"number": number} for number in range(20)])

    django.results(ids)
    assert [entry.inherited for entry in ledger.entries("connection")] == 40 * [None]


def test_one_request_id_runs_through_a_delay_an_approval_and_a_child(django):
    request_id = journey.travel(django)

    assert logged("visit", "stop", "request_id") == [(stop, request_id) for stop in journey.STOPS]
    assert logged("task_enqueued", "child_task_name", "request_id") == [("queuety.dispatch", request_id)]
    names = ["journey.first", "journey.after_delay", "journey.after_approval", "child.in_child"]
    assert logged("task_started", "task") == [(name,) for name in [*names, "host.task", "journey.last"]]


def test_behind_a_backlog_each_workflow_logs_its_own_request_id(django):
    with backlog(django):
        requests = [django.web.post("dispatch", {"handler": "journey.first"}) for _ in range(30)]

    django.results([workflow_id for workflow_id, _ in requests])
    assert sorted(logged("visit", "request_id"), key=str) == sorted((id_,) for _, id_ in requests)


def test_a_retry_is_logged_as_one_and_a_failure_with_the_handlers_exception(django):
    workflow_id, request_id = django.web.post("dispatch", {"handler": "tests.guest.shop.broken"})
    settle(django, [workflow_id])
    drain(django)

    assert logged("task_failed", "error", "request_id") == [("Order None cannot be filled", request_id)]
    assert logged("task_retrying", "request_id") == [(request_id,)]


@pytest.fixture(scope="module")
def query(django):
    """Runs an async step that reads its own session's id through the ORM, and returns the status."""
    django.sql("CREATE VIEW own_session AS SELECT CONNECTION_ID() AS id")

    def query(way, hold=False, **options):
        flow = django.queuety.workflow("query").then("django_shop.query_async", **options)
        return settle(django, [flow.dispatch({"way": way, "hold": hold})])[0]

    return query


def is_open(django, session):
    return django.sql(f"SELECT 1 FROM information_schema.processlist WHERE id = {session.id}")


@pytest.mark.parametrize("way", ["orm", "to_thread", "any_thread"])
def test_an_async_step_uses_the_orm_after_a_dropped_connection(django, query, way):
    assert query(way).error is None
    with contextlib.suppress(pymysql.OperationalError):  # It may be closed already.
        django.sql(f"KILL {ledger.wait_for('session').id}")

    assert [query(way).error for _ in range(2)] == [None, None]
    wait_until(lambda: not any(is_open(django, each) for each in ledger.entries("session")), "no connection")


def test_an_async_step_that_is_stuck_in_djangos_thread_holds_up_no_other(django, query):
    assert query("orm", hold=True, timeout=0.5).error.type == "StepTimeout"

    assert query("orm", timeout=5).error is None
    ledger.open_gate()
    wait_until(lambda: not is_open(django, ledger.wait_for("session")), "its connection to close")


def test_a_task_that_outlives_its_step_leaves_no_connection_open(django, query):
    django.queuety.workflow("query").then("django_shop.query_afterwards").dispatch()

    session = ledger.wait_for("session")
    wait_until(lambda: not is_open(django, session), "its connection to close")
