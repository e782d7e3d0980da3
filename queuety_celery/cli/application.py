"""Finding the `Queuety` that `-A` names."""

import shlex
import sys
import traceback
from contextlib import redirect_stdout
from functools import cached_property
from types import ModuleType

from celery import Celery
from celery.app.utils import find_app
from celery.utils.imports import import_from_cwd, symbol_by_name

from ..client import Queuety
from ..errors import ConfigurationError, QueuetyError
from .exits import explain


class Application:
    """It is imported at first use, so that `--help` works anywhere."""

    def __init__(self, name: str | None) -> None:
        self._name = name

    @cached_property
    def queuety(self) -> Queuety:
        name = self._name or "queuety_celery"
        try:
            with redirect_stdout(sys.stderr):  # A module that prints must not spoil our JSON.
                return _load(name)
        except QueuetyError:
            raise
        except Exception as error:
            raise ConfigurationError(
                f"The app {name!r} cannot be loaded: {explain(error)}{_place(error)}. "
                "Check -A, and run the command where you run celery."
            ) from error

    def command(self, *words: object) -> str:
        """A command line for the same app, ready to paste."""
        return shlex.join(["queuety", *(["-A", self._name] if self._name else []), *map(str, words)])


def _load(name: str) -> Queuety:
    try:
        found = find_app(name)
    except AttributeError:  # A module with no Celery app may still hold a Queuety.
        found = symbol_by_name(name, imp=import_from_cwd)
    if isinstance(found, ModuleType):
        found = next((each for each in vars(found).values() if isinstance(each, Queuety)), None)
    if not isinstance(found, Celery | Queuety):
        raise ConfigurationError(
            f"-A {name} leads to no Celery app or Queuety. Name one as module:attribute."
        )
    app = found.app if isinstance(found, Queuety) else found
    if app is not None:
        app.loader.import_default_modules()
    return found if isinstance(found, Queuety) else Queuety.of(app)


def _place(error: Exception) -> str:
    """The last line of a module's own code that ran, in place of a traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
