# %% [markdown]
# # Direct loss, by experiment
#
# The outputs so far were points in the plane. When they are permutations, subsets or label sequences,
# there is no gradient to descend. How can a model be trained through an argmax?
#
# ## Why an argmax has no gradient
#
# Write a structure as a 0/1 vector $y$ from a set $\mathcal Y$. A network gives scores $\mu$, the
# prediction maximises $\langle \mu, y \rangle$, and its loss is $\ell(y) = \langle c, y \rangle$. A small
# change in $\mu$ almost never changes the maximiser, so the loss is a staircase with zero slope.
#
# Noise smooths it. Add standard Gumbel noise $\gamma$ of scale $\sigma$ to each score:
#
# $$
# y^* = \arg\max_{y \in \mathcal Y} \langle \mu + \sigma \gamma,\ y \rangle.
# $$ (perturbed)
#
# The *expected* loss $L(\mu, \sigma) = \mathbb{E}_\gamma\, \ell(y^*)$ is smooth.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
sigma = 1.0
samples = 200_000

# %% tags=["hide-cell"]
import itertools

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch

import spenlib as sl
from notebooks.support.chapter import Chapter
from spenlib.randomness import gumbel, seeded

chapter = Chapter("theory", globals())
generator = seeded(seed)

# %%
scores = torch.tensor([0.5, 1.0, -0.5], dtype=torch.float64, device=device)
costs = torch.tensor([0.0, 1.0, 0.5], dtype=torch.float64, device=device)

# %% mystnb={"figure": {"caption": "The expected loss of a choice among three classes, as the score of the best class rises."}, "image": {"alt": "A step function for no noise, and two smooth falling curves for more noise."}} tags=["hide-input"]
swept = scores.repeat(241, 1)
swept[:, 0] = torch.linspace(-3, 5, 241)
figure, panel = plt.subplots(figsize=(7, 2.8))
for level, style in [(0.0, "-"), (0.3, "--"), (1.0, "-.")]:
    chosen = sl.sample_perturbed(swept, sl.Categorical(), level, 4000, generator=generator)
    panel.plot(swept[:, 0].cpu(), (chosen @ costs).mean(0).cpu(), style, label=f"σ = {level:g}")
panel.set(xlabel="score of the class with no cost", ylabel="expected loss")
panel.legend()
plt.show()

# %% [markdown]
# ## The estimator
#
# Solve a second problem, with the *same* noise and a multiple $\epsilon$ of the loss added, and consider
# its expected maximum:
#
# $$
# y(\epsilon) = \arg\max_y \langle \mu + \sigma\gamma + \epsilon c,\ y \rangle,
# \qquad
# G = \mathbb{E}_\gamma \max_y \langle \mu + \sigma\gamma + \epsilon c,\ y \rangle.
# $$ (augmented)
#
# The derivative of a maximum is the derivative at the maximiser. So $\partial G / \partial \epsilon = L$
# at $\epsilon = 0$, while $\partial G / \partial \mu = \mathbb{E}\, y(\epsilon)$ and
# $\partial G / \partial \sigma = \mathbb{E} \langle \gamma, y(\epsilon) \rangle$. $G$ is smooth, so its
# mixed derivatives can be taken in either order:
#
# $$
# \nabla_\mu L = \lim_{\epsilon \to 0} \frac{\mathbb{E}[y(\epsilon) - y^*]}{\epsilon},
# \qquad
# \frac{\partial L}{\partial \sigma} = \lim_{\epsilon \to 0} \frac{\mathbb{E} \langle \gamma,\ y(\epsilon) - y^* \rangle}{\epsilon}.
# $$ (estimator)
#
# Two calls to the solver give both gradients. The slides of {cite:t}`indelman2021` set out three
# variants: $\sigma = 0$, due to Hazan et al., where the data's own variety does the smoothing; a fixed
# $\sigma$, due to Lorberbom et al.; and their own, in which a network learns $\sigma(x)$.
#
# ## Bias and variance
#
# In practice $\epsilon$ is finite. For one categorical variable, with $p = \mathrm{softmax}(\mu / \sigma)$
# and $p_\epsilon = \mathrm{softmax}((\mu + \epsilon c) / \sigma)$, the estimator's means are
# $(p_\epsilon - p) / \epsilon$ for $\mu$ and $(H(p_\epsilon) - H(p)) / \epsilon$ for $\sigma$, where $H$ is
# the entropy. A batch of identical items gives one estimate for each.


# %%
def estimates(epsilon):
    mu = scores.repeat(samples, 1).requires_grad_()
    scale = torch.full_like(mu[:, 0], sigma, requires_grad=True)
    loss = sl.direct_loss(
        mu, costs.expand_as(mu), sl.Categorical(), scale, epsilon, generator=generator
    )
    (samples * loss).backward()
    return torch.stack([mu.grad[:, 0], scale.grad])


