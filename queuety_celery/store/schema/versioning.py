"""Checking the server, and creating or migrating the tables."""

import hashlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, inspect, text

from ...errors import ConfigurationError, DatabaseUnavailable, OutdatedSchema
from ..db.sql import Sql
from ..db.transaction import Transaction

HEAD = "0002"
CHECK_SECONDS = 1.0  # A running process looks at the version this often.
_OLDEST = {"MySQL": (8, 0), "MariaDB": (10, 6)}
_VERSION = Sql("SELECT version_num, EXISTS (SELECT 1 FROM {compatible} WHERE version = :head) FROM {version}")


def check_server(connection: Connection) -> int:
    """Refuse a server that cannot keep our guarantees. Returns the size of its largest packet."""
    if connection.dialect.name == "sqlite":
        return sys.maxsize
    # TiDB passes for MySQL, and its operator or a proxy can change any one of these.
    driver_connection: Any = connection.connection.dbapi_connection
    names = connection.exec_driver_sql("SELECT VERSION(), @@version_comment").one()
    if "tidb" in f"{driver_connection.get_server_info()} {names}".lower():
        raise ConfigurationError(
            "The server is TiDB, whose SKIP LOCKED takes no lock, so two workers could run one job. "
            "Use MySQL 8.0+ or MariaDB 10.6+."
        )
    product = "MariaDB" if getattr(connection.dialect, "is_mariadb", False) else "MySQL"
    if (version := connection.dialect.server_version_info or ()) < _OLDEST[product]:
        raise ConfigurationError(
            f"The server is {product} {'.'.join(map(str, version))}. Upgrade to MySQL 8.0 or MariaDB 10.6."
        )
    variables = "SELECT @@max_allowed_packet, @@log_bin, @@binlog_format"
    max_packet, log_bin, binlog_format = connection.exec_driver_sql(variables).one()
    if log_bin and binlog_format == "STATEMENT":
        raise ConfigurationError(
            "The server has binlog_format=STATEMENT, which cannot log READ COMMITTED transactions. "
            "Set it to ROW or MIXED."
        )
    return int(max_packet)


def version(connection: Connection, prefix: str) -> str | None:
    if not inspect(connection).has_table(f"{prefix}version"):
        return None
    found: str | None = connection.exec_driver_sql(f"SELECT version_num FROM `{prefix}version`").scalar()
    return found


def ensure(connection: Connection, prefix: str) -> None:
    """Create the tables, or finish creating them. Tables that have been used are never migrated unasked."""
    found = version(connection, prefix)
    if found and found >= HEAD:
        return
    if found and connection.exec_driver_sql(f"SELECT 1 FROM `{prefix}definitions` LIMIT 1").first():
        raise OutdatedSchema(
            f"The database's tables are at version {found}, and this release needs {HEAD}. "
            "Run `queuety migrate`."
        )
    migrate(connection, prefix)


def check_compatible(tx: Transaction) -> None:
    """Newer tables are accepted only if their migration has said that this release can work with them."""
    for found, compatible in tx.rows(_VERSION, head=HEAD):
        if found > HEAD and not compatible:
            raise ConfigurationError(
                f"The database's tables are at version {found}, which this release of queuety_celery, made "
                f"for {HEAD}, cannot use. Upgrade this process."
            )


def migrate(connection: Connection, prefix: str) -> None:
    # Alembic takes a tenth of a second to import, and most processes never need it.
    with _only_warnings("alembic.runtime.plugins"):
        from alembic import command, util
        from alembic.config import Config

    config = Config(attributes={"connection": connection, "prefix": prefix})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with _alone(connection, prefix):
        if (version(connection, prefix) or "") < HEAD:
            logging.getLogger("queuety_celery").info("Migrating the %s tables to version %s", prefix, HEAD)
            try:
                command.upgrade(config, "head")
            except util.CommandError as error:
                raise ConfigurationError(f"The {prefix} tables cannot be migrated: {error}") from error
        connection.commit()


@contextmanager
def _only_warnings(logger_name: str) -> Iterator[None]:
    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    logger = logging.getLogger(logger_name)
    logger.addFilter(is_warning)
    try:
        yield
    finally:
        logger.removeFilter(is_warning)


@contextmanager
def _alone(connection: Connection, prefix: str) -> Iterator[None]:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield
        return
    # Reading the version took metadata locks. Kept while we wait, they would deadlock with the holder's DDL.
    connection.rollback()
    # Lock names are server-wide, and at most 64 characters long.
    name = {"name": hashlib.sha256(f"{connection.engine.url.database}.{prefix}".encode()).hexdigest()}
    if not connection.scalar(text("SELECT GET_LOCK(:name, 600)"), name):
        raise DatabaseUnavailable("Another process has been migrating for ten minutes. Wait for it to end.")
    try:
        # If this process freezes, the server hangs up on it, and the next one finishes the job.
        connection.exec_driver_sql("SET SESSION wait_timeout = 10")
        yield
    finally:
        if not connection.invalidated:
            connection.exec_driver_sql("SET SESSION wait_timeout = DEFAULT")
            connection.execute(text("SELECT RELEASE_LOCK(:name)"), name)
