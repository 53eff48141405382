# %% [markdown]
# # Inverse problems
#
# *This chapter runs as downloaded, with spenlib and its `plot` extra ({doc}`getting_started`).*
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

# %% tags=["parameters"]
seed = 0
device = "cpu"
rows = 8000
steps = 4000

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch

import spenlib as sl

plt.style.use("spenlib.book")
torch.manual_seed(seed)


def claim(text, holds):
    print(f"{'Holds' if holds else 'Does not hold'}: {text}")


def ring(y):
    return y.square().sum(-1, keepdim=True)


cloud, one = torch.randn(4000, 2), torch.ones(1, 1)
heads = sl.KHeads(1, 2, 4, centres=torch.cat([torch.eye(2), -torch.eye(2)]))
sl.train(heads, (ring(cloud), cloud), steps=500, progress=False)
centroids = heads(one)  # a plain network's four answers for x = 1

# %% mystnb={"figure": {"caption": "Left: four heads, trained on the Oracle-4 cost, sit at the centroids of their arcs, and none is a solution. Right: the same four after a descent of the shaded energy. They are still spread out, and each is on the circle.", "name": "centroids"}, "image": {"alt": "Two copies of a circle in four coloured arcs. On the left a dot lies inside each arc. On the right each dot has moved outwards onto its arc, along the floor of a shaded ring-shaped valley."}} tags=["hide-input"]
parts = sl.ResidualEnergy(ring), sl.UniformStarts(4, 2), sl.GaussNewton()
spen = sl.RandomizedSPEN(*parts).eval()
figure, panels = plt.subplots(1, 2, figsize=(5.5, 3), sharey=True)
turn, side = (
    torch.linspace(0, 2 * torch.pi, 800),
    torch.linspace(-1.25, 1.25, 200),
)
circle, plane = (
    torch.stack([turn.cos(), turn.sin()], 1),
    torch.cartesian_prod(side, side),
)
colours = np.array(["C0", "C1", "C2", "C3"])
height = spen.energy(one, plane[None]).view(200, 200).sqrt()
panels[1].contourf(side, side, height, 14, cmap="Greys", alpha=0.45)
panels[1].scatter(*centroids[0].T, s=45, c="none", edgecolors=colours)
for panel, points, title in zip(
    panels,
    [centroids[0], spen(one, start=centroids)[0]],
    ["K heads", "then descent"],
    strict=True,
):
    panel.scatter(
        *circle.T, s=2, c=colours[torch.cdist(circle, points).argmin(1)]
    )
    panel.scatter(*points.T, s=60, c=colours, edgecolors="black", zorder=3)
    panel.set(
        aspect=1,
        title=title,
        xlabel="$y_1$",
        xlim=(-1.25, 1.25),
        ylim=(-1.25, 1.25),
    )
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
# becomes a bowl. For a move $d$ and the residual $r = f(y) - x$, it is $\tfrac12 \lVert r + J d \rVert^2$. Add $\tfrac\mu2 \lVert d \rVert^2$ to
# discourage long moves, and set the gradient $J^\top (r + J d) + \mu d$ to zero. Solving for $d$ gives the Gauss-Newton step:
#
# $$
# y \leftarrow y - (J^\top J + \mu I)^{-1} J^\top r.
# $$ (gaussnewton)
#
# With fewer outcomes than design variables, the bowl is a trough and $J^\top J$ is singular. The *damping* $\mu$
# then chooses the nearest point of the trough. That is just what we want, because a start that moves no further
# than it must keeps its share of the solutions.


# %%
def gauss_newton(f, x, y, steps=5, damping=1e-3):
    for _ in range(steps):
        J = torch.func.jacrev(f)(y)
        H = J.T @ J + damping * torch.eye(len(y))
        y = y - torch.linalg.solve(H, J.T @ (f(y) - x))
    return y


by_hand = torch.stack(
    [gauss_newton(ring, one[0], start) for start in centroids[0]]
)

