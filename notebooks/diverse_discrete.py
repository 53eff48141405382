# %% [markdown]
# # K diverse discrete answers
#
# *This chapter needs a clone, where `python3 run.py reproduce diverse_discrete` runs it.*
#
# Randomized SPENs return $K$ answers, but continuous ones. Direct loss handles discrete structures, but returns one. How do we get $K$ structures, of
# which at least one is close to the truth?

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
k = 4
steps = 800
study = False  # True tunes again, and runs every task

# %%
import torch

import spenlib as sl

torch.manual_seed(seed)
matching = sl.Matching()

# %% Set-up tags=["hide-cell"]
import matplotlib.pyplot as plt
import pandas as pd

from notebooks.support import diverse, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.diverse import (
    BEST,
    DIGITS,
    DISTINCT,
    DRAWS,
    NOISY,
    QUIET,
    SETS,
    SORTING,
    SPEN,
    TAGGING,
)
from notebooks.support.records import by_seed, interval, positive, summary
from spenlib import plots
from spenlib.experiments.sweeps import grid

chapter = Chapter("diverse_discrete", globals())

# %% [markdown]
# ## Two ways with one model
#
# A model with one set of scores offers two ways. We can draw the noise in {eq}`perturbed` $K$ times. Or we can list the $K$ structures with the highest
# scores, which `k_best` does exactly.
#
# The second best is easier to find than it seems. It must differ from the best somewhere, so a matching must give up at least one of the best one's
# pairs. We forbid each pair in turn, solve again, and keep the highest result.

# %%
scores = torch.randn(5, 5)
best = matching.argmax(scores[None])[0]
tries = scores.repeat(5, 1, 1)
for index, (row, column) in enumerate(best.nonzero()):
    tries[index, row, column] = -torch.inf
second = (matching.argmax(tries) * scores).sum((1, 2)).max()

found, values = sl.k_best(scores[None], matching, 3)
print(f"by hand {second:.3f}, from the library {values[0, 1]:.3f}")

# %% tags=["hide-input"]
chapter.claim(
    "the library agrees with the short version.",
    torch.allclose(second, values[0, 1]),
)

# %% [markdown]
# To go further, each try also keeps the pairs before the one that it forbids. The tries then split all the other matchings into classes that do not
# overlap, and the winning class is split in its turn. This is Lawler's partition, and it works for any exact solver, including your own.
#
# Both ways share a weakness. Their answers are small changes to one favourite. If the truth is *either* ascending *or* descending, one set of scores
# must allow both, and its answers are then ascending in some places and descending in others.
#
# ## Oracle-K by direct loss
#
# So let the network give $K$ sets of scores, each perturbed to $s_k = \mu_k + \sigma \gamma_k$. Together the $K$ predictions form one large structure,
# whose loss is $\min_k \ell(y_k)$. For $\epsilon < 0$, adding $\epsilon$ times a minimum is the same as letting the maximiser choose which $k$ pays it:
#
# $$
# \begin{aligned}
# &\max_{y_1 \dots y_K} \Bigl[ \sum_j \langle s_j, y_j \rangle + \epsilon \min_k \ell(y_k) \Bigr] \\
# &\quad = \sum_j V_j - \min_k \bigl(V_k - V_k(\epsilon)\bigr).
# \end{aligned}
# $$ (joint)
#
# Here $V_k$ is the maximum of $\langle s_k, y \rangle$, and $V_k(\epsilon)$ is the maximum with $\epsilon \ell(y)$ added. The joint problem is therefore
# exact after $2K$ ordinary solves. Only the set whose maximum drops least changes, and it alone gets the gradient {eq}`estimator`. This is
# `oracle_direct_loss`, and `OracleDirectLoss` is its module.
#
# Let us try it on a *hidden direction*. The task is to sort ten numbers, upwards or downwards by a coin that the model never sees.


# %%
def hidden_direction(count):
    x, coin = torch.rand(count, 10), torch.randn(count, 1).sign()
    return x, torch.eye(10)[(coin * x).argsort().argsort()]


