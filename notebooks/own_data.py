# %% [markdown]
# # Your own data
#
# *This chapter runs as downloaded, with spenlib and its `plot` extra ({doc}`getting_started`).*
#
# You have a table, and its targets are ambiguous: rows with the same inputs can have quite different answers. An ordinary regressor returns their
# mean, which may be an answer that never occurs. Which few answers should you give instead, how likely is each, and how far off may it be?

# %% tags=["parameters"]
seed = 0
device = "cpu"
rows = 2000
coverage = 0.9

# %%
import copy
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import KMeans
from sklearn.linear_model import LinearRegression

import spenlib as sl
from spenlib import plots

plt.style.use("spenlib.book")
random = np.random.default_rng(seed)
options = {"random_state": seed, "device": device}


def claim(text, holds):
    print(f"{'Holds' if holds else 'Does not hold'}: {text}")


# %% [markdown]
# ## Two answers, likeliest first
#
# In this table the target lies on one of two branches. As the input grows, the upper branch becomes the likelier, and both become noisier.


# %% tags=["nbval-ignore-output"]
def branches(count):
    x = random.uniform(size=count)
    side = np.where(random.uniform(size=count) < x, 1, -1)
    noise = (0.03 + 0.15 * x) * random.normal(size=count)
    return x[:, None], 2 * x + side * (1 + np.sin(5 * x) / 2) + noise


(X, y), (X_new, y_new) = branches(rows), branches(10_000)
estimator = sl.SetRegressor(k=2, **options).fit(X, y)
points = estimator.predict(X_new)  # (N, K, D)
chances = estimator.predict_proba(X_new)  # (N, K)
radii = estimator.predict_radius(X_new, coverage)  # (N, K)
for name, values in dict(points=points, chances=chances, radii=radii).items():
    print(f"{name} at x = {X_new[0, 0]:.2f}:", values[0].ravel().round(2))

# %% mystnb={"figure": {"caption": "New targets, and the two predictions for each. The colour follows the chance of each branch, and the grey regions widen with the noise. They leave the gap between the branches empty."}, "image": {"alt": "Two wavy branches of crosses, each with a line of predictions along its middle inside a grey band that widens to the right."}}
shown = X_new, y_new, points, chances, radii
plots.prediction_sets(*(part[:400] for part in shown))
plt.show()

# %% [markdown]
# `predict` puts each row's likeliest answer first, so `points[:, 0]` jumps from the lower branch to the upper halfway along. `predict_proba` gives, in the same
# order, the chance that each answer is the closest. The library's helpers take these arrays. When you must give one answer, `minimum_bayes_risk` picks the one
# with the least expected cost against the others.

# %% tags=["nbval-ignore-output"]
cost = sl.oracle_cost(points, y_new)
first = sl.win_shares(points, y_new)[0]
single = sl.minimum_bayes_risk(points, weights=chances)  # (N, D)
print(f"Oracle-2 cost {cost:.4f}")
print(f"the first is closest in {first:.1%} of the rows")
print(f"its mean chance is {chances[:, 0].mean():.1%}")

# %% [markdown]
# ## How the points are found
#
# The simplest set is a regression plus $K$ offsets. The offsets with the least Oracle-K cost {eq}`oracle` are the k-means centres of the regression's errors,
# because k-means minimises that very cost.

# %% tags=["nbval-ignore-output"]
line = LinearRegression().fit(X, y)
errors = (y - line.predict(X))[:, None]
offsets = KMeans(2, random_state=seed).fit(errors).cluster_centers_
simple = line.predict(X_new)[:, None, None] + offsets
simple_cost = sl.oracle_cost(simple, y_new)
print(f"a line and two offsets {simple_cost:.4f}, the estimator {cost:.4f}")

# %% [markdown]
# `SetRegressor` begins in the same way, and then lets every part change with the input. Its $k$-th point is a centre, plus a spread times an offset:
#
# $$
# \hat y_k(x) = c(x) + s(x)\, o_k(x).
# $$ (frame)
#
# Here is the whole fit. It scales the columns. It cuts the rows into five folds, and trains five small networks at once, each without one fold.
# They first learn the centre, as a correction to ridge regression, and the spread. The offsets start at the k-means centres of the held-out errors, unless $K$ fixed points do better, as
# on a few discrete levels. Then all three train on the Oracle-K cost. If some rows lie far from all the rest, the fit is tried again with points of their own for them. Two more sets of networks learn which point wins, and at what distance. Each run stops where its held-out
# cost is least. A prediction is the average of the five, unless they have given the modes to different points, and then it is one network's own.
# {doc}`tables_study` measures what each part earns.
#
# ## How far off may it be?
#
# One interval that holds both branches must also hold the empty gap between them. A ball around each prediction need not. To size the balls, give every row a *score*: the
# distance from its target to the nearest ball's centre, in units of that ball's usual distance $r_k(x)$.
#
# $$
# S = \min_k \frac{\lVert y - \hat y_k(x) \rVert}{r_k(x)}.
# $$ (conformal-score)
#
# Take $n$ rows that the model has never seen, and one new row like them. The new score is equally likely to have any rank among the $n + 1$. So it is no larger than the
# $\lceil 0.9\,(n + 1) \rceil$-th smallest of the others at least 90% of the time, however good or bad the model is. This is **split conformal prediction**. Here it is with $r_k = 1$, which gives every row the same radius.


