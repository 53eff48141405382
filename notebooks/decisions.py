# %% [markdown]
# # Decisions: learning costs for a shortest path
#
# *This chapter needs a clone, where `python3 run.py reproduce decisions` runs it.*
#
# Each morning a driver must cross a town. She knows a few facts about the day, such as the weather, but she learns how long each road takes only
# afterwards. A model can predict those times from the facts, and a solver can then find the shortest path. How should the model be trained, if all
# that matters is the path?

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
degree = 4  # how far from linear the costs are; 1 is linear
study = False  # True tunes again, and also runs the other grids

# %%
import torch

import spenlib as sl

torch.manual_seed(seed)
town = sl.ShortestPath.grid(5, 5)

# %% Set-up tags=["hide-cell"]
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.collections import LineCollection

from notebooks.support import decisions, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.decisions import DEFAULTS, DIRECT, RIVALS
from notebooks.support.display import table
from notebooks.support.records import (
    by_seed,
    half_width,
    interval,
    positive,
    summary,
)
from spenlib.experiments.sweeps import grid

chapter = Chapter("decisions", globals())

# %% [markdown]
# ## The town and its regret
#
# The town is a grid of 5 by 5 crossings, and each of its 40 roads leads right or down. A path is a vector $y$ with a 1 for each road that it uses, so
# under costs $c$ it takes the time $\langle c, y \rangle$. Every structure in the library maximises its scores. The shortest path is therefore
# `town.argmax(-costs)`, and `ShortestPath` finds it on any graph. {doc}`taggers_and_routes` has two-way streets.
#
# We use the benchmark of {cite:t}`elmachtoub2020`, as the PyEPO library generates it {cite:p}`pyepo`. A road's cost is a power of a sum of some of
# five features, times a random factor between 0.5 and 1.5. The model is linear, so unless the power is 1 it cannot be right about every road.

# %%
x, mixing = torch.randn(6000, 5), torch.rand(5, 40).round()
means = ((x @ mixing / 5**0.5 + 3) ** degree + 1) / 3.5**degree
costs = means * (0.5 + torch.rand(6000, 40))
(x, x_test), (costs, costs_test) = (v.split([1000, 5000]) for v in (x, costs))

# %% [markdown]
# We judge a model by its *regret*, which is the time that its path $\hat y$ loses to the best path in hindsight:
#
# $$
# \text{regret} = \langle c, \hat y \rangle - \min_y \langle c, y \rangle .
# $$ (regret)
#
# It is summed over the test days, and given as a percentage of the best paths' time. Even the true mean costs have some regret, because nobody can
# foresee the random factors.


# %%
def regret(scores):
    paid = (town.argmax(scores) * costs_test).sum()
    least = (town.argmax(-costs_test) * costs_test).sum()
    return 100 * float(paid / least - 1)


# %% [markdown]
# ## Training on the decision
#
# Least squares spends its effort where the errors are largest, even on roads that no sensible driver would take. But an error matters only if it
# changes the path. The second term of {eq}`regret` does not depend on the model, and the first is a linear loss of an argmax, which is just what
# {doc}`theory` is about.
#
# So we solve twice. One solve uses the model's scores $\mu$ with noise $\gamma$, and the other also leans towards the roads that were really quick:
#
# $$
# \begin{aligned}
# y^* &= \arg\max_y \langle \mu + \gamma, y \rangle, \\
# y(\epsilon) &= \arg\max_y \langle \mu + \gamma + \epsilon c, y \rangle .
# \end{aligned}
# $$
#
# With $\epsilon < 0$, the gradient $(y(\epsilon) - y^*) / \epsilon$ of {eq}`estimator` raises the scores of the roads that the better path took, and
# lowers those of the roads that it gave up. All other roads are left alone.


# %%
def by_hand(scores, costs, epsilon=-10.0):
    noisy = scores.detach() - (-torch.rand_like(scores).log()).log()
    change = town.argmax(noisy + epsilon * costs) - town.argmax(noisy)
    return (scores * change).sum(1).mean() / epsilon