# %% mystnb={"figure": {"caption": "The estimator against the size of ε. Points are sample means and curves the closed form; the grey line is the exact gradient. Small ε has little bias and much variance."}, "image": {"alt": "Three panels. The mean gradients for the score and for sigma approach the exact value from opposite sides for the two signs of epsilon. The variance falls as epsilon grows."}} tags=["hide-input"]
def closed_form(epsilon):
    p, tilted = (
        torch.distributions.Categorical(logits=(scores + e * costs) / sigma) for e in (0, epsilon)
    )
    return (
        torch.stack([(tilted.probs - p.probs)[0], tilted.entropy() - p.entropy()]).cpu() / epsilon
    )


exact = torch.autograd.functional.jacobian(
    lambda mu, s: (mu / s).softmax(0) @ costs, (scores, scores.new_tensor(sigma))
)
exact = torch.stack([exact[0][0], exact[1]]).cpu()
sizes, errors, variances = torch.logspace(-2, 1.25, 14).tolist(), [], {}
figure, axes = plt.subplots(1, 3, figsize=(8, 3))
for sign, label, color, marker in [
    (-1, "ε < 0: towards better", "C0", "o"),
    (1, "ε > 0: away from worse", "C1", "s"),
]:
    drawn = torch.stack([estimates(sign * size).cpu() for size in sizes])
    expected = torch.stack([closed_form(sign * size) for size in sizes])
    errors.append((drawn.mean(-1) - expected) / (drawn.std(-1) / samples**0.5))
    variances[sign] = drawn[:, 0].var(-1)
    for index in (0, 1):
        axes[index].plot(sizes, drawn[:, index].mean(-1), marker, c=color, ms=4)
        axes[index].plot(sizes, expected[:, index], c=color)
        axes[index].axhline(exact[index], c="0.5", lw=1)
    axes[2].plot(sizes, variances[sign], marker=marker, c=color, ms=4, label=label)
for panel, label in zip(
    axes,
    ["mean gradient for the score", "mean gradient for σ", "variance for the score"],
    strict=True,
):
    panel.set(xscale="log", xlabel="|ε|", ylabel=label)
axes[2].set_yscale("log")
figure.legend(loc="outside lower center", ncols=2)
plt.show()

# %% tags=["hide-input"]
chapter.claim(
    "every mean is within 4.5 standard errors of its closed form.",
    torch.cat(errors).abs().max() < 4.5,
)
chapter.claim(
    "the closed form tends to the exact gradient.",
    torch.allclose(closed_form(1e-6), exact, atol=1e-4),
)
chapter.claim(
    "the variance grows as ε shrinks.", all(v[0] > 10 * v[-1] for v in variances.values())
)

# %% [markdown]
# A large $\epsilon$ biases the gradient for $\sigma$ badly. Here the scores favour the wrong class, so more noise
# would help, yet a large negative $\epsilon$ reverses the sign and asks for less.
#
# A small $\epsilon$ changes a share of solutions proportional to $|\epsilon|$, each by $1/|\epsilon|$, so the
# variance grows as $1/|\epsilon|$. Often no solution in a batch changes, and the gradient is exactly zero.
# `DirectLoss` reports that share, and enlarges a given $\epsilon$ a little when it is zero.
#
# No number suits every problem, because $\epsilon$ is measured in scores per unit of cost. So by default it is
# read from the batch. The cheapest solution $y^c$ overtakes $y^*$ when $-\epsilon$ passes the lead of $y^*$ in
# score, divided by its excess in loss:
#
# $$
# -\epsilon > \frac{\langle \mu + \sigma\gamma,\ y^* - y^c \rangle}{\langle c,\ y^* - y^c \rangle}.
# $$ (overtake)
#
# The default is of that size for the batch's wrong predictions taken together, and passes it for at least one.
# Some solution then changes whenever the loss could be lower, and $\epsilon c$ is the same in any unit of cost.

# %%
confident, wrong = torch.tensor([[100.0, 0.0]]), torch.tensor([[1.0, 0.0]])
for epsilon, unit in [(-0.1, 1), (None, 1), (None, 0.01)]:
    loss = sl.DirectLoss(sl.Categorical(), sigma=0.0, epsilon=epsilon)
    loss(confident, unit * wrong)
    print(f"given {epsilon}, cost {unit}: share changed {loss.changed}, ε = {loss.epsilon:.5g}")

