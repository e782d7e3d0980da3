"""One job in trouble must not hold up the others. This process is the worker, and is handed the hints."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery
from sqlalchemy import text

from queuety_celery import current_step, step
from queuety_celery.store.db.transaction import BacklogHint
from tests.support import ledger
from tests.support.proxy import DatabaseProxy
from tests.support.waiting import wait_until

mysql_only = pytest.mark.parametrize("backend", ["mysql"], indirect=True)


@step
def quick(state):
    ledger.record()


def do_nothing():
    pass


@step
def echo(state, item):
    return item


@step
def held_if_told(state):
    if state.get("hold"):
        ledger.record("held")
        ledger.gate()


@step(timeout=0.2, max_attempts=1)
def overruns_with_its_connection(state):
    current_step().connection.exec_driver_sql("SELECT 1")
    time.sleep(0.5)


class SlowBoundary(DatabaseProxy):
    """Once armed, delays the next commit of a step boundary."""

    armed = False

    def _meet_commit(self, request):
        if self.armed and b"queuety_history" in request:
            self.armed = False
            time.sleep(0.5)


def hints_of(queuety):
    sent = []
    queuety._engine.database.send_hints = sent.extend
    return sent


def fall_behind(queuety):
    queuety._engine.database.dialect.offset += 1_000_000


def run_backlog(queuety):
    return queuety._runtime.executor.run(BacklogHint("", 0))


def learn_that_it_is_quick(queuety, builder, payload=None):
    builder.dispatch_many([payload or {}] * 20)
    queuety.run_until_idle()


@pytest.mark.parametrize(("rate", "outcome"), [(".5/s", "completed"), ("fast", "running")])
def test_a_task_with_an_odd_rate_limit_stops_no_other_workflow(make_queuety, rate, outcome):
    app = Celery("worker", broker="memory://")
    web, worker = make_queuety(Celery("web", broker="memory://")), make_queuety(app)
    app.task(name="limited", rate_limit=rate, shared=False)(do_nothing)
    hints_of(web), hints_of(worker)
    odd = web.workflow("odd").then(web.app.signature("limited")).dispatch()
    others = web.workflow("other").then(quick).dispatch_many([{}] * 3)
    fall_behind(worker)

    worker.run_until_idle()

    assert [web.workflow_status(each).status for each in (odd, *others)] == [outcome, *["completed"] * 3]


@mysql_only
def test_a_locked_fan_out_does_not_keep_the_rest_of_its_set_from_starting(queuety, sql_engine):
    hints = hints_of(queuety)
    fan_out, plain = queuety.workflow("fan").for_each("items", echo), queuety.workflow("plain").then(quick)
    learn_that_it_is_quick(queuety, fan_out, {"items": [1]})
    learn_that_it_is_quick(queuety, plain)
    locked = fan_out.dispatch({"items": list(range(20))})
    queuety._runtime.executor.run(hints[-1], backlog_aware=False)
    others = plain.dispatch_many([{}] * 20)
    fall_behind(queuety)

    with ThreadPoolExecutor() as pool, sql_engine.connect() as connection:
        connection.exec_driver_sql(f"SELECT 1 FROM queuety_workflows WHERE id = {locked} FOR UPDATE")
        pool.submit(run_backlog, queuety)
        wait_until(lambda: any(ledger.count("quick", each) for each in others), timeout=5)

    queuety.run_until_idle()
    assert queuety.workflow_status(locked).status == "completed"


@mysql_only
def test_a_slow_job_is_noticed_in_the_set_after_a_slow_commit(mysql, make_queuety, sql_engine):
    with SlowBoundary(mysql.port) as proxy, ThreadPoolExecutor() as pool:
        queuety = make_queuety(database_url=proxy.url(sql_engine.url.database), burst_seconds=0.2)
        hints_of(queuety)
        builder = queuety.workflow("two").then(quick).then(held_if_told)
        learn_that_it_is_quick(queuety, builder)
        builder.dispatch_many([{"hold": True}] + [{}] * 9)
        fall_behind(queuety)
        proxy.armed = True

        def leased():
            with sql_engine.connect() as connection:
                query = "SELECT shared FROM queuety_jobs WHERE phase = 'leased'"
                return connection.exec_driver_sql(query).all()

        pool.submit(run_backlog, queuety)
        try:
            ledger.wait_for("held", timeout=5)
            wait_until(lambda: leased() == [(0,)], timeout=5)
        finally:
            ledger.open_gate()
    assert not proxy.armed


@mysql_only
def test_an_overdue_job_whose_hint_was_lost_does_not_silence_new_dispatches(queuety, sql_engine):
    hints, builder = hints_of(queuety), queuety.workflow("plain").then(quick)
    builder.dispatch()
    with sql_engine.begin() as connection:  # As a retry is left when its delayed hint dies with a process.
        connection.exec_driver_sql("UPDATE queuety_jobs SET phase = 'timed'")
    fall_behind(queuety)

    wait_until(lambda: builder.dispatch() and any(isinstance(hint, BacklogHint) for hint in hints), timeout=5)


@mysql_only
def test_behind_jobs_that_run_one_at_a_time_each_dispatch_sends_its_own_hint(queuety):
    hints, builder = hints_of(queuety), queuety.workflow("slow").then(held_if_told, max_attempts=1)
    ids = [builder.dispatch({"hold": True}), builder.dispatch()]
    with ThreadPoolExecutor() as pool:
        pool.submit(queuety._runtime.executor.run, hints[0])
        try:
            ledger.wait_for("held", timeout=5)
            fall_behind(queuety)
            ids += [builder.dispatch() for _ in range(100)]
        finally:
            ledger.open_gate()

    assert [hint[0] for hint in hints] == ids


def test_a_header_that_the_worker_cannot_read_fails_its_own_step(make_queuety, sql_engine):
    queuety = make_queuety(Celery("worker", broker="memory://"))
    hints_of(queuety)
    unreadable, other = queuety.workflow("plain").then(quick, max_attempts=1).dispatch_many([{}] * 2)
    with sql_engine.begin() as connection:  # As a process with a type of its own for kombu stores it.
        headers = '{"tenant": {"__type__": "shop.tenant", "__value__": 1}}'
        insert = text("INSERT INTO queuety_constants (workflow_id, headers) VALUES (:id, :headers)")
        connection.execute(insert, {"id": unreadable, "headers": headers})

    queuety.run_until_idle()

    assert "shop.tenant" in queuety.workflow_status(unreadable).error.message
    assert [entry.workflow_id for entry in ledger.entries("quick")] == [other]


def test_a_step_that_overruns_while_it_holds_its_connection_times_out(queuety, run):
    status = run(queuety.workflow("slow").then(overruns_with_its_connection))

    assert (status.status, status.error.type) == ("failed", "StepTimeout")


meanwhile = []


@step
def echo_after_other_work(state, item):
    while meanwhile:
        meanwhile.pop()()


def test_an_item_in_a_set_whose_workflow_has_gone_on_to_another_fan_out_is_dropped(make_queuety):
    queuety = make_queuety(burst_seconds=20)
    race = queuety.workflow("race").for_each("items", echo_after_other_work, mode="first_success")
    race = race.parallel([queuety.workflow("child").wait_for_signal("go")] * 2)
    learn_that_it_is_quick(queuety, race, {"items": [0]})
    hints = hints_of(queuety)
    ids = race.dispatch_many([{"items": [0, 1]}] * 2)
    for hint in list(hints):
        queuety._runtime.executor.run(hint, backlog_aware=False)
    queuety._engine.database.dialect.offset += 21_000_000
    meanwhile.append(queuety.run_until_idle)  # While the set holds an item of each, the others win.

    queuety._runtime.executor.run(hints[2])

    assert not meanwhile
    assert [queuety.workflow_status(each).status for each in ids] == ["waiting_for_workflows"] * 2
