"""The upgrade from version 0001 of the tables: stop the workers, migrate, start."""

import contextlib
import functools
import json
import random
import shutil
import time
from collections import Counter

import pytest
import sqlalchemy
from celery import Celery

from queuety_celery import ConfigurationError
from tests.support.waiting import wait_until
from tests.upgrade import databases, flows, old_client
from tests.upgrade.databases import dump, query, tables_that_differ
from tests.upgrade.flows import CASES
from tests.upgrade.old_release import OldRelease, leave_in_flight

GRANT = "SELECT, INSERT, UPDATE, DELETE, CREATE, INDEX, ALTER"

only_mysql = pytest.mark.parametrize("backend", ["mysql"], indirect=True)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return OldRelease(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def old_process(release):
    with release.client() as call:
        yield call


@pytest.fixture(scope="module")
def remains_by_backend(release, old_process, make_module_cluster, _create_database):
    @functools.cache
    def remains(backend):
        cluster = make_module_cluster(imports=[flows.__name__])
        return leave_in_flight(release, old_process, cluster, _create_database(backend))

    return remains


@pytest.fixture
def remains(remains_by_backend, backend):
    return remains_by_backend(backend)


@pytest.fixture
def journal(remains, tmp_path, monkeypatch):
    monkeypatch.setenv(flows.JOURNAL_VARIABLE, str(tmp_path / "journal"))
    return shutil.copy(remains.journal, tmp_path / "journal")


@pytest.fixture
def copy_remains(remains, backend, _create_database):
    def copy():
        databases.copy(remains.database_url, url := _create_database(backend))
        return url

    return copy


@pytest.fixture
def database_url(copy_remains):
    return copy_remains()


@pytest.fixture
def queuety(make_queuety):
    return make_queuety(Celery(broker="memory://", set_as_current=False))


def exports(queuety):
    ids = [each.workflow_id for each in queuety.list_workflows(limit=1_000)]
    return {workflow_id: queuety.export_workflow(workflow_id) for workflow_id in ids}


def steer(queuety, remains):
    for name, case in CASES.items():
        case.after(queuety, remains.ids[name])


def unsettled(queuety):
    return {each.name for each in queuety.list_workflows(limit=1_000) if not each.settled}


TIMED = {name for name, case in CASES.items() if case.timed}


def ending(queuety, workflow_id):
    status = queuety.workflow_status(workflow_id)
    simplify = {
        "out": lambda outcome: [result["output"] for result in outcome["results"]],
        "ids": len,
        "states": lambda states: list(states.values()),
    }
    state = {key: simplify[key](value) if key in simplify else value for key, value in status.state.items()}
    return status.status, status.error and status.error.type, state


def assert_ended_rightly(queuety, remains, journal, names):
    finished = flows.journal(journal, "finished")
    runs = Counter(tuple(entry["work"]) for entry in finished)
    for name in names:
        case, workflow_id = CASES[name], remains.ids[name]
        state = case.payload | {"first": True} | case.adds
        state = {key: value for key, value in state.items() if value is not ...}
        assert (name, *ending(queuety, workflow_id)) == (name, case.ends, case.error, state)
        if case.undone:  # A compensation runs under the name of its step, once that has run.
            steps = [entry["work"][1] for entry in finished if entry["work"][0] == workflow_id]
            assert (name, steps) == (name, [*reversed(case.undone), *case.undone])
            runs.subtract((workflow_id, step, None, None) for step in case.undone)

    assert [work for work, times in runs.items() if times > 1] == []
    keys = {tuple(entry["work"]): entry["key"] for entry in finished}
    for hung in flows.journal(journal, "hung"):
        assert keys[tuple(hung["work"])] == hung["key"]


@pytest.fixture
def finish(queuety, advance, remains, journal):
    """Finish every workflow in this process, and check how each ended."""

    def finish():
        steer(queuety, remains)
        queuety.run_until_idle()
        assert unsettled(queuety) == TIMED
        advance(days=1, seconds=1)
        assert unsettled(queuety) == set()
        assert_ended_rightly(queuety, remains, journal, CASES)

    return finish


def test_the_old_release_left_what_the_cases_describe(release, remains):
    url = remains.database_url
    assert databases.version(url) == "0001"
    assert {entry["package"] for entry in flows.journal(remains.journal, "finished")} == {release.package}
    left = {name: remains.exports[workflow_id]["status"] for name, workflow_id in remains.ids.items()}
    assert left == {name: case.left for name, case in CASES.items()}
    jobs = query(url, "SELECT phase, role FROM queuety_jobs")
    assert {phase for phase, _ in jobs} >= {"timed", "hinted", "leased", "parked", "held"}
    assert {role for _, role in jobs} >= {"step", "item", "reducer", "compensation", "look", "deadline"}
    assert remains.hints

    # In a burst, the job's row stays at the step where the burst began.
    burst = remains.ids["expired lease in a burst"]
    [(position,)] = query(url, f"SELECT position FROM queuety_jobs WHERE workflow_id = {burst}")
    [(record,)] = query(url, f"SELECT record FROM queuety_workflows WHERE id = {burst}")
    assert position < json.loads(record)["position"]


def test_until_the_migration_a_call_says_to_migrate_and_changes_nothing(queuety, database_url, remains):
    before = dump(database_url)
    for call in (
        lambda: queuety.workflow_status(remains.ids["due call"]),
        queuety.workflow("new").then(flows.left).dispatch,
        queuety.run_until_idle,
    ):
        with pytest.raises(ConfigurationError, match="queuety migrate"):
            call()

    assert tables_that_differ(before, dump(database_url)) == []


def test_the_migration_refuses_while_a_lease_is_live_and_changes_nothing(queuety, database_url, remains):
    def let_the_lease_end(at):
        with databases.connect(database_url) as connection:
            connection.exec_driver_sql(
                f"UPDATE queuety_jobs SET lease_until = {round(at * 1e6)} "
                f"WHERE workflow_id = {remains.ids['expired lease']} AND token IS NOT NULL"
            )

    let_the_lease_end(time.time() + 600)  # As a worker that is still running would have renewed it.
    before = dump(database_url)

    with pytest.raises(ConfigurationError, match=r"(?i)\blease"):
        queuety.migrate()
    assert tables_that_differ(before, dump(database_url)) == []

    let_the_lease_end(time.time() - 1)
    queuety.migrate()
    assert databases.version(database_url) > "0001"


def test_workflows_in_flight_finish_and_no_finished_step_runs_again(queuety, remains, finish):
    queuety.migrate()
    finish()

    stream = queuety.stream(remains.ids["stream"])
    assert [chunk.text for chunk in stream] == ['"one" ', "two\\ ", "three"]


@only_mysql
def test_a_new_worker_takes_over_with_the_old_hints_still_queued(
    make_cluster, database_url, remains, journal
):
    cluster = make_cluster(imports=[flows.__name__], database_url=database_url)
    with cluster.redis.client() as redis:
        redis.rpush(flows.LATER, *remains.hints)
    cluster.queuety.migrate()
    cluster.start_worker(queues=["celery", flows.LATER])
    steer(cluster.queuety, remains)

    wait_until(lambda: unsettled(cluster.queuety) == TIMED, "all but the timed to end", interval=0.2)
    assert_ended_rightly(cluster.queuety, remains, journal, [name for name in CASES if name not in TIMED])


@pytest.mark.parametrize("by", ["the old release", "this one"])
def test_a_cancel_stops_a_grandchild_that_the_old_release_started(
    old_process, queuety, database_url, remains, journal, by
):
    if by == "the old release":
        old_process("cancel", database_url, remains.ids["grandchild"])
    queuety.migrate()
    queuety.cancel_workflow(remains.ids["grandchild"])

    queuety.run_until_idle()

    grandchild, child = queuety.list_workflows(name="child of grandchild")
    assert (grandchild.status, child.status) == ("cancelled", "cancelled")
    assert grandchild.workflow_id not in [entry["work"][0] for entry in flows.journal(journal, "finished")]


def test_a_damaged_record_or_definition_does_not_stop_the_migration(queuety, database_url, remains):
    damaged = {remains.ids[name] for name in ("approval", "expired lease")}
    with databases.connect(database_url) as connection:
        connection.exec_driver_sql(f"UPDATE queuety_workflows SET record = '[' WHERE id = {max(damaged)}")
        digest = remains.exports[min(damaged)]["definition_hash"]
        connection.exec_driver_sql(f"UPDATE queuety_definitions SET document = '[' WHERE hash = '{digest}'")

    queuety.migrate()

    assert {
        each.workflow_id for each in queuety.list_workflows(limit=1_000) if each.definition_error
    } == damaged


def test_the_migration_changes_no_finished_export_and_moves_no_workflow(queuety, remains):
    queuety.migrate()
    migrated = exports(queuety)

    assert migrated.keys() == remains.exports.keys()
    for workflow_id, old in remains.exports.items():
        new = migrated[workflow_id]
        if not old["finished_at"]:  # It may have been told that its lease was lost.
            new["history"] = new["history"][: len(old["history"])]
        assert new == old


def test_an_old_workflow_can_be_forked_and_keeps_its_idempotency_key(queuety, remains, journal):
    queuety.migrate()
    case, workflow_id = CASES["completed"], remains.ids["completed"]

    again = flows.builder_of(queuety, "completed").dispatch(case.payload, idempotency_key="completed")
    assert again == workflow_id
    assert queuety.workflow_state_at(workflow_id, "first") == case.payload | {"first": True}
    fork = queuety.fork_workflow(workflow_id, "first")
    assert fork > max(remains.exports)
    queuety.run_until_idle()
    assert ending(queuety, fork) == ending(queuety, workflow_id)


def test_every_use_by_the_old_release_works_until_the_migration(old_process, database_url, remains):
    assert old_process("try_every_use", database_url, remains.ids) == dict.fromkeys(old_client.USES)


@pytest.mark.parametrize("started", ["before", "after"])
def test_after_the_migration_an_old_process_fails_and_changes_nothing(
    release, old_process, queuety, database_url, remains, started
):
    if started == "before":  # It has checked the schema, and has connections and definitions at hand.
        old_process("dispatch", database_url, "due call")
        old_process("export", database_url)
    queuety.migrate()
    before = dump(database_url)

    with contextlib.nullcontext(old_process) if started == "before" else release.client() as call:
        errors = call("try_every_use", database_url, remains.ids)

    assert [use for use in old_client.USES if not errors[use]] == []
    assert tables_that_differ(before, dump(database_url)) == []


@only_mysql
def test_the_documented_grant_is_enough_to_upgrade_and_to_start_afresh(
    mysql, make_queuety, database_url, empty_database_url
):
    for url in map(sqlalchemy.make_url, (database_url, empty_database_url)):
        user = f"user_{url.database}"
        mysql.execute(f"CREATE USER {user}")
        mysql.execute(f"GRANT {GRANT} ON {url.database}.* TO {user}")
        queuety = make_queuety(database_url=url.set(username=user))
        queuety.migrate()
        assert (
            queuety.workflow_status(queuety.workflow("new").then(flows.left).dispatch()).status == "running"
        )

    assert databases.schema(database_url) == databases.schema(empty_database_url)
    assert databases.version(database_url) > "0001"


class CutShort(Exception):
    pass


@contextlib.contextmanager
def watching_writes(cut_after=lambda writes: False):
    """Gives the statements that change something, each with how often it has come so far.

    The first time that `cut_after(writes)` is true, the last of them raises `CutShort`.
    """
    writes, counts, armed = [], Counter(), True

    def after_execute(connection, cursor, statement, *_):
        nonlocal armed
        if armed and statement.split()[0].upper() not in ("SELECT", "SHOW", "DESCRIBE", "SET"):
            counts[statement] += 1
            writes.append((statement, counts[statement]))
            if cut_after(writes):
                armed = False
                raise CutShort

    sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", after_execute)
    try:
        yield writes
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "after_cursor_execute", after_execute)


