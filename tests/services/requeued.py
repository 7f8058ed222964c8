"""The job that SLURM runs: train_example.py with a model that records its batches and waits to be requeued."""

import os
import time
from pathlib import Path

import train_example
from tests.helpers.training import Recorder

STEPS_TO_WAIT_AT = (3, 8)  # in each attempt but the last


class Waiting(Recorder):
    def __init__(self, num_classes: int):
        self.attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        super().__init__(f"attempt-{self.attempt}")

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step in STEPS_TO_WAIT_AT[self.attempt : self.attempt + 1]:
            Path(f"waiting-{self.attempt}").touch()
            for _ in range(3000):
                time.sleep(0.1)


if __name__ == "__main__":
    train_example.main()
