# %% [markdown]
# # Your own data
#
# You have a table, and its targets are ambiguous. This chapter starts with three lines and then replaces
# the parts one at a time.
#
# ## Three lines
#
# A two-link arm can reach most points with its elbow up or down. Given the hand's position, what are the
# two joint angles? An ordinary regressor averages the two poses into one that reaches neither.

# %% tags=["parameters", "hide-cell"]
seed = 0
device = "cpu"
seeds = 1
rows = 2000
benchmark = ["diabetes"]  # or [all]
rival = False  # True also tunes the K-head network

# %% tags=["hide-cell"]
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.calibration import calibration_curve

import spenlib as sl
from notebooks.support import tables
from notebooks.support.chapter import Chapter
from notebooks.support.records import interval
from spenlib.experiments.sweeps import grid

chapter = Chapter("own_data", globals())
(X, y), (X_test, y_test) = tables.arm(rows, seed), tables.arm(4000, seed + 1)

# %%
estimator = sl.SetRegressor(k=2, random_state=seed, device=device).fit(X, y)
poses = estimator.predict(X_test)
chances = estimator.predict_proba(X_test)
print(poses.shape, chances.shape)

# %% mystnb={"figure": {"caption": "Left: the two predicted poses, and their mean, for one position of the hand. Right: how often a prediction is the closest, against the probability it was given."}, "image": {"alt": "On the left, two arms with opposite elbows reach a star, and their dashed mean overshoots it. On the right, a calibration curve follows the diagonal."}} tags=["hide-input"]
figure, (left, right) = plt.subplots(1, 2, figsize=(7, 3.2))
hand = np.array([[1.3, 0.2]])
pair = estimator.predict(hand)[0]
for angles, style, label in zip(
    [*pair, pair.mean(0)], ["o-", "s-", "x--"], ["pose 1", "pose 2", "their mean"], strict=True
):
    left.plot(*np.vstack([[0, 0], tables.joints(angles)]).T, style, label=label)
left.plot(*hand.T, "*", c="black", ms=12, label="hand")
left.set(aspect=1, xlabel="x", ylabel="y", xlim=(-0.1, 2.3))
left.legend(loc="lower right", fontsize=8)
won = np.eye(2)[np.square(poses - y_test[:, None]).sum(-1).argmin(1)]
observed, given = calibration_curve(won.ravel(), chances.ravel(), n_bins=8, strategy="quantile")
right.axline((0, 0), slope=1, c="0.5", lw=1)
right.plot(given, observed, "o-")
right.set(aspect=1, xlabel="predicted probability", ylabel="share closest")
plt.show()

# %% [markdown]
# `predict` returns $(N, K, D)$, and `predict_proba` the chance that each of the $K$ is the closest. Near the
# joint limits only one pose is possible, and the probabilities say so. The estimator works with `Pipeline`,
# `cross_val_score`, `GridSearchCV` and pickle, and `score` is the negative Oracle-K cost. Its own file format
# runs no code on loading:

# %%
with tempfile.TemporaryDirectory() as folder:
    estimator.save(Path(folder, "arm.safetensors"))
    loaded = sl.SetRegressor.load(Path(folder, "arm.safetensors"))
print(np.array_equal(loaded.predict(X_test), poses))

# %% [markdown]
# ## What the defaults do
#
# - **Scaling.** Inputs are standardised. One that is very skewed, or has outliers, is also given as the normal
#   scores of its ranks. Targets share one scale, so the cost is squared distance in *your*
#   units: standardise them first if those units are not comparable.
# - **Gross errors.** Under a squared cost, one target of −9999 would outweigh all the others. So a few targets
#   are left out, and listed in `outliers_`, if the gap before them is over four times the span of the rest, by
#   their values or by their errors from a linear trend. A rare mode stays: five different values that agree, or any
#   group of more than $\sqrt{N} / 2$ rows.
# - **The model.** A network gives a spread and a centre for each row, the centre as a correction to ridge regression. In those units, $K$ learned starts, which
#   move with the input, take two steps down an energy. So the model contains a K-head network and refines it.
# - **Stopping.** It tries two short runs, then trains the better for longer while that helps, and keeps the best
#   checkpoint on 15% of the rows. Those rows also decide whether to widen the sets, which overfitting makes too narrow.
# - **Few, noisy rows.** Unless the network is clearly better there, it returns ridge regression plus the k-means
#   centres of its leave-one-out errors, which is a special case of the same model. The wider the table, the
#   larger the gain that the network must show.
# - **Idle predictions.** One of the two short runs begins on the relaxed cost {eq}`relaxed`. A start that all but
#   never wins is moved next to the busiest.
# - **Probabilities.** If the input helps to tell which prediction wins, a second network learns how, and is
#   calibrated on the held-out rows. If not, all rows get the same chances: the shares of wins, drawn towards equal.
#
# A table is an array, a sparse matrix, or a pandas, polars or pyarrow frame. Missing values, text, and columns that
# differ from those at fitting are errors; put an imputer or an encoder in
# a `Pipeline`. Five of scikit-learn's estimator checks cannot be met: `check_regressors_train`,
# `check_regressor_multioutput`, `check_estimator_sparse_array` and `check_estimator_sparse_matrix` expect one
# answer a row, and `check_regressors_no_decision_function` forbids `predict_proba`.
#
# ## Against a tuned rival
#
# Diabetes prompted the rule for few, noisy rows; no other table here was used to set the defaults that affect
# the cost.
# The rival is the best on validation of twelve K-head
# networks, over two widths, three lengths of training and two learning rates, with heads that start at k-means
# centres and a relaxed cost. The table gives the Oracle-5 cost on a random quarter of the rows, over three seeds.

