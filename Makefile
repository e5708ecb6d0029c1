# Every target but gpu-check does its own set-up, in .venv.
PYTHON ?= python3
PINS ?= torch==2.14.1 torchvision==0.29.1
OUT ?= results/gpu-check
# A local build needs one architecture: this machine's, or any if it has no GPU. Set it empty for all.
TORCH_CUDA_ARCH_LIST ?= $(or $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -xE '[0-9.]+' | sort -u),9.0)

# pip leaves the packages uncompiled, so without a bytecode cache every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

RUN := PATH="$(CURDIR)/.venv/bin:$$PATH"
BUILD = $(RUN) ROIOPS_BUILD_DIR=build/core TORCH_CUDA_ARCH_LIST="$(TORCH_CUDA_ARCH_LIST)"
CORE := CMakeLists.txt setup.py $(shell find csrc -type f)
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# Python itself is not built with ASan, so the runtime has to be loaded first.
ASAN = $(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)
# Python allocates so often that recording each allocation's stack, and a long quarantine, cost a fifth of the run.
ASAN_OPTIONS ?= detect_leaks=0:malloc_context_size=0:quarantine_size_mb=32

.PHONY: setup emulators demo test sanitize mutants lint format emulate benchmark package-check wheel-check gpu-check gpu-libraries
.PHONY: architectures-check clang-check oldest-check aarch64-check mmcv-check mmcv-configs mmcv-benchmark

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

package-check: setup
	$(RUN) bash tools/package-check.sh

wheel-check:
	PYTHON="$(PYTHON)" TORCH_CUDA_ARCH_LIST="$(TORCH_CUDA_ARCH_LIST)" bash tools/wheel-check.sh $(ARGS)

# This leaves the core built for every default architecture.
architectures-check: TORCH_CUDA_ARCH_LIST =
architectures-check: | .venv/installed
	$(BUILD) ROIOPS_CUDA=1 python setup.py --quiet build_ext --inplace
	$(RUN) python -m pytest tests/package/test_binary.py

clang-check: setup
	$(RUN) bash tools/clang-check.sh $(ARGS)

oldest-check:
	bash tools/oldest-check.sh $(ARGS)

aarch64-check: setup
	$(RUN) bash tools/aarch64-check.sh $(ARGS)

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
