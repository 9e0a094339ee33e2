PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
SERVERS := $(CURDIR)/.venv/servers
RUN := PATH="$(BIN):$$PATH"
RUN_TEAM := PATH="$(BIN):$$PATH:$(SERVERS)/bin"

.PHONY: install run lint test test-runtime test-team test-long test-cuda pins

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	"$(BIN)/python" -m compileall -q src
	touch $@

run: install
	$(RUN) threatscope sample
	$(RUN) dvc repro
	$(RUN) dvc metrics show
	@echo
	@echo "These scores are on synthetic images. Next, after 'source .venv/bin/activate':"
	@echo "  open reports/gema/report.html          what the model catches and misses"
	@echo "  threatscope ui                         the runs and the registered models"
	@echo "  threatscope promote gema               run the gate, and name a champion"
	@echo "  threatscope scan gema data/raw/xray/images/bag_0001.jpg"
	@echo "  threatscope serve gema                 a page to drop an image on"
	@echo "  threatscope init ../mine               a project for your own data: see docs/data.md"

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache

test: install
	$(RUN) pytest --numprocesses 2 --dist loadscope

# Builds threatscope-runtime, installs it in a new environment, and compares it with the full install.
test-runtime: install
	$(RUN) pytest -m runtime tests/distribution

# PostgreSQL, SeaweedFS, and the validators of the compose file and the proxy's.
.venv/servers/installed: | .venv/installed
	@command -v micromamba > /dev/null || { echo "This needs micromamba, to install servers from conda-forge."; exit 1; }
	micromamba create --yes --quiet --prefix "$(SERVERS)" --channel conda-forge --override-channels \
		postgresql seaweedfs docker-compose caddy
	touch $@

test-team: install .venv/servers/installed
	$(RUN_TEAM) pytest -m 'team and not long' --exitfirst

test-long: install .venv/servers/installed
	$(RUN_TEAM) pytest -m 'long or team' -o faulthandler_timeout=0

test-cuda: install
	$(RUN) pytest -m cuda

# After changing the dependencies in pyproject.toml, and installing them.
pins:
	"$(BIN)/python" -m pip list --format freeze --exclude-editable --exclude pip > constraints.txt
