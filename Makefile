PYTHON ?= python3
BIN := .venv/bin
MAKEFLAGS += --no-print-directory

.PHONY: demo data test quick lint

demo: data
	@$(BIN)/python train_example.py fit --config configs/demo.yaml

data: data/shards/train/wdsmodule.json data/shards/val/wdsmodule.json

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

quick: .venv/with-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.PRECIOUS: .venv/with-%
.venv/with-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[$*]"
	touch $@

data/digits/captions.csv: | .venv/with-demo
	$(BIN)/python examples/digits.py data/digits

data/shards/%/wdsmodule.json: data/digits/captions.csv
	$(BIN)/wdsmodule pack data/digits/$* $(@D) --shard-size 250 --overwrite
