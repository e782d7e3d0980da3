"""A result in hand outlasts any error that may pass, and a caller gets only our own errors."""

import contextlib
import math
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import django.db
import pytest
from sqlalchemy import exc, make_url, text

from queuety_celery import ConfigurationError, DatabaseUnavailable, current_step, step
from tests.database.support import failure, finish
from tests.engine.test_transactions import open_caller
from tests.support import ledger
from tests.support.waiting import wait_until

PASSING = [3032, 3100, 3101, 9001, 9002, 1969, 3024, 30_000]  # The last is from a server yet to be written.
REFUSALS = [3118, 1862, 1146]
RESULT = "receipt-7"
shared = {}


@step(max_attempts=1)
def pay(state):
    ledger.record()
    return {"paid": RESULT}


@step(max_attempts=1)
def pay_when_told(state):
    ledger.record()
    ledger.gate()
    return {"paid": RESULT}


@step(max_attempts=1)
def pay_in_the_transaction(state):
    current_step().connection.execute(text("UPDATE accounts SET cents = cents + 100"))
    if state.get("holds"):
        ledger.record()
        ledger.gate()
    return {"paid": RESULT}


@step(max_attempts=1)
def start_another(state):
    return {"started": shared["flow"].dispatch(idempotency_key="k", connection=current_step().connection)}


@step(max_attempts=1)
def query_nonsense(state):
    ledger.record()
    current_step().connection.execute(text(state["query"]), {"n": math.nan})


@step
def give_receipt(state):
    return {"paid": f"receipt-{current_step().workflow_id}", "attempt": current_step().attempt}


@pytest.fixture
def queuety(make_queuety, proxied_url):
    queuety = make_queuety(database_url=proxied_url)
    queuety.migrate()
    return queuety


@pytest.fixture
def sql(mysql, database_url):
    return lambda statement: mysql.execute(statement, database=make_url(database_url).database)


@pytest.fixture
def balance(sql):
    sql("CREATE TABLE accounts (cents INT) SELECT 0 cents")
    yield lambda: sql("SELECT cents FROM accounts")[0][0]
    sql("DROP TABLE accounts")


@pytest.mark.parametrize("code", PASSING + REFUSALS)
def test_a_finished_payment_survives_an_error_at_its_commit(queuety, run, proxy, code):
    proxy.fail(code, RESULT, times=2)
    status = run(queuety.workflow("order").then(pay))

    assert (status.status, status.state) == ("completed", {"paid": RESULT})
    assert (proxy.faults_fired, ledger.count()) == (2, 1)


@pytest.mark.needs_mysql
def test_a_finished_payment_survives_offline_mode(make_cluster, mysql):
    cluster = make_cluster(lease_seconds=5)
    mysql.execute("CREATE USER ordinary")  # Offline mode lets root stay.
    mysql.execute(f"GRANT ALL ON {cluster.database}.* TO ordinary")
    cluster.settings["database_url"] = mysql.url(cluster.database, "ordinary")
    cluster.start_worker()
    workflow_id = cluster.queuety.workflow("order").then(pay_when_told).dispatch()
    ledger.wait_for("pay_when_told")

    mysql.execute("SET GLOBAL offline_mode = ON")
    try:
        ledger.open_gate()
        with pytest.raises(DatabaseUnavailable, match="offline mode"):
            cluster.queuety.workflow_status(workflow_id)
    finally:
        mysql.execute("SET GLOBAL offline_mode = OFF")

    assert (cluster.results([workflow_id]), ledger.count()) == ([{"paid": RESULT}], 1)


@pytest.mark.parametrize("code", [3100, 30_000])
def test_an_error_after_the_commit_has_landed_repeats_nothing(queuety, proxy, code):
    proxy.fail(code, "INSERT INTO `queuety_history`", after_running=True)
    workflow_id = queuety.workflow("order").then(pay).dispatch()

    assert proxy.faults_fired == 1
    assert [each.workflow_id for each in queuety.list_workflows()] == [workflow_id]


