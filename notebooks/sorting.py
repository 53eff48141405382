# %% [markdown]
# # Sorting by matching
#
# *This chapter needs a clone, where `python3 run.py reproduce sorting` runs it.*
#
# Can a network learn to sort, when its only training signal passes through an exact matching solver?
#
# ## Sorting as a matching
#
# To sort $d$ numbers is to give each its own position. One small network looks at a single number $x_i$, and scores it for each position $j$: a small number should like the early ones. The numbers then
# compete for the positions. The prediction is the permutation matrix with the highest total score,
#
# $$
# y^* = \arg\max_{y} \sum_{i,j} \mu_j(x_i)\, y_{ij},
# $$ (matching)
#
# which an assignment solver finds in $O(d^3)$ time. The number of misplaced entries, or *Hamming distance*, is
# linear in $y$: an entry costs 0 if it is right and 1 if not. So the same solver gives the tilted prediction of {eq}`augmented`.

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
sizes = [10, 25]
large = 0  # one more size for our recipe with σ = 1 and 3 seeds, or 0 for none
steps = 400
tune = False  # False reuses the recorded tuning

# %% Set-up tags=["hide-cell"]
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from notebooks.support import figures, sorting, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.records import by_seed, interval, positive, summary
from spenlib.experiments.sweeps import grid

chapter = Chapter("sorting", globals())

# %% tags=["nbval-ignore-output"]
import torch
from torch import nn

import spenlib as sl

torch.manual_seed(seed)
network = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 6)).to(
    device
)
adam = torch.optim.Adam(network.parameters(), lr=0.1)
loss = sl.DirectLoss(sl.Matching(), sigma=1.0, epsilon=-12.0, samples=5)
for _ in range(100):
    x = torch.rand(10, 6, device=device)
    right = nn.functional.one_hot(x.argsort().argsort())  # (10, 6, 6)
    adam.zero_grad()
    loss(network(x[..., None]), 1.0 - right).backward()
    adam.step()

x = torch.tensor([[0.9, 0.1, 0.5, 0.7, 0.3, 0.6]], device=device)
result = (x @ sl.Matching().argmax(network(x[..., None]))[0])[0]
print(result)

# %% [markdown]
# ## The comparison
#
# The three direct variants meet **Gumbel-Sinkhorn**, the slides' baseline from {cite:t}`mena2018`, which replaces the argmax by a
# smooth map. It normalises the rows and the columns of $e^{(\mu + \gamma) / \tau}$ in turn, ten times, and
# trains on the squared error of the softly sorted numbers. All methods share the network, the data,
# Adam, batches of 10 sequences and 5 noise samples. All are tested with the hard matching and no noise.
#
# ```{table} The two protocols.
# | Part | The authors' protocol | Our recipe |
# |---|---|---|
# | Data | ten sequences from U(0, 1), drawn once | ten new sequences each step |
# | Direct cost | Hamming, weighted by $x_i^2$ | Hamming |
# | Noise at σ = 1 | Gumbel of variance 3 | standard Gumbel |
# | Learning rate | 0.1 | the best of three on validation at $d = 100$, with ties to 0.1; cosine schedule |
# | Stopping | 2,000 steps, or 50 with no better loss | 400 steps |
# | Precision at test | single | double |
# ```
#
# In both, $\epsilon$ starts at −12 and grows by 10% when it changes nothing, and a learned $\sigma$ is
# a softplus of a linear function of the sequence, trained by plain stochastic gradient descent at a rate of 0.0006.
#
# Gumbel-Sinkhorn has a temperature $\tau$. We show it at $\tau = 1$ under both protocols. In our recipe we also show it *tuned*: five temperatures from 0.3 to 30 are each tried with each
# learning rate, on validation at $d = 100$, so it gets five times the tuning of the direct methods.

# %% The code that tunes and trains every method tags=["hide-input", "nbval-ignore-output"]
methods = list(sorting.METHODS)
trials = grid(
    method=methods,
    protocol="ours",
    d=100,
    learning_rate=[0.1, 0.03, 0.3],
    steps=steps,
    split="validation",
    seed=[100, 101],
)
trials = trials if tune else []
tuned = tuning.tune(
    chapter,
    "sorting",
    sorting.trial,
    trials,
    ["method"],
    ["learning_rate"],
    value="positions_wrong",
)

