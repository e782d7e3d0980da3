"""With OpenTelemetry's Celery instrumentation, a workflow is one trace and each attempt a span."""

import pytest

from tests.guest import journey
from tests.guest.support import backlog, settle, start_worker_and_web
from tests.support import ledger
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def traced(make_shop):
    return start_worker_and_web(make_shop(), "traced")


def spans(prefix=""):
    return [span for span in ledger.entries("span") if span.name.startswith(prefix)]


def test_an_ordinary_task_continues_its_requests_trace(traced):
    _, trace_id = traced.web.send_ordinary_task()

    wait_until(lambda: spans("run/"), "the task's span")
    assert sorted((span.name, span.trace_id) for span in spans()) == [
        (name, trace_id) for name in ("apply_async/host.task", "request", "run/host.task", "visit task")
    ]


def test_one_trace_runs_through_a_delay_an_approval_and_a_child(traced):
    trace_id = journey.travel(traced)

    visits, attempts = spans("visit"), spans("run/")
    assert [(span.name, span.trace_id) for span in visits] == [
        (f"visit {s}", trace_id) for s in journey.STOPS
    ]
    names = ["journey.first", "journey.after_delay", "journey.after_approval", "child.in_child"]
    assert [span.name for span in attempts] == [f"run/{n}" for n in [*names, "host.task", "journey.last"]]
    assert [span.parent_id for span in visits] == [span.span_id for span in attempts]
    (dispatch,) = spans("apply_async/")
    assert (dispatch.name, dispatch.trace_id) == ("apply_async/queuety.dispatch", trace_id)
    assert {span.parent_id for span in attempts} == {dispatch.span_id}
    assert "no existing span" not in traced.worker.log


def test_behind_a_backlog_each_workflow_stays_in_its_own_trace(traced):
    with backlog(traced):
        requests = [traced.web.dispatch("journey.first") for _ in range(30)]

    traced.results([workflow_id for workflow_id, _ in requests])
    assert sorted(span.trace_id for span in spans("visit")) == sorted(id_ for _, id_ in requests)


@pytest.mark.parametrize(
    ("handler", "task", "exception"),
    [
        ("tests.guest.shop.broken", "order.broken", "OutOfStock"),
        ("shop.broken", "shop.broken", "ConnectionError"),
    ],
    ids=["step", "task"],
)
def test_only_the_last_failed_attempt_is_an_error(traced, handler, task, exception):
    workflow_id, trace_id = traced.web.dispatch(handler)
    settle(traced, [workflow_id])

    assert [(span.name, span.trace_id, span.status) for span in spans("run/")] == [
        (f"run/{task}", trace_id, "UNSET"),
        (f"run/{task}", trace_id, "ERROR"),
    ]
    assert [name.split(".")[-1] for span in spans() for name in span.exceptions] == [exception]
