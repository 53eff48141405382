# %% [markdown]
# # Inverse problems
#
# Where must a robot's joints be for its hand to reach a cup? Which lens gives this focus, and which alloy that
# strength? In each case a *forward model* $f$ turns a design $y$ into an outcome $x = f(y)$, and we want to go the
# other way. Many designs give the same outcome, so we would like $K$ different ones to choose from. Can each of
# the $K$ be a real solution?
#
# ## A centroid is not a solution
#
# Take $f(y) = \lVert y \rVert^2$ in the plane, so that the solutions for $x = 1$ form the unit circle. The
# Oracle-K cost {eq}`oracle` gives each prediction an arc to look after, and puts it at the centroid of that arc. But
# the centroid of an arc lies inside the circle. The better the network is trained, the more surely every one of
# its answers is wrong.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
seeds = 1
rows = 8000
tests = 1000
study = False  # True also tunes and runs every method on every task

# %% tags=["hide-cell"]
import functools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch

import spenlib as sl
from notebooks.support import inverse, inverse_tasks, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.records import half_width, interval, summary
from spenlib.experiments.sweeps import grid

chapter = Chapter("inverse", globals())
generator = torch.Generator().manual_seed(seed)


def ring(y):
    return y.square().sum(-1, keepdim=True)


cloud, one = torch.randn(4000, 2, generator=generator), torch.ones(1, 1)
heads = sl.KHeads(1, 2, 4, centres=torch.cat([torch.eye(2), -torch.eye(2)]), generator=generator)
sl.train(heads, (ring(cloud), cloud), steps=500, generator=generator, progress=False)
centroids = heads(one)
spen = sl.RandomizedSPEN(sl.ResidualEnergy(ring), sl.UniformStarts(4, 2), sl.GaussNewton()).eval()

# %% mystnb={"figure": {"caption": "Left: four heads, trained on the Oracle-4 cost, sit at the centroids of their arcs, and none is a solution. Right: the same four after a descent of the shaded energy. They are still spread out, and each is on the circle.", "name": "centroids"}, "image": {"alt": "Two copies of a circle in four coloured arcs. On the left a dot lies inside each arc. On the right each dot has moved outwards onto its arc, along the floor of a shaded ring-shaped valley."}} tags=["hide-input"]
figure, panels = plt.subplots(1, 2, figsize=(7, 3.5), sharey=True)
turn, side = torch.linspace(0, 2 * torch.pi, 800), torch.linspace(-1.25, 1.25, 200)
circle, plane = torch.stack([turn.cos(), turn.sin()], 1), torch.cartesian_prod(side, side)
colours = np.array(sns.color_palette()[:4])
height = spen.energy(one, plane[None]).view(200, 200).sqrt()
panels[1].contourf(side, side, height, 14, cmap="Greys", alpha=0.45)
panels[1].scatter(*centroids[0].T, s=45, c="none", edgecolors=colours)
for panel, points, title in zip(
    panels, [centroids[0], spen(one, start=centroids)[0]], ["K heads", "then descent"], strict=True
):
    panel.scatter(*circle.T, s=2, c=colours[torch.cdist(circle, points).argmin(1)])
    panel.scatter(*points.T, s=60, c=colours, edgecolors="black", zorder=3)
    panel.set(aspect=1, title=title, xlabel="$y_1$", xlim=(-1.25, 1.25), ylim=(-1.25, 1.25))
panels[0].set(ylabel="$y_2$")
plt.show()

# %% [markdown]
# ## An energy that puts them back
#
# The heads know where the solutions are, roughly, and how to share them out. What they lack is a way to check
# an answer, and the forward model is such a check. Its squared residual is an energy whose valley floor is
# exactly the set of solutions:
#
# $$
# E_x(y) = \tfrac12 \lVert f(y) - x \rVert^2 .
# $$ (residual)
#
# Gradient descent {eq}`descent` would need hundreds of steps to reach that floor precisely, because it does not
# know how far to go. A sum of squares tells us. Replace $f$ by its tangent, with Jacobian $J$, and the energy
# becomes a bowl whose bottom we can jump to. This is the Gauss-Newton step:
#
# $$
# y \leftarrow y - (J^\top J + \mu I)^{-1} J^\top \bigl(f(y) - x\bigr).
# $$ (gaussnewton)
#
# With fewer outcomes than design variables, the bowl is a trough and $J^\top J$ is singular. The *damping* $\mu$
# then chooses the nearest point of the trough. That is just what we want, because a start that moves no further
# than it must keeps its share of the solutions.


