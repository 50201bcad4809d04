PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
CUDA_VENV := .venv-cuda
export PATH := $(BIN):$(PATH)

.PHONY: install demo study test test-slow test-cuda test-gpu lint docs check-install

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,test-mpi]'
	touch $@

# The same pins, but for torch and Triton. The oldest supported Triton goes into a folder of its own.
$(CUDA_VENV)/.installed: pyproject.toml constraints.txt tests/cuda/requirements.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	grep -vE '^(torch|triton)==' constraints.txt >$(CUDA_VENV)/constraints.txt
	$(CUDA_VENV)/bin/pip install --quiet --no-compile --constraint $(CUDA_VENV)/constraints.txt \
		--requirement tests/cuda/requirements.txt --editable .
	$(CUDA_VENV)/bin/pip install --quiet --no-compile --no-deps --upgrade \
		--target $(CUDA_VENV)/oldest-triton triton==3.6.0
	touch $@

demo: install
	$(BIN)/deepspeed launch/train.py
	$(BIN)/txl generate runs/demo --prompt 'class ' --tokens 300 --temperature 0.8 --seed 1

study: install
	examples/study.sh

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow" $(TESTS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow $(TESTS)

test-cuda: $(CUDA_VENV)/.installed
	$(CUDA_VENV)/bin/python -m tests.cuda.simulate pytest --numprocesses 2 $(or $(TESTS),tests/cuda)

# Given a PYTHON, it uses that one as it is, so that it runs on a node with no network.
ifeq ($(origin PYTHON),file)
test-gpu: PYTHON = $(BIN)/python
test-gpu: $(VENV)/.installed-dev
endif
test-gpu:
	$(PYTHON) tests/on_gpu.py $(if $(WHEELS),--wheels $(WHEELS)) $(if $(MINUTES),--minutes $(MINUTES))

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/make_reference.py

check-install: install
	.ci/check-install
