"""Under a backlog a worker claims, runs and commits jobs in sets. That changes the cost, and no outcome.

What the death of a process does to its set is in test_dead_children.py.
"""

import contextlib
import inspect
import os
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest
from celery import shared_task
from sqlalchemy import text

import queuety_celery
from queuety_celery import Queuety, current_step, step
from queuety_celery.broker.publisher import Publisher
from queuety_celery.worker.executor import Executor
from queuety_celery.worker.sets import MAX_JOBS
from tests.support import history, ledger
from tests.support.racing import ROUNDS
from tests.support.waiting import wait_until

HINTS_ONLY = {"reconcile_seconds": 300, "lease_seconds": 300}


def rest_of_the_set():
    """The keys of the other jobs in this one's set: those that have run, and those that have not.

    Nothing public shows them, and without them these tests could pass with no set at all.
    """
    frame = inspect.currentframe()
    while frame.f_code is not Executor._run_one.__code__:
        frame = frame.f_back
    burst, running = frame.f_locals["burst"], frame.f_locals["claim"]
    unstarted = list(burst.unstarted)
    finished = burst.leased - {running, *unstarted}
    return [[claim.job.key for claim in claims] for claims in (finished, unstarted)]


def work(state, number):
    """The first job to find itself in the middle of a set is the odd one, on every attempt."""
    ledger.record("work", number=number)
    if "oddity" in state:
        chosen, (finished, unstarted) = Path(state["chosen"]), rest_of_the_set()
        if finished and unstarted:
            with contextlib.suppress(FileExistsError):
                chosen.symlink_to(str(number))
                ledger.record("odd", number=number, finished=finished, unstarted=unstarted)
        if chosen.is_symlink() and chosen.readlink().name == str(number):
            ODDITIES[state["oddity"]](number)
    return 2 * number


@step(max_attempts=2, backoff=0)
def work_on_item(state, item):
    return work(state, item)


@step(max_attempts=2, backoff=0)
def work_on_state(state):
    return {"output": work(state, state["number"]), "size": len(state.get("text", ""))}


@step
def follow_up(state):
    ledger.record("follow_up")


def write(number):
    current_step().connection.execute(text("INSERT INTO written VALUES (:number)"), {"number": number})


def write_and_fail_once(number):
    write(number)
    if current_step().attempt == 1:
        raise OSError("not yet")


def freeze_once(number):
    if ledger.wait_for("odd").pid == os.getpid():
        os.killpg(0, signal.SIGSTOP)


def steer(method):
    for workflow_id in one_of_each(ledger.wait_for("odd")):
        getattr(queuety_celery.queuety, method)(workflow_id)


def one_of_each(odd):
    """The workflows of a finished job, of the running one and of an unstarted one. Items have only one."""
    return {odd.finished[0][0], odd.workflow_id, odd.unstarted[-1][0]}


ODDITIES = {
    "block": lambda number: ledger.gate(),
    "fail": lambda number: 1 / 0,
    "write": write,
    "write_and_fail_once": write_and_fail_once,
    "freeze": freeze_once,
    "pause": lambda number: steer("pause_workflow"),
    "cancel": lambda number: steer("cancel_workflow"),
}


@step
def slow_while_the_file_exists(state, item=None):
    ledger.record("work")
    if os.path.exists(state["file"]):
        time.sleep(0.002)


@step
def nap(state):
    time.sleep(state["seconds"])


@step
def held(state):
    ledger.record()
    ledger.gate()


@shared_task(name="sets.ordinary")
def ordinary(label, gate=None):
    ledger.note(label)
    if gate:
        ledger.gate(gate)