# %%
def gauss_newton(f, x, y, steps=5, damping=1e-3):
    for _ in range(steps):
        J = torch.func.jacrev(f)(y)
        y = y - torch.linalg.solve(J.T @ J + damping * torch.eye(len(y)), J.T @ (f(y) - x))
    return y


by_hand = torch.stack([gauss_newton(ring, one[0], start) for start in centroids[0]])

# %% [markdown]
# The library has the same two parts. Its optimizer also refuses a step that goes uphill, and gives each start its
# own damping, which grows where the tangent proves a poor guide. Any `RandomizedSPEN` accepts starts of your own.

# %%
spen = sl.RandomizedSPEN(sl.ResidualEnergy(ring), sl.UniformStarts(4, 2), sl.GaussNewton(steps=5))
solutions = spen.eval()(one, start=centroids)[0]
chapter.claim("every centroid misses the circle.", (ring(centroids) < 0.95).all())
chapter.claim("every answer is on it after five steps.", (ring(solutions) - 1).abs().max() < 1e-5)
chapter.claim(
    "the library agrees with the short version.", (solutions - by_hand).abs().max() < 1e-3
)

# %% [markdown]
# ## From pairs alone
#
# Often we have no formula for $f$, only a table of designs and their outcomes. The forward direction has one
# answer, so an ordinary network can learn it. `InverseRegressor` does that, trains $K$ heads to propose starts, and
# descends from them. Here it learns a planar arm with three joints whose base slides up and down. The outcome is
# the position of the tip.

# %% tags=["nbval-ignore-output"]
arm = inverse_tasks.TASKS["arm"]
(X, y), (X_test, y_test) = arm.pairs(rows, seed, 0), arm.pairs(tests, seed, 1)
estimator = sl.InverseRegressor(k=8, random_state=seed, device=device).fit(X, y)
poses = estimator.predict(X_test)
valid = (arm.errors(X_test, poses) < 1e-4).mean()
print(f"{poses.shape}: {valid:.1%} of the answers are valid")

# %% [markdown]
# We call an answer *valid* if the true forward model gives it a mean squared error under $10^{-4}$. For this arm,
# which is 2 units long, the tip must be within about 0.014 of its target.
#
# The energy also tells the estimator when it has failed. It reports each answer's expected error, which adds the
# learned model's own uncertainty to the residual. The second target below is far beyond the arm's reach.

# %% tags=["nbval-ignore-output"]
_, errors = estimator.predict([[1.6, 0.3], [3.0, 0.0]], k=1, return_error=True)
print(errors[:, 0].round(4))

# %% [markdown]
# ## Steering
#
# Now suppose that the slider jams, or that someone puts a post in the workspace. A network's answers were fixed
# by its training, but a descent can take new rules as it goes. Write a rule as a *violation* $c(y)$, which is zero
# wherever $y$ is allowed. Let $A$ be its Jacobian and $H = J^\top J + \mu I$. After each step
# {eq}`gaussnewton`, we move back to the allowed set by
#
# $$
# y \leftarrow y - H^{-1} A^\top (A H^{-1} A^\top)^{-1} c(y).
# $$ (projection)
#
# This is the correction that raises the bowl's energy least, so where it can, it runs along the set of
# solutions. Multiplying $c$ by a constant multiplies $A$ too and changes nothing. There is therefore no penalty
# weight to tune, and a constraint may be in any units. The other optimizers use the same move with $H = I$.


# %%
def stuck_slider(x, y):
    return y[..., :1]


def outside_disc(x, y):
    joints = inverse_tasks.arm_points(y)[..., 1:3, :]
    return (0.2 - (joints - torch.tensor([0.9, 0.0])).norm(dim=-1)).relu()


target = [[1.7, 0.3]]
answers = {
    "8 answers": estimator.predict(target),
    "50 answers": estimator.predict(target, k=50),
    "the slider is stuck": estimator.predict(target, constraint=stuck_slider),
    "joints keep out of the disc": estimator.predict(target, constraint=outside_disc),
}

