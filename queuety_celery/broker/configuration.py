"""Configuring the ready-made app."""

import importlib.util
import os

from celery import Celery
from celery.utils.imports import cwd_in_path

from ..errors import ConfigurationError


def make_app() -> Celery:
    # Celery's own loader for celeryconfig.py would swallow an ImportError from inside the file.
    with cwd_in_path():
        module = os.environ.get("CELERY_CONFIG_MODULE")
        if not module and importlib.util.find_spec("celeryconfig"):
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
