# %% [markdown]
# # Speed
#
# *This chapter needs a clone, where `python3 run.py reproduce speed` runs it.*
#
# How fast is the library beside the other ways to run these methods? Each ratio on this page is a peer's time divided by ours, so **above 1, spenlib is faster**.

# %% tags=["parameters"]
seed = 0
device = "cpu"

# %% tags=["hide-input"]
import json

import pandas as pd

from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.records import RECORDED, summary

chapter = Chapter("speed", globals())


def against(group, peer=None):
    """Return the rows of one peer or, by default, of each shape's fastest."""
    rows = chapter.recorded(f"speed_{group}").replace(
        ", 1 (target|sample)s", r", 1 \1", regex=True
    )
    if peer:
        return rows[rows.peer == peer]
    rows = rows[rows.peer != "Numba, SPO+"]  # That is another method.
    least = rows.groupby(["case", "interface"], sort=False).ratio.idxmin()
    return rows.loc[least]


def span(ratios):
    return f"{ratios.min():.1f} to {ratios.max():.1f}"


def ahead(ratios):
    return f"{(ratios > 1).sum()} of the {len(ratios)}"


def short(value):
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def beside(group, peer, work):
    rows = against(group, peer)
    rows["ratio"] = rows.apply(
        lambda row: "{} ({}–{})".format(
            *map(short, row[["ratio", "low", "high"]])
        ),
        axis=1,
    )
    first = rows.groupby("shape", sort=False).first()
    columns = {} if peer else {"peer": first.peer}
    columns["peer (ms)"] = first.peer_ms.map(short)
    for interface, part in rows.groupby("interface", sort=False):
        columns[interface] = part.set_index("shape").ratio
    name = f"PyEPO with {peer}" if group == "paths" else peer
    caption = f"{work}, beside {name or 'the fastest peer'}: the peer's time, "
    caption += "then that time over ours, with its range over five rounds."
    return table(pd.DataFrame(columns, first.index), caption)


def by_peer(group, work):
    rows = chapter.recorded(f"speed_{group}")
    spans = rows.groupby(["peer", "interface"], sort=False).ratio.agg(span)
    return table(
        spans.unstack(sort=False),
        f"{work}: our speed over each peer's, from the worst shape to the best.",
    )


headlines = {
    "End-to-end training": ("end_to_end", "JAX or PyTorch"),
    "Hamiltonian Monte Carlo": ("hmc", "BlackJAX or torchebm"),
    "Direct loss on matchings": ("matching", "SciPy or PyEPO"),
    "Direct loss on paths": ("paths", "PyEPO"),
    "Routes on 10,000 nodes": ("routes", "SciPy"),
    "A chain's log partition function": ("log_partition", "torch-struct"),
    "The search on Sudoku": ("search", "PyTorch"),
    "K best chains": ("k_best_chains", "torch-struct"),
    "K best matchings": ("k_best_matchings", "Murty"),
}
spans = {
    (work, peer, interface): rows.ratio.agg(["min", "max"])
    for work, (group, peer) in headlines.items()
    for interface, rows in against(group).groupby("interface", sort=False)
}
spans = (
    pd.DataFrame(spans)
    .T.map("{:.1f}".format)
    .set_axis(["worst shape", "best shape"], axis=1)
)
table(
    spans,
    "Our speed over that of the peer that is fastest at each shape.",
    "work",
    "peer",
    "called as",
)

# %% The machine and the versions tags=["hide-cell"]
provenance = json.loads((RECORDED / "speed_paths.json").read_bytes())
packages = "torch", "jax", "blackjax", "torchebm", "pyepo", "torch-struct"
chapter.glue(
    hardware=provenance["hardware"],
    versions=", ".join(
        f"{name} {provenance['versions'][name]}" for name in packages
    ),
)

# %% [markdown]
# All figures are for one processor: {glue:text}`hardware`. The versions are {glue:text}`versions`. **CUDA is untested**, and so are the CUDA graphs that `compile=True` uses there. *Eager* means
# without `compile=True`.