class Jobs:
    """A job for each number, with a step after it."""

    def __init__(self, cluster, **payload):
        self.cluster = cluster
        self.ids = self.dispatch(cluster.queuety.workflow("w"), payload)

    def phases(self, ids=None):
        """Of the jobs that are left, by key."""
        query = "SELECT workflow_id, slot, phase FROM queuety_jobs WHERE workflow_id IN %s"
        return {(each, slot): phase for each, slot, phase in self.cluster.sql(query, [ids or self.ids])}

    def wait_for_all(self, but=()):
        ids = [each for each in self.ids if each not in but]
        wait_until(lambda: not self.phases(ids), "the workflows to end", timeout=20)

    def assert_all_succeed(self, repeated=()):
        assert self.outcome() == ({number: 2 * number for number in self.numbers}, {})
        assert runs() == sorted([*self.numbers, *repeated])
        assert followed_up() == self.ids


class Workflows(Jobs):
    numbers = range(150)

    def dispatch(self, builder, payload):
        builder = builder.then(work_on_state).then(follow_up)
        return builder.dispatch_many([{**payload, "number": number} for number in self.numbers])

    def number_of(self, key):
        return self.ids.index(key[0])

    def outcome(self):
        """By number: the outputs, and the types of the errors."""
        self.wait_for_all()
        statuses = dict(enumerate(map(self.cluster.queuety.workflow_status, self.ids)))
        outputs = {n: each.state["output"] for n, each in statuses.items() if each.status == "completed"}
        return outputs, {n: each.error.type for n, each in statuses.items() if each.error}


class Items(Jobs):
    numbers = range(600)

    def dispatch(self, builder, payload):
        builder = builder.for_each("items", work_on_item, "out", mode="all_settled").then(follow_up)
        return [builder.dispatch({**payload, "items": list(self.numbers)})]

    def number_of(self, key):
        return key[1]

    def outcome(self):
        out = self.cluster.queuety.result(self.ids[0], timeout=20)["out"]
        errors = {entry["item"]: entry["error"].partition(":")[0] for entry in out["failures"]}
        return {entry["item"]: entry["output"] for entry in out["results"]}, errors


both_kinds = pytest.mark.parametrize("kind", [Workflows, Items])


def runs():
    return sorted(entry.number for entry in ledger.entries("work"))


def followed_up():
    return sorted(entry.workflow_id for entry in ledger.entries("follow_up"))


def attempts():
    return {entry.attempt for entry in ledger.entries("work")}


@contextlib.contextmanager
def locked(cluster, table, workflow_id):
    row = {"workflows": "id = %s", "jobs": "workflow_id = %s AND slot = -1"}[table]
    with cluster.mysql.connect(cluster.database, autocommit=False) as holder, holder.cursor() as cursor:
        assert cursor.execute(f"SELECT 1 FROM queuety_{table} WHERE {row} FOR UPDATE", [workflow_id])
        yield


@contextlib.contextmanager
def unreadable(cluster, workflow_id):
    [(record,)] = cluster.sql("SELECT record FROM queuety_workflows WHERE id = %s", [workflow_id])
    change = "UPDATE queuety_workflows SET record = %s, revision = revision + 1 WHERE id = %s"
    cluster.sql(change, ["{", workflow_id])
    yield
    cluster.sql(change, [record, workflow_id])


# One job in the middle of a set is odd


@pytest.fixture(scope="module")
def prefork(make_module_cluster):
    """No reconciler makes up for a lost job. A set stays whole for long enough that a test can act on it."""
    cluster = make_module_cluster(burst_seconds=1, **HINTS_ONLY)
    cluster.sql("CREATE TABLE written (number INT)")
    cluster.start_worker(concurrency=3)
    return cluster


@pytest.fixture
def start(prefork, tmp_path):
    """Returns the jobs, and the odd one's entry in the ledger."""

    def start(kind, oddity, cluster=prefork):
        return kind(cluster, oddity=oddity, chosen=str(tmp_path / "chosen")), ledger.wait_for("odd")

    return start


