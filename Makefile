# Needs only Python 3.10 or later, make and a C++20 compiler. Everything else goes into .venv.
#
#   make mnist     train on MNIST; pass options as ARGS="--mode static"
#   make test      run the C++ tests, then the Python tests
#   make check     run the C++ tests, and train MNIST in all three modes
#   make parity    compare results with PyTorch's
#   make open-mpi-check  run the tests of jobs under the system's Open MPI, not .venv's MPICH
#   make cuda-check  compile the CUDA back end, and test it on an emulator; needs nvcc 13
#   make gpu-check   test it on a GPU; then ARGS=safety, and then ARGS=speed
#   make macos-check  cross-compile for arm64 macOS
#   make dist      build an sdist and a wheel into dist/
#   make dist-check  install those, the last commit and the C++ package, and use each
#   make sanitize-core  run the C++ tests under ASan and UBSan
#   make sanitize  that, the kernels and passes under the same, and the pool under TSan
#   make lint      check style, types and the layers of imports
#   make format    fix the style
#   make bench     compare speed with PyTorch's and JAX's
#   make           build the module and its stub into minigrad/, for use from .venv/bin/python
#   make clean     remove what was built, but keep .venv

PYTHON ?= python3
WERROR ?= OFF
CUDA ?= AUTO
ARCHITECTURES ?=

BIN := .venv/bin
BUILD := build/make
# With ccache, the several builds of dist-check take their objects from the first.
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CCACHE_DIR ?= $(CURDIR)/build/ccache
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_SLOPPINESS := pch_defines,time_macros,include_file_ctime,include_file_mtime
CONFIGURE := $(BIN)/cmake -S . -G Ninja --log-level=WARNING \
    -DCMAKE_CXX_COMPILER_LAUNCHER="$(CMAKE_CXX_COMPILER_LAUNCHER)" \
    -DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(BIN)/ninja" -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
# A file stays with one worker, so that its fixtures are made once. Each worker has a thread pool.
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile
# The C++ tests are short, so alone they are built without optimization, which is quicker.
LEVEL = -O0
sanitize: LEVEL = -O1
SANITIZED = -DCMAKE_BUILD_TYPE=Sanitized \
    -DCMAKE_CXX_FLAGS="$(LEVEL) -g1 -fsanitize=$(1) -fno-sanitize-recover=all"
CXX_FILES = $(shell find csrc examples -name '*.h' -o -name '*.cpp' -o -name '*.cu')

build_packages := 'cmake>=3.25' ninja 'pybind11>=2.13' 'numpy>=1.24' 'PyYAML>=5.1' tqdm
test_packages := pytest pytest-xdist hypothesis matplotlib 'safetensors>=0.8' tensorboardX \
    'mpi4py>=4' mpich onnx 'onnxruntime; python_version < "3.15"'
torch_packages := torch==2.13.0 expecttest
# Installed as the manual says, without the PyTorch that they ask for.
libraries_packages := --no-deps torchvision==0.28.0 timm==1.1.0 einops==0.8.2 torchmetrics==1.9.0 \
    torchdiffeq==0.2.5 stable-baselines3==2.9.2
below-libraries_packages := pillow huggingface_hub lightning-utilities scipy gymnasium cloudpickle
dist_packages := build 'packaging>=24.2'
macos_packages := ziglang==0.15.2
cuda_packages := 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cublas==13.0.*'
bench_packages := jax optax matplotlib 'mpi4py>=4' mpich onnx onnxruntime
openvino_packages := --no-deps openvino  # which leaves out its telemetry
# Pinned, because each release formats and warns a little differently.
lint_packages := ruff==0.17.8 clang-format==23.1.5 mypy==2.5.0 import-linter==2.18

.PHONY: module configure mnist core-tests test check parity open-mpi-check cuda-check gpu-check \
    macos-check dist dist-check sanitize-core sanitize lint format bench clean
# Two runs of pip or Ninja must not share a folder. Ninja uses every core by itself.
.NOTPARALLEL:

