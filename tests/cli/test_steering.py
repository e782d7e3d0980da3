import json
import re

import pytest
from kombu.utils.json import register_type

from tests.cli.conftest import Terminal
from tests.cli.flows import charge, checkout, fetch


def test_data_comes_from_an_argument_a_windows_file_or_standard_input(cli, queuety, tmp_path):
    text = '{\r\n"city": "Zürich"\r\n}\r\n'
    (file := tmp_path / "order.json").write_bytes(text.encode("utf-16"))
    for data in (text, f"@{file}", "-"):
        number = cli("dispatch", "checkout", data, stdin=text.encode("utf-8-sig")).stdout.strip()
        assert queuety.workflow_status(number).state == {"city": "Zürich"}


def test_signals_and_answers_reach_their_waits(cli, queuety, run):
    builder = queuety.workflow("ask").wait_for_signal("paid").wait_for_approval()
    number = run(builder.wait_for_input().wait_for_decision()).workflow_id
    for command, *data in (("signal", "paid", "1"), ("approve", "2"), ("input", "3"), ("reject", "4")):
        question = queuety.workflow_status(number).question
        cli(command, number, *data, *(["--question", question] if question else []))
        queuety.run_until_idle()
    decision = {"outcome": "rejected", "signal": "rejected", "data": 4}
    assert queuety.result(number, timeout=0) == {"paid": 1, "approval": 2, "input": 3, "decision": decision}


def test_the_suggested_answer_names_its_question_and_so_cannot_answer_the_next(cli, queuety, run):
    first = run(queuety.workflow("ask").wait_for_approval("a").wait_for_approval("b"))
    number = first.workflow_id
    suggested = re.search(r" (approve .*?) +#", cli("status", number).stdout)[1].split()
    assert suggested == ["approve", str(number), "--question", first.question]
    cli(*suggested)
    queuety.run_until_idle()

    assert "already approved at" in cli(*suggested, code=4).stderr
    refusal = cli("approve", number, code=4).stderr
    assert "--question" in refusal
    assert queuety.workflow_status(number).question in refusal


def test_pause_resume_and_cancel(cli, queuety):
    number = checkout(queuety).dispatch()
    assert "no workflow 999999" in cli("pause", "999999", number, code=3).stderr
    assert queuety.workflow_status(number).status == "paused"
    for command, status in (("resume", "running"), ("cancel", "cancelled")):
        cli(command, number)
        assert queuety.workflow_status(number).status == status
    assert "is cancelled" in cli("retry", number, code=4).stderr
    assert json.loads(cli("watch", number, "--json", code=7).stdout)["status"] == "cancelled"


def test_a_call_that_changes_nothing_says_so(cli, queuety):
    number = checkout(queuety).dispatch()
    assert cli("retry", number).stdout.strip() == f"Workflow {number} is running already."


def test_a_workflow_is_cancelled_even_if_the_command_cannot_read_its_state(cli, queuety):
    register_type(complex, "tests.complex", str, complex)  # In this process alone.
    number = checkout(queuety).dispatch({"impedance": 1j})

    assert "Now: cancelled" in cli("cancel", number).stdout
    assert queuety.workflow_status(number).status == "cancelled"


def test_an_approved_workflow_is_not_said_to_wait_for_a_rejection(cli, queuety, run):
    number = run(queuety.workflow("ask").wait_for_approval()).workflow_id
    assert "waits for a worker" in cli("approve", number).stdout
    queuety.pause_workflow(number)
    shown = cli("status", number).stdout

    assert queuety.workflow_status(number).wait_details["remaining"] == []
    assert "a resume" in shown
    assert f"signal {number}" not in shown


def test_a_failed_compensation_is_shown_as_such_and_the_doctor_warns_of_it(cli, queuety, run):
    saga = queuety.workflow("saga").then(fetch).compensate_with(charge).then(charge).compensate_on_failure()
    number = run(saga, {"decline": "no"}).workflow_id

    assert "Undoing   fetch" in cli("status", number).stdout
    assert f"warning  cleanups    The cleanup of 1 workflow has failed: {number}" in cli("doctor").stdout


