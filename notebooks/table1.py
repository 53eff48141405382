# %% [markdown]
# # Likelihood against end-to-end training: Table 1
#
# *This chapter needs a clone, where `python3 run.py reproduce table1` runs it.*
#
# Does end-to-end (E2E) training {eq}`winner` give better sets than stochastic maximum likelihood estimation (SMLE) {eq}`smle`? And does it
# matter whether the energy is a Gaussian mixture model (GMM) or a multi-layer perceptron (MLP)? {cite:t}`belanger2017` answer with a table of four
# Oracle-8 costs, and here we make it again.

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
k = 8
noises = [0.0]  # other noise levels to run, or 0 for none
tuning_draws = 0  # 0 reuses the recorded draws
finalists = 0  # 0 reuses the recorded choice among them
compiled = False  # True needs a C++ compiler, and pays over many runs

# %% Set-up tags=["hide-cell"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns

from notebooks.support import figures, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.floors import for_test_inputs
from notebooks.support.records import by_seed, interval, positive, summary
from spenlib.experiments import clusters
from spenlib.experiments.sweeps import grid

chapter = Chapter("table1", globals())

# %% [markdown]
# ## Equal tuning
#
# A comparison is only fair if every method gets the same care. So each of the four cells tries the same random draws of three settings, all uniform in
# their logarithms: Adam's learning rate (0.001 to 0.3), the initial step size of the descent or the sampler (0.001 to 1), and how steep the energy
# starts (1 to 16). One lucky run can mislead, so a cell's three best draws on validation data run on three more seeds, and it keeps the one with the
# least mean cost. A run makes 2,000 end-to-end updates or 600 of SMLE, and keeps its best checkpoint on validation data.

# %% tags=["nbval-ignore-output", "hide-input"]
keys = ["method", "energy"]
cells = grid(method=["SMLE", "E2E"], energy=["GMM", "MLP"], compile=compiled)
tuned = tuning.tune(
    chapter,
    "table1",
    clusters.tuning_trial,
    tuning.draw(cells, tuning_draws),
    keys,
    tuning.KNOBS,
    finalists=finalists,
)
chosen = pd.DataFrame(tuned).set_index(keys)
chosen.columns = ["learning rate", "step size", "steepness"]
table(chosen, "The settings that each cell chose.", "training", "energy")

# %% [markdown]
# ## The table
#
# A seed draws the training set, the initial weights and all noise. Every run is scored on the same 4,000 test inputs. Here and throughout the
# book, ± gives the 95% Student interval for the mean over seeds, and *recorded* means the committed full-scale run ({doc}`../book/rerun`).

# %% tags=["nbval-ignore-output", "hide-input", "summary"]
shared = {"k": k, "compile": compiled, "seed": chapter.seeds}
settings = [run for cell in tuned for run in grid(**cell, **shared)]
live = chapter.run("table1", clusters.trial, settings)
recorded = chapter.recorded("table1")
floors = chapter.recorded("floors").set_index("k").loc[8]
paper = {
    "SMLE, GMM": 0.007,
    "SMLE, MLP": 0.040,
    "E2E, GMM": 0.004,
    "E2E, MLP": 0.002,
}
for rows in (live, recorded):
    rows["cell"] = rows.method + ", " + rows.energy
main = pd.DataFrame({"paper": pd.Series(paper).map("{:.3f}".format)})
ours = f"recorded, {recorded.seed.nunique()} seeds"
main[ours] = recorded.groupby("cell").cost.agg(interval, 5)
main[f"this run, K = {k}"] = live.groupby("cell").cost.agg(interval, 5)
for name in ("independent draws", "best points"):
    main.loc[f"floor: {name}", ours] = f"{floors[name]:.5f}"
table(main, "Table 1: the Oracle-8 cost, in squared distance.", "model")

