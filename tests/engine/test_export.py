"""A workflow as one JSON document."""

import json
from datetime import datetime
from decimal import Decimal

from tests.engine.history_steps import Recite, broken


def test_it_holds_the_definition_state_history_and_streams(queuety, run):
    status = run(queuety.workflow("w").then(Recite, "recite").then(broken), {"x": 1})

    document = queuety.export_workflow(status.workflow_id)

    assert json.loads(json.dumps(document)) == document
    assert (document["format"], document["status"], document["state"]) == (1, "failed", status.state)
    assert datetime.fromisoformat(document["finished_at"]) == status.finished_at
    assert document["error"]["message"] == "broken"
    assert [step["name"] for step in document["definition"]["steps"]] == ["recite", "broken"]
    assert [(entry["id"], entry["event"], entry["data"]) for entry in document["history"]] == [
        (entry.id, entry.event, entry.data) for entry in queuety.workflow_timeline(status.workflow_id)
    ]
    [stream] = document["streams"]
    assert (stream["step"], [chunk["text"] for chunk in stream["chunks"]]) == ("recite", ["a", "b", "c"])


def test_every_storable_value_is_ready_for_json(queuety, run):
    plain = {"big": 2**100, "text": "\0🙂\ud800", "long": "'\"\\" * 10_000, "float": 0.1}
    payload = plain | {"price": Decimal("1.10"), "raw": b"\xff"}
    status = run(queuety.workflow("w").wait_for_signal("go", timeout=5), payload)

    document = json.loads(json.dumps(queuety.export_workflow(status.workflow_id), allow_nan=False))

    assert {key: document["state"][key] for key in plain} == plain
    assert document["state"]["price"] == {"__type__": "decimal", "__value__": "1.10"}
    assert document["history"][0]["data"] == document["state"]


def test_the_history_is_whole_however_long(queuety):
    workflow_id = queuety.workflow("w").then(broken).dispatch()
    for number in range(510):
        queuety.signal(workflow_id, "tick", number)
    assert [entry["data"] for entry in queuety.export_workflow(workflow_id)["history"][1:]] == [*range(510)]
