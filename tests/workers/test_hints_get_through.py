"""Where a plain task gets through, a hint does. No broker holds up a dispatch, and `doctor` knows which."""

import json
import os
import subprocess
import sys
import threading
import time

import pytest
from celery import Celery
from click.testing import CliRunner
from kombu import Exchange, Queue

from queuety_celery import cli, step
from tests.support import ledger
from tests.support.brokers import SlowProxy, queued, silent_port
from tests.support.cluster import ROOT
from tests.support.servers import HOST, RedisServer, free_port
from tests.support.waiting import wait_until

RUN = "queuety.run"
PROMPT = 1.0
SCRIPT = """
import multiprocessing, os, sys
from celery import Celery
from queuety_celery import Queuety

def dispatch():
    Queuety(Celery(broker=sys.argv[1]), database_url=sys.argv[2]).workflow("w").then("shop.ship").dispatch()
"""
examined = None  # What `doctor` is pointed at.


@step
def ship(state):
    ledger.record()


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture(scope="module")
def _redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis(_redis):
    _redis.flushall()
    return _redis


@pytest.fixture
def slow(redis):
    with SlowProxy(redis.port) as proxy:
        yield proxy


@pytest.fixture
def connect(make_queuety, redis):
    def connect(broker_url=redis.url, **config):
        app = Celery(set_as_current=False)
        app.conf.update(broker_url=broker_url, **config)
        queuety = make_queuety(app)
        queuety.migrate()
        return queuety

    return connect


@pytest.fixture
def doctor(monkeypatch):
    def doctor(queuety):
        monkeypatch.setattr(sys.modules[__name__], "examined", queuety)
        words = ["-A", f"{__name__}:examined", "doctor", "--json", "--reply-timeout", "0.05s"]
        findings = json.loads(CliRunner().invoke(cli.queuety, words, catch_exceptions=False).stdout)
        return {each["check"]: each for each in findings}

    return doctor


def dispatch(queuety, **options):
    began = time.monotonic()
    workflow_id = queuety.workflow("w").then(ship, **options).dispatch()
    assert time.monotonic() - began < PROMPT
    return workflow_id


def at(port):
    return f"redis://{HOST}:{port}"


@pytest.mark.parametrize("strategy", ["round-robin", "shuffle"])
def test_a_hint_fails_over_from_a_dead_broker(connect, redis, strategy):
    dispatch(connect([at(free_port()), redis.url], broker_failover_strategy=strategy))
    wait_until(lambda: queued(redis, RUN), "the hint", timeout=5)


def test_a_hint_fails_over_from_a_silent_broker_and_doctor_agrees(connect, redis, doctor):
    with silent_port() as port:
        options = {"broker_transport_options": {"socket_timeout": 0.2}}
        dispatch(queuety := connect(f"{at(port)};{redis.url}", **options))
        wait_until(lambda: queued(redis, RUN), "the hint", timeout=5)
        findings = doctor(queuety)
    assert findings["broker"]["status"] == "ok"
    assert "--queues=celery" in findings["consumers"]["fix"]


def test_a_script_gets_its_hint_to_a_broker_that_answers_in_350_ms(redis, slow, database_url):
    slow.delay = 0.35
    run_script("dispatch()", at(slow.port), database_url)
    assert len(queued(redis, RUN)) == 1


def test_a_process_that_runs_no_exit_handler_gets_its_hint_out(redis, slow, database_url):
    slow.delay = 0.05
    last_lines = f"""
child = multiprocessing.get_context("fork").Process(target=dispatch)
child.start()
child.join()
sys.argv[1] = {redis.url!r}
dispatch()
os._exit(0)
"""
    run_script(last_lines, at(slow.port), database_url)
    assert len(queued(redis, RUN)) == 2


def run_script(last_lines, *arguments):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", SCRIPT + last_lines, *arguments], env=env, check=True, timeout=30)


def test_hints_outlast_a_connection_that_was_closed_and_a_restart(connect):
    with RedisServer() as redis:
        dispatch(queuety := connect(redis.url))
        redis.stop()
        dispatch(queuety, queue="meanwhile")
        redis.start()
        wait_until(lambda: queued(redis, RUN, "meanwhile"), "the hint", timeout=5)


