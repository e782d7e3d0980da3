"""Attempts, backoff and time-outs."""

import asyncio
import datetime as dt
import itertools
import time

import pytest

from queuety_celery import PermanentError, RetryLater, current_step, step
from tests.support import ledger
from tests.support.waiting import wait_until


@step
def fail(state):
    ledger.record()
    raise ValueError(state.get("message", "card declined"))


@step(max_attempts=4, backoff=0)
def fail_four_times(state):
    fail(state)


@step(backoff=0)
def succeed_on_third(state):
    ledger.record()
    if current_step().attempt < 3:
        raise ConnectionError("not yet")
    return {"done": True}


@step(backoff=0)
def give_up(state):
    ledger.record()
    raise PermanentError("no such account")


@step(max_attempts=1)
def ask_for_time(state):
    ledger.record()
    if ledger.count() <= state["times"]:
        raise RetryLater(dt.timedelta(seconds=state["seconds"]))


@step(timeout=0.2, backoff=0)
def slow_at_first(state):
    ledger.record()
    if current_step().attempt == 1:
        time.sleep(0.4)
    return {"attempt": current_step().attempt}


@step(timeout=dt.timedelta(seconds=0.2), max_attempts=1)
async def hang(state):
    try:
        await asyncio.sleep(60)
    finally:
        ledger.note("unwound")


def run_to_the_end(queuety, workflow_id):
    def finished():
        queuety.run_until_idle()
        return queuety.workflow_status(workflow_id).finished_at

    wait_until(finished)
    return queuety.workflow_status(workflow_id)


def seconds_from_attempt_to_retry(status):
    return status.wait_details["until"].timestamp() - ledger.entries()[-1].time


def test_a_failing_step_is_retried_until_it_succeeds(queuety, run):
    status = run(queuety.workflow("w").then(succeed_on_third))

    assert (status.status, status.state, status.error) == ("completed", {"done": True}, None)
    assert [entry.attempt for entry in ledger.entries()] == [1, 2, 3]


def test_each_step_has_attempts_of_its_own(queuety, run):
    assert run(queuety.workflow("w").then(succeed_on_third).then(succeed_on_third)).status == "completed"
    assert ledger.count() == 6


def test_three_failures_fail_the_workflow_with_the_last_error(queuety, run):
    status = run(queuety.workflow("w").then(fail, name="charge", backoff=0).then(give_up))

    error = status.error
    assert (status.status, status.current_step_name) == ("failed", "charge")
    assert (error.step, error.type, error.message) == ("charge", "ValueError", "card declined")
    assert error.attempts == 3
    assert "raise ValueError(" in error.traceback
    assert ledger.labels() == ["charge"] * 3


def test_the_builder_call_wins_then_the_decorator_then_the_workflow(queuety, run):
    workflow = queuety.workflow("w").max_attempts(2)

    assert run(workflow.then(fail_four_times, max_attempts=5)).error.attempts == 5
    assert run(workflow.then(fail_four_times)).error.attempts == 4
    assert run(workflow.then(fail, backoff=0)).error.attempts == 2
    assert ledger.count() == 11


def test_the_workflows_setting_also_covers_the_steps_before_it(queuety, run):
    assert run(queuety.workflow("w").then(fail).max_attempts(1)).status == "failed"


def test_decorator_options_come_from_the_code_that_runs_the_step(queuety):
    workflow_id = (
        queuety.workflow("w").then(step(name="redeployed", max_attempts=1)(lambda _: 1 / 0)).dispatch()
    )
    step(name="redeployed", max_attempts=2, backoff=0)(lambda _: 1 / 0)
    queuety.run_until_idle()

    assert queuety.workflow_status(workflow_id).error.attempts == 2


def test_a_permanent_error_is_not_retried(queuety, run):
    error = run(queuety.workflow("w").then(give_up)).error

    assert (error.type, error.message, error.attempts) == ("PermanentError", "no such account", 1)
    assert ledger.count() == 1


def test_retry_later_spends_no_attempt(queuety, run):
    status = run(queuety.workflow("w").then(ask_for_time), {"times": 4, "seconds": 0})

    assert status.status == "completed"
    assert [entry.attempt for entry in ledger.entries()] == [1] * 5


def test_retry_later_waits_as_long_as_it_asks(queuety, run):
    status = run(queuety.workflow("w").then(ask_for_time), {"times": 1, "seconds": 3600})

    assert (status.status, status.wait_type, ledger.count()) == ("running", "retry", 1)
    assert seconds_from_attempt_to_retry(status) == pytest.approx(3600, abs=2)


def test_the_first_retry_is_about_two_seconds_away_by_default(queuety, run):
    status = run(queuety.workflow("w").then(fail))

    assert (status.status, status.wait_type, ledger.count()) == ("running", "retry", 1)
    assert 1 <= seconds_from_attempt_to_retry(status) <= 4


@pytest.mark.parametrize(
    "backoff", [600, dt.timedelta(minutes=10), [0, 0, dt.timedelta(minutes=10)]], ids=str
)
def test_backoff_is_a_duration_or_a_list_of_them(queuety, run, backoff):
    status = run(queuety.workflow("w").then(fail, backoff=backoff, max_attempts=9))

    assert seconds_from_attempt_to_retry(status) == pytest.approx(600, abs=2)


def test_a_retry_never_comes_early_and_the_last_backoff_repeats(queuety):
    run_to_the_end(queuety, queuety.workflow("w").then(fail, backoff=[0, 0.2], max_attempts=4).dispatch())

    _, second, third = (b.time - a.time for a, b in itertools.pairwise(ledger.entries()))
    assert min(second, third) >= 0.199


def test_an_attempt_past_its_timeout_cannot_commit(queuety):
    status = run_to_the_end(queuety, queuety.workflow("w").then(slow_at_first).dispatch())

    assert status.state == {"attempt": 2}


def test_a_coroutine_past_its_timeout_is_cancelled(queuety):
    status = run_to_the_end(queuety, queuety.workflow("w").then(hang).dispatch())

    assert status.status == "failed"
    assert "timeout" in f"{status.error.type} {status.error.message}".lower()
    ledger.wait_for("unwound", timeout=5)


def test_any_text_in_an_error_is_kept(queuety, run):
    message = "nul \0 emoji 🎉 '; DROP TABLE x; -- %s"

    assert (
        run(queuety.workflow("w").then(fail, max_attempts=1), {"message": message}).error.message == message
    )
