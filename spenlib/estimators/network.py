"""The network inside :class:`SetRegressor`, from standard inputs to standard targets."""

from typing import cast

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from spenlib.continuous.domains import Gaussian
from spenlib.continuous.energies import MLPEnergy
from spenlib.continuous.optimizers import GradientDescent
from spenlib.continuous.spen import RandomizedSPEN
from spenlib.continuous.starts import LearnedStarts
from spenlib.estimators.ridge import Ridge
from spenlib.oracle import oracle_cost, squared_distance
from spenlib.randomness import layer, perceptron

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
        self.spen = RandomizedSPEN(energy, starts, GradientDescent(2, step_size=1.2))
        self.ranker = perceptron(features, width // 2 + 1, k, generator=generator)
        self.trend = layer(nn.Linear, x_dim, y_dim, generator=generator).requires_grad_(False)
        self.register_buffer("y_std", torch.ones(y_dim))
        self.register_buffer("stretch", torch.ones(()))
        self.float()

    @property
    def region(self) -> Gaussian:
        """The units in which the starts are kept."""
        return cast(Gaussian, self.spen.starts.region)

    def start_at(self, ridge: Ridge) -> None:
        """Start the centre at a ridge regression, and the spread at its errors."""
        self.trend.weight.copy_(ridge.weight)
        self.trend.bias.copy_(ridge.bias)
        self.y_std.copy_(ridge.errors.square().mean(0).sqrt())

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
