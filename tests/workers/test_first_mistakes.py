"""The mistakes of a first day each get an error that names the cause and the fix."""

import subprocess
import sys

import pytest

from queuety_celery import (
    ConfigurationError,
    DatabaseUnavailable,
    DefinitionError,
    Queuety,
    QueuetyError,
    UnstorableValue,
    WorkflowFailed,
    step,
)
from tests.support.servers import free_port
from tests.support.waiting import wait_until


@step
def load_order(state):
    return {"order": {"tags": iter(["gift"])}}


def forgot_the_decorator(state):
    pass


def test_an_unstorable_value(module_cluster):
    workflow = module_cluster.queuety.workflow("w").then(load_order)
    path_cause_and_fix = r"(?s)(?=.*order.*tags)(?=.*\blist_iterator\b)(?=.*(?i:convert|register))"

    with pytest.raises(UnstorableValue, match=path_cause_and_fix):
        workflow.dispatch({"order": {"tags": iter(["gift"])}})
    with pytest.raises(WorkflowFailed, match=path_cause_and_fix):
        module_cluster.results([workflow.dispatch()])


def test_an_unregistered_function(module_cluster):
    with pytest.raises(DefinitionError, match=r"forgot_the_decorator.*@step"):
        module_cluster.queuety.workflow("w").then(forgot_the_decorator)


def test_a_missing_database_url(cluster):
    with pytest.raises(ConfigurationError, match="QUEUETY_DATABASE_URL"):
        Queuety(cluster.app).workflow("w").then(load_order).dispatch()

    del cluster.settings["database_url"]
    worker = cluster.start_worker(wait=False)
    wait_until(lambda: "QUEUETY_DATABASE_URL" in worker.log, "the worker to say what is missing")


def test_an_unreachable_database(make_cluster):
    address = f"127.0.0.1:{free_port()}"
    cluster = make_cluster(database_url=f"mysql://shop:hunter2@{address}/flows")
    worker = cluster.start_worker(wait=False)

    with pytest.raises(DatabaseUnavailable, match=rf"(?s){address}.*database_url") as raised:
        cluster.queuety.workflow("w").then(load_order).dispatch()
    wait_until(lambda: address in worker.log, "the worker to say what it cannot reach")
    assert "hunter2" not in str(raised.value) + worker.log


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [("root@", "root:hunter2@", "Access denied"), ("/db_", "/no_", "Unknown database")],
)
def test_a_wrong_password_or_database_name(cluster, right, wrong, cause):
    cluster.settings["database_url"] = cluster.settings["database_url"].replace(right, wrong)

    with pytest.raises(QueuetyError, match=rf"(?s)(?=.*{cause})(?=.*database_url)") as raised:
        cluster.queuety.list_workflows()
    assert "hunter2" not in str(raised.value)


def start_ready_made_app(folder):
    command = [sys.executable, "-m", "celery", "-A", "queuety_celery", "report"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def test_the_ready_made_app_without_any_configuration(tmp_path):
    attempt = start_ready_made_app(tmp_path)

    assert attempt.returncode != 0
    assert "celeryconfig.py" in attempt.stderr
    assert "CELERY_BROKER_URL" in attempt.stderr


def test_a_broken_import_in_celeryconfig_is_not_swallowed(tmp_path):
    (tmp_path / "celeryconfig.py").write_text("import missing_dependency")
    attempt = start_ready_made_app(tmp_path)

    assert attempt.returncode != 0
    assert "missing_dependency" in attempt.stderr
