import json
import re
import subprocess
import sys

import click
import pytest

from queuety_celery.cli import queuety as program
from tests.cli import flows
from tests.cli.conftest import Terminal
from tests.cli.flows import HOSTILE, checkout

COMMANDS = {
    *("migrate", "doctor", "list", "status", "watch", "timeline", "graph", "dispatch", "signal", "approve"),
    *("reject", "input", "pause", "resume", "retry", "cancel", "fork", "export", "purge"),
}


@pytest.mark.parametrize("name", sorted(COMMANDS))
def test_each_command_has_an_example(name):
    command = program.commands[name]
    assert re.search(rf"Example:\n +queuety (-A shop )?{name}\b", command.get_help(click.Context(command)))


def test_help_needs_no_app(cli):
    assert "queuety status 42" in cli("-A", "nowhere", "status", "--help").stdout
    listing = subprocess.check_output([sys.executable, "-m", "queuety_celery.cli"], text=True)
    assert set(re.findall(r"^  (\w+)", listing.partition("Commands:")[2], re.MULTILINE)) == COMMANDS


def test_a_failure_is_explained_with_the_command_that_mends_it(cli, queuety, run):
    number = run(checkout(queuety), {"decline": "no funds"}).workflow_id
    shown = cli("-A", "tests.cli.flows:queuety", "status", number).stdout
    assert re.search(r"fetch +done.*\n +charge +failed.*\n +ship +pending", shown)
    assert "PermanentError: no funds" in shown
    assert f"queuety -A tests.cli.flows:queuety retry {number}" in shown
    assert shown.isascii() and "\x1b" not in shown
    assert json.loads(cli("status", number, "--json").stdout)["error"]["step"] == "charge"
    assert json.loads(cli("status", number, "--state-at", "fetch").stdout)["total"] == 1999


def test_a_wait_shows_the_signal_that_would_end_it(cli, queuety, run):
    builder = queuety.workflow("order").wait_for_signal("paid", correlation_key="order")
    for _ in range(200):
        builder = builder.then(flows.ship)
    number = run(builder, {"order": 7}).workflow_id
    shown = cli("status", number).stdout
    assert f"""queuety -A tests.cli.flows signal {number} paid '{{"order": 7}}'""" in shown
    assert "later steps" in shown
    assert len(shown.splitlines()) <= 40


def test_a_step_between_attempts_shows_its_last_error(cli, queuety, run):
    number = run(queuety.workflow("pay").then(flows.flaky)).workflow_id
    shown = cli("watch", number, "--timeout", "0s", code=8).stdout
    assert "its next attempt" in shown
    assert "ConnectionError: the bank is away" in shown


def test_listings_have_a_row_a_line_or_json(cli, queuety, run):
    failed = run(checkout(queuety), {"decline": "no funds"}).workflow_id
    completed = run(checkout(queuety)).workflow_id
    rows = [row.split("\t")[:3] for row in cli("list").stdout.splitlines()[1:]]
    assert rows == [[str(completed), "checkout", "completed"], [str(failed), "checkout", "failed"]]
    listed = json.loads(cli("list", "--status", "failed", "--json").stdout)
    assert [each["workflow_id"] for each in listed] == [failed]
    events = [each["event"] for each in json.loads(cli("timeline", failed, "--json").stdout)]
    assert events == [each.event for each in queuety.workflow_timeline(failed)]
    assert json.loads(cli("export", failed).stdout) == queuety.export_workflow(failed)


def test_graph_draws_jumps_compensations_and_children(cli):
    chart = cli("graph", "review").stdout
    assert chart.startswith("flowchart TD\n")
    for part in ('s1 -->|"timeout"| s0', 's0 -.->|"undo"| s0_undo["ship"]', 'subgraph s2c0s ["checkout"]'):
        assert part in chart


@pytest.fixture
def hostile(queuety, run):
    name = HOSTILE.strip()
    builder = queuety.workflow(name).then(flows.Draft).then(flows.charge, name=name)
    return run(builder, {"decline": HOSTILE, "text": HOSTILE}).workflow_id


@pytest.mark.parametrize("command", ["list", "status {} --full", "timeline {}", "watch {}"])
def test_a_terminal_shows_escapes_and_markup_as_text(env, hostile, command):
    with Terminal(*command.format(hostile).split(), env=env) as terminal:
        assert terminal.finish() == (6 if command.startswith("watch") else 0)
        shown = terminal.text
    assert r"\x1b[2J\x1b]0;title\x07[bold" in shown
    assert ":bomb:" in shown
    assert not re.search("\x1b\\[2J|\x1b]|[\x07\u202e\x9b]", shown)


def test_json_mermaid_and_errors_hold_no_controls(cli, hostile):
    as_json = cli("status", hostile, "--json").stdout
    assert json.loads(as_json)["state"]["text"] == HOSTILE
    chart = cli("graph", hostile).stdout
    assert "class s1 failed" in chart
    assert "#34;#60;b#62;" in chart
    for text in (as_json, chart, cli("dispatch", "checkout", f"@{HOSTILE}", code=2).stderr):
        assert not re.search("[\x1b\x07\u202e\x9b]", text)