settings = grid(
    protocol="authors", method=methods, d=sizes, seed=chapter.seeds
)
for choice in tuned:
    settings += grid(
        protocol="ours", **choice, d=sizes, steps=steps, seed=chapter.seeds
    )
    if large and choice["method"] == "σ = 1":
        settings += grid(
            protocol="ours",
            **choice,
            d=large,
            steps=steps,
            seed=chapter.seeds[:3],
        )
live = chapter.run("sorting", sorting.trial, settings)
names = {"Gumbel-Sinkhorn": "Sinkhorn, τ = 1"}
live, recorded = (
    pd.concat(
        [plain.replace(names), other.assign(method="Sinkhorn, tuned")],
        ignore_index=True,
    )
    for plain, other in [
        (live, sorting.tuned_sinkhorn(chapter, sizes, steps, tune)),
        (chapter.recorded("sorting"), chapter.recorded("sinkhorn")),
    ]
)

# %% tags=["hide-input"]
usual = recorded[recorded.d <= 100]
table(
    summary(usual, "sorted", ["protocol", "d"], "method", digits=0),
    "The percentage of 1,000 test sequences sorted with no error, recorded over ten seeds.",
)

# %% tags=["hide-input", "nbval-ignore-output"]
table(
    summary(live, "sorted", ["protocol", "d"], "method", digits=0),
    "The same percentage, in this run.",
)

# %% mystnb={"figure": {"caption": "Recorded results inside the training range, and on numbers from U(1, 2), which training never saw. Bands are 95% intervals over seeds."}, "image": {"alt": "Four panels of the percentage of sequences sorted against sequence length, for two protocols and two test ranges, with a line for each method."}} tags=["hide-input"]
figure, axes = plt.subplots(2, 2, figsize=(5.5, 6.2), sharex=True, sharey=True)
ranges = {"sorted": "U(0, 1)", "sorted_outside": "U(1, 2)"}
for row, (column, tested) in zip(axes, ranges.items(), strict=True):
    for panel, protocol in zip(row, sorting.PROTOCOLS, strict=True):
        sns.lineplot(
            usual[usual.protocol == protocol],
            x="d",
            y=column,
            hue="method",
            style="method",
            markers=True,
            errorbar=figures.interval95,
            err_kws={"alpha": 0.1},
            ax=panel,
        )
        panel.set(title=f"{protocol}, on {tested}", ylim=(-3, 103))
        panel.set(xlabel="length, d", ylabel="% sorted")
        panel.get_legend().remove()
handles = panel.get_legend_handles_labels()
figure.legend(*handles, loc="outside lower center", ncols=2)
plt.show()

# %% [markdown]
# A sequence counts as wrong after a single swap, so here are two gentler measures. Kendall's tau is the share of pairs in order, less the share out of order.

# %% tags=["hide-input"]
longest = usual[usual.d == usual.d.max()]
groups = longest.groupby(["protocol", "method"])
columns = {
    "positions wrong (%)": groups.positions_wrong.agg(interval, 2),
    "Kendall's tau": groups.kendall_tau.agg(interval, 4),
}
table(pd.DataFrame(columns), "How far from sorted the longest sequences end.")

# %% tags=["hide-input"]
shares = {
    name: by_seed(rows, "sorted", "method")
    for name, rows in longest.groupby("protocol")
}
lead = {
    name: one.rsub(one["learned σ"], axis=0) for name, one in shares.items()
}
chapter.claim(
    "under the authors' protocol, learned σ beats σ = 1.",
    positive(lead["authors"]["σ = 1"]),
)
chapter.claim(
    "its lead over σ = 0 is within the interval.",
    not positive(lead["authors"]["σ = 0"]),
)
chapter.claim(
    "in our recipe, it beats Sinkhorn at τ = 1.",
    positive(lead["ours"]["Sinkhorn, τ = 1"]),
)
chapter.claim(
    "its lead over the tuned one is within the interval.",
    not positive(lead["ours"]["Sinkhorn, tuned"]),
)
at_60 = usual[usual.d == 60].groupby("protocol")
outside = [by_seed(rows, "sorted_outside", "method") for _, rows in at_60]
chapter.claim(
    "outside the training range, σ = 1 beats σ = 0 at d = 60.",
    all(positive(one["σ = 1"] - one["σ = 0"]) for one in outside),
)
inside = by_seed(at_60.get_group("authors"), "sorted", "method")
largest = recorded[recorded.d == recorded.d.max()]
chapter.glue(
    over_one=interval(lead["authors"]["σ = 1"], 0),
    over_none=interval(lead["authors"]["σ = 0"], 0),
    sixty=interval(inside["learned σ"] - inside["σ = 0"], 0),
    hundred=interval(shares["ours"]["σ = 1"], 1),
    largest=interval(largest.sorted, 1),
    over_tuned=interval(lead["ours"]["Sinkhorn, tuned"], 0),
)