# %% [markdown]
# ## End-to-end training
#
# The first two rows are the workload of {doc}`table1`, with the
# hypernetwork and the Gaussian mixture (GMM) energy. The last three are shapes that were never profiled.
#
# *Plain JAX* compiles one update with `jax.jit`. *Tuned JAX* makes all its updates in one `lax.scan`. For the GMM it also has
# our slope in closed form, our layout with the batch as the last axis, and a `lax.scan` over the steps of descent. Those three made the hypernetwork slower, so there it goes without.

# %% tags=["hide-input"]
beside("end_to_end", None, "One update")

# %% tags=["hide-input"]
by_peer("end_to_end", "One update")

# %% The figures quoted below tags=["hide-cell"]
steps = against("end_to_end")
compiled = steps[steps.interface == "compiled"]
is_gmm = compiled["shape"].str.startswith("gmm")
chapter.glue(
    steps_ahead=ahead(compiled.ratio),
    steps_network=span(compiled.ratio[~is_gmm]),
    steps_gmm=span(compiled.ratio[is_gmm]),
)

# %% [markdown]
# A small step is hundreds of PyTorch calls of a few microseconds each, so without compiling it loses to JAX, which joins
# them into one. **Compiled, it is ahead of the fastest peer on {glue:text}`steps_ahead` shapes.** The ratio is
# {glue:text}`steps_network` with the hypernetwork, and {glue:text}`steps_gmm` with the GMM. A small GMM step does so little arithmetic that much of
# our time goes to the loop in Python and to allocating the graph's intermediate tensors. A scan pays for those once in a run, and we pay at every update.
#
# ## Hamiltonian Monte Carlo
#
# A call makes 35 moves of 5 steps, as stochastic maximum likelihood does at each update. The last three shapes were never profiled.
#
# *Plain BlackJAX* runs all the chains and all their moves in one `jax.jit`. *Tuned BlackJAX* takes the chains a few hundred at a time within that call.
# For the GMM it also has the slope in closed form and the chains as the last axis, which again made the hypernetwork slower.

# %% tags=["hide-input"]
beside("hmc", None, "One call")

# %% tags=["hide-input"]
by_peer("hmc", "One call")

# %% The figures quoted below tags=["hide-cell"]
calls = against("hmc").query("interface == 'compiled'")
few = calls.case.str.contains("small")
chapter.glue(
    calls_ahead=ahead(calls.ratio),
    calls_few=span(calls.ratio[few]),
    calls_many=span(calls.ratio[~few]),
)

# %% [markdown]
# **The compiled sampler is ahead of the fastest peer on {glue:text}`calls_ahead` shapes.** The ratio is {glue:text}`calls_few` with a few hundred chains, and
# {glue:text}`calls_many` with more. BlackJAX runs all the moves in one call. spenlib runs five to a call, and its checks, noise, adaptation and diagnostics cost
# about as much as a whole small call of BlackJAX on the GMM. With the hypernetwork, much of our time goes to small matrix products.
# torchebm takes two gradients for each leapfrog step where one is enough.
#
# The time that a move takes is only half of a sampler's cost. The other half is how many moves an independent draw takes. This table
# gives the effective draws for each 100 gradients along the worst axis, at our defaults, beside BlackJAX's No-U-Turn
# sampler (NUTS) with window adaptation. It leaves out the warm-up, and shows 95% intervals over three seeds.

# %% tags=["hide-input"]
mixing = chapter.recorded("speed_mixing")
mixing["rate"] = 100 * mixing.ess_per_gradient
table(
    summary(mixing, "rate", "target", "sampler", digits=1),
    "Effective draws for each 100 gradients.",
)

