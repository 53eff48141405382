# %% [markdown]
# # Getting started
#
# *This chapter runs as downloaded, with spenlib and its `plot` extra.*
#
# ## Install
#
# spenlib needs Python 3.11 or later. It is not on a package index, so this book carries it.
#
# **1. Make a folder** to work in, and {download}`download the wheel <../book/spenlib-VERSION-py3-none-any.whl>` into it. Save this chapter there too: choose `.ipynb` under the download button at the top of
# the page.
#
# **2. Make an environment**, which keeps these packages apart from your others. In a terminal in that folder, run:
#
# ```bash
# python3 -m venv .venv
# source .venv/bin/activate
# ```
#
# On Windows, the two lines are `py -m venv .venv` and `.venv\Scripts\activate`. Repeat the second line in each new terminal.
#
# **3. Install the CPU build of PyTorch.** On Linux, the default build brings gigabytes of GPU libraries that this book does not need. Skip this step on macOS or Windows, or if you want to use a GPU.
#
# ```bash
# pip install torch --index-url \
#   https://download.pytorch.org/whl/cpu
# ```
#
# **4. Install spenlib and Jupyter, and open this chapter.** The `plot` extra adds Matplotlib, which the chapters draw with.
#
# ```bash
# pip install "./spenlib-VERSION-py3-none-any.whl[plot]"
# pip install jupyterlab
# jupyter lab getting_started.ipynb
# ```
#
# Jupyter opens in your browser. Shift+Enter runs one cell, and *Run All Cells* in the *Run* menu runs the chapter. A figure's sliders work once its cell has run.
#
# Each chapter's first line says what it needs. Those that *run as downloaded* need nothing more, and you can also copy their visible cells in order. Those that need a clone compare many recorded runs.

# %% tags=["parameters"]
seed = 0
device = "cpu"
rows = 2000

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

import spenlib as sl
from spenlib import plots

# %% [markdown]
# ## A table to begin with
#
# How long will a delivery take? Most arrive the same day, but one that misses the evening van waits overnight. A single prediction would be a time in the middle of the night, when nothing ever arrives. The next cell
# makes up such a table, and saves it beside the notebook as comma-separated values (CSV). Skip that cell if you have a table of your own.

# %%
random = np.random.default_rng(seed)
hour, km = random.uniform(8, 18, rows), random.uniform(5, 100, rows)
missed = hour + random.normal(0, 1.5, rows) > 14
hours = 1 + km / 40 + 14 * missed + random.normal(0, 0.3, rows)
made_up = pd.DataFrame({"ordered at": hour, "km": km, "hours taken": hours})
made_up.round(2).to_csv("made-up-deliveries.csv", index=False)

# %% [markdown]
# ## From a table to ranked predictions
#
# Put your own file and column names here. No other cell needs to change, if those columns hold numbers and have no gaps. The second exercise deals with text and gaps.

# %%
file = Path("made-up-deliveries.csv")
inputs, target = ["ordered at", "km"], "hours taken"
table = pd.read_csv(file)  # For semicolons, add sep=";", decimal=",".

# %% [markdown]
# `SetRegressor` is a scikit-learn estimator that gives `k` answers for each row. We keep a quarter of the rows aside, to test it on.

# %%
X, y = table[inputs], table[target]
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=seed)
model = sl.SetRegressor(k=2, random_state=seed, device=device)
model = model.fit(X_train, y_train)

# %% [markdown]
# `predict` gives the answers with the likeliest first, and `predict_proba` the chance that each is the closest. `predict_radius` gives a margin around each, such that one of the intervals holds the truth nine times in ten.
# We ask about three new rows, with low, middling and high inputs.

# %% tags=["nbval-ignore-output"]
new = X.quantile([0.1, 0.5, 0.9], interpolation="nearest")
answers = model.predict(new)[..., 0]  # (rows, k)
chances = model.predict_proba(new)
margins = model.predict_radius(new, coverage=0.9)
for row, given in enumerate(new.to_dict("records")):
    print(given)
    for parts in zip(answers[row], margins[row], chances[row], strict=True):
        print("  {:.4g} ± {:.2g}, chance {:.0%}".format(*parts))

# %% mystnb={"figure": {"caption": "The two predictions for each test row of the deliveries, beside the true times. Morning orders arrive the same day and evening ones the next. Around two o'clock the model gives both answers a fair chance."}, "image": {"alt": "Two horizontal bands of points, at about two and sixteen hours. The lower band's predictions are likely on the left, and the upper band's on the right."}} tags=["nbval-ignore-output"]
plt.style.use("spenlib.book")
sets = model.predict(X_test)
plots.prediction_sets(
    X_test[inputs[0]], y_test, sets, model.predict_proba(X_test)
)
plt.show()

# %% [markdown]
# ## Save it
#
# A saved model is one file that holds numbers and no code, so it is safe to load one that someone sent you. Later versions of spenlib read it too. We save it beside the table, under the same name.

# %%
saved = file.with_suffix(".safetensors")
model.save(saved)
loaded = sl.SetRegressor.load(saved)
np.testing.assert_array_equal(loaded.predict(X_test), sets)
print(f"Saved as {saved}")

# %% [markdown]
# Last, we check the model on the test rows. The first check is set for the deliveries, and a noisier table may fail it.


# %% tags=["hide-input"]
def claim(text, holds):
    print(f"{'Holds' if holds else 'Does not hold'}: {text}")


misses = np.abs(sets[..., 0] - y_test.to_numpy()[:, None])
close = y.std() / 7  # For the deliveries, about an hour.
covered = (misses <= model.predict_radius(X_test, 0.9)).any(1).mean()
claim(
    "the likeliest answer is close to the truth for three rows in four.",
    (misses[:, 0] < close).mean() > 0.75,
)
claim(
    "the margins hold between 85% and 95% of targets.", 0.85 < covered < 0.95
)

# %% [markdown]
# ## Where to go next
#
# {doc}`own_data` goes further with tables. For another kind of problem, see {ref}`where to begin <where-to-begin>`.
#
# ## Exercises
#
# 1. Fit with `k=1`. What does it predict for the middling row, and how far from the truth is it for a typical test row?
# 2. Your own table may have text or gaps. Add a column of text, knock out some values, and fit again in a scikit-learn pipeline.

# %% [markdown]
# **Solution 1.** One answer must be the mean. For an order in the early afternoon, that is a time at which nothing arrives. Even on a typical row, its error is above that of the likelier of two answers.

# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
single = sl.SetRegressor(k=1, random_state=seed).fit(X_train, y_train)
print(f"the middling row: {single.predict(new)[1].item():.4g}")
for one in (single, model):
    errors = np.abs(one.predict(X_test)[:, 0, 0] - y_test)
    print(f"median error with k={one.k}: {errors.median():.2g}")

# %% [markdown]
# **Solution 2.** `SetRegressor` takes numbers only. So the pipeline first turns the text into a column for each value, and fills each gap with its column's mean.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

messy = X.astype(float).assign(depot=np.resize(["north", "south"], len(X)))
messy.loc[::20, inputs[-1]] = np.nan
tidy = make_column_transformer(
    (OneHotEncoder(), ["depot"]), remainder=SimpleImputer()
)
pipeline = make_pipeline(tidy, sl.SetRegressor(k=2, random_state=seed))
print(pipeline.fit(messy, y).predict(messy[:2])[..., 0].round(1))

# %% [markdown]
# **Try next.** See how it copes with a small table. Change `rows` at the top or, in a clone, run:
#
# ```bash
# python3 run.py reproduce getting_started -p rows 200
# ```
