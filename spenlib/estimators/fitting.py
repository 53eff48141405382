"""How the network inside :class:`SetRegressor` is fitted to standardised tensors."""

import copy
import math
import warnings
from collections.abc import Sequence

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits
from torch import Generator, Tensor

from spenlib.estimators.chances import fit_chances
from spenlib.estimators.network import TabularSPEN
from spenlib.estimators.ridge import MOST_ROWS, Ridge, fit_ridge
from spenlib.oracle import cost_table, oracle_cost
from spenlib.randomness import integers
from spenlib.training import train

Data = Sequence[Tensor]
_RATE = 6e-3
# The more columns for each row, the more erratic a network's checkpoints, and the better the best
# of them looks. On wide tables of noise, its log cost was too low by up to 9 times the columns'
# share of rows plus columns, over the square root of the number of held-out rows.
_LUCK = 10


def _train(
    model: TabularSPEN,
    data: Data,
    held: Data,
    steps: int,
    aid: float,
    generator: Generator,
    progress: bool,
) -> float:
    """Train through one cycle of the learning rate, and return the best validation cost."""
    special = {
        "relevance": {"lr": 5 * _RATE},
        "spen.starts.points": {"lr": 2 * _RATE, "weight_decay": 0},
        "spen.starts.weight": {"lr": _RATE if len(data[0]) < 2000 else 4 * _RATE},
    }
    rest = [(name, p) for name, p in model.named_parameters() if name not in special]
    groups = [{"params": [model.get_parameter(name)], **rate} for name, rate in special.items()]
    groups.append({"params": [p for name, p in rest if name.endswith("weight")]})
    groups.append(
        {"params": [p for name, p in rest if not name.endswith("weight")], "weight_decay": 0}
    )
    history = train(
        model,
        data,
        steps=steps,
        batch_size=128 if len(data[0]) < 20_000 else 256,
        optimizers=[torch.optim.AdamW(groups, _RATE, (0.9, 0.99), 1e-12, 0.03, fused=True)],
        loss_options=lambda done: {"aid": aid * max(1 - 2.5 * done, 0)},
        validation=lambda: model.calibrate(*held),
        validate_every=math.ceil(steps / 20),
        generator=generator,
        progress=progress,
    )
    return history.validation[history.best_step]


@torch.no_grad()
def revive(model: TabularSPEN, x: Tensor, y: Tensor, generator: Generator) -> None:
    """Move each start that all but never wins onto a target of the busiest, to share its work."""
    (points, weight), region = model.spen.starts.parameters(), model.region
    for _ in range(3 * (model.k - 1)):
        predictions, _, spread = model.parts(x)
        costs, ranks = cost_table(predictions, y)[:, 0].topk(2, largest=False)
        winners = ranks[:, 0]
        wins = winners.bincount(minlength=model.k)
        # One that serves a rare mode also wins seldom, but saves more than its share of the cost.
        saved = costs.new_zeros(model.k).index_add_(0, winners, costs[:, 1] - costs[:, 0])
        spare = (wins <= 0.02 * len(x) / model.k) & (saved <= costs[:, 0].sum() / model.k)
        if not spare.any():
            break
        idle, busy = wins.where(spare, len(x)).argmin(), wins.argmax()
        offsets = ((y - predictions[:, busy]) / spread).nan_to_num(0, 0, 0)[winners == busy]
        offset = region.standardise(offsets[integers(len(offsets), 1, generator)][0])
        # In many dimensions, a move all the way to one target is a move away from all others.
        points[idle], weight[idle] = points[busy] + offset / len(offset), weight[busy]


@torch.no_grad()
def _make_linear(model: TabularSPEN, ridge: Ridge, x: Tensor) -> None:
    """Turn an untrained model into ridge regression plus the k-means centres of its errors."""
    model.eval().start_at(ridge)
    spread = model.parts(x[:1])[2]
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        threadpool_limits(1),
    ):
        offsets = KMeans(model.k, n_init=3, random_state=0).fit(ridge.errors.cpu()).cluster_centers_
    model.get_parameter("spen.starts.points").copy_(
        model.region.standardise((x.new_tensor(offsets) / spread).nan_to_num(0, 0, 0))
    )
    model.get_parameter("spen.energy.output.weight").zero_()


@torch.no_grad()
def _clearly_better(model: TabularSPEN, rival: TabularSPEN, held: Data, rows: int) -> bool:
    """Say whether `model`, trained on so many rows, beats `rival` by more than luck explains."""
    x, y = held
    theirs, ours = (cost_table(one(x), y).amin(-1) for one in (rival, model))
    error = (theirs - ours).std(correction=0) / len(x) ** 0.5
    # One far target can make the standard error as large as the gain, so a large gain also counts.
    gains = (theirs - ours).mean() > min(1.5 * error, 0.25 * theirs.mean())
    luck = _LUCK * x.shape[1] / (x.shape[1] + rows) / len(x) ** 0.5
    return bool(gains and theirs.mean() > math.exp(luck) * ours.mean())


def fit_tabular(
    data: Data,
    held: Data,
    k: int,
    width: int,
    max_steps: int | None,
    generator: Generator,
    progress: bool,
) -> tuple[TabularSPEN, float]:
    """Try two ways to begin, then train the better for longer while that helps.

    Returns:
        The best model and its validation cost.
    """
    x, y = data
    longest = max_steps or round(4000 * max(len(x) / 10_000, 1) ** 0.5)
    first, *later = [longest // 16] * (len(x) < 5000 and longest >= 1600) + [
        math.ceil(longest / 4),
        longest,
    ]
    sample, held = ([part[:MOST_ROWS] for part in parts] for parts in (data, held))
    fresh, linear = (
        TabularSPEN(x.shape[1], y.shape[1], k, width, generator).to(x.device) for _ in range(2)
    )
    ridge = fit_ridge(*sample)
    fresh.start_at(ridge)
    _make_linear(linear, ridge, x)
    # Aided predictions part late, once the centre is right. Unaided ones each follow one mode from
    # the start, and with few rows they need a head start. Which is better depends on the data.
    cost, aid, model = min(
        (_train(model, data, held, first, aid, generator, progress), aid, model)
        for aid, model in [(1.0, fresh), (0.0, copy.deepcopy(linear if len(x) < 2000 else fresh))]
    )
    # Drawing the predictions together again helps them to space out evenly on a line or a plane.
    # In more dimensions it makes them swap modes.
    aid *= y.shape[1] <= 2
    for longer in later:
        rival = copy.deepcopy(model)
        revive(rival, sample[0], sample[1], generator)
        rival_cost = _train(rival, data, held, longer, aid, generator, progress)
        if rival_cost >= cost:
            break
        cost, model = rival_cost, rival
    # On few, noisy rows a network fits the noise, and a small validation set hardly shows it.
    if _clearly_better(model, linear, held, len(x)):
        revive(model, sample[0], sample[1], generator)
    else:
        model, cost = linear, float(oracle_cost(linear(held[0]).detach(), held[1]))
        x, y = (torch.cat(parts) for parts in zip(sample, held, strict=True))
        ridge = fit_ridge(x, y)
        _make_linear(model, ridge, x)
        # The chances must be learned from targets that lie as far from the trend as new ones do.
        y = model.trend(x) + ridge.errors
        sample, held = zip(*(part.tensor_split([len(sample[0])]) for part in (x, y)), strict=True)
    fit_chances(model, sample, held, min(longest, 800), generator)
    return model.eval(), cost
