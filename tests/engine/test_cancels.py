"""Once a cancel has committed, no handler starts in any workflow that it covers."""

import pytest

from queuety_celery import InvalidTransition, PermanentError, RetryLater, current_step, step
from tests.support import ledger

ORDERS = {"orders": list(range(10)), "shops": [0, 1]}
during = {}  # What the test does inside the payment with that number.


@pytest.fixture(autouse=True)
def _nothing_during_payments():
    during.clear()


@step
def pay(state):
    if act := during.pop(ledger.count("pay") + 1, None):
        act()
    ledger.record("pay", cancelled=current_step().cancelled)


@step
def refund(state):
    ledger.record("refund")


@step
def note(state):
    ledger.record()


@step
def decline(state):
    raise PermanentError("Declined")


@step
def never(state):
    raise RetryLater(600)


@pytest.fixture
def payment(queuety):
    return queuety.workflow("payment").then(pay).compensate_with(refund)


def nested(queuety, payment, shape):
    payments = queuety.workflow("payments").for_each("orders", payment)
    return {
        "children": payments,
        "grandchildren": queuety.workflow("shops").for_each("shops", payments),
        "four levels": queuety.workflow("top").run_workflow(
            queuety.workflow("branches").parallel([queuety.workflow("one").run_workflow(payments)])
        ),
    }[shape]


def pass_a_minute(queuety):
    queuety._engine.database.dialect.offset += 61 * 10**6


def who(label):
    return [entry.workflow_id for entry in ledger.entries(label)]


def statuses(queuety, name):
    return {status.value: n for status, n in queuety.count_workflows(name=name).items() if n}


SHAPES = pytest.mark.parametrize("shape", ["children", "grandchildren", "four levels"])


@SHAPES
def test_a_cancel_stops_the_payments_and_the_running_one_sees_it_and_is_refunded(queuety, payment, shape):
    workflow_id = nested(queuety, payment, shape).dispatch(ORDERS)
    during[3] = lambda: queuety.cancel_workflow(workflow_id)

    queuety.run_until_idle()

    assert [entry.cancelled for entry in ledger.entries("pay")] == [False, False, True]
    assert who("refund") == who("pay")[2:]
    assert statuses(queuety, "payment").keys() == {"completed", "cancelled"}
    status = queuety.workflow_status(workflow_id)
    assert (status.status, status.cleanup) == ("cancelled", "done")


@step
def pay_later(state):
    if not ledger.count("put off", current_step().workflow_id):
        ledger.record("put off")
        raise RetryLater(60)
    pay(state)


@SHAPES
def test_a_cancel_while_no_worker_runs_lets_no_payment_start(queuety, shape):
    payment = queuety.workflow("payment").then(pay_later)
    workflow_id = nested(queuety, payment, shape).dispatch(ORDERS)
    queuety.run_until_idle()
    pass_a_minute(queuety)  # The payments are due, and so ahead of the cancels.

    queuety.cancel_workflow(workflow_id)
    queuety.run_until_idle()

    assert ledger.count("pay") == 0
    assert statuses(queuety, "payment").keys() == {"cancelled"}


def test_a_covered_child_takes_no_further_step_and_starts_no_workflow(queuety, payment):
    child = payment.start_workflows("shops", queuety.workflow("mail").then(note)).then(note)
    workflow_id = nested(queuety, child, "four levels").dispatch(ORDERS)
    during[1] = lambda: queuety.cancel_workflow(workflow_id)

    queuety.run_until_idle()

    assert ledger.labels() == ["pay", "refund"]
    assert statuses(queuety, "mail") == {}


@pytest.mark.parametrize(("cascade", "paid"), [(True, 3), (False, 20)])
def test_only_a_cascade_stops_the_workflows_that_a_child_has_started(queuety, payment, cascade, paid):
    starter = queuety.workflow("starter").start_workflows("orders", payment).then(never)
    workflow_id = queuety.workflow("top").for_each("shops", starter).dispatch(ORDERS)
    during[3] = lambda: queuety.cancel_workflow(workflow_id, cascade=cascade)

    queuety.run_until_idle()

    assert (ledger.count("pay"), ledger.count("refund")) == (paid, cascade)


def test_a_cascade_passes_through_a_workflow_that_has_completed(queuety, payment):
    starter = queuety.workflow("starter").start_workflows("orders", payment)
    workflow_id = queuety.workflow("top").start_workflows("shops", starter).then(never).dispatch(ORDERS)
    during[3] = lambda: queuety.cancel_workflow(workflow_id, cascade=True)

    queuety.run_until_idle()

    assert (ledger.count("pay"), ledger.count("refund")) == (3, 1)


