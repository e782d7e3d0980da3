"""Every road that a value takes, the engine's own reading of it, and a process that lacks its type."""

import json
import sys
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from celery import Celery, chain, signals
from dateutil import tz
from kombu.serialization import register
from markupsafe import Markup

import queuety_celery
from queuety_celery import DefinitionError, StreamingStep, UnstorableValue, WorkflowFailed, step
from tests.support.values import (
    EVERYDAY,
    MEETING,
    NEW_YORK,
    Card,
    Line,
    Money,
    Size,
    Status,
    known_for_a_while,
)

pytestmark = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)

app = Celery(set_as_current=False, broker="memory://")
seen = []

TYPED = [(1, 2), {7: 30}, Status.PAID, MEETING, Line("A1", Size.LARGE)]
AS_JSON = [[1, 2], {"7": 30}, "paid", datetime.fromisoformat(MEETING.isoformat()), ["A1", 3]]
ODD = {"zone": MEETING.replace(tzinfo=tz.gettz("America/New_York")), "subclass": Markup("<b>")}


@pytest.fixture
def queuety(make_queuety):
    seen.clear()
    return make_queuety(Celery(set_as_current=False, broker="memory://"))


@pytest.fixture
def flow(queuety):
    return queuety.workflow("w")


@step
def produce(state):
    return {"made": EVERYDAY}


@step(backoff=0)
def look(state):
    seen.append(state)


@step
def same(state, item):
    return item


@step
def advance_status(state):
    return {"status": Status.PAID if "status" in state else Status.OPEN, "passes": state.get("passes", 0) + 1}


@step(rate_limit="1/h", limit_by="order.lines.0.7")
def limited(state):
    pass


@step
class Streams(StreamingStep):
    def stream(self, state, existing_chunks):
        yield Status.PAID


@app.task
def take(value):
    seen.append(value)


@app.task(serializer="pickle")
def take_pickled(value):
    seen.append(value)


@app.task(serializer="tests.repr")
def take_repr(value):
    seen.append(value)


@app.task
def give(what):
    return {"typed": TYPED, "numbered": {7: 30}, "odd": [take.s(1), defaultdict(lambda: 0, a=(1,))]}[what]


@app.task(serializer="pickle")
def give_pickled(what):
    return {"value": ODD[what]}


def test_values_pass_through_items_children_signals_forks_and_cleanups(queuety, flow, run):
    child = queuety.workflow("child").then(look).then(produce)
    builder = (
        flow.then(produce)
        .compensate_with(look)
        .for_each("items", same, "items_out")
        .for_each("items", child, "children_out")
        .run_workflow(child, "ran")
        .parallel([produce])
        .start_workflows("items", child, "ids")
        .wait_for_workflows("ids", result_key="started")
        .wait_for_signal("data")
        .wait_for_signal("never")
    )
    workflow_id = builder.dispatch({"items": [[EVERYDAY]]})
    queuety.signal(workflow_id, "data", EVERYDAY)
    queuety.run_until_idle()
    queuety.cancel_workflow(workflow_id)
    queuety.run_until_idle()
    state, timeline = queuety.workflow_status(workflow_id).state, queuety.workflow_timeline(workflow_id)
    fork = queuety.workflow_status(queuety.fork_workflow(workflow_id, "produce", state={"new": EVERYDAY}))
    item_child, ran_child, started_child, compensation = seen

    arrived = [
        *(item_child["item"][0], ran_child["made"], started_child["item"][0], compensation["made"]),
        *(state["items_out"]["results"][0]["output"][0], state["children_out"]["winner"]["output"]["made"]),
        *(state["ran"]["made"], state["made"], state["data"]),
        state["started"][str(state["ids"][0])]["made"],
        next(entry.data for entry in timeline if entry.event == "signal"),
        queuety.workflow_state_at(workflow_id, "produce")["made"],
        *(fork.state["made"], fork.state["new"]),
    ]
    assert list(map(repr, arrived)) == [repr(EVERYDAY)] * len(arrived)
    exported = json.loads(json.dumps(queuety.export_workflow(workflow_id)))["state"]["made"]
    assert exported["timedelta"][0] == {"__type__": "queuety.timedelta", "__value__": [-1, 0, 1]}


def test_headers_reach_a_step_exactly_and_a_task_as_json(flow, run):
    def add(headers, **_):
        headers["typed"] = TYPED

    def note(task, **_):
        seen.append(task.request.headers["typed"])

    signals.before_task_publish.connect(add)
    signals.task_prerun.connect(note)
    try:
        run(flow.then(produce).then(give.si("typed")))
    finally:
        signals.before_task_publish.disconnect(add)
        signals.task_prerun.disconnect(note)

    assert repr(seen) == repr([TYPED, AS_JSON])


def test_a_chunk_that_would_come_back_as_plain_text_is_refused(flow, run):
    assert "not Status" in run(flow.then(Streams)).error.message


