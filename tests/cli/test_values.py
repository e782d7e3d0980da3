"""How the command shows values, and what it makes of the JSON that it is given."""

import json
import os

import pytest

from tests.cli.flows import checkout
from tests.support.cluster import ROOT
from tests.support.values import EVERYDAY, Card


def test_every_type_is_shown_and_an_unknown_one_has_a_placeholder(cli, queuety, run):
    """The app of the command loads neither the enums nor the registered type."""
    number = run(checkout(queuety), {"card": Card("4111"), **EVERYDAY}).workflow_id

    shown = cli("status", number, "--full").stdout
    for words in ("<unreadable: tests.card>", "09:00:00-05:00[America/New_York]", "/srv/a b.pdf"):
        assert words in shown
    assert "<unreadable: tests.card>" in cli("timeline", number).stdout
    state = json.loads(cli("status", number, "--json").stdout)["state"]
    assert state["enums"][0] == "<unreadable: tests.support.values.Status.PAID>"
    assert state["zone"][0] == "2027-03-10T09:00:00-05:00"
    assert state["number keys"] == {"7": 30, "7 (2)": 31, "2.5": 32}
    assert state["sets"] == [[1, 2], [[1, 2]], []]

    refusal = cli("fork", number, "fetch", json.dumps({"card": state["card"]}), code=2).stderr
    assert "only stands for" in refusal


def test_a_class_that_the_app_loads_is_shown_by_name_or_for_scripts_by_value(cli, queuety, tmp_path, env):
    (tmp_path / "typed.py").write_text("import tests.support.values\nfrom tests.cli.flows import queuety")
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(ROOT)])
    number = checkout(queuety).dispatch(EVERYDAY)

    assert '"Status.PAID"' in cli("-A", "typed", "status", number, "--full").stdout
    [started] = json.loads(cli("-A", "typed", "timeline", number, "--json").stdout)
    assert (started["data"]["enums"][:2], started["data"]["namedtuple"]) == (["paid", 3], ["A1", 3])


@pytest.mark.parametrize(
    ("data", "words"),
    [("[" * 100_000 + "]" * 100_000, "more than 100 deep"), ("1" * 5_000, "5,000 digits")],
    ids=["deep", "long number"],
)
def test_json_that_python_cannot_parse_is_explained(cli, data, words):
    assert words in cli("dispatch", "checkout", "-", stdin=f'{{"a": {data}}}'.encode(), code=2).stderr