def least_squares(scores, costs):
    return (scores + costs).square().mean()


def fit(loss):
    model = torch.nn.Linear(5, 40)
    adam = torch.optim.Adam(model.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 1000)
    for rows in torch.randint(1000, (1000, 32)):
        adam.zero_grad()
        loss(model(x[rows]), costs[rows]).backward()
        adam.step()
        schedule.step()
    return model.requires_grad_(False)


# %% [markdown]
# The library's `DirectLoss` does the same, and chooses $\epsilon$ for each batch, so the costs may be in any units.

# %% tags=["nbval-ignore-output"]
models = {
    "least squares": fit(least_squares),
    "by hand": fit(by_hand),
    "DirectLoss": fit(sl.DirectLoss(town)),
}
for name, model in models.items():
    print(f"{name}: regret {regret(model(x_test)):.1f}%")

# %% tags=["hide-input"]
slopes = []
for loss in (by_hand, sl.DirectLoss(town, epsilon=-10.0)):
    torch.manual_seed(seed)
    scores = torch.zeros(32, 40, requires_grad=True)
    slopes += torch.autograd.grad(loss(scores, costs[:32]), scores)
chapter.claim(
    "the library's gradient is that of the short version.",
    torch.allclose(*slopes),
)

# %% [markdown]
# On most days the two kinds of model choose paths that take about equally long. To see how they can differ, we pick the two test days on which each
# gains most over the other.

# %% mystnb={"figure": {"caption": "Paths from the top left to the bottom right. The green one was best in hindsight. Darker roads were slower that day, and each title gives the two models' regret. The upper row has direct loss's best days against least squares, and the lower row its worst."}, "image": {"alt": "Four grids of grey roads. On each, a blue path for direct loss, an orange one for least squares and a pale green band for the best in hindsight run from corner to corner."}} tags=["hide-input"]
routes = {
    "direct loss": town.argmax(models["DirectLoss"](x_test)),
    "least squares": town.argmax(models["least squares"](x_test)),
    "best": town.argmax(-costs_test),
}
times = torch.stack([(y * costs_test).sum(1) for y in routes.values()], 1)
lost = 100 * (times[:, :2] / times[:, 2:] - 1)
order = (times[:, 0] - times[:, 1]).argsort()
roads = np.stack(np.divmod(town.edges, 5)[::-1], -1)
styles = [
    (-0.09, {"c": "C0", "lw": 2}),
    (0.09, {"c": "C1", "lw": 2}),
    (
        0,
        {
            "c": "C2",
            "lw": 15,
            "alpha": 0.25,
            "zorder": 0,
            "solid_capstyle": "butt",
        },
    ),
]
figure, panels = plt.subplots(2, 2, figsize=(5.5, 5.9))
for panel, day in zip(panels.flat, order[[0, 1, -1, -2]], strict=True):
    slowness = (costs_test[day] / costs_test[day].max()).numpy()
    streets = LineCollection(
        roads, array=slowness, cmap="Greys", lw=3.5, clim=(-0.15, 1)
    )
    panel.add_collection(streets)
    for (name, y), (shift, style) in zip(routes.items(), styles, strict=True):
        points = np.unique(roads[y[day].bool()].reshape(-1, 2), axis=0)
        panel.plot(*(points + [shift, -shift]).T, label=name, **style)
    title = "direct {:.0f}%,\nleast squares {:.0f}%".format(*lost[day])
    panel.set(aspect=1, xlim=(-0.4, 4.4), ylim=(4.4, -0.4), title=title)
    panel.axis("off")
figure.colorbar(
    streets, ax=panels, shrink=0.6, label="cost over the day's highest"
).ax.set_ylim(0, 1)
figure.legend(
    *panel.get_legend_handles_labels(), loc="outside lower center", ncols=3
)
plt.show()

