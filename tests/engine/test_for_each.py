"""`for_each`: its modes, its outcome, reducers and limits."""

import pytest

from queuety_celery import END, ForEachMode, PermanentError, current_step, step
from tests.engine.flow_steps import broken, children, mark, mend, retry, settle
from tests.support import ledger


@step(backoff=60)
def shout(state, item):
    """An item that starts with 'bad' fails until it is mended; one with 'slow' needs a second attempt."""
    ledger.record("shout", item=item, state=state)
    if item.startswith("bad") and not ledger.count("mended"):
        raise PermanentError(f"{item} is no good")
    if "slow" in item and current_step().attempt == 1:
        raise ConnectionError("not yet")
    return item.upper()


@step
def shout_in_child(state):
    return {"loud": shout(state, state["item"])}


@step
def same(state, item):
    return item


@step
def bulky(state, item):
    ledger.record()
    return "x" * 1000


@step
def join(state, outcome):
    ledger.record("join", state=state, outcome=outcome)
    return {"joined": "".join(each["output"] for each in outcome["results"]), "_next_step": state.get("to")}


@step
def tally(state, outcome):
    return {"succeeded": outcome["succeeded"]}


@step
def broken_reducer(state, outcome):
    return broken(state)


@pytest.fixture
def each(queuety, run):
    def each(items, handler=shout, result_key="out", **options):
        return run(queuety.workflow("w").for_each("items", handler, result_key, **options), {"items": items})

    return each


@pytest.fixture
def child(queuety):
    return queuety.workflow("child").then(shout_in_child, backoff=60)


@pytest.fixture(params=["handler", "builder"])
def handler(request, child):
    return shout if request.param == "handler" else child


def shouted():
    return [entry.item for entry in ledger.entries("shout")]


def test_the_outcome_goes_under_the_name_of_the_step(each):
    results = [{"index": 0, "item": "a", "output": "A"}, {"index": 1, "item": "b", "output": "B"}]

    assert each(["a", "b"], result_key=None, name="loud").state["loud_results"] == {
        "mode": "all",
        "quorum": None,
        "total": 2,
        "succeeded": 2,
        "failed": 0,
        "winner": results[0],
        "results": results,
        "failures": [],
    }


def test_results_are_in_input_order_and_the_winner_is_the_first_to_succeed(queuety, each, advance, handler):
    status = each(["slow", "b"], handler)
    advance(seconds=61)
    outcome = settle(queuety, status).state["out"]

    assert [result["item"] for result in outcome["results"]] == ["slow", "b"]
    assert outcome["winner"]["item"] == "b"


def test_items_and_outputs_may_be_any_storable_value(each):
    items = [None, 0, "", [1], {"_next_step": END}, b"\0", {"__type__": "bytes", "__value__": "x"}]
    results = each(items, same).state["out"]["results"]

    assert [(result["item"], result["output"]) for result in results] == [(item, item) for item in items]


def test_handlers_get_the_state_without_the_list(queuety, run):
    status = run(queuety.workflow("w").for_each("items", shout), {"items": ["a"], "id": 1})

    assert ledger.entries("shout")[0].state == {"id": 1}
    assert status.state.keys() == {"items", "id", "shout_results"}


@pytest.mark.parametrize("payload", [{}, {"urls": "ab"}, {"urls": {"a": 1}}, {"urls": None}], ids=repr)
def test_anything_but_a_list_fails_the_workflow_by_name(queuety, run, payload):
    status = run(queuety.workflow("w").for_each("urls", shout), payload)

    assert (status.status, shouted()) == ("failed", [])
    assert "'urls'" in status.error.message


def test_each_item_has_an_index_and_a_key_that_lasts_through_attempts(each, advance):
    each(["slow", "a", "a"])
    advance(seconds=61)
    entries = ledger.entries()

    assert sorted(entry.index for entry in entries) == [0, 0, 1, 2]
    assert len({entry.key for entry in entries}) == len({(entry.index, entry.key) for entry in entries}) == 3


