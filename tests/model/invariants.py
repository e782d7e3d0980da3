"""What must be true of the tables: after each commit, after each job, and when nothing is due."""

import json
from typing import NamedTuple

from queuety_celery.store.db.transaction import BacklogHint
from tests.model import rules
from tests.model.plans import WAITS

TABLES = (
    *("workflows", "state_layers", "key_lists", "jobs", "history", "joins", "parts", "links"),
    *("signals", "chunks", "limits", "tickets"),
)


class Event(NamedTuple):
    id: int
    workflow_id: int
    name: str
    position: int
    step_seq: int
    details: dict
    data: object
    after_handler: bool


class Row(NamedTuple):
    name: str
    parent_id: int
    status: str
    cleanup: str
    record: dict
    state: dict


class Tables:
    def __init__(self, connection):
        self._connection, self._cursor = connection, connection.cursor()
        self._seen, self._revisions, self.workflows, self.jobs = 0, {}, {}, []
        for table in TABLES:
            self._cursor.execute(f"DELETE FROM queuety_{table}")

    def query(self, sql):
        self._cursor.execute(sql)
        return self._cursor.fetchall()

    def refresh(self):
        """Returns the ids of the workflows that have changed."""
        self.jobs = self.query("SELECT workflow_id, slot, step_seq, phase, role, token FROM queuety_jobs")
        revisions = dict(self.query("SELECT id, revision FROM queuety_workflows"))
        changed = [each for each, revision in revisions.items() if self._revisions.get(each) != revision]
        self._revisions = revisions
        for each in changed:
            [(name, *columns, record, state)] = self.query(
                "SELECT name, parent_id, status, cleanup, record, state_patch "
                f"FROM queuety_workflows WHERE id = {each}"
            )
            self.workflows[each] = Row(name.decode(), *columns, json.loads(record), self._state(each, state))
        return changed

    def _state(self, workflow_id, in_row):
        layers = self.query(
            f"SELECT patch FROM queuety_state_layers WHERE workflow_id = {workflow_id} ORDER BY start"
        )
        state = {}
        for (patch,) in (*layers, (in_row,)):
            *_, dropped, entries = [], *map(json.loads, patch.splitlines())
            state = {key: value for key, value in state.items() if key not in dropped} | entries
        return state

    def new_events(self, with_results):
        """`with_results` are the workflows for which the last commit had a handler's result."""
        for *head, details, data in self.query(
            "SELECT id, workflow_id, event, position, step_seq, details, data FROM queuety_history "
            f"WHERE id > {self._seen} ORDER BY id"
        ):
            self._seen = head[0]
            yield Event(
                *head, json.loads(details or "{}"), json.loads(data or "null"), head[1] in with_results
            )


def agrees(run, row):
    """The reference's state is the fold of the outputs that it has checked in the history."""
    assert row.state == run.state
    assert (row.record.get("position", 0), row.record.get("visit", 0)) == (run.position, run.step_seq)
    stopped = run.outcome or ("paused" if run.paused else None)
    assert row.status == stopped if stopped else row.status.startswith(("running", "waiting"))


def never_stuck(tables):
    busy = {job[0] for job in tables.jobs if job[4] != "deadline"}
    for workflow_id, row in tables.workflows.items():
        if workflow_id not in busy and row.status == "running":
            assert _awaits_a_child(tables, workflow_id), f"workflow {workflow_id} is stuck"
        if workflow_id not in busy and row.cleanup in ("draining", "running"):
            assert _awaits_a_child(tables, workflow_id), f"the cleanup of workflow {workflow_id} is stuck"
    for workflow_id, _, _, phase, *_ in tables.jobs:
        assert phase != "parked" or tables.workflows[workflow_id].status == "paused", "parked for good"


def _awaits_a_child(tables, workflow_id):
    return tables.query(f"SELECT 1 FROM queuety_links WHERE workflow_id = {workflow_id} AND seen IS NULL")


def every_job_is_hinted(tables, hints):
    hinted = {hint[:3] for hint in hints}
    backlog_hinted = any(isinstance(hint, BacklogHint) for hint in hints)
    for job in tables.jobs:
        if job[3] == "timed" and backlog_hinted:  # If it is not due, this fails once that hint is spent.
            continue
        assert job[3] not in ("timed", "hinted") or job[:3] in hinted, f"no hint for {job}"


def at_rest(tables, runs):
    """Nothing is due or running, so each workflow must have a reason to stand where it does."""
    # No hint is due, so a job that has one is in a backoff.
    timed = {job[0] for job in tables.jobs if job[3] in ("timed", "hinted") and job[1] >= -1}
    assert not [job for job in tables.jobs if job[3] in ("leased", "limited")], "a job is left behind"
    working = {
        row[0]
        for row in tables.query(
            " UNION ".join(
                f"SELECT workflow_id FROM queuety_{name}" for name in ("jobs", "joins", "parts", "links")
            )
        )
    }
    for run in runs.values():
        cleanup = tables.workflows[run.id].cleanup
        assert run.outcome or not run.overdue, f"workflow {run.id} has outlived its deadline"
        assert run.outcome or not run.covered, f"a cancel missed workflow {run.id}"
        assert all(child.outcome for child in run.dropped), "a child outlives the step that settled"
        unheard = run.is_dropped and run.outcome == "completed" and not run.has_failed
        assert not (unheard and run.to_undo), f"workflow {run.id} was dropped, and is not undone"
        if cleanup in ("draining", "running"):
            assert timed, f"the cleanup of workflow {run.id} waits for nothing"
        elif cleanup == "failed":
            assert _failed_cleanup_within(run), f"the cleanup of workflow {run.id} failed without cause"
        elif run.outcome:
            _check_ended(run, working)
        elif not (run.paused or run.id in timed):
            _check_blocked(run, tables)
        run.heard = bool(run.outcome) and cleanup in (None, "done") and not (run.parent and run.parent.paused)


def _failed_cleanup_within(run):
    return run.has_failed_cleanup or any(map(_failed_cleanup_within, run.started))


def _check_ended(run, working):
    assert not run.cleanup_failed, f"workflow {run.id} hides a failed cleanup"
    assert not run.hooks_due - ({"on_failure"} if run.outcome == "cancelled" else set()), "a hook never ran"
    assert not (run.compensates and run.left_to_undo()), f"workflow {run.id} was not compensated"
    if run.outcome == "cancelled":
        children = [child for child in run.children.values() if not child.on_its_own]
        assert all(child.outcome for child in children), "a child outlives its cancelled parent"
        owing = [each.id for each in children if each.outcome != "completed" and each.to_undo]
        assert not owing, f"workflow {run.id} is clean, and its children {owing} are not"
    if run.outcome != "failed" or run.undoing:
        assert run.id not in working, f"workflow {run.id} has left working rows behind"


def _check_blocked(run, tables):
    if run.step.kind not in rules.FAN_OUTS:
        assert run.step.kind in (*WAITS, "delay"), f"workflow {run.id} stands still"
        assert not rules.endings(run), f"workflow {run.id} has missed its wake-up"
        return
    live = [
        slot
        for slot, child in run.children.items()
        if not child.outcome or tables.workflows[child.id].cleanup in ("draining", "running")
    ]
    assert live, f"workflow {run.id} waits for no child"
    assert not run.settled
    unheard = [s for s, c in run.children.items() if c.outcome == "completed" and s not in run.results]
    assert set(unheard) <= run.ever_failed, f"workflow {run.id} has not heard from a child"
