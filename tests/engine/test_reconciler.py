"""No bad row stops the rest of a reconciler pass, and `doctor` tells of passes that fail or do not end."""

import json
import sys
import time

import pytest
from celery import Celery
from click.testing import CliRunner

from queuety_celery import cli, step

PERIOD = 5
examined = None  # What `doctor` is pointed at.


@step
def ship(state):
    return {"shipped": True}


@step(concurrency_limit=1)
def limited(state):
    return None


class Site:
    """A reconciler whose hints and markers stay in a broker in memory."""

    def __init__(self, queuety, sql_engine):
        self.queuety, self._sql_engine = queuety, sql_engine
        self.triggers = []

    def sql(self, statement):
        with self._sql_engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    def refuse(self, event, table, condition="1", code=1644):
        """Make the database itself refuse some writes. 1644 is an error that we do not know."""
        self.triggers.append(name := f"refusal{len(self.triggers)}")
        signal = f"SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'a bad row', MYSQL_ERRNO = {code}"
        action = f"IF {condition} THEN {signal}; END IF"
        if self._sql_engine.dialect.name == "sqlite":
            action = f"WHEN {condition} BEGIN SELECT RAISE(ABORT, 'a bad row'); END"
        self.sql(f"CREATE TRIGGER {name} BEFORE {event} ON queuety_{table} FOR EACH ROW {action}")

    def mend(self):
        while self.triggers:
            self.sql(f"DROP TRIGGER {self.triggers.pop()}")

    def sleeper(self, name="w"):
        """A workflow whose timer is overdue, and has no hint."""
        workflow_id = self.queuety.workflow(name).delay(3_600).then(ship).dispatch()
        self.sql(f"UPDATE queuety_jobs SET phase = 'timed', due_at = 1 WHERE workflow_id = {workflow_id}")
        return workflow_id

    def abandoned(self, name="w"):
        """A workflow whose worker died long ago."""
        workflow_id = self.queuety.workflow(name).then(ship).dispatch()
        lease = "phase = 'leased', token = 1, attempts = 1, lease_until = 1"
        self.sql(f"UPDATE queuety_jobs SET {lease} WHERE workflow_id = {workflow_id}")
        return workflow_id

    def wait(self, periods):
        self.queuety._engine.database.dialect.offset += round(periods * PERIOD * 1e6)

    def make_pass(self):
        self.wait(1)
        self.queuety.app.tasks["queuety.reconcile"].run()

    def hinted(self):
        return {each for (each,) in self.sql("SELECT workflow_id FROM queuety_jobs WHERE phase = 'hinted'")}

    def doctor(self):
        words = ["-A", f"{__name__}:examined", "doctor", "--json"]
        findings = json.loads(CliRunner().invoke(cli.queuety, words, catch_exceptions=False).stdout)
        return [(each["status"], each["message"]) for each in findings if each["check"] == "reconciler"]


@pytest.fixture
def site(make_queuety, sql_engine, monkeypatch):
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.update(worker_enable_remote_control=False, task_default_queue=f"queue{time.monotonic_ns()}")
    site = Site(make_queuety(app, reconcile_seconds=PERIOD), sql_engine)
    site.queuety.migrate()
    monkeypatch.setattr(sys.modules[__name__], "examined", site.queuety)
    yield site
    site.mend()


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE queuety_workflows SET record = 'not JSON' WHERE id IN ({}, {})",
        "UPDATE queuety_jobs SET label = x'ff' WHERE workflow_id IN ({}, {})",
        "UPDATE queuety_jobs SET queue = x'ff' WHERE workflow_id IN ({}, {})",
        "DELETE FROM queuety_definitions WHERE body LIKE '%%damaged%%'",
        "UPDATE queuety_definitions SET body = 'not JSON' WHERE body LIKE '%%damaged%%'",
    ],
)
def test_timers_fire_and_leases_are_freed_beside_an_unreadable_workflow(site, make_queuety, damage):
    name = f"damaged{time.monotonic_ns()}"
    site.sql(damage.format(site.sleeper(name), site.abandoned(name)))
    healthy = {site.sleeper(), site.abandoned()}
    site.queuety = make_queuety(Celery(set_as_current=False, broker="memory://"))  # With nothing cached.

    site.make_pass()

    assert healthy <= site.hinted()


