"""Finding and ending the database session in which an attempt's handler writes.

The session holds a named lock, made from the attempt's lease. A session id alone would not do: the
server reuses ids after a restart, and ProxySQL takes the number in a KILL for one of its own sessions.
"""

from ..tables.jobs import Job
from .sql import Sql
from .transaction import Transaction

_MARK = Sql("SELECT GET_LOCK(:name, 0)")
_UNMARK = Sql("SELECT RELEASE_LOCK(:name)")
_HOLDER = Sql("SELECT IS_USED_LOCK(:name)")
_KILL = Sql("KILL IS_USED_LOCK(:name)")
_ALREADY_GONE, _NOT_OURS = 1094, 1095
_NOT_UNDERSTOOD = 1064, 1105, 1235  # By a proxy that parses each statement.


def mark(tx: Transaction, job: Job, *, marked: bool) -> None:
    if not tx.dialect.sqlite:
        tx.rows(_MARK if marked else _UNMARK, name=_name(job))


def kill(tx: Transaction, job: Job) -> None:
    """End the session, if there is one, so that its locks do not block the next attempt."""
    if not tx.dialect.sqlite and tx.rows(_HOLDER, name=_name(job))[0][0]:
        tx.succeeds(_KILL, despite=(_ALREADY_GONE, _NOT_OURS, *_NOT_UNDERSTOOD), name=_name(job))


def _name(job: Job) -> str:
    return f"queuety:{job.token or 0:x}:{job.workflow_id:x}:{job.slot:x}"
