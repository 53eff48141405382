# %% [markdown]
# # Direct loss: a gradient through an argmax
#
# *This chapter runs as downloaded, with spenlib and its `plot` extra ({doc}`getting_started`).*
#
# The outputs so far were points in the plane. When they are permutations, subsets or sequences of labels, there is no slope to descend, and a solver finds the best one. How can a model
# be trained through that solver?

# %% tags=["parameters"]
seed = 0
device = "cpu"
sigma = 1.0
samples = 200_000

# %%
import itertools

import matplotlib.pyplot as plt
import torch

import spenlib as sl
from spenlib.sliders import Sliders

plt.style.use("spenlib.book")
torch.manual_seed(seed)
like = {"dtype": torch.float64, "device": device}


def claim(text, holds):
    print(f"{'Holds' if holds else 'Does not hold'}: {text}")


# %% [markdown]
# ## Why an argmax has no gradient
#
# Write a structure as a vector $y$ of zeros and ones, from some allowed set. A network gives a score $\mu$ to each entry, and the prediction is the allowed $y$ with the highest total score
# $\langle \mu, y \rangle$. Each entry also has a cost $c$, and the loss is $\ell(y) = \langle c, y \rangle$. Our running example is a choice among three classes, whose scores favour the worst one.

# %%
scores = torch.tensor([0.5, 1.0, -0.5], **like)
costs = torch.tensor([0.0, 1.0, 0.5], **like)


def argmax(scores):
    return torch.eye(scores.shape[-1], **like)[scores.argmax(-1)]


def gumbel(*shape):
    return -(-torch.rand(*shape, **like).log()).log()


# %% [markdown]
# A small change in $\mu$ almost never changes the maximiser, so the loss is a staircase with no slope. Noise rounds off the steps. Add to each score a standard Gumbel number $\gamma$,
# which is a bell-shaped noise with a longer upper tail, times a noise level $\sigma$:
#
# $$
# y^* = \arg\max_y\ \langle \mu + \sigma \gamma,\ y \rangle.
# $$ (perturbed)
#
# Any one draw still gives a staircase, but each has its step in a different place. So the *expected* loss $L = \mathbb{E}_\gamma\, \ell(y^*)$ is smooth.

# %% mystnb={"figure": {"caption": "The expected loss of the choice among three classes, as the score of the best class rises. Without noise it has no slope to follow."}, "image": {"alt": "A step function for no noise, and two smooth falling curves for more noise."}} tags=["hide-input"]
swept = scores.repeat(241, 1)
swept[:, 0] = torch.linspace(-3, 5, 241)
figure, panel = plt.subplots(figsize=(5.5, 3))
for level, style in [(0.0, "-"), (0.3, "--"), (1.0, "-.")]:
    losses = (argmax(swept + level * gumbel(4000, 1, 3)) @ costs).mean(0)
    panel.plot(swept[:, 0].cpu(), losses.cpu(), style, label=f"σ = {level:g}")
panel.set(xlabel="score of the class with no cost", ylabel="expected loss")
panel.legend()
plt.show()

# %% [markdown]
# ## The estimator
#
# Here is the idea. Solve the problem a second time with the *same* noise, but with the scores tilted a little against the loss. Most draws give the same answer again. The few that change were on the
# edge between a worse answer and a better one, and they show which scores to raise and which to lower. With a small negative number $\epsilon$, the second answer is
#
# $$
# y(\epsilon) = \arg\max_y\ \langle \mu + \sigma\gamma + \epsilon c,\ y \rangle.
# $$ (augmented)
#
# The picture shows this for our three classes. Only differences between scores matter, so each noisy draw is a point in a plane, which three borders divide among the classes.

# %% tags=["hide-input", "nbval-ignore-output"]
cloud, slopes = gumbel(250, 3), {}


