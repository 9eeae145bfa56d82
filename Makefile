PYTHON ?= python3
VENV ?= .venv
MINUTES ?= 5
BIN := $(VENV)/bin

.PHONY: setup run test lint

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	touch $(VENV)/COLCON_IGNORE
	$(BIN)/pip install --constraint constraints.txt --editable '.[ros,streetlearn,export,dev]'
	touch $@

demo/town: | setup
	$(BIN)/citynav city generate $@

# Every call trains a new agent and keeps the earlier ones.
run: RUN := demo/run-$(shell date +%Y%m%d-%H%M%S)
run: demo/town
	$(BIN)/citynav train --city demo/town --out $(RUN) --minutes $(MINUTES)
	$(BIN)/citynav eval $(RUN) --animation $(RUN)/drive.gif

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
