"""Servers and machines that are not set up like a developer's."""

import time
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

from queuety_celery import ConfigurationError, WorkflowFailed, step
from tests.support import ledger
from tests.support.servers import MySQLServer
from tests.support.waiting import wait_until

PASSWORD = "p@ss:w/o?r#d%41 &+'\"\\ é密"
TEXT = "Zoë 密 🧾 '\"\\ %s"
DELAY = 1
# Python imports sitecustomize before anything else. From then on only the monotonic clock is right.
WRONG_CLOCK = """
import os, time, time_machine
time_machine.travel(time.time() + float(os.environ["CLOCK_ERROR"])).start()
"""


@step
def note(state):
    ledger.record()
    return {"echo": state.get("text")}


@step(max_attempts=1)
def refuse(state):
    raise ValueError(state["text"])


@step(backoff=0)
def hold(state):
    ledger.record()
    ledger.gate()


@pytest.mark.needs_mysql
@pytest.mark.parametrize("tls", [True, False], ids=["with TLS", "without TLS"])
def test_a_password_under_caching_sha2_works_before_and_after_a_restart(make_cluster, tls):
    with MySQLServer([] if tls else ["--tls-version="]) as mysql:
        database = mysql.create_database()
        requirement = "SSL" if tls else "NONE"
        mysql.execute(
            f"CREATE USER shop IDENTIFIED WITH caching_sha2_password BY %s REQUIRE {requirement}", [PASSWORD]
        )
        mysql.execute(f"GRANT ALL ON {database}.* TO shop")
        url = mysql.url(database, f"shop:{quote(PASSWORD, safe='')}")
        cluster = make_cluster(mysql=mysql, database_url=url)
        worker = cluster.start_worker()
        echo = cluster.queuety.workflow("echo").then(note)
        assert cluster.results([echo.dispatch({"text": 1})]) == [{"text": 1, "echo": 1}]

        mysql.restart()  # This empties the server's cache, so the password itself has to travel again.

        assert cluster.results([echo.dispatch({"text": 2})]) == [{"text": 2, "echo": 2}]
        [(_, handshakes)] = mysql.execute("SHOW GLOBAL STATUS LIKE 'Ssl_finished_accepts'")
        assert (int(handshakes) > 0) == tls
        assert "p@ss" not in worker.log and "p%40ss" not in worker.log
        stranger = make_cluster(mysql=mysql, database_url=mysql.url(database, "shop:wrong"))
        with pytest.raises(ConfigurationError, match="Access denied"):
            stranger.queuety.list_workflows()


def test_a_server_in_another_time_zone_with_latin1_and_a_lax_sql_mode(make_cluster):
    options = [
        "--default-time-zone=-09:30",
        "--character-set-server=latin1",
        "--collation-server=latin1_swedish_ci",
        "--sql-mode=ANSI_QUOTES,NO_BACKSLASH_ESCAPES",
    ]
    with MySQLServer(options) as mysql:
        cluster = make_cluster(mysql=mysql)
        assert cluster.sql("SELECT @@character_set_database, @@time_zone") == [("latin1", "-09:30")]
        cluster.start_worker()
        queuety = cluster.queuety
        failing = queuety.workflow("refused").then(refuse).dispatch({"text": TEXT})
        timed = queuety.workflow("reçu 密").delay(until="at").then(note)
        started = datetime.now(UTC)
        payload = {"text": TEXT, "at": started + timedelta(seconds=DELAY)}
        # Under latin1, or any default collation, some of these are one key.
        keys = ["密", "码", "e", "E", "é"]
        workflow_ids = [timed.dispatch(payload, idempotency_key=key) for key in keys]

        assert len(set(workflow_ids)) == len(keys)
        assert cluster.results(workflow_ids, timeout=30) == [{**payload, "echo": TEXT}] * len(keys)
        assert min(entry.time for entry in ledger.entries("note")) >= payload["at"].timestamp()
        listed = queuety.list_workflows(name="reçu 密")
        assert len(listed) == len(keys)
        assert all(started <= each.created_at <= datetime.now(UTC) for each in listed)
        with pytest.raises(WorkflowFailed) as failure:
            queuety.result(failing, timeout=30)
        assert TEXT in str(failure.value)


@pytest.mark.parametrize("error", [600, -600], ids=["reconciler ahead", "reconciler behind"])
def test_workers_whose_clocks_are_ten_minutes_off_in_opposite_ways(cluster, error):
    (cluster.directory / "sitecustomize.py").write_text(WRONG_CLOCK)
    builder = cluster.queuety.workflow("w").then(note, name="before").delay(DELAY).then(note, name="after")
    dispatched = datetime.now(UTC)
    workflow_id = builder.then(hold, queue="holder").dispatch()
    cluster.redis.flushall()  # Only the reconciler can start it now.
    as_holder = {"queues": ["holder"], "env": {"CLOCK_ERROR": str(-error)}, "reconcile_seconds": 300}
    holder = cluster.start_worker(**as_holder, wait=False)
    reconciler = cluster.start_worker(env={"CLOCK_ERROR": str(error)})

    held = ledger.wait_for("hold")
    [before], [after] = ledger.entries("before"), ledger.entries("after")
    assert after.time - time.time() == pytest.approx(error, abs=60)
    assert held.time - time.time() == pytest.approx(-error, abs=60)
    assert after.time - before.time >= DELAY
    assert "re-sending a lost hint" in reconciler.log

    # A live lease outlasts the passes that would have found it expired.
    expiry = (time.time() + cluster.settings["lease_seconds"] + 0.5) * 1e6
    wait_until(lambda: cluster.sql("SELECT ran_at FROM queuety_reconciler")[0][0] > expiry, "a later pass")
    assert "lost its lease" not in reconciler.log

    holder.kill()  # The whole worker, or it would free its dead child's lease itself.
    ledger.open_gate()
    cluster.start_worker(**as_holder, wait=False)
    cluster.queuety.result(workflow_id, timeout=30)
    assert [entry.attempt for entry in ledger.entries("hold")] == [1, 2]
    assert "lost its lease" in reconciler.log
    [listed] = cluster.queuety.list_workflows()
    assert dispatched <= listed.created_at < listed.finished_at <= datetime.now(UTC)