# %% [markdown]
# ## The rivals
#
# Two other losses are the usual choices here. Each is a convex stand-in for the regret, and each has a gradient that compares a path with the best one
# in hindsight.
#
# - **SPO+**, for "smart predict, then optimise", compares it with the best path under the scores $2\mu + c$ {cite:p}`elmachtoub2020`.
# - **PFYL**, the perturbed Fenchel-Young loss, compares it with the mean of the paths under noisy scores. It never sees the costs themselves. This is
#   where direct loss ends up as $\epsilon$ grows without limit.
#
# Direct loss runs with no noise, with fixed noise, and with noise whose level is learned. With no noise it is the perturbation gradient loss of
# {cite:t}`gupta2024`, who prove that this loss finds the best model of its class even when that class is wrong. The convex stand-ins promise no such
# thing. To test that, we add a town with **floods**, of our own design. A third of its roads cost eight times as much whenever one feature is far
# from its mean, in either direction, which no linear model can express.
#
# Each method tries twelve settings on the validation days of another town. For least squares they are ridge penalties. For the others they are four
# learning rates, times three weight penalties or three choices of $\epsilon$. Those that use noise draw ten samples, and all keep their best
# checkpoint on 1,000 validation days. The row *direct, defaults* is `DirectLoss(town)` as it comes, with one sample, and only the learning rate is chosen for it. The row
# *true mean costs* routes by the costs that made the data, before their random factors. No model can beat it on average.

# %% The study tags=["hide-cell", "nbval-ignore-output"]
tasks, keys = ["standard", "floods"], ["task", "method"]
tried = [
    run
    for task in tasks
    if study
    for run in decisions.candidates(task, [tuning.TUNING_SEED])
]
tuned = tuning.tune(
    chapter,
    "decisions",
    decisions.trial,
    tried,
    keys,
    ["learning_rate", "knob"],
)
settings = [
    run
    for one in tuned
    for run in grid(**one, degree=degree, seed=chapter.seeds)
]
live = chapter.run("decisions", decisions.trial, settings)
kept = [one for one in tuned[:7] if study and one["method"] not in DIRECT]
others = [*grid(side=5, degree=[1, 2, 6]), *grid(side=10, degree=4)]
settings = [one | other for other in others for one in kept]
settings = [run for one in settings for run in grid(**one, seed=chapter.seeds)]
chapter.run("decisions_grids", decisions.trial, settings)
recorded, grids = map(chapter.recorded, ["decisions", "decisions_grids"])

# %% tags=["hide-input"]
results = summary(recorded, "regret", "method", "task")
results.loc["true mean costs"] = summary(
    recorded[recorded.method == DEFAULTS], "floor", "task"
).floor
table(
    results,
    "Regret in percent, with 95% intervals over ten seeds. Each seed has its "
    "own town, 1,000 training days and 10,000 test days.",
)

# %% [markdown]
# Towns differ more than most methods do, so many of those intervals overlap. But every method saw the same towns, and we can compare them town by town.

# %% mystnb={"figure": {"caption": "Each method's regret relative to that of SPO+ in the same town, with 95% intervals. Left of the line is better than SPO+. The two panels have different scales."}, "image": {"alt": "Two panels of dots with error bars. On the standard grid, PFYL and direct loss with fixed noise or at its defaults lie on the zero line, and least squares far to its right. With floods, the three tuned direct losses lie to the left of the line."}} tags=["hide-input"]
regrets = {
    task: by_seed(rows, "regret", "method")
    for task, rows in recorded.groupby("task", sort=False)
}


def above(rows, rival):
    return 100 * (rows.div(rows[rival], axis=0) - 1)


figure, panels = plt.subplots(2, figsize=(5.5, 5.4))
for panel, (task, rows) in zip(panels, regrets.items(), strict=True):
    excess = above(rows, "SPO+").drop(columns="SPO+")
    panel.errorbar(
        excess.mean(), excess.columns, xerr=excess.agg(half_width), fmt="o"
    )
    panel.axvline(0, c="0.6", lw=1)
    panel.set(title=task, ylim=(5.5, -0.5))
