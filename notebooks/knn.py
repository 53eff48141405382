# %% [markdown]
# # Learning nearest neighbours
#
# *This chapter needs a clone, where `python3 run.py reproduce knn` runs it.*
#
# A $k$-nearest-neighbour (k-NN) classifier gives an image the label of the $k$ training images most like it. It is only as good as its idea of likeness. Can a network learn that
# idea by minimising the loss of the hard choice of neighbours itself, with no smooth stand-in?
#
# ## Neighbours as a structure
#
# In each step, 100 queries share 100 candidates. A network $f$ maps each image to a vector, its *embedding*, and candidate $j$ scores
# $\mu_j = -\lVert f(q) - f(x_j) \rVert^2$ for query $q$. The structure is the set of the $k$ highest scores, and
# its loss is the share of them with the wrong label:
#
# $$
# \ell(y) = \frac1k \sum_j y_j\, [\text{label}_j \ne \text{label}_q].
# $$ (knn)
#
# That is linear in $y$, so the estimator {eq}`estimator` needs only two top-$k$ selections.
#
# The rivals make the selection smooth. **NeuralSort** {cite:p}`grover2019` replaces row $i$ of the matrix that sorts
# $n$ scores by a softmax over $j$ of
#
# $$
# \Bigl((n + 1 - 2i)\, \mu_j - \sum_l |\mu_j - \mu_l|\Bigr) \big/ \tau,
# $$ (neuralsort)
#
# and its stochastic form first adds Gumbel noise. **RelaxSubSample** {cite:p}`xie2019` takes $k$ softmaxes of noisy
# scores in turn, each of which lowers the score of what it took.

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
datasets = ["digits"]
folder = ""  # holds mnist/ and fashion-mnist/; if empty, they are downloaded
steps = [120]  # one for each data set
long_steps = [0]  # a longer run of one method on each data set, or 0 for none
best_steps = 0  # the long runs on Fashion-MNIST, or 0 for none
other_k = [3]
tuning_steps = 0  # 0 reuses the recorded tuning
bfloat16 = False

# %%
import torch
from torch import nn

import spenlib as sl

# %% Set-up tags=["hide-cell"]
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

from notebooks.support import neighbours, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.records import by_seed, interval, positive, summary
from spenlib import plots
from spenlib.experiments.sweeps import grid

chapter = Chapter("knn", globals())

# %%
scores = torch.tensor(
    [[-1.0, -2.0, -3.0, -9.0]], device=device, requires_grad=True
)
wrong_label = torch.tensor([[0.0, 1.0, 0.0, 0.0]], device=device)
sl.direct_loss(
    scores, wrong_label / 2, sl.TopK(2), sigma=0.0, epsilon=-4.0
).backward()
print(scores.grad.abs().tolist())

# %% [markdown]
# The gradient touches two candidates only: the wrong neighbour, and the right one that would replace it.
#
# ## The model
#
# Here is a whole model, for scikit-learn's 8 × 8 digits. The first half of each batch are the queries, and the second half their candidates.


# %% tags=["nbval-ignore-output"]
class Embedding(nn.Module):
    def __init__(self, k=5):
        super().__init__()
        self.k, self.direct = (
            k,
            sl.DirectLoss(sl.TopK(k), sigma=1.0, samples=5),
        )
        self.network = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 32)
        )

    def loss(self, images, labels, generator=None):
        queries, candidates = self.network(images).chunk(2)
        scores = -(queries[:, None] - candidates).square().sum(-1)
        wrong = labels[: len(queries), None] != labels[len(queries) :]
        return self.direct(scores, wrong / self.k, generator=generator)


@torch.no_grad()
def wrong_neighbours(embed, known, queries, k=5):
    distances = torch.cdist(embed(queries[0]), embed(known[0]))
    nearest = distances.topk(k, largest=False).indices
    return 100 * (known[1][nearest] != queries[1][:, None]).float().mean()


torch.manual_seed(seed)
known, _, unseen = (
    [part.to(device) for part in split] for split in sl.datasets.load_digits()
)
small = Embedding().to(device)
sl.train(small, known, steps=300, batch_size=200)
by_pixels = wrong_neighbours(nn.Flatten(), known, unseen)
learned = wrong_neighbours(small.network, known, unseen)
print(f"wrong neighbours: {by_pixels:.1f}% by pixels, {learned:.1f}% learned")

