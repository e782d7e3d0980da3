"""A workflow whose definition cannot be read is shown as such, can be cancelled, and holds up no other."""

import contextlib

import pytest
from sqlalchemy import text

from queuety_celery import ConfigurationError, step
from tests.cli.conftest import run_program
from tests.support import ledger

DAMAGE = {
    "missing": lambda body: None,
    "damaged": lambda body: body[:-10],
    "does not have": lambda body: body[:-1] + ',"a_later_feature":true}',
}


@step
def book(state):
    ledger.record("book")
    return {"booked": True}


@step
def unbook(state):
    ledger.record("unbook")


@pytest.fixture
def spoil(sql_engine):
    """`spoil(builder, how)` returns the call that puts the definition back."""

    def store(digest, body):
        with sql_engine.begin() as connection:
            connection.execute(text("DELETE FROM queuety_definitions WHERE hash = :hash"), {"hash": digest})
            if body:
                insert = text("INSERT INTO queuety_definitions VALUES (:hash, :body)")
                connection.execute(insert, {"hash": digest, "body": body})

    def spoil(builder, how="missing"):
        digest, body, _ = builder.definition.stored
        store(digest, DAMAGE[how](body))
        undo.callback(store, digest, body)
        return undo.close

    with contextlib.ExitStack() as undo:  # The harness keeps definitions from one test to the next.
        yield spoil


@pytest.fixture
def trip(queuety):
    return queuety.workflow("trip").then(book).compensate_with(unbook).wait_for_signal("paid")


@pytest.mark.parametrize("how", DAMAGE)
def test_it_is_listed_and_shown_with_its_state_and_history(make_queuety, queuety, run, trip, spoil, how):
    spoilt, healthy = run(trip).workflow_id, run(queuety.workflow("other").then(book)).workflow_id
    spoil(trip, how)
    fresh = make_queuety()

    other, listed = fresh.list_workflows()
    assert (other.workflow_id, other.definition_error) == (healthy, None)
    assert (listed.name, listed.status) == ("trip", "waiting_for_signal")
    assert how in listed.definition_error
    assert fresh.workflow_status(spoilt).state == fresh.export_workflow(spoilt)["state"] == {"booked": True}
    assert [entry.event for entry in fresh.workflow_timeline(spoilt)] == [
        "started",
        "step_completed",
        "waiting",
    ]
    assert fresh.workflow_outline(spoilt).actions == ("pause", "cancel")
    assert fresh.health().definition_errors == {spoilt: listed.definition_error}
    with pytest.raises(ConfigurationError, match=how):
        fresh.signal(spoilt, "paid")


@pytest.mark.parametrize("how", ["missing", "damaged"])
def test_it_can_be_cancelled_and_is_undone_once_it_is_restored(make_queuety, run, trip, spoil, how):
    workflow_id = run(trip).workflow_id
    restore, fresh = spoil(trip, how), make_queuety()

    assert fresh.cancel_workflow(workflow_id)
    fresh.run_until_idle()

    status = fresh.workflow_status(workflow_id)
    assert (status.status, status.cleanup) == ("cancelled", "failed")
    assert how in status.cleanup_error.message
    assert (fresh.health().definition_errors, fresh.health().failed_cleanups) == ({}, [workflow_id])

    restore()
    fresh.retry_workflow(workflow_id)
    fresh.run_until_idle()
    assert (fresh.workflow_status(workflow_id).cleanup, ledger.labels()) == ("done", ["book", "unbook"])


def test_dispatching_the_same_definition_brings_it_back(make_queuety, run, trip, spoil):
    workflow_id = run(trip).workflow_id
    spoil(trip)

    trip.dispatch()

    assert make_queuety().workflow_status(workflow_id).definition_error is None