@both_kinds
def test_a_job_that_blocks_holds_up_no_other_and_costs_none_an_attempt(start, kind):
    jobs, _ = start(kind, "block")
    ledger.wait_for("work", len(jobs.numbers))
    wait_until(lambda: list(jobs.phases().values()) == ["leased"], "all the others to be committed")
    ledger.open_gate()

    jobs.assert_all_succeed()
    assert attempts() == {1}


@both_kinds
def test_a_job_that_fails_is_retried_and_fails_alone(start, kind):
    jobs, odd = start(kind, "fail")

    outputs = {number: 2 * number for number in jobs.numbers if number != odd.number}
    assert jobs.outcome() == (outputs, {odd.number: "ZeroDivisionError"})
    assert runs() == sorted([*jobs.numbers, odd.number])


@both_kinds
@pytest.mark.parametrize("oddity", ["write", "write_and_fail_once"])
def test_a_job_that_writes_through_its_connection_writes_once(prefork, start, kind, oddity):
    prefork.sql("DELETE FROM written")
    jobs, odd = start(kind, oddity)

    jobs.assert_all_succeed(repeated=[] if oddity == "write" else [odd.number])
    assert prefork.sql("SELECT number FROM written") == [(odd.number,)]


def test_workflows_that_are_paused_in_a_set_go_on_only_at_the_resume(prefork, start):
    jobs, odd = start(Workflows, "pause")
    paused = one_of_each(odd)
    wait_until(lambda: list(jobs.phases().values()) == ["parked"] * 3, "the others to end")
    assert followed_up() == [each for each in jobs.ids if each not in paused]

    for workflow_id in paused:
        prefork.queuety.resume_workflow(workflow_id)
    jobs.assert_all_succeed()


def test_workflows_that_are_cancelled_in_a_set_get_no_further(prefork, start):
    jobs, odd = start(Workflows, "cancel")
    cancelled = one_of_each(odd)
    jobs.wait_for_all()

    assert [prefork.queuety.workflow_status(each).status for each in cancelled] == ["cancelled"] * 3
    assert followed_up() == [each for each in jobs.ids if each not in cancelled]
    assert len(set(runs())) == len(runs())


def assert_no_further_set_started(jobs, odd):
    later = {
        entry.number for entry in ledger.entries("work") if entry.pid == odd.pid and entry.time > odd.time
    }
    assert later <= set(map(jobs.number_of, odd.unstarted))
    assert len(odd.unstarted) < MAX_JOBS
    assert len(set(runs())) == len(runs())


def test_a_pause_lets_no_further_set_of_items_start_and_the_resume_runs_the_rest_once(prefork, start):
    jobs, odd = start(Items, "pause")
    wait_until(lambda: set(jobs.phases().values()) == {"parked"}, "every job to be parked")
    assert_no_further_set_started(jobs, odd)
    assert len(runs()) < len(jobs.numbers)

    prefork.queuety.resume_workflow(odd.workflow_id)
    jobs.assert_all_succeed()


def test_a_cancel_lets_no_further_set_of_items_start(prefork, start):
    jobs, odd = start(Items, "cancel")
    jobs.wait_for_all()

    assert prefork.queuety.workflow_status(odd.workflow_id).status == "cancelled"
    assert_no_further_set_started(jobs, odd)
    assert len(runs()) < len(jobs.numbers)
    assert not followed_up()


@pytest.mark.parametrize("table", ["workflows", "jobs"])
def test_a_row_that_is_locked_after_its_claim_delays_no_other_workflow(prefork, start, table):
    jobs, odd = start(Workflows, "block")
    with locked(prefork, table, odd.workflow_id):
        ledger.open_gate()
        jobs.wait_for_all(but=[odd.workflow_id])
        assert odd.workflow_id not in followed_up()

    jobs.assert_all_succeed()
    assert attempts() == {1}