def test_a_cancel_spares_a_child_that_was_retried_after_its_step_had_gone_on(queuety, run):
    child = queuety.workflow("review").wait_for_approval().then(pay)
    middle = queuety.workflow("middle").for_each("shops", child, mode="all_settled").then(never)
    workflow_id = run(queuety.workflow("top").run_workflow(middle), {"shops": [0]}).workflow_id
    [review] = queuety.list_workflows(name="review")
    queuety.reject_workflow(review.workflow_id)
    queuety.run_until_idle()
    queuety.retry_workflow(review.workflow_id)
    queuety.approve_workflow(
        review.workflow_id, question=queuety.workflow_status(review.workflow_id).question
    )

    queuety.cancel_workflow(workflow_id)
    queuety.run_until_idle()

    assert queuety.workflow_status(review.workflow_id).status == "completed"


@SHAPES
def test_a_deadline_stops_the_children_of_a_workflow_that_compensates(queuety, payment, shape):
    workflow = nested(queuety, payment, shape).compensate_on_failure().must_complete_within(60)
    workflow_id = workflow.dispatch(ORDERS)
    during[3] = lambda: pass_a_minute(queuety)

    queuety.run_until_idle()

    status = queuety.workflow_status(workflow_id)
    assert (status.error.type, status.cleanup) == ("GuardrailExceeded", "done")
    assert ledger.count("pay") == 3


@SHAPES
def test_a_failure_stops_the_children_of_a_workflow_that_compensates(queuety, payment, shape):
    workflow_id = nested(queuety, payment, shape).compensate_on_failure().dispatch(ORDERS)
    during[3] = lambda: decline({})

    queuety.run_until_idle()

    status = queuety.workflow_status(workflow_id)
    assert (status.status, status.cleanup) == ("failed", "done")
    assert ledger.count("pay") == 2


def test_a_failure_stops_what_is_still_running_under_a_child_with_nothing_to_undo(queuety):
    payments = queuety.workflow("payments").for_each("orders", queuety.workflow("payment").then(pay))
    middle = queuety.workflow("middle").run_workflow(payments)
    workflow = queuety.workflow("top").then(note).compensate_with(refund).run_workflow(middle)
    workflow.compensate_on_failure().dispatch(ORDERS)
    during[3] = lambda: decline({})

    queuety.run_until_idle()

    assert ledger.labels() == ["note", "pay", "pay", "refund"]


@pytest.mark.parametrize(("mode", "quorum"), [("first_success", None), ("quorum", 3)])
def test_a_quorum_stops_the_other_children(queuety, run, payment, mode, quorum):
    status = run(queuety.workflow("payments").for_each("orders", payment, mode=mode, quorum=quorum), ORDERS)

    assert status.status == "completed"
    assert ledger.labels() == ["pay"] * (quorum or 1)


def race_that_both_finish(queuety, child):
    workflow_id = queuety.workflow("race").for_each("shops", child, mode="first_success").dispatch(ORDERS)
    during[1] = lambda: queuety.pause_workflow(workflow_id)
    queuety.run_until_idle()
    queuety.resume_workflow(workflow_id)
    return workflow_id


def test_a_child_that_completes_before_its_parent_has_heard_of_the_winner_is_undone(queuety, payment):
    workflow_id = race_that_both_finish(queuety, payment)

    queuety.run_until_idle()

    winner = queuety.result(workflow_id)["for_each_results"]["winner"]["index"]
    children = queuety.list_workflows(parent=workflow_id)[::-1]
    assert ledger.labels() == ["pay", "pay", "refund"]
    assert who("refund") == [children[1 - winner].workflow_id]
    assert (children[winner].status, children[1 - winner].status) == ("completed", "cancelled")


