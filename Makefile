PYTHON ?= python3
VENV ?= .venv
MINUTES ?= 5
BIN := $(VENV)/bin
# Or each of the tests' processes would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup run test test-system test-avx2 lint gpu docs

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	touch $(VENV)/COLCON_IGNORE
	$(BIN)/pip install --constraint constraints.txt --editable '.[ros,ros-dev,streetlearn,export,dev]'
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

# Both, with the arithmetic of a processor that has AVX2 but neither AVX-512 nor VNNI.
test-avx2: export NPY_DISABLE_CPU_FEATURES = X86_V4 AVX512_ICL AVX512_SPR
test-avx2: export OPENBLAS_CORETYPE = Haswell
test-avx2: export OPENCV_CPU_DISABLE = AVX_VNNI,AVX512-SKX,AVX512-CLX
test-avx2: export NUMBA_CPU_NAME = haswell
test-avx2: export NUMBA_CPU_FEATURES = +avx2
test-avx2: export ATEN_CPU_CAPABILITY = avx2
test-avx2: export MKL_ENABLE_INSTRUCTIONS = AVX2
test-avx2: export ONEDNN_MAX_CPU_ISA = AVX2
test-avx2: export CITYNAV_PRECISION = float32
test-avx2: test test-system

# Fails at once without a GPU, rather than skip every test.
gpu: setup
	$(BIN)/python -c 'from citynav.agents.devices import pick_device; pick_device("cuda")'
	$(BIN)/pytest tests/learning/test_gpu.py tests/learning/test_tensor_world.py tests/learning/test_learner.py tests/learning/test_distributed.py
	$(BIN)/citynav bench --device cuda --set world.agents=1024
	$(BIN)/citynav bench --device cuda --set world.agents=1024 --config default --part in_process

docs: setup
	$(BIN)/python docs/write_settings.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports --no-cache