# %% mystnb={"figure": {"caption": "Every recorded seed beside the paper's figures and the two floors."}, "image": {"alt": "A strip plot of cost for the four cells. All our runs lie above the floor for independent draws; the paper's two end-to-end figures lie below it."}} tags=["hide-input"]
figure, panel = plt.subplots()
sns.stripplot(recorded, x="cost", y="cell", alpha=0.6, jitter=False, ax=panel)
panel.scatter([], [], c="C0", label="our seeds")
panel.scatter(paper.values(), paper.keys(), marker="D", c="C1", label="paper")
figures.floor_lines(panel, floors)
ticks = [0.002, 0.005, 0.01, 0.02, 0.04]
panel.set(xscale="log", xlabel="Oracle-8 cost", ylabel="")
panel.set_xticks(ticks, labels=ticks)
panel.minorticks_off()
figure.legend(loc="outside lower center", ncols=2)
plt.show()

# %% tags=["hide-input"]
chapter.agrees(live, "table1", [*keys, "k"], "cost", margin=4e-4)
costs = by_seed(recorded, "cost", "cell")
for energy in ("GMM", "MLP"):
    gain = costs[f"SMLE, {energy}"] - costs[f"E2E, {energy}"]
    chapter.claim(f"with the {energy}, E2E beats SMLE.", positive(gain))
gain = costs["E2E, GMM"] - costs["E2E, MLP"]
chapter.claim("end to end, the MLP beats the GMM.", positive(gain))
seconds = recorded.groupby("cell").cpu_seconds.median()
chapter.glue(
    draws=len(chapter.recorded("table1_tuning")) / 4,
    excess=costs["E2E, MLP"].mean() / floors["independent draws"] - 1,
    slower_mlp=seconds["SMLE, MLP"] / seconds["E2E, MLP"],
    slower_gmm=seconds["SMLE, GMM"] / seconds["E2E, GMM"],
    midpoint=chapter.recorded("floors").set_index("k")["best points"][1],
    flat=chapter.recorded("other_claims")
    .groupby("variant")
    .cost.mean()["SMLE, MLP, flat start, low rate"],
)

# %% [markdown]
# After {glue:text}`draws:.0f` tuning draws a cell, **the paper's main result holds**. End-to-end training wins with either energy, and the MLP trained
# end to end is best. It is quicker too: a run of SMLE takes {glue:text}`slower_mlp:.1f` times as long with the MLP, and {glue:text}`slower_gmm:.1f` times with the GMM.
#
# ## The noise level decides the figures
#
# That agrees with the paper, but the four figures do not. The paper does not say how wide its clusters are, and every cost depends on that. We set
# the width $\sigma = 0.06$ so that the two modes would cost about 0.007, the paper's first figure, and we placed the modes so that their midpoint would cost about 0.040, its second. Any agreement
# with those figures is therefore built in, and is no evidence. To see what another choice would have given, we run all four cells at narrower widths, with the settings chosen above.

# %% mystnb={"figure": {"caption": "The four cells across noise levels, as five seeds and a line through their medians. Each dotted line is the paper's figure for the cell of the same colour, and meets our curve at its own noise level, or at none."}, "image": {"alt": "Four rising curves of cost against noise level, above two grey floors. The end-to-end MLP follows the higher floor and crosses the paper's 0.002 near a noise level of 0.035."}} tags=["hide-input", "nbval-ignore-output"]
levels = [noise for noise in noises if noise]
shared = {"noise": levels, "compile": compiled, "seed": chapter.seeds[:5]}
settings = [run for cell in tuned for run in grid(**cell, **shared)]
chapter.run("table1_noise_floors", for_test_inputs, grid(noise=levels))
other = chapter.run("table1_noise", clusters.trial, settings)
across = chapter.recorded("table1_noise")
across["cell"] = across.method + ", " + across.energy
limits = chapter.recorded("table1_noise_floors").set_index("noise")

figure, panel = plt.subplots(figsize=(5.5, 5.6))
medians = across.pivot_table("cost", "noise", "cell", "median")
for index, (cell, published) in enumerate(paper.items()):
    runs, colour = across[across.cell == cell], f"C{index}"
    panel.plot(medians[cell], c=colour, label=cell)
    panel.scatter(runs.noise, runs.cost, s=14, c=colour, marker="os^D"[index])
    panel.axhline(published, c=colour, ls=":")
for name, line in [("independent draws", "--"), ("best points", "-")]:
    panel.plot(limits[name], line, c="0.35", lw=1, label=f"floor: {name}")
if len(other):
    panel.scatter(other.noise, other.cost, c="k", marker="x", label="this run")
