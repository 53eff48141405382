# %% [markdown]
# # Coordinated starts: reaching the floor
#
# *This chapter needs a clone, where `python3 run.py reproduce reaching_the_floor` runs it.*
#
# The paper's predictor sits on the floor for independent draws {eq}`independent`, at about twice the
# best possible cost. A better energy cannot help. Can better starts?
#
# ## Coordinated starts
#
# The floor assumes that the $K$ answers are independent. Nothing in the gradient {eq}`winner` does.
#
# - **Stratified starts** cut the square into $K$ cells of equal area and draw one start in each. The
#   energy can then give every cell its own destination. By default a start falls in the central half
#   of each side of its cell; *whole cells* lets it fall anywhere.
# - **Learned starts** are $K$ more parameters. The predictor is then deterministic.
#
# ## Other randomized predictors
#
# The paper names two more predictors that can be unrolled, and tests neither. **Langevin dynamics**
# shakes the descent, by adding noise $\xi_t \sim N(0, I)$ to each step,
#
# $$
# y \leftarrow y - \eta_t \nabla E_x(y) + \sqrt{2 \eta_t \tau_t}\, \xi_t,
# $$ (langevin)
#
# and **unrolled Hamiltonian Monte Carlo** runs the leapfrog steps {eq}`leapfrog` from momenta $N(0, \tau_t I)$, with no
# accept step. Both learn their temperatures $\tau_t$, and both get about ten gradient evaluations.
#
# The rival with no energy at all is a **network with $K$ heads**, trained on the same cost.
#
# ## Starts that never win
#
# A start that wins no target gets no gradient, and may stay useless. Two changes to the training
# cost prevent that. The *relaxed* cost gives a share $\rho$ to the mean of all $K$ costs. The
# *annealed* cost weights them by a softmax whose temperature $\tau$ falls to zero:
#
# $$
# \begin{aligned}
# \text{relaxed:}\ & (1 - \rho) \min_k \Delta_k + \frac{\rho}{K} \sum_k \Delta_k, \\
# \text{annealed:}\ & \sum_k \frac{e^{-\Delta_k / \tau}}{\sum_j e^{-\Delta_j / \tau}} \Delta_k.
# \end{aligned}
# $$ (relaxed)
#
# Here eight heads begin far outside the data, where one of them takes every target. The last row adds
# a diversity penalty, which pushes predictions apart but does not pull a lost one in.

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
predictors = ["descent"]  # also Langevin, leapfrog
ks = [8]
tune = False  # False reuses the recorded tuning

# %% Set-up tags=["hide-cell"]
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from notebooks.support import figures, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.records import by_seed, interval, positive, summary
from spenlib.experiments import clusters
from spenlib.experiments.sweeps import grid

chapter = Chapter("reaching_the_floor", globals())

# %% tags=["nbval-ignore-output"]
import torch

import spenlib as sl

aids = {
    "plain": lambda done: {},
    "relaxed": lambda done: {"relax": 0.2 * max(1 - 2 * done, 0)},
    "annealed": lambda done: {"temperature": 10 * 1e-8**done},
    "diverse": lambda done: {"diversity": 0.01, "bandwidth": 0.1},
}
generator, mixture = (
    torch.Generator().manual_seed(seed),
    sl.datasets.ConditionalMixture(),
)
x, y = (part.to(device) for part in mixture.sample(generator=generator))
x_test, y_test = (
    part.to(device) for part in mixture.sample(generator=generator)
)
alive = {}
for name, aid in aids.items():
    generator.manual_seed(seed)
    far = torch.linspace(2, 6, 8)[:, None].repeat(1, 2)
    options = {"centres": far, "region": sl.Box(0, 4), "generator": generator}
    model = sl.KHeads(5, 2, k=8, **options).to(device)
    sl.train(
        model,
        (x, y),
        steps=800,
        batch_size=32,
        loss_options=aid,
        generator=generator,
    )
    predictions = model(x_test)
    alive[name] = int((sl.win_shares(predictions, y_test) > 0.02).sum())
    cost = sl.oracle_cost(predictions, y_test)
    print(f"{name:>8}: {alive[name]} of the heads win, cost {cost:.4f}")

