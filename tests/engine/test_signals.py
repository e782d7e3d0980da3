"""Waiting for signals."""

from datetime import timedelta
from decimal import Decimal
from uuid import UUID, uuid4

import pytest

from queuety_celery import END, IdempotencyConflict, InvalidArgument, UnstorableValue, WaitMode, step
from tests.support import ledger

ID = UUID("0d9f6c1e-5b7a-4c3d-9e2f-a1b2c3d4e5f6")


@step
def ship(state):
    ledger.record()


@pytest.fixture
def order(queuety):
    return queuety.workflow("order")


@pytest.fixture
def send(queuety):
    def send(waiting, name, data=None, **options):
        queuety.signal(waiting.workflow_id, name, data, **options)
        queuety.run_until_idle()
        return queuety.workflow_status(waiting.workflow_id)

    return send


def test_a_signal_ends_the_wait_and_its_data_goes_under_its_name(order, run, send):
    waiting = run(order.wait_for_signal("paid").then(ship), {"total": 5})
    assert (waiting.status, ledger.labels()) == ("waiting_for_signal", [])

    status = send(waiting, "paid", {"total": Decimal("0.10")})

    assert (status.status, ledger.labels()) == ("completed", ["ship"])
    assert status.state == {"total": 5, "paid": {"total": Decimal("0.10")}}


def test_result_key_names_the_place_of_the_data(order, run, send):
    assert send(run(order.wait_for_signal("paid", "payment")), "paid").state == {"payment": {}}


def test_a_signal_of_another_name_is_kept_for_its_own_wait(order, run, send):
    waiting = run(order.wait_for_signal("paid").wait_for_signal("Paid"))

    assert send(waiting, "Paid", {"n": 2}).state == {}
    assert send(waiting, "paid", {"n": 1}).state == {"paid": {"n": 1}, "Paid": {"n": 2}}


def test_early_signals_are_consumed_oldest_first(queuety, order, run):
    workflow_id = order.then(ship).wait_for_signal("bid", "a").wait_for_signal("bid", "b").dispatch()
    for n in range(3):
        queuety.signal(workflow_id, "bid", {"n": n})
    queuety.run_until_idle()

    assert queuety.result(workflow_id, timeout=0) == {"a": {"n": 0}, "b": {"n": 1}}


def test_each_pass_of_a_loop_needs_a_new_signal(order, run, send):
    waiting = run(order.then(ship).wait_for_signal("check").repeat_until("ship", "check.ok"))

    assert send(waiting, "check", {"ok": False}).status == "waiting_for_signal"
    assert send(waiting, "check", {"ok": True}).status == "completed"
    assert ledger.count("ship") == 2


@pytest.mark.parametrize(
    "other", [{}, {"card": {"ok": False}}, {"card": {"ok": 1}}, {"card": "ok"}, {"card": {"kind": "visa"}}]
)
def test_match_payload_is_a_recursive_subset_test(order, run, send, other):
    waiting = run(order.wait_for_signal("paid", match_payload={"card": {"ok": True}}))
    wanted = {"card": {"ok": True, "kind": "visa"}, "total": 5}

    assert send(waiting, "paid", other).status == "waiting_for_signal"
    assert send(waiting, "paid", wanted).state == {"paid": wanted}


def test_signals_that_do_not_match_are_passed_over_and_kept(order, run, send):
    waiting = run(order.wait_for_signal("bid", "a", match_payload={"n": 19}).wait_for_signal("bid", "b"))
    for n in range(20):
        status = send(waiting, "bid", {"n": n})

    assert status.state == {"a": {"n": 19}, "b": {"n": 0}}


@pytest.mark.parametrize("value", [7, None, "é"])
def test_a_correlation_key_must_be_equal_in_the_signal_and_the_state(order, run, send, value):
    waiting = run(order.wait_for_signal("paid", correlation_key="order_id"), {"order_id": value})

    assert send(waiting, "paid", {}).status == "waiting_for_signal"
    assert send(waiting, "paid", {"order_id": "8"}).status == "waiting_for_signal"
    assert send(waiting, "paid", {"order_id": value}).status == "completed"


@pytest.mark.parametrize(
    ("stored", "sent", "others"),
    [
        (ID, str(ID), [str(uuid4()), "not an id", ID.int]),
        (ID, ID.hex.upper(), []),
        (str(ID), ID, [uuid4()]),
        (7, "7", ["07", "7.0", " 7", "70"]),
        ("7", 7, [70]),
        (1, "1", [True, "True"]),
        (True, True, ["1", "True", 1]),
        ("abc", "abc", ["ABC"]),
        ((ID, 7), [str(ID), "7"], [[str(ID)], [str(ID), "8"]]),
    ],
)
def test_a_correlation_key_matches_an_id_across_uuid_int_and_text(order, run, send, stored, sent, others):
    waiting = run(order.wait_for_signal("paid", correlation_key="order_id"), {"order_id": stored})

    for other in others:
        assert send(waiting, "paid", {"order_id": other}).status == "waiting_for_signal", other
    assert send(waiting, "paid", {"order_id": sent}).state["paid"] == {"order_id": sent}


