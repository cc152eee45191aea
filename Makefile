# Needs only Python and pip. uv goes to .tools/, and finds or fetches the Python that each environment wants.
PYTHON ?= python3
UV := .tools/uv/bin/uv
BIN := .venv/bin
INSTALLED := .venv/installed
OLD_RUNTIME := .venv-old/bin/python

# The parity check also uses what `make old-runtime`, `make lavapipe` and `make arm-runtime` have installed.
WITH_OLD_RUNTIME = $(if $(wildcard .venv-old/installed),JAX2TFLITE_OLD_RUNTIME=$(abspath $(OLD_RUNTIME)))
WITH_LAVAPIPE = $(if $(wildcard .tools/lavapipe/ready),JAX2TFLITE_LAVAPIPE=$(abspath .tools/lavapipe))
WITH_ARM = $(if $(wildcard .tools/arm/ready),JAX2TFLITE_ARM=$(abspath .tools/arm))
PYTEST = $(WITH_OLD_RUNTIME) $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install serve test test-slow lint fuzz faults old-runtime lavapipe arm-runtime docs pins

# The sandbox may not write bytecode, and without it each command compiles the package again.
install: $(INSTALLED)
	$(BIN)/python -m compileall -q emitter jax2tflite schemas service

serve: install
	$(WITH_OLD_RUNTIME) $(WITH_LAVAPIPE) $(WITH_ARM) $(BIN)/jax2tflite serve

test: install
	$(PYTEST) --tier fast $(ARGS)

test-slow: install
	$(PYTEST) --tier slow $(if $(ARGS),$(ARGS),--each-rule-applies)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: $(INSTALLED)
	$(WITH_OLD_RUNTIME) $(WITH_LAVAPIPE) $(BIN)/python -m tools.fuzz $(ARGS)

faults: $(INSTALLED)
	$(BIN)/python -m tools.faults $(ARGS)

old-runtime: .venv-old/installed

lavapipe:
	.ci/install-lavapipe

arm-runtime: $(INSTALLED)
	.ci/install-arm

docs: $(INSTALLED)
	$(BIN)/python -m tools.docs

pins: $(UV)
	$(UV) pip compile --quiet --python-version 3.12 --extra dev --no-header --no-annotate pyproject.toml -o requirements.txt

$(UV):
	$(PYTHON) -m pip install --quiet --target .tools/uv uv

# Without bytecode, TensorFlow takes half a minute to import.
$(INSTALLED): pyproject.toml requirements.txt | $(UV)
	$(UV) venv --quiet --allow-existing --no-project --python 3.12 .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraints requirements.txt --editable '.[dev]'
	touch $@

.venv-old/installed: | $(UV)
	$(UV) venv --quiet --allow-existing --no-project --python 3.11 .venv-old
	$(UV) pip install --quiet --python .venv-old --compile-bytecode tflite-runtime==2.14.0 'numpy<2'
	touch $@
