PYTHON ?= python3
MODEL ?= smollm2_360m
# One more than two cores, since a worker often waits: for a browser, a server, or a module that another compiles.
WORKERS ?= 3
BIN := .venv/bin
TORCH := $(shell sed -n 's/^ *"\(torch==.*\)",$$/\1/p' pyproject.toml)
REPORT ?= gpu-report.json

.PHONY: chat setup check quick-test test lint bench gpu-pack gpu-report

chat: .venv/.chat
	$(BIN)/ingot ui $(MODEL)

setup: .venv/.installed

.venv/.chat: pyproject.toml .venv/.torch
	$(BIN)/pip install -e .
	touch $@

.venv/.installed: pyproject.toml .venv/.torch
	$(BIN)/pip install -e ".[dev]"
	touch .venv/.chat $@

# On Linux, torch's usual build brings gigabytes of CUDA libraries that Ingot does not use. So unless torch is there, take
# the CPU build from where pip looks, or else from PyTorch's index, which uv knows. Failing both, pip takes the usual one.
.venv/.torch: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Ingot needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	@$(PYTHON) -c 'import platform as p, sys; sys.exit((sys.platform, p.machine()) == ("darwin", "x86_64") and "torch has no build for Intel Macs, so this one cannot make builds. On Apple silicon, name an arm64 Python: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@test "$$(uname)" != Linux || $(BIN)/pip freeze | grep -q "^$(TORCH)" \
		|| $(BIN)/pip install --no-deps "$(TORCH)+cpu" 2>/dev/null \
		|| { $(BIN)/pip install --quiet uv && UV_HTTP_RETRIES=1 $(BIN)/uv pip install --python .venv --no-deps --torch-backend cpu "$(TORCH)"; } \
		|| echo "The CPU build of torch is out of reach, so pip takes the usual one, which is 3 GB larger."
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
	for each in win32 darwin; do $(BIN)/mypy --platform $$each --cache-dir .mypy_cache/$$each || exit; done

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
