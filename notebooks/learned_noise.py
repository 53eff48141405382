# %% [markdown]
# # Does learning σ help?
#
# *This chapter needs a clone, where `python3 run.py reproduce learned_noise` runs it.*
#
# Noise smooths the loss, and also hides the scores. {cite:t}`indelman2021` propose learning the
# balance. Is a learned noise level $\sigma$ better than a fixed one?
#
# There is a reason to expect little. The predictor depends only on $\mu / \sigma$ {eq}`gumbelmax`, so a network
# can always get the effect of less noise by enlarging its scores. Learning $\sigma$ should matter most where
# that is slow or impossible.
#
# ## On the two published tasks
#
# Runs with the same seed share their data, initial weights and, until they part, their noise. The table
# gives the mean of the paired differences in percentage points, so a positive number favours the first
# of the pair.

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 2
steps = 300
tune = False  # False reuses the recorded tuning

# %%
import torch

import spenlib as sl
from spenlib.randomness import layer

# %% Set-up tags=["hide-cell"]
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from notebooks.support import figures, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.records import by_seed, interval, positive
from spenlib.datasets import load_digits
from spenlib.experiments.sweeps import grid
from spenlib.randomness import seeded

chapter = Chapter("learned_noise", globals())


# %% tags=["hide-input"]
def paired(rows, value, pairs, digits=2):
    wide = rows.pivot_table(value, ["task", "seed"], "method", sort=False)
    gains = pd.DataFrame(
        {f"{a}, over {b}": wide[a] - wide[b] for a, b in pairs}
    )
    return gains.groupby("task", sort=False).agg(
        lambda values: interval(values, digits)
    )


sorts, knn = chapter.recorded("sorting"), chapter.recorded("knn")
sorts = sorts[sorts.d <= 100].assign(
    task="sorting, " + sorts.protocol + ", mean over d", accuracy=sorts.sorted
)
knn = knn[
    (knn.k == 5) & (knn.steps == knn.groupby("data").steps.transform("min"))
]
knn = knn.assign(
    task="k-NN, " + knn.data, method=knn.method.str.removeprefix("direct, ")
)
pairs = [("learned σ", "σ = 1"), ("σ = 1", "σ = 0")]
table(
    paired(pd.concat([sorts, knn]), "accuracy", pairs),
    "Gains in test accuracy on the two published tasks, in percentage points.",
)

# %% [markdown]
# Learning $\sigma$ wins clearly under the authors' sorting protocol, where $\sigma = 1$ is too much
# noise. With our recipe it gains nothing. On nearest neighbours (k-NN) its small gains lie within their intervals, and tuning
# gave it a larger $|\epsilon|$ than the fixed variant, so they may not come from $\sigma$ at all.
#
# ## Where the scale is wrong
#
# A linear classifier on scikit-learn's digits cannot rescale its scores input by input, and changes their
# overall scale only slowly. Four versions of that task put the noise level under strain:
#
# ```{table} The four tasks.
# | Task | Scores |
# |---|---|
# | plain | as the layer gives them |
# | too large | multiplied by 100 |
# | too small | multiplied by 0.01 |
# | uneven | multiplied by a factor $r(x)$ from 0.01 to 100, different for each image |
# ```
#
# The σ network sees $\log r(x)$ and starts at $\sigma = 1$. It tries five learning rates on validation. The
# *tuned* fixed $\sigma$ tries five values, so the two get equal effort.


# %%
class Classifier(torch.nn.Module):
    def __init__(self, sigma, generator):
        super().__init__()
        self.linear = layer(torch.nn.Linear, 64, 10, generator=generator)
        self.direct = sl.DirectLoss(
            sl.Categorical(), sigma, epsilon=-12.0, samples=5
        )

    def loss(self, images, labels, factor, generator):
        costs = 1 - torch.nn.functional.one_hot(labels, 10)
        return self.direct(
            factor * self.linear(images),
            costs,
            factor.log(),
            generator=generator,
        )


# %% The code that tunes and trains the classifiers tags=["hide-input", "nbval-ignore-output"]
exponents = {
    "plain": (0, 0),
    "too large": (2, 2),
    "too small": (-2, -2),
    "uneven": (-2, 2),
}


def classify(task, method, knob, steps, seed, device):
    generator, (low, high) = seeded(seed), exponents[task]
    train, *held_out = (
        [images.flatten(1).to(device), labels.to(device)]
        for images, labels in load_digits()
    )
    factor = 10 ** (
        low + (high - low) * torch.rand(len(train[0]), 1, generator=generator)
    )
    learned = method == "learned σ"
    model = Classifier(sl.NoiseScale(1) if learned else knob, generator).to(
        device
    )
    groups = [
        {"params": model.linear.parameters()},
        {"params": model.direct.parameters(), "lr": knob},
    ]
    adam = torch.optim.Adam(groups[: 1 + learned], 0.03)
    sl.train(
        model,
        (*train, factor.to(device)),
        steps=steps,
        optimizers=[adam],
        clip=None,
        generator=generator,
        progress=False,
    )
    wrong = [
        100 * (model.linear(x).argmax(1) != y).double().mean().item()
        for x, y in held_out
    ]
    return {"validation": wrong[0], "accuracy": 100 - wrong[1]}


