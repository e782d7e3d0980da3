"""The scripts in examples/ tell the same story on their own and on real workers."""

import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy

from examples import order_saga, publishing, research_planner

STORIES = {
    "examples.order_saga": [
        "Order 1: completed",
        "  reserved a kettle",
        "  charged 45 EUR",
        "  shipped to NL",
        "Order 2: failed",
        "  reserved a kettle",
        "  charged 45 EUR",
        "  refunded 45 EUR",
        "  released a kettle",
        "  told the customer: No carrier delivers to AQ",
    ],
    "examples.research_planner": [
        "2 of 3 agents reported",
        "Draft 1: Heat pumps work at -25 C. Sales have doubled.",
        "The reviewer rejects it",
        "Draft 2: Heat pumps work at -25 C. Sales have doubled. Grants cover a third.",
        "The reviewer approves it",
        "Revision 2 is approved: Heat pumps work at -25 C. Sales have doubled. Grants cover a third.",
    ],
    "examples.publishing": [
        "Publishing is waiting_for_workflows",
        "  matched: cover",
        "  remaining: text",
        "Legal approves the text",
        "Published: A year of heat pumps [heat-pumps.png], cleared by legal",
    ],
}


def lines(output):
    return [line.rstrip() for line in output.splitlines()]


@pytest.fixture(scope="module")
def workers(make_module_cluster):
    cluster = make_module_cluster(imports=list(STORIES))
    cluster.start_worker()
    return cluster


@pytest.mark.parametrize("module", STORIES)
def test_it_runs_with_no_servers(module):
    command, root = [sys.executable, "-m", module], Path(__file__).parent.parent
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert lines(done.stdout) == STORIES[module]


def test_the_saga_runs_on_workers(workers, capsys):
    url = workers.settings["database_url"].replace("mysql:", "mysql+pymysql:")
    order_saga.main(workers.queuety, sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool))
    assert lines(capsys.readouterr().out) == STORIES[order_saga.__name__]


@pytest.mark.parametrize("example", [research_planner, publishing], ids=lambda example: example.__name__)
def test_it_runs_on_workers(example, workers, capsys):
    example.main(workers.queuety)
    assert lines(capsys.readouterr().out) == STORIES[example.__name__]
