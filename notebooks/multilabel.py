# %% [markdown]
# # Training on F1 itself
#
# *This chapter needs a clone, where `python3 run.py reproduce multilabel` runs it.*
#
# A news story may be about sport, money and the law at once. A model that gives it such a set of labels is usually judged by the F1 score, but trained
# with a logistic loss on each label by itself. Can we train on F1 directly, and is that any better?

# %% tags=["parameters"]
seed = 0
device = "cpu"
seeds = 1
words = 20  # the length of a text in the worked example
study = False  # True tunes again

# %%
import torch
from sklearn.datasets import make_multilabel_classification
from torch.nn import functional

import spenlib as sl

torch.manual_seed(seed)
counts, labels = make_multilabel_classification(
    6000,
    60,
    n_classes=20,
    length=words,
    allow_unlabeled=False,
    random_state=seed,
)
x = functional.normalize(torch.tensor(counts).float(), 1)
x, x_test = ((x - x.mean(0)) / x.std(0)).split(4000)
y, y_test = torch.tensor(labels).float().split(4000)

# %% Set-up tags=["hide-cell"]
import matplotlib.pyplot as plt
import pandas as pd

from notebooks.support import multilabel, tuning
from notebooks.support.chapter import Chapter
from notebooks.support.display import table
from notebooks.support.multilabel import F1, LOGISTIC, TUNED, ZERO
from notebooks.support.records import by_seed, interval, positive, summary
from spenlib.experiments.sweeps import grid

chapter = Chapter("multilabel", globals())

# %% [markdown]
# These are scikit-learn's generated texts. Each has a few of 20 topics, and its words are drawn from those topics. The texts are short, so the model
# is often unsure.
#
# ## A loss that is not a sum
#
# Suppose that a text has $n$ true labels, and that we turn on $a$ true ones and $b$ false ones. Then
#
# $$
# F_1 = \frac{2a}{a + b + n},
# $$ (f1)
#
# and our loss is $\ell = 1 - F_1$. Where there are no labels of either kind, we count $F_1$ as 1. Notice that a cautious model, which turns nothing on,
# is right about nearly every label and yet scores zero. Notice too that the price of one label depends on the others, so no vector of costs $c$ can
# write this loss as $\langle c, y \rangle$.
#
# The estimator {eq}`estimator` does not mind. It needs only the best answer under the perturbed scores $s$, and the best answer when the loss is added:
#
# $$
# y(\epsilon) = \arg\max_y \; \langle s, y \rangle + \epsilon \, \ell(y).
# $$ (anyloss)
#
# The first is easy, since a label is on if its score is positive. That is the structure `Binary`. Its noise is logistic, which is centred on zero. Plain
# Gumbel noise would turn on a label with a score of zero 63% of the time.
#
# The second seems to need all $2^{20}$ answers. But the loss sees only the two counts. If $a$ true labels are to be on, they had better be the $a$ with
# the highest scores, and so too for the false ones. So we sort each group, and try every pair of counts.


# %%
def by_counts(scores, truth, epsilon, loss):
    def ranked(group):
        best, order = scores.where(group, -torch.inf).sort(descending=True)
        return functional.pad(best.cumsum(1), (1, 0)), order.argsort()

    true_sums, true_ranks = ranked(truth == 1)
    false_sums, false_ranks = ranked(truth == 0)
    count, n = torch.arange(truth.shape[1] + 1), truth.sum(1).view(-1, 1, 1)
    total = true_sums[:, :, None] + false_sums[:, None]
    total = total + epsilon * loss(count[:, None], count, n)
    best = total.flatten(1).argmax(1, keepdim=True)
    a, b = best // len(count), best % len(count)
    return ((true_ranks < a) | (false_ranks < b)).float()


scores = torch.randn(4000, 20) - 1
by_hand = by_counts(scores, y, -10, lambda a, b, n: 1 - 2 * a / (a + b + n))
from_library = sl.F1Loss(y).argmax(scores, -10)

# %% tags=["hide-input"]
chapter.claim(
    "the library agrees with the short version.",
    torch.equal(by_hand, from_library),
)

# %% [markdown]
# The library's `F1Loss` finds the same answer without filling the whole table, so it stays quick with thousands of labels. It goes wherever costs go.
# We train one linear model with it, and one with the logistic loss.


# %% tags=["nbval-ignore-output"]
def fit(loss):
    model = torch.nn.Linear(60, 20)
    adam = torch.optim.Adam(model.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 1000)
    for rows in torch.randint(4000, (1000, 64)):
        adam.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        adam.step()
        schedule.step()
    return model(x_test).detach()


def f1(labels):
    return 100 * float(1 - sl.F1Loss(y_test)(labels).mean())