def test_a_locked_workflow_does_not_keep_the_others_from_being_handed_back(prefork, start):
    jobs, odd = start(Workflows, "block")
    with locked(prefork, "workflows", stuck := odd.unstarted[0][0]):
        jobs.wait_for_all(but=[odd.workflow_id, stuck])
    ledger.open_gate()

    jobs.assert_all_succeed()
    assert attempts() == {1}


def test_a_record_that_turns_unreadable_after_its_claim_fails_no_other_workflow(prefork, start):
    jobs, odd = start(Workflows, "block")
    with unreadable(prefork, odd.workflow_id):
        ledger.open_gate()
        jobs.wait_for_all(but=[odd.workflow_id])

        assert followed_up() == [each for each in jobs.ids if each != odd.workflow_id]
        assert runs() == list(jobs.numbers)
    prefork.queuety.cancel_workflow(odd.workflow_id)


@pytest.fixture(scope="module")
def two_workers(make_module_cluster):
    cluster = make_module_cluster(burst_seconds=1, lease_seconds=1.5, reconcile_seconds=0.25)
    for worker in [cluster.start_worker(pool="solo", wait=False) for _ in range(2)]:
        worker.wait_until_ready(lambda worker=worker: " ready." in worker.log)
    return cluster


@both_kinds
def test_a_worker_that_thaws_starts_none_of_the_jobs_that_it_has_lost(two_workers, start, kind):
    jobs, odd = start(kind, "freeze", two_workers)
    [frozen] = [worker for worker in two_workers.processes if worker.pid == odd.pid]
    lost = [odd.number, *map(jobs.number_of, odd.finished)]
    unstarted = set(map(jobs.number_of, odd.unstarted))
    try:
        wait_until(lambda: Counter(runs()) >= Counter([*lost, *lost, *unstarted]), "the set to be taken over")
    finally:
        frozen.thaw()
    name = f"worker{two_workers.processes.index(frozen)}@test"
    assert two_workers.app.control.ping([name], timeout=30)  # A solo worker answers only between messages.

    jobs.assert_all_succeed(repeated=lost)
    assert odd.pid not in {entry.pid for entry in ledger.entries("work") if entry.number in unstarted}
    assert attempts() == {1}


# What is claimed together, and what a set survives


@pytest.fixture(scope="module")
def solo(make_module_cluster):
    """Its leases outlast every wait here, so no test passes because a job was taken back."""
    cluster = make_module_cluster(lease_seconds=300)
    cluster.proxy = cluster.start_proxy()
    cluster.start_worker(pool="solo", wait=False)
    cluster.results([cluster.queuety.workflow("w").then(nap).dispatch({"seconds": 0})])
    return cluster


@contextlib.contextmanager
def occupied(cluster):
    """Keep the worker's one process from starting anything."""
    cluster.app.send_task("sets.ordinary", ["occupied", "free"])
    ledger.wait_for("occupied")
    yield
    ledger.open_gate("free")


@contextlib.contextmanager
def noting_leases(cluster):
    """Yields a dict that gains, by token, the (workflow id, position, slot) of the jobs leased together."""
    sets = defaultdict(set)
    cluster.sql("CREATE TABLE leases (token BIGINT, workflow_id BIGINT, position INT, slot BIGINT)")
    for event in ("INSERT", "UPDATE"):
        cluster.sql(f"""
            CREATE TRIGGER lease_by_{event} AFTER {event} ON queuety_jobs FOR EACH ROW INSERT INTO leases
            SELECT NEW.token, NEW.workflow_id, NEW.position, NEW.slot FROM DUAL WHERE NEW.phase = 'leased'
        """)
    try:
        yield sets
        for token, *job in cluster.sql("SELECT * FROM leases"):
            sets[token].add(tuple(job))
    finally:
        for thing in ("TRIGGER lease_by_INSERT", "TRIGGER lease_by_UPDATE", "TABLE leases"):
            cluster.sql(f"DROP {thing}")


