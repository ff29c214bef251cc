# `make run` and `make test` do their own set-up. They use the active environment if there is one, and else make .venv.
PYTHON ?= python3

ACTIVE := $(shell $(PYTHON) -c 'import os, sys; print(sys.prefix if sys.prefix != sys.base_prefix or os.getenv("CONDA_PREFIX") == sys.prefix else "")')
PREFIX := $(or $(ACTIVE),$(CURDIR)/.venv)
PY := "$(PREFIX)/bin/python"
HAS = -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("$(1)"))'

# Pinning what is there already keeps pip from replacing it. Triton is asked for only if torch did not bring one.
define install
	@test -x $(PY) || $(PYTHON) -m venv $$($(PYTHON) $(call HAS,torch) && echo --system-site-packages) "$(PREFIX)"
	@cmp -s pyproject.toml "$(PREFIX)/.mxmoe-$(1)" || { set -e; \
		$(PY) -m pip list --format freeze | { grep -iE '^[a-z_-]*(torch|triton|aiter)[a-z_-]*==' || true; } > "$(PREFIX)/.mxmoe-pins"; \
		$(PY) -m pip install --constraint "$(PREFIX)/.mxmoe-pins" --editable '$(2)'; \
		$(PY) $(call HAS,triton) || $(PY) -m pip install --constraint "$(PREFIX)/.mxmoe-pins" --editable '.[triton]'; \
		cp pyproject.toml "$(PREFIX)/.mxmoe-$(1)"; }
endef

.PHONY: run test lint setup setup-dev

run: setup
	$(PY) eval/run.py --submission submission.py $(ARGS)

test: setup-dev
	$(PY) -m pytest -n 2 $(ARGS)

lint: setup-dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

setup:
	$(call install,run,.)

setup-dev:
	$(call install,dev,.[dev])
