PYTHON ?= python3
BIN := .venv/bin
# The development environment only: the package itself takes any torch from its lower bound on.
TORCH := torch==2.13.0

.PHONY: demo test test-installed lint bench soak

demo: .venv/.package
	$(BIN)/python examples/demo.py

test: .venv/.test .tools/minio .tools/timm
	$(BIN)/pytest -n auto

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.test .tools/minio
	$(BIN)/python -m benchmarks $(ONLY)

.venv/.package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

.venv/.test: .venv/.package
	$(BIN)/pip install --quiet $(TORCH) --editable '.[plot,remote,lightning,transformers]' --group dev
	touch $@

# A real S3 server for the tests. Without micromamba they use a `minio` on PATH, or skip.
.tools/minio:
	if command -v micromamba >/dev/null; then micromamba create --quiet --yes --prefix $(CURDIR)/$@ --override-channels -c conda-forge minio-server; fi

# Apart from the environment, because the torchvision that timm needs does not load beside every build of torch, and
# would then break Transformers.
.tools/timm: | .venv/.package
	$(BIN)/pip install --quiet --no-deps --target $@ timm 'torchvision==0.28.*'

soak: .venv/.test
	PYTHONPATH=tests $(BIN)/python -m simulation.soak $(SCHEDULES)

test-installed: .venv/.test
	tests/installed.sh $(TORCH)
