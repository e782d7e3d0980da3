"""Building definitions, and the mistakes that are caught on the way."""

import pytest

from queuety_celery import DefinitionError, Priority, Queuety, step
from tests.support import ledger


@step
def work(state):
    ledger.record()


def undecorated(state):
    pass


@pytest.fixture
def workflow():
    """Building needs no database."""
    return Queuety().workflow("w")


def test_a_builder_is_not_changed_by_what_is_built_from_it(queuety, run):
    base = queuety.workflow("w").then(work, name="shared")
    left, right = base.then(work, name="left"), base.then(work, name="right")

    assert ledger.labels(run(left).workflow_id) == ["shared", "left"]
    assert ledger.labels(run(right).workflow_id) == ["shared", "right"]
    assert ledger.labels(run(base).workflow_id) == ["shared"]


def test_steps_are_named_after_their_handlers_and_numbered_when_repeated(queuety, run):
    run(queuety.workflow("w").then(work).then(work).then(work, "own").then(f"{__name__}.work"))

    assert ledger.labels() == ["work", "work_2", "own", "work_3"]


def test_a_workflow_keeps_the_definition_that_it_was_dispatched_with(queuety, make_queuety):
    old = queuety.workflow("w").then(work, name="old").dispatch()
    deployed = make_queuety()
    new = deployed.workflow("w").then(work, name="new").then(work, name="newer").dispatch()
    deployed.run_until_idle()

    assert (ledger.labels(old), ledger.labels(new)) == (["old"], ["new", "newer"])


def test_more_urgent_workflows_run_first(queuety):
    for priority in (Priority.LOW, "normal", Priority.URGENT, "high"):
        queuety.workflow("w").with_priority(priority).then(work, name=Priority(priority).value).dispatch()
    queuety.run_until_idle()

    assert ledger.labels() == ["urgent", "high", "normal", "low"]


def test_run_until_idle_serves_every_queue(queuety, run):
    status = run(queuety.workflow("w").on_queue("reports").then(work).then(work, queue="llm"))

    assert status.status == "completed"


def test_a_workflow_needs_a_step(queuety):
    with pytest.raises(DefinitionError, match="no steps"):
        queuety.workflow("w").dispatch()


def test_a_duplicate_step_name_is_refused(workflow):
    with pytest.raises(DefinitionError, match="twin"):
        workflow.then(work, name="twin").then(work, name="twin")


def test_an_unregistered_function_is_refused_with_the_fix(workflow):
    with pytest.raises(DefinitionError, match=r"undecorated.*@step"):
        workflow.then(undecorated)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("max_attempts", 0),
        ("max_attempts", "3"),
        ("backoff", -1),
        ("backoff", []),
        ("timeout", 0),
        ("timeout", "soon"),
        ("timeout", float("nan")),
        ("priority", "highest"),
        ("queue", ""),
        ("max_retries", 3),
    ],
)
def test_a_bad_option_is_refused_by_name(workflow, option, value):
    with pytest.raises(DefinitionError, match=option):
        workflow.then(work, **{option: value})
    with pytest.raises(DefinitionError, match=option):
        step(name="never_registered", **{option: value})(lambda state: None)


@pytest.mark.parametrize(("call", "value"), [("max_attempts", 0), ("with_priority", "top"), ("on_queue", "")])
def test_a_bad_workflow_setting_is_refused_at_the_call(workflow, call, value):
    with pytest.raises(DefinitionError):
        getattr(workflow, call)(value)


@pytest.mark.parametrize("name", ["", None, "x" * 10_000], ids=["empty", "none", "huge"])
def test_a_bad_workflow_name_is_refused(queuety, name):
    with pytest.raises(DefinitionError, match="name"):
        queuety.workflow(name).then(work).dispatch()