@pytest.mark.parametrize(
    ("mode", "quorum", "items", "counts"),
    [
        (ForEachMode.ALL, None, ["a", "b"], (2, 0)),
        (ForEachMode.ALL, None, [], (0, 0)),
        (ForEachMode.FIRST_SUCCESS, None, ["bad", "a", "b"], (1, 1)),
        (ForEachMode.QUORUM, 2, ["a", "bad", "b", "c"], (2, 1)),
        (ForEachMode.ALL_SETTLED, None, ["bad", "a"], (1, 1)),
        (ForEachMode.ALL_SETTLED, None, ["bad", "bad"], (0, 2)),
        (ForEachMode.ALL_SETTLED, None, [], (0, 0)),
    ],
)
def test_a_mode_settles_and_starts_no_more_items(each, handler, mode, quorum, items, counts):
    outcome = each(items, handler, mode=mode.value, quorum=quorum, concurrency=1).state["out"]

    assert (outcome["mode"], outcome["quorum"], outcome["total"]) == (mode, quorum, len(items))
    assert (outcome["succeeded"], outcome["failed"]) == counts
    assert (len(outcome["results"]), len(outcome["failures"])) == counts
    assert outcome["winner"] == (outcome["results"][0] if counts[0] else None)
    assert shouted() == items[: sum(counts)]


@pytest.mark.parametrize(
    ("mode", "quorum", "items", "ran"),
    [
        ("all", None, ["a", "bad", "b"], 2),
        ("first_success", None, ["bad", "bad"], 2),
        ("first_success", None, [], 0),
        ("quorum", 3, ["bad", "bad", "a", "b"], 2),
        ("quorum", 3, ["a", "b"], 0),
        ("quorum", 1, [], 0),
    ],
)
def test_a_mode_fails_as_soon_as_it_cannot_settle(each, handler, mode, quorum, items, ran):
    status = each(items, handler, mode=mode, quorum=quorum, concurrency=1, name="fan")

    assert (status.status, status.error.step, status.state) == ("failed", "fan", {"items": items})
    assert ("is no good" if ran else "needs") in status.error.message
    assert shouted() == items[:ran]


def test_a_failure_has_its_index_item_and_error(each, handler):
    [failure] = each(["a", "bad"], handler, mode="all_settled").state["out"]["failures"]

    assert "bad is no good" in failure.pop("error")
    assert failure == {"index": 1, "item": "bad"}


def test_an_item_fails_only_when_it_is_out_of_attempts(each):
    assert each(["slow"], backoff=0).status == "completed"
    assert each(["slow"], backoff=0, max_attempts=1).status == "failed"


def test_settling_early_drops_the_items_that_are_under_way(queuety, each, advance, handler):
    status = each(["slow", "a"], handler, mode="first_success")
    assert (status.status, status.state["out"]["winner"]["item"]) == ("completed", "a")
    advance(seconds=61)

    assert settle(queuety, status).state == status.state
    assert shouted() == ["slow", "a"]


def test_settling_early_spares_a_long_list(each):
    assert each(["a"] * 50, mode="quorum", quorum=2).state["out"]["succeeded"] == 2
    assert len(shouted()) == 2


def test_at_most_concurrency_items_are_under_way(queuety, each, advance, handler):
    status = each([f"slow{n}" for n in range(5)], handler, concurrency=2)
    for begun in (2, 4, 5):
        assert len(set(shouted())) == begun
        advance(seconds=61)

    assert settle(queuety, status).state["out"]["succeeded"] == 5


def test_items_that_wait_to_try_again_hold_up_no_others(each):
    each([f"slow{n}" for n in range(30)])

    assert len(shouted()) == 30


def test_a_child_finds_its_item_and_gives_back_what_it_wrote(queuety, run, child):
    status = run(queuety.workflow("w").for_each("items", child, "out"), {"items": ["a", "b"], "id": 1})

    assert [result["output"] for result in status.state["out"]["results"]] == [{"loud": "A"}, {"loud": "B"}]
    assert [each.state for each in children(queuety, status)] == [
        {"id": 1, "item": "a", "loud": "A"},
        {"id": 1, "item": "b", "loud": "B"},
    ]


def test_a_reducer_alone_stores_only_its_output(each):
    assert each(["a", "b"], result_key=None, reducer=join).state == {"items": ["a", "b"], "joined": "AB"}
    assert [entry.state for entry in ledger.entries("join")] == [{"items": ["a", "b"]}]


