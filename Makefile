# Each target sets up all that it needs. Only Python 3.11+ and make have to be there.

PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest

.PHONY: demo test test-all test-rabbitmq test-oldest lint bench bench-scale servers browser postgresql rabbitmq

demo: .venv/.installed
	$(BIN)/python examples/demo/run.py

test: lint servers browser
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-all: test test-rabbitmq test-oldest

test-rabbitmq: .venv/.installed-dev servers rabbitmq
	$(BIN)/pytest -m rabbitmq

test-oldest: $(OLDEST)/.installed servers rabbitmq
	$(OLDEST)/bin/pytest -m '' tests/workers/test_pools.py tests/workers/test_host_app.py tests/workers/test_sharing.py

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-bench servers postgresql
	$(BIN)/python -m benchmarks $(ARGS)

bench-scale: .venv/.installed servers
	$(BIN)/python -m benchmarks.scale $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@ .venv/.installed

# Every dependency at the lower bound that pyproject.toml gives it.
$(OLDEST)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv --clear $(OLDEST)
	sed -n '/^dependencies = /,/^]/s/^ *"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml > $(OLDEST)/pins.txt
	$(OLDEST)/bin/python -m pip install --quiet --editable . --requirement $(OLDEST)/pins.txt gevent pytest pytest-timeout
	@touch $@

# $(call require,name,programs that will do,apt package,Homebrew formula)
define require
	@for program in $(2); do PATH="$$PATH:/usr/sbin" command -v "$$program" >/dev/null && exit 0; done; \
	if command -v apt-get >/dev/null; then \
		echo "$(1) is missing: installing $(3) with apt."; \
		[ "$$(id -u)" = 0 ] || sudo=sudo; \
		$$sudo apt-get update -qq && \
		$$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(3); \
	elif command -v brew >/dev/null; then \
		echo "$(1) is missing: installing $(4) with Homebrew."; \
		brew install $(4) $(if $(findstring --cask,$(4)),,&& brew link --force $(4)); \
	else \
		echo "$(1) is missing, and so are apt and Homebrew. Install it, then run make again." >&2; exit 1; \
	fi
endef

servers:
	$(call require,MariaDB,$(QUEUETY_TEST_MYSQLD) mariadbd mysqld,mariadb-server-core mariadb-client-core,mariadb)
	$(call require,Redis,redis-server,redis-server,redis)

browser:
	$(call require,Chromium,chromium chromium-browser google-chrome '/Applications/Google Chrome.app/Contents/MacOS/Google Chrome',chromium,--cask google-chrome)

rabbitmq:
	$(call require,RabbitMQ,rabbitmq-server,rabbitmq-server,rabbitmq)

postgresql:
	$(call require,PostgreSQL,initdb /usr/lib/postgresql/*/bin/initdb,postgresql,postgresql@17)
