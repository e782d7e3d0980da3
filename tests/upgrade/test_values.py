"""Values and idempotency keys that the first release stored, which flattened what JSON lacks."""

import os
import subprocess
import sys
from datetime import datetime

import pytest

from queuety_celery import IdempotencyConflict, step
from tests.support.values import MEETING, Card, Line, Size, Status
from tests.upgrade.old_release import OldRelease

TYPED = {"values": [(1, 2), {7: 30}, Status.PAID, MEETING, Line("A1", Size.LARGE), {"__type__": (1,)}]}
FLAT = [[1, 2], {"7": 30}, "paid", datetime.fromisoformat(MEETING.isoformat()), ["A1", 3], {"__type__": [1]}]
PAYLOADS = {"plain": TYPED, "encrypted": TYPED | {"card": Card("4111")}}


@step
def pair(state):
    return {"pair": (1, 2)}


def send(queuety, payloads):
    flow = queuety.workflow("w").wait_for_signal("go").then(pair)
    flow = flow.repeat_until("pair", "pair", (1, 2), max_iterations=2)
    ids = [flow.dispatch(payload, idempotency_key=key) for key, payload in payloads.items()]
    for workflow_id, payload in zip(ids, payloads.values(), strict=True):
        queuety.signal(workflow_id, "go", payload, idempotency_key="event")
    return ids


@pytest.fixture
def database_url(empty_database_url, tmp_path):
    release = OldRelease(tmp_path)
    script = f"from queuety_celery import Queuety; from {__name__} import *; "
    script += f"send(Queuety(database_url={empty_database_url!r}), PAYLOADS)"
    environment = os.environ | release.variables(os.devnull)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    return empty_database_url


@pytest.mark.parametrize("backend", ["mysql"], indirect=True)
def test_old_values_read_as_before_and_old_keys_know_their_repeats(queuety):
    queuety.migrate()
    old = sorted(each.workflow_id for each in queuety.list_workflows())

    assert send(queuety, PAYLOADS) == old
    with pytest.raises(IdempotencyConflict):
        send(queuety, {"encrypted": TYPED | {"card": Card("4112")}})
    queuety.run_until_idle()
    for workflow_id in old:
        state = queuety.result(workflow_id, timeout=0)
        assert repr(state["values"]) == repr(state["go"]["values"]) == repr(FLAT)
        assert [each.event for each in queuety.workflow_timeline(workflow_id)].count("signal") == 1