# %% [markdown]
# Draws are of no use if they are wrong, so `sample_hmc` warns by the published checks. *R-hat* compares the variance between
# chains with that within them. Long chains get the rank-normalised split R-hat, and many short ones
# the nested R-hat, which compares groups of chains. Both are computed as in ArviZ. A *divergence* is a trajectory whose total energy
# rises by more than 1,000, as in Stan. It shows a part of the density that is too narrow for the steps.
#
# A warning is worth reading only if healthy runs are quiet. The first table counts the false alarms on a Gaussian, a Gaussian with
# 100 axes, a Student t, and a Beta(0.5, 2) on a box, over three seeds.

# %% tags=["hide-input"]
alarms = chapter.recorded("speed_alarms")


def reported(rows, *keys):
    totals = rows.groupby([*keys], sort=False)[["failed", "inputs"]].sum()
    return totals.apply(lambda row: "{:,} of {:,}".format(*row), axis=1)


healthy = alarms.kind == "healthy"
table(
    reported(alarms[healthy], "call").to_frame("reported"),
    "Inputs with a healthy density that are reported as unreliable.",
)

# %% [markdown]
# The second table has harder densities. The banana of {doc}`figure1` and the non-centred form of the eight-schools model are
# curved, but can be sampled. The centred form and Neal's funnel both narrow without limit, and no chain crosses between the
# separate modes, so those three should be reported.

# %% tags=["hide-input"]
hard = alarms[~healthy]
counts = reported(hard, "target", "call").unstack(sort=False)
table(counts, "Runs on harder densities that are reported as unreliable.")

# %% [markdown]
# The checks have limits. With fewer than 150 draws of an input in all, only the warm-up can judge its chains, and only the default
# one does. They can miss a mode that holds fewer than one chain in a hundred. After a warm-up of a given length, with fewer than 200
# draws a chain, they can miss one that holds a single chain in sixteen.

# %% [markdown]
# ## Direct loss
#
# This is one loss on matchings and its gradient, with a given $\epsilon$, through `direct_loss` and through the module
# `DirectLoss`. The default $\epsilon$ costs one more solve.

# %% tags=["hide-input"]
beside("matching", "SciPy loop", "One loss")

# %% The figures quoted below tags=["hide-cell"]
matchings = chapter.recorded("speed_matching")
chapter.glue(pyepo=matchings[matchings.peer == "PyEPO"].ratio.min())

# %% [markdown]
# At the smallest size the solver is a fifth of our time, and the noise and autograd, which both sides pay for, are about half.
# Every shape is at least {glue:text}`pyepo:.1f` times as fast as PyEPO.
#
# Direct loss and NeuralSort are different algorithms, so for top-k sets the fair measure is a whole run. These train the
# network of {doc}`knn` on the digits for 200 steps and then test it, over three seeds.

# %% tags=["hide-input"]
runs = chapter.recorded("speed_top_k").melt(
    ["method"], ["seconds", "accuracy"]
)
runs["variable"] = runs.variable.replace(
    {"accuracy": "accuracy (%)", "seconds": "time (s)"}
)
table(
    summary(runs, "value", "method", "variable", digits=1),
    "A whole run on the digits.",
)

# %% [markdown]
# ## Shortest paths
#
# This is a whole training step of {doc}`decisions`: a linear model, `DirectLoss`, and Adam. PyEPO's implicit maximum likelihood
# estimator has the same gradient as ours with a given $\epsilon$. The first table gives it one of its own solvers, OR-Tools. The last two
# shapes were never profiled.

# %% tags=["hide-input"]
beside("paths", "OR-Tools", "One update")

# %% [markdown]
# That mostly compares a linear program with a recursion. So we also wrote PyEPO the fastest solver that we could, a recursion for
# square grids that Numba compiles. Here PyEPO draws its own noise, which is a sum of gamma variables.

# %% tags=["hide-input"]
beside("paths", "Numba", "One update")

# %% [markdown]
# That noise is slow to draw. With ours in its place, all that is left to gain is PyEPO's call of the solver for each item.

# %% tags=["hide-input"]
beside("paths", "Numba, our noise", "One update")

