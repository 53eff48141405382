# %% [markdown]
# # Nearest neighbours
#
# Can a network learn an embedding for $k$-nearest-neighbour classification by minimising the
# loss of the hard choice of neighbours, with no relaxation?

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
seeds = 1
datasets = ["digits"]
folder = ""  # holds mnist/ and fashion-mnist/; if empty, they are downloaded
steps = [150]  # one for each data set
long_steps = [0]  # a longer run of one method on each data set, or 0 for none
other_k = [3]
tuning_steps = 0  # 0 reuses the recorded tuning
bfloat16 = False

# %% tags=["remove-cell"]
from pathlib import Path

import pandas as pd
import torch
from myst_nb import glue

import spenlib as sl
from spenlib import plots
from spenlib.experiments import neighbours
from spenlib.experiments.chapter import Chapter
from spenlib.experiments.records import best_settings, interval, summary
from spenlib.experiments.sweeps import grid

chapter = Chapter("knn", globals())


# %% tags=["nbval-ignore-output", "remove-output", "hide-input"]
def source(data):
    return {"data": data, "folder": folder and str(Path(folder, data)), "bfloat16": bfloat16}


if tuning_steps:
    chapter.run(
        "knn_tuning",
        neighbours.trial,
        grid(
            method=list(neighbours.METHODS[:-1]),
            scale=[1.0, 4.0, 16.0, 64.0],
            steps=tuning_steps,
            split="validation",
            seed=seed,
            **source(datasets[-1]),
        ),
    )
tuning = chapter.recorded("knn_tuning")
tuned = best_settings(tuning.assign(error=-tuning.accuracy), ["method"], ["scale"], "error")
settings = []
for data, count, longer in zip(datasets, steps, long_steps, strict=True):
    shared = {"steps": count, "k": 5, **source(data)}
    settings += grid(**shared, method="pixels", seed=seed)
    for choice in tuned:
        settings += grid(**shared, **choice, seed=chapter.seeds)
        if choice["method"] == "direct, learned σ":
            settings += grid(**shared | {"k": other_k}, **choice, seed=seed)
        if choice["method"] == "direct, σ = 1" and longer:
            settings += grid(**shared | {"steps": longer}, **choice, seed=chapter.seeds)
live = chapter.run("knn", neighbours.trial, settings)
