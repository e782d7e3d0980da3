"""Settings, and what `Queuety(app)` does to an app."""

import contextlib
import subprocess
import sys

import pytest
from celery import Celery

from queuety_celery import ConfigurationError, Queuety, step


@step
def work(state):
    return {"done": True}


@pytest.fixture
def app():
    with Celery(set_as_current=False, broker="memory://") as app:
        yield app


def database_files_made_by(queuety, folder):
    queuety.list_workflows()
    queuety.close()
    return [path.stem for path in folder.glob("*.db")]


@pytest.mark.parametrize("winner", ["keyword", "environment", "celery"])
def test_the_keyword_wins_then_the_environment_then_celery(app, tmp_path, monkeypatch, winner):
    app.conf.queuety_database_url = f"sqlite:///{tmp_path}/celery.db"
    if winner != "celery":
        monkeypatch.setenv("QUEUETY_DATABASE_URL", f"sqlite:///{tmp_path}/environment.db")
    keywords = {"database_url": f"sqlite:///{tmp_path}/keyword.db"} if winner == "keyword" else {}

    assert database_files_made_by(Queuety(app, **keywords), tmp_path) == [winner]


def test_settings_are_found_under_djangos_namespace(app, tmp_path):
    class DjangoSettings:
        CELERY_QUEUETY_DATABASE_URL = f"sqlite:///{tmp_path}/django.db"

    app.config_from_object(DjangoSettings, namespace="CELERY")

    assert database_files_made_by(Queuety(app), tmp_path) == ["django"]


def test_nothing_is_read_or_opened_until_first_use(app, tmp_path):
    queuety = Queuety(app)
    queuety.workflow("w").then(work)
    assert not app.configured

    app.conf.queuety_database_url = f"sqlite:///{tmp_path}/late.db"
    assert database_files_made_by(queuety, tmp_path) == ["late"]


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("lease_seconds", 0),
        ("lease_seconds", "soon"),
        ("reconcile_seconds", -1),
        ("burst_seconds", -1),
        ("max_state_bytes", 0),
        ("table_prefix", "x; DROP TABLE y"),
        ("lease_secs", 10),
        ("database_url", "not a url"),
        ("database_url", "oracle://127.0.0.1/flows"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, setting, value):
    with pytest.raises(ConfigurationError, match=setting):
        Queuety(**{"database_url": f"sqlite:///{tmp_path}/flows.db", setting: value}).list_workflows()


def test_an_app_gains_our_tasks_and_beat_entry_and_keeps_the_rest(app):
    def settings_of(app):
        return {key: value for key, value in app.conf.items() if key != "beat_schedule"}

    untouched = Celery(set_as_current=False, broker="memory://")
    for each in (app, untouched):
        each.conf.beat_schedule = {"own": {"task": "own", "schedule": 60}}

    Queuety(app)

    assert {"queuety.run", "queuety.reconcile"} <= set(app.tasks)
    assert {entry["task"] for entry in app.conf.beat_schedule.values()} == {"own", "queuety.reconcile"}
    assert settings_of(app) == settings_of(untouched)
    assert not [name for name in untouched.tasks if name.startswith("queuety")]


def test_an_eager_app_runs_the_workflow_at_dispatch(app, make_queuety):
    app.conf.task_always_eager = True
    queuety = make_queuety(app)

    assert queuety.result(queuety.workflow("w").then(work).then(work).dispatch(), timeout=0) == {"done": True}


def test_importing_the_package_builds_no_celery_app():
    check = "import queuety_celery, celery._state as state; print(len(state._get_active_apps()))"

    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "0\n"


def test_unknown_users_and_a_locked_account_are_told_that_they_were_refused(mysql):
    """What MySQL answers an unknown user depends on the name."""
    database = mysql.create_database()
    mysql.execute("CREATE USER locked@'%' IDENTIFIED BY 's3cret' ACCOUNT LOCK")
    for user in [*(f"stranger{number}" for number in range(20)), "locked"]:
        url = f"mysql://{user}:s3cret@127.0.0.1:{mysql.port}/{database}"
        with (
            contextlib.closing(Queuety(database_url=url)) as queuety,
            pytest.raises(ConfigurationError, match="refused"),
        ):
            queuety.list_workflows()
