# Needs only Python, make and a C++ compiler. All else goes into $(VENV) and $(BUILD).

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)

export PATH := $(abspath $(VENV))/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

RUN := $(VENV)/bin/python
# Few of PyTorch's and Transformers' modules are ever imported, so each is byte-compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(RUN) -m pip install --quiet --no-compile
CMAKE := $(VENV)/bin/cmake -S . -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$(abspath $(RUN))"
CPP_FILES = $(shell find src include tests/cpp tests/fuzz tests/simulator bench examples -regex '.*\.\(cpp\|h\|hpp\|cuh\)')
LIBRARY_FOLDERS := import glob, sys, sysconfig; \
  print(":".join([*glob.glob(sysconfig.get_path("platlib") + "/nvidia/*/lib"), sys.prefix + "/lib"]))

.PHONY: demo install test test-cpp test-python test-slow test-package conformance random-programs
.PHONY: test-triton test-some-tritons test-threads fuzz bench lint lint-cpp lint-python format clean
.NOTPARALLEL:

demo: install
	$(RUN) examples/generate.py

# Editable, and incremental after the first time.
install: $(VENV)/.has-build
	@echo "Building flyback. The first time takes several minutes, and downloads PyTorch."
	$(PIP) --no-build-isolation --config-settings=build-dir=$(BUILD)/python --editable '.[examples]'

test: test-cpp test-python test-some-tritons

# The test group brings PyTorch, whose wheels bring NVRTC, and oneDNN.
test-cpp: $(VENV)/.has-build $(VENV)/.has-test
	$(CMAKE) -B $(BUILD)/sanitize -DFLYBACK_TESTS=ON -DFLYBACK_SANITIZE=ON
	$(VENV)/bin/cmake --build $(BUILD)/sanitize
	FLYBACK_TEST_LIBRARY_PATH="$$($(RUN) -c '$(LIBRARY_FOLDERS)')" \
	  $(VENV)/bin/ctest --test-dir $(BUILD)/sanitize --parallel $(JOBS) --output-on-failure --no-tests=error

test-python: $(VENV)/.has-test install
	$(RUN) -m pytest -n 2 tests/python
	$(RUN) -m pytest -n 2 tests/triton_interpreter
	$(RUN) -m pytest -n 2 tests/simulator

# Every minor version of Triton from 3.1 on, at a few hundred MB each.
test-triton: $(VENV)/.has-test install
	$(RUN) tests/triton/run_versions.py --folder $(BUILD)/triton --workers $(JOBS)

# One for each way that Triton has taken a kernel's signature, and the one that came with PyTorch.
test-some-tritons: $(VENV)/.has-test install
	$(RUN) tests/triton/run_versions.py --folder $(BUILD)/triton --workers $(JOBS) installed 3.1 3.2 3.3

test-slow: $(VENV)/.has-test install
	$(RUN) -m pytest -n 2 -m slow tests/python
	$(RUN) -m pytest -n 2 -m slow tests/simulator

# Both resume from their results, while flyback and PyTorch are unchanged.
conformance: $(VENV)/.has-test install
	$(RUN) tests/conformance/run.py --workers $(JOBS) --results $(BUILD)/conformance/operators-cpu.jsonl
	$(RUN) tests/conformance/publish.py $(BUILD)/conformance/operators-cpu.jsonl

random-programs: $(VENV)/.has-test install
	$(RUN) tests/conformance/run_random_programs.py 0:5000 --workers $(JOBS) --results $(BUILD)/conformance/random.jsonl

test-threads: $(VENV)/.has-build
	$(CMAKE) -B $(BUILD)/tsan -DFLYBACK_TESTS=ON -DFLYBACK_TSAN=ON
	$(VENV)/bin/cmake --build $(BUILD)/tsan --target standalone_test
	$(BUILD)/tsan/tests/cpp/standalone_test

# Needs clang++ and its sanitizers' libraries.
fuzz: $(VENV)/.has-build
	$(CMAKE) -B $(BUILD)/fuzz -DFLYBACK_FUZZ=ON -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS=-O1
	$(VENV)/bin/cmake --build $(BUILD)/fuzz --target fuzz

test-package: $(VENV)/.has-test
	$(RUN) -m pytest tests/packaging

bench: $(VENV)/.has-test install
	$(RUN) bench/run.py kernels models

lint: lint-python lint-cpp

# mypy reads PyTorch's annotations, hence the test group.
lint-python: $(VENV)/.has-lint $(VENV)/.has-test
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy

# clang-tidy cannot read g++'s precompiled headers. Going without them also shows up any missing #include.
lint-cpp: $(VENV)/.has-build $(VENV)/.has-lint
	@$(VENV)/bin/clang-format --dry-run --Werror $(CPP_FILES)
	$(CMAKE) -B $(BUILD)/lint -DFLYBACK_TESTS=ON -DFLYBACK_PYTHON=ON -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	{ find src tests/cpp -mindepth 2 -name '*.cpp'; ls tests/cpp/*.cpp $(BUILD)/lint/layers/*/*.cpp; } | \
	  xargs -P $(JOBS) -n 1 $(VENV)/bin/clang-tidy --quiet --config-file=.clang-tidy -p $(BUILD)/lint
	ls tests/simulator/*.cpp | \
	  xargs -P $(JOBS) -I {} $(VENV)/bin/clang-tidy --quiet --config-file=.clang-tidy {} -- -std=c++20 -Wall -Wextra

format: $(VENV)/.has-lint
	@$(VENV)/bin/clang-format -i $(CPP_FILES)
	$(VENV)/bin/ruff check --fix-only --quiet .
	$(VENV)/bin/ruff format .

clean:
	rm -rf $(BUILD)

# pip reads dependency groups from 25.1 on. A venv that uv made has no pip.
$(VENV)/.has-pip:
	test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	$(RUN) -m pip --version >/dev/null 2>&1 || $(RUN) -m ensurepip
	$(PIP) 'pip>=25.1'
	@touch $@

$(VENV)/.has-build $(VENV)/.has-test $(VENV)/.has-lint: $(VENV)/.has-%: pyproject.toml $(VENV)/.has-pip
	$(PIP) --group $*
	@touch $@
