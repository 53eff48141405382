# %% [markdown]
# # Energies trained end to end: Figure 2
#
# *This chapter runs as downloaded, with spenlib and its `plot` extra ({doc}`getting_started`).*
#
# Likelihood training never sees the optimizer that will make the predictions, nor the cost that will judge them. What if the energy is trained
# for exactly that optimizer and that cost?

# %% tags=["parameters"]
seed = 0
device = "cpu"
k = 8
descent_steps = 10
steps = 2000
learning_rate = 0.02
columns = 2

# %%
import copy

import matplotlib.pyplot as plt
import torch

import spenlib as sl
from spenlib import plots
from spenlib.sliders import Sliders

plt.style.use("spenlib.book")
torch.manual_seed(seed)
mixture = sl.datasets.ConditionalMixture()
x, y = (part.to(device) for part in mixture.sample(2000))
x_test, y_test = (part.to(device) for part in mixture.sample(2000))


def claim(text, holds):
    print(f"{'Holds' if holds else 'Does not hold'}: {text}")


# %% [markdown]
# ## A descent is a network
#
# Drop $K$ marbles at random on a landscape, and let each roll downhill for a moment. Where they stop depends smoothly on the shape of the
# landscape. So if one stops a little to the left of a target, we can work out how to tilt the ground so that next time it stops nearer.
#
# This is the **randomized structured prediction energy network** (SPEN) of {cite:t}`belanger2017`. It draws a start $y^0$ uniformly from the unit
# square, and takes $T = 10$ steps of gradient descent on the energy:
#
# $$
# y^{t} = y^{t-1} - \eta_t \nabla_y E_x(y^{t-1}).
# $$ (descent)
#
# Written out, or *unrolled*, the ten steps are ten layers of a network whose parameters $\theta$ are the energy's weights and the step sizes $\eta_t$.
# In PyTorch, `create_graph=True` makes the slope itself something that can be differentiated.


# %%
def descend(energy, x, y, step_sizes):
    y = y.clone().requires_grad_()
    for step_size in step_sizes:
        total = energy(x, y).sum()
        (slope,) = torch.autograd.grad(total, y, create_graph=True)
        y = y - step_size * slope
    return y


# %% [markdown]
# ## The gradient goes to the winner
#
# We want to minimise the expected Oracle-K cost {eq}`oracle` of $K$ such descents. Two facts give its gradient. First, the starts do not depend on
# $\theta$, so the gradient of the expectation over starts is the expectation of the gradient. Second, a small change in $\theta$ almost never changes
# which descent $k^*$ ends nearest to the target, so the gradient of the minimum is that of the winner's cost:
#
# $$
# \begin{aligned}
# &\nabla_\theta\, \mathbb{E} \min_k \Delta(y^T_k, y^*) \\
# &\qquad = \mathbb{E}\, \nabla_\theta \min_k \Delta(y^T_k, y^*) \\
# &\qquad = \mathbb{E}\, \nabla_\theta \Delta(y^T_{k^*}, y^*).
# \end{aligned}
# $$ (winner)
#
# Each target pulls on its nearest prediction and leaves the others alone, which is what spreads them out. With $K = 8$ the paper calls this end-to-end
# training **E2E-8**. It needs no sampler and no normaliser.
#
# On its way back through one step of {eq}`descent`, the gradient is multiplied by
#
# $$
# \frac{\partial y^{t}}{\partial y^{t-1}} = I - \eta_t \nabla_y^2 E_x(y^{t-1}).
# $$ (curvature)
#
# So training sees the energy's second derivative. That of a network of rectified linear units is zero almost everywhere, which is why the
# multi-layer perceptron (MLP) of {eq}`hyper` now uses their smooth cousin, softplus. Here is the whole of training, for the first few hundred updates.

# %%
energy = sl.HyperEnergy(5, 2, hidden=32).to(device)
log_sizes = torch.full((descent_steps,), 0.05, device=device).log()
adam = torch.optim.Adam(
    [*energy.parameters(), log_sizes.requires_grad_()], 0.01
)
history = {}
for update in range(321):
    if update in (0, 5, 10, 20, 40, 80, 160, 320):
        history[update] = copy.deepcopy(energy), log_sizes.detach().clone()
    rows = torch.randint(len(x), (32,))
    start = torch.rand(32, k, 2, device=device)
    loss = sl.oracle_cost(
        descend(energy, x[rows], start, log_sizes.exp()), y[rows]
    )
    adam.zero_grad()
    loss.backward()
    adam.step()

# %% [markdown]
# The library's `RandomizedSPEN` joins the same three parts: an energy, starts and an optimizer. Given the same step sizes and starts, it makes the
# same predictions as our function, and the same gradient.