# %% mystnb={"figure": {"caption": "One fitted model, asked four ways for the same target. The poses are drawn with the true geometry, which the model never saw. The disc binds only the joints, so links may cross it."}, "image": {"alt": "Four panels of three-link arms whose tips all meet at a star. The first has eight poses and the second fifty. In the third all start from one point, and in the fourth their joints avoid a grey disc."}} tags=["hide-input"]
figure, panels = plt.subplots(2, 2, figsize=(7, 5), sharex=True, sharey=True)
for panel, (title, found) in zip(panels.flat, answers.items(), strict=True):
    points, many = inverse_tasks.arm_points(torch.tensor(found[0])), len(found[0]) > 8
    panel.axvline(0, c="0.8", lw=3, zorder=0)
    panel.plot(*points.permute(2, 1, 0), "o-", c="C0", ms=3, lw=1, alpha=0.3 if many else 0.8)
    panel.plot(*target[0], "*", c="black", ms=12)
    panel.set(aspect=1, title=title)
panels[1, 1].add_patch(plt.Circle(inverse_tasks.DISC, inverse_tasks.DISC_RADIUS, color="0.8"))
figure.supxlabel("across", fontsize="medium")
figure.supylabel("up", fontsize="medium")
plt.show()

# %% [markdown]
# The table gives the percentage of answers that are both valid and allowed. Here and below, a figure is the mean of
# five seeds with its 95% interval, and each seed has its own 8,000 training pairs and 1,000 test outcomes.
# *Unsteered* answers ignore the disc, or have their slider set to zero afterwards. The last two columns divide the
# failures of steering into those that the reported error marks as invalid and those that it does not.

# %% tags=["hide-cell"]
names, repeats = list(inverse_tasks.TASKS), chapter.seeds if study else []
candidates = grid(task=names if study else [], rows=rows, seed=tuning.TUNING_SEED)
best = tuning.tune(
    chapter, "inverse", inverse.tuning_trial, candidates, ["task", "method"], ["setting"]
)
sizes = {"rows": rows, "tests": tests, "seed": repeats}
chapter.run("inverse", functools.partial(inverse.trial, best), grid(task=names, **sizes))
timed = grid(task=names if study else [], rows=rows, tests=tests, seed=seed)
chapter.run("inverse_speed", functools.partial(inverse.speed_trial, best), timed)
chapter.run("inverse_steering", inverse.steering_trial, grid(**sizes))
chapter.run("inverse_robot", inverse.robot_trial, grid(**sizes))
chapter.run("inverse_floor", inverse.floor_trial, grid(seed=repeats))
results, speed, steering, robot, floor = (
    chapter.recorded(f"inverse{part}") for part in ("", "_speed", "_steering", "_robot", "_floor")
)

# %% tags=["hide-input"]
shares = steering.groupby("constraint", sort=False)[["unsteered", "steered", "marked", "unmarked"]]
shares.agg(interval, 1)

# %% [markdown]
# With the slider at zero, no pose reaches a target that is over 2 units away. The second row includes those
# targets, and nearly all that it loses is marked as such.
#
# ## The Neural Adjoint benchmark
#
# {cite:t}`ren2020` compare inverse models on tasks of which three have a formula. A method is given pairs, and
# never $f$ itself.
#
# | Task | Design | Outcome |
# |---|---|---|
# | Sine | A point of $[-1, 1]^2$ | $\sin 3\pi y_1 + \cos 3\pi y_2$ |
# | Arm | The slider and three angles, as above | The position of the tip |
# | Ballistics | The point, angle and speed of a throw | Where the ball lands, with air resistance |
#
# Their own method, **Neural Adjoint**, learns $f$ and takes 300 Adam steps from random starts. In this book's terms
# it is a randomized SPEN that is not trained end to end. We also run **K heads**; a **tandem** network, which is $K$
# heads with the learned energy {eq}`residual` added to their loss; and draws from a **mixture density** network.
# Finally, we hand several kinds of starts to the estimator's descent, among them the designs of the training rows
# with the **nearest** outcomes.
#
# All methods get the same pairs, and all that need a learned $f$ share the estimator's. Each trained rival, and
# Neural Adjoint, takes the best of three values of its main setting on validation pairs for each task. K heads are
# tuned for coverage and the others for a small learned residual. The estimator runs at its defaults, which we
# chose on validation pairs from these same three tasks, so they have had more care than the rivals' settings.
#
# We want answers that are valid, and that cover the solutions. Coverage is the Oracle-8 cost of the design that
# really produced each test outcome, which we divide by that of the K heads.

