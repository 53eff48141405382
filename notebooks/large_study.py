# %% [markdown]
# # Large outputs, beside the rivals

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
study = False  # True runs every task, and tunes the images again
tune = False  # True tunes the puzzles again
folder = ""  # holds mnist/ and fashion-mnist/; by default they are downloaded

# %% Set-up tags=["hide-cell"]
import matplotlib.pyplot as plt
import pandas as pd
import torch

from notebooks.support import halves, tuning
from notebooks.support import puzzle_study as ps
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.records import by_seed, interval, positive, summary
from spenlib.experiments.sweeps import grid

chapter = Chapter("large_study", globals())

# %% Tuning and running the puzzles tags=["hide-cell", "nbval-ignore-output"]
energies, networks = [ps.TIED, ps.UNTIED], [ps.NETWORK, ps.HEADS]
ablations = [ps.NO_RANKING, ps.NO_MIRROR]
rates, held = [0.003, 0.01, 0.03], {"seed": 100, "tuning": True}
both = [ps.UNSEEN, ps.SUDOKU]
candidates = [
    *grid(task=both, method=energies, learning_rate=rates, **held),
    *grid(task=ps.UNSEEN, method=ablations, learning_rate=rates, **held),
    *grid(task=both, method=networks, learning_rate=rates, **held),
]
tuned = tuning.tune(
    chapter,
    "puzzles",
    ps.trial,
    candidates if tune else [],
    ["task", "method"],
    ["learning_rate"],
    maximise=True,
)
for task in (ps.EIGHT, ps.TEN):
    tuned += [
        one | {"task": task}
        for one in tuned
        if one["task"] == ps.UNSEEN and one["method"] not in ablations
    ]
settings = [
    *tuned,
    *grid(
        task=["Seating", "Dominoes"], method=ps.DEFAULTS, learning_rate=0.01
    ),
    *grid(task=list(ps.TASKS), method=ps.EXACT, learning_rate=0.0),
]
if not study:
    settings = [
        one | {"inputs": 100}
        for one in settings
        if (one["task"], one["method"]) == (ps.EIGHT, ps.TIED)
    ]
# Untied weights learn no Sudoku, and a few slow searches are enough to show it.
settings = [
    one | {"inputs": 20}
    if (one["task"], one["method"]) == (ps.SUDOKU, ps.UNTIED)
    else one
    for one in settings
]
runs = [run for one in settings for run in grid(**one, seed=chapter.seeds)]
live = chapter.run("puzzles", ps.trial, runs)
graphs = grid(seed=chapter.seeds) if study else []
_ = chapter.run("colouring", ps.colouring_trial, graphs)

# %% Tuning and running the images tags=["hide-cell", "nbval-ignore-output"]
# Each width has the number of steps that takes about a minute.
sizes = {
    halves.SPEN: {8: 3000, 16: 1900, 32: 1100},
    halves.HEADS: {128: 9000, 256: 5000, 512: 2600},
}
shared = {"folder": folder, "batch_size": 128}
candidates = [
    candidate
    for method, budget in sizes.items()
    for width, steps in budget.items()
    for candidate in grid(
        images="MNIST",
        method=method,
        width=width,
        steps=steps,
        learning_rate=[0.003, 0.01],
        **shared,
        **held,
    )
]
tuned = tuning.tune(
    chapter,
    "halves",
    halves.trial,
    candidates if study else [],
    ["method"],
    ["width", "steps", "learning_rate"],
)
images = ["MNIST", "Fashion-MNIST"]
runs = [
    run
    for one in tuned
    for run in grid(images=images, **one, **shared, seed=chapter.seeds)
]
usual = {
    "steps": 1000,
    "batch_size": 64,
    "learning_rate": 0.01,
    "folder": folder,
}
for method, width in [(halves.SPEN, 32), (halves.HEADS, 64), (halves.BOX, 32)]:
    runs += grid(
        images="MNIST", method=method, width=width, **usual, seed=chapter.seeds
    )
_ = chapter.run("halves", halves.trial, runs if study else [])
