"""`doctor` and `watch`, on the ready-made app with real servers and a worker."""

import json

import pytest

from tests.cli import flows
from tests.cli.conftest import Terminal, run_program
from tests.support import ledger
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def site(make_module_cluster):
    cluster = make_module_cluster(imports=[flows.__name__], reconcile_seconds=1)
    cluster.start_worker(pool="threads", concurrency=4)
    return cluster


def problems(env, *options):
    findings = json.loads(run_program("doctor", "--json", *options, env=env, code=1).stdout)
    return {each["check"]: each for each in findings if each["status"] == "failed"}


def test_watch_follows_a_fan_out_to_its_end(site):
    builder = site.queuety.workflow("album").for_each("photos", flows.resize).then(flows.ship)
    number = builder.dispatch({"photos": ["a", "b", "held"]})
    with Terminal("watch", number, env=site.environment()) as terminal:
        terminal.wait_for("2 of 3 done")
        assert "━" * 20 in terminal.text
        ledger.open_gate()
        assert terminal.finish() == 0
        assert "completed" in terminal.text


def test_doctor_passes_until_a_queue_or_a_handler_is_missing(site):
    wait_until(lambda: site.queuety.health().reconciler_age is not None)
    assert "The queue celery has 1 worker" in run_program("doctor", env=site.environment()).stdout

    site.queuety.workflow("lost").then(flows.ship, queue="gpu").dispatch()
    unknown = site.queuety.workflow("new").then("shop.not_deployed").dispatch()
    wait_until(lambda: site.queuety.workflow_status(unknown).wait_type == "handler")
    found = problems(site.environment(), "--max-wait", "0s")
    assert found.keys() == {"backlog", "consumers", "handlers"}
    assert "--queues=gpu" in found["consumers"]["fix"]
    assert "shop.not_deployed" in found["handlers"]["message"]


def test_doctor_names_what_is_down_and_no_password(cluster):
    cluster.redis.stop()
    broker = {"broker_url": cluster.redis.url.replace("://", "://:s3cret@")}
    found = problems(cluster.environment(celery=broker))
    assert found.keys() == {"reconciler", "broker"}

    cluster.queuety.workflow("w").then(flows.ship).dispatch()  # Unused tables would simply be migrated.
    cluster.sql("UPDATE queuety_version SET version_num = '0001'")
    assert "queuety migrate" in problems(cluster.environment())["schema"]["message"]

    stranger = f"mysql://stranger:s3cret@127.0.0.1:{cluster.mysql.port}/{cluster.database}"
    refused = problems(cluster.environment(database_url=stranger))
    assert "refused" in refused["database"]["message"]
    assert "s3cret" not in str([found, refused])