module: configure
	$(BIN)/cmake --build $(BUILD) --target _C
	$(BIN)/python cmake/stub.py minigrad

configure: .venv/has-build
	$(CONFIGURE) -B $(BUILD) -DMINIGRAD_WERROR=$(WERROR) -DMINIGRAD_CUDA=$(CUDA) \
	    -DMINIGRAD_CUDA_ARCHITECTURES="$(ARCHITECTURES)" -DMINIGRAD_CUDA_CHECK=OFF

mnist: module
	$(BIN)/python examples/mnist.py $(ARGS)

core-tests: configure
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

test: core-tests .venv/has-test
	CUDA_VISIBLE_DEVICES= $(PYTEST)

check: core-tests
	$(BIN)/python -m minigrad check
	for mode in eager compile static; do \
	    TQDM_DISABLE=1 $(BIN)/python -W error examples/mnist.py --mode $$mode | \
	    awk '{ print } /^test accuracy/ { learned = $$3 + 0 >= 95 } END { exit !learned }' || exit; done

# Each of these keeps one core busy, so they run side by side.
parity: module .venv/has-test .venv/has-torch .venv/has-libraries .venv/has-below-libraries
	printf '%s\n' '-m pytest -q tests/parity' tests/parity/opinfo.py \
	    'tests/parity/opinfo.py --compiled' tests/parity/opinfo_errors.py | \
	    OMP_WAIT_POLICY=passive xargs -t -L 1 -P 4 $(BIN)/python

# mpi4py prefers the library in .venv, so no other target sees this one. CI runs as root.
open-mpi-check: export MPI4PY_LIBMPI ?= libmpi.so.40
open-mpi-check: export OMPI_ALLOW_RUN_AS_ROOT = 1
open-mpi-check: export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = 1
open-mpi-check: module .venv/has-test
	$(PYTEST) tests/distributed --ignore tests/distributed/test_replicas.py

# Each test module lies in a folder of links to the package. The emulator's two orders of threads
# run side by side, one with exact allocations and our own products, and one as users have it.
# Only the tests of fusion use NVRTC, since each kernel has to be compiled for the emulator too.
IN_BUILD = MINIGRAD_CUDA_NVRTC=0 PYTHONPATH="$(CURDIR)/$(BUILD)/$(1)" $(BIN)/pytest -q --capture=sys \
    -o pythonpath=tests -p no:cacheprovider
