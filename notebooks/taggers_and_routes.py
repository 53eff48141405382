# %% [markdown]
# # Taggers and routes
#
# *This chapter runs as downloaded, with spenlib and its `plot` extra ({doc}`getting_started`).*
#
# Here are two whole jobs for the direct loss of {doc}`theory`. The first marks the names in a sentence, and is judged by a score that has no gradient. The second learns how long roads take, on a map where
# a route may turn in any direction.

# %% tags=["parameters"]
seed = 0
device = "cpu"
steps = 300  # for each tagger; the routes take three times as many
seeds = 5  # the number of towns
k = 16  # the taggings that the F1 loss tries

# %%
import copy
import random

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy import stats
from scipy.sparse import csgraph, csr_array
from torch import nn
from torch.nn.functional import softplus
from torch.nn.utils.rnn import pad_sequence

import spenlib as sl

plt.style.use("spenlib.book")
random.seed(seed)
torch.manual_seed(seed)


def claim(text, holds):
    print(f"{'Holds' if holds else 'Does not hold'}: {text}")


def interval(values):
    """Give a mean and the half-width of its 95% interval."""
    half = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return np.mean(values), half


def fit(model, loss, learning_rate, steps):
    """Minimise loss(model, rows) on batches of the first 1,000 rows."""
    adam = torch.optim.Adam(model.parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
    for rows in torch.randint(1000, (steps, 32)):
        adam.zero_grad()
        loss(model, rows).backward()
        adam.step()
        schedule.step()
    return model


# %% [markdown]
# ## Sentences and their tags
#
# Each word gets one of five tags. `B-PER` begins the name of a person and `I-PER` continues it. `B-LOC` and `I-LOC` do the same for a place, and `O` is any other word. A whole name is a *span*.
# We make up sentences from three lists of words that overlap, so most names are also ordinary words.
#
# The data then have the usual form: integer words and integer tags, padded to one length, and a mask that is true at the real positions.

# %%
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
LISTS = {
    "O": "we met in near the may will rose mark bath reading nice split",
    "PER": "anna may will rose mark",
    "LOC": "oslo bath reading nice split",
}
WORDS = sorted(set(" ".join(LISTS.values()).split()))


def sentence():
    """Return a row of (word, tag) for each position."""
    kinds = random.choices(["PER", "LOC"], k=random.randint(1, 2))
    kinds += ["O"] * random.randint(3, 10)
    pairs = []
    for kind in random.sample(kinds, len(kinds)):
        span = ["O"] if kind == "O" else [f"B-{kind}", f"I-{kind}"]
        for tag in span[: random.randint(1, 2)]:
            word = random.choice(LISTS[kind].split())
            pairs.append((WORDS.index(word), TAGS.index(tag)))
    return torch.tensor(pairs, device=device)


sentences = [sentence() for _ in range(3000)]
padded = pad_sequence(sentences, batch_first=True, padding_value=-100)
words, tags = padded[..., 0].clamp(min=0), padded[..., 1]  # (N, T)
mask, test = tags >= 0, slice(1000, None)

# %% [markdown]
# ## A conditional random field
#
# A tagging $y$ of $n$ words has a score for each word's tag, for each pair of neighbouring tags, and for its first and last tags:
#
# $$
# s(y) = a_{y_1} + \sum_{t=1}^{n} u_{t, y_t} + \sum_{t=2}^{n} P_{y_{t-1}, y_t} + b_{y_n}.
# $$ (tagging-score)
#
# A `Chain` holds one batch's mask, and its method `scores` joins the four parts. Our $u$ is a table with a row for each word, but it could be the output of any network. A score of $-\infty$ forbids a choice.
# We use that so that an `I` tag can only continue a span of its own kind.


# %%
class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.unary = nn.Parameter(torch.zeros(len(WORDS), 5))
        self.pairs = nn.Parameter(torch.zeros(5, 5))
        self.start = nn.Parameter(torch.zeros(5))
        self.end = nn.Parameter(torch.zeros(5))
        rule = torch.zeros(5, 5)  # rule[i, j] is for tag i followed by tag j
        rule[[0, 3, 4], 2] = rule[[0, 1, 2], 4] = -torch.inf
        self.register_buffer("rule", rule)

    def forward(self, words, mask):
        chain = sl.Chain(mask=mask)
        pairs = self.pairs + self.rule
        start = self.start + self.rule[0]  # as if an O came before
        unary = self.unary[words]  # (B, T, 5)
        return chain, chain.scores(unary, pairs, start=start, end=self.end)


# %% [markdown]
# A *conditional random field* (CRF) gives each tagging the probability $e^{s(y)} / Z$, where $Z$ sums $e^{s(y)}$ over all taggings. The method `log_partition` finds $\log Z$ in one pass along the sentence, and
# `log_likelihood` subtracts it from the score of the true tags. Maximising that is the usual way to train a tagger. To predict, `argmax` finds the best tagging as zeros and ones, and `to_tags` turns it into integers.


# %% tags=["nbval-ignore-output"]
def likelihood_loss(model, rows):
    chain, scores = model(words[rows], mask[rows])
    return -chain.log_likelihood(scores, tags[rows]).mean()


def predict(model, rows=test):
    chain, scores = model(words[rows], mask[rows])
    return chain.to_tags(chain.argmax(scores))  # (N, T), -100 in the padding


crf = fit(Tagger().to(device), likelihood_loss, 0.1, steps)
right = (predict(crf) == tags[test])[mask[test]]
print(f"{right.float().mean():.1%} of the words get the right tag")

# %% [markdown]
# ## Training on the F1 of spans
#
# Taggers are judged by whole names. A span counts only if its kind, its first word and its last word are all right. A sentence's F1 is twice the number of such spans, over the number found plus the number true.


# %%
def spans(row):
    """Return the (kind, first, last) of each name in a list of tags."""
    found = []
    for place, tag in enumerate(row):
        if tag in (1, 3):
            found.append((tag, place, place))
        elif tag in (2, 4):
            found[-1] = (*found[-1][:2], place)
    return set(found)


def f1(guesses, truths):
    """Score each row of tags against its set of true spans."""
    pairs = zip(map(spans, guesses.tolist()), truths, strict=True)
    return np.array([2 * len(a & b) / (len(a) + len(b)) for a, b in pairs])


true_spans = np.array([spans(row) for row in tags.tolist()])

# %% [markdown]
# Direct loss needs the tagging that maximises $s(y) + \epsilon\,\ell(y)$. If $\ell$ counts wrong tags it is a sum over positions, which `chain.hamming_costs` gives, and the chain's own solver does the job. F1 is no such sum. So `AnyLoss` lists the $k$ taggings with the
# highest scores, calls our function on each, and takes the best of those.
#
# **That is exact once the $k$-th score trails the first by $|\epsilon|$ times the range of the loss**, because no tagging further down could then make up the gap. Otherwise it may miss a better one. A sentence teaches nothing unless its
# list holds a better tagging than the first, so we begin from the trained CRF. For a fair comparison, a copy of the CRF trains for as long on its own loss.


# %% tags=["nbval-ignore-output"]
def f1_loss(model, rows):
    chain, scores = model(words[rows], mask[rows])
    truths = true_spans[rows.tolist()]
    loss = sl.AnyLoss(lambda y: 1 - f1(chain.to_tags(y), truths), k)
    return sl.direct_loss(scores, loss, chain)


def hamming_loss(model, rows):
    chain, scores = model(words[rows], mask[rows])
    costs = chain.hamming_costs(tags[rows], classes=5)
    return sl.direct_loss(scores, costs, chain)


losses = {"CRF": likelihood_loss, "Hamming": hamming_loss, "F1": f1_loss}
taggers, results = {}, {}
for name, loss in losses.items():
    taggers[name] = fit(copy.deepcopy(crf), loss, 0.03, steps)
    results[name] = 100 * f1(predict(taggers[name]), true_spans[test])
    print(f"trained on {name}: mean F1 {results[name].mean():.1f}%")
gain, half = interval(results["F1"] - results["CRF"])
print(f"F1 training gains {gain:.1f} ± {half:.1f} points on the CRF")

# %% [markdown]
# The interval is over the test sentences, for one seed. The CRF is trained to be right about probabilities, and here most names are more likely than not to be ordinary words. So its best tagging leaves them out. F1 gives
# nothing for a sentence with no span found, so it pays to guess, and direct loss learns that.
#
# There is a simpler way to guess more: add a bonus to the CRF's `B` tags, and choose its size on the training sentences.


# %% tags=["nbval-ignore-output"]
def with_bonus(bonus, rows):
    model = copy.deepcopy(taggers["CRF"]).requires_grad_(False)
    model.unary[:, [1, 3]] += bonus
    return 100 * f1(predict(model, rows), true_spans[rows])


bonus = max(np.arange(9) / 4, key=lambda b: with_bonus(b, slice(1000)).mean())
lead = interval(results["F1"] - with_bonus(bonus, test))
print("F1 training less the CRF with a bonus: {:.1f} ± {:.1f}".format(*lead))

# %% [markdown]
# **The bonus does about as well.** Direct loss finds the correction without being told its form, which matters when your score has no such simple one. It can gain only where the likeliest tagging is a poor bet
# under that score, and we chose these lists of words to make it so. Where names are easier to spot, expect no gain on a CRF.
#
# ## The K best taggings
#
# Where a sentence is ambiguous, give several answers. `k_best` lists them for the whole batch, best first. Under the CRF, a score less $\log Z$ is a log probability. A sentence with fewer than $K$ taggings has scores of $-\infty$ past its last.

# %% tags=["nbval-ignore-output"]
chain, scores = crf(words[test], mask[test])
solutions, values = sl.k_best(scores, chain, 3)
best = chain.to_tags(solutions)  # (N, K, T)
chances = (values - chain.log_partition(scores)[:, None]).exp()  # (N, K)


def show(label, row, names, real):
    print(f"{label:>5}", *(f"{names[i]:7}" for i in row[real]))


for row in (mask[test].sum(1) <= 5).nonzero()[:2, 0]:
    real = mask[test][row]
    show("", words[test][row], WORDS, real)
    show("true", tags[test][row], TAGS, real)
    for tagging, chance in zip(best[row], chances[row], strict=True):
        show(f"{chance:.0%}", tagging, TAGS, real)
    print()
hits = (best == tags[test][:, None]).all(2).float()
print(f"the first is wholly right in {hits[:, 0].mean():.0%} of the sentences")
print(f"one of the three is in {hits.sum(1).mean():.0%}")

# %% tags=["hide-input"]
claim("the CRF tags most words rightly.", right.float().mean() > 0.6)
claim("training on F1 beats the CRF.", gain > half)
claim("a tuned bonus comes within three points of that.", abs(lead[0]) < 3)
claim(
    "the three best hold the truth about as often as the CRF expects.",
    abs(hits.sum(1).mean() - chances.sum(1).mean()) < 0.05,
)

# %% [markdown]
# ## Routes on a map
#
# In {doc}`decisions` every road leads right or down. A real map has two-way streets, loops, and parallel roads between the same crossings. `ShortestPath` takes any graph from networkx as it is, with scores in the order of `graph.edges`.
# It also takes a list of pairs, which are one-way unless you say otherwise. Here the quickest way from 0 to 3 uses the road between 1 and 2 backwards.

# %%
roads = [(0, 1), (0, 2), (1, 2), (1, 3), (2, 3)]
times = torch.tensor([[10.0, 1, 1, 1, 10]], device=device)
village = sl.ShortestPath(roads, source=0, target=3, directed=False)
routes, totals = sl.k_best(-times, village, 3)
for route, total in zip(routes[0], -totals[0], strict=True):
    print(f"{total:2.0f} minutes:", *(roads[i] for i in route.nonzero()))

# %% [markdown]
# Cycles bring one rule: **no cost may be negative**. With negative costs, finding the shortest route that visits no crossing twice is NP-hard. So scores above zero are refused, and a model should end in a function such as `-softplus`.
# The noise of direct loss could still push a cost below zero. Such a cost counts as zero, and the gradient passes straight through that clamp.
#
# ## Learning the roads' costs
#
# Our town has 8 by 8 crossings and 112 two-way roads. As in {doc}`decisions`, each road's cost is a power of a sum of the day's five features, times a random factor. Every day has a trip between two random crossings, and `between` gives a
# batch its own ends. The *regret* is the extra time that the chosen routes take, as a share of the best routes' time in hindsight.
#
# Least squares fits the same model to the costs themselves. We also show the route with the fewest roads, which takes no learning, and the route under the true mean costs, which no model can beat on average.

# %% tags=["nbval-ignore-output"]
town = sl.ShortestPath.grid(8, 8, directed=False)


def trips(count):
    sources, targets = torch.rand(count, 64).argsort(1)[:, :2].T
    return town.between(sources, targets)


def study():
    """Draw a town's costs, and return each method's regret on new days."""
    x = torch.randn(3000, 5, device=device)
    mixing = torch.rand(5, 112, device=device).round()
    means = ((x @ mixing / 5**0.5 + 3) ** 4 + 1) / 3.5**4
    costs = means * (0.5 + torch.rand_like(means))

    def squares(model, rows):
        return (softplus(model(x[rows])) - costs[rows]).square().mean()

    def direct(model, rows):
        scores = -softplus(model(x[rows]))
        return sl.direct_loss(scores, costs[rows], trips(len(rows)))

    guesses = {"fewest roads": torch.ones_like(costs)}
    for name, loss in {
        "direct loss": direct,
        "least squares": squares,
    }.items():
        model = fit(nn.Linear(5, 112).to(device), loss, 0.1, 3 * steps)
        guesses[name] = softplus(model(x))
    guesses["true means"] = means

    unseen = trips(2000)
    least = (unseen.argmax(-costs[test]) * costs[test]).sum()
    paid = {
        name: (unseen.argmax(-guess[test]) * costs[test]).sum()
        for name, guess in guesses.items()
    }
    return {name: 100 * float(paid[name] / least - 1) for name in paid}


towns = [study() for _ in range(seeds)]
regrets = {name: np.array([one[name] for one in towns]) for name in towns[0]}
for name, values in regrets.items():
    print("{:>13}: regret {:.1f} ± {:.1f}%".format(name, *interval(values)))
gap = interval(regrets["direct loss"] - regrets["least squares"])
print("direct loss less least squares: {:.1f} ± {:.1f} points".format(*gap))

# %% mystnb={"figure": {"caption": "The regret of each method on 2,000 new trips, with a dot for each town."}, "image": {"alt": "Four rows of dots along an axis of regret. The fewest roads lie far to the right. Direct loss, least squares and the true means lie close together on the left, in falling order."}} tags=["hide-input"]
figure, axes = plt.subplots(figsize=(5.5, 2.3))
for name, values in regrets.items():
    axes.plot(values, [name] * seeds, "o", alpha=0.6)
axes.set(xlabel="regret (%)", xlim=(0, None), ylim=(3.5, -0.5))
plt.show()

# %% [markdown]
# The intervals are over the towns. **Direct loss learns the routes, and least squares learns them a little better.** This model can nearly express the true costs, and least squares sees every road on every day, where direct loss hears only of
# the roads on two routes. {doc}`decisions` shows where direct loss wins, which is where the model is wrong.
#
# ## A Dijkstra of your own
#
# A plain function that you pass as the solver gets scores of either sign, since the library cannot know what it takes. To keep negative costs from it, make it the `argmax` of a `Structure` with `max_score = 0`.
# It then has the same check and the same clamp as `ShortestPath`. This one calls SciPy on the village.


# %%
class Dijkstra(sl.Structure):
    max_score = 0

    def argmax(self, scores):
        assert (scores <= 0).all()
        found, ends = torch.zeros_like(scores), np.int32(roads).T
        for route, costs in zip(found, -scores.numpy(force=True), strict=True):
            graph = csr_array((costs, tuple(ends)), shape=(4, 4))
            _, before = csgraph.dijkstra(
                graph, directed=False, indices=0, return_predecessors=True
            )
            node = 3
            while node != 0:
                route[roads.index(tuple(sorted([before[node], node])))] = 1
                node = before[node]
        return found


outputs = torch.zeros(1, 5, device=device, requires_grad=True)
adam = torch.optim.Adam([outputs], 0.3)
for _ in range(60):
    adam.zero_grad()
    sl.direct_loss(-softplus(outputs), times, Dijkstra(), samples=4).backward()
    adam.step()
learned = Dijkstra().argmax(-softplus(outputs))
print(f"the learned route takes {(learned * times).sum():.0f} minutes")

# %% tags=["hide-input"]
claim(
    "in every town, direct loss removes over half of the regret of the fewest roads.",
    (regrets["direct loss"] < regrets["fewest roads"] / 2).all(),
)
claim("least squares is ahead, by under two points.", gap[1] < gap[0] < 2)
claim("the own solver learns the best route.", learned.equal(routes[:, 0]))

# %% [markdown]
# ## Exercises
#
# 1. The gradient of $\log Z$ holds the *marginals*: the probability of each tag at each word. Why? Use them to tag each test word with its likeliest tag. Does that get more words right than the best whole tagging?
# 2. F1 lies between 0 and 1. For what share of the test sentences is `AnyLoss` sure to be exact under the CRF's scores, at $|\epsilon| = 1$ and at $|\epsilon| = 4$?

# %% [markdown]
# **Solution 1.** The derivative of $\log Z$ for one score is the sum of $e^{s(y)} / Z$ over the taggings that use it, which is their probability. If the model is right, each word's likeliest tag
# makes the fewest errors on average, though together those tags may break the rule on `I` tags. On these sentences the two ways hardly differ.

# %% Solution to exercise 1 tags=["hide-cell", "nbval-ignore-output"]
(marginals,) = torch.autograd.grad(chain.log_partition(scores).sum(), scores)
each = (marginals[:, :, 0].argmax(-1) == tags[test])[mask[test]]
print(f"{each.float().mean():.1%}, against {right.float().mean():.1%}")

# %% [markdown]
# **Solution 2.** The range of the loss is 1, so the $k$-th score must trail the first by $|\epsilon|$. The larger $|\epsilon|$ is, the fewer sentences pass.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
_, values = sl.k_best(scores, chain, k)
for size in (1, 4):
    sure = values[:, 0] - values[:, -1] >= size
    print(f"at {size}: {sure.float().mean():.0%}")

# %% [markdown]
# **Try next.** See how short the list of taggings can be. Change `k` at the top or, in a clone, run:
#
# ```bash
# python3 run.py reproduce taggers_and_routes -p k 4
# ```
