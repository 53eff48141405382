# %% [markdown]
# # The problem and its floors
#
# When an input has several right answers, what should a model return, and how well can any model do?
#
# ## The Oracle-K cost
#
# A model trained on squared error predicts the mean of the targets. If the targets form two
# clusters, the mean lies between them, where there are none. A *set-valued* predictor returns $K$
# answers instead, and is charged only for the best:
#
# $$
# \Delta_K(y_1, \dots, y_K;\ y^*) = \min_k \Delta(y_k, y^*).
# $$ (oracle)
#
# This is the **Oracle-K cost**: an oracle who knows the target $y^*$ picks from the set, as a person
# picks from a page of search results. Here $\Delta$ is squared Euclidean distance. Repeating an
# answer gains nothing, so the cost rewards variety without asking for it.
#
# ## The data
#
# {cite:t}`belanger2017` draw $x \sim N(0, I_5)$, and then a target in the plane from
#
# $$
# p(y \mid x) = \tfrac12 N(y;\ A_1 x + b_1,\ \sigma^2 I) + \tfrac12 N(y;\ A_2 x + b_2,\ \sigma^2 I).
# $$ (mixture)
#
# The paper does not give the constants; {doc}`../book/departures` says how ours were set. There are
# 2,000 training inputs with 25 targets each, and separate validation and test inputs.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
ks = [8]  # the sizes of set for which to compute floors

# %% tags=["hide-cell"]
import matplotlib.pyplot as plt
import torch

import spenlib as sl
from notebooks.support.chapter import Chapter
from notebooks.support.floors import for_test_inputs
from spenlib.datasets import ConditionalMixture
from spenlib.experiments.sweeps import grid

chapter = Chapter("problem", globals())

# %%
mixture = ConditionalMixture()
x, y = mixture.sample(2000, 25, generator=torch.Generator().manual_seed(seed))
x, y = x.to(device), y.to(device)
modes = mixture.means(x)

print(f"inside the unit square: {((y > 0) & (y < 1)).all(-1).float().mean():.1%}")
print(f"cost of the midpoint:   {sl.oracle_cost(modes.mean(1, keepdim=True), y):.3f}")
print(f"cost of the two modes:  {sl.oracle_cost(modes, y):.3f}")

# %% mystnb={"figure": {"caption": "The targets of four inputs. Where the clusters are apart, their mean, the best single answer, falls in the gap."}, "image": {"alt": "Four unit squares, each with two clusters of red points and a cross between the clusters."}} tags=["hide-input"]
figure, axes = plt.subplots(1, 4, figsize=(8, 2.6), sharex=True, sharey=True)
for index, panel in enumerate(axes):
    panel.scatter(*y[index].T.cpu(), s=10, c="red", label="targets")
    panel.scatter(*modes[index].T.cpu(), s=60, ec="black", fc="none", label="modes")
    panel.scatter(*modes[index].mean(0).cpu(), marker="x", c="C0", label="mean")
    panel.set(xlim=(0, 1), ylim=(0, 1), aspect=1, title=f"input {index + 1}")
    panel.set(xlabel="$y_1$", ylabel="$y_2$")
    panel.label_outer()
figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3)
plt.show()

# %% [markdown]
# ## Two floors
#
# **The best $K$ points.** For one input, minimising the expectation of {eq}`oracle` over
# $y_1, \dots, y_K$ is the $K$-means problem on $p(y \mid x)$. Lloyd's algorithm, restarted several
# times and scored on fresh samples, estimates the minimum. No predictor can do better than that.
#
# **The best $K$ independent draws.** The paper's predictor runs one random procedure $K$ times, so
# its answers are independent draws from some distribution $q$. The minimum exceeds $t$ only if
# every draw misses the ball $B_t(y^*)$ of squared radius $t$, which gives
#
# $$
# \mathbb{E}\, \Delta_K = \mathbb{E}_{y^*} \int_0^\infty \bigl(1 - q(B_t(y^*))\bigr)^K \, dt.
# $$ (independent)
#
# This is convex in $q$, so descent over distributions on a fine grid finds its global minimum. It is
# the higher floor, because independent draws sometimes land together and sometimes all miss a cluster.


# %% tags=["nbval-ignore-output"]
def both_floors(k, device):
    return for_test_inputs(k)


live = chapter.run("floors", both_floors, grid(k=ks))
live.set_index("k")[["best points", "independent draws"]].round(5)

# %% tags=["hide-input"]
chapter.agrees(live, "floors", ["k"], "best points", margin=2e-5)
chapter.agrees(live, "floors", ["k"], "independent draws", margin=5e-5)
floors = chapter.recorded("floors").set_index("k").loc[8]
chapter.glue(ratio=floors["independent draws"] / floors["best points"])

# %% [markdown]
# At $K = 8$, independence alone multiplies the cost by {glue:text}`ratio:.2f`. The next three
# chapters work above the higher floor; {doc}`reaching_the_floor` goes under it.
#
# **Try next.** Set `ks` to `[1, 2, 32]`. At $K = 1$ the floors meet. Why is the gap widest at $K = 2$?
