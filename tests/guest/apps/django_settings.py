"""Django, with django-structlog as its "Getting Started" and "Celery Integration" pages set it up."""

import os

import pymysql
import structlog
from sqlalchemy import make_url

pymysql.install_as_MySQLdb()

_url = make_url(os.environ["QUEUETY_DATABASE_URL"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.mysql",
        "HOST": _url.host,
        "PORT": _url.port,
        "NAME": _url.database,
        "USER": _url.username,
        "OPTIONS": {"ssl_disabled": True},  # PyMySQL spends 30 ms on a TLS context for each connection.
    }
}

SECRET_KEY = "for these tests only"
ALLOWED_HOSTS = ["testserver"]
ROOT_URLCONF = "tests.guest.apps.django_shop"
INSTALLED_APPS = ["django_structlog"]
MIDDLEWARE = ["django_structlog.middlewares.RequestMiddleware"]
DJANGO_STRUCTLOG_CELERY_ENABLED = True

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"ledger": {"class": "tests.guest.apps.ledger_logging.LedgerHandler"}},
    "loggers": {
        name: {"handlers": ["ledger"], "level": "INFO", "propagate": False}
        for name in ("django_structlog", "shop")
    },
}

structlog.configure(
    processors=[
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.filter_by_level,
        structlog.stdlib.add_logger_name,
        structlog.stdlib.add_log_level,
        structlog.processors.format_exc_info,
        structlog.stdlib.ProcessorFormatter.wrap_for_formatter,
    ],
    logger_factory=structlog.stdlib.LoggerFactory(),
    cache_logger_on_first_use=True,
)