panels[1].set(xlabel="regret above that of SPO+ (%)")
plt.show()

# %% tags=["hide-input"]
chapter.agrees(live, "decisions", [*keys, "degree"], "regret", margin=1)
usual, floods = regrets["standard"], regrets["floods"]
quiet, fixed, learned = DIRECT
gap = above(usual, usual[RIVALS].mean().idxmin())[DEFAULTS]
chapter.claim(
    "at its defaults, it is within 2% of the best rival.", positive(2 - gap)
)
gains = [usual["least squares"] - usual[name] for name in usual.columns[1:]]
chapter.claim(
    "every other loss beats least squares.", all(map(positive, gains))
)
for name in (quiet, learned):
    gains = [rows[name] - rows[fixed] for rows in regrets.values()]
    text = f"fixed noise beats {name.removeprefix('direct, ')} on both tasks."
    chapter.claim(text, all(map(positive, gains)))
gains = [floods[name] - floods[fixed] for name in RIVALS]
chapter.claim(
    "with floods, it also beats every rival.", all(map(positive, gains))
)
lead = floods["SPO+"] - floods[DEFAULTS]
chapter.claim(
    "there the defaults cannot be told from SPO+.",
    not (positive(lead) or positive(-lead)),
)
chapter.glue(
    gap=interval(gap, 1),
    squares=interval(above(usual, "SPO+")["least squares"], 0),
    flood_gain=interval(-above(floods, "SPO+")[fixed], 0),
    flood_pfyl=interval(above(floods, "SPO+")["PFYL"], 0),
)

# %% [markdown]
# **On the standard grid, direct loss matches the best rival and does not beat it.** At its defaults, its regret differs from that rival's by
# {glue:text}`gap` percent of it. What matters here is to train on the decision at all, for least squares has {glue:text}`squares` percent more regret
# than SPO+. Fixed noise does better than none, and also better than noise whose level is learned.
#
# **With floods, direct loss wins, if $\epsilon$ is tuned.** With fixed noise its regret is {glue:text}`flood_gain` percent below that of SPO+, while
# PFYL's is {glue:text}`flood_pfyl` percent above. PFYL imitates the path that is usually best, and cannot know that a rare flood is ruinous. The
# tuning chose a small $\epsilon$ here, which keeps the estimator close to the true gradient of the regret. The default is larger, and gives that
# advantage away. So if your model is likely to fit badly, try an $\epsilon$ several times nearer to zero than the one that `DirectLoss` reports.
#
# ## Other grids
#
# The rule for the default $\epsilon$ was itself chosen partly on this benchmark. So we also run other degrees and a larger town, with the settings
# chosen above.

# %% tags=["hide-input"]
grids["grid"] = grids.apply(
    "{0.side} × {0.side}, degree {0.degree}".format, axis=1
)
across = summary(grids, "regret", "grid", "method", 1)
table(across, "Regret in percent, with 95% intervals over ten seeds.")

# %% tags=["hide-input"]
gaps = {}
for name, rows in grids.groupby("grid", sort=False):
    rows = by_seed(rows, "regret", "method")
    gaps[name] = above(rows, rows[RIVALS].mean().idxmin())[DEFAULTS]
