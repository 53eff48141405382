# %% [markdown]
# # Figure 1: energies fitted by likelihood
#
# The classical route to several answers is to learn the density of $y$ given $x$, and then look for
# its modes. How well does that work when the density is a neural network?
#
# ## Energies
#
# A structured prediction energy network (SPEN) scores a candidate output with a differentiable
# **energy** $E_x(y)$, and predicts by going downhill in $y$. Any energy defines a density,
#
# $$
# p(y \mid x) = e^{-E_x(y)} / Z_x, \qquad Z_x = \int e^{-E_x(y)} \, dy.
# $$ (gibbs)
#
# The paper compares two. The **GMM energy** has the form of the truth {eq}`mixture`:
#
# $$
# E_x(y) = -\log \sum_{i=1}^2 \tfrac12 N(y;\ A_i x + b_i,\ \sigma_i^2 I).
# $$ (gmm)
#
# The **MLP energy** knows nothing of clusters. It is a *hypernetwork*: the weights $A_1(x)$ and
# bias $b_1(x)$ of its first layer are affine functions of the input, and $g$ is ReLU or softplus.
#
# $$
# E_x(y) = a_3^\top g\bigl(A_2\, g(A_1(x)\, y + b_1(x)) + b_2\bigr).
# $$ (hyper)
#
# ## Stochastic maximum likelihood
#
# $Z_x$ is out of reach in general, but its gradient in the weights $\theta$ is an expectation:
#
# $$
# -\nabla_\theta \log p(y^* \mid x) = \nabla_\theta E_x(y^*) - \mathbb{E}_{y \sim p(\cdot \mid x)} \nabla_\theta E_x(y).
# $$ (smle)
#
# Training lowers the energy of the data and raises that of the model's own samples. Stochastic
# maximum likelihood (SMLE) takes those samples from Markov chains. Each training input keeps its
# chains between visits, so they need only catch up with the last few updates.
#
# ## Hamiltonian Monte Carlo
#
# A move of Hamiltonian Monte Carlo (HMC) draws a momentum $r \sim N(0, I)$ and repeats a *leapfrog*
# step of size $h$:
#
# $$
# r \leftarrow r - \tfrac h2 \nabla E(y), \qquad y \leftarrow y + h r, \qquad r \leftarrow r - \tfrac h2 \nabla E(y).
# $$ (leapfrog)
#
# The step is reversible and preserves volume. Accepting the end point with probability
# $\min(1, e^{-\delta})$, where $\delta$ is the change in $E(y) + \lVert r \rVert^2 / 2$, therefore
# leaves {eq}`gibbs` invariant. At each visit a chain makes 25 moves of 5 steps in which $h$ adapts
# towards 75% acceptance and is then fixed, and then 10 more that are kept.
#
# One $h$ cannot serve a density that is a hundred times wider in one direction than in another.
# Called on its own, `sample_hmc` therefore also fits a *metric*, a linear change of variables under
# which each input's density looks round, and takes as many steps as it needs to cross it. It warms up
# until an input's chains agree with one another, and names the inputs for which they never do.
#
# To stay in the unit square, chains move logits $u$, with $y = s(u)$ for the sigmoid $s$. The change
# of variables subtracts a log-Jacobian from the energy:
#
# $$
# \tilde E(u) = E(s(u)) - \sum_d \log\bigl(s(u_d)(1 - s(u_d))\bigr).
# $$ (jacobian)
#
# A density with known moments tests all of this. With $E(y) = -\log y$ on $[0, 1]$ the density is
# $2y$, whose mean is $2/3$ and variance $1/18$.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
steps = 600
learning_rate = 0.02
columns = 4

# %% tags=["hide-cell"]
import torch

import spenlib as sl
from notebooks.support import landscapes
from notebooks.support.chapter import Chapter
from spenlib import plots
from spenlib.experiments import clusters

chapter = Chapter("figure1", globals())