@pytest.mark.parametrize("code", [3101, 30_000])
def test_a_handlers_writes_are_made_once_despite_an_error_at_the_commit(queuety, proxy, balance, code):
    proxy.fail(code, RESULT)
    workflow_id = queuety.workflow("order").then(pay_in_the_transaction).dispatch()

    assert finish(queuety, workflow_id) == {"paid": RESULT}
    assert (proxy.faults_fired, balance()) == (1, 100)


def test_a_permanent_error_at_the_commit_of_a_handlers_writes_is_the_steps_error(
    queuety, run, proxy, balance
):
    proxy.fail(1197, RESULT)
    status = run(queuety.workflow("order").then(pay_in_the_transaction))

    assert (status.status, balance()) == ("failed", 0)
    assert "Fault 1197" in status.error.message


def test_a_deadlock_in_a_handlers_dispatch_spends_no_attempt(queuety, proxy, monkeypatch):
    monkeypatch.setitem(shared, "flow", queuety.workflow("order").then(pay))
    proxy.fail(1213, "INTO `queuety_keys`")
    workflow_id = queuety.workflow("starter").then(start_another).dispatch()

    assert finish(queuety, finish(queuety, workflow_id)["started"]) == {"paid": RESULT}
    assert proxy.faults_fired == 1


@pytest.mark.parametrize("query", ["SELECT nonsense()", "SELECT * FROM nowhere", "SELECT :n"])
def test_a_handlers_own_bad_statement_is_not_a_fault(queuety, run, query):
    status = run(queuety.workflow("w").then(query_nonsense), {"query": query})

    assert (status.status, ledger.count()) == ("failed", 1)


def test_one_workflows_lasting_error_does_not_hold_up_its_set(cluster, proxy):
    cluster.settings["database_url"] = proxy.url(cluster.database)
    ids = cluster.queuety.workflow("w").then(give_receipt).dispatch_many([{}] * 40)
    together = []

    def fail_one_of_the_first_set(query):
        receipts = list(dict.fromkeys(map(int, re.findall(r"receipt-(\d+)", query))))
        if len(receipts) > 1 and not together:
            together.extend(receipts)
        return failure(30_000) if together and together[0] in receipts else query

    proxy.rewrite = fail_one_of_the_first_set
    cluster.start_worker(pool="solo")
    unlucky, *others = wait_until(lambda: together, "a shared commit")
    cluster.results(others, timeout=20)
    assert cluster.queuety.workflow_status(unlucky).status == "running"
    proxy.rewrite = str

    assert cluster.results(ids) == [{"paid": f"receipt-{each}", "attempt": 1} for each in ids]


CALLS = {
    "dispatch": lambda queuety: queuety.workflow("w").then(pay).dispatch(),
    "signal": lambda queuety: queuety.signal(1, "paid"),
    "approve": lambda queuety: queuety.approve_workflow(1),
    "cancel": lambda queuety: queuety.cancel_workflow(1),
    "fork": lambda queuety: queuety.fork_workflow(1, 0),
    "status": lambda queuety: queuety.workflow_status(1),
    "result": lambda queuety: queuety.result(1, timeout=0),
    "stream": lambda queuety: list(queuety.stream(1)),
    "list": lambda queuety: queuety.list_workflows(),
    "export": lambda queuety: queuety.export_workflow(1),
    "purge": lambda queuety: queuety.purge(1),
    "health": lambda queuety: queuety.health(),
    "migrate": lambda queuety: queuety.migrate(),
    "run_until_idle": lambda queuety: queuety.run_until_idle(),
}


@pytest.mark.parametrize("code", [3118, 1862, 1146, 1064])
def test_every_call_explains_a_refusal_or_a_permanent_error(queuety, proxy, code):
    proxy.fail(code, "queuety_", times=math.inf)
    for call in CALLS.values():
        with pytest.raises(ConfigurationError, match=f"Fault {code}"):
            call(queuety)