# %% [markdown]
# The library has the same two parts. Its optimizer also refuses a step that goes uphill, and gives each start its
# own damping, which grows where the tangent proves a poor guide. Any `RandomizedSPEN` accepts starts of your own.

# %%
parts = sl.ResidualEnergy(ring), sl.UniformStarts(4, 2), sl.GaussNewton(5)
spen = sl.RandomizedSPEN(*parts).eval()
solutions = spen(one, start=centroids)[0]
torch.testing.assert_close(solutions, by_hand, atol=1e-3, rtol=0)

# %% tags=["hide-input"]
claim("every centroid misses the circle.", (ring(centroids) < 0.95).all())
claim(
    "every answer is on it after five steps.",
    (ring(solutions) - 1).abs().max() < 1e-5,
)

# %% [markdown]
# ## From pairs alone
#
# Often we have no formula for $f$, only a table of designs and their outcomes. The forward direction has one
# answer, so an ordinary network can learn it. `InverseRegressor` does that, trains $K$ heads to propose starts, and
# descends from them. Here it learns a planar arm with three joints whose base slides up and down. The outcome is
# the position of the tip.


# %% tags=["nbval-ignore-output"]
def arm_points(y):
    """The base, the two joints and the tip of poses (..., 4), as (..., 4, 2)."""
    slider, a, b, c = torch.as_tensor(y).unbind(-1)
    points = [torch.stack([0 * slider, slider], -1)]
    for length, heading in [(0.5, a), (0.5, b - a), (1.0, c - b - a)]:
        link = length * torch.stack([heading.cos(), heading.sin()], -1)
        points.append(points[-1] + link)
    return torch.stack(points, -2)


def tip(y):
    return arm_points(y)[..., -1, :]


def valid(poses, wanted):
    misses = tip(poses).numpy() - np.array(wanted)[:, None]
    return np.square(misses).mean(-1) < 1e-4


random = np.random.default_rng(seed)
y = random.normal(0, [0.25, 0.5, 0.5, 0.5], (rows + 500, 4))
X = tip(y).numpy()
estimator = sl.InverseRegressor(
    k=8, max_steps=steps, random_state=seed, device=device
)
poses = estimator.fit(X[:rows], y[:rows]).predict(X[rows:])
print(f"{poses.shape}: {valid(poses, X[rows:]).mean():.1%} are valid")

# %% [markdown]
# We call an answer *valid* if the true forward model gives it a mean squared error under $10^{-4}$. For this arm,
# which is 2 units long, the tip must be within about 0.014 of its target.
#
# The energy also tells the estimator when it has failed. It reports each answer's expected error, which adds the
# learned model's own uncertainty to the residual. The second target below is far beyond the arm's reach, so its answer
# is the nearest miss. If you do not ask for the errors, such a target brings a warning.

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
# y \leftarrow y - H^{-1} A^\top (A H^{-1} A^\top)^{-1} c.
# $$ (projection)
#
# Of all the moves $d$ that undo the violation to first order, $c + A d = 0$, this is the one with the least $d^\top H d$. It raises the bowl's energy least, so where it can, it runs along the set of
# solutions. Multiplying $c$ by a constant multiplies $A$ too and changes nothing. There is therefore no penalty
# weight to tune, and a constraint may be in any units. The other optimizers use the same move with $H = I$.
#
# That move alone would put every start that breaks a limit exactly on it, and the answers would bunch there. So under a constraint the estimator
# sets its heads aside. It descends from a few hundred training designs, keeps the solutions that are allowed, and starts from their $K$ centroids, which k-means finds.
#
# You may also ask for less. NaN in a request leaves that outcome free, and the answers then spread over its values too.


# %%
def stuck_slider(x, y):
    return y[..., :1]


def low_slider(x, y):
    return y[..., :1].relu()


def outside_disc(x, y):
    joints = arm_points(y)[..., 1:3, :]
    return (0.2 - (joints - torch.tensor([0.9, 0.0])).norm(dim=-1)).relu()


