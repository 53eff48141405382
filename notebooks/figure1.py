# %% [markdown]
# # Energies fitted by likelihood: Figure 1
#
# *This chapter runs as downloaded, with spenlib and its `plot` extra ({doc}`getting_started`).*
#
# The classical route to several answers is to learn the density of $y$ given $x$, and then look for its peaks. How can that be done when
# the density is a neural network?

# %% tags=["parameters"]
seed = 0
device = "cpu"
steps = 600
learning_rate = 0.02
columns = 2

# %%
import matplotlib.pyplot as plt
import torch

import spenlib as sl
from spenlib import plots

plt.style.use("spenlib.book")
torch.manual_seed(seed)


def claim(text, holds):
    print(f"{'Holds' if holds else 'Does not hold'}: {text}")


# %% [markdown]
# ## Energies
#
# It is often easier to judge an answer than to produce one. A *structured prediction energy network* (SPEN) is such a judge. It gives each
# candidate $y$ a number $E_x(y)$, its **energy**, which is low for good answers, and it predicts by going downhill in $y$. Any energy
# defines a density, in which lower energy means more likely:
#
# $$
# \begin{aligned}
# p(y \mid x) &= e^{-E_x(y)} / Z_x, \\
# Z_x &= \textstyle\int e^{-E_x(y)} \, dy.
# \end{aligned}
# $$ (gibbs)
#
# {cite:t}`belanger2017` compare two energies. The first is a Gaussian mixture model (**GMM**), which has the same form as the
# truth {eq}`mixture`, with learned constants:
#
# $$
# \begin{aligned}
# E_x(y) &= -\log \textstyle\sum_{i=1}^2 \tfrac12 N(y;\ m_i,\ \sigma_i^2 I), \\
# m_i &= A_i x + b_i.
# \end{aligned}
# $$ (gmm)
#
# The second is a multi-layer perceptron (**MLP**), which knows nothing of clusters. It is a *hypernetwork*, which means that the weights
# $A_1(x)$ and the bias $b_1(x)$ of its first layer are themselves affine functions of the input. Here the activation $g$ is the
# rectified linear unit (ReLU), $\max(0, \cdot)$.
#
# $$
# \begin{aligned}
# h &= g\bigl(A_1(x)\, y + b_1(x)\bigr), \\
# E_x(y) &= a_3^\top g(A_2 h + b_2).
# \end{aligned}
# $$ (hyper)
#
# ## The gradient of the likelihood
#
# To fit the weights $\theta$, we minimise $-\log p(y^* \mid x) = E_x(y^*) + \log Z_x$ over the targets $y^*$. The integral $Z_x$ is out of reach
# in general, but its gradient is not. Differentiate under the integral sign, and the density itself appears:
#
# $$
# \begin{aligned}
# \nabla_\theta \log Z_x &= \frac{1}{Z_x} \int \nabla_\theta\, e^{-E_x(y)} \, dy \\
# &= -\int \frac{e^{-E_x(y)}}{Z_x} \nabla_\theta E_x(y) \, dy \\
# &= -\mathbb{E}_{y \sim p}\, \nabla_\theta E_x(y).
# \end{aligned}
# $$
#
# So the gradient that we need is
#
# $$
# \nabla_\theta E_x(y^*) - \mathbb{E}_{y \sim p}\, \nabla_\theta E_x(y).
# $$ (smle)
#
# In words, push the energy down at the data and up at the model's own samples. When the samples look like the data, the two pushes cancel
# and learning stops. All that remains is to draw the samples.
#
# ## Hamiltonian Monte Carlo
#
# Think of the energy as a landscape, and of $y$ as a puck that slides on it with no friction. Kick the puck in a random direction, let it slide
# for a while, stop it, and repeat. It spends most of its time in the valleys, and a hard kick sometimes takes it up a slope. This is Hamiltonian
# Monte Carlo (HMC), as reviewed by {cite:t}`neal2011`, and the stopping points turn out to be draws from {eq}`gibbs`.
#
# The kick is a momentum $r \sim N(0, I)$. The slide is simulated by *leapfrog* steps of size $h$. Each lets the slope act for half a step,
# moves the puck, and lets the new slope act for the other half:
#
# $$
# \begin{aligned}
# r &\leftarrow r - \tfrac h2 \nabla E(y), \\
# y &\leftarrow y + h r, \\
# r &\leftarrow r - \tfrac h2 \nabla E(y).
# \end{aligned}
# $$ (leapfrog)


# %%
def slope(energy, y):
    y = y.detach().requires_grad_()
    return torch.autograd.grad(energy(y).sum(), y)[0]


def leapfrog(energy, y, r, h, count):
    for _ in range(count):
        r = r - h / 2 * slope(energy, y)
        y = y + h * r
        r = r - h / 2 * slope(energy, y)
    return y, r