def test_a_fork_goes_on_with_other_data(cli, queuety, run):
    original = run(checkout(queuety), {"decline": "no funds"}).workflow_id
    fork = cli("fork", original, "fetch", '{"decline": null}').stdout.strip()
    queuety.run_until_idle()
    assert queuety.result(fork, timeout=0)["shipped"]


def test_a_bulk_retry_shows_the_count_and_asks(cli, queuety, run):
    ids = [run(checkout(queuety, name), {"decline": "no"}).workflow_id for name in ("a", "a", "b")]
    assert "Retry 2 failed workflows named a?" in cli("retry", "--name", "a", code=1).stderr
    assert queuety.count_workflows()["failed"] == 3
    assert cli("retry", "--name", "a", stdin=b"y\n").stdout.strip() == "Retried 2 of 2 workflows."
    assert [queuety.workflow_status(each).status for each in ids] == ["running", "running", "failed"]


def test_a_bulk_cancel_spares_what_changed_while_it_asked(env, queuety):
    counted, paused = checkout(queuety).dispatch(), checkout(queuety).dispatch()
    with Terminal("cancel", "--status", "running", env=env) as terminal:
        terminal.wait_for("Cancel 2 running workflows?")
        queuety.pause_workflow(paused)
        newer = checkout(queuety).dispatch()
        terminal.type("y\n")
        assert terminal.finish() == 0
    statuses = [queuety.workflow_status(each).status for each in (counted, paused, newer)]
    assert statuses == ["cancelled", "paused", "running"]


def test_purge_asks_first(cli, queuety, run):
    run(checkout(queuety))
    unfinished = checkout(queuety).dispatch()
    cli("purge", "--older-than", "0s", stdin=b"n\n", code=1)
    assert cli("purge", "--older-than", "0s", "--yes").stdout == "Purged 1 workflow.\n"
    assert [each.workflow_id for each in queuety.list_workflows()] == [unfinished]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["dispatch", "checkout", '{\n  "a": oops}'], 2, "line 2, column 8"),
        (["purge", "--older-than", "30", "--yes"], 2, "with a unit"),
        (["cancel", "--yes"], 2, "Give either ids"),
        (["-A", "nowhere", "list"], 5, "No module named 'nowhere'"),
    ],
)
def test_an_error_is_one_line(cli, words, code, message):
    done = cli(*words, code=code)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_a_celery_app_is_found_with_its_includes(cli, queuety, tmp_path):
    (tmp_path / "shop.py").write_text(
        "import celery, queuety_celery\n"
        "app = celery.Celery(broker='memory://', include=['orders'])\n"
        "queuety = queuety_celery.Queuety(app)\n"
    )
    (tmp_path / "orders.py").write_text(
        "from shop import queuety\nprint('noise')\nqueuety.register(queuety.workflow('order').then('pack'))\n"
    )
    number = int(cli("-A", "shop", "dispatch", "order", cwd=tmp_path).stdout)
    assert queuety.workflow_status(number).name == "order"


def test_a_broken_app_is_reported_by_line_without_its_password(cli, tmp_path):
    (tmp_path / "shop.py").write_text("\nraise ValueError('mysql://shop:s3cret@db/shop')")
    error = cli("-A", "shop", "list", cwd=tmp_path, code=5).stderr
    assert "shop.py, line 2" in error
    assert "s3cret" not in error


def test_migrate_creates_the_tables(cli, env, tmp_path):
    cli("migrate", env={**env, "QUEUETY_DATABASE_URL": f"sqlite:///{tmp_path}/new.db"})
    assert b"queuety_workflows" in b"".join(file.read_bytes() for file in tmp_path.iterdir())
