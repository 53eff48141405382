# %% [markdown]
# # Sorting by matching
#
# Can a network learn to sort, when its only training signal passes through an exact matching solver?
#
# ## Sorting as a matching
#
# One small network ($1 \to 32 \to d$, with ReLU) scores each number $x_i$ for each position $j$. The
# prediction is the permutation matrix with the highest total score,
#
# $$
# y^* = \arg\max_{y} \sum_{i,j} \mu_j(x_i)\, y_{ij},
# $$ (matching)
#
# which an assignment solver finds in $O(d^3)$ time. The Hamming distance to the right permutation is
# linear in $y$, so the same solver gives the loss-augmented prediction of {eq}`estimator`.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
seeds = 1
sizes = [10, 25]
large = 0  # one more size for our recipe with σ = 1 and 3 seeds, or 0 for none
steps = 400
tune = False  # False reuses the recorded tuning

# %% tags=["hide-cell"]
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch

import spenlib as sl
from notebooks.support import figures, sorting, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.records import interval, summary
from spenlib.experiments.sweeps import grid
from spenlib.randomness import perceptron, seeded

chapter = Chapter("sorting", globals())

# %% tags=["nbval-ignore-output"]
generator = seeded(seed)
network = perceptron(1, 32, 6, activation=torch.nn.ReLU, generator=generator).to(device)
adam = torch.optim.Adam(network.parameters(), lr=0.1)
loss = sl.DirectLoss(sl.Matching(), sigma=1.0, epsilon=-12.0, samples=5)
for _ in range(100):
    x = torch.rand(10, 6, generator=generator).to(device)
    adam.zero_grad()
    loss(network(x[..., None]), 1 - sorting.ranks(x), generator=generator).backward()
    adam.step()

x = torch.tensor([[0.9, 0.1, 0.5, 0.7, 0.3, 0.6]], device=device)
result = (x @ sl.Matching().argmax(network(x[..., None]))[0])[0]
print(result)

# %% [markdown]
# ## The comparison
#
# The three direct variants meet **Gumbel-Sinkhorn**, the slides' baseline from Mena et al., which replaces the argmax by a
# smooth map. It normalises the rows and the columns of $e^{\mu + \gamma}$ in turn, ten times, and
# trains on the squared error of the softly sorted numbers. All methods share the network, the data,
# Adam, batches of 10 sequences and 5 noise samples. All are tested with the hard matching and no noise.
#
# | | The authors' protocol | Our recipe |
# |---|---|---|
# | Data | ten sequences from U(0, 1), drawn once | ten new sequences each step |
# | Direct cost | Hamming, weighted by $x_i^2$ | Hamming |
# | Noise at σ = 1 | Gumbel of variance 3 | standard Gumbel |
# | Learning rate | 0.1 | the best of three on validation at $d = 100$, with ties to 0.1; cosine schedule |
# | Stopping | 2,000 steps, or 50 with no better loss | 400 steps |
# | Precision at test | single | double |
#
# In both, $\epsilon$ starts at −12 and grows by 10% when it changes nothing, and a learned $\sigma$ is
# a softplus of a linear function of the sequence, trained by SGD at 0.0006.

# %% tags=["hide-input", "nbval-ignore-output"]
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

settings = grid(protocol="authors", method=methods, d=sizes, seed=chapter.seeds)
for choice in tuned:
    settings += grid(protocol="ours", **choice, d=sizes, steps=steps, seed=chapter.seeds)
    if large and choice["method"] == "σ = 1":
        settings += grid(protocol="ours", **choice, d=large, steps=steps, seed=chapter.seeds[:3])
live = chapter.run("sorting", sorting.trial, settings)
recorded = chapter.recorded("sorting")

# %% [markdown]
# The percentage of 1,000 test sequences sorted with no error, recorded over 10 seeds:

# %% tags=["hide-input"]
summary(recorded, "sorted", ["protocol", "d"], "method", digits=1)

# %% [markdown]
# The same, from this run:

# %% tags=["hide-input", "nbval-ignore-output"]
summary(live, "sorted", ["protocol", "d"], "method", digits=1)