cuda-check: .venv/has-build .venv/has-test .venv/has-cuda
	$(CONFIGURE) -B $(BUILD) -DMINIGRAD_WERROR=$(WERROR) -DMINIGRAD_CUDA=OFF \
	    -DMINIGRAD_CUDA_ARCHITECTURES=90 -DMINIGRAD_CUDA_CHECK=ON
	$(BIN)/cmake --build $(BUILD) --target _C_nvcc _C_emulated emulator_tests
	nvcc -std=c++20 -Icsrc -I$$(echo .venv/lib/*/site-packages/nvidia/cu13/include) \
	    -c csrc/tests/emulator/prototypes.cpp -o $(BUILD)/prototypes.o
	for build in nvcc emulated; do for part in minigrad/*; do \
	    case $$part in *.so) ;; *) ln -sfn "$(CURDIR)/$$part" $(BUILD)/$$build/$$part ;; esac; done; done
	CUDA_VISIBLE_DEVICES= $(call IN_BUILD,nvcc) tests/cuda/without_a_device.py
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error -R emulator
	MINIGRAD_EMULATOR_ORDER=reverse MINIGRAD_CUDA_CACHE=0 MINIGRAD_CUDA_CUBLAS=0 \
	    $(call IN_BUILD,emulated) -m "not hardware" tests/cuda > $(BUILD)/reverse.log 2>&1 & \
	$(call IN_BUILD,emulated) -m "not hardware" tests/cuda; forward=$$?; \
	wait $$!; reverse=$$?; cat $(BUILD)/reverse.log; exit $$((forward || reverse))

gpu-check:
	$(PYTHON) tests/gpu_check $(ARGS)

# The module takes Python's headers from this machine, and finds Python's symbols when it is loaded.
macos-check: export CMAKE_CXX_COMPILER_LAUNCHER =
macos-check: export ZIG_GLOBAL_CACHE_DIR = $(CURDIR)/build/zig
macos-check: export ZIG_LOCAL_CACHE_DIR = $(CURDIR)/build/zig
macos-check: .venv/has-build .venv/has-macos
	ZIG="$$($(BIN)/python -c 'import ziglang; print(*ziglang.__path__)')/zig" \
	$(CONFIGURE) -B build/macos --toolchain cmake/macos-arm64.cmake \
	    -DMINIGRAD_WERROR=$(WERROR) -DMINIGRAD_CUDA=OFF -DMINIGRAD_MODULE_DIR="$(CURDIR)/build/macos"
	$(BIN)/cmake --build build/macos

dist dist-check: export MINIGRAD_WERROR = $(WERROR)
# setuptools would pack whatever an earlier run has left in its folders.
dist: .venv/has-dist
	rm -rf dist build/lib.* build/bdist.* minigrad.egg-info
	MINIGRAD_CUDA=$(CUDA) MINIGRAD_CUDA_ARCHITECTURES="$(ARCHITECTURES)" \
	    $(BIN)/python -m build --quiet --sdist --wheel

dist-check: override CUDA = OFF
dist-check: dist .venv/has-build .venv/has-test .venv/has-lint
	$(PYTEST) -rs tests/packaging

sanitize-core: .venv/has-build
	$(CONFIGURE) -B build/address $(call SANITIZED,address -fsanitize=undefined) \
	    -DMINIGRAD_CUDA=OFF -DMINIGRAD_MODULE_DIR="$(CURDIR)/build/address/copy/minigrad"
	$(BIN)/cmake --build build/address --target minigrad_tests
	$(BIN)/ctest --test-dir build/address --output-on-failure --no-tests=error -j 2 -R core_

# For GCC. The instrumented module goes into a copy of the package. Python itself is not
# instrumented, so the run-time libraries are loaded first, and leaks are left to the C++ tests.
sanitize: sanitize-core .venv/has-test
	$(CONFIGURE) -B build/thread $(call SANITIZED,thread) -DMINIGRAD_PYTHON=OFF
	$(BIN)/cmake --build build/thread
	TSAN_OPTIONS=die_after_fork=0 build/thread/csrc/tests/minigrad_tests
	rm -rf build/address/copy && mkdir -p build/address/copy
	cp -R minigrad tests pyproject.toml build/address/copy && rm -f build/address/copy/minigrad/_C.*so
	$(BIN)/cmake --build build/address
	cd build/address/copy && ASAN_OPTIONS=detect_leaks=0 \
	    LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    "$(CURDIR)/$(BIN)/python" -m pytest --capture=sys tests/ops tests/static/test_random_programs.py

lint: module .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@echo clang-format --dry-run -Werror csrc examples
	@$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

format: .venv/has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

bench: module .venv/has-torch .venv/has-bench .venv/has-openvino
	$(BIN)/python benchmarks/compare.py --chart build/speed.svg
	$(BIN)/python benchmarks/compare.py medium
	$(BIN)/python benchmarks/inference.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/costs.py
	$(BIN)/python benchmarks/compiling.py
	$(BIN)/python benchmarks/trainer.py
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python benchmarks/products.py
	$(BIN)/python benchmarks/cliffs.py

clean:
	rm -rf build dist minigrad.egg-info minigrad/_C.*so minigrad/_C.pyi

# The .pth file makes this checkout importable from any folder.
.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
	    { echo "minigrad needs Python 3.10 or later; choose one with make PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv .venv
	pwd > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/minigrad.pth"
	@touch $@

.venv/has-%: .venv/created Makefile
	$(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check $($*_packages)
	@touch $@