target = [[1.7, 0.3]]
answers = {
    "8 answers": estimator.predict(target),
    "50 answers": estimator.predict(target, k=50),
    "the slider is stuck": estimator.predict(target, constraint=stuck_slider),
    "the slider is at most 0": estimator.predict(
        target, constraint=low_slider
    ),
    "joints avoid the disc": estimator.predict(
        target, constraint=outside_disc
    ),
    "only the height is asked": estimator.predict([[np.nan, 0.3]]),
}

# %% mystnb={"figure": {"caption": "One fitted model, asked six ways for the same target. The poses are drawn with the true geometry, which the model never saw. The disc binds only the joints, so links may cross it."}, "image": {"alt": "Six panels of three-link arms. In five, the tips all meet at a star. The first has eight poses and the second fifty. In the third all start from one point, in the fourth from various points below it, and in the fifth their joints avoid a grey disc. In the sixth the tips lie along a level line through the star."}} tags=["hide-input"]
figure, panels = plt.subplots(
    3, 2, figsize=(5.5, 6.2), sharex=True, sharey=True
)
for panel, (title, found) in zip(panels.flat, answers.items(), strict=True):
    points, many = arm_points(torch.tensor(found[0])), len(found[0]) > 8
    panel.axvline(0, c="0.8", lw=3, zorder=0)
    panel.plot(
        *points.permute(2, 1, 0),
        "o-",
        c="C0",
        ms=3,
        lw=1,
        alpha=0.3 if many else 0.8,
    )
    panel.plot(*target[0], "*", c="black", ms=12)
    panel.set(aspect=1, title=title)
panels[2, 0].add_patch(plt.Circle((0.9, 0), 0.2, color="0.8"))
panels[2, 1].axhline(0.3, c="black", ls=":", lw=1)
figure.supxlabel("across", fontsize="medium")
figure.supylabel("up", fontsize="medium")
plt.show()

# %% tags=["hide-input"]
claim(
    "at least 99% of the answers are valid.",
    valid(poses, X[rows:]).mean() >= 0.99,
)
claim(
    "the far target is marked.", errors[0].max() < 0.01 < 0.5 < errors[1].max()
)
for rule in (stuck_slider, low_slider, outside_disc):
    steered = estimator.predict(target, constraint=rule)
    allowed = rule(target, torch.tensor(steered)).abs().max() < 1e-4
    good = allowed and valid(steered, target).all()
    claim(f"with {rule.__name__}, every pose is valid and allowed.", good)
across, up = tip(answers["only the height is asked"][0]).T
claim(
    "with one outcome free, the tips are level and spread out.",
    (up - 0.3).abs().max() < 0.01 and across.max() - across.min() > 0.2,
)

# %% [markdown]
# ## Your own simulator, in your own units
#
# If you have the forward model, pass it as `forward`, and the descent uses it in place of a learned one. It may be written in PyTorch or, at the price of
# finite differences, in NumPy. The pairs are still of use, because they show which designs are usual and they train the heads.
#
# Columns need no scaling for the answers to be right. But the answers are spread by distance in your units, so if one column is in pascals and another in
# metres, pass `standardize=True` to count them alike.
#
# Here a resistor of 100 ohms to a megohm and a capacitor of a nanofarad to ten microfarads make a filter, and we want it to cut off at 50 hertz. These columns run
# over powers of ten, and a regression fits them better on logarithmic axes. So the estimator works with their logarithms, and spreads the answers by their ratios.


# %% tags=["nbval-ignore-output"]
def cutoff(y):
    return 1 / (2 * np.pi * y[..., :1] * y[..., 1:])


components = 10 ** random.uniform([2, -9], [6, -5], (2000, 2))
designer = sl.InverseRegressor(
    k=3, forward=cutoff, max_steps=500, random_state=seed
)
filters = designer.fit(cutoff(components), components).predict([[50.0]])[0]
for ohms, farads in filters:
    print(f"{ohms:9.0f} ohms with {farads:.2e} farads")

