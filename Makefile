PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 NUMPY_MADVISE_HUGEPAGE=0 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

.PHONY: install demo quick test slow lint gpu reference

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/nnseg demo

quick: $(INSTALLED)
	$(PYTEST) -m quick

reference: $(INSTALLED)
	$(BIN)/python docs/reference.py > docs/api.md

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

slow: $(INSTALLED)
	$(PYTEST) -m slow

gpu: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 4 tests/test_device.py tests/networks/test_learning.py
	$(BIN)/python benchmarks/speed.py build/speed --device cuda --jobs train,small --copies 1

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