def draw(level, epsilon):
    noisy = scores + level * cloud
    tilted = noisy + epsilon * costs
    change = argmax(tilted) - argmax(noisy)
    moved = change.any(1).cpu()
    before, after = (
        (one[:, :2] - one[:, 2:]).cpu() for one in (noisy, tilted)
    )
    _, panel = plt.subplots(figsize=(5.5, 4.4))
    for end in ([9, 9], [-9, 0], [0, -9]):
        panel.plot([0, end[0]], [0, end[1]], c="black", lw=1)
    for index, at in enumerate([(3.5, -3.5), (-3.7, 5.2), (-3.7, -3.5)]):
        name = f"class {index + 1}, cost {costs[index]:g}"
        panel.text(*at, name, backgroundcolor="white", zorder=4)
    panel.scatter(*before[~moved].T, s=9, c="0.6")
    paths = torch.stack([before[moved], after[moved]])
    panel.plot(paths[..., 0], paths[..., 1], c="C1", lw=0.7)
    panel.scatter(*after[moved].T, s=12, c="C3", zorder=3)
    chances = (scores / level).softmax(0)
    slope = chances[0] * (costs[0] - chances @ costs) / level
    estimate = change[:, 0].mean() / epsilon
    slopes[level, epsilon] = estimate, slope
    panel.set(xlim=(-4, 7), ylim=(-4, 6))
    panel.set(xlabel="score 1 less score 3", ylabel="score 2 less score 3")
    panel.set_title(
        f"slope for score 1: estimate {estimate:.2f}, exact {slope:.2f}"
    )


Sliders(
    draw,
    {"σ": [1.0, 0.5, 0.1], "ε": [-0.5, -1.0, -2.0, -8.0]},
    "Grey draws keep their class under the tilt. Orange ones have crossed a "
    "border, along their trails, and they alone make the gradient. "
    "At ε = −8 nearly all end in class 1, so the estimate is steady but biased. "
    "With σ = 1 or 0.5 it is then too shallow. With σ = 0.1 the cloud barely "
    "touches a border, so the exact slope is small, and all four tilts "
    "overstate it.",
    "A cloud of points over three regions, some with trails across a border.",
)

# %% tags=["hide-input"]
narrow, wide = (
    [slopes[level, epsilon] for level, epsilon in slopes if level == 0.1],
    [slopes[level, -8.0] for level in (1.0, 0.5)],
)
claim(
    "at σ = 0.1, every estimate is too steep.", all(a < b for a, b in narrow)
)
claim("otherwise, ε = −8 is too shallow.", all(a > b for a, b in wide))

# %% [markdown]
# To turn the idea into a gradient, consider the expected value of the tilted maximum itself:
#
# $$
# G = \mathbb{E}_\gamma \max_y\ \langle \mu + \sigma\gamma + \epsilon c,\ y \rangle.
# $$
#
# 1. A small change in $\mu$, $\sigma$ or $\epsilon$ almost never changes the maximiser, so we may differentiate as if $y(\epsilon)$ were fixed. That gives three derivatives:
#
#    $$
#    \begin{aligned}
#    \partial G / \partial \epsilon &= \mathbb{E} \langle c, y(\epsilon) \rangle, \\
#    \partial G / \partial \mu &= \mathbb{E}\, y(\epsilon), \\
#    \partial G / \partial \sigma &= \mathbb{E} \langle \gamma, y(\epsilon) \rangle.
#    \end{aligned}
#    $$
#
# 2. At $\epsilon = 0$, the first of them is the expected loss $L$. So the gradient that we want is a second derivative of $G$.
# 3. The noise makes $G$ smooth, so the two derivatives may be taken in either order:
#
#    $$
#    \frac{\partial L}{\partial \mu} = \frac{\partial}{\partial \mu} \frac{\partial G}{\partial \epsilon} = \frac{\partial}{\partial \epsilon}\, \mathbb{E}\, y(\epsilon).
#    $$
#
# 4. Write that last derivative as a difference between $\epsilon$ and 0, where $y(0) = y^*$, and do the same for $\sigma$. As $\epsilon$ tends to zero,
#
# $$
# \begin{aligned}
# \mathbb{E}\,[y(\epsilon) - y^*] / \epsilon &\to \partial L / \partial \mu, \\
# \mathbb{E} \langle \gamma,\ y(\epsilon) - y^* \rangle / \epsilon &\to \partial L / \partial \sigma.
# \end{aligned}
# $$ (estimator)
#
# Two calls to the solver give both gradients, and nothing else about the solver needs to be known.