# %% [markdown]
# ## Results at K = 8
#
# Every row uses the hypernetwork or the K-head network, 2,000 updates, and the best on validation of
# the same two learning rates. The energy starts twice as steep as by default, to separate neighbouring
# cells, and so the steps start small. Rows with gradient descent or heads have ten seeds, and the others five.

# %% tags=["hide-input", "nbval-ignore-output"]
keys, knobs = ["method", "starts", "predictor"], ["learning_rate", "step_size"]
designs = grid(
    method="E2E",
    predictor=predictors,
    starts=["independent", "stratified", "learned"],
)
designs += grid(method="E2E", predictor="descent", starts="whole cells")
designs += grid(method="heads", predictor="descent", starts="learned")
trials = []
for design in designs:
    step_size = 0.1 if design["predictor"] == "leapfrog" else 0.01
    trials += grid(
        **design,
        learning_rate=[0.01, 0.03],
        step_size=step_size,
        sharpness=16.0,
        seed=100,
    )
tuned = tuning.tune(
    chapter,
    "floor",
    clusters.tuning_trial,
    trials if tune else [],
    keys,
    knobs,
)

settings = []
for choice in tuned:
    if choice["predictor"] in predictors:
        every_k = (
            choice["predictor"] == "descent"
            and choice["starts"] != "whole cells"
        )
        for k in ks if every_k else [8]:
            repeats = chapter.seeds[
                : 3
                if k != 8
                else None
                if choice["predictor"] == "descent"
                else 5
            ]
            settings += grid(**choice, sharpness=16.0, k=k, seed=repeats)
live = chapter.run("reaching_the_floor", clusters.trial, settings)
recorded = chapter.recorded("reaching_the_floor")
floors = chapter.recorded("floors").set_index("k")
for rows in (live, recorded):
    rows["design"] = (rows.predictor + ", " + rows.starts).where(
        rows.method == "E2E", "K heads"
    )
    rows["excess"] = 100 * (rows.cost / rows.k.map(floors["best points"]) - 1)
eight = recorded[recorded.k == 8].groupby("design", sort=False)
columns = {
    "recorded cost": eight.cost.agg(interval, 5),
    "above best points (%)": eight.excess.agg(interval, 1),
    "time (s)": eight.cpu_seconds.median().round(1),
}
table(
    pd.DataFrame(columns),
    "The recorded Oracle-8 cost, and the time to train on one core.",
    "predictor and starts",
)

# %% tags=["hide-input", "nbval-ignore-output"]
table(
    summary(
        live.assign(k="K = " + live.k.astype(str)), "cost", "design", "k", 5
    ),
    "The Oracle-K cost in this run.",
    "predictor and starts",
)

# %% mystnb={"figure": {"caption": "Cost against K, with gradient descent as the predictor. Bands are 95% intervals over 3 seeds, or 10 at K = 8."}, "image": {"alt": "Falling curves on logarithmic axes. Independent starts follow the dashed upper floor; learned starts follow the solid lower floor; stratified starts lie between; K heads follow the lower floor up to eight and then leave it."}} tags=["hide-input"]
figure, panel = plt.subplots(figsize=(5.5, 5.6))
curves = recorded[recorded.groupby("design").k.transform("nunique") > 1]
for name, style in [("best points", "-"), ("independent draws", "--")]:
    panel.plot(
        floors[name],
        c="black",
        ls=style,
        lw=1,
        zorder=5,
        label=f"floor: {name}",
    )
if len(curves):
    sns.lineplot(
        curves,
        x="k",
        y="cost",
        hue="design",
        style="design",
        markers=True,
        dashes=False,
        errorbar=figures.interval95,
        ax=panel,
    )
panel.set(
    xscale="log",
    yscale="log",
    xlabel="number of predictions, K",
    ylabel="Oracle-K cost",
)
panel.set_ylim(5e-4, 0.06)
panel.set_yticks(ticks := [0.001, 0.003, 0.01, 0.03], labels=ticks)
panel.minorticks_off()
panel.set_xticks(floors.index, labels=floors.index)
panel.get_legend().remove()
figure.legend(loc="outside lower center", ncols=2)
plt.show()

