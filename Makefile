PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin

.PHONY: chat setup test lint bench

chat: setup
	$(BIN)/ingot ui $(MODEL)

setup: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Ingot needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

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
