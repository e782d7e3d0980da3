# The image for the worker, beat and Flower in docker-compose.yml.
FROM python:3.12-slim

COPY pyproject.toml README.md LICENSE /src/
COPY queuety_celery /src/queuety_celery
RUN pip install --no-cache-dir /src && useradd --create-home celery

WORKDIR /app
COPY celeryconfig.py ./
COPY examples examples
USER celery
CMD ["celery", "-A", "queuety_celery", "worker"]
