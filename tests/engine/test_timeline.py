"""The timeline, and the state as a step left it."""

import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest

from queuety_celery import InvalidArgument, WorkflowNotFound
from tests.engine.history_steps import Recite, broken, count, double, flaky, undo


def story(queuety, workflow_id):
    return [(entry.event, entry.step) for entry in queuety.workflow_timeline(workflow_id)]


def test_it_has_every_attempt_output_error_wait_and_signal(queuety, run):
    builder = queuety.workflow("w").then(flaky).wait_for_signal("go", name="wait", timeout=60)
    workflow_id = run(builder.for_each("items", double), {"items": [0, Decimal(2)]}).workflow_id
    queuety.signal(workflow_id, "go", {"by": "ops"})
    queuety.run_until_idle()

    timeline = queuety.workflow_timeline(str(workflow_id))
    started, failed, mended, waiting, signal, woken, *items, joined = timeline
    assert (started.event, started.data) == ("started", {"items": [0, Decimal(2)]})
    assert (failed.event, failed.step, failed.attempt) == ("attempt_failed", "flaky", 1)
    assert "ValueError: not yet" in failed.error.traceback
    assert (mended.attempt, mended.data, mended.error) == (2, {"mended": True}, None)
    assert mended.seconds >= 0
    assert (waiting.event, waiting.step) == ("waiting", "wait")
    assert timedelta(seconds=55) < waiting.details["until"] - waiting.at <= timedelta(seconds=60)
    assert (signal.details, signal.data, woken.step) == ({"signal": "go"}, {"by": "ops"}, "wait")
    assert sorted((item.index, item.data) for item in items) == [(0, 0), (1, Decimal(4))]
    assert joined.event == "step_completed"
    assert [entry.at for entry in timeline] == sorted(entry.at for entry in timeline)
    assert asyncio.run(queuety.aio.workflow_timeline(workflow_id)) == timeline


def test_it_shows_steering_and_cleanup(queuety):
    builder = queuety.workflow("w").then(count).compensate_with(undo).then(broken).on_cancel(undo)
    workflow_id = builder.dispatch()
    queuety.pause_workflow(workflow_id)
    for call in (queuety.resume_workflow, queuety.retry_workflow, queuety.cancel_workflow):
        call(workflow_id)
        queuety.run_until_idle()

    failure = [("attempt_failed", "broken"), ("failed", "broken")]
    assert story(queuety, workflow_id) == [
        *[("started", None), ("paused", "count"), ("resumed", "count"), ("step_completed", "count")],
        *[*failure, ("retried", "broken"), *failure, ("cancelled", "broken")],
        *[("compensated", "count"), ("hook_completed", "on_cancel")],
    ]


@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_add_up_to_the_whole(queuety, run, newest_first):
    workflow_id = run(queuety.workflow("w").for_each("items", double), {"items": [1] * 5}).workflow_id
    pages, after = [], None
    while page := queuety.workflow_timeline(workflow_id, after=after, limit=3, newest_first=newest_first):
        pages.append(page)
        after = page[-1].id

    assert [len(page) for page in pages] == [3, 3, 1]
    whole = queuety.workflow_timeline(workflow_id)
    assert [entry for page in pages for entry in page] == (whole[::-1] if newest_first else whole)


def test_the_state_is_as_the_step_last_left_it(queuety, run):
    builder = queuety.workflow("w").then(count).repeat_until("count", "enough").then(flaky).then(Recite)
    status = run(builder.prune_state_after(1), {"price": Decimal("1.10")})

    state_at = queuety.workflow_state_at
    assert state_at(status.workflow_id, "count") == {"price": Decimal("1.10"), "n": 3, "enough": True}
    assert state_at(status.workflow_id, 2) == {"price": Decimal("1.10"), "mended": True}
    assert state_at(status.workflow_id, 3) == status.state


def test_a_wrong_step_is_named(queuety, run):
    workflow_id = run(queuety.workflow("w").then(count).then(broken)).workflow_id
    for wrong in ("cuont", 2, -1, True, 0.0, None):
        with pytest.raises(InvalidArgument, match=r"has no step .*count.*broken"):
            queuety.workflow_state_at(workflow_id, wrong)
    with pytest.raises(InvalidArgument, match="has not completed its step 'broken'"):
        queuety.workflow_state_at(workflow_id, "broken")


def test_the_tail_of_a_stream_does_not_wait(queuety):
    workflow_id = queuety.workflow("w").then(Recite).dispatch()
    assert queuety.stream_tail(workflow_id) == []
    queuety.run_until_idle()
    assert [chunk.text for chunk in queuety.stream_tail(workflow_id, 2)] == ["b", "c"]


def test_an_unknown_id_is_not_found(queuety):
    for call in (
        queuety.workflow_timeline,
        queuety.export_workflow,
        queuety.workflow_outline,
        queuety.stream_tail,
    ):
        with pytest.raises(WorkflowNotFound):
            call(10**9)
    for call in (queuety.workflow_state_at, queuety.fork_workflow):
        with pytest.raises(WorkflowNotFound):
            call(10**9, 0)