def test_a_newer_worker_cleans_up_after_an_older_process_has_cancelled(
    make_queuety, queuety, run, trip, spoil
):
    workflow_id = run(trip).workflow_id
    spoil(trip, "does not have")

    make_queuety().cancel_workflow(workflow_id)
    queuety.run_until_idle()  # It still has the definition in memory.

    assert (queuety.workflow_status(workflow_id).cleanup, ledger.labels()) == ("done", ["book", "unbook"])


def test_its_cancel_stops_its_parts_and_leaves_no_job(make_queuety, queuety, run, trip, spoil, sql_engine):
    trips = queuety.workflow("trips").for_each("people", trip)
    workflow_id = run(trips, {"people": [1, 2]}).workflow_id
    spoil(trips)
    fresh = make_queuety()

    fresh.cancel_workflow(workflow_id)
    fresh.run_until_idle()

    assert [each.cleanup for each in fresh.list_workflows(name="trip", status="cancelled")] == ["done"] * 2
    with sql_engine.connect() as connection:
        assert connection.scalar(text("SELECT COUNT(*) FROM queuety_jobs")) == 0


def test_its_cancel_spares_the_workflows_that_it_only_waits_for(make_queuety, queuety, run, trip, spoil):
    trips = (
        queuety.workflow("trips").start_workflows("people", trip).wait_for_workflows("started_workflow_ids")
    )
    workflow_id = run(trips, {"people": [1, 2]}).workflow_id
    spoil(trips)
    fresh = make_queuety()

    fresh.cancel_workflow(workflow_id)
    fresh.run_until_idle()

    assert [each.status for each in fresh.list_workflows(name="trip")] == ["waiting_for_signal"] * 2


def test_the_cancel_of_its_parent_reaches_it(make_queuety, queuety, run, trip, spoil):
    workflow_id = run(queuety.workflow("holiday").run_workflow(trip)).workflow_id
    spoil(trip)
    fresh = make_queuety()

    fresh.cancel_workflow(workflow_id)
    fresh.run_until_idle()

    assert [(each.status, each.cleanup) for each in fresh.list_workflows()] == [("cancelled", "failed")] * 2
    assert "is missing" in fresh.workflow_status(workflow_id).cleanup_error.message


def test_a_child_that_completed_too_late_shows_that_it_may_have_steps_to_undo(
    make_queuety, queuety, run, trip, spoil
):
    race = queuety.workflow("race").for_each("people", trip, mode="first_success")
    workflow_id = run(race, {"people": [1, 2]}).workflow_id
    queuety.pause_workflow(workflow_id)
    for child in queuety.list_workflows(parent=workflow_id):
        queuety.signal(child.workflow_id, "paid")
    queuety.run_until_idle()
    queuety.resume_workflow(workflow_id)
    spoil(trip)
    fresh = make_queuety()

    fresh.run_until_idle()

    assert len(fresh.health().failed_cleanups) == 1


def test_a_damaged_record_does_not_stop_a_listing(queuety, run, trip, sql_engine):
    damaged, healthy = run(trip).workflow_id, run(trip).workflow_id
    with sql_engine.begin() as connection:
        connection.execute(text(f"UPDATE queuety_workflows SET record = '[' WHERE id = {damaged}"))

    listed = {each.workflow_id: bool(each.definition_error) for each in queuety.list_workflows()}

    assert listed == {healthy: False, damaged: True}
    assert list(queuety.health().definition_errors) == [damaged]
    with pytest.raises(ConfigurationError, match=f"record of workflow {damaged} is damaged"):
        queuety.workflow_status(damaged)


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_the_command_shows_it_and_the_doctor_fails(run, trip, spoil, database_url):
    workflow_id = run(trip).workflow_id
    spoil(trip)

    def cli(*words, code=0):
        return run_program(*words, env={"QUEUETY_DATABASE_URL": database_url}, code=code).stdout

    assert "definition unreadable" in cli("list")
    assert "is missing from the database" in cli("status", workflow_id)
    assert f"queuety cancel {workflow_id}" in cli("doctor", code=1)