def score_sets(x):
    return network(2 * x[..., None] - 1).unflatten(2, (k, 10)).transpose(1, 2)


network = torch.nn.Sequential(
    torch.nn.Linear(1, 32), torch.nn.ReLU(), torch.nn.Linear(32, k * 10)
)
loss = sl.OracleDirectLoss(matching, epsilon=-3.0)
adam = torch.optim.Adam(network.parameters(), 0.01)
for _ in range(steps):
    x, y = hidden_direction(32)
    adam.zero_grad()
    loss(score_sets(x), 1 - y).backward()
    adam.step()

x, y = hidden_direction(1000)
answers = sl.distinct_argmax(score_sets(x), matching)

# %% mystnb={"figure": {"caption": "The answers for one list of numbers, with each number's place against its size. Some score sets have learned to sort upwards and some downwards. Where two agree, the later one gives its next best answer."}, "image": {"alt": "A row of small scatter plots, one for each answer. The dots lie along a rising or a falling diagonal, in some with two neighbours swapped."}} tags=["hide-input"]
figure, panels = plt.subplots(
    1, k, figsize=(5.5, 2.2), sharey=True, squeeze=False
)
places = 1 + answers[0].argmax(-1)[:, x[0].argsort()]
for index, panel in enumerate(panels[0]):
    panel.plot(range(1, 11), places[index], "o-", ms=4, lw=1)
    panel.set(title=f"answer {index + 1}", xticks=[1, 10], yticks=[1, 10])
panels[0, 0].set(ylabel="place")
figure.supxlabel("the numbers, from least to greatest", fontsize="medium")
plt.show()

# %% [markdown]
# We will come back to why the answers are read with `distinct_argmax`.
#
# ## Three tasks
#
# - **Hidden direction** is the task above.
# - In **digits**, the model sees the upper half of a black and white digit, and completes the 32 pixels of the lower half.
# - In **tagging**, it gives one of five tags to each word of a sentence of 4 to 10 words. The sentences come from a random hidden Markov model whose
#   words are ambiguous. The structure is a `Chain` with `lengths`, and the model scores each word's tag and each pair of neighbouring tags.
#
# The model for the *K best* trains by ordinary direct loss. The model for *noisy draws* trains on {eq}`joint` with its $K$ sets tied together. On the
# digits a *relaxed SPEN* also competes, which descends an energy over $[0, 1]^{32}$ from learned starts, and rounds. Each method takes the best of
# eight settings on validation data. They are four learning rates with and without the relaxed cost {eq}`relaxed` or, for the K best, eight learning
# rates. The noise has $\sigma = 1$, and $\epsilon = -3$.

# %% The study tags=["hide-cell", "nbval-ignore-output"]
tried = diverse.candidates(k=k, steps=steps, seed=100) if study else []
tuned = tuning.tune(
    chapter,
    "diverse_discrete",
    diverse.trial,
    tried,
    ["task", "method"],
    ["learning_rate", "relax"],
)
chosen = {
    (one["task"], one["method"]): one | {"k": k, "steps": steps}
    for one in tuned
}
wanted = chosen if study else [(TAGGING, BEST), (TAGGING, SETS)]
settings = [
    run for key in wanted for run in grid(**chosen[key], seed=chapter.seeds)
]
live = chapter.run("diverse_discrete", diverse.trial, settings)
recorded = chapter.recorded("diverse_discrete")

# %% tags=["hide-input"]
results = summary(recorded, "wrong", "way", "task", 1)
table(
    results.loc[[DRAWS, BEST, SETS, DISTINCT, SPEN], diverse.TASKS],
    "The percentage of positions that are wrong in the best of four answers, "
    "with 95% intervals over ten seeds.",
    "answers",
)

