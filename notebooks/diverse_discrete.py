# %% [markdown]
# # K diverse discrete answers
#
# Randomized SPENs return $K$ answers, but continuous ones. Direct loss handles discrete structures, but
# returns one. Can the Oracle-K cost be minimised directly over structures?
#
# ## Noise is not enough
#
# The obvious way to get $K$ structures is to draw the noise in {eq}`perturbed` $K$ times. But that noise is
# independent across entries. If the answer is *either* ascending *or* descending, scores that allow both
# give draws that are ascending in some places and descending in others.
#
# ## Oracle-K by direct loss
#
# Let the network give $K$ sets of scores, each perturbed to $s_k = \mu_k + \sigma_k \gamma_k$. Together the
# $K$ predictions form one large structure, whose loss is $\min_k \ell(y_k)$. For $\epsilon < 0$, adding
# $\epsilon$ times a minimum is the same as maximising over which $k$ pays it:
#
# $$
# \max_{y_1 \dots y_K} \Bigl[ \sum_j \langle s_j, y_j \rangle + \epsilon \min_k \ell(y_k) \Bigr]
# = \sum_j V_j - \min_k \bigl(V_k - V_k(\epsilon)\bigr),
# $$ (joint)
#
# where $V_k = \max_y \langle s_k, y \rangle$ and $V_k(\epsilon) = \max_y \langle s_k + \epsilon c, y \rangle$. So the
# joint problem is exact after $2K$ ordinary solves. Only the set whose maximum drops least changes, and it
# alone gets the gradient {eq}`estimator`. This is `oracle_direct_loss`.
#
# ## Two tasks, three methods
#
# - **Hidden direction:** sort ten numbers, upwards or downwards by a coin that the model never sees.
# - **Digits:** given the upper half of a binarised digit, complete the 32 pixels of the lower half.
#
# *Noisy draws* of one score set and *K score sets* both train on {eq}`joint`, with a learned $\sigma$; the first
# simply ties its $K$ sets together. On the digits, a *relaxed SPEN* also competes: it descends an energy over
# $[0, 1]^{32}$ from learned starts, and rounds.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
seeds = 1
k = 4
steps = 800
tune = False  # False reuses the recorded tuning

# %% tags=["hide-cell"]
import itertools

import torch

import spenlib as sl
from notebooks.support import sorting, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.records import summary
from spenlib import plots
from spenlib.datasets import load_digits
from spenlib.experiments.sweeps import grid
from spenlib.randomness import perceptron, seeded

chapter = Chapter("diverse_discrete", globals())


# %%
class ScoreSets(torch.nn.Module):
    """`network` maps x to (B, sets, ...). With one set, the K answers differ by noise alone."""

    def __init__(self, network, structure, features, k):
        super().__init__()
        self.network, self.structure, self.k = network, structure, k
        self.sigma = sl.NoiseScale(features)

    def loss(self, x, y, generator, relax=0.0):
        scores = self.network(x).expand(-1, self.k, -1, -1)
        return sl.oracle_direct_loss(
            scores, 1 - y, self.structure, self.sigma(x), -3.0, relax=relax, generator=generator
        )

    def forward(self, x, generator):
        scores = self.network(x)
        if scores.shape[1] == self.k:
            return self.structure.argmax(scores.flatten(0, 1)).view_as(scores)
        draws = sl.sample_perturbed(
            scores[:, 0], self.structure, self.sigma(x), self.k, generator=generator
        )
        return draws.transpose(0, 1)


# %% tags=["hide-cell", "nbval-ignore-output"]
class Scores(torch.nn.Module):
    def __init__(self, task, sets, generator):
        super().__init__()
        self.sorts, self.sets = task == "hidden direction", sets
        widths = (1, 32, sets * 10) if self.sorts else (32, 128, sets * 64)
        self.layers = perceptron(*widths, activation=torch.nn.ReLU, generator=generator)

    def forward(self, x):
        if self.sorts:
            return self.layers(2 * x[..., None] - 1).view(len(x), 10, self.sets, 10).transpose(1, 2)
        return self.layers(x).view(len(x), self.sets, 32, 2)


def hidden_direction(count, generator, device):
    x = torch.rand(count, 10, generator=generator)
    coin = torch.rand(count, 1, generator=generator) - 0.5
    return x.to(device), sorting.ranks(x * coin.sign()).to(device)


def splits(task, generator, device):
    if task == "hidden direction":
        fresh = (hidden_direction(32, generator, device) for _ in itertools.count())
        return fresh, *(hidden_direction(1000, seeded(10**6 + part), device) for part in (0, 1))
    halves = [
        (images > 0.5).float().view(-1, 2, 32).to(device).unbind(1) for images, _ in load_digits()
    ]
    return [(upper, torch.stack([1 - lower, lower], -1)) for upper, lower in halves]