# %% tags=["hide-input"]
claim("all three cut off at 50 hertz.", np.allclose(cutoff(filters), 50, 1e-4))
claim("they differ over tenfold.", np.ptp(np.log10(filters[:, 0])) > 1)

# %% [markdown]
# Suppose that the resistor may have at most 5,000 ohms. It is tempting to write the violation as `y - 5000`, but that is zero only at 5,000, so it is an *equality*.
# A *cap* must be zero everywhere below its limit, which `relu` arranges. In NumPy, write `np.maximum(y - 5000, 0)`.


# %% tags=["nbval-ignore-output"]
def exactly_5000(x, y):
    return y[..., 0] - 5000


def at_most_5000(x, y):
    return (y[..., 0] - 5000).relu()


fixed = designer.predict([[50.0]], constraint=exactly_5000)[0]
capped = designer.predict([[50.0]], constraint=at_most_5000)[0]
print("equality:", fixed[:, 0].round(), "ohms")
print("cap:     ", np.sort(capped[:, 0]).round(), "ohms")

# %% tags=["hide-input"]
claim("the equality leaves one filter.", np.allclose(fixed[:, 0], 5000))
claim(
    "under the cap, all three are valid, apart and clear of the limit.",
    np.allclose(cutoff(capped), 50, 1e-4)
    and np.diff(np.log(np.sort([*capped[:, 0], 5000]))).min() > 0.1,
)

# %% [markdown]
# ## A costly simulator
#
# A descent calls `forward` dozens of times for each answer. If one run takes an hour, you can afford neither that nor a large table. A model $m$ learned from a small
# table is rough, and a descent on it cannot see its error. But one run of the true $f$ at an answer $y_0$ measures that error, the *defect* $d = f(y_0) - m(y_0)$. The defect
# is much the same nearby, so we descend again from $y_0$, and solve
#
# $$
# m(y) + d = x .
# $$ (defect)
#
# This is *defect correction*. It takes its slopes from $m$, so it needs no gradient of $f$, and it can be repeated. The estimator also lets $d$ vary with $y$: it refits the last
# layer of $m$ to all the runs for that target, so the $K$ answers help one another.
#
# Pass the true model as `simulator`, and the most runs that each answer may have as `calls`. The simulator is given a NumPy array with one design a row, a whole batch at a time, so it
# may run them in parallel. Here the arm is learned from only 50 rows, in a short fit. {doc}`inverse_study` has the figures for the default one.


# %% tags=["nbval-ignore-output"]
def simulator(designs):
    print(f"running {len(designs)} designs")
    return tip(designs).numpy()


rough = sl.InverseRegressor(k=8, max_steps=1000, random_state=seed)
wanted = X[rows : rows + 100]
before, _ = rough.fit(X[:50], y[:50]).predict(wanted, return_error=True)
after, errors = rough.predict(
    wanted, simulator=simulator, calls=3, return_error=True
)
for name, poses in {"before": before, "after": after}.items():
    misses = tip(poses).numpy() - wanted[:, None]
    near = np.linalg.norm(misses, axis=-1) < 0.001
    print(f"{name}: {near.mean():.0%} are within 0.001")

# %% tags=["hide-input"]
claim("three runs bring over 80% within 0.001.", near.mean() > 0.8)
claim("the errors are the true misses.", np.allclose(errors, abs(misses)))

# %% [markdown]
# Every design that comes back is one that was run, so its error is a measurement and not an estimate. The last run only checks, so three runs make two corrections, and `calls=1` just ranks the
# answers by their true errors. An answer that needs no more correction gets no more runs.
#
# Let the simulator return NaN where a run fails. That answer then keeps its best earlier run or, if it has none, comes last with an infinite error. The others go on.

