"""What the commands take: JSON, lengths of time, and a yes."""

import json
import os
import re
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from .. import codec
from ..errors import InvalidArgument, QueuetyError
from .output import visible

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}

DATA_HELP = "DATA is JSON, or @FILE to read a file, or - to read standard input."

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
key_option = click.option("--key", help="An idempotency key: repeating the command then does nothing.")
id_argument = click.argument("workflow_id", metavar="ID")


def read_json(given: str | None) -> Any:
    if given is None:
        return None
    source = "standard input" if given == "-" else given[1:] if given.startswith("@") else "the argument"
    try:
        if given == "-":
            return codec.parse_typed(sys.stdin.buffer.read(), source)
        return codec.parse_typed(
            Path(source).read_bytes() if given.startswith("@") else os.fsencode(given), source
        )
    except OSError as error:
        raise InvalidArgument(f"Cannot read {source}: {error.strerror}.") from error
    except json.JSONDecodeError as error:
        advice = f" To read that file, write @{given}." if os.path.isfile(given) else ""
        raise InvalidArgument(
            f"Bad JSON in {source}, line {error.lineno}, column {error.colno}: {error.msg}.{advice}"
        ) from error
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"Bad JSON in {source}: {error}. Save it as UTF-8.") from error


def duration(given: str) -> timedelta:
    # Never a bare number: whoever means 30 days must not purge all but 30 seconds.
    if not (found := re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", given)):
        raise ValueError(f"{given!r} is not a number with a unit, such as 90s, 15m, 12h, 30d or 2w.")
    return timedelta(**{_UNITS[found[2]]: float(found[1])})


def confirm(question: str) -> None:
    try:
        agreed = click.confirm(visible(question), err=True)
    except click.Abort:
        click.echo(err=True)
        agreed = False
    if not agreed:
        raise QueuetyError("Nothing was changed. To go ahead without being asked, add --yes.")
