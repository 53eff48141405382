# %% [markdown]
# # Parts of your own
#
# *This chapter runs as downloaded, with spenlib and its `plot` extra ({doc}`getting_started`).*
#
# Every model in this book is made of a few parts, and you can replace any of them. Here is a whole example of each. As elsewhere, `B` is the size of a batch, `K` the number of answers and `D` the size of each.
#
# The first five share one problem. A ship knows only its distance $x$ from a lighthouse at the origin, so it may be anywhere on a circle. We want six guesses that cover that circle.

# %% tags=["parameters"]
seed = 0
device = "cpu"
steps = 150

# %%
import itertools

import torch
from torch import nn

import spenlib as sl

torch.manual_seed(seed)
y = torch.randn(2000, 2, device=device)
x = y.norm(dim=1, keepdim=True)
costs = {}


def fit(name, energy, starts, optimizer):
    model = sl.RandomizedSPEN(energy, starts, optimizer).to(device)
    sl.train(model, (x[500:], y[500:]), steps=steps, learning_rate=0.05)
    costs[name] = sl.oracle_cost(model(x[:500]), y[:500])
    print(f"{name}: Oracle-6 cost {costs[name]:.2f}")
    return model


# %% [markdown]
# ## An energy
#
# An energy is any function or module from `x` of shape `(B, ...)` and `y` of shape `(B, K, D)` to energies `(B, K)`. It must treat the `K` answers separately, and be smooth enough to have a second derivative in `y`. If it is a
# module, its parameters are trained. This one is a circular valley, whose radius is a learned multiple of $x$.


# %% tags=["nbval-ignore-output"]
class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(0.3))

    def forward(self, x, y):
        radius = (y.square().sum(-1) + 1e-6).sqrt()
        return (radius - self.factor * x).square() / 2


anywhere = sl.UniformStarts(6, 2, region=sl.Box(-2, 2))
plain = fit("energy", Ring(), anywhere, sl.GradientDescent(5, step_size=0.3))

# %% [markdown]
# A `step_size` that you give for your own energy applies to $y$ as it is. Left out, it is fitted to the energy's slope across the `region`, so that metres and millimetres train alike. To run a large network on `x` once
# instead of at every step, pass it to `RandomizedSPEN` as `encoder`.
#
# ## An energy in closed form
#
# A descent asks for the slope many times for the same $x$. If you know that slope, subclass `ClosedFormEnergy`. Its method `condition` does the work on $x$ once, and returns a `Landscape` of two
# functions of $y$ alone: the energy and its gradient. This saves a pass of autograd at every step. Check the gradient against autograd, because nothing else will.


# %% tags=["nbval-ignore-output"]
class FastRing(sl.ClosedFormEnergy):
    def __init__(self):
        super().__init__(y_dim=2)
        self.factor = nn.Parameter(torch.tensor(0.3))

    def condition(self, x):
        wanted = self.factor * x

        def radius(y):
            return (y.square().sum(-1) + 1e-6).sqrt()

        return sl.Landscape(
            energy=lambda y: (radius(y) - wanted).square() / 2,
            gradient=lambda y: (1 - wanted / radius(y))[..., None] * y,
        )


landscape = FastRing().to(device).condition(x[:3])
points = torch.randn(3, 6, 2, device=device, requires_grad=True)
(slope,) = torch.autograd.grad(landscape.energy(points).sum(), points)
torch.testing.assert_close(landscape.gradient(points), slope)
fast = fit(
    "closed form", FastRing(), anywhere, sl.GradientDescent(5, step_size=0.3)
)

# %% [markdown]
# ## Starts
#
# Starts are a module from `x` and a `generator` to points `(B, K, D)`. Draw any randomness from that generator, so that runs can be repeated. Independent starts bunch up on the circle. These are spokes at equal angles,
# all turned by one random amount.


