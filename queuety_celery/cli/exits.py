"""How the command ends: an exit code for scripts, and one line for people."""

import sys
from enum import IntEnum
from typing import Any, NoReturn

import click

from .. import errors
from .output import complain


class Exit(IntEnum):
    OK = 0
    PROBLEM = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    NOT_ALLOWED = 4
    UNAVAILABLE = 5
    FAILED = 6
    CANCELLED = 7
    TIMED_OUT = 8
    INTERRUPTED = 130


_CODES: dict[type[Exception], Exit] = {
    errors.InvalidArgument: Exit.BAD_INPUT,
    errors.UnstorableValue: Exit.BAD_INPUT,
    errors.DefinitionError: Exit.BAD_INPUT,
    errors.WorkflowNotFound: Exit.NOT_FOUND,
    errors.InvalidTransition: Exit.NOT_ALLOWED,
    errors.IdempotencyConflict: Exit.NOT_ALLOWED,
    errors.ConfigurationError: Exit.UNAVAILABLE,
    errors.DatabaseUnavailable: Exit.UNAVAILABLE,
}


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, errors.QueuetyError) else f"{type(error).__name__}: {error}"


def report(error: Exception) -> Exit:
    complain(explain(error))
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), Exit.PROBLEM)


class Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> NoReturn:
        options["standalone_mode"] = False
        try:
            sys.exit(super().main(*arguments, **options))
        except click.UsageError as error:
            path = error.ctx.command_path if error.ctx else "queuety"
            complain(f"{error.format_message()} See `{path} --help`.")
            sys.exit(Exit.BAD_INPUT)
        except click.Abort:
            sys.exit(Exit.INTERRUPTED)
        except Exception as error:
            sys.exit(report(error))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args or ["--help"])