@pytest.mark.parametrize("items", [(1, 2), {2, 1}, Line(1, 2)], ids=repr)
def test_a_tuple_or_a_set_may_hold_the_items(queuety, flow, run, items):
    builder = flow.for_each("items", same, "out").start_workflows("items", flow.then(look))
    state = run(builder, {"items": items}).state

    assert [each["output"] for each in state["out"]["results"]] == [each["item"] for each in seen] == [1, 2]


def test_a_dotted_path_leads_through_tuples_and_number_keys(queuety, flow, run):
    def order(value):
        return {"order": {"lines": ({7: value},)}}

    until = datetime.now(UTC).astimezone(NEW_YORK) + timedelta(days=200)
    assert run(flow.delay(until="order.lines.0.7"), order(until)).wait_details["until"] == until.astimezone(
        UTC
    )
    waits = [run(flow.then(limited), order(each)).wait_type for each in (Status.PAID, "open", "paid")]
    assert waits == [None, None, "limit"]
    for task in (take, take_pickled):
        run(flow.then(task, kwargs_from={"value": "order.lines.0.7"}), order(30))
    assert seen == [30, 30]


@pytest.mark.parametrize("kind", [tuple, set])
def test_a_tuple_or_a_set_may_hold_the_ids_to_wait_for(flow, run, kind):
    ids = kind([run(flow.then(look)).workflow_id])

    assert run(flow.wait_for_workflows("ids"), {"ids": ids}).status == "completed"


@pytest.mark.parametrize("expected", [Status.PAID, "paid"], ids=repr)
def test_a_loop_ends_at_an_enum(flow, run, expected):
    builder = flow.then(advance_status).repeat_until("advance_status", "status", expected, max_iterations=3)

    assert run(builder).state["passes"] == 2


@pytest.mark.parametrize(("wanted", "sent"), [(TYPED, AS_JSON), (AS_JSON, TYPED), (EVERYDAY, EVERYDAY)])
def test_match_payload_takes_a_value_as_a_webhook_sends_it(queuety, flow, wanted, sent):
    workflow_id = flow.wait_for_signal("paid", match_payload={"value": [wanted]}).dispatch()
    queuety.signal(workflow_id, "paid", {"value": [(1, 3)]})
    queuety.signal(workflow_id, "paid", {"value": [sent]})
    queuety.run_until_idle()

    assert repr(queuety.result(workflow_id, timeout=0)["paid"]) == repr({"value": [sent]})


@pytest.mark.parametrize("filter_by", ["match_payload", "correlation_key"])
@pytest.mark.parametrize(
    ("wanted", "odd"), [(5, Decimal("sNaN")), (Money(5, "EUR"), Money(5, "USD")), (Money(5, "EUR"), "5")]
)
def test_a_signal_that_cannot_be_compared_holds_up_no_other(queuety, flow, run, filter_by, wanted, odd):
    filters = {"match_payload": {"total": wanted}, "correlation_key": "total"}
    builder = flow.wait_for_signal("paid", **{filter_by: filters[filter_by]})
    workflow_id = run(builder, {"total": wanted}).workflow_id
    for total in odd, wanted:
        queuety.signal(workflow_id, "paid", {"total": total})
    queuety.run_until_idle()

    assert queuety.result(workflow_id, timeout=0)["paid"] == {"total": wanted}


def test_a_definition_does_not_depend_on_the_order_of_a_set(flow, run):
    builders = [flow.wait_for_signal("go", match_payload={"ids": ids}) for ids in ({0, 8}, {8, 0})]

    assert len({run(builder).definition_hash for builder in builders}) == 1


def test_a_task_gets_its_arguments_as_json_would_bring_them(flow, run):
    builder = flow.then(take).then(take.si(TYPED)).for_each("items", take).then(look)
    run(builder, {"value": TYPED, "items": [TYPED]})

    assert repr(seen) == repr([AS_JSON] * 3 + [seen[-1]])
    assert repr(seen[-1]["value"]) == repr(TYPED)


def test_a_task_gets_its_arguments_as_another_serializer_would_bring_them(flow, run):
    register("tests.repr", repr, lambda text: [text], "application/x-repr")
    run(flow.then(take_pickled).then(take_repr), {"value": TYPED})

    assert repr(seen) == repr([TYPED, repr([TYPED])])


def test_what_json_cannot_carry_reaches_a_task_as_it_is(flow, run):
    run(flow.then(take), {"value": ({1}, timedelta(1), {(1, 2): (3,)}, {1: "a", "1": "b"})})

    assert seen == [[{1}, timedelta(1), {(1, 2): [3]}, {1: "a", "1": "b"}]]


