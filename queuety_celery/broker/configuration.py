"""Configuring the ready-made app."""

import os
from importlib.machinery import PathFinder

from celery import Celery

from ..errors import ConfigurationError


def make_app() -> Celery:
    # Celery's own loader for celeryconfig.py would swallow an ImportError from inside the file.
    module = os.environ.get("CELERY_CONFIG_MODULE")
    # Only in the working directory: one elsewhere on sys.path belongs to some other project.
    if not module and PathFinder.find_spec("celeryconfig", [os.getcwd()]):
        module = "celeryconfig"
    if not module and not os.environ.get("CELERY_BROKER_URL"):
        raise ConfigurationError(
            f"The ready-made app has no configuration. Put a celeryconfig.py in {os.getcwd()}, name a module "
            "in CELERY_CONFIG_MODULE, or set CELERY_BROKER_URL and QUEUETY_DATABASE_URL."
        )
    app = Celery("queuety_celery")
    if module:
        app.config_from_object(module)
    return app
