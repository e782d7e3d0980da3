"""`delay`: a timer in the database."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

from tests.engine.flow_steps import count, mark, settle
from tests.support import ledger


@pytest.mark.parametrize(
    ("length", "seconds"),
    [
        ({"seconds": 90.5}, 90.5),
        ({"seconds": timedelta(hours=1)}, 3600),
        ({"seconds": 40, "minutes": 1, "hours": 1, "days": 1}, 90_100),
        ({"days": 3650}, 3650 * 86_400),
    ],
)
def test_a_delay_fires_on_time_and_never_early(queuety, run, advance, length, seconds):
    status = run(queuety.workflow("w").delay(**length).then(mark))
    assert (status.status, status.wait_type) == ("running", "delay")
    advance(seconds=seconds - 20)
    assert ledger.count() == 0
    advance(seconds=20)

    assert (settle(queuety, status).status, ledger.count()) == ("completed", 1)


def test_a_delay_of_nothing_passes_at_once(queuety, run):
    assert run(queuety.workflow("w").delay()).status == "completed"


def test_until_waits_for_the_moment_in_the_state(queuety, run, advance):
    moment = datetime.now(timezone(timedelta(hours=-7))) + timedelta(hours=2)
    status = run(queuety.workflow("w").delay(until="due").then(count), {"due": moment})
    assert status.wait_details["until"] == moment
    advance(minutes=119)
    assert ledger.count() == 0
    advance(minutes=1)

    assert ledger.count() == 1


@pytest.mark.parametrize(("year", "ends"), [(1, "completed"), (1970, "completed"), (9999, "running")])
def test_until_takes_any_moment(queuety, run, year, ends):
    flow = queuety.workflow("w").delay(until="due")

    assert run(flow, {"due": datetime(year, 1, 1, tzinfo=UTC)}).status == ends


@pytest.mark.parametrize(
    "payload", [{}, {"due": "2030-01-01"}, {"due": datetime.fromisoformat("2030-01-01")}], ids=repr
)
def test_until_needs_an_aware_datetime(queuety, run, payload):
    status = run(queuety.workflow("w").delay(until="due"), payload)

    assert status.status == "failed"
    assert "'due'" in status.error.message


def test_a_delay_outlives_the_process_that_began_it(make_queuety, advance):
    first = make_queuety()
    first.workflow("w").delay(days=1).then(mark).dispatch()
    first.run_until_idle()
    first.close()
    advance(days=1)

    assert ledger.count() == 1


def test_neither_a_signal_nor_a_resume_cuts_a_delay_short(queuety, run):
    status = run(queuety.workflow("w").delay(hours=1).then(mark))
    queuety.signal(status.workflow_id, "hurry")
    queuety.pause_workflow(status.workflow_id)
    queuety.resume_workflow(status.workflow_id)

    assert settle(queuety, status).wait_details == status.wait_details
    assert ledger.count() == 0
