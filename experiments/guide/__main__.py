import argparse
from functools import partial
from pathlib import Path

import torch

from experiments.guide import tasks, tuning
from experiments.reproduction import reference

parser = argparse.ArgumentParser("python -m experiments.guide")
parser.add_argument("reference", type=Path, help="the directory that holds sentiment_prompts")
arguments = parser.parse_args()
reference.check(arguments.reference)
with torch.no_grad():
    best, trials = tuning.search(partial(tuning.run_trial, tasks.create_tasks(arguments.reference)))
trials.to_csv(Path(__file__).with_name("trials.csv"), index=False, float_format="%.4g")
print(best)
