import os

import pymysql
from sqlalchemy import make_url

pymysql.install_as_MySQLdb()

DATABASE_URL = os.environ.get("DATABASE_URL", "mysql://queuety:queuety@127.0.0.1:3306/queuety")
_url = make_url(DATABASE_URL)

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.mysql",
        "HOST": _url.host,
        "PORT": _url.port,
        "NAME": _url.database,
        "USER": _url.username,
        "PASSWORD": _url.password,
    }
}

CELERY_BROKER_URL = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379/0")
# Django's own database, so that one transaction can cover an order and its workflow.
CELERY_QUEUETY_DATABASE_URL = DATABASE_URL

INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.urls"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
SECRET_KEY = "for this example only"
