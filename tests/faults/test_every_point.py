"""Each fault at each transaction of one workflow in turn: the outcome never changes.

A seeded sample of the transactions by default, and every one with QUEUETY_TEST_FAULTS=all. Those that
change nothing meet only the lost reply: a death there is the same as one at the change before it.
"""

import contextlib
import os
import random
from typing import NamedTuple

import pytest

from queuety_celery import Queuety
from tests.faults import order
from tests.faults.injection import DEADLOCK_PROCEDURE, Fault
from tests.faults.world import SETTINGS, World

EVERY_POINT = os.environ.get("QUEUETY_TEST_FAULTS") == "all"
SAMPLE = 4
LINES = {"hinted": 3, "burst": 100}

pytestmark = pytest.mark.timeout(1_800 if EVERY_POINT else 120)


class Run(NamedTuple):
    world: World
    outcome: dict
    attempts_lost: int
    shared: list  # For each commit that completed steps of several workflows, how many.


@pytest.fixture(scope="module")
def play(mysql):
    database = mysql.create_database()
    queuety = Queuety(database_url=f"{mysql.url(database)}?ssl_disabled=true", **SETTINGS)
    with contextlib.closing(queuety), mysql.connect(database) as connection:

        def sql(statement):
            with connection.cursor() as cursor:
                cursor.execute(statement)
                return list(cursor.fetchall())

        queuety.migrate()
        queuety.register(order.build(queuety))
        sql(order.LEDGER)
        sql(DEADLOCK_PROCEDURE)
        sql(f"ALTER TABLE queuety_workflows AUTO_INCREMENT = {order.FIRST_ID}")
        tables = {table for (table,) in sql("SHOW TABLES")} - {"queuety_version", "queuety_definitions"}

        def play(mode, fault, at=None):
            for table in tables:
                sql(f"DELETE FROM {table}")
            with World(queuety, sql, backlog=mode == "burst", fault=fault, at=at) as world:
                outcome = order.outcome(world, order.play(world, LINES[mode]))
            lost = sql("SELECT 1 FROM queuety_history WHERE event IN ('lease_lost', 'attempt_failed')")
            shared = sql(
                "SELECT COUNT(DISTINCT workflow_id) AS workflows FROM queuety_history "
                "WHERE event = 'step_completed' GROUP BY transaction_id HAVING workflows > 1"
            )
            return Run(world, outcome, len(lost), shared)

        play("hinted", Fault.DEADLOCK)  # Stores the definitions, which every later run finds in place.
        yield play


@pytest.mark.parametrize("mode", LINES)
def test_the_outcome_without_a_fault(play, mode):
    world, outcome, attempts_lost, shared = play(mode, Fault.DEADLOCK)

    assert [(each["name"], each["status"]) for each in outcome["workflows"]] == [
        ("order", "cancelled"),
        ("packing", "completed"),
        ("parcel", "completed"),
        ("parcel", "failed"),
    ]
    undone = ["undo reserve", "undo charge", "undo pass 2", "undo pass 1", "undo: apologise"]
    booked = ["charge", "reserve", f"line {LINES[mode] - 2}", "ship home", "unpack abroad"]
    assert outcome["compensations"] == undone
    assert outcome["ledger"] == sorted(booked + undone)
    assert outcome["chunks"] == [[1, "one ", False], [2, "order", False]]
    assert outcome["workflows"][0]["state"]["prices"] == [line * 2 for line in range(LINES[mode])]
    assert (outcome["left over"], attempts_lost, world.resent) == ([], 2, 0)
    if mode == "burst":
        assert len(world.transactions) < 2 * LINES[mode], "the items were not run in sets"
        assert shared, "no commit was shared between workflows"


@pytest.mark.parametrize("fault", Fault)
@pytest.mark.parametrize("mode", LINES)
def test_a_fault_changes_nothing(play, mode, fault):
    clean = play(mode, fault)
    transactions = clean.world.transactions
    points = [at for at, changes in enumerate(transactions) if changes or fault is Fault.LOST_REPLY]
    if not EVERY_POINT:
        points = random.Random(f"{mode} {fault}").sample(points, SAMPLE)

    failures = []
    for at in points:
        try:
            check(play(mode, fault, at), clean, fault, at)
        except AssertionError as error:
            failures.append(f"Transaction {at} {transactions[at]}: {error}")

    print(f"{mode}, {fault}: struck {len(points)} of {len(transactions)} transactions")
    assert not failures, "\n".join(failures)


def check(struck, clean, fault, at):
    world = struck.world
    assert (world.fired, world.deaths) == (1, int(fault.kills))
    assert world.transactions[at] == clean.world.transactions[at], "it struck another transaction"
    assert struck.outcome == clean.outcome
    if not fault.kills:
        assert struck.attempts_lost <= clean.attempts_lost, "a database fault cost an attempt"
        assert not world.resent, "a living process left a commit without its hint"
