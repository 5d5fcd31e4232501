PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile \
	--no-loadscope-reorder
# The statistics, the readers, the run folder and each study's method, with no real model.
CORE := tests/stats tests/inputs tests/test_options.py tests/test_docstrings.py \
	tests/released/test_api.py $(addprefix tests/runs/test_,files.py journal.py) \
	$(addprefix tests/grounding/test_,audit.py findings.py published.py runner.py) \
	$(addprefix tests/codes/test_,splits.py table.py) \
	$(addprefix tests/evidence/test_,faithfulness.py shapley.py)

.PHONY: demo quick test lint docs gpu-check

demo: .venv/installed
	$(BIN)/counterprobe demo

quick: lint
	$(PYTEST) $(CORE)

test: lint
	$(PYTEST)

gpu-check: .venv/installed-dev
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q tests/grounding/test_large_models.py tests/grounding/test_engine.py -k "test_large_models or on_a_gpu"
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu_check

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	rm -rf build/pages && mkdir -p build/pages
	tar cf - README.md CHANGELOG.md LICENSE docs examples/*.py src/counterprobe/*/*/CREDITS.md | tar xf - -C build/pages
	$(BIN)/python -m mkdocs build

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/installed
