"""Finding and ending the database session in which an attempt's handler writes.

The session holds a named lock, made from the attempt's token. A session id alone would not do: the
server reuses ids after a restart.
"""

from .faults import mysql_code
from .sql import Sql
from .transaction import Transaction

_MARK = Sql("SELECT GET_LOCK(:name, 0)")
_UNMARK = Sql("SELECT RELEASE_LOCK(:name)")
_HOLDER = Sql("SELECT IS_USED_LOCK(:name)")
_KILL = Sql("KILL :session")
_ALREADY_GONE, _NOT_OURS = 1094, 1095


def mark(tx: Transaction, token: int | None, *, held: bool) -> None:
    if not tx.dialect.sqlite:
        tx.rows(_MARK if held else _UNMARK, name=f"queuety:{token}")


def kill(tx: Transaction, token: int | None) -> None:
    """End the session, if there is one, so that its locks do not block the next attempt."""
    if not tx.dialect.sqlite and (session := tx.rows(_HOLDER, name=f"queuety:{token}")[0][0]):
        try:
            tx.count(_KILL, session=session)
        except Exception as error:
            if mysql_code(error) not in (_ALREADY_GONE, _NOT_OURS):
                raise