# %%
def estimates(epsilon):
    noise = gumbel(samples, 3)
    noisy = scores + sigma * noise
    change = (argmax(noisy + epsilon * costs) - argmax(noisy)) / epsilon
    return torch.cat([change, (noise * change).sum(1, keepdim=True)], 1)


# %% [markdown]
# The library's `direct_loss` returns the mean loss, and gives these estimates in its backward pass, so it fits into any training loop. For a single choice, the chances of the classes are known
# to be $\mathrm{softmax}(\mu / \sigma)$, so we can also compute the exact gradient. Each row below has three numbers for the scores and one for $\sigma$.

# %% tags=["nbval-ignore-output"]
mu = scores[None].clone().requires_grad_()
level = torch.tensor([sigma], **like, requires_grad=True)
losses = {
    "library": sl.direct_loss(
        mu, costs[None], sl.Categorical(), level, -0.1, samples
    ),
    "exact": (mu[0] / level).softmax(0) @ costs,
}
gradients = {"by hand": estimates(-0.1).mean(0)}
for name, loss in losses.items():
    for_mu, for_sigma = torch.autograd.grad(loss, (mu, level))
    gradients[name] = torch.cat([for_mu[0], for_sigma])
for name, gradient in gradients.items():
    print(f"{name:>8}", *(f"{part:6.2f}" for part in gradient))

# %% tags=["hide-input"]
for name in ("by hand", "library"):
    error = (gradients[name] - gradients["exact"]).abs().max()
    claim(f"{name}, the estimate is within 0.03 of exact.", error < 0.03)

# %% [markdown]
# The slides of {cite:t}`indelman2021` set out three variants. With $\sigma = 0$, which they credit to Hazan and others, the data's own variety does the smoothing. A fixed $\sigma$ is due to
# {cite:t}`lorberbom2019`. In their own, a network learns $\sigma(x)$ from the second line of {eq}`estimator`.
#
# ## Bias and variance
#
# In practice $\epsilon$ is finite, and choosing it is a trade. We can see the trade exactly for a single choice. Let $p$ and $p_\epsilon$ be the chances of the classes before and after the tilt. The
# estimator's mean is then $(p_\epsilon - p) / \epsilon$ for $\mu$, and for $\sigma$ it is the change in the entropy of those chances, divided by $\epsilon$.


# %% mystnb={"figure": {"caption": "The estimator against the size of ε. Points are sample means and curves the closed form; the grey line is the exact gradient. Small ε has little bias and much variance."}, "image": {"alt": "Three panels. The mean gradients for the score and for sigma approach the exact value from opposite sides for the two signs of epsilon. The variance falls as epsilon grows."}} tags=["hide-input"]
def closed_form(epsilon):
    p, tilted = (
        torch.distributions.Categorical(logits=(scores + e * costs) / sigma)
        for e in (0, epsilon)
    )
    both = [(tilted.probs - p.probs)[0], tilted.entropy() - p.entropy()]
    return torch.stack(both).cpu() / epsilon


exact = gradients["exact"][[0, 3]].cpu()
sizes, errors, variances = torch.logspace(-2, 1.25, 14).tolist(), [], {}
figure, axes = plt.subplots(3, figsize=(5.5, 6.8), sharex=True)
for sign, label, color, marker in [
    (-1, "ε < 0: to better", "C0", "o"),
    (1, "ε > 0: from worse", "C1", "s"),
]:
    drawn = torch.stack([estimates(sign * e)[:, [0, 3]] for e in sizes]).cpu()
    expected = torch.stack([closed_form(sign * size) for size in sizes])
    errors.append((drawn.mean(1) - expected) / (drawn.std(1) / samples**0.5))
    variances[sign] = drawn[..., 0].var(1)
    for index in (0, 1):
        axes[index].plot(
            sizes, drawn[..., index].mean(1), marker, c=color, ms=4
        )
        axes[index].plot(sizes, expected[:, index], c=color)
        axes[index].axhline(exact[index], c="0.5", lw=1)
    axes[2].plot(sizes, variances[sign], marker=marker, c=color, label=label)
axes[0].set(ylabel="mean, for score 1")
axes[1].set(ylabel="mean, for σ")
axes[2].set(ylabel="variance, for score 1", yscale="log")
axes[2].set(xscale="log", xlabel="|ε|")
figure.legend(loc="outside lower center", ncols=2)
plt.show()