logistic = fit(functional.binary_cross_entropy_with_logits)
direct = fit(lambda s, y: sl.direct_loss(s, sl.F1Loss(y), sl.Binary()))
print(f"F1: logistic {f1(logistic > 0):.1f}%, direct {f1(direct > 0):.1f}%")

# %% [markdown]
# That looks like a clear win, but it is not a fair one. The logistic model turns a label on when it is likelier than not, and for F1 that is too
# cautious. Anyone who uses it would lower the threshold.

# %% mystnb={"figure": {"caption": "Test F1 as the threshold on the scores moves. The two peaks are about equally high. Training on F1 loses far less at zero, where a label is turned on by default."}, "image": {"alt": "Two humped curves of F1 against the threshold. The logistic one peaks well to the left of zero and has fallen far by zero. The direct one is broader, and close to its peak at zero."}} tags=["hide-input"]
thresholds = torch.linspace(-5, 2, 71)
figure, panel = plt.subplots()
for name, scores in {LOGISTIC: logistic, F1: direct}.items():
    panel.plot(thresholds, [f1(scores > t) for t in thresholds], label=name)
panel.axvline(0, c="0.6", lw=1, ls="--", label="no tuning")
panel.set(xlabel="threshold on the score", ylabel="F1 (%)")
panel.legend()
plt.show()

# %% [markdown]
# ## A fair comparison
#
# We use three tasks. The texts above are the *short* ones, and the *long* ones have 80 words. In *strokes*, the model sees the upper half of one of
# scikit-learn's handwritten digits, and labels the dark pixels of the lower half.
#
# Each loss tries four learning rates and three weight penalties on validation data from another seed. Direct loss draws four samples and keeps its
# default $\epsilon$. Each model is then read in two ways. One keeps the threshold at zero. The other tunes it on validation data, and may also choose to
# keep the best label on whatever its score.

# %% The study tags=["hide-cell", "nbval-ignore-output"]
keys = ["task", "method", "rule"]
tried = grid(
    seed=tuning.TUNING_SEED if study else [],
    task=multilabel.TASKS,
    method=multilabel.METHODS,
    learning_rate=[0.003, 0.01, 0.03, 0.1],
    decay=[0.0, 0.03, 0.3],
)
tuned = tuning.tune(
    chapter,
    "multilabel",
    multilabel.trial,
    tried,
    keys,
    ["learning_rate", "decay"],
    maximise=True,
)
settings = [one | {"seed": s} for s in chapter.seeds for one in tuned]
live = chapter.run("multilabel", multilabel.trial, settings)
recorded = chapter.recorded("multilabel")

# %% tags=["hide-input"]
table(
    summary(recorded, "f1", ["method", "rule"], "task", 1).sort_index(
        ascending=False
    ),
    "Test F1 in percent, with 95% intervals over ten seeds.",
    "loss",
    "threshold",
)

# %% tags=["hide-input"]
chapter.agrees(live, "multilabel", keys, "f1", margin=2)
runs = by_seed(recorded, "f1", keys)
untuned, behind, level = (
    {
        task: runs[task, F1, ours] - runs[task, LOGISTIC, theirs]
        for task in multilabel.TASKS
    }
    for ours, theirs in [(ZERO, ZERO), (ZERO, TUNED), (TUNED, TUNED)]
)
differences = pd.DataFrame(
    {"both at zero": untuned, "logistic tuned": behind, "both tuned": level}
).map(interval, digits=1)
table(
    differences,
    "Direct loss's F1 less that of the logistic loss on the same seed, in points.",
    "task",
)

# %% tags=["hide-input"]
long, short, strokes = multilabel.TASKS
chapter.claim(
    "at zero, direct loss wins on short texts and on strokes.",
    positive(untuned[short]) and positive(untuned[strokes]),
)
chapter.claim(
    "on texts, it loses to logistic with a tuned threshold.",
    positive(-behind[long]) and positive(-behind[short]),
)
chapter.claim(
    "with both tuned, they are within a point on every task.",
    all(positive(1 - one) and positive(1 + one) for one in level.values()),
)
chapter.glue(
    gain=interval(untuned[short], 1), loss=interval(-behind[short], 1)
)

