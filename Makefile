# make chat ARGS="-m model.gguf"     install, then talk to a model
# make serve ARGS="-m model.gguf"    install, then start the daemon
# make worker ARGS="--port 50052"    install, then hold layers for a daemon's --rpc
# make wheel                         build dist/spectune-*.whl, which installs with no compiler
# make gpu-check                     test, time and race on this machine's GPU, into one report
# make vulkan-check                  build for Vulkan, and test on a software device: it needs no GPU
# make quick                         install, then run the tests that take two minutes
# make test                          install, then run all the tests
# SPECTUNE_BACKEND=cpu|cuda|vulkan|metal overrides the backend that the build detects

PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := setup.py $(shell find native -name "*.cpp" -o -name "*.h" -o -name "*.py")
QUICK_TESTS := tests/bandit tests/runtime tests/tuner/policy tests/tuner/config \
	tests/test_docs.py tests/test_doctests.py

.PHONY: install chat serve wheel compiler worker gpu-check vulkan-check quick test fuzz lint lock llama

# pip leaves an editable install uncompiled. Where Python may not write, every start would compile it.
install: $(VENV)/.installed
	@$(BIN)/python -m compileall -q bandit runtime tuner

chat: install
	@exec $(BIN)/spectune chat $(ARGS)

wheel: compiler
	$(PYTHON) -m venv build/wheel-tools
	build/wheel-tools/bin/python scripts/build_wheel.py $(ARGS)

serve: install
	@exec $(BIN)/spectune serve $(ARGS)

worker: install
	@exec $(BIN)/spectune worker $(ARGS)

gpu-check: install
	$(BIN)/python scripts/gpu_check.py $(ARGS)

vulkan-check:
	scripts/vulkan_check.sh $(ARGS)

quick: install
	$(BIN)/pytest -m "not device and not slow" $(QUICK_TESTS) $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

fuzz: install
	cd tests && $(abspath $(BIN))/python -m fuzz $(or $(ARGS),--minutes 10)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy scripts benchmarks native setup.py
	$(BIN)/clang-format --dry-run --Werror $$(find native benchmarks tests -name "*.cpp" -o -name "*.h")
	$(BIN)/lint-imports

# Needs uv on PATH.
lock:
	uv pip compile pyproject.toml --quiet --extra dev --universal --python-version 3.11 \
		--generate-hashes --no-header --no-annotate -o requirements.lock

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("spectune needs Python 3.11 or newer: run make with PYTHON=/path/to/python3.11")'
	$(PYTHON) -m venv $(VENV)

compiler:
	@$(PYTHON) -c 'import runpy; runpy.run_path("native/build.py")["require_compiler"]()'

# Always asked, because the right build depends on the machine and not on any file.
llama: compiler | $(BIN)/python
	@$(BIN)/python scripts/install_llama.py requirements.lock

$(VENV)/.installed: requirements.lock pyproject.toml $(NATIVE) | llama
	$(BIN)/python -m pip install --quiet --require-hashes -r requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@
