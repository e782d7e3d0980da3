"""Rate and concurrency limits, on a clock that the tests move."""

import pytest

from queuety_celery import step
from queuety_celery.definition.options import parse_options
from tests.support import ledger

inside_the_handler = []


@step(max_attempts=1)
def send(state, item=None):
    ledger.record("send")
    while inside_the_handler:
        inside_the_handler.pop()()


@step(rate_limit="1/m", backoff=0)
def flaky(state):
    ledger.record()
    raise ConnectionError("gateway down")


@pytest.fixture
def deploy(queuety, monkeypatch):
    """Change every handler's options, as a new release of their decorators would."""

    def deploy(**options):
        monkeypatch.setattr(type(queuety._engine), "options", lambda *_: parse_options(options))

    return deploy


def dispatch(queuety, count, payload=None, **options):
    ids = [queuety.workflow("w").then(send, **options).dispatch(payload) for _ in range(count)]
    queuety.run_until_idle()
    return ids


def sent():
    return [entry.workflow_id for entry in ledger.entries("send")]


def test_held_jobs_start_in_order_and_spend_no_attempt(queuety, advance):
    ids = dispatch(queuety, 5, rate_limit="2/m")
    assert [queuety.workflow_status(id).wait_type for id in ids] == [None, None, "limit", "limit", "limit"]

    advance(seconds=50)
    assert sent() == ids[:2]
    advance(seconds=11)
    assert sent() == ids[:4]
    advance(seconds=61)
    assert sent() == ids
    assert {entry.attempt for entry in ledger.entries()} == {1}


def test_an_idle_limit_saves_up_no_more_than_one_period(queuety, advance):
    dispatch(queuety, 1, rate_limit="2/m")
    advance(days=1)
    dispatch(queuety, 5, rate_limit="2/m")

    assert len(sent()) == 3


def test_each_value_has_a_limit_of_its_own(queuety):
    busy = dispatch(queuety, 3, {"user": {"org": 1}}, rate_limit="1/m", limit_by="user.org")
    other = dispatch(queuety, 1, {"user": {"org": 2}}, rate_limit="1/m", limit_by="user.org")

    assert sent() == [busy[0], *other]


def test_a_missing_key_fails_the_workflow_by_name(queuety, run):
    status = run(queuety.workflow("w").then(flaky, limit_by="tenant"))

    assert (status.status, ledger.count()) == ("failed", 0)
    assert "'tenant' (limit_by)" in status.error.message


def test_a_retry_counts_as_a_start(queuety, run, advance):
    assert run(queuety.workflow("w").then(flaky)).wait_type == "limit"
    advance(seconds=61)

    assert [entry.attempt for entry in ledger.entries()] == [1, 2]


@pytest.mark.parametrize("stop", ["pause_workflow", "cancel_workflow"])
def test_stopped_workflows_do_not_hold_up_the_line(queuety, advance, stop):
    first, *stopped, last = dispatch(queuety, 6, rate_limit="1/m")
    for workflow_id in stopped:
        getattr(queuety, stop)(workflow_id)
    advance(seconds=61)

    assert sent() == [first, last]


def test_a_held_job_survives_a_pause(queuety, advance):
    ids = dispatch(queuety, 2, rate_limit="1/m")
    queuety.pause_workflow(ids[1])
    advance(seconds=61)
    queuety.resume_workflow(ids[1])
    queuety.run_until_idle()

    assert sent() == ids


def test_a_workflow_that_failed_while_held_runs_once_when_retried(queuety, advance):
    ids = dispatch(queuety, 2, rate_limit="1/m")
    late = queuety.workflow("w").must_complete_within(150).then(send, rate_limit="1/m").dispatch()
    queuety.run_until_idle()
    advance(seconds=151)
    assert queuety.workflow_status(late).status == "failed"

    queuety.retry_workflow(late)
    queuety.run_until_idle()
    advance(seconds=61)
    advance(seconds=61)

    assert sent() == [*ids, late]


def test_items_are_limited_by_their_own_key(queuety, run, advance):
    workflow = queuety.workflow("w").for_each("rows", send, rate_limit="10/m", limit_by="tenant")
    status = run(workflow, {"rows": [{"tenant": "a"}] * 25 + [{"tenant": "b"}]})
    assert (status.wait_type, len(sent())) == ("limit", 11)

    advance(seconds=61)
    advance(seconds=61)

    assert sorted(entry.index for entry in ledger.entries()) == list(range(26))
    assert queuety.workflow_status(status.workflow_id).status == "completed"


def test_a_place_is_kept_through_an_outage_longer_than_the_lease(queuety, make_queuety):
    seen = []

    def another_worker_comes_back_first():
        other = make_queuety()
        other._engine.database.dialect.offset += 3_600_000_000
        other.workflow("w").then(send, concurrency_limit=1).dispatch()
        with pytest.MonkeyPatch.context() as patch:  # The reconciler, too, waits after an outage.
            patch.setattr("queuety_celery.worker.upkeep.reconciler.Reconciler.free_leases", lambda _: None)
            other.run_until_idle()
        seen.append(len(sent()))

    inside_the_handler.append(another_worker_comes_back_first)
    dispatch(queuety, 1, concurrency_limit=1)

    assert (seen, len(sent())) == ([1], 2)


@pytest.mark.parametrize("options", [{}, {"rate_limit": "100/h"}, {"rate_limit": "99/h", "limit_by": "org"}])
def test_the_line_goes_when_a_deploy_lifts_its_limit(queuety, advance, deploy, options):
    deploy(rate_limit="1/h")
    ids = dispatch(queuety, 25, {"org": 1})
    deploy(**options)
    advance(minutes=61)

    assert sorted(sent()) == ids


def test_a_raised_limit_applies_from_the_next_arrival(queuety, deploy):
    deploy(rate_limit="1/d")
    ids = dispatch(queuety, 3)
    deploy(rate_limit="100/d")
    ids += dispatch(queuety, 1)

    assert sorted(sent()) == ids


def test_a_lowered_limit_counts_the_earlier_starts(queuety, deploy):
    deploy(rate_limit="5/m")
    dispatch(queuety, 3)
    deploy(rate_limit="2/m")
    dispatch(queuety, 2)

    assert len(sent()) == 3


def test_two_limits_on_one_handler_both_come_to_an_end(queuety, advance):
    ids = [dispatch(queuety, 1, rate_limit=rate)[0] for rate in ["1/m", "2/m"] * 3]
    for _ in ids:
        advance(seconds=61)

    assert sorted(sent()) == ids