# %% tags=["hide-input", "nbval-ignore-output"]
chosen = list(tables.TABLES) if "all" in benchmark else benchmark
methods = ["SetRegressor", "tuned K heads"][: 1 + rival]
live = chapter.run("own_data", tables.trial, grid(table=chosen, method=methods, seed=chapter.seeds))
recorded = chapter.recorded("own_data")
costs = recorded.pivot_table("cost", ["table", "seed"], "method", sort=False)
ratios = (costs["SetRegressor"] / costs["tuned K heads"]).groupby("table", sort=False)
table = recorded.groupby("table", sort=False)[["rows", "outputs"]].first()
table.join(costs.groupby("table").mean().map("{:.3g}".format)).assign(ratio=ratios.agg(interval, 2))

# %% tags=["hide-input"]
chapter.agrees(live, "own_data", ["table", "method"], "cost", margin=0.2 * live.cost)
miss = np.linalg.norm(tables.joints(poses)[..., -1, :] - X_test[:, None], axis=-1)
chapter.claim(
    "the likelier pose reaches the hand.",
    np.median(miss[range(len(miss)), chances.argmax(1)]) < 0.05,
)
chapter.claim(
    "the probabilities are off by under 0.08 on average.", np.abs(observed - given).mean() < 0.08
)
chapter.glue(mean_ratio=ratios.mean().mean(), worst_ratio=ratios.mean().max())

# %% [markdown]
# A ratio under 1 favours `SetRegressor`. It averages {glue:text}`mean_ratio:.2f` over the tables, and is
# {glue:text}`worst_ratio:.2f` on the worst. The tuned rival wins on the digits, and the photograph is a
# tie. Three splits of a small table vary widely, as the intervals show, so expect single runs well either
# side of these means.
#
# ## Your own energy
#
# An energy is any callable from `x` of shape $(B, \dots)$ and `y` of shape $(B, K, D)$ to $(B, K)$. Autograd
# supplies its gradient. This one knows the arm's geometry, and has nothing to learn: training sets only the
# starts and the step sizes.


# %% tags=["nbval-ignore-output"]
def reach(x, y):
    heading = y.cumsum(-1)
    hand = torch.stack([heading.cos(), heading.sin()], -2) @ y.new_tensor([1.0, 0.8])
    return (hand - x[:, None]).square().sum(-1)


generator = torch.Generator().manual_seed(seed)
data = [torch.tensor(part, dtype=torch.float32, device=device) for part in (X, y)]
starts = sl.LearnedStarts(k=2, dim=2, region=sl.Box([-1, -2], [1, 2]), generator=generator)
model = sl.RandomizedSPEN(reach, starts, sl.GradientDescent(10, step_size=0.2)).to(device)
history = sl.train(model, data, steps=200, learning_rate=0.05, generator=generator)
print(f"Oracle-2 cost: {history.loss[0]:.3f} at first, {model.loss(*data):.3f} after training")

# %% [markdown]
# A `step_size` that you give for your own energy applies to $y$ as it is. Left out, it is fitted to the
# energy's slope across the `region`, so that metres and millimetres train alike.
#
# To make an energy as fast as the built-in ones, subclass `ClosedFormEnergy`. To run a large network on `x` once
# instead of at every step, pass it as `encoder`.
#
# ## Your own cost
#
# A cost maps two tensors of shape $(\dots, D)$ to $(\dots)$. Angles wrap around, so a better one here is:


# %% tags=["nbval-ignore-output"]
def angular(predictions, targets):
    return (1 - (predictions - targets).cos()).sum(-1)


sl.train(model, data, steps=50, loss_options=lambda done: {"cost": angular}, generator=generator)
angular_cost = sl.oracle_cost(model(data[0]), data[1], cost=angular)
print(f"angular Oracle-2 cost: {angular_cost:.4f}")

# %% [markdown]
# ## Your own argmax
#
# For a discrete output, give `direct_loss` a function from scores to the 0/1 tensor that maximises them. It may
# call any solver, and needs no gradient. This one chooses the best prefix of a sequence.


# %%
def best_prefix(scores):
    last = scores.cumsum(1).argmax(1, keepdim=True)
    return torch.arange(scores.shape[1], device=scores.device) <= last


truth = torch.tensor([[1.0, 1, 1, 0, 0, 0]], device=device)
scores = torch.zeros(1, 6, device=device, requires_grad=True)
sgd = torch.optim.SGD([scores], lr=1.0)
for _ in range(10):
    sgd.zero_grad()
    # <1 - 2 truth, y> is the Hamming distance, up to a constant.
    sl.direct_loss(scores, 1 - 2 * truth, best_prefix, samples=8, generator=generator).backward()
    sgd.step()
print(best_prefix(scores).int().tolist())

# %% tags=["hide-input"]
chapter.claim("the hand-written energy finds both poses.", angular_cost < 0.05)
