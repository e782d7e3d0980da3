"""Compensations, `on_cancel` and `on_failure`."""

import pytest

from queuety_celery import InvalidTransition, PermanentError, current_step, step
from tests.support import ledger


@step
def book(state):
    return {"n": state.get("n", 0) + 1, current_step().name: True}


@step
def undo(state):
    error = current_step().error
    ledger.record(f"undo {current_step().name}", state=state, error=error and error.message)


@step
def hook(state):
    error = current_step().error
    ledger.record(state=state, error=error and error.message)


@step
def decline(state):
    raise PermanentError("declined")


@step(max_attempts=2, backoff=0)
def undo_once_repaired(state):
    ledger.record("refund")
    if not ledger.count("repaired"):
        raise OSError("the bank is down")


@step
def book_seat(state, seat):
    if seat == "taken":
        raise PermanentError("taken")
    return seat


CLIENTS = []


@step
def cancel_midway(state):
    CLIENTS[0].cancel_workflow(current_step().workflow_id)
    CLIENTS[0].run_until_idle()
    ledger.record("finished", cancelled=current_step().cancelled)
    if state.get("then_fail"):
        raise OSError("too late")
    return {"charged": True}


@pytest.fixture(autouse=True)
def _client_for_handlers(make_queuety):
    CLIENTS[:] = [make_queuety()]


@pytest.fixture
def trip(queuety):
    return queuety.workflow("trip").on_cancel(hook).on_failure(hook)


@pytest.fixture
def booked(trip):
    return trip.then(book, "flight").compensate_with(undo).then(book, "hotel").compensate_with(undo)


@pytest.fixture
def after(queuety):
    def after(call, status):
        call(status.workflow_id)
        queuety.run_until_idle()
        return queuety.workflow_status(status.workflow_id)

    return after


def test_a_cancel_compensates_newest_first_with_the_state_that_each_step_left(queuety, booked, run, after):
    waiting = run(booked.then(book, "car").wait_for_approval().compensate_with(undo))
    queuety.cancel_workflow(waiting.workflow_id)
    assert queuety.workflow_status(waiting.workflow_id).cleanup == "running"

    status = after(queuety.cancel_workflow, waiting)

    assert [(entry.label, entry.state) for entry in ledger.entries()] == [
        ("undo hotel", {"n": 2, "flight": True, "hotel": True}),
        ("undo flight", {"n": 1, "flight": True}),
        ("on_cancel", waiting.state),
    ]
    assert (status.status, status.cleanup, status.state) == ("cancelled", "done", waiting.state)


def test_a_failure_compensates_when_asked_to_and_then_cannot_be_retried(queuety, booked, run):
    status = run(booked.then(decline).compensate_with(undo).compensate_on_failure())

    assert ledger.labels() == ["undo hotel", "undo flight", "on_failure"]
    assert {entry.error for entry in ledger.entries()} == {"declined"}
    assert (status.status, status.cleanup) == ("failed", "done")
    with pytest.raises(InvalidTransition, match="compensated"):
        queuety.retry_workflow(status.workflow_id)


def test_otherwise_a_failure_runs_only_its_hook_until_it_is_cancelled(queuety, booked, run, after):
    failed = run(booked.then(decline))
    after(queuety.retry_workflow, failed)
    after(queuety.cancel_workflow, failed)

    assert ledger.labels() == ["on_failure", "on_failure", "undo hotel", "undo flight", "on_cancel"]
    assert len({entry.key for entry in ledger.entries()}) == 5


def test_cancelling_a_compensated_workflow_undoes_nothing_twice(queuety, booked, run, after):
    after(queuety.cancel_workflow, run(booked.then(decline).compensate_on_failure()))

    assert ledger.labels() == ["undo hotel", "undo flight", "on_failure", "on_cancel"]


def test_a_completed_workflow_has_no_cleanup(booked, run):
    assert (run(booked.compensate_on_failure()).cleanup, ledger.labels()) == (None, [])


def test_each_pass_of_a_loop_is_compensated_with_its_own_key(trip, run):
    loop = trip.then(book).compensate_with(undo).repeat_until("book", "n", 3)
    run(loop.then(decline).compensate_on_failure())

    undone = ledger.entries("undo book")
    assert [entry.state["n"] for entry in undone] == [3, 2, 1]
    assert len({entry.key for entry in undone}) == 3


def test_a_compensation_sees_keys_that_were_pruned_later(booked, run):
    run(booked.then(book, "car").then(decline).prune_state_after(1).compensate_on_failure())

    assert [entry.state for entry in ledger.entries()] == [
        {"n": 2, "hotel": True},
        {"n": 1, "flight": True},
        {"n": 3, "car": True},
    ]


@pytest.mark.parametrize(
    "add",
    [
        lambda flow, child: flow.parallel([book, child], name="it"),
        lambda flow, child: flow.for_each("seats", book_seat, name="it"),
        lambda flow, child: flow.run_workflow(child, name="it"),
        lambda flow, child: flow.start_workflows("seats", child, name="it"),
        lambda flow, child: flow.delay(0, name="it"),
        lambda flow, child: flow.wait_for_workflows("nobody", name="it"),
    ],
)
def test_a_step_of_any_kind_is_compensated(queuety, trip, run, add):
    flow = add(trip, queuety.workflow("child").then(book)).compensate_with(undo)
    run(flow.then(decline).compensate_on_failure(), {"seats": ["1A"], "nobody": []})

    assert ledger.labels() == ["undo it", "on_failure"]