def test_a_job_that_cannot_be_written_stops_no_other_and_doctor_names_it(site):
    bad_timer, bad_lease = site.sleeper(), site.abandoned()
    healthy = {site.sleeper(), site.abandoned()}
    site.refuse("UPDATE", "jobs", f"NEW.workflow_id IN ({bad_timer}, {bad_lease})")

    site.make_pass()
    assert site.hinted() == healthy
    assert [status for status, _ in site.doctor()] == ["ok", "warning", "warning"]

    site.make_pass()
    site.make_pass()
    _, leases, timers = site.doctor()
    assert leases[0] == timers[0] == "failed"
    assert f"freeing leases in its last 3 passes: workflow {bad_lease}" in leases[1]
    assert f"workflow {bad_timer}" in timers[1] and "a bad row" in timers[1]

    site.mend()
    site.make_pass()
    assert site.hinted() == healthy | {bad_timer, bad_lease}
    assert [status for status, _ in site.doctor()] == ["ok"]


def test_however_many_jobs_cannot_be_written_the_next_one_is(site):
    *bad, healthy = (site.abandoned() for _ in range(5))
    site.refuse("UPDATE", "jobs", f"NEW.workflow_id <= {max(bad)}")

    site.make_pass()

    assert site.hinted() == {healthy}


def test_a_job_that_cannot_be_written_keeps_no_other_lost_hint_from_being_sent_again(site, caplog):
    bad, healthy = site.queuety.workflow("w").then(ship).dispatch_many([{}, {}])
    site.refuse("UPDATE", "jobs", f"NEW.workflow_id = {bad}")
    site.wait(1)

    with caplog.at_level("INFO", "queuety_celery"):
        site.queuety.app.tasks["queuety.marker"].run(queue="", sent_at=time.time_ns() // 1000 + 5_000_000)

    resent = [message for message in caplog.messages if "re-sending a lost hint" in message]
    assert resent == [f"Workflow {healthy}, 'w.ship': re-sending a lost hint"]


def forget_soon(site):
    site.queuety.workflow("w").then(limited).dispatch()
    site.queuety.run_until_idle()
    site.sql("UPDATE queuety_limits SET idle_at = 1")


def test_a_phase_that_fails_does_not_stop_the_next(site, make_queuety):
    forget_soon(site)
    site.refuse("DELETE", "limits")
    site.queuety = make_queuety(Celery(set_as_current=False, broker="memory://"), retention_days=1e-6)

    site.make_pass()

    assert site.queuety.list_workflows() == []
    assert [each.phase for each in site.queuety.health().failing_phases] == ["tending limits"]


@pytest.mark.parametrize("backend", ["mysql"], indirect=True)
def test_a_limit_that_is_locked_does_not_hold_up_the_pass(site, sql_engine):
    forget_soon(site)
    with sql_engine.begin() as frozen:
        frozen.exec_driver_sql("SELECT * FROM queuety_limits FOR UPDATE")
        began = time.monotonic()
        site.make_pass()
        assert time.monotonic() - began < 4

    site.make_pass()
    assert site.sql("SELECT * FROM queuety_limits") == []


def test_a_pass_counts_only_once_it_has_ended_and_a_worker_stands_in(site):
    site.make_pass()
    site.refuse("UPDATE", "reconciler", "NEW.ran_at = OLD.ran_at", code=1062)
    for _ in range(3):
        with pytest.raises(Exception, match="a bad row"):
            site.make_pass()

    assert site.queuety.health().reconciler_age >= 3 * PERIOD
    assert site.doctor() == [("failed", "Its last 3 passes have begun and not ended")]

    site.mend()
    site.wait(0.6)  # Before beat's next tick.
    assert site.queuety._runtime.reconciler.tick(by_beat=False)
    assert [status for status, _ in site.doctor()] == ["ok"]


def test_leases_are_freed_even_if_every_pass_is_slow(site, make_queuety):
    app = Celery(set_as_current=False, broker="memory://")
    site.queuety = make_queuety(app, reconcile_seconds=0.0001)
    site.make_pass()
    workflow_id = site.abandoned()

    site.make_pass()

    assert site.hinted() == {workflow_id}
