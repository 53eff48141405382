"""The networks inside :class:`SetRegressor`: one for each fold of the rows, run as one batch.

Inputs and targets are standard. An axis F counts the folds.
"""

import functools
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from spenlib.randomness import uniform

# Each hidden layer's initial weights, as a multiple of the usual. A steep first layer finds kinks.
_GAINS = (3.0, 1.5, 1.5)
# A distance stays within this many factors of e of its usual size, however far out the input lies.
_DISTANCE_RANGE = 6.0
# Rows are forecast in blocks of about so many numbers, which stay in the processor's cache.
_BLOCK = 2**18
# By this factor, in squared distance, one network must beat the average to replace it.
_FAR_CLOSER = 2.0
# The softplus of this is 1.
_SOFT_ONE = 0.5413
TINY = 1e-7
"""What single precision cannot tell from zero, in a standard target."""


def _affine(x: Tensor, weight: Tensor) -> Tensor:
    """Apply F weights, each with its bias as a last row, to rows (B, P) or (F, B, P)."""
    if torch.is_inference_mode_enabled():
        # With the rows last in memory, this and all that follows run along whole vectors.
        return (weight[:, :-1].mT @ x.mT).add_(weight[:, -1:].mT).mT
    return functional.pad(x, (0, 1), value=1.0) @ weight


