# %% [markdown]
# # The Oracle-K cost and its floors
#
# *This chapter needs a clone, where `python3 run.py reproduce problem` runs it.*
#
# When an input has several right answers, what should a model return, and how well can any model do?
#
# ## Why one answer fails
#
# A model trained on squared error learns to predict the mean of the targets. If the targets form two clusters,
# the mean lies between them, where there are none. {cite:t}`belanger2017` study the simplest such case. They draw an
# input $x$ of five standard normal numbers, toss a coin $i$ to choose one of two clusters, and then draw a target in the plane:
#
# $$
# p(y \mid x) = \tfrac12 \sum_{i=1}^2 N(y;\ A_i x + b_i,\ \sigma^2 I).
# $$ (mixture)
#
# So the input moves the centres of the clusters, which we call the *modes*, and $\sigma$ is their width. The paper does not give
# these constants, and {doc}`../book/departures` says how ours were set. There are 2,000 training inputs with 25 targets each.

# %% tags=["parameters"]
seed = 0
device = "cpu"
ks = [8]  # the sizes of set for which to compute floors

# %% Set-up tags=["hide-cell"]
import matplotlib.pyplot as plt

from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.floors import (
    best_draws,
    best_points,
    centred_targets,
    for_test_inputs,
)
from spenlib.experiments.sweeps import grid
from spenlib.sliders import Sliders

chapter = Chapter("problem", globals())

# %%
import torch

import spenlib as sl

generator = torch.Generator().manual_seed(seed)
mixture = sl.datasets.ConditionalMixture()
x, y = mixture.sample(2000, 25, generator=generator)
x, y = x.to(device), y.to(device)  # (2000, 5) and (2000, 25, 2)
modes = mixture.means(x)  # (2000, 2, 2)

# %% mystnb={"figure": {"caption": "The targets of two inputs. Where the clusters are apart, their mean, which is the best single answer, falls in the gap."}, "image": {"alt": "Two unit squares with red points. In the first, two clusters overlap. In the second they are apart, with a cross between them."}} tags=["hide-input"]
figure, axes = plt.subplots(1, 2, figsize=(5.5, 3.4), sharex=True, sharey=True)
gaps = modes[:3].diff(dim=1).norm(dim=-1)
shown = {"close modes": gaps.argmin(), "distant modes": gaps.argmax()}
for panel, (title, index) in zip(axes, shown.items(), strict=True):
    panel.scatter(*y[index].T.cpu(), s=12, c="red", label="targets")
    panel.scatter(
        *modes[index].T.cpu(), s=60, ec="k", fc="none", label="modes"
    )
    panel.scatter(*modes[index].mean(0).cpu(), s=70, marker="x", label="mean")
    panel.set(xlim=(0, 1), ylim=(0, 1), aspect=1, title=title)
    panel.set(
        xlabel="$y_1$", ylabel="$y_2$", xticks=[0, 0.5, 1], yticks=[0, 0.5, 1]
    )
    panel.label_outer()
handles = panel.get_legend_handles_labels()
figure.legend(*handles, loc="outside lower center", ncols=3)
plt.show()

# %% [markdown]
# ## The Oracle-K cost
#
# A page of search results is useful if any one of them is what you wanted. In the same spirit, let a model return $K$
# answers, and charge it only for the one nearest to the target $y^*$:
#
# $$
# \Delta_K = \min_{k = 1, \dots, K} \Delta(y_k, y^*).
# $$ (oracle)
#
# This is the **Oracle-K cost**, so called because an oracle who knows the target picks from the set. Here $\Delta$ is the
# squared distance. Repeating an answer gains nothing, so the cost rewards variety without asking for it.
#
# In code we make a table of the distance from every target to every answer, and take the least of each row. Throughout the
# book, `B` is the size of a batch, `K` the number of answers, `M` the number of targets for an input and `D` the size of each.


# %%
def oracle_cost(answers, targets):  # (B, K, D) and (B, M, D)
    gaps = targets[:, :, None] - answers[:, None]  # (B, M, K, D)
    return gaps.square().sum(-1).amin(-1).mean()


midpoint = modes.mean(1, keepdim=True)
print(f"cost of the midpoint:  {oracle_cost(midpoint, y):.3f}")
print(f"cost of the two modes: {oracle_cost(modes, y):.3f}")

# %% [markdown]
# The library's `oracle_cost` does the same, and also takes other costs and some aids to training.

# %%
torch.testing.assert_close(sl.oracle_cost(modes, y), oracle_cost(modes, y))

# %% [markdown]
# ## Two floors
#
# A cost of 0.005 means little until we know how low a cost can go. There are two natural limits, and the
# slider shows both for an input whose modes are a typical distance apart.
#
# **The best $K$ points.** Each answer serves the targets that are nearest to it, and under squared distance it serves
# them best from their mean. That is the $K$-means problem. We solve it on many samples, with several restarts, and score
# the result on fresh ones. Up to the error of that search, no predictor can do better.
#
# **The best $K$ independent draws.** The paper's predictor runs one random procedure $K$ times, so no answer knows where
# the others are. They sometimes land together, and sometimes all miss a cluster. This floor is their mean cost, when they come from the best possible distribution.

