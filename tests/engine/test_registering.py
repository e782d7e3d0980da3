"""Starting a registered workflow by its name."""

import pytest

from queuety_celery import DefinitionError, step


@step
def greet(state):
    return {"greeting": f"Hello, {state['who']}"}


def test_a_registered_workflow_starts_by_name(queuety, sql_engine):
    queuety.register(queuety.workflow("greet").then(greet))
    workflow_id = queuety.dispatch("greet", {"who": "you"}, idempotency_key="k")
    with sql_engine.connect() as never_committed:
        queuety.dispatch("greet", {"who": "nobody"}, connection=never_committed)

    assert queuety.dispatch("greet", {"who": "you"}, idempotency_key="k") == workflow_id
    assert queuety.run_until_idle() == 1
    assert queuety.result(workflow_id, timeout=0)["greeting"] == "Hello, you"


def test_an_unknown_name_lists_the_known_ones(queuety):
    queuety.register(queuety.workflow("greet").then(greet))
    with pytest.raises(DefinitionError, match=r"'great'.*'greet'"):
        queuety.dispatch("great")


def test_only_a_finished_builder_can_be_registered(queuety):
    with pytest.raises(DefinitionError, match="no steps"):
        queuety.register(queuety.workflow("empty"))
    with pytest.raises(DefinitionError, match="takes a builder"):
        queuety.register(greet)