# %% [markdown]
# With a hidden direction, one set of scores fails however it is read, and $K$ sets get almost nothing wrong. On the digits $K$ sets win too, and
# the relaxed SPEN is close behind, with {glue:text}`relaxed` points more wrong on the one test set that all seeds share.
# **But on tagging, the K best of one model beat the $K$ score sets'
# own maximisers.** The intervals there are wide because each seed has its own language, so our checks compare the methods seed by seed. The row marked
# *distinct* reads the same sets with `distinct_argmax`.
#
# ## Why score sets collapse
#
# On tagging, the four sets often give the same answer. They were trained to minimise the Oracle-4 loss, so why do they waste their guesses? The next
# table reads the same trained sets in three ways, and counts how many of the four answers differ. Its last row knows the hidden Markov model
# that wrote the sentences.

# %% tags=["hide-input"]
tagging = recorded[recorded.task == TAGGING].groupby("way")
collapse = pd.DataFrame(
    {
        "wrong (%)": tagging.wrong.agg(interval, 1),
        "different answers": tagging.distinct.agg(interval, 1),
    }
)
table(
    collapse.loc[
        [SETS, NOISY, DISTINCT, QUIET, BEST, "K best of the true model"]
    ],
    "Tagging, with 95% intervals over ten seeds. The first three rows are one model.",
    "answers",
)

# %% [markdown]
# **In training, the noise does the sets' work for them.** The loss {eq}`joint` is that of the *perturbed* answers, and with the noise on, those do
# differ. Where two tags are nearly tied, four sets with equal scores already try both. Little then pushes the scores themselves apart, and when the
# noise is switched off for prediction, the answers fall together. Sets that train without noise confirm this, for they stay further apart.
#
# Keeping the noise, or training without it, does not mend the error. The ambiguity in a sentence lies in a few words, and the useful guesses are the
# combinations of their tags. Which words those are differs from one sentence to the next. Noise finds the combinations only by chance, and our sets,
# which score each word by itself, cannot tell which is the ambiguous one. The K best list exactly these combinations.
#
# So the remedy is to use both. `distinct_argmax` lets each set in turn take its best answer that no earlier set has taken. Sets that differ keep
# their own answers, so the Oracle-K loss cannot rise. Sets that agree give the K best of their shared scores. On tagging, that cuts the gap to
# the K best from {glue:text}`before` points to {glue:text}`left`.
#
# ## The completions

# %% mystnb={"figure": {"caption": "Test digits, each completed four times from the K best of one model and from K score sets. The given half is grey, and a frame marks each method's closest answer. The K best differ by a pixel or two, and the score sets by more."}, "image": {"alt": "A grid of small black and white digits. Each row has the truth, then four nearly equal completions, then four more varied ones, all with the same upper half."}} tags=["hide-input"]
lowers, boxed, titles = [], [], ["truth"]
for method, way, title in [(BEST, BEST, "best"), (SETS, DISTINCT, "set")]:
    model, test, _ = diverse.fit(
        **chosen[DIGITS, method], seed=seed, device=device
    )
    upper, lower = test[0][:6, None], test[1][:6, None, :, 1]
    lowers.append(diverse.answers(model, upper[:, 0], way)[..., 1])
    closest = (lowers[-1] != lower).sum(-1).argmin(1)
    boxed.append(torch.nn.functional.one_hot(closest, k))
    titles += [f"{title}\n{index + 1}" for index in range(k)]
lowers = torch.cat([lower, *lowers], 1)
images = torch.cat([0.5 * upper.expand_as(lowers), lowers], -1)
boxed = torch.cat([0 * boxed[0][:, :1], *boxed], 1)
plots.image_rows(images.unflatten(-1, (8, 8)), titles, boxed)
plt.gcf().set_size_inches(5.5, 4.2)
plt.show()