def test_a_compensation_out_of_attempts_stops_the_rest_until_a_retry(queuety, booked, run, after):
    status = run(booked.then(book).compensate_with(undo_once_repaired).then(decline).compensate_on_failure())
    assert (status.cleanup, status.error.message, ledger.labels()) == ("failed", "declined", ["refund"] * 2)
    assert (status.cleanup_error.step, status.cleanup_error.message) == ("book", "the bank is down")

    ledger.note("repaired")
    status = after(queuety.retry_workflow, status)

    assert ledger.labels()[3:] == ["refund", "undo hotel", "undo flight", "on_failure"]
    assert len({entry.key for entry in ledger.entries("refund")}) == 1
    assert (status.status, status.cleanup, status.cleanup_error) == ("failed", "done", None)


def test_a_retry_resumes_the_failed_hook_of_a_cancelled_workflow(queuety, booked, run, after):
    status = after(queuety.cancel_workflow, run(booked.wait_for_input().on_cancel(undo_once_repaired)))
    assert status.cleanup == "failed"

    ledger.note("repaired")
    status = after(queuety.retry_workflow, status)

    assert (status.status, status.cleanup) == ("cancelled", "done")
    assert ledger.labels() == ["undo hotel", "undo flight", "refund", "refund", "repaired", "refund"]


@pytest.mark.parametrize(("then_fail", "undone"), [(False, ["undo charge"]), (True, [])])
def test_a_running_step_is_waited_for_and_compensated_if_it_succeeds(booked, run, then_fail, undone):
    status = run(
        booked.then(cancel_midway, "charge").compensate_with(undo).then(hook), {"then_fail": then_fail}
    )

    assert ledger.labels() == ["finished", *undone, "undo hotel", "undo flight", "on_cancel"]
    assert ledger.entries("finished")[0].cancelled
    assert (status.status, status.cleanup) == ("cancelled", "done")


def test_a_running_branch_is_waited_for_and_compensated(trip, run):
    run(trip.parallel([cancel_midway, hook]).compensate_with(undo))

    assert ledger.labels() == ["finished", "undo parallel", "on_cancel"]
    assert ledger.entries("undo parallel")[0].state == {"charged": True}


def test_a_part_done_parallel_is_compensated_with_what_it_finished(trip, run):
    run(trip.parallel([book, decline]).compensate_with(undo).compensate_on_failure())

    assert [entry.state for entry in ledger.entries("undo parallel")] == [{"n": 1, "parallel": True}]


def test_a_part_done_for_each_is_compensated_with_what_it_finished(trip, run):
    seats = trip.for_each("seats", book_seat, "got", concurrency=1).compensate_with(undo)
    run(seats.compensate_on_failure(), {"seats": ["1A", "taken", "1C"]})

    (entry,) = ledger.entries("undo book_seat")
    assert entry.state["got"]["results"] == [{"index": 0, "item": "1A", "output": "1A"}]


def test_an_awaited_child_cleans_up_before_its_parent(queuety, booked, run, after):
    child = queuety.workflow("child").then(book, "car").compensate_with(undo).wait_for_input()

    status = after(queuety.cancel_workflow, run(booked.run_workflow(child).compensate_with(undo)))

    assert ledger.labels() == ["undo car", "undo hotel", "undo flight", "on_cancel"]
    assert status.cleanup == "done"


def test_a_guardrail_failure_is_compensated(queuety, booked, run, advance):
    run(booked.wait_for_input().must_complete_within(60).compensate_on_failure())
    advance(seconds=61)

    assert ledger.labels() == ["undo hotel", "undo flight", "on_failure"]


def test_cancelling_a_paused_workflow_cleans_up(queuety, booked, run, after):
    after(queuety.cancel_workflow, after(queuety.pause_workflow, run(booked.delay(60))))

    assert ledger.labels() == ["undo hotel", "undo flight", "on_cancel"]


def test_a_broken_on_failure_does_not_keep_a_cancel_from_compensating(queuety, booked, run, after):
    failed = run(booked.then(decline).on_failure(decline))
    assert failed.cleanup == "failed"

    status = after(queuety.cancel_workflow, failed)

    assert ledger.labels() == ["undo hotel", "undo flight", "on_cancel"]
    assert (status.cleanup, status.cleanup_error) == ("done", None)


def test_a_cancel_does_not_skip_a_failed_compensation(queuety, booked, run, after):
    failed = run(booked.then(book).compensate_with(decline).then(decline).compensate_on_failure())

    assert (after(queuety.cancel_workflow, failed).cleanup, ledger.labels()) == ("failed", [])


def test_a_cancel_during_on_failure_waits_for_it(booked, run):
    status = run(booked.then(decline).on_failure(cancel_midway))

    assert ledger.labels() == ["finished", "undo hotel", "undo flight", "on_cancel"]
    assert (status.status, status.cleanup) == ("cancelled", "done")