@pytest.fixture
def migrate(make_queuety):
    """Migrate as a new process would."""

    def migrate(url):
        with contextlib.closing(make_queuety(database_url=url)) as queuety:
            queuety.migrate()

    return migrate


@pytest.fixture
def contents(make_queuety):
    return lambda url: (databases.schema(url), exports(make_queuety(database_url=url)))


@pytest.fixture
def uncut(copy_remains, migrate, contents):
    """The writes of a migration that is left alone, and what it leads to."""
    url = copy_remains()
    with watching_writes() as writes:
        migrate(url)
    assert writes, "The migration wrote nothing through SQLAlchemy, so it cannot be cut short"
    return writes, contents(url)


@only_mysql
def test_a_migration_that_is_cut_short_after_each_statement_in_turn_resumes(
    database_url, make_queuety, migrate, contents, uncut, finish
):
    """Each run gets one statement further. One that is repeated for many rows is cut the first two times."""
    cuts = set()

    def is_new(writes):
        _, times = writes[-1]
        return writes[-1] not in cuts and times <= 2

    while True:
        with watching_writes(is_new) as writes, contextlib.suppress(CutShort):
            migrate(database_url)
            break
        cuts.add(writes[-1])
        if databases.version(database_url) == "0001":
            halfway = make_queuety(database_url=database_url)
            with contextlib.closing(halfway), pytest.raises(ConfigurationError, match="queuety migrate"):
                halfway.list_workflows()

    assert cuts
    assert contents(database_url) == uncut[1]
    finish()


@only_mysql
def test_a_migration_that_is_cut_short_once_resumes(copy_remains, migrate, contents, uncut):
    writes, expected = uncut
    for number in random.Random(0).sample(range(len(writes)), min(len(writes), 3)):
        url = copy_remains()
        with pytest.raises(CutShort), watching_writes(lambda done, number=number: len(done) > number):
            migrate(url)
        migrate(url)

        assert contents(url) == expected, f"after a cut at {writes[number]}"
