# A stack for development: the passwords are public, so every port is bound to loopback.
#
#   docker compose up --wait
#   docker compose exec worker python -m examples.onboarding
#
# The Workflows tab is at http://127.0.0.1:5555/workflows. Log in as queuety, with the password queuety.

name: queuety

x-celery: &celery
  build: .
  init: true
  restart: unless-stopped
  environment:
    QUEUETY_DATABASE_URL: mysql://queuety:queuety@mysql:3306/queuety
    CELERY_BROKER_URL: redis://redis:6379/0
  depends_on:
    mysql:
      condition: service_healthy
    redis:
      condition: service_healthy

x-health: &health
  interval: 5s
  timeout: 10s
  retries: 5
  start_period: 60s

services:
  mysql:
    image: mysql:8.4
    environment:
      MYSQL_DATABASE: queuety
      MYSQL_USER: queuety
      MYSQL_PASSWORD: queuety
      MYSQL_RANDOM_ROOT_PASSWORD: "yes"
    ports:
      - 127.0.0.1:3306:3306
    volumes:
      - mysql:/var/lib/mysql
    healthcheck:
      <<: *health
      # Over TCP, because the server that sets up a new volume answers on the socket only.
      test: mysql --host=127.0.0.1 --user=queuety --password=queuety --execute="SELECT 1" queuety

  redis:
    image: redis:7
    # Redis holds only hints, so it needs no persistence.
    command: ["redis-server", "--save", ""]
    ports:
      - 127.0.0.1:6379:6379
    healthcheck:
      <<: *health
      test: redis-cli ping | grep -q PONG

  worker:
    <<: *celery
    command: celery -A queuety_celery worker --loglevel=INFO
    healthcheck:
      <<: *health
      test: celery -A queuety_celery inspect ping --destination=celery@$$(hostname)

  beat:
    <<: *celery
    command: celery -A queuety_celery beat --loglevel=INFO --schedule=/tmp/celerybeat-schedule
    healthcheck:
      <<: *health
      # A live beat saves its schedule every three minutes.
      test: find /tmp -maxdepth 1 -name "celerybeat-schedule*" -mmin -5 | grep -q .

  flower:
    <<: *celery
    command: celery -A queuety_celery flower --basic-auth=queuety:queuety
    ports:
      - 127.0.0.1:5555:5555
    healthcheck:
      <<: *health
      test: python -c "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5555/healthcheck')"

volumes:
  mysql:
