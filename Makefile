PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
RUN := PATH="$(BIN):$$PATH"

.PHONY: install run lint test test-long pins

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
	@echo "  mlflow ui                              the runs and the registered models"
	@echo "  threatscope promote gema               run the gate, and name a champion"
	@echo "  threatscope scan gema data/raw/xray/images/bag_0001.jpg"
	@echo "  threatscope init ../mine               a project for your own data: see docs/data.md"

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache

test: install
	$(RUN) pytest --numprocesses 2 --dist loadscope

test-long: install
	$(RUN) pytest -m long

# After changing the dependencies in pyproject.toml, and installing them.
pins:
	"$(BIN)/python" -m pip list --format freeze --exclude-editable --exclude pip > constraints.txt
