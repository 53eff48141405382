# %% [markdown]
# # Nearest neighbours
#
# Can a network learn an embedding for $k$-nearest-neighbour classification by minimising the
# loss of the hard choice of neighbours, with no relaxation?
#
# ## Neighbours as a structure
#
# In each step, 100 queries share 100 candidates. With an embedding $f$, candidate $j$ scores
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

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
seeds = 1
datasets = ["digits"]
folder = ""  # holds mnist/ and fashion-mnist/; if empty, they are downloaded
steps = [120]  # one for each data set
long_steps = [0]  # a longer run of one method on each data set, or 0 for none
long_seeds = [1]  # how many seeds each longer run gets
other_k = [3]
tuning_steps = 0  # 0 reuses the recorded tuning
bfloat16 = False

# %% tags=["hide-cell"]
from pathlib import Path

import pandas as pd
import torch

import spenlib as sl
from notebooks.support import neighbours, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.records import summary
from spenlib import plots
from spenlib.experiments.sweeps import grid

chapter = Chapter("knn", globals())

# %%
scores = torch.tensor([[-1.0, -2.0, -3.0, -9.0]], device=device, requires_grad=True)
wrong_label = torch.tensor([[0.0, 1.0, 0.0, 0.0]], device=device)
sl.direct_loss(scores, wrong_label / 2, sl.TopK(2), sigma=0.0, epsilon=-4.0).backward()
print(scores.grad.abs().tolist())

# %% [markdown]
# The gradient touches two candidates only: the wrong neighbour, and the right one that would replace it.
#
# ## The comparison
#
# Every method trains the same network of three convolutions and two dense layers, with the same augmentation,
# optimiser and number of steps. The noisy methods draw five samples. Each has one setting, $-\epsilon$ or $\tau$,
# chosen from 1, 4, 16 and 64 by short runs on Fashion-MNIST's validation split. A test image takes the majority label
# of its neighbours in the whole training set.
#
# This run uses scikit-learn's 8 × 8 digits, where one test image is a quarter of a percent:


# %% tags=["nbval-ignore-output", "hide-input"]
def source(data):
    return {"data": data, "folder": folder and str(Path(folder, data)), "bfloat16": bfloat16}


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
    chapter, "knn", neighbours.trial, trials, ["method"], ["scale"], value="accuracy", maximise=True
)
settings = []
for data, count, longer, repeats in zip(datasets, steps, long_steps, long_seeds, strict=True):
    shared = {"steps": count, "k": 5, **source(data)}
    settings += grid(**shared, method="pixels", seed=seed)
    for choice in tuned:
        settings += grid(**shared, **choice, seed=chapter.seeds)
        if choice["method"] == "direct, learned σ":
            settings += grid(**shared | {"k": other_k}, **choice, seed=seed)
        if choice["method"] == "direct, σ = 1" and longer:
            settings += grid(**shared | {"steps": longer}, **choice, seed=chapter.seeds[:repeats])
live = chapter.run("knn", neighbours.trial, settings)
summary(live, "accuracy", ["method", "k"], "data")

# %% mystnb={"figure": {"caption": "The five test images that raw pixels serve worst, with their neighbours by pixels and by the embedding learned with direct loss. A frame marks a wrong label."}, "image": {"alt": "Rows of small digits. Each query is followed by five pixel neighbours, many framed as wrong, and five learned neighbours, fewer of them framed."}} tags=["hide-input"]
choice = next(choice for choice in tuned if choice["method"] == "direct, learned σ")
model, (train, _, test) = neighbours.fit(
    **choice, **source(datasets[0]), steps=steps[0], seed=seed, device=device
)
found = torch.cat(
    [neighbours.nearest(embed, train[0], test[0], 5) for embed in (torch.nn.Flatten(), model)], 1
)
wrong = train[1][found] != test[1][:, None]
shown = wrong[:, :5].sum(1).topk(5).indices
titles = ["query"] + [f"{name} {rank}" for name in ("pixels", "learned") for rank in range(1, 6)]
images = torch.cat([test[0][shown], train[0][found[shown]][:, :, 0]], 1)
plots.image_rows(images, titles, torch.nn.functional.pad(wrong[shown], (1, 0)))

# %% [markdown]
# ## Recorded results on MNIST and Fashion-MNIST
#
# Test accuracy in percent, with 55,000 training, 5,000 validation and 10,000 test images. Rows with an interval have
# three seeds. An epoch is 275 steps.

# %% tags=["hide-input"]
recorded = chapter.recorded("knn")
longer = recorded.steps > recorded.groupby("data").steps.transform("min")
recorded["row"] = recorded.method + (", k = " + recorded.k.astype(str)).where(recorded.k != 5, "")
recorded.loc[longer, "row"] += ", long run"
table = summary(recorded, "accuracy", "row", "data").rename_axis(index=None)
table.loc["NeuralSort, published"] = "99.5", "93.5"
table

# %% tags=["hide-input"]
budget = recorded[recorded.method == "direct, σ = 1"].groupby(["data", "steps"], sort=False)
pd.DataFrame({"minutes on one core": (budget.cpu_seconds.mean() / 60).round(1)})

# %% tags=["hide-input"]
accuracy = live[live.k == 5].groupby("method").accuracy.mean()
chapter.claim(
    "direct loss with noise is above 98%.",
    accuracy[["direct, σ = 1", "direct, learned σ"]].min() > 98,
)
chapter.claim(
    "its neighbours are wrong less often than the pixels'.", wrong[:, 5:].sum() < wrong[:, :5].sum()
)
best = recorded[longer].groupby("data").accuracy.mean()
chapter.glue(mnist=best.get("mnist", float("nan")), fashion=best.get("fashion-mnist", float("nan")))

# %% [markdown]
# The long runs reach {glue:text}`mnist:.2f`% on MNIST, above NeuralSort's published figure, and
# {glue:text}`fashion:.2f`% on Fashion-MNIST, just below it. The published figures are for the best $k$
# after 200 epochs, with a different network from ours on MNIST and a ResNet-18 on Fashion-MNIST.
#
# At an equal, short budget, the methods are close on MNIST. On Fashion-MNIST noise is worth several
# points over $\sigma = 0$, and the noisy direct losses lead the relaxations. Most methods chose the
# largest setting offered, and the relaxations are usually trained for far longer, so this ranks how fast
# they learn and not where they end.
#
# **Try next.** Set `datasets` to `[fashion-mnist]` and `steps` to `[300]` to see clothes beside their neighbours.