@pytest.mark.parametrize("transport", ["redis", "amqp", "sentinel", "sqs"])
def test_a_silent_broker_holds_up_no_dispatch(connect, monkeypatch, transport):
    with silent_port() as port:
        url, options = f"{transport}://{HOST}:{port}", {}
        if transport == "sentinel":
            options = {"master_name": "main", "sentinel_kwargs": {"password": "secret"}}
        if transport == "sqs":
            pytest.importorskip("kombu.transport.SQS")
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            url, options = f"sqs://dummy:dummy@{HOST}:{port}", {"region": "us-east-1", "is_secure": False}
        queuety, threads = connect(url, broker_transport_options=options), threading.active_count()
        began = time.monotonic()
        for number in range(30):
            dispatch(queuety, queue=f"queue{number}")
        assert time.monotonic() - began < 5  # Only the first waits for it.
        assert threading.active_count() - threads <= 10
        monkeypatch.setattr("queuety_celery.broker.outbox._EXIT_WAIT_SECONDS", 0)
        queuety.close()


def test_the_hints_that_wait_for_a_broker_are_bounded_and_the_newest_stay(connect, monkeypatch, caplog):
    monkeypatch.setattr("queuety_celery.broker.outbox._CAPACITY", 5)
    with RedisServer() as redis:
        redis.stop()
        queuety = connect(redis.url)
        for number in range(40):
            dispatch(queuety, queue=f"queue{number}")
        redis.start()
        wait_until(lambda: queued(redis, RUN, "queue39"), "the newest hint")
        queuety.close()
        assert sum(len(queued(redis, RUN, f"queue{number}")) for number in range(40)) <= 5 + 10  # In threads.
    assert caplog.text.count("A hint was not sent") == 1


def test_a_transport_that_refuses_unknown_options_gets_hints(connect, tmp_path):
    dispatch(queuety := connect(f"sqla+sqlite:///{tmp_path}/broker.db"))
    queuety.close()
    with queuety.app.connection_for_read() as connection:
        assert connection.default_channel.basic_get("celery").headers["task"] == RUN


@pytest.mark.parametrize(
    ("kind", "route"),
    [
        ("topic", {"queue": "flows", "routing_key": "flows.run"}),
        ("direct", {"queue": "flows", "exchange": "shop", "routing_key": "flows.run"}),
        ("direct", {"exchange": "shop", "routing_key": "flows.run"}),
    ],
)
def test_a_steps_queue_wins_over_the_routing_key_of_a_route(connect, redis, doctor, kind, route):
    queues = [Queue(name, Exchange("shop", kind), f"{name}.run") for name in ("celery", "flows", "gpu")]
    queuety = connect(task_queues=queues, task_routes={"queuety.*": route})
    with queuety.app.connection_for_read() as connection:  # As its worker would.
        queues[1](connection.default_channel).declare()

    dispatch(queuety)
    assert "--queues=flows" in doctor(queuety)["consumers"]["fix"]
    dispatch(queuety, queue="gpu")

    assert [len(queued(redis, RUN, queue)) for queue in ("celery", "flows", "gpu")] == [0, 1, 1]


@pytest.mark.parametrize("fault", ["misspelt", "refused by the broker"])
def test_one_bad_queue_costs_the_others_no_hint_or_marker(connect, redis, doctor, caplog, fault):
    names = ["celery", "a", "z", *(["bad"] if fault != "misspelt" else [])]
    queuety = connect(task_create_missing_queues=False, task_queues=[Queue(name) for name in names])
    with redis.client() as client:
        client.set("bad", "not a list")
    for queue in ("bad", "a", "z"):
        dispatch(queuety, queue=queue)

    queuety._engine.database.dialect.offset += 10_000_000
    queuety.app.tasks["queuety.reconcile"].run()

    for queue in ("a", "z"):
        assert [len(queued(redis, task, queue)) for task in (RUN, "queuety.marker")] == [1, 1]
    assert ("'bad' missing from task_queues" if fault == "misspelt" else "WRONGTYPE") in caplog.text
    finding = doctor(queuety)["routes" if fault == "misspelt" else "broker"]
    assert (finding["status"], "the queue bad" in finding["message"]) == ("failed", True)