# %% [markdown]
# ## The comparison
#
# For the comparison, every method trains a deeper network of three convolutions and two dense layers, with the same augmentation,
# optimiser and number of steps. The noisy methods draw five samples. Each has one setting, $-\epsilon$ or $\tau$,
# chosen from 1, 4, 16 and 64 by short runs on Fashion-MNIST's validation split. A test image takes the majority label
# of its neighbours in the whole training set.
#
# This run uses the digits again. One test image is a quarter of a percent, and raw pixels already do well, so it shows that the code works and cannot rank the methods.


# %% tags=["nbval-ignore-output", "hide-input"]
def source(data):
    return {
        "data": data,
        "folder": folder and str(Path(folder, data)),
        "bfloat16": bfloat16,
    }


trials = grid(
    method=list(neighbours.METHODS[:-1]),
    scale=[1.0, 4.0, 16.0, 64.0],
    steps=tuning_steps,
    split="validation",
    seed=seed,
    **source(datasets[-1]),
)
trials = trials if tuning_steps else []
tuned = tuning.tune(
    chapter,
    "knn",
    neighbours.trial,
    trials,
    ["method"],
    ["scale"],
    value="accuracy",
    maximise=True,
)
settings = []
for data, count, longer in zip(datasets, steps, long_steps, strict=True):
    shared = {"steps": count, "k": 5, **source(data)}
    settings += grid(**shared, method="pixels", seed=seed)
    for choice in tuned:
        settings += grid(**shared, **choice, seed=chapter.seeds)
        if choice["method"] == "direct, learned σ":
            settings += grid(**shared | {"k": other_k}, **choice, seed=seed)
        if choice["method"] == "direct, σ = 1" and longer:
            settings += grid(
                **shared | {"steps": longer}, **choice, seed=chapter.seeds
            )
live = chapter.run("knn", neighbours.trial, settings)
for name in neighbours.LONG:
    neighbours.best_on_fashion(
        chapter, name, best_steps, **source("fashion-mnist")
    )
shortest = live[live.steps == live.groupby("data").steps.transform("min")]
table(
    summary(shortest, "accuracy", ["method", "k"], "data"),
    "Test accuracy in this run, in percent.",
)

# %% mystnb={"figure": {"caption": "The five test images that raw pixels serve worst, with their three nearest neighbours by pixels and by the embedding learned with direct loss. A frame marks a wrong label."}, "image": {"alt": "Rows of small digits. Each query is followed by three pixel neighbours, many framed as wrong, and three learned neighbours, fewer of them framed."}} tags=["hide-input"]
choice = next(
    choice for choice in tuned if choice["method"] == "direct, learned σ"
)
model, (train, _, test) = neighbours.fit(
    **choice, **source(datasets[0]), steps=steps[0], seed=seed, device=device
)
found = torch.cat(
    [
        neighbours.nearest(embed, train[0], test[0], 3)
        for embed in (torch.nn.Flatten(), model)
    ],
    1,
)
wrong = train[1][found] != test[1][:, None]
shown = wrong[:, :3].sum(1).topk(5).indices
titles = ["query"] + [
    f"{name}\n{rank}" for name in ("pixels", "learned") for rank in (1, 2, 3)
]
images = torch.cat([test[0][shown], train[0][found[shown]][:, :, 0]], 1)
plots.image_rows(images, titles, torch.nn.functional.pad(wrong[shown], (1, 0)))
plt.show()

# %% [markdown]
# ## Recorded results on MNIST and Fashion-MNIST
#
# Both sets have 55,000 training, 5,000 validation and 10,000 test images. Rows with an interval have three seeds, and the others one. Every method gets the same short budget of about a minute on one core.

# %% tags=["hide-input"]
recorded = chapter.recorded("knn")
longer = recorded.steps > recorded.groupby("data").steps.transform("min")
short = recorded[~longer]
table(
    summary(short, "accuracy", ["method", "k"], "data"),
    "Test accuracy at an equal budget, in percent.",
)

# %% tags=["hide-input"]
chapter.claim(
    "the small model has fewer wrong neighbours than pixels.",
    learned < by_pixels,
)
chapter.claim(
    "so has the deeper one.", wrong[:, 3:].sum() < wrong[:, :3].sum()
)
runs = {
    data: by_seed(rows, "accuracy", "method")
    for data, rows in short[short.k == 5].groupby("data")
}
for data, one in runs.items():
    beaten = [
        name
        for name in one
        if positive(one["direct, learned σ"] - one[name]) and name != "pixels"
    ]
    print(f"On {data}, learned σ beats: {'; '.join(beaten)}.")

