PYTHON ?= python3
BIN := .venv/bin
MAKEFLAGS += --no-print-directory

.PHONY: demo data folds test test-install test-services gpu-test quick truth fuzz lint reference compare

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

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: .venv/with-dev
	$(BIN)/python -m tests.helpers.argument_reference > docs/arguments.md

compare: .venv-peers/ready
	@.venv-peers/bin/python -m benchmarks.compare "$${JPEGS:?Name a folder: make compare JPEGS=/data/photos}" $(FLAGS)

.PRECIOUS: .venv/with-%
.venv/with-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[$*]"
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
