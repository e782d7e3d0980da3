"""What goes into the state comes back as it was, or is refused with its path."""

import datetime as dt
import enum
import functools
import importlib
import subprocess
import sys
import time
import uuid
from collections import OrderedDict, defaultdict, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest
from dateutil import tz
from django.utils.functional import lazy
from django.utils.safestring import mark_safe
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kombu.utils.json import register_type
from markupsafe import Markup

from queuety_celery import QueuetyError, UnstorableValue, step
from tests.support import ledger
from tests.support.values import EVERYDAY, MEETING, NEW_YORK, Card, Line, Status

only_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)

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
    **EVERYDAY,
}
CIRCULAR = []
CIRCULAR.append(CIRCULAR)
UNSTORABLE = {"object": object(), "object as a key": {object(): 3}, "circular": CIRCULAR}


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


def exactly(value):
    """A form that is equal only for values of the same types, with the same order, zone and fold."""
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, map(exactly, value)))
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), list(map(exactly, value.items()))
    return type(value), list(map(exactly, value)) if isinstance(value, list | tuple) else repr(value)


texts = st.text(max_size=5) | st.sampled_from(["__type__", "__value__", "queuety.tuple"])
zones = st.none() | st.sampled_from([dt.UTC, NEW_YORK, dt.timezone(dt.timedelta(hours=-3.5), "NST")])
hashables = st.recursive(
    st.one_of(
        *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), texts),
        *(st.binary(), st.uuids(), st.decimals(allow_nan=False), texts.map(Path), st.timedeltas()),
        *(st.dates(), st.times(timezones=zones), st.datetimes(timezones=zones)),
        st.sampled_from([*EVERYDAY["enums"], Card("4111")]),
    ),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2) | st.builds(Line, inner, inner),
    max_leaves=3,
)
values = st.recursive(
    hashables | st.sets(hashables, max_size=3) | st.binary().map(bytearray),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner),
        dicts := st.dictionaries(texts | hashables, inner, max_size=3),
        dicts.map(lambda entries: defaultdict(list, entries)),
    ),
    max_leaves=6,
)


@only_sqlite
@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(value=values)
def test_any_nesting_of_storable_values_comes_back_exactly(queuety, run, value):
    state = run(queuety.workflow("w").then(echo), {"value": value}).state

    assert exactly(state) == exactly({"value": value, "echo": value})


@step
def plan_the_order(state):
    return {
        "next_hour": (state["meeting"] + dt.timedelta(days=7)).astimezone(NEW_YORK).hour,
        "price": 100 - state["discounts"].get(7, 0),
        "paid": state["status"] is Status.PAID,
    }


@pytest.mark.parametrize(("key", "expected"), [("next_hour", 9), ("price", 70), ("paid", True)])
def test_a_step_computes_with_a_zone_a_number_key_and_an_enum(queuety, run, key, expected):
    payload = {"meeting": MEETING, "discounts": {7: 30}, "status": Status.PAID}

    assert run(queuety.workflow("w").then(plan_the_order), payload).state[key] == expected


class UserId(int):
    """It adds nothing."""


class Cents(int):
    def __str__(self):
        return f"{self / 100:.2f}"


class Labelled(str):
    pass


class Moment(dt.datetime):
    def tomorrow(self):
        return self + dt.timedelta(days=1)


class Attributes(dict):
    __getattr__ = dict.get


class Record(tuple):
    _fields = ("a",)


class Ratio(Fraction):
    def inverse(self):
        return 1 / self


class Secret(str):
    def reveal(self):
        return str(self)


register_type(Secret, "tests.secret", lambda secret: secret[::-1], lambda text: Secret(text[::-1]))


def labelled(text):
    value = Labelled(text)
    value.language = "en"
    return value


def subclass(base, *arguments):
    return type("Special", (base,), {"extra": lambda self: None})(*arguments)


