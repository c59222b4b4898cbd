PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
FRAMEWORKS := .peers/frameworks
SCENARIOS := tests/integration/deploy/scenarios

.PHONY: serve test test-long test-deploy test-frameworks unit lint wheel-check wheel-install compat bench differential chaos soak fuzz simulate protos constraints

serve: $(VENV)/.serve
	$(BIN)/shoal serve --model-repository configs/models $(ARGS)

test: $(VENV)/.dev
	@# The tests start hundreds of processes, and where Python may not write bytecode each would compile it anew.
	$(BIN)/python -m compileall -q cluster deployments protos
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m "not long" $(ARGS)

test-long: $(VENV)/.dev
	$(BIN)/python -m compileall -q cluster deployments protos
	$(BIN)/pytest -m long --ignore $(SCENARIOS) $(ARGS)

test-deploy: $(VENV)/.dev
	$(BIN)/python -m compileall -q cluster deployments protos
	$(BIN)/pytest --capture=no $(SCENARIOS) $(ARGS)

test-frameworks: $(VENV)/.dev $(FRAMEWORKS)/.installed
	$(BIN)/python -m tests.frameworks $(FRAMEWORKS)/bin/pytest $(ARGS)

unit: $(VENV)/.dev
	$(BIN)/pytest tests/unit $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the wheel in an environment of its own, and serves with it from outside the checkout.
wheel-check: $(VENV)/.dev wheel-install
	$(BIN)/python -m tests.installed dist/venv/bin/shoal

wheel-install:
	rm -rf dist
	$(PYTHON) -m venv dist/venv
	dist/venv/bin/pip wheel --quiet --no-deps --wheel-dir dist .
	dist/venv/bin/pip install --quiet --no-compile --constraint constraints.txt dist/*.whl

compat: $(VENV)/.dev
	$(BIN)/python -m tests.compat $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

differential: $(VENV)/.dev
	$(BIN)/python -m benchmarks.differential

chaos: $(VENV)/.dev
	$(BIN)/python -m benchmarks.chaos $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

fuzz: $(VENV)/.dev
	$(INSTALL) atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

simulate: $(VENV)/.dev
	$(BIN)/python -m tests.simulation $(ARGS)

protos: $(VENV)/.dev
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=protos --pyi_out=protos protos/shoal_protos/*.proto

constraints:
	$(BIN)/python -m pip list --format freeze --exclude shoal --exclude pip --exclude setuptools --exclude py-spy --exclude atheris \
		| sed 's/+cpu$$//' > constraints.txt

# They pin other versions of what Shoal's tests use, so they get an environment of their own.
$(FRAMEWORKS)/.installed: tests/frameworks/requirements.txt
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/pip install --quiet --no-compile --requirement $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[examples]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --no-compile --editable '.[dev]'
	@# It asks for the full tensorflow, which would unpack over tensorflow-cpu.
	$(INSTALL) --no-deps tensorflow-serving-api
	@# Unlike pip, this uses every core. Some packages ship files that do not compile, which is harmless.
	-$(BIN)/python -m compileall -qq -j0 -x '/(tests?|rllib)/' $(VENV)/lib
	touch $@ $(VENV)/.serve