# %% tags=["hide-input"]
chapter.claim(
    "relaxing or annealing revives heads.",
    min(alive["relaxed"], alive["annealed"]) > alive["plain"],
)
chapter.agrees(live, "reaching_the_floor", [*keys, "k"], "cost", margin=3e-4)
costs = by_seed(recorded[recorded.k == 8], "cost", "design")
for starts in ("stratified", "learned"):
    margin = floors["independent draws"][8] - costs[f"descent, {starts}"]
    chapter.claim(
        f"{starts} starts pass the independent floor.", positive(margin)
    )
worse = costs["descent, whole cells"] - costs["descent, stratified"]
chapter.claim("whole cells cost more than their centres.", positive(worse))
excess = eight.excess.mean()
chapter.glue(
    learned=excess["descent, learned"],
    stratified=excess["descent, stratified"],
    heads=excess["K heads"],
)

# %% [markdown]
# Learned starts end {glue:text}`learned:.1f`% above the best eight points, and stratified starts
# {glue:text}`stratified:.1f`%: close to half the cost of the paper's method. Whole cells do worse,
# because a smooth energy cannot send two starts that nearly touch to different clusters. Stratified
# starts fall behind at large $K$, where more cells need ridges between them. The starts matter far more
# than the predictor.
#
# **At $K = 8$ the K-head network comes as close to the floor** ({glue:text}`heads:.1f`% above it), in a fraction of the
# time. At 16 and 32 it falls behind on all three seeds, by amounts that vary widely. But there it runs with the rate chosen for 8, and with none of the aids above. So we do not claim that this problem
# needs an energy. What an energy offers is a way to check and steer answers ({doc}`inverse`) and, with random starts, as many answers as are asked for.
#
# ## One answer from the set
#
# When a single answer is needed after all, minimum Bayes risk treats the set as a sample of the truth
# and picks the member $y_k$ with the least total cost $\sum_j \Delta(y_k, y_j)$ against the others.

# %% tags=["nbval-ignore-output"]
model = sl.KHeads(5, 2, 8, centres=y[:8, 0].cpu(), generator=generator).to(
    device
)
sl.train(model, (x, y), steps=500, generator=generator)
predictions = model(x_test)
chosen = sl.minimum_bayes_risk(predictions)
one, typical = (
    sl.oracle_cost(chosen[:, None], y_test),
    sl.oracle_cost(predictions, y_test, relax=1),
)
print(
    f"chosen by minimum Bayes risk: {one:.3f}; chosen at random: {typical:.3f}"
)

# %% tags=["hide-input"]
chapter.claim("minimum Bayes risk beats a random member.", one < typical)

# %% [markdown]
# ## Exercises
#
# 1. Independent starts waste most when all of them fall on one side. For $K = 2$ and $K = 8$, how often do independent starts, and stratified ones, all fall in the left half of the square?
# 2. Minimum Bayes risk must choose a member of the set. Under squared distance, which single answer would do better still?

# %% [markdown]
# **Solution 1.** Independent starts do so one time in $2^K$. Stratified starts never do, because half of their cells lie on the right.

# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
for kind in (sl.UniformStarts, sl.StratifiedStarts):
    for k in (2, 8):
        start = kind(k, 2)(torch.zeros(20_000, 1), generator=generator)
        share = (start[..., 0] < 0.5).all(1).float().mean()
        print(f"{kind.__name__}, K = {k}: {share:.1%}")

# %% [markdown]
# **Solution 2.** The mean of the set costs less. But it falls in the gap between the clusters, so it is an answer that seldom occurs.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
mean = sl.oracle_cost(predictions.mean(1, keepdim=True), y_test)
print(f"the mean costs {mean:.3f}, and the chosen member {one:.3f}")

# %% [markdown]
# **Try next.** With three starts, the cells are unequal in shape:
#
# ```bash
# python3 run.py reproduce reaching_the_floor -p ks 3
# ```
