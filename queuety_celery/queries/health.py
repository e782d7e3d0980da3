"""How the installation as a whole is doing."""

from dataclasses import dataclass

from ..definition.model import UnreadableDefinition
from ..engine.core import Engine
from ..store.db.sql import micros
from ..store.db.transaction import Transaction
from ..store.tables import listing, reconciler_runs, stats
from ..store.tables.reconciler_runs import FailingPhase
from ..store.tables.stats import Backlog
from .status import status


@dataclass(frozen=True, kw_only=True)
class Health:
    database: str  # Its address, with no password.
    server: dict[str, object]
    backlogs: list[Backlog]
    reconciler_age: float | None  # Seconds since a pass last ended.
    reconciled_by_beat: bool
    unended_passes: int  # Those that have begun since.
    failing_phases: list[FailingPhase]  # Of the last pass that ended.
    unknown_handlers: list[str]
    definition_errors: dict[int, str]  # By the id of an unfinished workflow that has it.
    failed_cleanups: list[int]  # Their workflows' ids, newest first.


def health(engine: Engine, tx: Transaction) -> Health:
    last = reconciler_runs.last(tx)
    stranded = stats.left_for_other_workers(tx, micros(2 * engine.settings.reconcile_seconds + 60))
    errors = {
        found.workflow.id: definition.problem
        for found in listing.by_id(tx, stranded | stats.one_of_each_definition(tx))
        if isinstance(
            definition := engine.definitions.of(tx, found.workflow, strict=False), UnreadableDefinition
        )
    }
    workflows = [status(engine, tx, workflow_id) for workflow_id in stranded - errors.keys()]
    return Health(
        database=engine.database.address,
        server=stats.server_variables(tx),
        backlogs=stats.backlogs(tx),
        reconciler_age=last.ended_age if last else None,
        reconciled_by_beat=bool(last and last.by_beat),
        definition_errors=errors,
        unended_passes=last.unended if last else 0,
        failing_phases=reconciler_runs.failing_phases(tx),
        failed_cleanups=stats.failed_cleanups(tx),
        unknown_handlers=sorted(
            {name for each in workflows if each.wait_type == "handler" for name in each.waiting_for}
        ),
    )