# %% [markdown]
# A real puck would keep its total energy $H = E(y) + \lVert r \rVert^2 / 2$. Ours does not quite, because its steps are finite, and that would
# bias the draws. The cure is to *accept* the end point with probability
#
# $$
# \min\bigl(1,\ e^{H - H'}\bigr),
# $$ (accept)
#
# where $H'$ is the total at the end, and otherwise to stay put. Here is why that is exact.
#
# 1. If $y$ follows {eq}`gibbs`, then after the kick the pair $(y, r)$ has a density proportional to $e^{-H}$.
# 2. Each line of {eq}`leapfrog` shifts one variable by a function of the other. Such a shear preserves volume, so densities need no correction.
# 3. The steps are symmetric in time. From the end point, with its momentum reversed, they lead back to the start.
# 4. So the flow from start to end is $e^{-H} \min(1, e^{H - H'}) = \min(e^{-H}, e^{-H'})$, and the flow back is the same. Every move
#    is balanced by its reverse, and the distribution does not change.


# %%
def hmc_move(energy, y, h, count):
    r = torch.randn_like(y)
    new_y, new_r = leapfrog(energy, y, r, h, count)
    before = energy(y) + r.square().sum(-1) / 2
    after = energy(new_y) + new_r.square().sum(-1) / 2
    accepted = torch.rand_like(before) < (before - after).exp()
    return torch.where(accepted[..., None], new_y, y)


# %% [markdown]
# Let us try it on a density whose moments we know. In this banana, $y_1$ is standard normal, and $y_2$ is $y_1^2 / 2$ plus noise of standard
# deviation $1/2$. So the means are 0 and 0.5, and the variances 1 and 0.75. We run 4,000 pucks, or *chains*, side by side, first with
# our own function and then with the library's `sample_hmc`.


# %% tags=["nbval-ignore-output"]
def banana(y):
    first, second = y.unbind(-1)
    return first**2 / 2 + 2 * (second - first**2 / 2) ** 2


by_hand = torch.zeros(4000, 2)
for _ in range(40):
    by_hand = hmc_move(banana, by_hand, h=0.2, count=10)

no_input, start = torch.zeros(1, 1), torch.randn(1, 100, 2)
draws, info = sl.sample_hmc(
    lambda x, y: banana(y), no_input, start, draws=400, target_acceptance=0.99
)
samples = {"by hand": by_hand, "library": draws.view(-1, 2)}
for name, sample in samples.items():
    moments = torch.cat([sample.mean(0), sample.var(0)])
    print(f"{name}:", *(f"{value:.2f}" for value in moments))

# %% mystnb={"figure": {"caption": "Four moves of one chain on the banana. Each begins with a fresh kick, and its leapfrog steps swing along the valley. The grey points are the other chains."}, "image": {"alt": "Contours of a curved valley filled with grey points. Four coloured paths of small steps follow one another along it, each ending in a large dot."}} tags=["hide-input"]
figure, panel = plt.subplots(figsize=(5.5, 3.6))
across, up = torch.linspace(-3, 3, 100), torch.linspace(-1.5, 3.5, 100)
height = banana(torch.cartesian_prod(across, up)).view(100, 100).T
panel.contour(across, up, height, [0.5, 2, 4.5, 8], colors="0.6", linewidths=1)
panel.scatter(*by_hand[:1000].T, s=3, c="0.75", linewidths=0)
point = torch.tensor([-1.5, 1.2])
panel.plot(*point, "ks", label="start", zorder=3)
kicks = torch.tensor([[0.3, -1.2], [1.3, 0.8], [0.2, 1.3], [-1.6, -0.2]])
for move, r in enumerate(kicks):
    path = [leapfrog(banana, point, r, 0.15, count)[0] for count in range(11)]
    style = {"c": f"C{move}", "ms": 3, "label": f"move {move + 1}"}
    panel.plot(*torch.stack(path).T, "o-", **style)
    panel.plot(
        *(point := path[-1]), "o", c=f"C{move}", ms=8, mec="k", zorder=3
    )
panel.set(xlim=(-3, 3), ylim=(-1.5, 3.5), xlabel="$y_1$", ylabel="$y_2$")
figure.legend(loc="outside right upper")
plt.show()

