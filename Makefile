# Each target sets up all that it needs. Only Python 3.11+ and make have to be there.

PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
NEWEST := .venv/python3.14
SUITE := -n 2 --dist loadfile

# `make test-all` installs what is missing at these places. To use /opt/mysql-8.4 and its like:
# make test-all MYSQL_PREFIX=/opt/mysql- PYTHON_PREFIX=/opt/python-
MYSQL_PREFIX ?= .venv/conda/mysql-
PYTHON_PREFIX ?= .venv/conda/python-
MYSQL_TESTS := test-mysql-8.0 test-mysql-8.4 test-mysql-9
PYTHON_TESTS := test-python-3.13 test-python-3.14

.PHONY: demo test test-all $(MYSQL_TESTS) $(PYTHON_TESTS) test-mysqlclient test-rabbitmq test-oldest
.PHONY: lint chaos bench bench-scale servers browser postgresql rabbitmq mysql-headers

demo: .venv/.installed
	$(BIN)/python examples/demo/run.py

test: lint servers browser
	$(BIN)/pytest $(SUITE) $(ARGS)

test-all: test $(MYSQL_TESTS) $(PYTHON_TESTS) test-mysqlclient test-rabbitmq test-oldest

$(MYSQL_TESTS): test-mysql-%: $(MYSQL_PREFIX)%/bin/mysqld .venv/.installed-dev servers browser
	QUEUETY_TEST_MYSQLD=$(abspath $<) $(BIN)/pytest $(SUITE) -m 'not rabbitmq' $(ARGS)

$(PYTHON_TESTS): test-python-%: .venv/python%/.installed servers browser
	.venv/python$*/bin/pytest $(SUITE) $(ARGS)

# In another environment, so that the first goes on showing that nothing needs mysqlclient.
test-mysqlclient: $(NEWEST)/.installed servers mysql-headers
	$(NEWEST)/bin/python -m pip install --quiet mysqlclient
	QUEUETY_TEST_SCHEME=mysql+mysqldb $(NEWEST)/bin/pytest $(SUITE) $(or $(ARGS),tests/engine tests/workers tests/database)

test-rabbitmq: .venv/.installed-dev servers rabbitmq
	$(BIN)/pytest -m rabbitmq

test-oldest: $(OLDEST)/.installed servers rabbitmq
	$(OLDEST)/bin/pytest -m '' tests/workers/test_pools.py tests/workers/test_host_app.py tests/workers/test_sharing.py

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/.installed servers
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(or $(BENCH_MYSQLD),$(MYSQL_PREFIX)8.4/bin/mysqld) .venv/.installed-bench servers postgresql
	BENCH_MYSQLD=$(abspath $<) $(BIN)/python -m benchmarks $(ARGS)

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

.venv/python%/.installed: pyproject.toml | $(PYTHON_PREFIX)%/bin/python3 $(BIN)/python
	$(PYTHON_PREFIX)$*/bin/python3 -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[dev]'
	@touch $@

# $(call conda,folder,package)
define conda
	@command -v micromamba >/dev/null || { \
		echo "micromamba is missing, and is needed to install $(2). Get it with 'brew install micromamba', or as" \
			"https://mamba.readthedocs.io describes. Or set MYSQL_PREFIX and PYTHON_PREFIX to your own copies." >&2; \
		exit 1; }
	micromamba create --yes --quiet --prefix $(abspath $(1)) --override-channels --channel conda-forge '$(2)'
endef

$(MYSQL_PREFIX)%/bin/mysqld:
	$(call conda,$(MYSQL_PREFIX)$*,mysql-server=$*)

.PRECIOUS: $(PYTHON_PREFIX)%/bin/python3
$(PYTHON_PREFIX)%/bin/python3:
	$(call conda,$(PYTHON_PREFIX)$*,python=$*)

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

mysql-headers:
	$(call require,MariaDB's C library,mariadb_config mysql_config,libmariadb-dev gcc,mariadb)
	$(call require,pkg-config,pkg-config,pkg-config,pkgconf)

rabbitmq:
	$(call require,RabbitMQ,rabbitmq-server,rabbitmq-server,rabbitmq)

postgresql:
	$(call require,PostgreSQL,initdb /usr/lib/postgresql/*/bin/initdb,postgresql,postgresql@17)