def test_a_caller_is_told_of_a_fault_that_lasts(queuety, proxy):
    """Each code is given to the reads of one workflow, so that they can be waited out together."""
    proxy.rewrite = lambda query: re.sub(r"^SELECT .* (?:= |IN \()(\d{4,5})\b.*", failure(r"\1"), query)

    with ThreadPoolExecutor(len(PASSING)) as pool:
        outcomes = [pool.submit(queuety.workflow_status, code) for code in PASSING]

    for code, outcome in zip(PASSING, outcomes, strict=True):
        with pytest.raises(DatabaseUnavailable, match=str(code)):
            outcome.result()


@pytest.mark.parametrize("backend", ["sqlite", "mysql"])
def test_a_missing_table_names_the_fix(make_queuety, sql_engine):
    queuety = make_queuety()
    queuety.migrate()
    with sql_engine.begin() as connection:
        connection.execute(text("ALTER TABLE queuety_history RENAME TO aside"))
    try:
        with pytest.raises(ConfigurationError, match=r"queuety_history.*queuety migrate"):
            CALLS["dispatch"](queuety)
    finally:
        with sql_engine.begin() as connection:
            connection.execute(text("ALTER TABLE aside RENAME TO queuety_history"))


@pytest.mark.parametrize("kind", ["connection", "session", "django"])
def test_a_deadlock_in_a_callers_transaction_is_both_our_error_and_its_librarys(
    queuety, proxy, proxied_url, kind
):
    proxy.fail(1213, "INTO `queuety_workflows`")
    with (
        open_caller(kind, proxied_url) as caller,
        pytest.raises(DatabaseUnavailable, match="repeat all of it") as raised,
        caller.begin(),
    ):
        queuety.workflow("w").then(pay).dispatch(connection=caller.connection)

    error = raised.value
    assert isinstance(error, django.db.OperationalError if kind == "django" else exc.OperationalError)
    assert (error if kind == "django" else error.orig).args[0] == 1213
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize("kind", ["connection", "session", "django"])
def test_a_callers_lost_connection_is_our_error(make_queuety, database_url, mysql, kind):
    flow = make_queuety().workflow("w").then(pay)
    with open_caller(kind, database_url) as caller, pytest.raises(DatabaseUnavailable), caller.begin():
        query = "SELECT CONNECTION_ID()"
        if kind == "django":
            (cursor := caller.connection.cursor()).execute(query)
        else:
            cursor = caller.connection.execute(text(query))
        mysql.execute(f"KILL {cursor.fetchone()[0]}")
        flow.dispatch(connection=caller.connection)


def test_a_timeout_kills_no_other_session_behind_a_proxy_with_ids_of_its_own(
    queuety, proxy, mysql, sql, balance
):
    with contextlib.closing(mysql.connect()) as bystander, ThreadPoolExecutor() as pool:
        theirs = f"KILL {bystander.thread_id()}"
        proxy.rewrite = lambda query: re.sub(r"^KILL (CONNECTION )?\d+", theirs, query)
        flow = queuety.workflow("w").then(pay_in_the_transaction, timeout=0.3)
        workflow_id = flow.dispatch({"holds": True})
        pool.submit(queuety.run_until_idle)
        try:
            wait_until(lambda: queuety.workflow_status(workflow_id).status == "failed")
            bystander.ping(reconnect=False)
            sql("UPDATE accounts SET cents = cents + 1")  # The handler has not ended, but its lock is gone.
        finally:
            ledger.open_gate()

    assert balance() == 1


@pytest.mark.parametrize(
    ("asked", "answer"),
    [("VERSION()", "'8.0.11-TiDB-v8.5.0'"), ("@@version_comment", "'TiDB Server (Apache License 2.0)'")],
)
def test_tidb_is_refused(make_queuety, proxy, proxied_url, asked, answer):
    # The dialect, which also asks, would then speak MySQL to MariaDB.
    proxy.rewrite = lambda query: query if query == "SELECT VERSION()" else query.replace(asked, answer)

    with pytest.raises(ConfigurationError, match=r"TiDB.*SKIP LOCKED"):
        make_queuety(database_url=proxied_url).list_workflows()
