"""What goes into the state comes back equal, or is refused with its path."""

import datetime as dt
import uuid
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kombu.utils.json import register_type

from queuety_celery import QueuetyError, UnstorableValue, step
from tests.support import ledger

register_type(Fraction, "tests.fraction", str, Fraction)

STORABLE = {
    "key order": {"z": 1, "a": 2, "mm": 3, "b": 4},
    "big integers": [2**64 + 1, -(10**40)],
    "floats": [0.1 + 0.2, 1e-320, 1.7976931348623157e308, -0.0, 1.0],
    "booleans": [True, False, 1, 0, None],
    "awkward text": "nul \0 emoji 🎉 quote ' \" backslash \\ percent %s \u2028",
    "SQL's own marks": ["\\", "\\'", "''", "'); DROP TABLE queuety_jobs; --", "%(id)s :id {jobs} [ids]"],
    "aware datetime": dt.datetime(2030, 1, 2, 3, 4, 5, 678901, dt.timezone(dt.timedelta(hours=5.5))),
    "naive datetime": dt.datetime(2030, 1, 2, 3, 4, 5),
    "date and time": [dt.date(2030, 1, 2), dt.time(3, 4, 5, 6)],
    "decimal": Decimal("19.900"),
    "uuid": uuid.UUID("12345678-1234-5678-1234-567812345678"),
    "bytes": [b"plain", bytes(range(256))],
    "registered with kombu": Fraction(1, 3),
    "like a kombu tag": {"__type__": "decimal", "__value__": "1.5"},
    "like an unknown kombu tag": {"__type__": "mystery", "__value__": {"__type__": "x", "__value__": 1}},
}
CIRCULAR = []
CIRCULAR.append(CIRCULAR)
UNSTORABLE = {"set": {1}, "object": object(), "tuple key": {(1, 2): 3}, "circular": CIRCULAR}


@step
def echo(state):
    return {"echo": state["value"]}


@step(backoff=0)
def return_unstorable(state):
    ledger.record()
    return {"fine": 1, "orders": [{"tags": UNSTORABLE[state["kind"]]}]}


@step(backoff=0)
def pad(state):
    ledger.record()
    return {f"padding_{len(state)}": "x" * state["size"]}


@pytest.mark.parametrize("kind", STORABLE)
def test_a_value_comes_back_exactly(queuety, run, kind):
    state = run(queuety.workflow("w").then(echo), {"value": STORABLE[kind]}).state

    assert repr(state["value"]) == repr(state["echo"]) == repr(STORABLE[kind])


keys = st.text() | st.sampled_from(["__type__", "__value__"])
values = st.recursive(
    st.one_of(
        *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), keys),
        *(st.binary(), st.uuids(), st.dates(), st.times(), st.datetimes(), st.decimals(allow_nan=False)),
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=10,
)


@settings(max_examples=50, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(value=values)
def test_any_nesting_of_storable_values_comes_back_equal(queuety, run, value):
    assert run(queuety.workflow("w").then(echo), {"value": value}).state == {"value": value, "echo": value}


@step
def overwrite(state):
    return {"first": "new", "last": 1}


@pytest.mark.parametrize("key", ["plain", '🎉 " \\ \0', "lone \ud800 surrogate"], ids=ascii)
def test_an_output_replaces_its_own_keys_and_leaves_the_rest_exactly_as_it_was(queuety, run, key):
    payload = {"first": "old", key: {"first": key, "huge": 10**4000, **STORABLE}}
    state = run(queuety.workflow("w").then(overwrite), payload).state

    assert repr(state) == repr(payload | {"first": "new", "last": 1})


def test_tuples_come_back_as_lists_and_number_keys_as_strings(queuety, run):
    assert run(queuety.workflow("w").then(echo), {"value": {1: (2, 3)}}).state["echo"] == {"1": [2, 3]}


@pytest.mark.parametrize(
    "value", [float("inf"), "lone \ud800 surrogate", {1: "number", "1": "text"}, {None: 1}], ids=ascii
)
def test_a_borderline_value_is_refused_or_comes_back_equal(queuety, run, value):
    try:
        status = run(queuety.workflow("w").then(echo), {"value": value})
    except UnstorableValue as error:
        assert "value" in str(error)
    else:
        assert status.state["echo"] == value


@pytest.mark.parametrize("kind", UNSTORABLE)
def test_dispatch_refuses_an_unstorable_value_by_its_path(queuety, kind):
    with pytest.raises(UnstorableValue, match=r"orders.*0.*tags"):
        queuety.workflow("w").then(echo).dispatch({"orders": [{"tags": UNSTORABLE[kind]}]})

    assert queuety.list_workflows() == []


@pytest.mark.parametrize("kind", UNSTORABLE)
def test_an_unstorable_output_fails_the_step_without_retries(queuety, run, kind):
    status = run(queuety.workflow("w").then(return_unstorable), {"kind": kind})

    assert (status.status, status.state, ledger.count()) == ("failed", {"kind": kind}, 1)
    assert "tags" in status.error.message


def test_a_payload_with_a_control_key_is_refused(queuety):
    with pytest.raises(QueuetyError, match="_secret"):
        queuety.workflow("w").then(echo).dispatch({"_secret": 1})


@pytest.mark.parametrize("payload", [[1], [], "text"])
def test_a_payload_must_be_a_dict(queuety, payload):
    with pytest.raises(QueuetyError, match="dict"):
        queuety.workflow("w").then(echo).dispatch(payload)


def test_a_payload_over_the_cap_is_refused(make_queuety):
    with pytest.raises(QueuetyError, match="max_state_bytes"):
        make_queuety(max_state_bytes=1000).workflow("w").then(echo).dispatch({"value": "x" * 1000})


@pytest.mark.parametrize(("size", "failing_step"), [(2000, "pad"), (600, "pad_2")])
def test_an_output_or_a_state_over_the_cap_fails_without_retries(make_queuety, size, failing_step):
    queuety = make_queuety(max_state_bytes=1000)
    workflow_id = queuety.workflow("w").then(pad).then(pad).dispatch({"size": size})
    queuety.run_until_idle()

    error = queuety.workflow_status(workflow_id).error
    assert (error.step, ledger.count(failing_step)) == (failing_step, 1)
    assert "max_state_bytes" in error.message


def test_a_state_just_under_the_default_cap_is_stored_even_if_sql_must_escape_all_of_it(queuety, run):
    quotes = "'" * (8 * 2**20 - 100)
    status = run(queuety.workflow("w").then(pad), {"size": 1, "quotes": quotes})

    assert status.status == "completed"
    assert len(status.state["quotes"]) == len(quotes)