# %% tags=["nbval-ignore-output"]
def distances(model, X, y):
    return np.abs(model.predict(X)[..., 0] - y[:, None])


X_cal, y_cal = branches(2000)
scores = np.sort(distances(estimator, X_cal, y_cal).min(1))
radius = scores[int(np.ceil(coverage * (len(scores) + 1))) - 1]

calibrated = copy.deepcopy(estimator).calibrate(X_cal, y_cal)
balls = {
    "one radius": radius,
    "predict_radius": radii,
    "after calibrate": calibrated.predict_radius(X_new, coverage),
}
misses, noisy = distances(estimator, X_new, y_new), X_new[:, 0] > 0.5
hits = {name: (misses <= size).any(1) for name, size in balls.items()}
for name, hit in hits.items():
    halves = f"quiet {hit[~noisy].mean():.1%}, noisy {hit[noisy].mean():.1%}"
    print(f"{name:>15}: all rows {hit.mean():.1%}, {halves}")

# %% [markdown]
# All three hold the target about as often as asked. But one radius does so by covering the quiet half too often and the noisy half too seldom. `predict_radius` learns $r_k(x)$, and so treats
# them more alike. It also shrinks the ball of an unlikely prediction, even to nothing.
#
# What is promised depends on where the scores come from.
#
# - **After `calibrate`**, on rows that were not fitted, the argument above is exact. It is a promise on average over rows and over calibration sets, and not for each row.
# - **Without it**, each training row is scored by the network that never saw it. That costs no rows, but it is an estimate and no guarantee. The same rows helped to place the $K$ balls, so the rank allows for $K$ more
#   misses. For 90% that takes $9\,(K + 1)$ rows or groups, and with fewer `predict_radius` warns. {doc}`tables_study` measures how close it comes.
# - **In both cases**, new rows must be like the old, and predictions that hit discrete targets exactly may cover more than is asked. Too few rows or groups for any
#   radius to give the rate, such as 18 for 95%, are an error.

# %% tags=["hide-input"]
gaps = {
    name: abs(hit[noisy].mean() - hit[~noisy].mean())
    for name, hit in hits.items()
}
noise_variance = np.mean((0.03 + 0.15 * X_new) ** 2)
claim("the cost is within 10% of the noise's.", cost < 1.1 * noise_variance)
claim(
    "the first answer wins as often as it says, within 3 points.",
    abs(first - chances[:, 0].mean()) < 0.03,
)
claim(
    "all three kinds of ball cover within 3 points of what was asked.",
    all(abs(hit.mean() - coverage) < 0.03 for hit in hits.values()),
)
claim(
    "learned radii treat the halves more alike than one radius does.",
    gaps["predict_radius"] < gaps["one radius"],
)

# %% [markdown]
# ## Several targets
#
# A two-link arm can reach most points with its elbow up or down. Given the hand's position, what are the two joint angles? The mean of the two poses reaches neither.


# %%
def joints(angles):
    heading = angles.cumsum(-1)
    links = np.stack([np.cos(heading), np.sin(heading)], -1)
    return (links * [[1.0], [0.8]]).cumsum(-2)


angles = random.uniform([-1.5, -2.5], [1.5, 2.5], (rows, 2))
hands = joints(angles)[:, -1] + random.normal(0, 0.02, (rows, 2))
arm = sl.SetRegressor(k=2, **options).fit(hands, angles)
hand = np.array([[1.3, 0.2]])
poses = arm.predict(hand)[0]

# %% mystnb={"figure": {"caption": "The two predicted poses for one position of the hand. Their mean is a straight arm, which overshoots."}, "image": {"alt": "Two arms with opposite elbows reach a star, and their dashed mean overshoots it."}} tags=["hide-input"]
_, panel = plt.subplots()
for pose, style, label in [
    (poses[0], "o-", "likelier pose"),
    (poses[1], "s-", "other pose"),
    (poses.mean(0), "x--", "their mean"),
]:
    panel.plot(*np.vstack([[0, 0], joints(pose)]).T, style, label=label)
panel.plot(*hand.T, "*", c="black", ms=12, label="hand")
panel.set(aspect=1, xlabel="across", ylabel="up", xlim=(-0.1, 2.7))
panel.legend(loc="lower right")
plt.show()

# %% tags=["hide-input"]
reached = np.linalg.norm(joints(poses)[:, -1] - hand, axis=1)
claim("both predicted poses reach the hand.", reached.max() < 0.1)

