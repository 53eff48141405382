# %% [markdown]
# # Inverse problems
#
# Where must a robot's joints be for its hand to reach a cup? Which lens gives this focus, and which alloy that
# strength? In each case a *forward model* $f$ turns a design $y$ into an outcome $x = f(y)$, and we want to go the
# other way. Many designs give the same outcome, so we would like $K$ different ones to choose from. Can each of
# the $K$ be a real solution?

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
seeds = 1
rows = 8000
tests = 1000
study = False  # True also tunes and runs every method on every task

# %% tags=["hide-cell"]
import functools
import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import spenlib as sl
from notebooks.support import inverse, inverse_tasks, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.records import half_width, interval, summary
from spenlib.experiments.sweeps import grid
from spenlib.randomness import seeded

chapter = Chapter("inverse", globals())
generator = seeded(seed)

# %% tags=["hide-cell"]
names, repeats = list(inverse_tasks.TASKS), chapter.seeds if study else []
candidates = grid(task=names if study else [], rows=rows, seed=tuning.TUNING_SEED)
best = tuning.tune(
    chapter, "inverse", inverse.tuning_trial, candidates, ["task", "method"], ["setting"]
)
sizes = {"rows": rows, "tests": tests, "seed": repeats}
chapter.run("inverse", functools.partial(inverse.trial, best), grid(task=names, **sizes))
chapter.run("inverse_steering", inverse.steering_trial, grid(**sizes))
chapter.run("inverse_robot", inverse.robot_trial, grid(**sizes))
chapter.run("inverse_floor", inverse.floor_trial, grid(seed=repeats))