# %% tags=["hide-input"]
claim(
    "every mean is within 4.5 standard errors of its closed form.",
    torch.cat(errors).abs().max() < 4.5,
)
claim(
    "the closed form tends to the exact gradient.",
    torch.allclose(closed_form(1e-6), exact, atol=1e-4),
)
claim(
    "the variance grows as ε shrinks.",
    all(one[0] > 10 * one[-1] for one in variances.values()),
)

# %% [markdown]
# A large $\epsilon$ biases the gradient for $\sigma$ badly. Here the scores favour the wrong class, so more noise would help, yet a large negative $\epsilon$ reverses the sign and asks for less.
#
# A small $\epsilon$ changes a share of solutions proportional to $|\epsilon|$, each by $1/|\epsilon|$, so the variance grows as $1/|\epsilon|$. Often no solution in a batch changes, and the gradient is
# exactly zero. The module `DirectLoss` reports that share, and enlarges a given $\epsilon$ a little when it is zero.
#
# No number suits every problem, because $\epsilon$ is measured in scores per unit of cost. So by default it is read from the batch. The cheapest solution $y^c$ overtakes $y^*$ when $-\epsilon$ passes the
# lead of $y^*$ in score, divided by its excess in loss:
#
# $$
# -\epsilon > \frac{\langle \mu + \sigma\gamma,\ y^* - y^c \rangle}{\langle c,\ y^* - y^c \rangle}.
# $$ (overtake)
#
# The default is of that size for the batch's wrong predictions, and passes it for at least one. Some solution then changes whenever the loss could be lower, and $\epsilon c$ is the same in any unit of cost.

# %%
confident, wrong = torch.tensor([[100.0, 0.0]]), torch.tensor([[1.0, 0.0]])
for epsilon, unit in [(-0.1, 1), (None, 1), (None, 0.01)]:
    loss = sl.DirectLoss(sl.Categorical(), sigma=0.0, epsilon=epsilon)
    loss(confident, unit * wrong)
    print(f"given {epsilon}, cost {unit}:", end=" ")
    print(f"share changed {loss.changed}, ε = {loss.epsilon:.5g}")

# %% [markdown]
# ## The Gibbs identity, and where it stops
#
# Gumbel noise has a special property, which we used above. With one Gumbel number for each *structure*, the perturbed predictor samples the Gibbs distribution, whose chances grow exponentially with the score:
#
# $$
# P(y^* = y) \propto e^{\langle \mu, y \rangle / \sigma}.
# $$ (gumbelmax)
#
# Only the signal-to-noise ratio $\mu / \sigma$ matters, so $\sigma$ is a temperature. But there are too many structures to give each its own noise, and {eq}`perturbed` has one number for each *entry*. That is
# still exact for independent labels. Where structures share entries they share noise, and the identity fails. Each case below is small enough to enumerate.

# %% mystnb={"figure": {"caption": "How often each structure is drawn, against its Gibbs probability. The gap under each title is the total variation distance, which is half the sum of the differences."}, "image": {"alt": "Three scatter plots. For independent labels the points lie on the diagonal. For a matching and a chain they scatter around it."}} tags=["hide-input"]
eye = torch.eye(4, **like)
labels = eye[:3, :3][torch.tensor(list(itertools.product(range(3), repeat=3)))]
matchings = eye[torch.tensor(list(itertools.permutations(range(4))))]
cases = {
    "labels": (sl.Categorical(), torch.randn(1, 3, 3, **like), labels),
    "matching": (sl.Matching(), torch.randn(1, 4, 4, **like), matchings),
    "chain": (
        sl.Chain(),
        sl.Chain.pack(torch.randn(1, 3, 3, **like), torch.randn(3, 3, **like)),
        sl.Chain().argmax(sl.Chain.pack(labels)),
    ),
}
gaps = {}
figure, axes = plt.subplots(1, 3, figsize=(5.5, 2.8))
for panel, name in zip(axes, cases, strict=True):
    structure, mu, every = cases[name]
    every = every.flatten(1)
    gibbs = (every @ mu.flatten() / sigma).softmax(0).cpu()
    drawn = sl.sample_perturbed(mu, structure, sigma, samples).flatten(1)
    counts = (drawn @ every.T).argmax(1).bincount(minlength=len(every)).cpu()
    gaps[name] = (counts / samples - gibbs).abs().sum() / 2
    panel.axline((0, 0), slope=1, c="0.5", lw=1)
    panel.scatter(gibbs, counts / samples, s=14)
    panel.set(title=f"{name}\ngap {gaps[name]:.3f}")
