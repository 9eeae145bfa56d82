PYTHON ?= python3
VENV ?= .venv
MINUTES ?= 5
BIN := $(VENV)/bin

.PHONY: setup run test test-system lint gpu

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	touch $(VENV)/COLCON_IGNORE
	$(BIN)/pip install --constraint constraints.txt --editable '.[ros,streetlearn,export,dev]'
	touch $@

demo/town: | setup
	$(BIN)/citynav city generate $@

demo/town-at-night: | setup
	$(BIN)/citynav city generate $@ --day 4

# Every call trains a new agent and keeps the earlier ones.
run: RUN := demo/run-$(shell date +%Y%m%d-%H%M%S)
run: demo/town demo/town-at-night
	$(BIN)/citynav train --city demo/town --out $(RUN) --minutes $(MINUTES)
	$(BIN)/citynav eval $(RUN) --visit demo/town-at-night --episodes 16 --animation $(RUN)/drive.gif

# One worker more than cores, since the tests of nodes spend much of their time waiting.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $$(($$(nproc) + 1)) --maxprocesses 4 --dist worksteal

test: setup
	$(PYTEST) -m "not system"

test-system: setup
	$(PYTEST) -m system

# Fails at once without a GPU, rather than skip every test.
gpu: setup
	$(BIN)/python -c 'from citynav.agents.devices import pick_device; pick_device("cuda")'
	$(BIN)/pytest tests/learning/test_gpu.py tests/learning/test_tensor_world.py tests/learning/impala/test_learner.py tests/learning/test_distributed.py
	$(BIN)/citynav bench --device cuda --set world.agents=1024
	$(BIN)/citynav bench --device cuda --set world.agents=1024 --config default --part in_process

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports --no-cache