# %% [markdown]
# ## Designs that lie on a surface
#
# The shares of three metals in an alloy sum to one. Every row of the table lies on that plane, so the table says nothing about the space beside it. A descent that
# knew only $f$ would wander into that space, where a learned model is guessing and the designs cannot be made.
#
# So the estimator also looks for polynomials $g$ that are nearly zero at every training design, for the size of their slopes. Each one that it finds is one
# more residual in the energy {eq}`residual`, and the same Gauss-Newton steps solve $f(y) = x$ and $g(y) = 0$ together. This serves for circles, spheres and
# repeated columns too. Designs that fill a volume have no such equations, and `manifold=False` turns them off.


# %% tags=["nbval-ignore-output"]
def strength(y):
    return 200 + 300 * y[..., :1] + 800 * y[..., 1:2] * y[..., 2:]


shares = random.dirichlet([1, 1, 1], 1000)
foundry = sl.InverseRegressor(k=3, max_steps=500, random_state=seed)
alloys = foundry.fit(strength(shares), shares).predict([[380.0]])[0]
for alloy in alloys:
    print(f"{alloy.round(3)} sums to {alloy.sum():.6f}")

# %% tags=["hide-input"]
claim(
    "all three have a strength of 380.",
    np.allclose(strength(alloys), 380, 0.01),
)
claim("their shares sum to one.", np.allclose(alloys.sum(1), 1))

# %% [markdown]
# {doc}`inverse_study` compares the estimator with its rivals, and measures what each of its parts earns.
#
# ## Limits
#
# - A learned model is only as good as its data. Answers stay inside the range of the training designs unless you give `bounds`. The reported error grows where
#   rows are sparse, but it is an estimate and not a guarantee.
# - Every row is fitted. One wrong value, such as −9999, can spoil the whole model, so `fit()` warns of far rows and lists them in `outliers_`. Drop those that are errors.
# - A surface is found only if polynomials describe it: of degree 10 for two design columns, 4 for six and 2 for ten, given a thousand rows or so. Beyond 21 columns, only
#   planes and sums of squares are found. Prediction on a surface takes ten or more times as long.
# - The learned model is smooth, so it blurs a jump in $f$ and is less exact all around it.
# - A constraint or a free outcome costs about ten milliseconds a target, for the sample of solutions. If a cap allows under about 3% of the solutions, some answers may still lie on its limit.
# - Correction takes each run at its word. With a noisy simulator, the answers are only as precise as one run, and the best of several runs looks better than it is.
# - A descent is local. A large reported error says that no start led to a solution, not that none exists.
#
# ## Exercises
#
# 1. Split the unit circle into $K$ equal arcs. How far from the centre is each arc's centroid? How large must $K$ be before the centroids are valid?
# 2. Energies add. Give the circle's energy a preference for low points, and descend for 50 steps. What happens to the answers' validity, and to their variety?

# %% [markdown]
# **Solution 1.** An arc has the half-angle $a = \pi / K$, and the mean of $\cos t$ over it is $\sin(a) / a$. That is the centroid's distance from the centre. The code finds the first $K$ at which its
# squared residual is under $10^{-4}$.

# %% Solution to exercise 1 tags=["hide-cell"]
counts = np.arange(2, 100)
radius = np.sinc(1 / counts)
print(f"K = 4 gives a radius of {radius[2]:.3f}")
print(f"valid from K = {counts[(radius**2 - 1) ** 2 < 1e-4][0]}")

# %% [markdown]
# **Solution 2.** The circle now slopes, so the answers slide round to its lowest point, and their variety is lost. The slope also pulls them slightly off the circle. To keep both, state a preference
# as a constraint.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
energy = sl.ResidualEnergy(ring) + (lambda x, y: 0.1 * y[..., 1])
tilted = sl.RandomizedSPEN(energy, sl.UniformStarts(4, 2), sl.GaussNewton(50))
print(tilted.eval()(one, start=centroids)[0].round(decimals=2))

# %% [markdown]
# **Try next.** See how the answers fare with a tenth of the data. Change `rows` at the top or, in a clone, run:
#
# ```bash
# python3 run.py reproduce inverse -p rows 800
# ```