# %% tags=["hide-input"]
chapter.agrees(
    live, "diverse_discrete", ["task", "way", "k"], "wrong", margin=2
)
chapter.claim(
    "the worked example sorts with at most 2% wrong.",
    diverse.judge(answers, y)["wrong"] <= 2,
)
wrong = by_seed(recorded, "wrong", ["task", "way"])
apart = by_seed(recorded[recorded.task == TAGGING], "distinct", "way")
for task, better, worse in [
    (SORTING, SETS, BEST),
    (DIGITS, SETS, BEST),
    (DIGITS, DISTINCT, SPEN),
    (TAGGING, BEST, SETS),
    *((task, SETS, DRAWS) for task in diverse.TASKS),
    *((TAGGING, DISTINCT, way) for way in (SETS, NOISY, QUIET)),
]:
    gain = wrong[task, worse] - wrong[task, better]
    chapter.claim(f"on {task}, '{better}' beats '{worse}'.", positive(gain))
for way in (NOISY, QUIET):
    chapter.claim(
        f"'{way}' gives more different answers.",
        positive(apart[way] - apart[SETS]),
    )
left = wrong[TAGGING, DISTINCT] - wrong[TAGGING, BEST]
chapter.claim(
    "distinct sets are within a point of the K best.", positive(1 - left)
)
chapter.glue(
    before=interval(wrong[TAGGING, SETS] - wrong[TAGGING, BEST], 1),
    left=interval(left, 1),
    relaxed=interval(wrong[DIGITS, SPEN] - wrong[DIGITS, DISTINCT], 1),
)

# %% [markdown]
# ## When to use which
#
# ```{table} Which way suits which kind of ambiguity.
# | The ambiguity is | Use | Because |
# |---|---|---|
# | Local, and one model can express it, as in tagging | `k_best` | It needs no special training, and any K may be asked for afterwards |
# | Between a few quite different answers | `OracleDirectLoss`, then `distinct_argmax` | One set of scores cannot hold two such answers without also allowing their mixtures |
# | Of a kind that you do not know | The same | It was at or near the best on all three tasks |
# ```
#
# Noisy draws of one set are for sampling. As a way to cover the truth, they were never the best.
#
# ## Exercises
#
# 1. Give `distinct_argmax` K copies of one score set. Which answers should it return?
# 2. `k_best` also takes a solver of your own. Find the three best ways to pack a knapsack that holds a weight of 7, with items of weights 2, 3, 4 and 5
#    and values 3, 4, 5 and 7.
# 3. Average the worked example's K score sets into one, and take its K best. How many positions are wrong now?

# %% [markdown]
# **Solution 1.** It returns the K best of that set, in order, because each copy takes the best answer that is left.

# %% Solution to exercise 1 tags=["hide-cell"]
scores = torch.randn(8, 5, 5)
copies = sl.distinct_argmax(scores[:, None].expand(-1, k, -1, -1), matching)
found, _ = sl.k_best(scores, matching, k)
chapter.claim("they are the K best.", torch.equal(copies, found))

# %% [markdown]
# **Solution 2.** Any exact solver will do. With four items, this one can try every packing.

# %% Solution to exercise 2 tags=["hide-cell"]
packs = torch.cartesian_prod(*[torch.tensor([0.0, 1])] * 4)
packs = packs[packs @ torch.tensor([2.0, 3, 4, 5]) <= 7]
worth = torch.tensor([[3.0, 4, 5, 7]])
found, values = sl.k_best(worth, lambda s: packs[(s @ packs.T).argmax(1)], 3)
print(found[0].int().tolist(), values[0].tolist())

# %% [markdown]
# **Solution 3.** Most of them. The average leans one way, or mixes the two, and its K best are all small changes to that one order. They cannot cover both sides of the coin.

# %% Solution to exercise 3 tags=["hide-cell", "nbval-ignore-output"]
found, _ = sl.k_best(score_sets(x).mean(1), matching, k)
print(f"{diverse.judge(found, y)['wrong']:.0f}% wrong")

# %% [markdown]
# **Try next.** Two answers are just enough for the hidden direction. Does the worked example still find both orders?
#
# ```bash
# python3 run.py reproduce diverse_discrete -p k 2
# ```
