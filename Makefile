PYTHON ?= python3
BIN := .venv/bin
# The development environment only: the package itself takes any torch from its lower bound on.
TORCH := torch==2.13.0
# The tests start hundreds of Python processes, and each would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-azure test-windows test-installed lint bench gpu soak

demo: .venv/.package
	$(BIN)/python examples/demo.py

test: .venv/.test .tools/minio .tools/timm
	$(BIN)/pytest -n auto --dist worksteal -m 'not slow'

test-all: .venv/.test .tools/minio .tools/timm .tools/azurite
	$(BIN)/pytest -n auto --dist worksteal

test-azure: .venv/.test .tools/azurite
	$(BIN)/pytest tests/storage -k azure

# It needs wine and micromamba. TESTS replaces the usual selection.
test-windows: .venv/.package
	tests/windows/run.sh $(TESTS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench .tools/minio
	$(BIN)/python -m benchmarks $(ONLY)

# With the torch that $(PYTHON) has already, since the build for a GPU depends on its driver.
gpu: .venv-gpu/.ready
	.venv-gpu/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This torch finds no CUDA GPU.")'
	.venv-gpu/bin/python -m pytest tests/cuda
	.venv-gpu/bin/python -m benchmarks.gpu

.venv-gpu/.ready: pyproject.toml
	$(PYTHON) -c 'import torch'
	$(PYTHON) -m venv .venv-gpu
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), site.getusersitepackages(), sep="\n")' \
		> "$$(.venv-gpu/bin/python -c 'import site; print(site.getsitepackages()[0])')/installed.pth"
	.venv-gpu/bin/pip install --quiet --editable . hypothesis pytest pytest-timeout safetensors
	touch $@

.venv/.package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

.venv/.test: .venv/.package
	$(BIN)/pip install --quiet $(TORCH) --editable '.[plot,remote,lightning,transformers]' --group dev
	touch $@

.venv/.bench: .venv/.test
	$(BIN)/pip install --quiet $(TORCH) --group bench
	touch $@

# A real S3 server for the tests. Without micromamba they use a `minio` on PATH, or skip.
.tools/minio:
	if command -v micromamba >/dev/null; then micromamba create --quiet --yes --prefix $(CURDIR)/$@ --override-channels -c conda-forge minio-server; fi

# Microsoft's emulator of Azure's store. Without npm the tests use an `azurite-blob` on PATH, or skip.
.tools/azurite:
	if command -v npm >/dev/null; then npm install --silent --no-audit --no-fund --prefix $@ azurite@3; fi

# Apart from the environment, because the torchvision that timm needs does not load beside every build of torch, and
# would then break Transformers.
.tools/timm: | .venv/.package
	$(BIN)/pip install --quiet --no-deps --target $@ timm 'torchvision==0.28.*'

soak: .venv/.test
	PYTHONPATH=tests $(BIN)/python -m simulation.soak $(SCHEDULES)

test-installed: .venv/.test
	tests/installed.sh $(TORCH)