# %% [markdown]
# We chose $h$ and the number of steps by hand. `sample_hmc` adapts both, fits a linear change of variables under which the density
# looks round, and warms up until the chains agree with one another. It warns if they never do, or if a trajectory *diverges*, which
# means that its total energy explodes because the steps are too long for some narrow place. The banana's tips are such places, so
# we asked for 99% acceptance, which makes the steps short.
#
# It can also keep $y$ inside a box. The chains then move an unbounded $u$, with $y = s(u)$ for the sigmoid $s$. The sigmoid squeezes long
# stretches of $u$ into short ones of $y$, so the density of $u$ gains a factor $s'(u)$, and its energy is
#
# $$
# \tilde E(u) = E(s(u)) - \sum_d \log s'(u_d).
# $$ (jacobian)
#
# On $[0, 1]$, the energy $-\log y$ gives the density $2y$, whose mean is $2/3$ and variance $1/18$.

# %%
boxed, _ = sl.sample_hmc(
    lambda x, y: -y.log().sum(-1),
    no_input,
    torch.full((1, 200, 1), 0.5),
    draws=200,
    domain=sl.Box(0, 1),
)

# %% tags=["hide-input"]
for name, sample in samples.items():
    moments = torch.cat([sample.mean(0), sample.var(0)])
    errors = moments - torch.tensor([0, 0.5, 1, 0.75])
    claim(f"{name}, the moments are within 0.15.", errors.abs().max() < 0.15)
claim(
    "on the box, the mean is 2/3 and the variance 1/18.",
    abs(boxed.mean() - 2 / 3) < 0.01 and abs(boxed.var() - 1 / 18) < 0.003,
)

# %% [markdown]
# ## Stochastic maximum likelihood
#
# Now put the two together. Running the chains from scratch for every update would be slow. But one update changes the energy
# little, so we keep the chains and let them catch up with a move or two. This is *stochastic maximum likelihood estimation* (SMLE).
#
# The loss below is the data's mean energy less the chains'. Its value means nothing, but its gradient is {eq}`smle`. We test it on a bowl with a
# learned centre and width, for which maximum likelihood must return the mean and the standard deviation of the data.