# %% tags=["nbval-ignore-output"]
class Spokes(nn.Module):
    def forward(self, x, *, generator=None):
        offset = torch.rand(len(x), 1, generator=generator).to(x)
        angles = 2 * torch.pi * (offset + torch.arange(6).to(x) / 6)
        return torch.stack([angles.cos(), angles.sin()], -1)


spokes = fit(
    "starts", FastRing(), Spokes(), sl.GradientDescent(5, step_size=0.3)
)

# %% [markdown]
# ## An optimizer
#
# An optimizer is a module that takes a `Landscape`, the starts and a generator, and *yields* the point after each step. Its parameters are trained with the energy's. Passing each step through `landscape.allowed`
# makes it obey any constraint given at test time. This one is Heun's method, which averages the slope here and the slope where a plain step would land.


# %% tags=["nbval-ignore-output"]
class Heun(nn.Module):
    def __init__(self, count=3):
        super().__init__()
        self.log_sizes = nn.Parameter(torch.full((count,), -0.5))

    def forward(self, landscape, y, generator=None):
        for size in self.log_sizes.exp():
            here = landscape.gradient(y)
            ahead = landscape.gradient(y - size * here)
            y = landscape.allowed(y, y - size * (here + ahead) / 2)
            yield y


heun = fit("optimizer", FastRing(), Spokes(), Heun())
north = heun(x[:100], constraint=lambda x, y: (-y[..., 1]).relu())

# %% [markdown]
# ## A cost
#
# A cost maps two tensors of shape `(..., D)` to `(...)`. By default it is the squared distance. Suppose that a miss matters only if the ship is north of the lighthouse, where the rocks are. `train` passes on to the loss whatever
# `loss_options` returns for the share of training that is done. We train the same model on each cost. Its starts are learned, so they are free to gather in the north.


# %% tags=["nbval-ignore-output"]
def northern(predictions, targets):
    return (predictions - targets).square().sum(-1) * (targets[..., 1] > 0)


errors = {}
for cost in (sl.squared_distance, northern):
    starts = sl.LearnedStarts(6, 2, region=sl.Box(-2, 2))
    optimizer = sl.GradientDescent(5, step_size=0.3)
    model = sl.RandomizedSPEN(FastRing(), starts, optimizer).to(device)
    sl.train(
        model,
        (x[500:], y[500:]),
        steps=steps,
        learning_rate=0.05,
        loss_options=lambda done, cost=cost: {"cost": cost},
    )
    errors[cost] = sl.oracle_cost(model(x[:500]), y[:500], cost=northern)
    print(f"trained on {cost.__name__}: northern cost {errors[cost]:.3f}")

# %% [markdown]
# ## A solver
#
# For direct loss, a structure is any function from scores `(B, ...)` to the best allowed tensor of zeros and ones, of the same shape. It needs no gradient, so it may call any library. This one packs a knapsack: it
# chooses the items of greatest total score that weigh at most 10. With six items, we can simply try every subset.

# %%
weights = torch.tensor([6.0, 5, 4, 3, 2, 1], device=device)
subsets = torch.tensor(list(itertools.product([0.0, 1], repeat=6))).to(device)
allowed = subsets[subsets @ weights <= 10]


def knapsack(scores):
    chosen = torch.where(allowed.bool(), scores[:, None], 0)
    return allowed[chosen.sum(-1).argmax(1)]


# %% [markdown]
# We hide the items' values, and train a linear model to predict scores that pack well. The cost of an item is minus its value. The *regret* is the share of the best total value that a packing loses.

# %% tags=["nbval-ignore-output"]
features = torch.randn(1500, 4, device=device)
values = (features @ torch.randn(4, 6, device=device) / 2).exp()
best = knapsack(values)


