# %% [markdown]
# # Inverse problems: the comparison
#
# *This chapter needs a clone, where `python3 run.py reproduce inverse_study` runs it.*
#
# `InverseRegressor` learns a forward model, proposes starts with $K$ heads, and descends ({doc}`inverse`). Does it need all three parts, and how does it compare with
# what others use?

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
task = "sine"  # to fit now: sine, arm or ballistics
rows = 8000
tests = 1000
study = False  # True also tunes and runs every method on every task

# %% Set-up, and the runs of the study tags=["hide-cell"]
import functools
from textwrap import fill

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from notebooks.support import inverse, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.records import half_width, interval, positive, summary
from spenlib.experiments.sweeps import grid

chapter = Chapter("inverse_study", globals())
names, repeats = ["sine", "arm", "ballistics"], chapter.seeds if study else []
studied = {"task": names if study else [], "rows": rows}
best = tuning.tune(
    chapter,
    "inverse",
    inverse.tuning_trial,
    grid(**studied, seed=tuning.TUNING_SEED),
    ["task", "method"],
    ["setting"],
)
sizes = {"rows": rows, "tests": tests, "seed": repeats}
trial = functools.partial(inverse.trial, best)
chapter.run("inverse", trial, grid(task=names, **sizes))
chapter.run("inverse_steering", inverse.steering_trial, grid(**sizes))
chapter.run("inverse_robot", inverse.robot_trial, grid(**sizes))
chapter.run("inverse_simulator", inverse.simulator_trial, grid(seed=repeats))
chapter.run("inverse_floor", inverse.floor_trial, grid(seed=repeats))
trial = functools.partial(inverse.speed_trial, best)
chapter.run("inverse_speed", trial, grid(**studied, tests=tests, seed=seed))
results, speed, steering, robot, costly, floor = (
    chapter.recorded(f"inverse{part}")
    for part in ("", "_speed", "_steering", "_robot", "_simulator", "_floor")
)

# %% [markdown]
# ## The Neural Adjoint benchmark
#
# {cite:t}`ren2020` compare inverse models on tasks of which three have a formula. A method is given 8,000 pairs, and never the forward model $f$ itself. An answer is
# *valid* if the true $f$ gives it a mean squared error under $10^{-4}$.
#
# ```{table} The three tasks.
# | Task | Design | Outcome |
# |---|---|---|
# | Sine | A point of the square from −1 to 1 | sin 3πy₁ + cos 3πy₂ |
# | Arm | A slider and three angles | The position of the tip |
# | Ballistics | The point, angle and speed of a throw | Where the ball lands, with air resistance |
# ```

# %% tags=["nbval-ignore-output"]
import spenlib as sl
from notebooks.support.inverse_tasks import TASKS

X, y = TASKS[task].pairs(rows, seed, 0)
X_test, y_test = TASKS[task].pairs(tests, seed, 1)
estimator = sl.InverseRegressor(k=8, random_state=seed, device=device)
errors = TASKS[task].errors(X_test, estimator.fit(X, y).predict(X_test))
cost = -estimator.score(X_test, y_test)
print(f"{(errors < 1e-4).mean():.1%} valid, at an Oracle-8 cost of {cost:.3f}")

# %% [markdown]
# The benchmark's own method, **Neural Adjoint**, learns $f$ and takes 300 Adam steps from random starts. In this book's terms it is a randomized structured prediction energy
# network that is not trained end to end. Our estimator starts from the data, so we run Neural Adjoint both from uniform points and from the designs of the training rows with the
# **nearest** outcomes. We also run **K heads**; a **tandem** network, which is $K$ heads with the learned energy {eq}`residual` added to their loss; and draws from a
# **mixture density** network. Finally, we hand several kinds of starts to the estimator's descent, among them those nearest rows.
#
# All methods get the same pairs, and all that need a learned $f$ share the estimator's. Each trained rival, and Neural Adjoint, takes the best of five values of its main
# setting on validation pairs, for each task. K heads are tuned for coverage and the others for a small learned residual. The estimator runs at one set of defaults. We chose those on validation pairs
# from these same three tasks, over more trials than the rivals had, so a margin of a few percent over a rival means little.
#
# We want answers that are valid, and that cover the solutions. Coverage is the Oracle-8 cost of the design that really produced each test outcome, which we divide by that of the K heads. Every
# figure is the mean of five seeds with its 95% interval. Each seed has its own training pairs and 3,000 test outcomes, of which the slow Neural Adjoint is given the first 1,000.
#
# The rows of the estimator, and of Neural Adjoint from the nearest rows, were recorded after the others, on the same pairs. The learned $f$ that they used is therefore another fit of the same
# network by the same recipe.