linear, _, steep, _ = gaps.values()
exact = by_seed(grids[grids.degree == 1], "regret", "method")
gains = [exact[name] - exact["least squares"] for name in exact.columns[1:]]
chapter.claim(
    "with linear costs, least squares is best.", all(map(positive, gains))
)
chapter.claim("at degree 6, the defaults are.", positive(-steep))
chapter.claim(
    "on no grid are they 5% behind.",
    all(positive(5 - one) for one in gaps.values()),
)
spo = {
    degree: above(by_seed(rows, "regret", "method"), "SPO+")[DEFAULTS]
    for degree, rows in grids[grids.degree <= 2].groupby("degree")
}
chapter.claim(
    "at degrees 1 and 2, SPO+ beats them.", all(map(positive, spo.values()))
)
square = by_seed(grids[grids.degree == 2], "regret", "method")
chapter.claim(
    "at degree 2, so does least squares.",
    positive(above(square, "least squares")[DEFAULTS]),
)
larger = above(by_seed(grids[grids.side == 10], "regret", "method"), "PFYL")
chapter.claim("in the larger town, PFYL does.", positive(larger[DEFAULTS]))
seconds = grids.groupby("method").cpu_seconds.mean()
chapter.glue(
    linear=interval(linear, 1),
    steep=interval(-steep, 1),
    spo_1=interval(spo[1], 1),
    spo_2=interval(spo[2], 1),
    larger=interval(larger[DEFAULTS], 1),
    our_seconds=seconds[DEFAULTS],
    spo_seconds=seconds["SPO+"],
    squares_seconds=seconds["least squares"],
)

# %% [markdown]
# Where the linear model is right, least squares is the best of all, since it learns from every road on every day. Direct loss then has
# {glue:text}`linear` percent more regret. **SPO+ also beats our defaults where the costs are nearly linear**: our regret is {glue:text}`spo_1` percent higher at degree 1, and {glue:text}`spo_2` percent at degree 2, where least squares is ahead of us too. **In the larger town PFYL beats them**, and ours is {glue:text}`larger` percent higher.
#
# The further the costs are from linear, the more it pays to train on the decision, and at degree 6 direct
# loss has {glue:text}`steep` percent less regret than the best rival. On average over these grids, a run takes {glue:text}`our_seconds:.2f` s of CPU time with direct loss, {glue:text}`spo_seconds:.2f` s with SPO+ and
# {glue:text}`squares_seconds:.2f` s with least squares. {doc}`speed` times a training step beside PyEPO's.
#
# ## Exercises
#
# 1. A road is closed for repairs after the model has been trained. Route every test day around road 0, without training again.
# 2. A navigation app offers three routes. What is the regret of the best of the model's three favourites, in hindsight?
# 3. Measure the costs in a unit a thousand times as large. Which of `by_hand` and `DirectLoss` still learns, and why?

# %% [markdown]
# **Solution 1.** A score of $-\infty$ forbids its road. Road 0 is one of the two ways out of the first crossing, so closing it is costly.

# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
scores = models["DirectLoss"](x_test)
closed = scores.index_fill(1, torch.tensor(0), -torch.inf)
print(f"road 0 is used on {town.argmax(closed)[:, 0].sum():.0f} days")
print(f"regret {regret(closed):.1f}% in place of {regret(scores):.1f}%")

# %% [markdown]
# **Solution 2.** This is the Oracle-3 cost. Much of the regret comes from near ties, which the random factors decide, so a few more routes remove much of it.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
found, _ = sl.k_best(scores, town, 3)
paid = (found * costs_test[:, None]).sum(2).amin(1).sum()
print(f"{100 * (paid / times[:, 2].sum() - 1):.1f}%")

# %% [markdown]
# **Solution 3.** Only `DirectLoss` does. With a fixed $\epsilon$, the tiny costs almost never change a path, and so the gradient is nearly always zero. The default $\epsilon$ grows to match them.

# %% Solution to exercise 3 tags=["hide-cell", "nbval-ignore-output"]
for name, loss in {"by hand": by_hand, "library": sl.DirectLoss(town)}.items():
    model = fit(lambda scores, costs, loss=loss: loss(scores, costs / 1000))
    print(f"{name}: regret {regret(model(x_test)):.1f}%")

# %% [markdown]
# **Try next.** Make the costs far from linear, and watch the worked example's least squares fall behind:
#
# ```bash
# python3 run.py reproduce decisions -p degree 8
# ```