def test_no_child_starts_past_the_deadline_though_its_job_is_late(queuety, payment):
    workflow = (
        queuety.workflow("payments").for_each("orders", payment, concurrency=1).must_complete_within(60)
    )
    database, hints = queuety._engine.database, []
    database.send_hints = hints.extend
    workflow_id = workflow.dispatch(ORDERS)
    during[1] = lambda: pass_a_minute(queuety)

    while due := [hint for hint in hints if not hint.delay]:  # The deadline's own hint never comes.
        hints.remove(due[0])
        queuety._runtime.executor.run(due[0], backlog_aware=False)

    assert queuety.workflow_status(workflow_id).status == "failed"
    assert len(queuety.list_workflows(parent=workflow_id)) == 1


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("compensated", ["the payments", "a later step"])
def test_a_retry_that_would_repeat_the_payments_of_a_cancelled_child_is_refused(
    queuety, run, payment, compensated, depth
):
    if compensated == "a later step":
        payment = queuety.workflow("payment").then(pay)
    top = queuety.workflow("top").run_workflow(nested(queuety, payment, "children"))
    if compensated == "a later step":
        top = top.then(note).compensate_with(note)
    top = top.compensate_on_failure()
    during[3] = lambda: decline({})
    workflow_id = run(queuety.workflow("above").run_workflow(top) if depth == 2 else top, ORDERS).workflow_id

    with pytest.raises(InvalidTransition, match="a retry would repeat"):
        queuety.retry_workflow(workflow_id)

    assert "retry" not in queuety.workflow_outline(workflow_id).actions


def test_a_retry_replaces_the_children_that_were_cancelled_before_they_did_anything(queuety, run, payment):
    during[3] = lambda: decline({})
    workflow_id = run(nested(queuety, payment, "children").compensate_on_failure(), ORDERS).workflow_id

    queuety.retry_workflow(workflow_id)
    queuety.run_until_idle()

    assert queuety.workflow_status(workflow_id).status == "completed"
    assert ledger.labels() == ["pay"] * 10


@step(max_attempts=1, priority="urgent")
def refund_that_times_out(state):
    ledger.record("refund")
    raise TimeoutError("The gateway may have paid it")


def test_a_refund_that_fails_before_the_cancel_has_reached_its_parent_is_not_tried_again(queuety):
    payment = queuety.workflow("payment").then(pay).compensate_with(refund_that_times_out)
    middle = queuety.workflow("middle").run_workflow(payment)
    database, hints = queuety._engine.database, []
    database.send_hints = hints.extend
    workflow_id = queuety.workflow("top").run_workflow(middle).dispatch()
    during[1] = lambda: queuety.cancel_workflow(workflow_id)

    while hints:  # Newest first, so the middle's cancel comes last.
        queuety._runtime.executor.run(hints.pop(), backlog_aware=False)

    assert ledger.labels() == ["pay", "refund"]
    assert queuety.workflow_status(workflow_id).cleanup == "failed"


@step
def screen(state):
    if state["item"] == "bad":
        decline({})


def test_a_quorum_stops_what_still_runs_under_a_loser_that_has_failed(queuety, run):
    order = queuety.workflow("order").wait_for_signal("go").then(pay)
    shop = queuety.workflow("shop").parallel([order, queuety.workflow("stock").then(screen)])
    race = queuety.workflow("race").for_each("shops", shop, mode="first_success", concurrency=1)
    run(race, {"shops": ["bad", "good"]})

    queuety.signal(queuety.list_workflows(name="order")[0].workflow_id, "go")
    queuety.run_until_idle()

    assert statuses(queuety, "order") == {"completed": 1, "cancelled": 1}


def test_a_cascade_passes_through_a_purged_workflow(queuety, run, advance):
    late = queuety.workflow("late").delay(3600).then(pay)
    inner = queuety.workflow("inner").start_workflows("items", late, inherit_state=False)
    outer = queuety.workflow("outer").start_workflows("inners", inner)
    top = queuety.workflow("top").start_workflows("outers", outer).wait_for_signal("never")
    workflow_id = run(top, {"outers": [1], "inners": [1], "items": [1]}).workflow_id
    advance(seconds=120)
    queuety.purge(60)

    queuety.cancel_workflow(workflow_id, cascade=True)
    queuety.run_until_idle()
    advance(hours=1)

    assert ledger.count("pay") == 0


def test_an_urgent_refund_in_a_child_overtakes_a_backlog(queuety, run):
    child = queuety.workflow("payment").then(pay).compensate_with(refund, priority="urgent")
    workflow_id = run(queuety.workflow("top").run_workflow(child.wait_for_signal("never"))).workflow_id
    for _ in range(30):
        queuety.workflow("routine").then(note).dispatch()

    queuety.cancel_workflow(workflow_id)
    queuety.run_until_idle()

    assert ledger.labels()[: ledger.labels().index("refund")].count("note") < 10