shared = {"task": list(exponents), "steps": steps}
trials = grid(
    **shared,
    method="tuned σ",
    knob=[0.01, 0.1, 1.0, 10.0, 100.0],
    seed=range(100, 105),
)
trials += grid(
    **shared,
    method="learned σ",
    knob=[1e-4, 1e-3, 0.01, 0.1, 1.0],
    seed=range(100, 105),
)
trials = trials if tune else []
tuned = tuning.tune(
    chapter, "learned_noise", classify, trials, ["task", "method"], ["knob"]
)

settings = grid(**shared, method="σ = 0", knob=0.0, seed=chapter.seeds)
settings += grid(**shared, method="σ = 1", knob=1.0, seed=chapter.seeds)
settings += [
    run
    for choice in tuned
    for run in grid(**choice, steps=steps, seed=chapter.seeds)
]
live = chapter.run("learned_noise", classify, settings)
recorded = chapter.recorded("learned_noise")

# %% mystnb={"figure": {"caption": "Test accuracy without noise. Large marks are the means of 20 recorded seeds with 95% intervals; small dots are this run."}, "image": {"alt": "Accuracy for four noise schemes on each of four tasks. A fixed noise of one is far below the rest where the scores are too small."}} tags=["hide-input"]
figure, panel = plt.subplots(figsize=(5.5, 4.2))
axes = {"x": "task", "y": "accuracy", "hue": "method", "ax": panel}
sns.pointplot(
    recorded,
    **axes,
    dodge=0.6,
    linestyle="none",
    markers=["o", "s", "^", "D"],
    errorbar=figures.interval95,
)
sns.stripplot(live, **axes, dodge=True, size=3, jitter=False, legend=False)
panel.set(ylabel="test accuracy (%)")
sns.move_legend(panel, "lower left", title=None)
plt.show()

# %% tags=["hide-input"]
table(
    paired(
        recorded,
        "accuracy",
        [("learned σ", other) for other in ("σ = 1", "tuned σ", "σ = 0")],
    ).rename(columns=lambda name: name.removeprefix("learned σ, ")),
    "The gain of a learned σ in test accuracy on the digits, in percentage points.",
)

# %% tags=["hide-input"]
chapter.agrees(
    live, "learned_noise", ["task", "method", "steps"], "accuracy", margin=1.5
)
runs = {
    task: by_seed(rows, "accuracy", "method")
    for task, rows in recorded.groupby("task")
}
plain, small = runs["plain"], runs["too small"]
chapter.claim(
    "learning σ helps scores that are too small.",
    positive(small["learned σ"] - small["σ = 1"]),
)
wins = [positive(one["learned σ"] - one["tuned σ"]) for one in runs.values()]
chapter.claim("it beats a tuned σ on no task.", not any(wins))
for other in ("tuned σ", "σ = 0"):
    chapter.claim(
        f"on plain scores and on those too small, it loses to {other}.",
        all(positive(one[other] - one["learned σ"]) for one in (plain, small)),
    )
chapter.glue(
    recovered=interval(small["learned σ"] - small["σ = 1"], 1),
    plain=interval(plain["tuned σ"] - plain["learned σ"], 1),
    small=interval(small["tuned σ"] - small["learned σ"], 1),
)

# %% [markdown]
# **Learning σ is better than far too much noise, but on two of the four tasks it is worse than a tuned constant, and worse than no noise at all.** When the scores start
# far too small, it gains {glue:text}`recovered` points on $\sigma = 1$. But it stays {glue:text}`small` points behind a tuned constant there, and {glue:text}`plain` points behind on the plain task.
# When the scores are too large or uneven, it cannot be told from the others, and the tuning itself chose $\sigma = 1$. So if you can afford a few runs, tune a constant.
#
# Where a learned $\sigma$ helps, it does so by shrinking. With a large negative $\epsilon$, the bias seen in {doc}`theory` leans that way too, so some of the gain may be due to the bias.
#
# ## Exercises
#
# 1. Check the argument at the top: with the same noise, multiplying the scores and $\sigma$ by one number changes no prediction.
# 2. Why does $\sigma = 1$ hurt the *too small* task? Give the right class of ten a lead of 0.05 in score, and find how often it wins at $\sigma = 1$ and at $\sigma = 0.01$.

# %% [markdown]
# **Solution 1.** An argmax does not change when all that it compares is multiplied by one positive number.

# %% Solution to exercise 1 tags=["hide-cell"]
scores = torch.randn(50, 4, 4, generator=seeded(seed))
first, second = (
    sl.sample_perturbed(a * scores, sl.Matching(), a, generator=seeded(seed))
    for a in (1.0, 4.0)
)
print(torch.equal(first, second))

# %% [markdown]
# **Solution 2.** The chances are the softmax of the scores over $\sigma$. At $\sigma = 1$ the choice is nearly blind, so training cannot tell a right score from a wrong one.

# %% Solution to exercise 2 tags=["hide-cell"]
lead = 0.05 * torch.eye(10)[0]
for sigma in (1.0, 0.01):
    print(f"σ = {sigma}: {(lead / sigma).softmax(0)[0]:.0%}")

# %% [markdown]
# **Try next.** Give the scores less time to find their scale:
#
# ```bash
# python3 run.py reproduce learned_noise -p steps 50
# ```