@pytest.mark.parametrize(
    "options",
    [{"max_attempts": 1}, {"timeout": 60}, {"concurrency_limit": 5}, {"rate_limit": "1000/s"}],
    ids=lambda options: next(iter(options)),
)
def test_a_step_with_such_an_option_shares_no_set_even_among_its_namesakes(solo, options):
    def flow(**options):
        """Its steps are claimed from the backlog, as a successor, and as items."""
        builder = solo.queuety.workflow("w").then(follow_up, "first", **options).then(follow_up, "plain")
        return builder.then(follow_up, "third", **options).for_each("items", work_on_item, **options)

    usual, special = [], []
    with noting_leases(solo) as sets:
        with occupied(solo):
            for _ in range(4):
                usual += flow().dispatch_many([{"items": [0, 1]}] * 10)
                special += flow(**options).dispatch_many([{"items": [0, 1]}] * 2)
        solo.results([*usual, *special], timeout=20)

    shared = {job for jobs in sets.values() if len(jobs) > 1 for job in jobs}
    assert {position for each, position, _ in shared if each in usual} == {0, 1, 2, 3}
    assert {position for each, position, _ in shared if each in special} <= {1}
    assert len({job for jobs in sets.values() for job in jobs if job[0] in special}) == 5 * len(special)


@pytest.mark.parametrize("damage", ["locked job", "unreadable record"])
def test_a_job_that_cannot_be_claimed_delays_no_other_and_runs_once_it_can(solo, damage):
    with contextlib.ExitStack() as damaged:
        with occupied(solo):
            jobs = Workflows(solo)
            damaged.callback(jobs.wait_for_all)
            # Far enough back to have no hint of its own, for which the one process would wait.
            odd = jobs.ids[-10]
            damaged.enter_context(
                locked(solo, "jobs", odd) if damage == "locked job" else unreadable(solo, odd)
            )
        jobs.wait_for_all(but=[odd])
        assert ledger.labels(odd) == []

    jobs.assert_all_succeed()
    assert attempts() == {1}


def test_a_large_state_among_small_ones_arrives_whole(solo):
    sizes = [70_000 if number % 5 == 4 else number for number in range(100)]
    builder = solo.queuety.workflow("w").then(work_on_state).then(work_on_state)
    with noting_leases(solo) as sets:
        ids = builder.dispatch_many([{"number": 0, "text": '"' * size} for size in sizes])
        states = solo.results(ids, timeout=20)

    assert [(state["text"], state["size"]) for state in states] == [('"' * size, size) for size in sizes]
    kinds = [{each in ids[4::5] for each, _, _ in jobs} for jobs in sets.values()]
    assert {True, False} in kinds


COMMITS = {
    "claim": (Workflows, lambda request: request.count(b"'leased'") > 2 and b"history" not in request),
    "boundary of workflows": (Workflows, lambda request: request.count(b"'step_completed'") > 2),
    "boundary of items": (Items, lambda request: request.count(b"'item_completed'") > 2),
}


@pytest.mark.parametrize("landing_delay", [0, 0.1])
@pytest.mark.parametrize("commit", COMMITS)
def test_a_shared_commit_whose_reply_is_lost_is_found_again(solo, commit, landing_delay):
    (kind, is_the_one), fired = COMMITS[commit], solo.proxy.faults_fired
    solo.proxy.landing_delay = landing_delay
    with occupied(solo):
        jobs = kind(solo)
        solo.proxy.lose_next_commit_reply(when=is_the_one)

    jobs.assert_all_succeed()
    assert solo.proxy.faults_fired == fired + 1
    assert attempts() == {1}
    recorded = "SELECT COUNT(*) FROM queuety_history WHERE workflow_id IN %s AND event = %s"
    assert solo.sql(recorded, [jobs.ids, "step_completed"]) == [(2 * len(jobs.ids),)]
    assert solo.sql(recorded, [jobs.ids, "item_completed"]) == [(len(jobs.numbers) * (kind is Items),)]


