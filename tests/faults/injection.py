"""Faults that strike at a COMMIT, from inside the database driver. The product knows nothing of them."""

import contextlib
import os
import re
import signal
from enum import StrEnum
from functools import partial

import pymysql
from pymysql.constants import CR, ER

# What the server does to a deadlock's victim. The rollback is real, and the error is the server's own.
DEADLOCK_PROCEDURE = f"""
    CREATE PROCEDURE deadlock()
    BEGIN ROLLBACK; SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = {ER.LOCK_DEADLOCK}; END
"""
_CHANGE = re.compile(r"(?:^|;)(INSERT|UPDATE|DELETE)(?: IGNORE)?(?: INTO| FROM)? `?(?:queuety_)?(\w+)")


class Fault(StrEnum):
    DEATH_BEFORE_COMMIT = "death_before_commit"
    DEATH_BEFORE_HINT = "death_before_hint"
    LOST_REPLY = "lost_reply"
    DEADLOCK = "deadlock"

    @property
    def kills(self):
        return self in (Fault.DEATH_BEFORE_COMMIT, Fault.DEATH_BEFORE_HINT)


def install(fault_for):
    """Wrap this process's new connections. At each COMMIT, `fault_for(changes)` gives a `Fault` or None."""

    class Connection(pymysql.connections.Connection):
        changes = ()

        def query(self, sql, unbuffered=False):
            text = sql if isinstance(sql, str) else sql.decode()
            self.changes += tuple(" ".join(change) for change in _CHANGE.findall(text))
            if not text.endswith("COMMIT"):
                return super().query(sql, unbuffered)
            # A COMMIT travels in one packet with its statements. A read and its own COMMIT may follow.
            statements = text.partition("COMMIT")[0]
            changes, self.changes = self.changes, ()
            match fault_for(changes):
                case Fault.DEATH_BEFORE_COMMIT:
                    self._unheard(f"{statements}DO 0")
                    os.kill(os.getpid(), signal.SIGKILL)
                case Fault.DEATH_BEFORE_HINT:
                    self._unheard(text)
                    os.kill(os.getpid(), signal.SIGKILL)
                case Fault.LOST_REPLY:
                    self._unheard(text)
                    self._force_close()
                    raise pymysql.OperationalError(CR.CR_SERVER_LOST, "Lost connection during query")
                case Fault.DEADLOCK:
                    text = f"{statements}CALL deadlock()"
            return super().query(text, unbuffered)

        def commit(self):
            self.query("COMMIT")

        def rollback(self):
            self.changes = ()
            super().rollback()

        def _unheard(self, text):
            """Let the server finish, and drop what it says."""
            with contextlib.suppress(pymysql.OperationalError):
                super().query(text)
                while self._result.has_next:
                    self.next_result()

    # The server's clock stands still for these sessions, so that only the test moves time.
    pymysql.connect = partial(Connection, init_command="SET timestamp = 2000000000")
