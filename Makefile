PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
# One more than two cores, since a worker often waits: for a browser, a server, or a module that another compiles.
WORKERS ?= 3
BIN := .venv/bin

.PHONY: chat setup check quick-test test lint bench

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

# Another llama.cpp, for `python -m benchmarks.speed --races avx2`.
.venv/avx2: | setup
	CMAKE_ARGS="-DGGML_NATIVE=OFF $(foreach each,AVX AVX2 BMI2 F16C FMA,-DGGML_$(each)=ON)" \
		$(BIN)/pip install --no-cache-dir --no-deps --no-binary llama-cpp-python --target $@ llama-cpp-python