@pytest.mark.parametrize("kind", ["workflows", "items"])
def test_the_apps_own_tasks_get_their_turn_during_a_long_backlog(solo, tmp_path, kind):
    (slow := tmp_path / "slow").touch()
    count, builder, payload = 2000, solo.queuety.workflow("w"), {"file": str(slow)}
    if kind == "workflows":
        ids = builder.then(slow_while_the_file_exists).dispatch_many([payload] * count)
    else:
        ids = [
            builder.for_each("items", slow_while_the_file_exists).dispatch({**payload, "items": [0] * count})
        ]

    for turn in range(1, 4):
        ledger.wait_for("work", ledger.count("work") + 1)
        solo.app.send_task("sets.ordinary", ["ordinary"])
        ledger.wait_for("ordinary", turn)
    slow.unlink()

    left = "SELECT 1 FROM queuety_jobs WHERE workflow_id >= %s LIMIT 1"
    wait_until(lambda: not solo.sql(left, ids[:1]), "the backlog to end")
    assert ledger.count("work") == count
    assert ledger.labels()[-1] == "work"


# Several threads, and several dispatchers


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_attempts_that_end_together_in_one_process_share_a_commit(make_cluster, pool):
    cluster = make_cluster(**HINTS_ONLY)
    proxy = cluster.start_proxy()
    cluster.start_worker(pool=pool, concurrency=12, wait=False)
    ids = cluster.queuety.workflow("w").then(held).dispatch_many([{}] * 12)
    ledger.wait_for("held", len(ids))  # All run at once, so no two are in one set.
    proxy.commit_delay = 0.1  # The others end while the first commit is under way.
    ledger.open_gate()

    wait_until(lambda: not cluster.sql("SELECT 1 FROM queuety_jobs"), "the workflows to end")
    assert sum(history.commits(cluster)) == ledger.count("held") == len(ids)
    assert len(history.commits(cluster)) <= len(ids) / 2


def test_dispatchers_that_race_with_the_end_of_a_backlog_leave_no_job_stranded(make_cluster, monkeypatch):
    burst_seconds, dispatchers = 0.01, 6
    cluster = make_cluster(burst_seconds=burst_seconds, **HINTS_ONLY)
    cluster.start_worker(concurrency=2)
    messages, send_tasks = [], Publisher.send_tasks
    monkeypatch.setattr(
        Publisher, "send_tasks", lambda self, sent: messages.extend(sent) or send_tasks(self, sent)
    )
    # Each client has its own idea of whether there is a backlog.
    clients = [Queuety(cluster.app, **cluster.settings) for _ in range(dispatchers)]
    for client in clients:
        cluster.callback(client.close)
        client.list_workflows()

    def dispatch_for_a_while(client, seconds, random):
        builder, until, ids = client.workflow("w").then(follow_up), time.monotonic() + seconds, []
        while time.monotonic() < until:
            ids.append(builder.dispatch())
            time.sleep(random.uniform(0, burst_seconds))
        return ids

    # Any later hint would rescue a stranded job. So each round stops at about the time that its backlog ends.
    random, ids = Random(0), []
    with ThreadPoolExecutor(dispatchers) as threads:
        for number in range(ROUNDS):
            busy = 6 * burst_seconds
            cluster.queuety.workflow("nap").then(nap).dispatch_many([{"seconds": busy}] * 2)
            seconds = busy * random.uniform(0.8, 2)
            for dispatched in [
                threads.submit(dispatch_for_a_while, client, seconds, Random(random.random()))
                for client in clients
            ]:
                ids += dispatched.result()
            wait_until(lambda: not cluster.sql("SELECT 1 FROM queuety_jobs"), f"round {number} to end")

    assert followed_up() == sorted(ids)
    assert 2 * ROUNDS < len(messages) < len(ids)  # Some dispatches sent a message, and some sent none.
