"""An app with a life of its own gains workflows from one line, and loses nothing."""

import contextlib
import runpy
import time

import pytest
from celery import Celery
from celery.beat import Scheduler
from celery.exceptions import SoftTimeLimitExceeded

from queuety_celery import ConfigurationError, Queuety, current_step, step
from tests.support import ledger
from tests.support.waiting import wait_until

SOFT_LIMIT = 0.5
APP = """
import time

from celery import Celery

from tests.support import ledger

app = Celery("shop", set_as_current=False)
app.config_from_object({settings!r}, namespace={namespace!r})

@app.task(shared=False, name="shop.describe", bind=True)
def describe(self, value):
    return value, self.request.delivery_info["routing_key"], self.acks_late

@app.task(shared=False, name="shop.dawdle")
def dawdle():
    time.sleep(60)

@app.task(shared=False, name="shop.nightly", ignore_result=True)
def nightly():
    ledger.note("nightly")
"""
THE_LINE = "from queuety_celery import Queuety; queuety = Queuety(app)\n"


@step
def outlast_the_apps_limits(state):
    time.sleep(2.5 * SOFT_LIMIT)
    return {"attempt": current_step().attempt}


@step
def greet(state):
    return {"greeting": "Hello"}


def write_app(cluster, name, namespace, last_line):
    settings = {
        **cluster.config,
        "result_backend": f"{cluster.redis.url}/1",
        "task_default_queue": "shop",
        "task_routes": {"shop.describe": {"queue": "catalogue"}},
        "beat_schedule": {"nightly": {"task": "shop.nightly", "schedule": 0.5}},
        "task_acks_late": True,
        "task_track_started": True,
        "task_soft_time_limit": SOFT_LIMIT,
        "task_time_limit": 2 * SOFT_LIMIT,
        "task_serializer": "pickle",
        "result_serializer": "pickle",
        "accept_content": ["pickle"],
        **{f"queuety_{name}": value for name, value in cluster.settings.items()},
    }
    if namespace:
        settings = {f"{namespace}_{name.upper()}": value for name, value in settings.items()}
    path = cluster.directory / f"{name}.py"
    path.write_text(APP.format(settings=settings, namespace=namespace) + last_line)
    return runpy.run_path(path)


def settings_of(app):
    app.finalize()
    return {name: app.conf[name] for name in app.conf if "beat_schedule" not in name.lower()}


@pytest.mark.parametrize("namespace", [None, "CELERY"])
def test_the_line_adds_a_beat_entry_and_changes_no_setting(cluster, namespace):
    before = write_app(cluster, "before", namespace, "")["app"]
    after = write_app(cluster, "after", namespace, THE_LINE)["app"]

    assert settings_of(after) == settings_of(before)
    assert set(after.conf.beat_schedule) == {"nightly", "queuety.reconcile"}
    assert after.conf.beat_schedule["nightly"] == before.conf.beat_schedule["nightly"]
    assert all(name.startswith("queuety.") for name in set(after.tasks) ^ set(before.tasks))


def test_workflows_run_beside_the_apps_own_tasks(cluster):
    shop = write_app(cluster, "shop", "CELERY", THE_LINE)
    cluster.settings.clear()  # The app's own settings are the only ones.
    worker = cluster.start_worker(app="shop", queues=["shop", "catalogue"], concurrency=3, wait=False)
    cluster.start_beat(app="shop")

    with shop["app"], contextlib.closing(shop["queuety"]) as queuety, cluster.redis.client(1) as backend:
        workflow_id = queuety.workflow("w").then(outlast_the_apps_limits).then(greet).dispatch()
        described, dawdled = shop["describe"].delay({1j}), shop["dawdle"].delay()

        assert queuety.result(workflow_id, timeout=30) == {"attempt": 1, "greeting": "Hello"}
        assert described.get(30) == ({1j}, "catalogue", True)
        with pytest.raises(SoftTimeLimitExceeded):
            dawdled.get(30)
        ledger.wait_for("nightly")
        wait_until(lambda: queuety.health().reconciled_by_beat, "beat's tick to reach the worker")
        assert {key.decode() for key in backend.scan_iter()} == {
            f"celery-task-meta-{result.id}" for result in (described, dawdled)
        }
    assert "setup plugin" not in worker.log


def test_a_hint_never_touches_the_result_backend(cluster):
    shop = write_app(cluster, "shop", None, THE_LINE)
    with shop["app"], contextlib.closing(shop["queuety"]) as queuety, cluster.redis.client() as redis:
        pending = shop["describe"].delay(1)  # From here on the backend has a subscription.

        queuety.workflow("w").then(greet).dispatch()

        assert "cmdstat_unsubscribe" not in redis.info("commandstats")
        del pending  # It unsubscribes, so Redis must still be there.


@pytest.mark.parametrize("finalized", [False, True])
def test_a_configured_app_has_no_setting_read_until_it_is_needed(finalized):
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.queuety_reconcile_seconds = "not yet known"
    assert app.conf.broker_url and app.configured
    if finalized:
        app.finalize()

    queuety = Queuety(app)

    with pytest.raises(ConfigurationError, match="reconcile_seconds"):
        queuety.list_workflows()
    app.conf.queuety_reconcile_seconds = 7
    assert Scheduler(app).schedule["queuety.reconcile"].schedule.seconds == 7
