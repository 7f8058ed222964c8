PYTHON ?= python3
BIN := .venv/bin
LOCK := requirements.lock
OLDEST_PYTHON ?= 3.10
NEWEST_PYTHON ?= 3.14
MAKEFLAGS += --no-print-directory

.PHONY: demo data folds test test-install test-oldest test-newest test-services gpu-test
.PHONY: quick truth fuzz lint lock reference compare compare-release

demo: data
	@$(BIN)/python train_example.py fit --config configs/demo.yaml

data: data/shards/train/wdsmodule.json data/shards/val/wdsmodule.json

FOLD = --config configs/folds.yaml --data.fold=$$fold --trainer.default_root_dir=folds/$$fold
folds: data
	for fold in 0 1 2 3 4; do \
		$(BIN)/python train_example.py fit $(FOLD) && \
		$(BIN)/python train_example.py predict $(FOLD) --ckpt_path=folds/$$fold/checkpoints/model.ckpt \
			--trainer.callbacks.out=folds/$$fold.csv || exit; \
	done

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

test-install: .venv/with-dev
	PYTHON=$(PYTHON) tests/install.sh

# Without its config, uv does not hold torch at the lock's version.
UV := $(BIN)/uv --quiet --no-config
USERS_EXTRAS := demo hf imagenet parquet s3 tiff timm transformers

# These also pass with a jsonargparse that is too new for LightningCLI.
WITHOUT_LIGHTNING_CLI := tests/cli tests/config tests/lightning/test_saved_configs.py

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest -n 2 --dist worksteal

test-newest: .venv-newest/ready
	.venv-newest/bin/pytest -n 2 --dist worksteal
	$(UV) pip install --python .venv-newest --upgrade-package jsonargparse --no-deps jsonargparse
	.venv-newest/bin/pytest -n 2 $(WITHOUT_LIGHTNING_CLI)

.venv-oldest/ready: pyproject.toml | $(BIN)/uv
	$(UV) venv --clear --python $(OLDEST_PYTHON) $(@D)
	$(UV) pip compile --python $(@D) --resolution lowest-direct --no-deps $(USERS_EXTRAS:%=--extra %) pyproject.toml \
		--output-file $(@D)/bounds.txt
	sed -n 's/^pytorch-lightning/lightning/p' $(@D)/bounds.txt > $(@D)/lightning.txt
	$(UV) pip install --python $(@D) --constraint $(@D)/bounds.txt --constraint $(@D)/lightning.txt -e ".[dev]"
	touch $@

# What is newest changes from day to day, so this is made anew each time.
.PHONY: .venv-newest/ready
.venv-newest/ready: | $(BIN)/uv
	$(UV) venv --clear --python $(NEWEST_PYTHON) $(@D)
	$(UV) pip install --python $(@D) --upgrade -e ".[dev]"

quick: .venv/with-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

# GPU nodes often have no network, so this installs nothing: it uses .venv if that exists, and else PYTHON as it is.
GPU_PYTHON = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-test:
	$(GPU_PYTHON) -m tests.helpers.gpu_check
	WDSMODULE_TEST_GPU=1 $(GPU_PYTHON) -u -m pytest -v -m cuda tests/loading/test_cuda.py
	$(GPU_PYTHON) -u -m benchmarks.gpu $${JPEGS:+--jpegs "$$JPEGS"} $(FLAGS)

test-services: .venv/with-dev
	$(BIN)/pytest -v tests/services/real_servers.py

truth: .venv/with-dev
	WDSMODULE_TRUTH_EXAMPLES=$${EXAMPLES:-20000} $(BIN)/pytest -n 2 tests/truth

fuzz: .venv/with-dev
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m tests.helpers.jpegs $${TRIALS:-100000}
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m tests.helpers.pngs $${TRIALS:-100000}

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Keeps each version that still fits pyproject.toml. `make lock FLAGS=--upgrade` takes the newest.
lock: | $(BIN)/uv
	$(BIN)/uv --quiet pip compile pyproject.toml --extra dev --universal --python-version 3.10 --no-annotate \
		--custom-compile-command "make lock" --output-file $(LOCK) $(FLAGS)

reference: .venv/with-dev
	$(BIN)/python -m tests.helpers.argument_reference > docs/arguments.md

compare: .venv-peers/ready
	@.venv-peers/bin/python -m benchmarks.compare "$${JPEGS:?Name a folder: make compare JPEGS=/data/photos}" $(FLAGS)

compare-release: .venv/with-dev
	@$(BIN)/python -m benchmarks.compare "$${JPEGS:?Name a folder: make compare-release JPEGS=/data/photos}" \
		--release_only true --samples 1000 --seconds 1 $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(BIN)/pip install --quiet --constraint $(LOCK) uv

# An isolated build would take the newest setuptools, and not the lock's.
.PRECIOUS: .venv/with-%
.venv/with-%: pyproject.toml $(LOCK) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint $(LOCK) setuptools
	$(BIN)/pip install --quiet --constraint $(LOCK) --no-build-isolation -e ".[$*]"
	touch $@

# The peers get an environment of their own, which borrows torch and this package from .venv.
PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
.venv-peers/ready: benchmarks/peers.txt | .venv/with-demo
	$(BIN)/python -m venv .venv-peers
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.venv-peers/bin/python -c '$(PACKAGES)')/parent.pth"
	.venv-peers/bin/pip install --quiet -r benchmarks/peers.txt
	touch $@

data/digits/captions.csv: examples/digits.py | .venv/with-demo
	$(BIN)/python examples/digits.py data/digits

data/shards/%/wdsmodule.json: data/digits/captions.csv
	$(BIN)/wdsmodule pack data/digits/$* $(@D) --shard-size 250 --overwrite