axes[0].set(ylabel="share of draws")
axes[1].set(xlabel="Gibbs probability")
plt.show()

# %% tags=["hide-input"]
claim("the identity holds for independent labels.", gaps["labels"] < 0.01)
shared = min(gaps["matching"], gaps["chain"])
claim("it fails for the matching and the chain.", shared > 0.02)

# %% [markdown]
# The estimator does not need the identity. It holds whenever any two structures differ in an entry that takes noise, even if some scores take none. The chain is the slides' general case: it has scores on
# pairs of positions, and noise on single positions only.
#
# ## Noise makes the maximiser unique
#
# The first step of the derivation needs a single maximiser. Two structures tie only if $\langle \gamma, y - y' \rangle$ takes one particular value, and continuous noise does that with probability zero. Here are 10,000
# matchings with scores of 0 or 1, where ties are the rule.

# %% mystnb={"figure": {"caption": "The share of 4 × 4 matching problems by their number of best solutions. The least noise breaks every tie."}, "image": {"alt": "A bar chart. Without noise most problems have two or more maximisers. With noise all have exactly one."}} tags=["hide-input"]
tied, shares = (torch.randn(10_000, 16, **like) > 0).double(), {}
figure, panel = plt.subplots(figsize=(5.5, 2.8))
for level, offset in [(0.0, -0.2), (0.001, 0.2)]:
    totals = (tied + level * gumbel(10_000, 16)) @ matchings.flatten(1).T
    best = (totals == totals.amax(1, True)).sum(1).clamp(max=6)
    shares[level] = best.bincount(minlength=7)[1:].cpu() / 100
    places = torch.arange(1, 7) + offset
    panel.bar(places, shares[level], 0.4, label=f"σ = {level:g}")
panel.set(xlabel="maximisers (6 means 6 or more)", ylabel="% of problems")
panel.legend()
plt.show()

# %% tags=["hide-input"]
claim("most problems tie without noise.", shares[0.0][0] < 50)
claim("none ties with it.", shares[0.001][0] == 100)

# %% [markdown]
# ## Exercises
#
# 1. The two solves share their noise. Draw fresh noise for the second one. What happens to the estimator's mean, and to its variance?
# 2. The bias has opposite signs for $\epsilon$ and $-\epsilon$. Use that to make an estimator with less bias, at the same two solves.

# %% [markdown]
# **Solution 1.** The mean is the same. But now the two answers differ in most draws, and not only at a border, so the variance grows as $1/\epsilon^2$ in place of $1/|\epsilon|$.

# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
first, second = (scores + sigma * gumbel(samples, 3) for _ in range(2))
fresh = (argmax(second - 0.1 * costs) - argmax(first)) / -0.1
for name, draws in [("shared", estimates(-0.1)), ("fresh", fresh)]:
    print(
        f"{name}: mean {draws[:, 0].mean():.2f}, variance {draws[:, 0].var():.1f}"
    )

# %% [markdown]
# **Solution 2.** Tilt half as far in each direction. This is a central difference, in which the first-order terms of the bias cancel.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
central = (argmax(first + 0.5 * costs) - argmax(first - 0.5 * costs)).mean(0)
for name, mean in [
    ("one side", estimates(-1.0).mean(0)),
    ("central", central),
]:
    print(
        f"{name}: largest error {(mean[:3] - gradients['exact'][:3]).abs().max():.3f}"
    )

# %% [markdown]
# **Try next.** With less noise, the bias sets in at a smaller $\epsilon$, because what matters is $\epsilon c / \sigma$. Change `sigma` at the top or, in a clone, run:
#
# ```bash
# python3 run.py reproduce theory -p sigma 0.3
# ```
