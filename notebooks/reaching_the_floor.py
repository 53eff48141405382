# %% [markdown]
# # Reaching the floor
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
# adds noise $\xi_t \sim N(0, I)$ to each step,
#
# $$
# y^{t} = y^{t-1} - \eta_t \nabla E_x(y^{t-1}) + \sqrt{2 \eta_t \tau_t}\, \xi_t,
# $$ (langevin)
#
# and **unrolled HMC** runs the leapfrog steps {eq}`leapfrog` from momenta $N(0, \tau_t I)$, with no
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
# (1 - \rho) \min_k \Delta_k + \frac{\rho}{K} \sum_k \Delta_k,
# \qquad
# \sum_k \frac{e^{-\Delta_k / \tau}}{\sum_j e^{-\Delta_j / \tau}} \Delta_k.
# $$ (relaxed)
#
# Here eight heads begin far outside the data, where one of them takes every target. The last row adds
# a diversity penalty, which pushes predictions apart but does not pull a lost one in.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
seeds = 1
predictors = ["descent"]  # also Langevin, leapfrog
ks = [8]
tune = False  # False reuses the recorded tuning

# %% tags=["hide-cell"]
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch

import spenlib as sl
from notebooks.support import figures, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.records import interval
from spenlib.experiments import clusters
from spenlib.experiments.sweeps import grid
from spenlib.randomness import seeded

chapter = Chapter("reaching_the_floor", globals())

# %% tags=["nbval-ignore-output"]
aids = {
    "plain": lambda done: {},
    "relaxed": lambda done: {"relax": 0.2 * max(1 - 2 * done, 0)},
    "annealed": lambda done: {"temperature": 10 * 1e-8**done},
    "diverse": lambda done: {"diversity": 0.01, "bandwidth": 0.1},
}
x, y = (part.to(device) for part in clusters.MIXTURE.sample(generator=seeded(seed)))
x_test, y_test = clusters.held_out("test", device)
alive = {}
for name, aid in aids.items():
    generator = seeded(seed)
    far = torch.linspace(2, 6, 8)[:, None].repeat(1, 2)
    model = sl.KHeads(5, 2, k=8, centres=far, generator=generator).to(device)
    sl.train(model, (x, y), steps=800, batch_size=32, loss_options=aid, generator=generator)
    predictions = model(x_test)
    alive[name] = int((sl.win_shares(predictions, y_test) > 0.02).sum())
    print(f"{name:>8}: {alive[name]} heads win, cost {sl.oracle_cost(predictions, y_test):.4f}")

# %% [markdown]
# ## Results at K = 8
#
# Every row uses the hypernetwork or the K-head network, 2,000 updates, and the best on validation of
# the same two learning rates. The energy starts twice as steep as by default, to separate neighbouring
# cells, and so the steps start small. Rows with gradient descent or heads have ten seeds, and the others five.

# %% tags=["hide-input", "nbval-ignore-output"]
keys, knobs = ["method", "starts", "predictor"], ["learning_rate", "step_size"]
designs = grid(method="E2E", predictor=predictors, starts=["independent", "stratified", "learned"])
designs += grid(method="E2E", predictor="descent", starts="whole cells")
designs += grid(method="heads", predictor="descent", starts="learned")
trials = []
for design in designs:
    step_size = 0.1 if design["predictor"] == "leapfrog" else 0.01
    trials += grid(
        **design, learning_rate=[0.01, 0.03], step_size=step_size, sharpness=16.0, seed=100
    )
tuned = tuning.tune(chapter, "floor", clusters.tuning_trial, trials if tune else [], keys, knobs)

settings = []
for choice in tuned:
    if choice["predictor"] in predictors:
        every_k = choice["predictor"] == "descent" and choice["starts"] != "whole cells"
        for k in ks if every_k else [8]:
            repeats = chapter.seeds[
                : 3 if k != 8 else None if choice["predictor"] == "descent" else 5
            ]
            settings += grid(**choice, sharpness=16.0, k=k, seed=repeats)
live = chapter.run("reaching_the_floor", clusters.trial, settings)
recorded = chapter.recorded("reaching_the_floor")
floors = chapter.recorded("floors").set_index("k")
for rows in (live, recorded):
    rows["design"] = (rows.predictor + ", " + rows.starts).where(rows.method == "E2E", "K heads")
    rows["excess"] = 100 * (rows.cost / rows.k.map(floors["best points"]) - 1)
eight = recorded[recorded.k == 8].groupby("design", sort=False)
pd.DataFrame(
    {
        "recorded cost": eight.cost.agg(interval, 5),
        "% above best points": eight.excess.agg(interval, 1),
        "CPU seconds": eight.cpu_seconds.median().round(1),
        "this run": live[live.k == 8].groupby("design").cost.agg(interval, 5),
    },
    index=eight.size().index,
).fillna("–")

# %% mystnb={"figure": {"caption": "Cost against K, with gradient descent as the predictor. Bands are 95% intervals over 3 seeds, or 10 at K = 8."}, "image": {"alt": "Falling curves on logarithmic axes. Independent starts follow the dashed upper floor; learned starts and K heads follow the solid lower floor; stratified starts lie between."}} tags=["hide-input"]
figure, panel = plt.subplots(figsize=(7, 4))
curves = recorded[recorded.groupby("design").k.transform("nunique") > 1]
for name, style in [("best points", "-"), ("independent draws", "--")]:
    panel.plot(floors[name], c="0.35", ls=style, lw=1, label=f"floor: {name}")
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
panel.set(xscale="log", yscale="log", xlabel="number of predictions, K", ylabel="Oracle-K cost")
panel.set_xticks(floors.index, labels=floors.index)
panel.legend()
plt.show()

# %% tags=["hide-input"]
chapter.claim(
    "relaxing or annealing revives heads.",
    min(alive["relaxed"], alive["annealed"]) > alive["plain"],
)
chapter.agrees(live, "reaching_the_floor", [*keys, "k"], "cost", margin=3e-4)
cost = live[live.k == 8].set_index("design").cost
coordinated = cost.filter(regex="stratified|learned")
chapter.claim(
    "coordinated starts pass the independent floor.",
    (coordinated < floors["independent draws"][8]).all(),
)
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
# **The K-head network reaches the floor too** ({glue:text}`heads:.1f`% above it), in a fraction of the
# time. On this problem an energy is not needed. What it offers is a predictor that can use a known energy
# ({doc}`own_data`), and that with random starts gives as many answers as are asked for.
#
# ## One answer from the set
#
# When a single answer is needed after all, minimum Bayes risk treats the set as a sample of the truth
# and picks the member with the least total cost against the others, $\arg\min_k \sum_j \Delta(y_k, y_j)$.

# %% tags=["nbval-ignore-output"]
chosen = sl.minimum_bayes_risk(
    predictions := clusters.fit("heads", seed=seed, device=device)[0](x_test)
)
one, typical = sl.oracle_cost(chosen[:, None], y_test), sl.oracle_cost(predictions, y_test, relax=1)
print(f"chosen by minimum Bayes risk: {one:.3f}; chosen at random: {typical:.3f}")

# %% tags=["hide-input"]
chapter.claim("minimum Bayes risk beats a random member.", one < typical)

# %% [markdown]
# **Try next.** Set `predictors` to `[Langevin, leapfrog]`, or `ks` to `[3, 5]`, where the cells are unequal in shape.