# %% [markdown]
# On Fashion-MNIST, noise is worth about five points over $\sigma = 0$, and direct loss with a learned $\sigma$ leads all three relaxations. On MNIST the methods are close, and its lead over
# either form of NeuralSort is within the interval. On neither set can it be told from a fixed $\sigma = 1$. Most methods chose the largest setting offered, and the relaxations are usually trained for far longer, so this
# ranks how fast they learn and not where they end.
#
# ## Longer runs
#
# On MNIST we simply train the $\sigma = 1$ model for three times as long. On Fashion-MNIST we also choose $k$ (5 or 15) and $-\epsilon$ (16 or 128) by short runs on the validation split, and average the
# embeddings of each image and its mirror image. The idea of trying a larger $k$ came from the test scores above, so that set is not wholly new to this recipe.
#
# The best relaxation there, stochastic NeuralSort, gets the same recipe, the same steps and as many choices: $k$ of 5 or 15, and $\tau$ of 64 or 512.

# %% tags=["hide-input"]
ours = pd.concat([recorded[longer], chapter.recorded("knn_long")])
rival = chapter.recorded("knn_rival")
long = pd.concat([ours, rival]).groupby(["data", "method"], sort=False)
columns = {
    "k": long.k.first(),
    "steps": long.steps.first(),
    "accuracy (%)": long.accuracy.agg(interval, 2),
}
table(
    pd.DataFrame(columns), "Test accuracy after longer runs, on three seeds."
)

# %% The code that judges those intervals tags=["hide-cell"]
published = {"mnist": 99.5, "fashion-mnist": 93.5}
for data, rows in ours.groupby("data"):
    lead = rows.accuracy - published[data]
    side = (
        "above"
        if positive(lead)
        else "below"
        if positive(-lead)
        else "level with"
    )
    chapter.glue(**{data.split("-")[0]: f"{side} its {published[data]}%"})
both = pd.concat([chapter.recorded("knn_long"), rival])
both = by_seed(both, "accuracy", "method")
lead = both["direct, σ = 1"] - both["stochastic NeuralSort"]
chapter.glue(lead=interval(lead, 2))

# %% tags=["hide-input"]
chapter.claim(
    "in the long runs on Fashion-MNIST, direct loss beats NeuralSort.",
    positive(lead),
)

# %% [markdown]
# On Fashion-MNIST, direct loss leads the relaxation by {glue:text}`lead` points. Both chose the largest $k$ and scale that they were offered, so more tuning might help either.
#
# NeuralSort's authors also published figures. Judged by their intervals, our runs of direct loss are {glue:text}`mnist` on MNIST, and {glue:text}`fashion` on Fashion-MNIST. Those figures are for the best $k$ after 200 passes
# through the data, with another network on MNIST and a ResNet-18 on Fashion-MNIST. One pass is 275 of our steps.
#
# ## Exercises
#
# 1. In the first example, a wrong candidate scores $-2$ and the next right one $-3$. How large must $-\epsilon$ be before there is any gradient?
# 2. The small model was trained for five neighbours. Does it also beat the pixels for one, and for fifty?

# %% [markdown]
# **Solution 1.** The tilt lowers the wrong candidate by $|\epsilon|$ times its cost of 1/2, and must make up a lead of 1. So $-\epsilon$ must pass 2.

# %% Solution to exercise 1 tags=["hide-cell"]
for epsilon in (-1.9, -2.1):
    loss = sl.DirectLoss(sl.TopK(2), 0.0, epsilon, growth=1.0)
    loss(scores, wrong_label / 2)
    print(f"ε = {epsilon}: share changed {loss.changed}")

# %% [markdown]
# **Solution 2.** For one it only ties, and for fifty it wins by far. In training, five of 100 candidates are half of a class, so the model learns to gather whole classes.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
for k in (1, 50):
    shares = (
        wrong_neighbours(one, known, unseen, k)
        for one in (nn.Flatten(), small.network)
    )
    print("k = {}: {:.1f}% by pixels, {:.1f}% learned".format(k, *shares))

# %% [markdown]
# **Try next.** See which methods learn fastest:
#
# ```bash
# python3 run.py reproduce knn -p steps 20
# ```
