# %% [markdown]
# # Speed
#
# How fast is the library beside the other ways to run these methods?
#
# ## Method
#
# `python3 run.py bench` first checks that both sides of a case compute the same thing. It then alternates them in
# one process on the same cores for seven rounds, and records the median ratio of their times. The first call, which
# includes any compilation, is timed apart. Memory is the rise in the process's peak resident size during one call.
#
# | Work | Peers | Agreement checked |
# |---|---|---|
# | A training step with Adam, one target an input | Plain PyTorch with `autograd.grad(create_graph=True)`; the same model under `jax.jit` | Loss and gradient, from the same starts |
# | 35 HMC trajectories of 5 steps | torchebm; BlackJAX under `jit`, `vmap` and `scan`. Neither pays for adaptation | The energy, and its mean at the chains' ends |
# | A direct-loss matching step | PyEPO's `implicitMLE` around SciPy; vectorised PyTorch with a loop over SciPy | The gradient, under the same noise |
# | A top-k loss and its gradient | NeuralSort, with the whole matrix as published, and with only the k rows that the loss needs | The loss, with no noise or temperature |
#
# The *small* and *large* shapes were profiled; the others were not. All figures are for a CPU: **CUDA is untested**.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"

# %% tags=["hide-input"]
import json

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch

import spenlib as sl
from notebooks.support.chapter import Chapter
from notebooks.support.records import RECORDED

chapter = Chapter("speed", globals())
titles = {"end_to_end": "training step", "hmc": "HMC", "matching": "matching", "top_k": "top-k"}
rows = pd.concat(
    [chapter.recorded(f"speed_{group}").assign(work=title) for group, title in titles.items()]
)
rows = rows[rows.interface == "default"]
provenance = json.loads((RECORDED / "speed_hmc.json").read_bytes())
print(provenance["hardware"])
print(
    *(
        f"{name} {provenance['versions'][name]}"
        for name in ("torch", "jax", "blackjax", "torchebm", "pyepo")
    ),
    sep=", ",
)

# %% [markdown]
# ## Beside the peers

# %% mystnb={"figure": {"caption": "The peer's time over ours. To the right of the line, spenlib is faster."}, "image": {"alt": "Four dot plots of speed ratios on logarithmic axes, one for each kind of work, with a row for each shape and a marker for each peer."}} tags=["hide-input"]
figure, axes = plt.subplots(2, 2, figsize=(8, 5.6))
for panel, (work, part) in zip(axes.flat, rows.groupby("work", sort=False), strict=True):
    sns.scatterplot(part, x="ratio", y="case", hue="peer", style="peer", s=50, ax=panel)
    panel.axvline(1, c="0.35", lw=1)
    panel.set(xscale="log", xlabel=f"{work}: times faster", ylabel="shape")
    panel.xaxis.set_major_formatter("{x:g}")
    panel.xaxis.set_minor_formatter("")
    low, high = panel.get_xlim()
    panel.set_xticks(
        [
            tick
            for tick in ((0.25, 0.5, 1, 2, 4, 10) if high < 30 else (1, 10, 100, 1000))
            if low <= tick <= high
        ]
    )
    panel.legend(
        loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, columnspacing=0.5, handletextpad=0
    )
plt.show()

# %% tags=["hide-input", "hide-output"]
columns = {
    "ratio": "ratio",
    "our_ms": "ours (ms)",
    "peer_ms": "peer (ms)",
    "our_mb": "ours (MB)",
    "peer_mb": "peer (MB)",
}
columns |= {"our_first_call_s": "our first call (s)", "peer_first_call_s": "peer's first call (s)"}
rows.set_index(["work", "shape", "peer"])[list(columns)].rename(columns=columns).round(2)

# %% [markdown]
# On large inputs spenlib is ahead of every peer, except that it only ties BlackJAX on one shape. **On
# small inputs JAX wins**, by up to a factor of six. A small case is hundreds or thousands of PyTorch
# calls of a few microseconds each, which JAX compiles into one, at the price of about a second on the
# first call. `torch.compile` of an HMC move did not close that gap, so the library does not use it.
#
# ## Where the speed comes from
#
# - **Closed forms.** The built-in energies do their work on $x$ once, and give their gradient in $y$ with no graph.
# - **Winners only.** All $K$ starts descend with no graph, and only the winner is back-propagated. In up to three
#   dimensions, its steps {eq}`curvature` are differentiated in one batched call.
# - **Warm matchings.** The assignment solver is compiled by Numba, and each solve starts from the prices of the last.
#
# The shortcuts change no gradient, as a comparison with plain autograd shows:

# %% tags=["hide-input"]
generator = torch.Generator().manual_seed(seed)
x, y = (torch.rand(32, size, generator=generator).to(device, torch.float64) for size in (5, 2))
energy = sl.HyperEnergy(5, 2, generator=generator).to(x)
starts = sl.LearnedStarts(8, 2, generator=generator)
gradients = []
for given in (energy, lambda x, y: energy(x, y)):
    loss = sl.RandomizedSPEN(given, starts).to(x).loss(x, y)
    gradients.append(torch.autograd.grad(loss, energy.hyper.weight)[0])
chapter.claim("the fast path gives the gradient of plain autograd.", torch.allclose(*gradients))

# %% [markdown]
# ## Growth and cold starts
#
# The usual size is a batch of 512, $K = 8$, 10 steps and width 64. The estimator is timed at its defaults on the arm of
# {doc}`own_data`, and its memory excludes the input and output. Numba compiles the matching solver once for each
# installation and precision. Memory grows linearly. Ten times the batch or the steps takes somewhat more than ten
# times as long, probably because the work no longer fits in the processor's cache.

# %% tags=["hide-input"]
scaling = chapter.recorded("speed_scaling").set_index(["work", "size"])
pd.DataFrame(
    {
        "seconds": scaling.seconds.map("{:.3g}".format),
        "MB": scaling.megabytes.map("{:.0f}".format, "ignore").fillna(""),
    }
)
