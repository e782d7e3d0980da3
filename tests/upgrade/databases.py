"""Copying and dumping whole databases, whatever their tables."""

import contextlib
import sqlite3

import sqlalchemy


@contextlib.contextmanager
def connect(url):
    url = sqlalchemy.make_url(url.replace("mysql:", "mysql+pymysql:"))
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
        yield connection


def query(url, statement):
    with connect(url) as connection:
        return [tuple(row) for row in connection.exec_driver_sql(statement)]


def copy(source_url, target_url):
    """The target is empty and, on MySQL, on the same server."""
    source, target = (sqlalchemy.make_url(url).database for url in (source_url, target_url))
    if source_url.startswith("sqlite"):
        with (
            contextlib.closing(sqlite3.connect(source)) as original,
            contextlib.closing(sqlite3.connect(target)) as duplicate,
        ):
            original.backup(duplicate)
        return
    with connect(target_url) as connection:
        for table in sqlalchemy.inspect(connection).get_table_names(source):
            connection.exec_driver_sql(f"CREATE TABLE `{table}` LIKE `{source}`.`{table}`")
            connection.exec_driver_sql(f"INSERT INTO `{table}` SELECT * FROM `{source}`.`{table}`")


def schema(url):
    """Each table's columns, key and indexes."""
    with connect(url) as connection:
        inspector = sqlalchemy.inspect(connection)
        return {
            table: (
                {each["name"]: {**each, "type": repr(each["type"])} for each in inspector.get_columns(table)},
                inspector.get_pk_constraint(table)["constrained_columns"],
                {index["name"]: index["column_names"] for index in inspector.get_indexes(table)},
            )
            for table in inspector.get_table_names()
        }


def dump(url):
    """Each table's definition and rows."""
    tables = schema(url)
    with connect(url) as connection:
        return {
            table: (
                definition,
                {tuple(row) for row in connection.exec_driver_sql(f"SELECT * FROM `{table}`")},
            )
            for table, definition in tables.items()
        }


def tables_that_differ(one, other):
    return sorted(table for table in one | other if one.get(table) != other.get(table))


def version(url):
    [(found,)] = query(url, "SELECT version_num FROM queuety_version")
    return found