# %% mystnb={"figure": {"caption": "Validity and coverage of eight answers, with 95% intervals. More valid answers are better, and so is a lower cost. Methods that end in a descent are nearly all valid, and differ in how well their starts cover the solutions."}, "image": {"alt": "Two panels with a row for each method and a mark for each task. InverseRegressor has all answers valid at a cost near one. K heads have few valid answers, and both forms of Neural Adjoint have a higher cost."}} tags=["hide-input"]
ours = inverse.OURS
by_run = results.set_index(["method", "task", "seed"]).sort_index()
rival = results.join(
    by_run.oracle["K heads"].rename("rival"), on=["task", "seed"]
)
results["ratio"] = results.oracle / rival.rival
shown = [ours, *inverse.CANDIDATES, "nearest rows + descent"]
figure, panels = plt.subplots(1, 2, figsize=(5.5, 5.2), sharey=True)
for index, (name, marker) in enumerate(zip(names, "os^", strict=True)):
    runs = results[results.task == name].groupby("method")
    places = np.arange(len(shown)) + 0.24 * (index - 1)
    for panel, value in zip(panels, ["valid", "ratio"], strict=True):
        mean, half = runs[value].agg(["mean", half_width]).loc[shown].T.values
        panel.errorbar(mean, places, xerr=half, fmt=marker, ms=5, label=name)
for panel in panels:
    for row in range(0, len(shown), 2):
        panel.axhspan(row - 0.5, row + 0.5, color="0.94", zorder=0)
panels[0].set_yticks(range(len(shown)), [fill(one, 16) for one in shown])
panels[0].set(xlabel="valid (%)", ylim=(len(shown) - 0.5, -0.5))
panels[1].set(xlabel="relative cost", xscale="log")
panels[1].set_xticks([1, 3, 10], labels=[1, 3, 10])
panels[1].minorticks_off()
handles = panels[0].get_legend_handles_labels()
figure.legend(*handles, loc="outside upper center", ncols=3)
plt.show()

# %% tags=["hide-input"]
valid = summary(results, "valid", "method", "task", 1)
table(valid, "Validity: the percentage of eight answers that are valid.")

# %% tags=["hide-input"]
ratios = summary(results, "ratio", "method", "task", 2)
table(
    ratios, "Coverage: the Oracle-8 cost over the K heads'. Lower is better."
)

# %% [markdown]
# Started from the nearest rows, Neural Adjoint is as valid as the estimator on every task, so its failures from uniform points are those of its starts. The estimator's lead over it is in coverage:
# Neural Adjoint's cost is {glue:text}`adjoint_sine` times the estimator's on the sine, {glue:text}`adjoint_arm` times on the arm and {glue:text}`adjoint_ballistics` times on ballistics. The tandem
# network is the strongest rival in coverage. It ties with the estimator on the sine and on ballistics, but has fewer valid answers on every task.
#
# The tables also show what each part earns.
#
# - **The heads earn coverage.** Starts that do not know of one another, whether random, drawn from a mixture or taken from the nearest rows, cost far more than heads that were trained together.
# - **The descent earns validity.** Few of the heads' own answers are valid. The tandem network's are much better, at no cost in prediction time, but it too leaves some invalid. After a
#   descent, nearly all are valid.
# - **The rest earns little here.** The estimator also restarts failed and repeated answers from the nearest rows, which mends the last few in a thousand. Otherwise, ordinary heads followed by the same descent
#   come within a few percent on the arm and on ballistics, and a tandem network followed by it does so on the sine and on ballistics.
#
# On the sine, validity has a price in coverage, because there a centroid lies far from any solution. To measure it, we fitted eight points to 1,500 true solutions for each of 20 outcomes. The best points that we
# found among the solutions cost {glue:text}`floor_ratio` times as much as the best free points. Their cost is {glue:text}`floor_valid`, and the estimator's is {glue:text}`sine_cost`. So most of its gap to the K heads
# is the price of validity.
#
# ## Precision and time
#
# The benchmark's own score, $r_T$, is the mean over test outcomes of the least true error among $T$ answers. For $r_1$ we take the first of eight answers, which the learned model picks for a method
# with no order of its own. For $r_{50}$ we ask for fifty, without fitting again, on the first third of the outcomes. A few hard outcomes dominate these means, so the intervals are wide.