# %% mystnb={"figure": {"caption": "Validity and coverage of eight answers, with 95% intervals. The best place is the top left corner. Methods that end in a descent are nearly all valid, and differ in how well their starts cover the solutions."}, "image": {"alt": "Three scatter plots, one for each task, of the share of valid answers against the relative Oracle-8 cost. InverseRegressor is at the top left of each, K heads at the bottom left, and Neural Adjoint at the top right."}} tags=["hide-input"]
ours, by_run = inverse.OURS, results.set_index(["method", "task", "seed"]).sort_index()
rival_cost = by_run.oracle["K heads"].rename("rival")
results["ratio"] = results.oracle / results.join(rival_cost, on=["task", "seed"]).rival
shown = [ours, "K heads", "tandem", "mixture density", "Neural Adjoint", "nearest rows + descent"]
figure, panels = plt.subplots(1, 3, figsize=(7, 3.2), sharey=True)
for panel, name in zip(panels, names, strict=True):
    for method, marker in zip(shown, "*s^vDo", strict=True):
        runs = results[(results.task == name) & (results.method == method)]
        style = {"fmt": marker, "ms": 11 if method == ours else 5, "label": method}
        bars = half_width(runs.valid), half_width(runs.ratio)
        panel.errorbar(runs.ratio.mean(), runs.valid.mean(), *bars, **style)
    panel.set(title=name, xlabel="cost over K heads'")
panels[0].set(ylabel="valid answers (%)")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
plt.show()

# %% tags=["hide-input"]
pd.concat(
    {
        "valid (%)": summary(results, "valid", "method", "task", 1),
        "cost over K heads'": summary(results, "ratio", "method", "task", 2),
    },
    axis=1,
)

# %% [markdown]
# The table shows what each part earns.
#
# - **The heads earn coverage.** Starts that do not know of one another, whether random, drawn from a mixture or
#   taken from the nearest rows, cost far more than heads that were trained together.
# - **The descent earns validity.** Few of the heads' own answers are valid. The tandem network's are much better, at
#   no cost in prediction time, but it too leaves some invalid. After a descent, nearly all are valid.
# - **The rest earns little here.** The estimator also restarts failed and repeated answers from the nearest rows,
#   which mends the last one or two in a thousand. Otherwise, ordinary heads followed by the same descent do about as well
#   on the arm and on ballistics, and a tandem network followed by it does as well on the sine.
#
# On the sine, validity has a price in coverage, because there a centroid lies far from any solution. To measure
# it, we fitted eight points to 1,500 true solutions for each of 20 outcomes. The best points that we found among the
# solutions cost {glue:text}`floor_ratio` times as much as the best free points. Their cost is
# {glue:text}`floor_valid`, and the estimator's is {glue:text}`sine_cost`. So most of its gap to the K heads is the
# price of validity, though it also falls a little short of the best placing.
#
# ### Precision and time
#
# The benchmark's own score, $r_T$, is the mean over test outcomes of the least true error among $T$ answers. For
# $r_1$ we take the first of eight answers, which the learned model picks for a method with no order of its own. For
# $r_{50}$ we ask for fifty, without fitting again. A few hard outcomes dominate these means, so the intervals are
# wide.

# %% tags=["hide-input"]
many = results[results.r_50.notna()].groupby(["task", "method"], sort=False)
scores = many[["r_1", "r_50"]].agg(lambda values: f"{values.mean():.0e} ± {half_width(values):.0e}")
scores.assign(**{"valid of 50 (%)": many.valid_50.agg(interval, 1)})