# %% The figures quoted below tags=["hide-cell"]
routes = chapter.recorded("speed_paths")
spo = routes[
    (routes.peer == "Numba, SPO+") & (routes.interface == "default ε")
].ratio
chapter.glue(spo_low=1 / spo.max(), spo_high=1 / spo.min())

# %% [markdown]
# **With the same noise and a compiled solver, PyEPO is level with us on large grids, and with one or two samples it beats our default.** On a large grid, drawing the noise takes
# about half of our step. With one sample, the model and Adam take much of it, and the default $\epsilon$ adds a third solve and some dozens of
# small operations. SPO+ needs one solve and no noise, so our default step takes {glue:text}`spo_low:.1f` to {glue:text}`spo_high:.0f` times as
# long as PyEPO's SPO+ with that solver.
#
# ## Routes on a map
#
# With cycles the solver is Dijkstra's algorithm. Each trip here has its own costs, on a map of 10,000 nodes with two-way roads: a square grid, or the triangles between random points, which was never profiled. The peer builds its sparse matrix
# once, calls SciPy for each trip, and reads the route back with compiled code. Our time includes `between` and the checks.

# %% tags=["hide-input"]
beside("routes", "SciPy loop", "One batch of routes")

# %% The figures quoted below tags=["hide-cell"]
maps = chapter.recorded("speed_routes").set_index(["peer", "case"]).peer_ms
chapter.glue(threaded=(maps["SciPy loop"] / maps["SciPy on threads"]).max())

# %% [markdown]
# Our search stops at the target, which SciPy's cannot, and a large batch is shared between threads. We gave the peer threads too, but SciPy holds Python's lock, so with them it is at best {glue:text}`threaded:.1f` times as fast as without.
# **We reach twice its speed only on random trips.** A trip between opposite corners cannot stop early. The K best routes come from SciPy's own version of Yen's algorithm.
#
# ## The log partition function
#
# This is `Chain.log_partition` and its gradient, the marginals, on sentences of different lengths. The last two shapes were never profiled.

# %% tags=["hide-input"]
beside("log_partition", "torch-struct", "The value and the marginals")

# %% [markdown]
# With $C$ classes, we pass a vector along the sentence, at $C^2$ terms a word. torch-struct multiplies matrices in pairs, at $C^3$ terms a word but in few rounds, which is made for a GPU. Where the matrices are small we do the same, so
# **with few classes and a small batch we are less than twice as fast.**
#
# ## The search over labels
#
# This is `search` on Sudoku, with the true rules as the weights. The peer takes the same steps in plain PyTorch. As it knows that the energy is quadratic, it gets its energies and its curvature for nothing.
#
# The *plain* peer spends much of each step on a dense product with the matrix of 729 × 729 weights. On one-hot labels that product is a sum of 81 rows. `PairwiseEnergy` adds only those, and so does the *tuned* peer.

# %% tags=["hide-input"]
by_peer("search", "One search")

# %% The figures quoted below tags=["hide-cell"]
searches = against("search").groupby("interface").ratio.agg(span)
chapter.glue(search_eager=searches.eager, search_compiled=searches.compiled)

# %% [markdown]
# **Beside the faster of the two, the search is {glue:text}`search_compiled` times as fast compiled, and {glue:text}`search_eager` times eager.**
#
# ## The K best
#
# On chains, `k_best` finds the best way on from every label once, and then lists detours from it. torch-struct multiplies matrices of K-best
# lists, which is made for a GPU and is slow on a CPU.

# %% tags=["hide-input"]
beside("k_best_chains", "torch-struct", "The K best chains")

# %% [markdown]
# On matchings both sides use Murty's method. The peer calls SciPy for each class of matchings. Ours keeps the prices of the last solution, so a
# class takes one augmenting path, and most classes are never searched.

# %% tags=["hide-input"]
beside("k_best_matchings", "Murty", "The K best matchings")

