# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Most tests wait for other processes, so two run at a time. Each takes a run of neighbours, which share their ranks.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
PACKAGE := pyproject.toml setup.py constraints.txt $(wildcard native/*.c native/*.h)

# Compiling all that is installed would take minutes, so the tests' processes cache what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full lint clean

demo: $(VENV)/has-demo
	$(BIN)/halay demo $(ARGS)

test: $(VENV)/has-all
	$(PYTEST) $(ARGS)

test-full: $(VENV)/has-all
	$(PYTEST) -m '' $(ARGS)

lint: $(VENV)/has-all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf $(VENV) build dist wheelhouse src/*.egg-info src/halay/*.so

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "Halay needs Python 3.11 or later. Name one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null \
		|| { echo "$(PYTHON) cannot make a virtual environment. Run: apt install $(notdir $(PYTHON))-venv"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-demo: $(PACKAGE) | $(BIN)/pip
	@echo "Installing Halay and PyTorch into $(VENV). The first time takes a few minutes."
	$(INSTALL) '.[demo]'
	@touch $@

$(VENV)/has-all: $(PACKAGE) | $(BIN)/pip
	@echo "Installing Halay, the frameworks and the test tools into $(VENV). The first time takes a few minutes."
	$(INSTALL) '.[demo,bench,tensorflow,keras,jax,cluster,ray,spark,dev]' --no-compile
	@touch $@ $(VENV)/has-demo
