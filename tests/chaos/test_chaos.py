"""A short `make chaos`, and proof that its checks can fail."""

import contextlib

import pytest

from tests.chaos.faults import FAULTS
from tests.chaos.report import problems_of
from tests.chaos.run import Run, start_cluster

SHORT_FAULTS = [fault for fault in FAULTS if fault.startswith("kill_")] + ["freeze_worker"]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        cluster = start_cluster(stack, tmp_path_factory.mktemp("chaos"))
        run = Run(cluster, seed=1, workflows=280, faults=SHORT_FAULTS, calm_seconds=(0.1, 0.3))
        run.play()
        yield cluster, run


def test_nothing_is_lost_stuck_or_repeated(played):
    cluster, run = played
    assert problems_of(cluster, run) == []
    assert {recovery.fault for recovery in run.watch.recoveries if recovery.seconds} == set(SHORT_FAULTS)


def test_the_checks_see_each_kind_of_damage(played):
    cluster, run = played
    for statement in [
        "INSERT INTO ledger (number, entry) SELECT number, entry FROM ledger WHERE entry = 'recited' LIMIT 1",
        "DELETE FROM ledger WHERE entry = 'pass 2' LIMIT 1",
        "UPDATE ledger SET id = id + 1000000 WHERE entry = 'undo charge' LIMIT 1",
        "DELETE FROM queuety_workflows WHERE name = 'delay' LIMIT 1",
        "UPDATE queuety_workflows SET finished_at = NULL WHERE name = 'signal' LIMIT 1",
        "UPDATE queuety_workflows SET state_patch = '{}' WHERE name = 'quiet_chain' LIMIT 1",
        "UPDATE queuety_workflows SET record = REPLACE(record, 'Declined', 'Lost') WHERE status = 'failed'",
        "UPDATE queuety_history SET transaction_id = id",
    ]:
        cluster.sql(statement)
    assert {problem.partition(":")[0] for problem in problems_of(cluster, run)} == {
        *("extra rows", "missing rows", "out of order"),
        *("lost", "wrong count", "stuck", "wrong state", "wrong outcome", "nothing shared"),
    }