# %%
def as_model(energy, log_sizes):
    optimizer = sl.GradientDescent(descent_steps)
    optimizer.log_step_sizes.data = log_sizes.detach()
    starts = sl.UniformStarts(k, 2)
    return sl.RandomizedSPEN(energy, starts, optimizer).to(device)


results = []
for ends in (
    descend(energy, x[rows], start, log_sizes.exp()),
    as_model(energy, log_sizes)(x[rows], start=start),
):
    cost = sl.oracle_cost(ends, y[rows])
    results.append((ends, torch.autograd.grad(cost, energy.hyper.weight)))
torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)

# %% tags=["hide-input", "nbval-ignore-output"]


def draw(update):
    model = {"MLP": as_model(*history[update]).eval()}
    shown = x_test[:2], y_test[:2]
    plots.energy_panels(model, *shown, trajectories=True, extent=(0, 1, 0, 1))


Sliders(
    draw,
    {"updates": list(history)},
    "Training, from the same starts in every frame. Watch one broad basin "
    "gather the descents, and then stretch and split to follow the targets.",
    "Two heat maps of an energy, with descents that end near red targets.",
)

# %% [markdown]
# ## Both energies, fully trained
#
# `train` runs the same loop with a schedule for the learning rate. We train the MLP, and the Gaussian mixture model (GMM) of {eq}`gmm`. The starts' `region` is the paper's unit square. Without it, the model would fit a box to the targets.

# %% tags=["nbval-ignore-output"]
energies = {"GMM": sl.GMMEnergy(5, 2), "MLP": sl.HyperEnergy(5, 2, hidden=32)}
models, costs = {}, {}
for name, energy in energies.items():
    starts = sl.UniformStarts(k, 2, region=sl.Box(0, 1))
    parts = energy, starts, sl.GradientDescent(descent_steps)
    model = models[name] = sl.RandomizedSPEN(*parts).to(device)
    sl.train(
        model, (x, y), steps=steps, batch_size=32, learning_rate=learning_rate
    )
    costs[name] = sl.oracle_cost(model(x_test), y_test)
    print(f"{name}: Oracle-{k} cost {costs[name]:.4f}")

# %% mystnb={"figure": {"caption": "Our version of the paper's Figure 2: energies trained on the Oracle-K cost, on test inputs. The white predictions spread over both clusters, and do not meet at the bottom of a basin.", "name": "figure-2"}, "image": {"alt": "Two rows of heat maps, GMM above and MLP below. Black paths run from scattered starts to white dots, which are spread over the two clusters of red targets."}} tags=["hide-input"]
shown = x_test[:columns], y_test[:columns]
plots.energy_panels(models, *shown, trajectories=True, extent=(0, 1, 0, 1))
plt.show()

# %% tags=["hide-input"]
modes = mixture.means(x_test)
for name, model in models.items():
    path = model(x_test, trajectory=True)
    downhill = model.energy(x_test, path[-1]) < model.energy(x_test, path[0])
    near = torch.cdist(path[-1], modes).amin(-1) < 3 * mixture.sigma
    claim(
        f"over 95% of {name} descents go down.", downhill.float().mean() > 0.95
    )
    claim(
        "over 90% of them end within 3σ of a mode.", near.float().mean() > 0.9
    )
two_modes = sl.oracle_cost(modes, y_test)
claim(
    "both cost less than the two true modes.", max(costs.values()) < two_modes
)

# %% [markdown]
# Two predictions at one point are worth no more than one. So training chooses step sizes that stop the descents early, while they are still spread
# over each cluster. This energy is not a log density. It is a means of carrying uniform starts to good places.
#
# ## Exercises
#
# 1. If stopping early is the point, then descending further should make the predictions worse. Test that on the trained MLP.
# 2. The model was trained with `k` starts. Without training again, ask it for 2 answers and for 64. What do they cost?

# %% [markdown]
# **Solution 1.** They get far worse. A line search runs on towards the minima, where the predictions merge.

# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
model = models["MLP"]
longer = sl.RandomizedSPEN(model.energy, model.starts, sl.LineSearch(100))
cost = sl.oracle_cost(longer.eval()(x_test[:500]), y_test[:500])
print(f"as trained {costs['MLP']:.4f}, run to the bottom {cost:.4f}")

# %% [markdown]
# **Solution 2.** Each start descends by itself, so any number of them will do. More answers cost less, since the oracle has more to choose from.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
for count in (2, k, 64):
    start = torch.rand(len(x_test), count, 2, device=device)
    cost = sl.oracle_cost(model(x_test, start=start), y_test)
    print(f"{count} answers cost {cost:.4f}")

# %% [markdown]
# **Try next.** With one answer, the best place is the midpoint again. Change `k` at the top or, in a clone, run:
#
# ```bash
# python3 run.py reproduce figure2 -p k 1
# ```
