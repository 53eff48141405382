# %% [markdown]
# # Table 1: the Oracle-8 cost
#
# Does end-to-end training {eq}`winner` give better sets than likelihood training {eq}`smle`, and does
# the energy matter?
#
# ## Equal tuning
#
# Each of the four cells gets the same random draws of three settings, all log-uniform: Adam's rate
# (0.001 to 0.3), the initial step size of the descent or of HMC (0.001 to 1), and how steep the
# energy starts (1 to 16). A cell's three best draws on validation run on three more seeds, and it
# keeps the one with the least mean cost. A run makes 2,000 end-to-end updates or 600 of SMLE, which still take
# longer, and keeps its best checkpoint on validation.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
seeds = 1
k = 8
tuning_draws = 0  # 0 reuses the recorded draws
finalists = 0  # 0 reuses the recorded choice among them
compiled = False  # True needs a C++ compiler, and pays over many runs

# %% tags=["hide-cell"]
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from notebooks.support import figures, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.records import interval
from spenlib.experiments import clusters
from spenlib.experiments.sweeps import grid

chapter = Chapter("table1", globals())

# %% tags=["nbval-ignore-output", "hide-input"]
keys = ["method", "energy"]
draws = tuning.draw(
    grid(method=["SMLE", "E2E"], energy=["GMM", "MLP"], compile=compiled), tuning_draws
)
tuned = tuning.tune(
    chapter, "table1", clusters.tuning_trial, draws, keys, tuning.KNOBS, finalists=finalists
)
pd.DataFrame(tuned).set_index(keys)

# %% [markdown]
# ## The table
#
# A seed draws the training set, the initial weights and all noise. Every run is scored on the same
# 4,000 test inputs. Here and throughout the book, ± gives the 95% Student interval for the mean over
# seeds, and *recorded* means the committed full-scale run ({doc}`../book/rerun`).

# %% tags=["nbval-ignore-output"]
settings = [
    run for cell in tuned for run in grid(**cell, k=k, compile=compiled, seed=chapter.seeds)
]
live = chapter.run("table1", clusters.trial, settings)

# %% Table 1: Oracle-8 cost tags=["nbval-ignore-output", "hide-input", "summary"]
recorded = chapter.recorded("table1")
floors = chapter.recorded("floors").set_index("k").loc[8]
paper = {"SMLE, GMM": 0.007, "SMLE, MLP": 0.040, "E2E, GMM": 0.004, "E2E, MLP": 0.002}
for rows in (live, recorded):
    rows["cell"] = rows.method + ", " + rows.energy
table = pd.DataFrame({"paper": {cell: f"{cost:.3f}" for cell, cost in paper.items()}})
table[f"recorded, {recorded.seed.nunique()} seeds"] = recorded.groupby("cell").cost.agg(interval, 5)
table["this run" + (f", K = {k}" if k != 8 else "")] = live.groupby("cell").cost.agg(interval, 5)
for name in ("independent draws", "best points"):
    table.loc[f"floor: {name}"] = ["", f"{floors[name]:.5f}", ""]
table

# %% mystnb={"figure": {"caption": "Every recorded seed beside the paper's figures and the two floors."}, "image": {"alt": "A strip plot of cost for the four cells. All our runs lie above the floor for independent draws; the paper's two end-to-end figures lie below it."}} tags=["hide-input"]
figure, panel = plt.subplots()
sns.stripplot(recorded, x="cost", y="cell", alpha=0.6, jitter=False, ax=panel)
panel.scatter([], [], c="C0", label="our seeds")
panel.scatter(paper.values(), paper.keys(), marker="D", c="C1", label="paper")
figures.floor_lines(panel, floors)
ticks = [0.002, 0.005, 0.01, 0.02, 0.04]
panel.set(xscale="log", xlabel="Oracle-8 cost", ylabel="training and energy")
panel.set_xticks(ticks, labels=ticks)
panel.minorticks_off()
panel.legend(loc="lower right")
plt.show()

# %% tags=["hide-input"]
chapter.agrees(live, "table1", ["method", "energy", "k"], "cost", margin=4e-4)
cost = live.groupby("method").cost
chapter.claim("end-to-end training beats SMLE.", cost.max()["E2E"] < cost.min()["SMLE"])
means = recorded.groupby("cell").cost.mean()
chapter.glue(
    draws=len(chapter.recorded("table1_tuning")) / 4,
    excess=means["E2E, MLP"] / floors["independent draws"] - 1,
)

# %% [markdown]
# ## Reading it
#
# After {glue:text}`draws:.0f` tuning draws a cell, **the paper's main result holds**: end-to-end
# training wins with either energy, and the MLP trained end to end is best. SMLE predicts the modes,
# so its eight answers crowd onto two points; {doc}`other_claims` shows that sampling serves it better.
#
# **The failure of SMLE with the MLP does not reproduce.** Ours finds both modes, and costs about what
# the GMM energy does.
#
# **The paper's end-to-end figures are out of reach on our data.** Both lie under the floor for
# independent draws {eq}`independent`, which binds the paper's predictor; our MLP is
# {glue:text}`excess:.1%` above that floor. The paper's data constants are unknown, and ours are
# calibrated on its two SMLE columns only, so this does not show that its figures are wrong.
#
# **Try next.** Set `k` to 2, where coincident starts cost most.