class Perceptrons(nn.Module):
    """F perceptrons that learn the relevance of each input, and whose outputs begin at zero."""

    def __init__(
        self, folds: int, x_dim: int, width: int, outputs: int, generator: Generator
    ) -> None:
        super().__init__()
        self.relevance = nn.Parameter(torch.ones(folds, 1, x_dim))
        like, sizes = torch.empty(0, dtype=torch.float32), [x_dim] + [width] * len(_GAINS)
        self.hidden = nn.ParameterList(
            (2 * uniform((folds, size + 1, width), like, generator) - 1) * gain / size**0.5
            for size, gain in zip(sizes, _GAINS, strict=False)
        )
        self.last = nn.Parameter(torch.zeros(folds, width + 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        """Map rows (B, P) or (F, B, P) to (F, B, outputs)."""
        x = x * self.relevance
        for weight in self.hidden:
            x = functional.silu(_affine(x, weight), inplace=torch.is_inference_mode_enabled())
        return _affine(x, self.last)


class Forecast(NamedTuple):
    """K points (..., K, D), their log chances, and the distances at which they win (..., K)."""

    points: Tensor
    log_chances: Tensor
    distances: Tensor

    def ranked(self) -> "Forecast":
        """Put each row's likeliest point first."""
        log_chances, order = self.log_chances.sort(dim=-1, descending=True, stable=True)
        points = self.points.gather(-2, order[..., None].expand_as(self.points))
        return Forecast(points, log_chances, self.distances.gather(-1, order))

    def packed(self) -> Tensor:
        """Return the three side by side, (..., K, D + 2)."""
        return torch.cat([self.points, self.log_chances[..., None], self.distances[..., None]], -1)

    def mean(self) -> Tensor:
        """Return the single answer: the mean of the points, weighted by their chances, (..., D)."""
        return (self.log_chances.exp()[..., None] * self.points).sum(-2)


class Ensemble(nn.Module):
    """K points around a learned centre, in units of a learned spread, from each of F networks.

    Every row trains the centre and the spread, and so helps all K points. That matters when rows
    are few, since each point by itself learns only from the rows that it wins. The last `rare`
    points are no part of this: each is a linear function that serves one rare mode.

    Attributes:
        block: How many rows to forecast at once.
        trend: The linear function that the centre corrects, (F, P + 1, D).
        unit: The size of that function's errors, (D,).
        offsets: Where the points lie before they learn to move with the input, (F, 1, K - rare, D).
        lines: The rare modes' weights on the input and the centre, (F, P + D + 1, rare * D).
        log_shares: The log chances before they learn to depend on the input, (K,).
        log_distances: The same for the distances, (K,).
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        k: int,
        width: int,
        folds: int,
        rare: int,
        generator: Generator,
    ) -> None:
        super().__init__()
        self.k, self.rare = k, rare
        self.sizes = dict(x_dim=x_dim, y_dim=y_dim, k=k, width=width, folds=folds, rare=rare)
        self.block = _BLOCK // (folds * max(width, k * (k + y_dim))) + 1
        self.placer, self.ranker, self.sizer = (
            Perceptrons(folds, x_dim, width, outputs, generator)
            for outputs in ((2 + k - rare) * y_dim, k, k)
        )
        self.trend = nn.Buffer(torch.zeros(folds, x_dim + 1, y_dim))
        self.unit = nn.Buffer(torch.ones(y_dim))
        self.offsets = nn.Buffer(torch.zeros(folds, 1, k - rare, y_dim))
        self.lines = nn.Buffer(torch.zeros(folds, x_dim + y_dim + 1, rare * y_dim))
        self.log_shares = nn.Buffer(torch.zeros(k))
        self.log_distances = nn.Buffer(torch.zeros(k))
        self.float()

    def linear(self, x: Tensor) -> Tensor:
        """Return each network's trend, (F, B, D)."""
        return _affine(x, self.trend)

    def frame(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the centre and the spread, each (F, B, 1, D), and the offsets (F, B, ..., D)."""
        outputs = self.placer(x).unflatten(2, (-1, len(self.unit)))
        centre, spread, moves = outputs.tensor_split([1, 2], 2)
        centre = self.linear(x)[:, :, None] + centre * self.unit
        return centre, functional.softplus(spread + _SOFT_ONE) * self.unit, self.offsets + moves

    def common_points(self, x: Tensor) -> Tensor:
        """Return each network's points around its centre, (F, B, K - rare, D)."""
        return torch.addcmul(*self.frame(x))

    def line_inputs(self, x: Tensor, common: Tensor) -> Tensor:
        """Return x beside the mean of the common points, which a rare mode may follow."""
        return torch.cat([x.expand(*common.shape[:2], -1), common.mean(2) / (self.unit + TINY)], 2)

    def points(self, x: Tensor) -> Tensor:
        """Return each network's points, (F, B, K, D)."""
        common = self.common_points(x)
        if not self.rare:
            return common
        rare = _affine(self.line_inputs(x, common), self.lines)
        return torch.cat([common, rare.unflatten(2, (self.rare, -1))], 2)

    def log_chances(self, x: Tensor) -> Tensor:
        """Return the log chance that each point is the closest, (F, B, K)."""
        return (self.log_shares + self.ranker(x)).log_softmax(-1)

    def distances(self, x: Tensor) -> Tensor:
        """Return each point's mean distance from the targets to which it is closest, (F, B, K)."""
        change = _DISTANCE_RANGE * (self.sizer(x) / _DISTANCE_RANGE).tanh()
        return (self.log_distances + change).exp()

    def each(self, x: Tensor) -> Forecast:
        """Return each network's forecast, (F, B, ...)."""
        return Forecast(self.points(x), self.log_chances(x), self.distances(x))

    def keep_only(self, fold: int) -> None:
        """Make every network a copy of one."""
        for stack in (*self.parameters(), self.trend, self.offsets, self.lines):
            stack.detach().copy_(stack[fold].detach().clone())

    def forward(self, x: Tensor) -> Forecast:
        """Return one forecast for each of the rows (B, P)."""
        return merged(self.each(x))

    def without_distances(self, x: Tensor) -> Forecast:
        """Return the same with NaN for the distances, which saves a third of the work."""
        logits = self.log_shares + self.ranker(x)  # Merging normalises them.
        return merged(Forecast(self.points(x), logits, logits + torch.nan))


def merged(forecasts: Forecast) -> Forecast:
    """Make one forecast a row from those of F networks, (F, B, ...).

    The networks begin at like offsets, so their points can mostly be averaged. Where they have
    given the modes to different points, the average lies between modes. Then the set of the
    most central network is far closer to all the points than the average is, and it takes the row.
    """
    # With the rows last, (F, K, D, B), sums over the short axes run along whole vectors.
    points, log_chances, distances = (part.movedim(1, -1).contiguous() for part in forecasts)
    average, folds = points.mean(0), len(points)
    central = (points - average).square().sum((1, 2)).min(0).indices
    chosen = functional.one_hot(central, folds).T.to(points)[:, None]
    alone = _cost(points, (chosen[:, None] * points).sum(0))
    shares = chosen.where(_FAR_CLOSER * alone < _cost(points, average), 1 / folds)
    return Forecast(
        # Around the first network's points, so that where all agree the mean is exact.
        (points[0] + (shares[:, None] * (points - points[0])).sum(0)).movedim(-1, 0),
        (shares * log_chances).sum(0).log_softmax(0).T,
        (shares * distances).sum(0).T,
    )


def _cost(points: Tensor, answers: Tensor) -> Tensor:
    """Sum the squared distances (B,) from points (F, K, D, B) to the nearest answer (K, D, B)."""
    squares = ((points - answer).square().sum(2) for answer in answers)
    return functools.reduce(torch.minimum, squares).sum((0, 1))
