PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
# One more than two cores, since a worker often waits: for a browser, a server, or a module that another compiles.
WORKERS ?= 3
BIN := .venv/bin
REPORT ?= gpu-report.json

.PHONY: chat setup check quick-test test lint bench gpu-pack gpu-report

chat: setup
	$(BIN)/ingot ui $(MODEL)

setup: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Ingot needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@

check: setup
	$(MAKE) --no-print-directory --jobs 2 lint quick-test

quick-test: setup
	$(BIN)/pytest -p tests.support.quick --numprocesses 2 --dist loadgroup --no-loadscope-reorder -q -rfE

test: setup
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Compiles llama.cpp for this machine, which takes about ten minutes the first time.
bench: setup
	$(BIN)/pip install --no-binary llama-cpp-python -e ".[bench]"
	$(BIN)/python -m benchmarks.speed

# docs/gpu-report.md explains these two. ARGS holds more options for either.
gpu-pack: setup
	$(BIN)/python -m benchmarks.gpu.pack $(ARGS)

# With a pack, it needs no setup.
PACK := $(wildcard gpu-pack/pack.json)
gpu-report: $(if $(PACK),,setup)
	$(if $(PACK),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(BIN)/python) -m benchmarks.gpu.report --output "$(REPORT)" $(ARGS)

# Another llama.cpp, for `python -m benchmarks.speed --races avx2`.
.venv/avx2: | setup
	CMAKE_ARGS="-DGGML_NATIVE=OFF $(foreach each,AVX AVX2 BMI2 F16C FMA,-DGGML_$(each)=ON)" \
		$(BIN)/pip install --no-cache-dir --no-deps --no-binary llama-cpp-python --target $@ llama-cpp-python
