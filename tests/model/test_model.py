"""Random workflows, run in random order among random faults and commands, against a reference interpreter.

    QUEUETY_TEST_MODEL_CASES=20000 QUEUETY_TEST_MODEL_SEED=7 pytest tests/model -s -k sqlite

`-s` shows how often each step, command and fault occurred. A failure prints its plan and all that happened.
"""

import contextlib
import logging
import os
import random
import tempfile
import time
from collections import Counter

import pytest
import sqlalchemy
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from queuety_celery import Queuety
from tests.model.plans import KINDS, plans
from tests.model.questions import REFUSED, TAKEN, plan_that_asks_often
from tests.model.simulation import Simulation

CASES = {"sqlite": 400, "mysql": 40}
COMMANDS = ("pause", "resume", "retry", "cancel", "signal")
MUST_OCCUR = {
    "step": KINDS,
    "command": (*COMMANDS, "tick"),
    "command in a handler": COMMANDS,
    "handler": ("work", "part", "reducer", "condition", "undo", "on_cancel", "on_failure"),
    "event": ("attempt_failed", "postponed", "lease_lost", "compensated", "cleanup_failed"),
    "fault": (
        "stale or repeated hint",
        "jobs overlapping",
        "late or fenced result",
        "result ahead of a cancel's job",
    ),
    "sharing": ("commit of several workflows", "backlog hint", "start after a pause or an end"),
    "outcome": ("completed", "failed", "cancelled"),
}


@pytest.fixture
def url(backend, request):
    if backend == "mysql":
        yield request.getfixturevalue("empty_database_url")
        return
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as directory:
        yield f"sqlite:///{directory}/flows.db"


@pytest.fixture
def connection(url):
    engine = sqlalchemy.create_engine(url.replace("mysql:", "mysql+pymysql:"), isolation_level="AUTOCOMMIT")
    with contextlib.closing(engine.raw_connection()) as connection:
        yield connection
    engine.dispose()


@pytest.fixture
def queuety(url, caplog):
    caplog.set_level(logging.ERROR, "queuety_celery")
    # So long that a burst never ends by the real clock.
    with contextlib.closing(Queuety(database_url=url, burst_seconds=20)) as queuety:
        queuety.run_until_idle()
        yield queuety


@pytest.mark.timeout(0 if "QUEUETY_TEST_MODEL_CASES" in os.environ else 120)
def test_the_engine_does_what_the_reference_allows(backend, queuety, connection):
    cases = int(os.environ.get("QUEUETY_TEST_MODEL_CASES", CASES[backend]))
    counts, began = Counter(), time.monotonic()

    @seed(int(os.environ.get("QUEUETY_TEST_MODEL_SEED", "1")))
    @settings(
        max_examples=cases,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(plans(), st.integers(0, 2**32))
    def check(plan, schedule):
        counts["total", "cases"] += 1
        with pytest.MonkeyPatch.context() as patch:
            Simulation(queuety, connection, f"{schedule} {plan}", counts).play(plan, patch)

    check()

    print(f"\n{backend}, {time.monotonic() - began:.0f} s")
    for group in sorted({group for group, _ in counts}):
        print(
            f"{group}:", ", ".join(f"{name} {n:,}" for (g, name), n in sorted(counts.items()) if g == group)
        )
    if cases >= CASES["sqlite"]:
        assert not [
            (group, name) for group in MUST_OCCUR for name in MUST_OCCUR[group] if not counts[group, name]
        ]


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_an_answer_reaches_only_the_question_that_it_is_for(queuety, connection):
    counts = Counter()
    for case in range(100):
        schedule = f"{os.environ.get('QUEUETY_TEST_MODEL_SEED', '1')} {case}"
        plan = plan_that_asks_often(random.Random(schedule))
        simulation = Simulation(queuety, connection, schedule, counts)
        # Enough for an answer to be overtaken by a deadline and a retry before a worker gets to it.
        simulation.meddling_rate, simulation.meddles_left = 0.7, 60
        with pytest.MonkeyPatch.context() as patch:
            simulation.play(plan, patch)

    print({verdict: n for (group, verdict), n in counts.items() if group == "answer"})
    assert [verdict for verdict in (*TAKEN, *REFUSED) if not counts["answer", verdict]] == []