# %% tags=["hide-input"]
many = results[results.r_50.notna()].groupby(["task", "method"], sort=False)
scores = many[["r_1", "r_50"]].agg(
    lambda values: f"{values.mean():.0e} ± {half_width(values):.0e}"
)
scores.columns = ["r₁", "r₅₀"]
scores["valid of 50 (%)"] = many.valid_50.agg(interval, 1)
table(
    scores, "The mean squared error of the best of one answer, and of fifty."
)

# %% [markdown]
# Read from the plot in the authors' repository, Neural Adjoint's published $r_1$ and $r_{50}$ are about $10^{-3}$ and $2 \times 10^{-6}$ on the sine, and $2 \times 10^{-4}$ and $3 \times 10^{-6}$ on the arm. On
# ballistics, where their simulator uses a time grid and ours does not, $r_{50}$ is about $5 \times 10^{-6}$. The estimator is far below all of these, but most of the credit goes to its learned forward model. Given that same
# model, our run of Neural Adjoint is also far below them on $r_{50}$. If all that you need is one precise answer, the nearest rows and a descent give it with no heads at all.
#
# What Gauss-Newton adds is speed. Neural Adjoint has only eight starts here, where its authors' code has 2,048. It always takes its 300 steps, although from the nearest rows fewer might do.
# K heads with no descent are far faster than either. The longest of the estimator's fits took
# {glue:text}`fit_seconds:.0f` seconds of processor time.

# %% tags=["hide-input"]
times = speed.assign(ratio=speed.adjoint / speed.ours).groupby(
    "task", sort=False
)
columns = {
    f"{ours} (s)": times.ours.agg(interval, 3),
    "Neural Adjoint (s)": times.adjoint.agg(interval, 2),
    "ratio": times.ratio.agg(interval, 0),
}
table(
    pd.DataFrame(columns),
    "Seconds on one core for eight answers to each of 1,000 outcomes, "
    "over five sets of outcomes.",
)

# %% [markdown]
# ## Steering
#
# Here the arm meets constraints that its training never saw, on 1,000 outcomes a seed. *Unsteered* answers ignore the disc, or have their slider overwritten afterwards. The columns *marked* and *unmarked* divide the failures
# of steering into those that the reported error marks as invalid and those that it does not.

# %% tags=["hide-input"]
shares = steering.groupby("constraint", sort=False)
table(
    shares[["unsteered", "steered", "marked", "unmarked"]].agg(interval, 1),
    "The percentage of answers that are both valid and allowed, "
    "then the percentages that fail.",
)

# %% [markdown]
# In the first row the slider sticks where it was in the pose that made each target, so every target can still be reached. With the slider at zero, no pose reaches a target that is over 2 units away. The
# third row includes those targets, and nearly all that it loses is marked as such.
#
# ## A costly simulator
#
# The estimator learns the arm from only 50 rows, at its defaults, and may then run the true arm a few times for each answer. Each of five seeds has its own rows and 500 targets.

# %% tags=["hide-input"]
by_calls = costly.groupby("calls")
columns = {
    "runs used": by_calls.runs.agg(interval, 2),
    "within 0.001 (%)": by_calls.within.agg(interval, 1),
    "median distance": by_calls["median"].mean().map("{:.0e}".format),
}
table(
    pd.DataFrame(columns),
    "The runs for each of eight answers, and how near the tip comes to its "
    "target. The first row has no simulator.",
)

# %% [markdown]
# Two runs make one correction, and three make two. By comparison, a single gradient of the true arm by central differences would take eight runs.
#
# ## When the forward model is known
#
# An arm with seven joints must put its tool at a point in space, while the ends of its links keep out of a ball. The estimator is given the true forward model. Is it then worth learning anything? Under a
# constraint, its starts are the centroids of a sample of allowed solutions, which it finds with a learned model. The rival is the same optimizer from random starts. It is given eight, and then
# about as many as it can finish in the estimator's time, of which it keeps the best eight.