# %% [markdown]
# ## When compiling pays
#
# The ratios above leave out the first call. The next table does not: it gives the seconds from starting Python to a finished
# model of 2,000 updates. A *first* run has empty caches, and a *later* one finds what the first left on disk. JAX is the plain one.

# %% tags=["hide-input"]
cold = chapter.recorded("speed_cold").set_index(["work", "side"])
table(
    cold.round(1).set_axis(["first run (s)", "later run (s)"], axis=1),
    "From starting Python to a trained model.",
    "work",
    "run by",
)

# %% The figures quoted below tags=["hide-cell"]
each = steps.set_index(["case", "interface"]).our_ms / 1000
for key, work in {"mlp": "Table 1", "gmm": "Table 1, GMM"}.items():
    saved = each[work, "eager"] - each[work, "compiled"]
    even = (
        2000 + (cold.loc[work, "compiled"] - cold.loc[work, "eager"]) / saved
    )
    chapter.glue(
        **{
            f"{key}_{run}": round(even[f"{run}_s"], -3)
            for run in ("first", "later")
        }
    )

# %% [markdown]
# **For one model of this size, JAX finishes first and compiling does not pay.** With the hypernetwork it pays from about
# {glue:text}`mlp_first:,.0f` updates, or {glue:text}`mlp_later:,.0f` once the cache is filled. With the GMM energy the figures are
# {glue:text}`gmm_first:,.0f` and {glue:text}`gmm_later:,.0f`. Those updates may be spread over many models of one shape in one process,
# because the graph is compiled once. That is why the recorded sweeps of Table 1 use it.
#
# ## Where the speed comes from
#
# - **Closed forms.** The built-in energies do their work on $x$ once, and give their gradient in $y$ with no graph.
# - **Winners only.** With few targets, all $K$ starts descend with no graph, and only the winners are back-propagated.
# - **One graph.** `compile=True` records the loss, its gradient and Adam's update, and hands them to PyTorch's compiler together.
#   The noise is drawn outside, so a seed gives the same run.
# - **Warm matchings.** The assignment solver is compiled by Numba, and each solve starts from the prices of the last.
#
# The first two change no gradient, as a comparison with plain autograd shows:

# %%
import torch

import spenlib as sl

generator = torch.Generator().manual_seed(seed)
x, y = (
    torch.rand(32, size, generator=generator).to(device, torch.float64)
    for size in (5, 2)
)
energy = sl.HyperEnergy(5, 2, generator=generator).to(x)
starts = sl.LearnedStarts(8, 2, region=sl.Box(), generator=generator)
descent = sl.GradientDescent(step_size=0.05)
gradients = []
for given in (energy, lambda x, y: energy(x, y)):
    loss = sl.RandomizedSPEN(given, starts, descent).to(x).loss(x, y)
    gradients.append(torch.autograd.grad(loss, energy.hyper.weight)[0])

# %% tags=["hide-input"]
chapter.claim(
    "the fast path gives the gradient of plain autograd.",
    torch.allclose(*gradients),
)

# %% [markdown]
# Four routes in the code are unusual. Each was kept because some work took over 15% longer without it:

# %% tags=["hide-input"]
shortcuts = chapter.recorded("speed_shortcuts").set_index("shortcut")
table(
    shortcuts.round(2).set_axis(["work", "slowdown"], axis=1),
    "The time without each route, over the time with it.",
)

# %% [markdown]
# ## Threads
#
# On small tensors a second thread gains nothing, and when another program holds its core, every operation waits for it. So small
# work runs on one thread. These times are taken beside one busy process.

# %% tags=["hide-input"]
threads = chapter.recorded("speed_threads").set_index("work")
threads = threads.map("{:#.3g}".format).set_axis(
    ["default (s)", "one thread (s)", "ratio"], axis=1
)
table(threads, "Times beside one busy process.")

# %% [markdown]
# ## Growth
#
# The usual size is a batch of 512, $K = 8$, 10 steps and width 64, without compiling. The estimator is timed at its defaults on the two-link arm of
# {doc}`own_data`.