# %% tags=["nbval-ignore-output"]
generator = torch.Generator().manual_seed(seed)
draws, info = sl.sample_hmc(
    lambda x, y: -y.log().sum(-1),
    torch.zeros(1, 1, device=device),
    torch.full((1, 200, 1), 0.5, device=device),
    draws=200,
    domain=sl.Box(0, 1),
    generator=generator,
)
print(f"mean {draws.mean():.3f}, variance {draws.var():.4f}")
print(f"{info.warmup} moves of warm-up, then {info.steps} steps a move")
print(f"acceptance {info.acceptance.mean():.0%}, R-hat {info.rhat().item():.2f}")

# %% tags=["hide-input"]
chapter.claim(
    "HMC on the box gives mean 2/3 and variance 1/18.",
    abs(draws.mean() - 2 / 3) < 0.01 and abs(draws.var() - 1 / 18) < 0.003,
)

# %% [markdown]
# ## Fitting both energies
#
# To predict, eight uniform starts descend the fitted energy with a backtracking line search: a step
# is taken if it lowers the energy enough, and is otherwise halved.

# %% tags=["nbval-ignore-output"]
x, y = (part.to(device) for part in clusters.MIXTURE.sample(generator=generator))
energies = {
    "GMM": sl.GMMEnergy(5, 2, generator=generator),
    "MLP": sl.HyperEnergy(5, 2, hidden=32, activation="relu", generator=generator),
}
starts, models = sl.UniformStarts(k=8, dim=2), {}
for name, energy in energies.items():
    learner = sl.StochasticMLE(energy, starts(x, generator=generator), domain=sl.Box())
    sl.train(
        learner.to(device),
        (x, y, torch.arange(len(x), device=device)),
        steps=steps,
        batch_size=32,
        learning_rate=learning_rate,
        generator=generator,
    )
    models[name] = sl.RandomizedSPEN(energy, starts, sl.LineSearch()).eval()
    print(f"{name}: HMC accepted {learner.info.acceptance.mean():.0%} in the last batch")

# %% mystnb={"figure": {"caption": "The paper's Figure 1: energies fitted by SMLE, on test inputs. Yellow is high energy, dark blue is low, and the targets are red.", "name": "figure-1"}, "image": {"alt": "Two rows of heat maps, GMM above and MLP below. Each has two dark basins that hold the two clusters of red targets."}} tags=["hide-input"]
x_test, y_test = (part[:1000] for part in clusters.held_out("test", device))
plots.energy_panels(models, x_test[:columns], y_test[:columns], extent=(0, 1, 0, 1))

# %% [markdown]
# In the plane, $Z_x$ is a sum over a grid. That gives the exact likelihood, to compare with the
# truth's, and a count of each energy's minima.


# %% tags=["nbval-ignore-output", "hide-input"]
def true_energy(x, y):
    distances = torch.cdist(y, clusters.MIXTURE.means(x)) / clusters.MIXTURE.sigma
    return -(-distances.square() / 2).logsumexp(-1)


fits, two_minima = {}, {}
for name, energy in {"truth": true_energy, **energies}.items():
    fits[name] = landscapes.log_likelihood(energy, x_test[:200], y_test[:200])
    two_minima[name] = (landscapes.count_minima(energy, x_test[:200]) == 2).float().mean()
    print(f"{name:>5}: log likelihood {fits[name]:.2f}, two minima for {two_minima[name]:.0%}")

# %% tags=["hide-input"]
chapter.claim(
    "both fits are within 0.1 nats of the truth.", fits["truth"] - min(fits.values()) < 0.1
)
chapter.claim("the MLP energy has two minima for most inputs.", two_minima["MLP"] > 0.8)

# %% [markdown]
# The top row matches the paper. The bottom row does not: the paper's MLP energy has one basin that
# spans both clusters, and ours has two. Our first layer starts steep, with the kink of every unit
# inside the square. {doc}`other_claims` shows what a flat start does.
#
# **Try next.** Lower `steps` to 50 and watch the second basin form.