def test_a_tasks_result_is_kept_exactly_or_else_as_json_would_bring_it(flow, run):
    builder = flow.then(give.si("typed"), "typed").then(give.si("numbered")).then(give.si("odd"), "odd")
    state = run(builder.then(take.si(take.s(1)))).state

    assert repr(state["typed"]) == repr(TYPED)
    assert state["7"] == 30
    assert (state["odd"][0]["task"], state["odd"][1], seen[0]["args"]) == (take.name, {"a": (1,)}, [1])


@pytest.mark.parametrize("what", ODD)
def test_what_pickle_would_bring_exactly_is_refused_rather_than_changed(queuety, flow, run, what):
    for builder in flow.then(give_pickled.si(what)), queuety.from_canvas(give_pickled.s(what)):
        assert "['value'] cannot be stored" in run(builder).error.message
    with pytest.raises(DefinitionError, match=r"\['args'\]\[0\] cannot be stored"):
        flow.then(take_pickled.si(ODD[what]))


def test_a_signature_may_be_the_argument_of_a_task_that_pickles(flow, run):
    run(flow.then(take_pickled.si(take.s(1))))

    assert (seen[0]["task"], seen[0]["args"]) == (take.name, (1,))


def test_a_canvas_passes_and_returns_what_celery_would(queuety, run):
    run(queuety.from_canvas(chain(give.s("typed"), take.s())))
    result = run(queuety.from_canvas(give.s("typed"))).state["result"]

    assert repr(seen[0]) == repr(result) == repr(AS_JSON)


def test_a_type_that_is_not_known_here_shows_as_a_placeholder_and_is_kept(queuety, flow, run):
    with known_for_a_while() as (plan, vault):
        payload = {"order": ({7: vault}, plan, Card("1"))}
        workflow_id = run(flow.then(produce).wait_for_signal("go"), payload).workflow_id
    shown = "({7: <unreadable: tests.vault>}, <unreadable: billing_models.Plan.PRO>, Card(number='1'))"

    state = queuety.workflow_status(workflow_id).state
    assert repr(state["order"]) == repr(queuety.workflow_timeline(workflow_id)[0].data["order"]) == shown
    assert repr(queuety.workflow_state_at(workflow_id, "produce")["order"]) == shown
    assert isinstance(state["order"][1], queuety_celery.Unreadable)
    with pytest.raises(UnstorableValue, match=r"state\['order'\]\[0\]\[7\].*only stands for"):
        queuety.fork_workflow(workflow_id, "produce", state=state)
    fork = queuety.fork_workflow(workflow_id, "produce")
    assert queuety.cancel_workflow(workflow_id)
    with known_for_a_while() as (plan, vault):
        assert queuety.workflow_status(fork).state["order"] == ({7: vault}, plan, Card("1"))


@pytest.mark.parametrize(("which", "remedy"), [(0, "Import billing_models"), (1, "Register its type")])
def test_neither_a_handler_nor_a_result_is_given_a_placeholder(queuety, flow, which, remedy):
    with known_for_a_while() as unknown:
        stepped, waited = (
            each.dispatch({"value": unknown[which]}) for each in (flow.then(look), flow.delay(0))
        )
    queuety.run_until_idle()

    with pytest.raises(WorkflowFailed, match=remedy):
        queuety.result(stepped)
    with pytest.raises(UnstorableValue, match=remedy):
        queuety.result(waited)
    assert not seen


def test_a_module_that_the_database_names_is_not_imported(queuety, flow, tmp_path, monkeypatch):
    (tmp_path / "billing_models.py").write_text("import enum\nPlan = enum.Enum('Plan', 'PRO')")
    monkeypatch.syspath_prepend(tmp_path)
    with known_for_a_while() as (plan, _):
        workflow_id = flow.then(look).dispatch({"plan": plan})
    queuety.run_until_idle()

    assert queuety.workflow_status(workflow_id).status == "failed"
    assert "billing_models" not in sys.modules


def test_a_task_and_the_engine_need_no_class_that_json_would_not(queuety, flow):
    with known_for_a_while() as (plan, vault):
        task = flow.then(take).dispatch({"value": plan})
        builder = flow.wait_for_signal("go", match_payload={"plan": plan}, correlation_key="order.id")
        wait = builder.dispatch({"order": {"id": 7, "card": vault}})
        queuety.signal(wait, "go", {"plan": "pro", "order": {"id": 7, "card": vault}})
    queuety.run_until_idle()

    assert [queuety.workflow_status(each).status for each in (task, wait)] == ["completed"] * 2
    assert seen == ["pro"]


def test_the_engine_does_not_guess_whether_two_unreadable_values_are_equal(queuety, flow, run):
    with known_for_a_while() as (_, vault):
        workflow_id = run(flow.wait_for_signal("go", correlation_key="card"), {"card": vault}).workflow_id
        queuety.signal(workflow_id, "go", {"card": vault})

    assert repr(queuety.workflow_status(workflow_id).wait_details["correlation_value"]).startswith("<unread")
    queuety.run_until_idle()
    assert "Register its type" in queuety.workflow_status(workflow_id).error.message