# %% [markdown]
# **Under the authors' protocol, learning σ beats a fixed σ = 1 on long sequences**, by {glue:text}`over_one` points at $d = 100$. That much noise drowns the small differences between neighbouring positions
# until early stopping ends the run, while a learned $\sigma$ shrinks out of the way. Its lead over no noise at all is {glue:text}`over_none` points there, which shows nothing. Of the six lengths, only $d = 60$ gives
# a lead beyond its interval, of {glue:text}`sixty` points.
#
# **The recipe matters more than the noise.** Ours differs from the authors' in six ways at once, so these runs do not say which of them counts. With it, all three direct variants are close. With $\sigma = 1$, the percentage sorted is {glue:text}`hundred` at $d = 100$ and, over three seeds,
# {glue:text}`largest` at $d = 200$. Noise still pays outside the training range, where the noiseless sorter fails at much shorter lengths. At $d = 100$ no method carries over reliably.
#
# **Gumbel-Sinkhorn's failure is mostly a matter of its temperature.** At $\tau = 1$ it falls far behind. Tuned, it is level with direct loss up to $d = 60$. At $d = 100$ the lead of the
# learned $\sigma$ is {glue:text}`over_tuned` points, which is within its interval. So we cannot say that direct loss is the better method here, only that it needed less tuning.
#
# ## What σ does in training

# %% mystnb={"figure": {"caption": "The learned σ, averaged over the batch, in this run."}, "image": {"alt": "Curves of the learned noise level against training step, which start at one and fall."}} tags=["hide-input"]
figure, panel = plt.subplots()
for color, d in enumerate(sizes[:3]):
    for protocol, style in [("authors", "--"), ("ours", "-")]:
        model = sorting.fit(
            "learned σ", protocol, d, steps=steps, seed=seed, device=device
        )
        panel.plot(
            model.sigmas, style, c=f"C{color}", label=f"{protocol}, d = {d}"
        )
panel.set(xlabel="training step", ylabel="σ", ylim=(0, None))
figure.legend(loc="outside lower center", ncols=2)
plt.show()

# %% tags=["hide-input"]
chapter.claim("the short example sorts its input.", (result.diff() > 0).all())
direct = live[(live.protocol == "ours") & live.method.str.contains("σ")]
keys = ["protocol", "method", "d", "steps"]
chapter.agrees(direct, "sorting", keys, "positions_wrong", margin=1)
chapter.claim(
    "the learned σ falls in training.", model.sigmas[-1] < model.sigmas[0]
)

# %% [markdown]
# Once the scores are mostly right, noise can only add errors, so the gradient for $\sigma$ lowers it. The bias of a
# large negative $\epsilon$ ({doc}`theory`) pushes the same way.
# {doc}`learned_noise` asks whether that helps.
#
# ## Exercises
#
# 1. Scores that sort perfectly need no network. Show that $\mu_j(x) = j\, x$ sorts any numbers, in any range.
# 2. The solver is doing real work. Let each number take its own favourite position under the small network above. How often is that a permutation?

# %% [markdown]
# **Solution 1.** Swapping two numbers that are out of order raises the total by the product of their gap in value and their gap in position. So the best matching has no such pair, and is sorted.

# %% Solution to exercise 1 tags=["hide-cell"]
numbers = 1000 * torch.randn(100, 30, dtype=torch.float64)
best = sl.Matching().argmax(numbers[..., None] * torch.arange(30))
print(torch.equal((numbers[:, None] @ best)[:, 0], numbers.sort().values))

# %% [markdown]
# **Solution 2.** Almost never. A number alone cannot know its rank. Only the competition for positions compares it with the others.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
favourites = network(torch.rand(1000, 6, 1, device=device)).argmax(-1)
distinct = (favourites.sort().values.diff() > 0).all(1)
print(f"{distinct.float().mean():.1%}")

# %% [markdown]
# **Try next.** See which method needs the fewest steps:
#
# ```bash
# python3 run.py reproduce sorting -p steps 50
# ```
