"""Building definitions, and the mistakes that are caught on the way."""

import pytest

from queuety_celery import END, DefinitionError, Priority, Queuety, StreamingStep, step
from tests.support import ledger


@step
def work_on(state, item):
    ledger.record()


@step
def work(state):
    ledger.record()


@step
class Talk(StreamingStep):
    def stream(self, state, existing_chunks):
        yield "hello"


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


def test_other_steps_are_named_after_their_kind(workflow):
    child = workflow.then(work)
    built = (
        child.parallel([work]).for_each("items", child).for_each("items", work_on).goto(END).delay(1).delay(1)
    )
    built = built.repeat_until("work", "done").repeat_while("work", "more").run_workflow(child)
    built = built.start_workflows("items", child).start_agents("items", child).wait_for_signal("go")
    built = built.wait_for_approval().wait_for_workflow(1).wait_for_agents().wait_for_agent_group()

    assert " ".join(each.name for each in built.definition.steps) == (
        "work parallel for_each work_on goto delay delay_2 repeat_until repeat_while run_workflow "
        "start_workflows start_agents wait_for_signal wait_for_approval wait_for_workflow wait_for_agents "
        "wait_for_agent_group"
    )


# Each takes a builder of one step, "work", which also serves as a child.
MISTAKES = [
    ("END", lambda w: w.then(work, END)),
    ("work", lambda w: w.delay(1, name="work")),
    ("work", lambda w: w.wait_for_input(name="work")),
    ("handler", lambda w: w.then(None)),
    ("run_workflow", lambda w: w.then(w)),
    ("result_key", lambda w: w.then(work, result_key="_hidden")),
    ("branch", lambda w: w.parallel([])),
    ("branches", lambda w: w.parallel(work)),
    ("branches", lambda w: w.parallel({work, "other"})),
    ("@step", lambda w: w.parallel([work, undecorated])),
    ("streams", lambda w: w.parallel([Talk])),
    ("its own options", lambda w: w.parallel([w], max_attempts=5)),
    ("its own options", lambda w: w.for_each("items", w, max_attempts=5)),
    ("items_key", lambda w: w.for_each([1, 2], work_on)),
    ("mode", lambda w: w.for_each("items", work_on, mode="some")),
    ("quorum", lambda w: w.for_each("items", work_on, mode="quorum")),
    ("quorum", lambda w: w.for_each("items", work_on, quorum=2)),
    ("quorum", lambda w: w.for_each("items", work_on, mode="quorum", quorum=0)),
    ("concurrency", lambda w: w.for_each("items", work_on, concurrency=0)),
    ("@step", lambda w: w.for_each("items", work_on, reducer=undecorated)),
    ("target", lambda w: w.goto(3)),
    ("earlier", lambda w: w.repeat_until("later", "done")),
    ("earlier", lambda w: w.repeat_while(END, "done")),
    ("state_key", lambda w: w.repeat_until("work")),
    ("not both", lambda w: w.repeat_until("work", "done", condition=work)),
    ("expected", lambda w: w.repeat_until("work", "done", object())),
    ("max_iterations", lambda w: w.repeat_until("work", "done", max_iterations=0)),
    ("max_iterations", lambda w: w.repeat_until("work", "done", on_exhausted=END)),
    ("max_iterations", lambda w: w.repeat_until("work", "done", max_iteration=3)),
    ("builder", lambda w: w.run_workflow(work)),
    ("no steps", lambda w: w.run_workflow(Queuety().workflow("empty"))),
    ("idempotency", lambda w: w.run_workflow(w.idempotency_key("k"))),
    ("idempotency", lambda w: w.start_workflows("items", w.idempotency_key("k"))),
    ("negative", lambda w: w.delay(-1)),
    ("negative", lambda w: w.delay(120, minutes=-1)),
    ("until", lambda w: w.delay(1, until="due")),
    ("inherit_state", lambda w: w.start_workflows("items", w, inherit_state="key")),
    ("payload_key", lambda w: w.start_agents("items", w, payload_key="_task")),
    ("signal", lambda w: w.wait_for_signal("")),
    ("signal", lambda w: w.wait_for_signals([])),
    ("signals", lambda w: w.wait_for_signals("go")),
    ("quorum", lambda w: w.wait_for_signals(["a", "b"], "quorum", quorum=3)),
    ("match_payload", lambda w: w.wait_for_signal("go", match_payload="yes")),
    ("timeout", lambda w: w.wait_for_approval(timeout=-1)),
    ("timeout", lambda w: w.wait_for_decision(on_timeout=END)),
    ("time_out", lambda w: w.wait_for_input(time_out=1)),
    ("id", lambda w: w.wait_for_workflow(1.5)),
    ("quorum", lambda w: w.wait_for_workflows([1, 1], "quorum", quorum=2)),
    ("quorum", lambda w: w.wait_for_agent_group(mode="quorum")),
    ("group_key", lambda w: w.wait_for_workflow_group("")),
    ("at most one", lambda w: w.compensate_with(work).compensate_with(work)),
    ("@step", lambda w: w.on_cancel(undecorated)),
    ("@step", lambda w: w.on_failure(undecorated)),
    (r"\(state\): missing", lambda w: w.then(work_on)),
    (r"\(state\): missing", lambda w: w.compensate_with(work_on)),
    (r"\(state, item\): too many", lambda w: w.for_each("items", work)),
    (r"\(state, outcome\): too many", lambda w: w.for_each("items", work_on, reducer=work)),
    ("call dispatch", lambda w: w.delay({"order_id": 7})),
    ("its own dispatch", lambda w: Queuety().dispatch(w)),
    ("version", lambda w: w.version("")),
    ("must_complete_within", lambda w: w.must_complete_within()),
    ("prune_state_after", lambda w: w.prune_state_after(0)),
    ("max_transitions", lambda w: w.max_transitions(0)),
    ("max_for_each_items", lambda w: w.max_for_each_items(-1)),
    ("max_state_bytes", lambda w: w.max_state_bytes("1MB")),
    ("max_started_workflows", lambda w: w.max_started_workflows(-1)),
]


@pytest.mark.parametrize(("named", "mistake"), MISTAKES, ids=[named for named, _ in MISTAKES])
def test_a_mistake_is_refused_at_the_call(workflow, named, mistake):
    with pytest.raises(DefinitionError, match=named):
        mistake(workflow.then(work))


@pytest.mark.parametrize(
    "jump",
    [
        lambda w: w.goto("nowhere"),
        lambda w: w.repeat_until("work", "done", max_iterations=1, on_exhausted="nowhere"),
        lambda w: w.wait_for_approval(timeout=1, on_timeout="nowhere"),
    ],
    ids=["goto", "on_exhausted", "on_timeout"],
)
def test_a_jump_to_an_unknown_step_is_refused_at_dispatch(workflow, jump):
    built = jump(workflow.then(work))

    with pytest.raises(DefinitionError, match=r"'nowhere'.*'work'"):
        built.dispatch()