# %% mystnb={"figure": {"caption": "Recorded results inside the training range, and on numbers from U(1, 2). Bands are 95% intervals over seeds."}, "image": {"alt": "Four panels of the percentage of sequences sorted against sequence length, for two protocols and two test ranges, with a line for each method."}} tags=["hide-input"]
figure, axes = plt.subplots(2, 2, figsize=(7.5, 5.2), sharex=True, sharey=True)
ranges = {"sorted": "U(0, 1)", "sorted_outside": "U(1, 2)"}
for row, (column, tested) in zip(axes, ranges.items(), strict=True):
    for panel, (protocol, title) in zip(
        row, [("authors", "authors' protocol"), ("ours", "our recipe")], strict=True
    ):
        rows = recorded[(recorded.protocol == protocol) & (recorded.d <= 100)]
        sns.lineplot(
            rows,
            x="d",
            y=column,
            hue="method",
            style="method",
            markers=True,
            errorbar=figures.interval95,
            err_kws={"alpha": 0.1},
            legend=panel is axes[0, 1],
            ax=panel,
        )
        panel.set(
            title=f"{title}, tested on {tested}",
            xlabel="sequence length, d",
            ylabel="% sorted",
            ylim=(-3, 103),
        )
plt.show()

# %% [markdown]
# A sequence counts as wrong after a single swap, so two gentler measures are given for $d = 100$: the
# percentage of positions wrong, and Kendall's $\tau$, the share of pairs in order less the share out of order.

# %% tags=["hide-input"]
longest = recorded[recorded.d == recorded.d[recorded.protocol == "authors"].max()]
groups = longest.groupby(["protocol", "method"], sort=False)
pd.DataFrame(
    {
        "% of positions wrong": groups.positions_wrong.agg(interval, 2),
        "Kendall's τ": groups.kendall_tau.agg(interval, 4),
    }
)

# %% [markdown]
# **Under the authors' protocol, learned σ is best**, and the gap opens at large $d$. There a fixed
# $\sigma = 1$ drowns the small differences between neighbouring positions before early stopping ends the
# run, while a learned $\sigma$ shrinks out of the way.
#
# **Fresh data and a schedule matter more than the noise.** With our recipe and $\sigma = 1$,
# {glue:text}`hundred:.1f`% of sequences are sorted at $d = 100$ and {glue:text}`largest:.1f`% at $d =
# 200$, and all three direct variants are close. Noise still pays outside the training range, where the
# noiseless sorter and Gumbel-Sinkhorn fail at much shorter lengths. At $d = 100$ no method carries over
# reliably.
#
# Gumbel-Sinkhorn varies widely with the seed and the learning rate. The one rate chosen at $d = 100$ is
# not its best at shorter lengths, and its temperature is not tuned, so read its column as a rough guide.
#
# ## What σ does in training

# %% mystnb={"figure": {"caption": "The learned σ, averaged over the batch, in this run."}, "image": {"alt": "Curves of the learned noise level against training step, which start at one and fall."}} tags=["hide-input"]
figure, panel = plt.subplots()
for color, d in enumerate(sizes[:3]):
    for protocol, style in [("authors", "--"), ("ours", "-")]:
        model = sorting.fit("learned σ", protocol, d, steps=steps, seed=seed, device=device)
        panel.plot(model.sigmas, style, c=f"C{color}", label=f"{protocol}, d = {d}")
panel.set(xlabel="training step", ylabel="σ", ylim=(0, None))
panel.legend()
plt.show()

# %% tags=["hide-input"]
chapter.claim("the short example sorts its input.", (result.diff() > 0).all())
chapter.agrees(
    live[(live.protocol == "ours") & (live.method != "Gumbel-Sinkhorn")],
    "sorting",
    ["protocol", "method", "d"],
    "positions_wrong",
    margin=1,
)
chapter.claim("the learned σ falls in training.", model.sigmas[-1] < model.sigmas[0])
best = (
    recorded[(recorded.protocol == "ours") & (recorded.method == "σ = 1")]
    .groupby("d")
    .sorted.mean()
)
chapter.glue(hundred=best.get(100, float("nan")), largest=best.iloc[-1])

# %% [markdown]
# Once the scores are mostly right, noise can only add errors, so the gradient for $\sigma$ lowers it. The bias of a
# large negative $\epsilon$ ({doc}`theory`) pushes the same way.
# {doc}`learned_noise` asks whether that helps.
#
# **Try next.** Set `steps` to 50. Which method needs the fewest?