panel.set(yscale="log", xlabel="noise level, σ", ylabel="Oracle-8 cost")
panel.set_yticks([0.001, *ticks], labels=[0.001, *ticks])
panel.set_xticks(limits.index)
panel.minorticks_off()
figure.legend(loc="outside lower center", ncols=2)
plt.show()

# %% tags=["hide-input"]
table(
    summary(across.assign(cost=1000 * across.cost), "cost", "noise", "cell"),
    "The Oracle-8 cost in thousandths, over five seeds. "
    "The paper has 7, 40, 4 and 2.",
    "σ",
)

# %% tags=["hide-input"]
met = {
    cell: np.interp(published, medians[cell], medians.index, np.nan, np.nan)
    for cell, published in paper.items()
}
chapter.claim(
    "SMLE with the MLP never costs 0.040.", np.isnan(met["SMLE, MLP"])
)
ranges = [
    np.interp(
        [paper[cell] - 5e-4, paper[cell] + 5e-4], medians[cell], medians.index
    )
    for cell in ("E2E, MLP", "SMLE, GMM")
]
chapter.claim(
    "no one level gives both 0.002 and 0.007.", ranges[0][1] < ranges[1][0]
)
chapter.glue(
    smle_gmm=met["SMLE, GMM"], e2e_gmm=met["E2E, GMM"], e2e_mlp=met["E2E, MLP"]
)

# %% [markdown]
# One end-to-end run with the GMM energy ended far above its fellows, which is why one interval is so wide.
#
# ## The four differences
#
# 1. **SMLE with the GMM** costs a little more than the paper's 0.007, which it meets near $\sigma$ = {glue:text}`smle_gmm:.3f`. Its descents all run to
#    the two modes, so eight answers are worth no more than two. All eight can also find the same mode, which makes them worth less.
# 2. **SMLE with the MLP** does not meet the paper's 0.040 at any level. The paper's energy had one basin between the clusters, and we read its figure as the cost of predicting the midpoint. On our data
#    that costs {glue:text}`midpoint:.3f`, but only because we built the data to give it, so the match does not confirm our reading. Our energy finds both modes. With a flat start and a low learning rate it too
#    has one basin, but still costs only {glue:text}`flat:.3f` ({doc}`other_claims`). So this failure does not reproduce.
# 3. **End to end with the GMM**, the paper's 0.004 is met near $\sigma$ = {glue:text}`e2e_gmm:.3f`. At 0.06 it lies under the floor for independent draws {eq}`independent`, so no
#    training could have reached it.
# 4. **End to end with the MLP**, the paper's headline 0.002 is met near $\sigma$ = {glue:text}`e2e_mlp:.3f`. This model follows the floor at every level, and is {glue:text}`excess:.1%` above it at 0.06. So its cost
#    measures the data more than the method.
#
# Three of the paper's figures are therefore reached, but each at its own noise level, and no one level gives all three. The paper's other constants are unknown too, so this does not show that its
# figures are wrong.
#
# ## Exercises
#
# 1. Each seed gives all four cells the same training set. Compare the two energies under end-to-end training by the interval of their difference, seed by
#    seed. Is the gap larger than its uncertainty?
# 2. If the clusters never mixed, the best eight points would cost a constant times $\sigma^2$. Is that so? Is it so for independent draws?

# %% [markdown]
# **Solution 1.** Yes, several times over. Every verdict in this book is read this way: a method wins only if the whole interval of the difference is on its side.

# %% Solution to exercise 1 tags=["hide-cell"]
print(interval(costs["E2E, GMM"] - costs["E2E, MLP"], 5))

# %% [markdown]
# **Solution 2.** It is nearly so for the best points, but not for independent draws. Once in 128 times all eight land in one cluster. The price of that is set by the gap between the modes, which does
# not shrink with $\sigma$.

# %% Solution to exercise 2 tags=["hide-cell"]
names = ["best points", "independent draws"]
print(limits[names].div(limits.index**2, axis=0).round(2))

# %% [markdown]
# **Try next.** Add a noise level of your own to the figure:
#
# ```bash
# python3 run.py reproduce table1 -p noises 0.05
# ```
