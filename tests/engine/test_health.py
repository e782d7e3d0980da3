"""Counts, health, migration and the log."""

import logging
from contextlib import closing

import pytest
import sqlalchemy

from queuety_celery import InvalidArgument, Queuety
from tests.engine.history_steps import broken, count, flaky


def test_counts_by_status_and_name(queuety, run):
    run(queuety.workflow("a").then(broken))
    queuety.workflow("b").then(count).dispatch_many([{}, {}])

    assert {status: n for status, n in queuety.count_workflows().items() if n} == {"running": 2, "failed": 1}
    assert sum(queuety.count_workflows(name="a").values()) == 1
    assert queuety.count_workflows(status="running", name="b") == {"running": 2}
    with pytest.raises(InvalidArgument, match="status"):
        queuety.count_workflows(status="")


def test_the_backlog_counts_due_jobs_by_queue(queuety, run):
    run(queuety.workflow("later").delay(3600))
    builder = queuety.workflow("w")
    for priority in ("low", "high"):
        builder.then(count, queue="llm", priority=priority).dispatch()

    health = queuety.health()

    [backlog] = [each for each in health.backlogs if each.due]
    assert (backlog.queue, backlog.due) == ("llm", 2)
    assert 0 < backlog.oldest_seconds < 60
    assert (health.reconciler_age, health.unknown_handlers) == (None, [])
    assert health.server["version"]


def test_failed_cleanups_are_listed(queuety, run):
    saga = queuety.workflow("w").then(count).compensate_with(broken)
    run(queuety.workflow("w").then(broken))
    failed = run(saga.then(broken).compensate_on_failure()).workflow_id
    cancelled = run(saga.wait_for_approval()).workflow_id
    queuety.cancel_workflow(cancelled)
    queuety.run_until_idle()

    assert queuety.health().failed_cleanups == [cancelled, failed]
    queuety.retry_workflow(failed)
    assert queuety.health().failed_cleanups == [cancelled]


def test_an_unknown_handler_is_named(queuety, run):
    run(queuety.workflow("w").then("shop.steps.missing"))
    assert queuety.health().unknown_handlers == ["shop.steps.missing"]


def test_migrate_creates_the_tables_and_can_be_repeated(empty_database_url):
    with closing(Queuety(database_url=empty_database_url)) as queuety:
        queuety.migrate()
        engine = sqlalchemy.create_engine(empty_database_url.replace("mysql:", "mysql+pymysql:"))
        assert sqlalchemy.inspect(engine).has_table("queuety_workflows")
        engine.dispose()
        workflow_id = queuety.workflow("w").then(count).dispatch()
        queuety.migrate()
        assert queuety.workflow_status(workflow_id).status == "running"


def test_each_attempt_logs_one_line_that_users_text_cannot_break(queuety, run, caplog):
    queuety.migrate()
    hostile = "\x1b[2J\r\nWorkflow 1\x9b\u2028\u202e%s"
    caplog.clear()
    with caplog.at_level(logging.INFO, "queuety_celery"):
        status = run(queuety.workflow("w" + hostile).then(flaky, "pay" + hostile), {"message": hostile})

    failed, succeeded = (record.getMessage() for record in caplog.records if record.name == "queuety_celery")
    assert "attempt 1 failed with 'ValueError: " in failed
    assert failed.endswith("retrying in 0 s")
    assert "attempt 2 succeeded" in succeeded
    for line in (failed, succeeded):
        assert line.startswith(f"Workflow {status.workflow_id}, 'w")
        assert ".pay" in line
        assert line.isprintable()