def test_a_reducer_with_a_result_key_stores_both(each, handler):
    state = each(["a"], handler, reducer=tally).state

    assert state["succeeded"] == state["out"]["succeeded"] == 1


def test_a_reducer_runs_on_an_empty_list(each):
    assert each([], result_key=None, reducer=join).state == {"items": [], "joined": ""}


def test_a_reducer_may_jump(queuety, run):
    flow = queuety.workflow("w").for_each("items", shout, reducer=join).then(mark, "skipped").then(mark, "on")

    assert run(flow, {"items": ["a"], "to": "on"}).state.keys() == {"items", "to", "joined", "on"}


def test_a_retry_after_the_reducer_failed_runs_no_item_again(queuety, each, handler):
    failed = each(["a", "b"], handler, reducer=broken_reducer, mode="first_success", concurrency=1)
    mend()

    assert retry(queuety, failed).state["repaired"]
    assert shouted() == ["a"]


def test_collect_false_leaves_the_results_empty_and_keeps_the_rest(each):
    outcome = each(["bad", "a", "b"], collect=False, mode="all_settled").state["out"]

    assert (outcome["results"], outcome["succeeded"], len(outcome["failures"])) == ([], 2, 1)
    assert outcome["winner"] == {"index": 1, "item": "a", "output": "A"}


def test_an_outcome_past_the_size_cap_fails_as_soon_as_that_is_known(queuety, run):
    flow = queuety.workflow("w").max_state_bytes(5000).for_each("items", bulky)
    status = run(flow, {"items": list(range(40))})

    assert (status.status, ledger.count()) == ("failed", 4)
    assert all(words in status.error.message for words in ("collect=False", "reducer", "5,000"))


@pytest.mark.parametrize("way_out", [{"collect": False}, {"reducer": tally}], ids=["collect", "reducer"])
def test_both_ways_around_the_size_cap_work(queuety, run, way_out):
    flow = queuety.workflow("w").max_state_bytes(5000).for_each("items", bulky, **way_out)

    assert run(flow, {"items": list(range(10))}).status == "completed"


def test_the_number_of_items_is_limited_by_default(each):
    status = each([0] * 100_001)

    assert (status.status, shouted()) == ("failed", [])
    assert "max_for_each_items allows 100,000" in status.error.message


@pytest.mark.parametrize("concurrency", [None, 2])
def test_a_retry_keeps_finished_items_and_their_keys(queuety, each, handler, concurrency):
    items = ["a", "b", "bad", *"cdefghij"]
    failed = each(items, handler, concurrency=concurrency)
    assert retry(queuety, failed).status == "failed"
    mend()
    outcome = retry(queuety, failed).state["out"]

    assert ([result["item"] for result in outcome["results"]], outcome["failed"]) == (items, 0)
    assert sorted(shouted()) == sorted([*items, "bad", "bad"])
    assert len({entry.key for entry in ledger.entries("shout")}) == len(items)


def test_a_retry_keeps_to_the_concurrency(queuety, each, advance, handler):
    items = [f"bad and slow {n}" for n in range(5)]
    failed = each(items, handler, mode="first_success", concurrency=2)
    assert retry(queuety, failed).status == "failed"
    assert sorted(shouted()) == sorted(items * 2)
    mend()
    retry(queuety, failed)
    assert sorted(shouted()[10:]) == items[:2]
    advance(seconds=61)

    assert settle(queuety, failed).state["out"]["succeeded"] == 1


def test_a_retry_reaches_a_quorum_with_the_items_that_had_failed(queuety, each, handler):
    failed = each(["bad0", "a", "bad1", "bad2", "b"], handler, mode="quorum", quorum=3, concurrency=1)
    mend()
    outcome = retry(queuety, failed).state["out"]

    assert [result["item"] for result in outcome["results"]] == ["bad0", "a", "bad1"]
    assert shouted()[4:] == ["bad0", "bad1"]


def test_a_cancel_reaches_the_children_that_a_retry_has_not_got_to(queuety, each, child):
    failed = each(["bad and slow"] * 3, child, mode="first_success", concurrency=1)
    mend()
    retry(queuety, failed)
    queuety.cancel_workflow(failed.workflow_id)

    assert settle(queuety, failed).status == "cancelled"
    assert [each.status for each in children(queuety, failed)] == ["cancelled"] * 3