# %% [markdown]
# Read from the plot in the authors' repository, Neural Adjoint's published $r_1$ and $r_{50}$ are about $10^{-3}$
# and $2 \times 10^{-6}$ on the sine, and $2 \times 10^{-4}$ and $3 \times 10^{-6}$ on the arm. On ballistics, where their
# simulator uses a time grid and ours does not, $r_{50}$ is about $5 \times 10^{-6}$. The estimator is far below
# all of these, but most of the credit goes to its learned forward model. Given that same model, our run of Neural
# Adjoint is also far below them on $r_{50}$. If all that you need is one precise answer, the nearest rows and a
# descent give it with no heads at all.
#
# What Gauss-Newton adds is speed. The table gives the CPU seconds for eight answers to each of 1,000 outcomes, on
# one core, over five sets of outcomes. Neural Adjoint has only eight starts here, where its authors' code has 2,048.
# K heads with no descent are over a hundred times faster than either. The longest of the estimator's fits took
# {glue:text}`fit_seconds:.0f` seconds.

# %% tags=["hide-input"]
times = speed.assign(ratio=speed.adjoint / speed.ours).groupby("task", sort=False)
pd.DataFrame(
    {
        ours: times.ours.agg(interval, 3),
        "Neural Adjoint": times.adjoint.agg(interval, 2),
        "ratio": times.ratio.agg(interval, 0),
    }
)

# %% [markdown]
# ## When the forward model is known
#
# If you have a simulator, pass it as `forward`, and the descent uses it in place of a learned model. It may be
# written in PyTorch or, at the price of finite differences, in NumPy. The pairs are still of use, because they
# show which designs are usual, and they train the heads. Here an arm with seven joints must put its tool at a point
# in space, while the ends of its links keep out of a ball:
#
# ```python
# robot = inverse_tasks.ROBOT
# estimator = sl.InverseRegressor(forward=robot.forward).fit(*robot.pairs(8000, seed))
# poses = estimator.predict(targets, constraint=inverse_tasks.outside_ball)
# ```
#
# With the true model at hand, is it worth learning anything? The rival is the same optimizer from random starts.
# It is given as many as it can finish in the same time, rounded up, and keeps its best eight. We also give it 32.

# %% tags=["hide-input"]
by_method = robot.groupby("method", sort=False)
pd.DataFrame(
    {
        "starts": by_method.starts.mean(),
        "valid and clear (%)": by_method.valid.agg(interval, 1),
        "Oracle-8 cost": by_method.oracle.agg(interval, 1),
        "seconds": by_method.seconds.agg(interval, 1),
    }
)

# %% [markdown]
# Eight random starts take about as long as the estimator does with all its restarts, and a tenth of them get stuck.
# More random starts mend that, at several times the cost, so learning is not needed for validity. They do not mend
# the coverage, because the best eight of 32 still know nothing of one another.
#
# ## Limits
#
# - A learned model is only as good as its data. Answers stay inside the range of the training designs unless you
#   give `bounds`, and the reported error grows where rows are sparse, but it is an estimate and not a guarantee.
# - The learned model is smooth. It blurs a jump in $f$, and it fits badly if a design or an outcome runs over several
#   powers of ten. Take logarithms of such columns first.
# - A descent is local. A large reported error says that no start led to a solution, not that none exists.
#
# **Try next.** Train the opening example's heads with `k = 16`, and see how near the centroids come to the circle.
# Then add a preference to its energy, as in `sl.ResidualEnergy(ring) + (lambda x, y: 0.1 * y[..., 1])`, and
# descend for 50 steps. What happens to the answers' validity, and to their variety?

# %% tags=["hide-input"]
cost = float(sl.oracle_cost(torch.tensor(poses), torch.tensor(y_test)))
live = pd.DataFrame({"task": ["arm"], "method": ours, "oracle": cost})
chapter.agrees(live, "inverse", ["task", "method"], "oracle", margin=0.1 * cost)
chapter.claim("at least 99% of the arm's answers are valid.", valid >= 0.99)
chapter.claim("the far target is marked.", errors[0].max() < 0.01 and errors[1].max() > 0.5)
for rule in (stuck_slider, outside_disc):
    steered = estimator.predict(target, constraint=rule)
    good = inverse.allowed_and_valid(arm, np.array(target), steered, rule)
    chapter.claim(f"with {rule.__name__}, all eight poses are valid and allowed.", good.all())
chapter.glue(
    floor_ratio=interval(floor.valid / floor.free, 2),
    floor_valid=interval(floor.valid, 3),
    sine_cost=interval(by_run.oracle[ours, "sine"], 3),
    fit_seconds=results.fit_seconds.max(),
)
