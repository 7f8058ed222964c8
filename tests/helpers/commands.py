"""The command as several tasks, with the environment that srun gives them."""

import os
import sys
from functools import partial

from tests.helpers.processes import exit_codes, free_port
from wdsmodule.cli.main import main


def as_tasks(tasks, *words, own_words=lambda task: ()):
    port = free_port()

    def task(number):
        step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_PROCID": number, "SLURM_STEP_NODELIST": "127.0.0.[1-3]"}
        os.environ.pop("MASTER_ADDR", None)
        os.environ.update({name: str(value) for name, value in {**step, "MASTER_PORT": port}.items()})
        sys.exit(main([str(word) for word in (*words, *own_words(number))]))

    return exit_codes(*(partial(task, number) for number in range(tasks)))