@only_sqlite
@pytest.mark.parametrize(
    ("value", "base"),
    [
        (mark_safe("<b>"), "<b>"),
        (OrderedDict(b=1, a=(2,)), {"b": 1, "a": (2,)}),
        (UserId(7), 7),
        ({Labelled("é"): 1}, {"é": 1}),
        (lazy(str, str)("text"), "text"),
        (dt.datetime(2027, 1, 1, tzinfo=tz.tzutc()), dt.datetime(2027, 1, 1, tzinfo=dt.UTC)),
        (Secret("registered"), Secret("registered")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_subclass_comes_back_as_a_base_that_is_like_it_or_as_itself_if_registered(
    queuety, run, value, base
):
    assert exactly(run(queuety.workflow("w").then(echo), {"value": value}).state["echo"]) == exactly(base)


CHANGED = {
    "int": Cents(150),
    "str with attributes": labelled("text"),
    "escaping str": Markup("<b>"),
    "datetime": Moment(2027, 1, 1),
    "dict": Attributes(a=1),
    "registered type": Ratio(1, 3),
    "float": subclass(float, 1.5),
    "bytes": subclass(bytes, b"x"),
    "list": subclass(list),
    "Decimal": subclass(Decimal, "1.5"),
    "struct_time": time.gmtime(0),
    "defaultdict's factory": defaultdict(lambda: 5),
    "nameless namedtuple": namedtuple("Row", "a")(1),
    "tuple with fields of its own making": Record([1]),
    "dateutil's zone": dt.datetime(2027, 3, 10, tzinfo=tz.gettz("America/New_York")),
    "key": {Cents(1): 1},
    "member of a set": {Cents(1)},
}


@only_sqlite
@pytest.mark.parametrize("kind", CHANGED)
def test_what_would_come_back_changed_is_refused_by_its_path(queuety, kind):
    with pytest.raises(UnstorableValue, match=r"payload\['orders'\]\[0\].* cannot be stored"):
        queuety.workflow("w").then(echo).dispatch({"orders": [CHANGED[kind]]})


@step
def return_a_number_key(state):
    return {7: 30}


@only_sqlite
def test_a_key_of_the_state_must_be_a_string(queuety, run):
    flow = queuety.workflow("w").then(return_a_number_key)
    for key in (7, Status.PAID):
        with pytest.raises(UnstorableValue, match=r"payload\[.*(7|PAID).*must be a string"):
            flow.dispatch({"fine": 1, key: 30})

    assert "output[7]" in run(flow).error.message
    handed_over = run(queuety.workflow("parent").start_workflows("items", flow), {"items": [{7: 30}]})
    assert "its key 7 is not a string" in handed_over.error.message


SCRIPT = """
import enum, sys
from queuety_celery import Queuety

Plan = enum.Enum("Plan", "PRO")
if __name__ == "__main__":
    Queuety(database_url=sys.argv[1]).workflow("w").delay(1).dispatch({"plan": Plan.PRO})
"""


@only_sqlite
def test_an_enum_of_a_script_is_read_where_the_script_is_imported(
    queuety, database_url, tmp_path, monkeypatch
):
    (tmp_path / "shop_script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, tmp_path / "shop_script.py", database_url], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    module, [dispatched] = importlib.import_module("shop_script"), queuety.list_workflows()

    assert queuety.workflow_status(dispatched.workflow_id).state["plan"] is module.Plan.PRO


@only_sqlite
def test_an_enum_that_a_function_made_comes_back_as_itself(queuety, run):
    class Local(enum.Enum):
        ONE = 1

    assert run(queuety.workflow("w").then(echo), {"value": Local.ONE}).state["echo"] is Local.ONE


@only_sqlite
@pytest.mark.parametrize("wrap", [lambda inner: (inner,), lambda inner: {1: inner}], ids=["tuple", "key"])
def test_a_tag_does_not_count_towards_the_depth(queuety, run, wrap):
    value = functools.reduce(lambda inner, _: wrap(inner), range(99), 1)

    assert run(queuety.workflow("w").then(echo), {"value": value}).state["echo"] == value
    with pytest.raises(UnstorableValue, match="100 deep"):
        queuety.workflow("w").then(echo).dispatch({"value": wrap(value)})


@step
def overwrite(state):
    return {"first": "new", "last": 1}


@pytest.mark.parametrize("key", ["plain", '🎉 " \\ \0', "lone \ud800 surrogate"], ids=ascii)
def test_an_output_replaces_its_own_keys_and_leaves_the_rest_exactly_as_it_was(queuety, run, key):
    payload = {"first": "old", key: {"first": key, "huge": 10**4000, **STORABLE}}
    state = run(queuety.workflow("w").then(overwrite), payload).state

    assert repr(state) == repr(payload | {"first": "new", "last": 1})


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
