# Needs only Python 3.10 or later, make and a C++20 compiler. Everything else goes into .venv.
#
#   make mnist     train on MNIST; pass options as ARGS="--mode static"
#   make test      run the C++ tests, then the Python tests
#   make parity    compare results with PyTorch's
#   make lint      check style and types
#   make format    fix the style
#   make bench     compare speed with PyTorch's
#   make           build the module into minigrad/, for use from .venv/bin/python
#   make clean     remove what was built, but keep .venv

PYTHON ?= python3
WERROR ?= OFF

BIN := .venv/bin
BUILD := build/make
CXX_FILES = $(shell find csrc -name '*.h' -o -name '*.cpp')

build_packages := 'cmake>=3.25' ninja 'pybind11>=2.13' 'numpy>=1.24' tqdm
test_packages := pytest hypothesis matplotlib
torch_packages := torch==2.13.0
# Pinned, because each release formats and warns a little differently.
lint_packages := ruff==0.17.8 clang-format==23.1.5 mypy==2.5.0

.PHONY: module configure mnist test parity lint format bench clean
# Two runs of pip or Ninja must not share a folder. Ninja uses every core by itself.
.NOTPARALLEL:

module: configure
	$(BIN)/cmake --build $(BUILD) --target _C

configure: .venv/has-build
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DMINIGRAD_WERROR=$(WERROR) \
	    -DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(BIN)/ninja" -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"

mnist: module
	$(BIN)/python examples/mnist.py $(ARGS)

test: configure .venv/has-test
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	$(BIN)/python -m pytest

parity: module .venv/has-test .venv/has-torch
	$(BIN)/python -m pytest tests/parity

lint: .venv/has-build .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@echo clang-format --dry-run -Werror csrc
	@$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)
	$(BIN)/mypy

format: .venv/has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

bench: module .venv/has-torch
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/compare.py policy mlp lenet -e minigrad-eager minigrad-static

clean:
	rm -rf build dist minigrad.egg-info minigrad/_C.*so

# The .pth file makes this checkout importable from any folder.
.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
	    { echo "minigrad needs Python 3.10 or later; choose one with make PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv .venv
	pwd > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/minigrad.pth"
	@touch $@

.venv/has-%: .venv/created Makefile
	$(BIN)/python -m pip install --quiet --disable-pip-version-check $($*_packages)
	@touch $@