# %% [markdown]
# ## Saying what matters
#
# By default the cost is squared distance in your own units, and every row counts the same. Three arguments change that.
#
# ```{table} Ways to change the cost.
# | Argument | Use it when |
# |---|---|
# | `cost="distance"` | Tails are long. Each point becomes the median of the targets that it serves, and not their mean. |
# | `standardize=True` | The targets' units cannot be compared. Costs and radii are then in standard deviations, which `target_scale_` holds. Predictions stay in your units. |
# | `fit(X, y, sample_weight)` | Some rows matter more, or stand for several. Chances and coverage follow the weights too, and a weight of zero drops its row. |
# ```
#
# The rows are taken to be independent. If several belong together, such as the visits of one patient, pass their labels as `fit(X, y, groups=...)`. Otherwise a network is judged on rows that it has all but seen,
# and the radii come out far too small for a new patient. For rows in time order, label thirty or more long blocks of time, or `calibrate` on later rows. Without labels, `predict_radius` warns if neighbouring rows have like
# errors, by Bartels's rank test, and `fit()` warns if over a third of the rows equal another row.
#
# A table is an array, a sparse matrix, or a pandas, polars or pyarrow frame. Missing values, text, and columns that differ from those at fitting are errors, so put an imputer or an encoder in
# a `Pipeline`. A pipeline does not know `predict_radius`; call `pipe[-1].predict_radius(pipe[:-1].transform(X))`, and likewise for `calibrate`.
#
# Every row is fitted, however far its target lies from the others. A total loss among small claims is what $K$ answers are for: it gets one of them, and the other answers stay as precise as without it.
# No rule can tell such a loss from a mark for a missing value, such as −9999. So where a few isolated rows carry most of the cost of a single answer, `fit()` warns with their positions and values, and lists
# them in `outliers_`. If they are errors, drop them and fit again.
#
# The estimator works with `cross_val_score`, `GridSearchCV` and pickle, and `score` is the negative Oracle-K cost. Its unit follows `cost` and `standardize`, so a search over those needs a scorer of its own. It meets scikit-learn's estimator checks, except those that expect one answer a row, forbid
# `predict_proba`, or expect a repeated row to give exactly the fit of a doubled weight. Its own file format runs no code on loading:

# %%
with tempfile.TemporaryDirectory() as folder:
    estimator.save(Path(folder, "branches.safetensors"))
    loaded = sl.SetRegressor.load(Path(folder, "branches.safetensors"))
print(np.array_equal(loaded.predict_radius(X_new, coverage), radii))

# %% [markdown]
# ## Your own energy
#
# <span id="your-own-cost"></span><span id="your-own-argmax"></span>When you know more than a table can say, leave the estimator and build a model from the library's parts.
# {doc}`extending` has a whole example of an energy, a cost and an argmax of your own.

# %% [markdown]
# ## Exercises
#
# 1. The shortest single interval that holds both branches is at least as long as the gap between the two predictions. How does the total length of the balls compare?
# 2. Suppose that rows on the upper branch matter three times as much. At which input should the upper answer now come first? Check with `sample_weight`.
# 3. Fit one answer under each cost. Which of the two stays on a branch?

# %% [markdown]
# **Solution 1.** The balls are much shorter. They pay only for the noise, and an interval also pays for the gap.

# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
gap = np.abs(points[:, 0] - points[:, 1]).mean()
print(f"the balls {2 * radii.sum(1).mean():.2f}, the gap alone {gap:.2f}")

# %% [markdown]
# **Solution 2.** The upper branch now weighs $3x$ and the lower $1 - x$. They are equal at $x = 1/4$.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
weights = np.where(y > 2 * X[:, 0], 3, 1)
weighted = sl.SetRegressor(k=2, max_steps=200, **options).fit(X, y, weights)
grid = np.linspace(0, 1, 101)[:, None]
ranked = weighted.predict(grid)[..., 0]
switch = grid[(ranked[:, 0] > ranked[:, 1]).argmax(), 0]
print(f"the upper answer comes first from x = {switch:.2f}")

# %% [markdown]
# **Solution 3.** The one fitted to the distance does. That cost gives the median, which lies on the likelier branch. Squared distance gives the mean, which lies in the gap.

# %% Solution to exercise 3 tags=["hide-cell", "nbval-ignore-output"]
for kind in ("squared", "distance"):
    one = sl.SetRegressor(k=1, cost=kind, max_steps=200, **options).fit(X, y)
    print(f"{kind}: {one.predict([[0.25]]).item():.2f}")
print("the branches:", estimator.predict([[0.25]]).ravel().round(2))

# %% [markdown]
# **Try next.** See how the radii fare on a small table. Change `rows` at the top or, in a clone, run:
#
# ```bash
# python3 run.py reproduce own_data -p rows 200
# ```