def answers(model, x):
    if isinstance(model, ScoreSets):
        return model(x, seeded(0))
    pixels = model.domain.round(model(x))
    return torch.stack([1 - pixels, pixels], -1)


def percent_wrong(model, x, y):
    right = (answers(model, x) * y[:, None]).sum(-1).mean(-1)
    return 100 * (1 - right.amax(1)).mean().item()


def fit(task, method, learning_rate, relax, k, steps, seed, device):
    generator = seeded(seed)
    train, validation, test = splits(task, generator, device)
    if method == "relaxed SPEN":
        energy = sl.MLPEnergy(32, 32, hidden=128, generator=generator)
        starts = sl.LearnedStarts(k, 32, generator=generator)
        model = sl.RandomizedSPEN(
            energy, starts, sl.GradientDescent(3, step_size=30.0), domain=sl.Box()
        )
        train = train[0], train[1][..., 1]
    else:
        network = Scores(task, k if method == "K score sets" else 1, generator)
        structure = sl.Matching() if network.sorts else sl.Categorical()
        model = ScoreSets(network, structure, test[0].shape[1], k)
    history = sl.train(
        model.to(device),
        train,
        steps=steps,
        learning_rate=learning_rate,
        loss_options=lambda done: {"relax": relax * max(1 - 2 * done, 0)},
        validation=lambda: percent_wrong(model, *validation),
        validate_every=50,
        generator=generator,
        progress=False,
    )
    return model, test, history.validation[history.best_step]


def compete(**options):
    model, test, validation = fit(**options)
    return {"validation": validation, "wrong": percent_wrong(model, *test)}


entries = grid(task=["hidden direction", "digits"], method=["noisy draws", "K score sets"])
entries += grid(task="digits", method="relaxed SPEN")
candidates = grid(learning_rate=[0.003, 0.01, 0.03], relax=[0.0, 0.2], k=k, steps=steps, seed=100)
trials = [a | b for a in entries for b in candidates if tune]
tuned = tuning.tune(
    chapter, "diverse_discrete", compete, trials, ["task", "method"], ["learning_rate", "relax"]
)
settings = [run for choice in tuned for run in grid(**choice, k=k, steps=steps, seed=chapter.seeds)]
live = chapter.run("diverse_discrete", compete, settings)
recorded = chapter.recorded("diverse_discrete")

# %% [markdown]
# Each method takes the best on validation of six settings: three learning rates, with and without the
# relaxed cost {eq}`relaxed`. The table gives the percentage of positions or pixels wrong in the best of the four
# answers, over 10 recorded seeds.

# %% tags=["hide-input", "nbval-ignore-output"]
table = summary(recorded, "wrong", ["task", "method"]).set_axis(["recorded"], axis=1)
table.assign(**{"this run": summary(live, "wrong", ["task", "method"]).wrong})

# %% [markdown]
# With one score set, noise mixes the two directions and most positions are wrong. With $K$ sets, the
# directions go to different sets and almost nothing is. On the digits, $K$ score sets again beat noisy
# draws, but **the relaxed SPEN does as well**: where a convex relaxation is this simple, the older method
# is enough. Direct loss is the choice where rounding is hard, as for permutations.
#
# ## The completions

# %% mystnb={"figure": {"caption": "Test digits and each method's completions of their lower halves. The given half is grey, and a frame marks each method's best."}, "image": {"alt": "A grid of small binary digits. Each row has the truth, then four completions from each of three methods, which share its upper half."}} tags=["hide-input"]
panels, best, titles = [], [], ["truth"]
for choice in (choice for choice in tuned if choice["task"] == "digits"):
    model, (upper, lower), _ = fit(**choice, k=k, steps=steps, seed=seed, device=device)
    found = answers(model, upper[:6])[..., 1]
    panels.append(found)
    closest = (found != lower[:6, None, :, 1]).sum(-1).argmin(1)
    best.append(torch.nn.functional.one_hot(closest, k))
    titles += [f"{choice['method'].replace(' score', '')}\n{index + 1}" for index in range(k)]
lowers = torch.cat([lower[:6, None, :, 1], *panels], 1)
images = torch.cat([0.5 * upper[:6, None].expand_as(lowers), lowers], -1).unflatten(-1, (8, 8))
plots.image_rows(images, titles, torch.cat([0 * best[0][:, :1], *best], 1))

# %% tags=["hide-input"]
chapter.agrees(live, "diverse_discrete", ["task", "method", "k"], "wrong", margin=2)
wrong = live.groupby(["task", "method"]).wrong.mean()["hidden direction"]
chapter.claim(
    "K score sets sort in a hidden direction with at most 2% wrong.", wrong["K score sets"] <= 2
)
chapter.claim("noisy draws of one score set do not.", wrong["noisy draws"] > 20)

# %% [markdown]
# **Try next.** Set `k` to 2, which is just enough for the hidden direction. Does every seed find both orders?