# %% tags=["hide-input"]
by_method = robot.groupby("method", sort=False)
columns = {
    "starts": by_method.starts.mean(),
    "valid and clear (%)": by_method.valid.agg(interval, 1),
    "Oracle-8 cost (rad²)": by_method.oracle.agg(interval, 1),
    "time (s)": by_method.seconds.agg(interval, 1),
}
table(pd.DataFrame(columns), "The arm in space, on 1,000 targets.")

# %% [markdown]
# Eight random starts are much quicker, but some get stuck. More of them mend that, so learning is not needed for validity. They do not mend the coverage, because the best eight of many
# still know nothing of one another.

# %% tags=["hide-input"]
live = pd.DataFrame(
    {"task": [task], "method": ours, "rows": rows, "oracle": cost}
)
chapter.agrees(
    live, "inverse", ["task", "method", "rows"], "oracle", 0.15 * cost
)
mine = results[results.method == ours].groupby("task")
chapter.claim(
    "on each task, over 99% of 8 answers are valid, and over 98% of 50.",
    all(
        positive(one.valid - 99) and positive(one.valid_50 - 98)
        for _, one in mine
    ),
)
published = {
    "sine": [1e-3, 2e-6],
    "arm": [2e-4, 3e-6],
    "ballistics": [np.inf, 5e-6],
}
chapter.claim(
    "r₁ and r₅₀ are under a tenth of the published figures.",
    all(
        (10 * one[["r_1", "r_50"]].mean() < published[name]).all()
        for name, one in mine
    ),
)
adjoint = by_run.loc["Neural Adjoint, nearest rows"]
excess = (adjoint.oracle / by_run.oracle[ours]).unstack("task")
lead = (by_run.valid[ours] - adjoint.valid).unstack("task")
chapter.claim(
    "Neural Adjoint from the nearest rows is as valid, at over 1.5 times "
    "the cost.",
    all(
        positive(excess[name] - 1.5) and not positive(lead[name])
        for name in names
    ),
)
chapter.claim(
    "from 50 rows, three runs bring over 90% of answers within 0.001.",
    positive(costly[costly.calls == 3].within - 90),
)
costs = robot.pivot_table("oracle", "seed", "method")
chapter.claim(
    "in space, its starts cover better than random ones in the same time.",
    positive(costs["random starts, equal time"] - costs[ours]),
)
chapter.glue(
    floor_ratio=interval(floor.valid / floor.free, 2),
    floor_valid=interval(floor.valid, 3),
    sine_cost=interval(by_run.oracle[ours, "sine"], 3),
    fit_seconds=results.fit_seconds.max(),
    **{f"adjoint_{name}": interval(excess[name], 1) for name in names},
)

# %% [markdown]
# ## Exercises
#
# 1. The estimator reports an expected error for each answer. On the task fitted above, how often is the true error over three times as large?
# 2. How does the Oracle-K cost fall as you ask the same fit for 8, 16 and 32 answers? Points spread evenly along a curve would cut it fourfold at each doubling. Why do these not?

# %% [markdown]
# **Solution 1.** Rarely. The report is a root mean square, learned on held-out rows, and a few hard designs raise it above the error of a typical one.

# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
designs, reported = estimator.predict(X_test, return_error=True)
ratio = np.sqrt(
    TASKS[task].errors(X_test, designs) / np.square(reported).mean(-1)
)
print(
    f"median ratio {np.median(ratio):.2f}, over three {(ratio > 3).mean():.1%}"
)

# %% [markdown]
# **Solution 2.** Only eight starts come from the heads. The rest are the nearest training rows, which are independent draws. For a lower cost, fit with the `k` that you need.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
for k in (8, 16, 32):
    designs = estimator.predict(X_test[:300], k)
    print(
        k,
        f"{np.square(designs - y_test[:300, None]).sum(-1).min(1).mean():.4f}",
    )

# %% [markdown]
# **Try next.** Fit another task:
#
# ```bash
# python3 run.py reproduce inverse_study -p task ballistics
# ```
