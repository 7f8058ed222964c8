#!/usr/bin/env bash
# Installs into a clean environment, with only the required dependencies, and trains there.
# Without arguments it installs a wheel built from this checkout; any arguments go to pip instead.
set -euo pipefail
repository="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

if [ $# -eq 0 ]; then
    "$repository/.venv/bin/python" -m build --outdir dist "$repository" > build.log 2>&1 || { cat build.log; exit 1; }
    set -- dist/*.whl
fi
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet --no-compile "$@"

export WDSMODULE_CACHE_DIR="$scratch/cache"
cp "$repository/train_example.py" "$repository/tests/helpers/making.py" .
env/bin/python -c '
from importlib.resources import files
from pathlib import Path
from making import write_folders
assert files("wdsmodule").joinpath("py.typed").is_file()
write_folders(Path("folders"), 40)'
env/bin/wdsmodule pack folders shards --shard-size 7
timeout 300 env/bin/python train_example.py fit --model Classifier --model.arch small --data ImageDataModule \
    --data.train_dir shards --data.val_dir folders --data.image_size 16 --data.batch_size 8 --data.num_workers 1 \
    --trainer.accelerator cpu --trainer.devices 2 --trainer.max_epochs 2 --trainer.enable_progress_bar false \
    | tee train.log
grep -q "over 40 samples" train.log