def learn(loss_for):
    """Train on the first 1,000 rows, and pack the others."""
    network = nn.Linear(4, 6).to(device)
    adam = torch.optim.Adam(network.parameters(), 0.1)
    for _ in range(steps):
        rows = torch.randint(1000, (64,))
        adam.zero_grad()
        scores = network(features[rows])
        sl.direct_loss(scores, loss_for(rows), knapsack, samples=4).backward()
        adam.step()
    return knapsack(network(features[1000:]).detach())


def regret(packed):
    return 1 - (packed * values[1000:]).sum() / (best * values)[1000:].sum()


packed = learn(lambda rows: -values[rows])
blind = knapsack(values[:1000].mean(0, keepdim=True))
print(
    f"regret {regret(packed):.1%}; with one packing for all {regret(blind):.1%}"
)

# %% [markdown]
# ## A loss
#
# A loss that is not a sum of costs is an object with two methods. Calling it gives the loss of each solution. Its `argmax` gives the solutions that maximise their score plus $\epsilon$ times their loss. This one is 1 unless the
# packing is exactly the best one. Then only two candidates matter: the best packing itself, and the one with the highest score, which pays the penalty if it is any other. That holds for a negative $\epsilon$, which is the default.


# %% tags=["nbval-ignore-output"]
class AllOrNothing:
    def __init__(self, truth):
        self.truth = truth

    def __call__(self, y):
        return (y != self.truth).any(-1).float()

    def argmax(self, scores, epsilon, structure):
        top = structure.argmax(scores)
        lead = (scores * (top - self.truth)).sum(-1, keepdim=True)
        return torch.where(lead + epsilon > 0, top, self.truth)


exact = learn(lambda rows: AllOrNothing(best[rows]))
wrong = AllOrNothing(best[1000:])
print(
    f"wrong packings: {wrong(exact).mean():.0%}, against {wrong(blind).mean():.0%}"
)


# %% tags=["hide-input"]
def claim(text, holds):
    print(f"{'Holds' if holds else 'Does not hold'}: {text}")


claim("the valley's radius is learned.", 0.7 < plain.energy.factor < 1.3)
claim(
    "spokes cover better than independent starts.",
    costs["starts"] < 0.7 * costs["closed form"],
)
claim(
    "the optimizer does as well as plain descent.",
    costs["optimizer"] < 1.2 * costs["starts"],
)
claim("it obeys a constraint.", north[..., 1].min() > -1e-4)
claim(
    "training on the northern cost lowers it by over a third.",
    errors[northern] < errors[sl.squared_distance] / 1.5,
)
claim(
    "the learned packing halves the regret.",
    regret(packed) < regret(blind) / 2,
)
claim(
    "the new loss is learned too.",
    wrong(exact).mean() < wrong(blind).mean() - 0.2,
)

# %% [markdown]
# ## Exercises
#
# 1. The best radius for the spokes is not the circle's. What did the model learn, and why is it under 1?
# 2. The solver avoids any item whose score is minus infinity, so `k_best` can use it. List the three best packings of the first row, and check them against every subset.

# %% [markdown]
# **Solution 1.** Each guess serves a sixth of the circle, and does best at the centroid of that arc. For the half-angle $a = \pi / 6$, the centroid's radius is $\sin(a) / a$. This short training
# comes near to that.

# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
ratio = spokes(x).norm(dim=-1).mean() / x.mean()
print(f"learned {ratio:.2f}, centroid {torch.tensor(1 / 6).sinc():.2f}")

# %% [markdown]
# **Solution 2.** `k_best` forbids items and calls the solver again, so it needs nothing but the function. Its totals are the three highest of all the allowed subsets.

# %% Solution to exercise 2 tags=["hide-cell"]
found, totals = sl.k_best(values[:1], knapsack, 3)
print(torch.allclose(totals[0], (allowed @ values[0]).topk(3).values))

# %% [markdown]
# **Try next.** See which parts learn in a few steps. Change `steps` at the top or, in a clone, run:
#
# ```bash
# python3 run.py reproduce extending -p steps 20
# ```