# %%
class Bowl(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = torch.nn.Parameter(torch.tensor(0.0))
        self.log_width = torch.nn.Parameter(torch.tensor(0.0))

    def forward(self, x, y):
        return ((y - self.centre) / self.log_width.exp()).square().sum(-1) / 2


data, chains = 1 + 0.5 * torch.randn(1, 500, 1), torch.randn(1, 500, 1)
bowl = Bowl()
adam = torch.optim.Adam(bowl.parameters(), lr=0.03)
for _ in range(200):
    chains = hmc_move(lambda y: bowl(no_input, y), chains, h=0.2, count=4)
    loss = bowl(no_input, data).mean() - bowl(no_input, chains).mean()
    adam.zero_grad()
    loss.backward()
    adam.step()

# %% [markdown]
# The library's `StochasticMLE` keeps chains for every training input, so `train` is also given each input's row number.

# %% tags=["nbval-ignore-output"]
learner = sl.StochasticMLE(Bowl(), torch.randn(1, 500, 1), draws=2, warmup=0)
rows = torch.arange(1)
sl.train(learner, (no_input, data, rows), steps=200, learning_rate=0.05)

fitted = {
    name: torch.stack([one.centre, one.log_width.exp()]).detach()
    for name, one in [("by hand", bowl), ("library", learner.energy)]
}
exact = torch.stack([data.mean(), data.std()])
for name, (centre, width) in (fitted | {"exact": exact}).items():
    print(f"{name}: centre {centre:.2f}, width {width:.2f}")

# %% tags=["hide-input"]
for name, found in fitted.items():
    close = (found - exact).abs().max() < 0.05
    claim(f"{name}, SMLE finds the mean and the deviation.", close)

# %% [markdown]
# ## Fitting both energies
#
# We can now fit the two clusters of {doc}`problem`, with the paper's protocol. At each visit, an input's chains make 25 moves of 5 steps while $h$
# adapts towards 75% acceptance, and then 10 more that are kept. To predict, eight uniform starts descend the fitted energy with a
# `LineSearch`, which takes a step if it lowers the energy enough and otherwise halves it.

# %% tags=["nbval-ignore-output"]
mixture = sl.datasets.ConditionalMixture()
x, y = (part.to(device) for part in mixture.sample(2000))
x_test, y_test = (part.to(device) for part in mixture.sample(200))
energies = {
    "GMM": sl.GMMEnergy(5, 2),
    "MLP": sl.HyperEnergy(5, 2, hidden=32, activation="relu"),
}
starts, models = sl.UniformStarts(k=8, dim=2), {}
for name, energy in energies.items():
    learner = sl.StochasticMLE(energy, starts(x), domain=sl.Box(0, 1))
    sl.train(
        learner.to(device),
        (x, y, torch.arange(len(x), device=device)),
        steps=steps,
        batch_size=32,
        learning_rate=learning_rate,
    )
    models[name] = sl.RandomizedSPEN(energy, starts, sl.LineSearch()).eval()

# %% mystnb={"figure": {"caption": "Our version of the paper's Figure 1: energies fitted by SMLE, on test inputs. Dark blue is low energy, and both energies have a basin under each cluster.", "name": "figure-1"}, "image": {"alt": "Two rows of heat maps, GMM above and MLP below. Each has two dark basins that hold the two clusters of red targets."}} tags=["hide-input"]
shown = x_test[:columns], y_test[:columns]
plots.energy_panels(models, *shown, extent=(0, 1, 0, 1))
plt.show()

# %% [markdown]
# ## How good are the fits?
#
# In the plane we can afford to compute $Z_x$ after all, as a sum over a grid. That gives the exact log likelihood, to compare with the truth's.
# We also measure two things that the picture suggests. An energy has a *ridge* if it is higher at the midpoint than at both modes. A descent has
# *ended at a minimum* if the energy is higher all around a circle of radius 0.01 about its end.


# %% tags=["nbval-ignore-output"]
def true_energy(x, y):
    distances = torch.cdist(y, mixture.means(x)) / mixture.sigma
    return -(-distances.square() / 2).logsumexp(-1)


@torch.no_grad()
def log_likelihood(energy, x, y):
    side = (torch.arange(80, device=device) + 0.5) / 80
    cells = torch.cartesian_prod(side, side).expand(len(x), -1, -1)
    log_z = (-energy(x, cells)).logsumexp(1) - torch.tensor(80**2).log()
    return -energy(x, y).mean() - log_z.mean()


fits = {"truth": log_likelihood(true_energy, x_test, y_test)}
fits |= {n: log_likelihood(e, x_test, y_test) for n, e in energies.items()}
print(*(f"{name} {fit:.2f}" for name, fit in fits.items()), sep=", ")

# %% The code that measures ridges and minima tags=["hide-input", "nbval-ignore-output"]
modes, ridge, settled = mixture.means(x_test), {}, {}
turn = torch.arange(8, device=device) * torch.pi / 4
circle = 0.01 * torch.stack([turn.cos(), turn.sin()], 1)
for name, model in models.items():
    middle = model.energy(x_test, modes.mean(1, keepdim=True))
    ridge[name] = (middle > model.energy(x_test, modes)).all(1).float().mean()
    ends = model(x_test)
    around = torch.stack(
        [model.energy(x_test, ends + step) for step in circle]
    )
    settled[name] = (around > model.energy(x_test, ends)).all(0).float().mean()
    print(f"{name}: a ridge for {ridge[name]:.0%} of inputs,", end=" ")
    print(f"and {settled[name]:.0%} of descents end at a minimum")

# %% tags=["hide-input"]
gap = fits["truth"] - min(fits.values())
claim("both fits are within 0.1 of the true log likelihood.", gap < 0.1)
claim("the MLP has a ridge for over 80% of inputs.", ridge["MLP"] > 0.8)
claim("over 95% of GMM descents end at a minimum.", settled["GMM"] > 0.95)

# %% [markdown]
# The top row matches the paper. The bottom row does not: the paper's MLP energy has one basin that spans both clusters, and ours has two.
# {doc}`other_claims` shows that a low learning rate gives us one basin too.
#
# ## Exercises
#
# 1. Leave out the accept step, and sample a standard normal with $h = 1.2$. How wrong is the variance?
# 2. Check numerically that leapfrog is reversible.

# %% [markdown]
# **Solution 1.** On this energy, leapfrog keeps $r^2 + (1 - h^2/4)\, y^2$ exactly, in place of $r^2 + y^2$. So without the accept step the variance is $1 / (1 - h^2/4)$, which is over half again too
# large.


# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
def standard(y):
    return y.square().sum(-1) / 2


tested = untested = torch.zeros(20_000, 1)
for _ in range(50):
    tested = hmc_move(standard, tested, h=1.2, count=1)
    kick = torch.randn_like(untested)
    untested, _ = leapfrog(standard, untested, kick, h=1.2, count=1)
print(f"with the test {tested.var():.2f}, without {untested.var():.2f}")

# %% [markdown]
# **Solution 2.** Slide, reverse the momentum, and slide again. The puck comes back to its start, up to rounding.

# %% Solution to exercise 2 tags=["hide-cell"]
here, kick = torch.randn(2, 5, 2, dtype=torch.float64)
there, momentum = leapfrog(banana, here, kick, h=0.1, count=20)
back, _ = leapfrog(banana, there, -momentum, h=0.1, count=20)
print(torch.allclose(back, here))

# %% [markdown]
# **Try next.** Stop the training early, before the second basin has formed. Change `steps` at the top or, in a clone, run:
#
# ```bash
# python3 run.py reproduce figure1 -p steps 30
# ```