# %% [markdown]
# ## The Gibbs identity, and where it stops
#
# With one Gumbel variable for each *structure*, the perturbed predictor samples a Gibbs distribution:
#
# $$
# P(y^* = y) \propto e^{\langle \mu, y \rangle / \sigma}.
# $$ (gumbelmax)
#
# Only the signal-to-noise ratio $\mu / \sigma$ matters, so $\sigma$ is a temperature. But there are too many
# structures to give each its own noise, and {eq}`perturbed` has one variable for each *entry*. That is still
# exact for independent labels. Where structures share entries they share noise, and the identity fails.
# Each case below is small enough to enumerate.


# %% mystnb={"figure": {"caption": "How often each structure is drawn, against its Gibbs probability. Titles give the total variation distance."}, "image": {"alt": "Three scatter plots. For independent labels the points lie on the diagonal. For a matching and a chain they scatter around it."}} tags=["hide-input"]
def random(*shape):
    return torch.randn(*shape, generator=generator, dtype=torch.float64).to(device)


eye = torch.eye(4, dtype=torch.float64, device=device)
labels = eye[:3, :3][torch.tensor(list(itertools.product(range(3), repeat=3)))]
cases = {
    "independent labels": (sl.Categorical(), random(1, 3, 3), labels),
    "4 × 4 matching": (
        sl.Matching(),
        random(1, 4, 4),
        eye[torch.tensor(list(itertools.permutations(range(4))))],
    ),
    "chain": (
        sl.Chain(),
        sl.Chain.pack(random(1, 3, 3), random(3, 3)),
        sl.Chain().argmax(sl.Chain.pack(labels)),
    ),
}
gaps = {}
figure, axes = plt.subplots(1, 3, figsize=(8, 3))
for panel, (name, (structure, mu, every)) in zip(axes, cases.items(), strict=True):
    every = every.flatten(1)
    gibbs = (every @ mu.flatten() / sigma).softmax(0).cpu()
    drawn = sl.sample_perturbed(mu, structure, sigma, samples, generator=generator).flatten(1)
    shares = (drawn @ every.T).argmax(1).bincount(minlength=len(every)).cpu() / samples
    gaps[name] = (shares - gibbs).abs().sum() / 2
    panel.axline((0, 0), slope=1, c="0.5", lw=1)
    panel.scatter(gibbs, shares, s=14)
    panel.set(
        title=f"{name}: {gaps[name]:.3f}", xlabel="Gibbs probability", ylabel="share of draws"
    )
plt.show()

# %% tags=["hide-input"]
chapter.claim("the identity holds for independent labels.", gaps["independent labels"] < 0.01)
chapter.claim(
    "it fails for the matching and the chain.", min(gaps["4 × 4 matching"], gaps["chain"]) > 0.02
)
structure, mu, _ = cases["4 × 4 matching"]
first, second = (
    sl.sample_perturbed(a * mu, structure, a * sigma, 1000, generator=seeded(seed)) for a in (1, 4)
)
chapter.claim("scaling scores and σ together changes no draw.", torch.equal(first, second))

# %% [markdown]
# The estimator does not need the identity. It holds whenever any two structures differ in an entry
# that takes noise, even if some scores take none. The chain is the slides' general case: it has scores on
# pairs of positions, and noise on single positions only.
#
# ## Noise makes the maximiser unique
#
# The derivation above differentiates a maximum, which needs a single maximiser. Two structures tie only if
# $\langle \gamma, y - y' \rangle$ takes one particular value, and continuous noise does that with probability
# zero. Here are 10,000 matchings with scores of 0 or 1, where ties are the rule.

# %% mystnb={"figure": {"caption": "The share of 4 × 4 matching problems by their number of best solutions. The least noise breaks every tie."}, "image": {"alt": "A bar chart. Without noise most problems have two or more maximisers. With noise all have exactly one."}} tags=["hide-input"]
every = cases["4 × 4 matching"][2].flatten(1)
tied, counts = (random(10_000, 16) > 0).double(), {}
for level in (0.0, 0.001):
    totals = (tied + level * gumbel(tied.shape, tied, generator)) @ every.T
    counts[f"σ = {level:g}"] = (totals == totals.amax(1, True)).sum(1).clamp(max=6).cpu().numpy()
figure, panel = plt.subplots(figsize=(7, 2.6))
sns.histplot(
    pd.DataFrame(counts),
    discrete=True,
    multiple="dodge",
    stat="percent",
    common_norm=False,
    shrink=0.8,
    ax=panel,
)
panel.set(xlabel="number of maximisers (6 means 6 or more)", ylabel="% of problems")
plt.show()

# %% tags=["hide-input"]
chapter.claim("most problems tie without noise.", (counts["σ = 0"] > 1).mean() > 0.5)
chapter.claim("none ties with it.", (counts["σ = 0.001"] == 1).all())

# %% [markdown]
# **Try next.** Set `sigma` to 0.3. The bias now sets in at a smaller $\epsilon$: what matters is $\epsilon c / \sigma$.
