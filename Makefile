# Every target does its own set-up, and all but wheel and gpu-check do it in .venv.
PYTHON ?= python3
PINS ?= torch==2.14.1 torchvision==0.29.1
OUT ?= results/gpu-check
# With no driver the CUDA kernels are only compiled, and one architecture is enough for that.
ONE_ARCHITECTURE := $(if $(shell command -v nvidia-smi),,9.0)
PYTHON_VERSION ?= $(shell "$(PYTHON)" -c 'import sys; print(*sys.version_info[:2], sep=".")')
WHEEL ?= $(firstword $(shell ls -t dist/roiops-*-cp$(subst .,,$(PYTHON_VERSION))-*.whl 2>/dev/null))

# pip leaves the packages uncompiled, so without a bytecode cache every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

RUN := PATH="$(CURDIR)/.venv/bin:$$PATH"
BUILD = $(RUN) ROIOPS_BUILD_DIR=build/core TORCH_CUDA_ARCH_LIST="$(or $(TORCH_CUDA_ARCH_LIST),$(ONE_ARCHITECTURE))"
CORE := CMakeLists.txt setup.py $(shell find csrc -type f)
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# Python itself is not built with ASan, so the runtime has to be loaded first.
ASAN = $(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)
# Python allocates so often that recording each allocation's stack, and a long quarantine, cost a fifth of the run.
ASAN_OPTIONS ?= detect_leaks=0:malloc_context_size=0:quarantine_size_mb=32

.PHONY: setup emulators demo test sanitize mutants lint format emulate benchmark wheel
.PHONY: wheel-check build-check mmcv-check mmcv-configs mmcv-benchmark gpu-check gpu-libraries

setup: .venv/built

.venv/tools:
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	$(RUN) python -m pip install --quiet --no-compile pybind11 cmake ninja
	touch $@

.venv/installed: pyproject.toml | .venv/tools
	$(BUILD) python -m pip install --no-compile $(PINS) -e '.[test,lint]'
	touch $@ .venv/built

.venv/built: $(CORE) | .venv/installed
	test -z "$$(find $(CORE) -newer $@)" || $(BUILD) python setup.py --quiet build_ext --inplace
	touch $@

# The tests build these when they need them. This builds them ahead, and can run beside `setup`.
emulators: .venv/tools
	$(RUN) python tests/emulator/compiler.py

demo: setup
	$(RUN) python -m detector.demo

test: setup
	$(RUN) python -m pytest $(ARGS)

sanitize: setup
	$(RUN) ROIOPS_SANITIZE=1 LD_PRELOAD="$(ASAN)" ASAN_OPTIONS=$(ASAN_OPTIONS) \
		python -m pytest tests/ops tests/emulator --sanitizers only --capture=sys $(ARGS)

mutants: setup
	$(RUN) python -m tests.emulator.mutants $(ARGS)

lint: setup
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) lint-imports --no-cache
	$(RUN) mypy
	$(RUN) mypy tools
	$(RUN) clang-format --dry-run --Werror $(CXX_FILES)

format: setup
	$(RUN) ruff format .
	$(RUN) clang-format -i $(CXX_FILES)

emulate: setup
	$(RUN) python -m tests.emulator $(SCRIPT)

benchmark: setup
	$(RUN) python -m benchmarks $(ARGS)

wheel:
	bash tools/wheel.sh $(PYTHON_VERSION)

wheel-check: setup
	$(RUN) PYTHON=python bash tools/wheel-check.sh "$(or $(WHEEL),$(error dist/ has no wheel for this Python: run `make wheel`))" $(ARGS)

build-check: setup
	$(RUN) bash tools/build-check.sh $(ARGS)

mmcv-check: setup
	$(RUN) bash tools/mmcv-check.sh $(ARGS)

mmcv-configs: setup
	$(RUN) MODULE=tools.mmcv_configs bash tools/mmcv-check.sh

mmcv-benchmark: setup
	$(RUN) SETS=onedl MODULE=benchmarks.mmdetection bash tools/mmcv-check.sh

# What the detector needs and a PyTorch image lacks, for a GPU machine with no network.
GPU_PYTHON ?= 3.12
gpu-libraries:
	"$(PYTHON)" -m pip install --quiet --upgrade --target build/libraries --python-version $(GPU_PYTHON) \
		--only-binary :all: msgspec defusedxml beautifulsoup4 tabulate

gpu-check:
	PYTHONPATH="$${PYTHONPATH:+$$PYTHONPATH:}$(CURDIR)/build/libraries" "$(PYTHON)" -m tools.gpu_check "$(OUT)" \
		$(if $(STAGE),--stage $(STAGE))