# %% [markdown]
# **Training on F1 can spare you much of a bad threshold's cost, but on the texts it loses to a good one.** On the short texts it gains
# {glue:text}`gain` points over the logistic model as that comes. But it stays {glue:text}`loss` points behind the same model with a tuned threshold, and when both are tuned they are within a
# point of each other on every task. Direct loss is then slightly behind on the long texts, and slightly ahead on the strokes. All seeds share that task's test images, though, so its intervals
# cover only the randomness of training.
#
# There is a reason why the simple method does so well. Which labels are best to turn on depends mostly on how likely each is, and those chances are
# just what the logistic loss learns. Direct loss also tunes its scores for *noisy* answers, and the noise turns on some labels that stay off without
# it. So for F1, try a threshold first. The use of a loss object is that it serves losses and structures for which no such shortcut is known.
#
# ## A loss of your own
#
# The direct losses accept any object that can do two things. Called on a batch of answers, it returns their losses. And its method `argmax` solves
# {eq}`anyloss`. Suppose that a missed label is worse than a false one. The score $F_\beta$ counts recall $\beta$ times as much as precision:
#
# $$
# F_\beta = \frac{(1 + \beta^2) \, a}{a + b + \beta^2 n} .
# $$
#
# It too depends only on the counts, so our short function can maximise it.


# %% tags=["nbval-ignore-output"]
class FBeta:
    def __init__(self, truth, beta):
        self.truth, self.weight = truth, beta**2

    def of_counts(self, a, b, n):
        return 1 - (1 + self.weight) * a / (a + b + self.weight * n)

    def __call__(self, y):
        a = (y * self.truth).sum(1)
        return self.of_counts(a, y.sum(1) - a, self.truth.sum(1))

    def argmax(self, scores, epsilon, structure):
        return by_counts(scores, self.truth, epsilon, self.of_counts)


eager = fit(lambda s, y: sl.direct_loss(s, FBeta(y, 3), sl.Binary()))
recalls = {}
for name, scores in {"F1": direct, "F3": eager}.items():
    right = ((scores > 0) * y_test).sum()
    recalls[name], precision = right / y_test.sum(), right / (scores > 0).sum()
    print(f"{name}: recall {recalls[name]:.0%}, precision {precision:.0%}")

# %% tags=["hide-input"]
chapter.claim(
    "training on F3 raises the recall.",
    bool(recalls["F3"] > recalls["F1"] + 0.05),
)

# %% [markdown]
# ## Exercises
#
# 1. Which loss is $F_\beta$ with $\beta = 1$? Check that your class and the library then give the same gradient, under the same noise.
# 2. A page has room for exactly two labels. Train for that with `TopK(2)` in place of `Binary`. Why does this maximiser need no search over counts?
# 3. What becomes of $y(\epsilon)$ when $\epsilon$ is a huge negative number? Which familiar gradient does the estimator then give, on average?

# %% [markdown]
# **Solution 1.** With $\beta = 1$ the formula is {eq}`f1`, so the loss is $1 - F_1$. One seed gives both losses the same noise.

# %% Solution to exercise 1 tags=["hide-cell"]
slopes = []
for loss in (FBeta(y[:64], 1), sl.F1Loss(y[:64])):
    torch.manual_seed(seed)
    scores = torch.zeros(64, 20, requires_grad=True)
    sl.direct_loss(scores, loss, sl.Binary(), epsilon=-10).backward()
    slopes.append(scores.grad)
chapter.claim("the two gradients are equal.", torch.allclose(*slopes))

# %% [markdown]
# **Solution 2.** With $a + b$ fixed at 2, the denominator of $F_1$ is a constant. The loss is then linear, and one more top-2 solve maximises it.

# %% Solution to exercise 2 tags=["hide-cell", "nbval-ignore-output"]
two = sl.TopK(2)
pairs = fit(lambda s, y: sl.direct_loss(s, sl.F1Loss(y), two))
for name, scores in {"logistic": logistic, "direct": pairs}.items():
    print(f"{name}: F1 {f1(two.argmax(scores)):.1f}%")

# %% [markdown]
# **Solution 3.** It becomes the truth. Under logistic noise, the mean of $y^*$ is the sigmoid of the score. So the gradient is that sigmoid less the truth, over $|\epsilon|$, which is the gradient of
# logistic regression. Only a small $\epsilon$ lets the shape of F1 matter.

# %% Solution to exercise 3 tags=["hide-cell"]
scores = torch.linspace(-2, 2, 20)[None].requires_grad_()
loss = sl.direct_loss(scores, sl.F1Loss(y[:1]), sl.Binary(), 1.0, -1e5, 20_000)
(slope,) = torch.autograd.grad(loss, scores)
expected = scores.sigmoid() - y[:1]
chapter.claim(
    "it is the logistic gradient.",
    torch.allclose(1e5 * slope, expected, atol=0.02),
)

# %% [markdown]
# **Try next.** With longer texts the model is surer, and the threshold matters less. Watch the two curves come together:
#
# ```bash
# python3 run.py reproduce multilabel -p words 200
# ```