def test_a_tuple_in_match_payload_matches_the_list_that_json_makes_of_it(order, run, send):
    waiting = run(order.wait_for_signal("paid", match_payload={"items": (1, 2)}))

    assert send(waiting, "paid", {"items": [1, "2"]}).status == "waiting_for_signal"
    assert send(waiting, "paid", {"items": [1, 2]}).status == "completed"


def test_a_correlation_key_missing_from_the_state_fails_by_name(order, run):
    status = run(order.wait_for_signal("paid", correlation_key="order_id"))

    assert status.status == "failed"
    assert "order_id" in status.error.message


@pytest.mark.parametrize(
    ("mode", "quorum", "needed"), [(WaitMode.ALL, None, "cab"), ("any", None, "c"), ("quorum", 2, "ca")]
)
def test_several_signals_are_stored_by_name(order, run, send, mode, quorum, needed):
    status = run(order.wait_for_signals(["a", "b", "c"], mode, "got", quorum=quorum))
    for name in needed:
        assert status.status == "waiting_for_signal"
        status = send(status, name, {"from": name})

    assert status.state == {"got": {name: {"from": name} for name in needed}}


def test_one_signal_sent_twice_counts_once_towards_several(order, run, send):
    waiting = run(order.wait_for_signals(["a", "b"]))
    send(waiting, "a", {"n": 1})

    assert send(waiting, "a", {"n": 2}).status == "waiting_for_signal"
    assert send(waiting, "b").state == {"a": {"n": 1}, "b": {}}


def test_a_time_out_fails_the_workflow_and_a_retry_waits_afresh(queuety, order, run, advance, send):
    waiting = run(order.wait_for_signal("paid", timeout=timedelta(hours=1)))
    advance(minutes=59)
    assert queuety.workflow_status(waiting.workflow_id).status == "waiting_for_signal"

    advance(minutes=2)
    error = queuety.workflow_status(waiting.workflow_id).error
    assert (error.type, error.step) == ("WaitTimeout", "wait_for_signal")

    queuety.retry_workflow(waiting.workflow_id)
    advance(minutes=59)
    assert send(waiting, "paid").status == "completed"


@pytest.mark.parametrize(("target", "ran"), [("remind", ["remind"]), (END, [])])
def test_a_time_out_jumps_to_on_timeout(queuety, order, run, advance, target, ran):
    waiting = run(
        order.wait_for_signal("paid", timeout=60, on_timeout=target).then(ship).then(ship, "remind")
    )
    advance(seconds=61)

    assert queuety.result(waiting.workflow_id, timeout=0) == {}
    assert ledger.labels() == ran


def test_a_signal_stored_before_the_time_out_wins_though_no_worker_saw_it(queuety, order, run, advance):
    waiting = run(order.wait_for_signal("paid", timeout=60))
    queuety.signal(waiting.workflow_id, "paid")
    advance(seconds=61)

    assert queuety.result(waiting.workflow_id, timeout=0) == {"paid": {}}


def test_a_signal_stored_after_the_time_out_loses(queuety, order, run, advance, send):
    waiting = run(order.wait_for_signal("paid", timeout=60, on_timeout=END))
    queuety.pause_workflow(waiting.workflow_id)
    advance(seconds=61)
    send(waiting, "paid")
    queuety.resume_workflow(waiting.workflow_id)
    queuety.run_until_idle()

    assert queuety.result(waiting.workflow_id, timeout=0) == {}


def test_the_timer_of_an_answered_wait_does_not_end_the_next(queuety, order, run, advance, send):
    waiting = run(order.wait_for_signal("a", timeout=60).wait_for_signal("b", timeout=600))
    send(waiting, "a")
    advance(seconds=61)

    assert send(waiting, "b").status == "completed"


def test_a_signal_with_a_key_is_stored_once(order, run, send):
    waiting = run(order.wait_for_signal("bid", "a").wait_for_signal("bid", "b"))
    send(waiting, "bid", {"n": 1}, idempotency_key="first")

    assert send(waiting, "bid", {"n": 1}, idempotency_key="first").status == "waiting_for_signal"
    with pytest.raises(IdempotencyConflict):
        send(waiting, "bid", {"n": 2}, idempotency_key="first")
    for _ in range(2):
        assert send(waiting, "bid", {"n": 2}, idempotency_key="second").status == "completed"


def test_a_signal_that_cannot_be_stored_is_refused(make_queuety, order):
    workflow_id, small = order.wait_for_signal("paid").dispatch(), make_queuety(max_state_bytes=2000)

    with pytest.raises(UnstorableValue, match="card"):
        small.signal(workflow_id, "paid", {"card": object()})
    with pytest.raises(UnstorableValue, match="2,000"):
        small.signal(workflow_id, "paid", {"card": "x" * 2000})
    with pytest.raises(InvalidArgument):
        small.signal(workflow_id, "")
