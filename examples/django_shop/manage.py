"""A Django shop whose orders and their workflows are committed together. From this folder:

    python manage.py migrate --run-syncdb
    python manage.py loaddata products
    celery -A shop worker
    python manage.py runserver

    curl -d product=kettle -d quantity=1 localhost:8000/orders

It needs Django, and the servers in docker-compose.yml or those that the environment names.
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line(sys.argv)
