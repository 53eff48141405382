"""The learned forward model of :class:`InverseRegressor`, in standard units."""

import math
from typing import Any

import torch
from scipy.optimize import nnls
from torch import Generator, Tensor, nn
from torch.nn import functional

from spenlib.estimators.soap import Soap
from spenlib.randomness import layer
from spenlib.training.loop import train

Data = tuple[Tensor, Tensor]
MOST_ROWS = 20_000
"""The most rows from which the last layer is solved, and which are kept as spare starts."""
BATCH = 256
# The ridges tried for the last layer, for each row: from exact outcomes to very noisy ones.
_RIDGES = [10.0**power for power in range(-11, 1)]
# The learning rate, chosen on the validation pairs of the book's three tasks.
_RATE = 5e-3
# How often in a training run the held-out rows are judged.
_CHECKS = 20


def fit_network(
    network: nn.Module, data: Data, held: Data, rate: float, device: torch.device, **options: Any
) -> None:
    """Train the weights that take a gradient, and keep those that do best on the held-out rows.

    The network trains on the device in single precision, and ends frozen on the CPU.
    """
    data, held = ((x.float().to(device), y.float().to(device)) for x, y in (data, held))
    weights = [one for one in network.to(device).parameters() if one.requires_grad]
    matrices, biases = ([one for one in weights if one.ndim == ndim] for ndim in (2, 1))
    optimizers = [Soap(matrices, rate), torch.optim.Adam(biases, rate, (0.95, 0.99), 1e-12)]
    options |= {"batch_size": BATCH, "validate_every": math.ceil(options["steps"] / _CHECKS)}
    train(network, data, optimizers=optimizers, validation=held, **options)
    network.cpu().requires_grad_(False)


class Surrogate(nn.Module):
    """A learned forward model, from designs (..., D) to outcomes (..., P), that knows its error.

    The first layer's sines suit waves and rotations, and the two ramps above them suit kinks. The
    last layer reads all three, and the design itself.
    """

    whitening: Tensor
    variances: Tensor

    def __init__(self, y_dim: int, x_dim: int, width: int, generator: Generator) -> None:
        super().__init__()
        features = y_dim + 3 * width
        self.first, self.second, self.third = (
            layer(nn.Linear, inputs, width, generator=generator) for inputs in (y_dim, width, width)
        )
        self.last = layer(nn.Linear, features, x_dim, generator=generator)
        self.last.weight.data.mul_(0.1)
        self.register_buffer("whitening", torch.zeros(features + 1, features + 1))
        self.register_buffer("variances", torch.zeros(2, x_dim))
        self.float()

    def _layers(self, y: Tensor) -> list[Tensor]:
        y = y.float()
        first = self.first(y).sin()
        second = functional.silu(self.second(first))
        return [y, first, second, functional.silu(self.third(second))]

    def forward(self, y: Tensor) -> Tensor:
        """Predict outcomes, with the dtype of y."""
        return self.last(torch.cat(self._layers(y), -1)).to(y.dtype)

    def loss(self, x: Tensor, y: Tensor, *, generator: Generator | None) -> Tensor:
        """Return the mean squared error."""
        return (self(y) - x).square().mean()

    def _features(self, y: Tensor) -> Tensor:
        return functional.pad(torch.cat(self._layers(y), -1), (0, 1), value=1.0)

    def whitened(self, y: Tensor) -> Tensor:
        """Return features of y whose weights the training rows leave equally uncertain."""
        return self._features(y) @ self.whitening

    def _leverage(self, y: Tensor) -> Tensor:
        """Say how little the training rows tell about the outcome at y, (..., 1)."""
        return self.whitened(y).square().sum(-1, keepdim=True)

    def variance(self, y: Tensor) -> Tensor:
        """Return the expected squared error of each outcome, noise included, (..., P)."""
        return self.variances[0] + self.variances[1] * self._leverage(y)

    def studentised(self, x: Tensor, y: Tensor) -> Tensor:
        """Return each row's squared residual, discounted where the training rows tell little."""
        return ((self(y) - x).square() / (1 + self._leverage(y))).sum(-1)

    def fit(self, data: Data, held: Data, **options: Any) -> Tensor:
        """Fit to outcomes and designs. Returns the held-out root mean squared errors, (P,)."""
        fit_network(self, data, held, _RATE, **options)
        errors = self.solve_last_layer(data, held)
        # A constant for the noise, and a term that grows away from the training rows. That term is
        # at least what it would be for a linear model with these errors.
        terms = functional.pad(self._leverage(held[1][:MOST_ROWS]), (1, 0), value=1.0)
        for column, squares in enumerate(errors.T.numpy()):
            noise, growth = nnls(terms.double().numpy(), squares)[0]
            self.variances[:, column] = torch.tensor([noise, max(growth, squares.mean())])
        return errors.mean(0).sqrt()

    @torch.no_grad()
    def solve_last_layer(self, data: Data, held: Data) -> Tensor:
        """Correct the last layer by ridge regression. Returns the held-out squared errors."""
        x, y, held_x, held_y = (part[:MOST_ROWS] for part in (*data, *held))
        features, held_features = self._features(y).double(), self._features(held_y).double()
        spectrum, axes = torch.linalg.eigh(features.T @ features / len(y))
        moments = axes.T @ (features.T @ (x - self(y))) / len(y)
        changes = [axes @ (moments / (spectrum[:, None] + ridge)) for ridge in _RIDGES]
        left = held_x - self(held_y)
        errors = [(left - held_features @ change).square() for change in changes]
        best = int(torch.stack([error.mean() for error in errors]).argmin())
        self.last.weight.add_(changes[best][:-1].T)
        self.last.bias.add_(changes[best][-1])
        self.whitening.copy_(axes / (len(y) * (spectrum + _RIDGES[best])).sqrt())
        return errors[best]
