"""Host apps, for `celery -A`. Importing one changes the whole process, so tests never import them."""