# %% tags=["hide-input"]
scaling = chapter.recorded("speed_scaling").set_index(["work", "size"])
columns = {
    "time (s)": scaling.seconds.map("{:.3g}".format),
    "memory (MB)": scaling.megabytes.map("{:.0f}".format, "ignore"),
}
table(pd.DataFrame(columns), "How time and memory grow.")

# %% [markdown]
# `SetRegressor` predicts a block of rows at a time, so its memory does not grow with the table. The radii need one more network than the predictions do.

# %% tags=["hide-input"]
million = chapter.recorded("speed_predict").set_index("work")
columns = {
    "time (s)": million.seconds.map("{:.1f}".format),
    "memory (MB)": million.megabytes.map("{:.0f}".format),
}
table(
    pd.DataFrame(columns),
    "A million rows at width 64. The memory excludes the input and output.",
    "method",
)

# %% [markdown]
# ## Method
#
# `python3 run.py bench` first checks that both sides of a case compute the same thing. It then alternates them in
# one process for five rounds, and records the median ratio of their times. Every side may use both cores, and chooses its own
# threads. Memory is the rise in the process's peak resident size during one call. The records in `book/results/` also hold each
# side's memory and first call.
#
# ```{table} What each benchmark compares.
# | Work | Peers | Agreement checked |
# |---|---|---|
# | A whole call of `train`, divided by its updates | The same model with its batch, starts, clipping and Adam in one `jax.jit`, plain and tuned; plain PyTorch with `autograd.grad`. With one target, all of them also back-propagate the winner alone | Loss and gradient, from the same starts |
# | A whole call of `sample_hmc` | BlackJAX under `jit`, `vmap` and `scan`, plain and tuned; torchebm. None pays for adaptation or diagnostics | The energy, BlackJAX's slope, and the mean energy at the chains' ends |
# | A direct-loss matching step | Vectorised PyTorch with a loop over SciPy; PyEPO's `implicitMLE` around SciPy | The gradient, under the same noise |
# | A training step on paths | PyEPO's `implicitMLE` around OR-Tools and around a Numba recursion; its `SPOPlus` | The gradient, wherever the noise is the same |
# | Routes on a map | A loop over SciPy's `dijkstra`, on one thread and on all | The routes |
# | The log partition function | torch-struct's `partition`, and autograd | The value and the marginals |
# | The search over labels | The same steps in PyTorch, plain and tuned | That each side solves the puzzles |
# | The K best | torch-struct's `topk`; Murty's method over SciPy, with fixed rows left out of each solve | The solutions and their scores |
# ```
#
# ## Exercises
#
# 1. Compiling costs a fixed time and then saves some at every update. From the tables, how long do 100,000 updates of the hypernetwork take each way, on a first run?
# 2. Ten times the work should take at most about ten times as long. Which rows of the table of growth grow fastest?

# %% [markdown]
# **Solution 1.** A first run already includes the imports, any compiling, and 2,000 updates. The other 98,000 each take the time of one update, so over a run of this length the fixed cost of compiling is small beside what it saves.

# %% Solution to exercise 1 tags=["hide-cell"]
for side in ("eager", "compiled"):
    total = cold.first_s["Table 1", side] + 98_000 * each["Table 1", side]
    print(f"{side}: {total:.0f} s")

# %% [markdown]
# **Solution 2.** Divide the time at each enlarged size by the usual time for the same work. A factor below ten means that the usual size still spends part of its time on the fixed cost of each call. A factor near ten means that the arithmetic sets the time.

# %% Solution to exercise 2 tags=["hide-cell"]
seconds = scaling.seconds.unstack("size").dropna(subset="usual")
growth = seconds.div(seconds.usual, axis=0).stack().dropna()
print(growth.nlargest(3).round(1).to_string())

# %% [markdown]
# **Try next.** Time one group on your own machine. The first run installs the peers.
#
# ```bash
# python3 run.py bench k_best_matchings
# ```
