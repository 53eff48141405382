"""The network inside :class:`SetRegressor`, and how it is fitted to standardised tensors."""

import copy
import math
import warnings
from collections.abc import Sequence

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import RidgeCV
from torch import Generator, Tensor, nn
from torch.nn import functional

from spenlib.continuous.domains import Gaussian
from spenlib.continuous.energies import MLPEnergy
from spenlib.continuous.optimizers import GradientDescent
from spenlib.continuous.spen import RandomizedSPEN
from spenlib.continuous.starts import LearnedStarts
from spenlib.oracle import cost_table, oracle_cost, squared_distance
from spenlib.randomness import integers, layer, perceptron
from spenlib.training import train

Data = Sequence[Tensor]
_RATE, _SAMPLE = 6e-3, 20_000
_STRETCHES = (1.0, 1.15, 1.3, 1.5, 2.0)


class TabularSPEN(nn.Module):
    """A SPEN that places K points around a learned centre, in units of a learned spread.

    Every row trains the centre and the spread, and so helps all K predictions. That matters when
    rows are few, since each prediction by itself learns only from the rows that it wins.
    """

    y_std: Tensor
    stretch: Tensor

    def __init__(self, x_dim: int, y_dim: int, k: int, width: int, generator: Generator) -> None:
        super().__init__()
        self.k, self.sizes = k, {"x_dim": x_dim, "y_dim": y_dim, "k": k, "width": width}
        self.relevance = nn.Parameter(torch.ones(x_dim))
        self.encoder = perceptron(x_dim, width, width, width, generator=generator).append(nn.SiLU())
        for weight in list(self.encoder.parameters())[::2]:
            weight.data.mul_(1.5)
        features, region = width + x_dim, Gaussian(0, 0.5)
        self.frame = layer(nn.Linear, features, 2 * y_dim, generator=generator)
        for parameter in self.frame.parameters():
            nn.init.zeros_(parameter)
        starts = LearnedStarts(k, y_dim, region=region, x_dim=features, generator=generator)
        energy = MLPEnergy(features, y_dim, region=region, sharpness=2, generator=generator)
        self.spen = RandomizedSPEN(energy, starts, GradientDescent(2, step_size=0.3))
        self.ranker = perceptron(features, width // 2 + 1, k, generator=generator)
        self.trend = layer(nn.Linear, x_dim, y_dim, generator=generator).requires_grad_(False)
        self.register_buffer("y_std", torch.ones(y_dim))
        self.register_buffer("stretch", torch.ones(()))
        self.float()

    def fit_trend(self, x: Tensor, y: Tensor) -> None:
        """Start the centre at a ridge regression, and the spread at its errors."""
        penalties = torch.logspace(-2, 5, 15).tolist()
        ridge = RidgeCV(penalties, alpha_per_target=True).fit(x.cpu().double(), y.cpu().double())
        self.trend.weight.copy_(torch.as_tensor(ridge.coef_).view_as(self.trend.weight))
        self.trend.bias.copy_(torch.as_tensor(ridge.intercept_))
        self.y_std.copy_((y - self.trend(x)).square().mean(0).sqrt())

    def features(self, x: Tensor) -> Tensor:
        """Encode inputs. The inputs themselves are kept, for what is linear."""
        # Far outliers are drawn in, and the bulk of the data is hardly changed.
        x = 6 * (x / 6).asinh() * self.relevance
        return torch.cat([self.encoder(x), x], 1)

    def parts(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the predictions (B, K, D), and their centre and spread, each (B, D)."""
        features = self.features(x)
        centre, spread = self.frame(features)[:, None].chunk(2, -1)
        centre = torch.addcmul(self.trend(x)[:, None], centre, self.y_std)
        spread = functional.softplus(spread + 0.5) * self.y_std
        return torch.addcmul(centre, spread, self.spen(features)), centre[:, 0], spread[:, 0]

    def forward(self, x: Tensor) -> Tensor:
        """Predict (B, K, D)."""
        predictions = self.parts(x)[0]
        return torch.lerp(predictions.mean(1, keepdim=True), predictions, self.stretch)

    def calibrate(self, x: Tensor, y: Tensor) -> float:
        """Choose how far to widen the sets on held-out rows, and return the cost there.

        Errors on the training rows are smaller than on new ones, so trained sets are too narrow.
        """
        predictions = self.parts(x)[0]
        middle = predictions.mean(1, keepdim=True)
        costs = [float(oracle_cost(torch.lerp(middle, predictions, s), y)) for s in _STRETCHES]
        self.stretch.fill_(_STRETCHES[costs.index(min(costs))])
        return min(costs)

    def logits(self, x: Tensor) -> Tensor:
        """Score each prediction's chance of being the closest, (B, K)."""
        return self.ranker(self.features(x))

    def loss(self, x: Tensor, y: Tensor, *, generator: Generator | None, aid: float = 0) -> Tensor:
        """Return the Oracle-K cost. `aid`, from 1 down to 0, relaxes it and anchors the centre."""
        predictions, centre, _ = self.parts(x)
        loss = oracle_cost(predictions, y, relax=0.3 * aid)
        return loss + 0.1 * aid * squared_distance(centre, y).mean() if aid else loss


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
        "spen.starts.weight": {"lr": _RATE / 2 if len(data[0]) < 2000 else 2 * _RATE},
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
    points, weight = model.spen.starts.parameters()
    for _ in range(3 * model.k):
        predictions, _, spread = model.parts(x)
        winners = cost_table(predictions, y)[:, 0].argmin(1)
        wins = winners.bincount(minlength=model.k)
        if wins.min() > 0.02 * len(x) / model.k:
            break
        idle, busy = wins.argmin(), wins.argmax()
        offsets = ((y - predictions[:, busy]) / spread).nan_to_num(0, 0, 0)[winners == busy]
        offset = offsets[integers(len(offsets), 1, generator)][0]
        # In many dimensions, a move all the way to one target is a move away from all others.
        points[idle], weight[idle] = points[busy] + offset / len(offset), weight[busy]


@torch.no_grad()
def _make_linear(model: TabularSPEN, x: Tensor, y: Tensor) -> None:
    """Turn an untrained model into ridge regression plus the k-means centres of its errors."""
    model.eval().fit_trend(x, y)
    _, centre, spread = model.parts(x)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        offsets = KMeans(model.k, n_init=3, random_state=0).fit((y - centre).cpu()).cluster_centers_
    model.get_parameter("spen.starts.points").copy_(
        (x.new_tensor(offsets) / spread[0]).nan_to_num(0, 0, 0)
    )
    model.get_parameter("spen.energy.output.weight").zero_()


@torch.no_grad()
def _clearly_better(model: TabularSPEN, rival: TabularSPEN, x: Tensor, y: Tensor) -> bool:
    """Say whether `model` beats `rival` by more than picking its best checkpoint can explain."""
    theirs, ours = (cost_table(one(x), y).amin(-1) for one in (rival, model))
    error = (theirs - ours).std(correction=0) / len(x) ** 0.5
    # One outlier can make the standard error as large as the gain, so a large gain also counts.
    return bool((theirs - ours).mean() > min(1.5 * error, 0.25 * theirs.mean()))


class _Ranking(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, features: Tensor, winners: Tensor, *, generator: Generator | None) -> Tensor:
        return functional.cross_entropy(self.network(features), winners)


def _fit_ranker(
    model: TabularSPEN, data: Data, held: Data, steps: int, generator: Generator
) -> None:
    """Learn which prediction wins, then calibrate a temperature and K biases on held-out rows."""
    with torch.no_grad():
        data, held = (
            (model.features(x), cost_table(model(x), y)[:, 0].argmin(1)) for x, y in (data, held)
        )
    train(
        _Ranking(model.ranker),
        data,
        steps=steps,
        batch_size=256,
        learning_rate=3e-3,
        validation=held,
        validate_every=math.ceil(steps / 40),
        generator=generator,
        progress=False,
    )
    logits = model.ranker(held[0]).detach()
    shift = logits.new_zeros(model.k + 1, requires_grad=True)
    search = torch.optim.LBFGS([shift], line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        search.zero_grad()
        fit = functional.cross_entropy(logits * shift[0].exp() + shift[1:], held[1])
        # A prior that keeps a small validation set from moving much.
        loss = fit + 5 * shift.square().sum() / len(logits)
        loss.backward()
        return loss

    search.step(objective)
    weight, bias = (parameter.data for parameter in model.ranker[-1].parameters())
    weight.mul_(shift.data[0].exp())
    bias.mul_(shift.data[0].exp()).add_(shift.data[1:])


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
    sample, held = ([part[:_SAMPLE] for part in parts] for parts in (data, held))
    fresh, linear = (
        TabularSPEN(x.shape[1], y.shape[1], k, width, generator).to(x.device) for _ in range(2)
    )
    fresh.fit_trend(*sample)
    _make_linear(linear, *sample)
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
    if not _clearly_better(model, linear, *held):
        model, cost = linear, float(oracle_cost(linear(held[0]).detach(), held[1]))
        _make_linear(model, *(torch.cat(parts) for parts in zip(sample, held, strict=True)))
    revive(model, sample[0], sample[1], generator)
    _fit_ranker(model, sample, held, min(longest, 800), generator)
    return model.eval(), cost