# %% tags=["hide-input", "nbval-ignore-output"]
gap = float(modes.diff(dim=1).norm(dim=-1).median())
cloud, counts = (
    centred_targets(gap, mixture.sigma, 1024, 0),
    [1, 2, 4, 8, 16, 32],
)
best = {k: best_points(gap, mixture.sigma, k) for k in counts}
drawn = {k: best_draws(gap, mixture.sigma, k) for k in counts}


def draw(k):
    _, cells, chances = drawn[k]
    picks = torch.multinomial(chances, k, True, generator=generator)
    cost = oracle_cost(cells[None, picks], cloud[None])
    sets = {
        "best points": best[k][1],
        f"these draws: {cost:.4f}": cells[picks],
    }
    _, axes = plt.subplot_mosaic(
        [list(sets), ["floors"] * 2], figsize=(5.5, 5), height_ratios=[2, 3]
    )
    for name, points in sets.items():
        owner = torch.cdist(cloud, points).argmin(1)
        axes[name].scatter(*cloud.T, s=4, c=[f"C{at % 10}" for at in owner])
        axes[name].scatter(*points.T, s=45, c="white", ec="black")
        axes[name].set(title=name, aspect=1, xticks=[], yticks=[])
        axes[name].set(xlim=(-0.36, 0.36), ylim=(-0.22, 0.22))
        axes[name].spines[:].set_visible(True)
    panel = axes["floors"]
    for name, found, style in [
        ("independent draws", drawn, "--"),
        ("best points", best, "-"),
    ]:
        floor = [found[count][0] for count in counts]
        label = f"{name}: {found[k][0]:.4f}"
        panel.loglog(counts, floor, style, c="0.35", label=label)
        panel.plot(k, found[k][0], "o", c="C0")
    panel.plot(k, cost, "x", c="C3", ms=9, mew=2, label="these draws")
    panel.set(xlabel="K", ylabel="Oracle-K cost", ylim=(4e-4, 0.6))
    panel.set_xticks(counts, labels=counts)
    panel.set_yticks(ticks := [0.001, 0.01, 0.1], labels=ticks)
    panel.minorticks_off()
    panel.legend(loc="upper right", labelspacing=0.2, borderaxespad=0)


Sliders(
    draw,
    {"K": counts},
    "Raise K, and watch the white answers share out the targets, which take "
    "the colour of their nearest answer. The best points tile both clusters. "
    "The draws come from the best distribution for that K, and still crowd "
    "some parts and leave others bare. The curves are the two floors. One set "
    "of draws may cost more or less than its floor, which is their mean.",
    "Two copies of two clusters, coloured by their nearest white answer, "
    "above two falling curves of cost against K.",
)

# %% [markdown]
# To compute the second floor, say that the draws come from a distribution $q$. The mean of a positive quantity is the integral of
# the chance that it exceeds $t$. The least cost exceeds $t$ only if every draw misses the ball $B_t$ of squared radius $t$ around the
# target, and one draw misses with chance $1 - q(B_t)$. Independent chances multiply, so
#
# $$
# \mathbb{E}\, \Delta_K = \mathbb{E}_{y^*} \int_0^\infty \bigl(1 - q(B_t)\bigr)^K \, dt.
# $$ (independent)
#
# This is convex in $q$, so descent over the distributions on a fine grid finds its global minimum.

# %% tags=["hide-input", "nbval-ignore-output"]
live = chapter.run("floors", for_test_inputs, grid(k=ks))
names = ["best points", "independent draws"]
table(
    live.set_index("k")[names].map("{:.5f}".format),
    "The two floors of the Oracle-K cost, in squared distance.",
    "K",
)

# %% tags=["hide-input"]
chapter.agrees(live, "floors", ["k"], "best points", margin=2e-5)
chapter.agrees(live, "floors", ["k"], "independent draws", margin=5e-5)
floors = chapter.recorded("floors").set_index("k").loc[8]
chapter.glue(ratio=floors["independent draws"] / floors["best points"])

# %% [markdown]
# At $K = 8$, independence alone multiplies the cost by {glue:text}`ratio:.2f`. The next three chapters work above the
# higher floor, and {doc}`reaching_the_floor` goes under it.
#
# ## Exercises
#
# 1. Predict the cost of the two modes from $\sigma$ alone. Why is the measured cost a little lower?
# 2. Draw two answers independently from the data's own distribution. How often do both fall in one cluster, and what does
#    that do to the cost?

# %% [markdown]
# **Solution 1.** A target's variance about its own mode is $\sigma^2$ along each of two axes, so the cost should be $2\sigma^2$. Now and then the other mode is nearer, and the oracle takes it.

# %% Solution to exercise 1 tags=["hide-cell"]
print(f"{2 * mixture.sigma**2:.4f} against {oracle_cost(modes, y):.4f}")

# %% [markdown]
# **Solution 2.** Half the time. Then half the targets are served from the other cluster, so a quarter of all targets pay about the whole squared gap between the modes.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
pair = mixture.targets(x, 2, generator=generator)
sides = torch.cdist(pair, modes).argmin(-1)
same = sides[:, 0] == sides[:, 1]
print(f"{same.float().mean():.0%} of pairs share a cluster")
print(f"they cost {oracle_cost(pair[same], y[same]):.3f}")
print(f"the others cost {oracle_cost(pair[~same], y[~same]):.3f}")

# %% [markdown]
# **Try next.** See the floors meet at $K = 1$, and part widely at $K = 2$:
#
# ```bash
# python3 run.py reproduce problem -p ks 1,2
# ```
