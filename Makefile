# `make demo` and `make test` need only Python 3.11 or later and a C compiler.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
PYTEST_FLAGS ?= -n auto --maxprocesses 4 --dist loadfile

export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint clean

demo: $(INSTALLED)
	$(MAKE) -C examples/demo OUT=../../build/demo

test: $(INSTALLED)
	"$(BIN)/pytest" $(PYTEST_FLAGS)

lint: $(INSTALLED)
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# OpenVINO's only dependency that opkiln lacks is its telemetry. Of CUTLASS, tests read only headers and layouts.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/pip" install --quiet --disable-pip-version-check --editable ".[dev,peers,rpc]"
	"$(BIN)/pip" install --quiet --disable-pip-version-check --no-deps openvino nvidia-cutlass==4.2.0.0
	touch "$@"

clean:
	rm -rf build dist