def test_doctor_fails_if_the_broker_answers_and_takes_no_hint(connect, redis, doctor):
    with redis.client() as client:
        client.execute_command("ACL SETUSER shop on >s3cret ~* &* +@all -lpush")
        client.lpush("celery", "a task of the app's")
    queuety = connect(redis.url.replace("://", "://shop:s3cret@"), worker_enable_remote_control=False)

    finding = doctor(queuety)["broker"]

    assert finding["status"] == "failed"
    assert "lpush" in finding["message"] and "s3cret" not in finding["message"]


def test_doctors_probes_do_not_pile_up_where_no_worker_is(connect, redis, doctor):
    queuety = connect()
    assert [doctor(queuety)["broker"]["status"] for _ in range(3)] == ["ok"] * 3
    assert len(queued(redis, RUN)) == 1


def test_a_url_that_cannot_be_parsed_shows_no_password(connect, doctor, caplog):
    dispatch(queuety := connect([at(free_port()), f"redis://:s3c/ret@{HOST}"]))
    assert "Percent-encode" in caplog.text and "s3c" not in caplog.text
    assert "Percent-encode" in doctor(queuety)["broker"]["message"]


def make_passes(queuety, count):
    for _ in range(count):
        queuety._engine.database.dialect.offset += 5_000_000
        queuety.app.tasks["queuety.reconcile"].run()


def test_markers_do_not_pile_up_and_a_lost_one_is_replaced(connect, redis):
    dispatch(queuety := connect())
    make_passes(queuety, 60)
    assert 1 <= len(queued(redis, "queuety.marker")) <= 5

    redis.flushall()
    make_passes(queuety, 1)
    assert len(queued(redis, "queuety.marker")) == 1

    redis.flushall()
    queuety.app.send_task("shop.other")  # It is never seen empty again.
    make_passes(queuety, 60)
    assert len(queued(redis, "queuety.marker")) == 1


def test_markers_do_not_pile_up_on_a_queue_that_stays_slow(connect, redis):
    queuety, lag, most = connect(), 20, 0
    arrivals = {}
    with queuety.app.connection_for_read() as connection:
        for number in range(5 * lag):
            queuety.app.send_task("shop.other")
            dispatch(queuety)
            make_passes(queuety, 1)
            with redis.client() as client:
                arrivals[number + lag] = client.llen("celery") - sum(arrivals.values())
            most = max(most, len(queued(redis, "queuety.marker")))
            for _ in range(arrivals.pop(number, 0)):
                message = connection.default_channel.basic_get("celery", no_ack=True)
                if message.headers["task"] != "shop.other":
                    queuety.app.tasks[message.headers["task"]].run(**message.payload[1])
    assert ledger.count() > lag
    assert 1 <= most <= 8


def test_beats_ticks_do_not_pile_up(connect, redis):
    tick = connect().app.tasks["queuety.reconcile"]
    for _ in range(20):
        tick.apply_async()
    assert len(queued(redis, "queuety.reconcile")) == 1


def test_a_marker_has_the_priority_of_hints_whichever_task_sends_it(connect, redis):
    queuety = connect(task_inherit_parent_priority=True, task_routes={"queuety.reconcile": {"priority": 3}})

    @queuety.app.task(shared=False)
    def parent(work):
        work()

    parent.apply([lambda: dispatch(queuety)], priority=9)
    parent.apply([lambda: make_passes(queuety, 1)], priority=3)

    [hint], [marker] = queued(redis, RUN), queued(redis, "queuety.marker")
    assert hint["properties"]["priority"] == marker["properties"]["priority"]


def test_children_that_make_one_attempt_each_get_their_hints_to_a_slow_failover_broker(make_cluster):
    cluster = make_cluster(reconcile_seconds=300)
    with SlowProxy(cluster.redis.port) as slow:
        slow.delay = 0.05
        for _ in range(50):  # Were each to use up a child, they would take a minute.
            cluster.app.send_task("queuety.marker", kwargs={"queue": "", "sent_at": 0})
        urls = {"broker_write_url": [at(free_port()), at(slow.port)]}
        cluster.start_worker("--max-tasks-per-child=1", celery=urls, wait=False)

        workflow_id = cluster.queuety.workflow("w").then(ship, name="a").then(ship, name="b").dispatch()

        cluster.queuety.result(workflow_id, timeout=20)
    assert len({entry.pid for entry in ledger.entries()}) == 2
