"""Multiple choice learning: one network with K heads."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor, nn

from spenlib.checks import check_count, check_finite, check_fits, check_inputs, has_values
from spenlib.energies.regions import Region
from spenlib.oracle import Cost, as_targets, cost_table, oracle_cost, squared_distance
from spenlib.randomness import perceptron

# A head's saving is how much the cost would rise without it. It is dead below this share of the
# mean saving, so moving it can cost little. One that serves a rare, far outcome saves much.
_DEAD = 0.01
# Savings are averaged over about so many targets.
_MEMORY = 1024


class KHeads(nn.Module):
    """A perceptron that outputs K predictions directly, trained on the Oracle-K cost.

    It learns in the units of a region, as :class:`RandomizedSPEN` does.

    Args:
        x_dim: The size of an input, or of the encoder's output.
        y_dim: The size D of an output.
        k: The number of heads.
        hidden: The widths of the hidden layers, or one width for two layers.
        centres: Where the heads begin, (K, D). Heads that begin far from the data never win.
            By default they begin near the middle of the region, and in training a head that saves
            next to nothing is drawn to the targets nearest to it.
        region: Where outputs lie. By default it is fitted to the first targets.
        encoder: A module applied to x first. With one, x may be a tuple or a dictionary.
        generator: The source of the initial weights.
    """

    savings: Tensor
    _checked = False

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        k: int,
        hidden: int | Sequence[int] = 64,
        *,
        centres: Tensor | None = None,
        region: Region | None = None,
        encoder: nn.Module | None = None,
        generator: Generator | None = None,
    ) -> None:
        super().__init__()
        self.shape = (check_count("k", k), check_count("y_dim", y_dim))
        hidden = [hidden] * 2 if isinstance(hidden, int) else hidden
        widths = [check_count("x_dim", x_dim), *(check_count("hidden", h) for h in hidden)]
        check_fits("the network's weights", 4 * max(widths) * sum([k * y_dim, *widths[2:]]))
        self.encoder = nn.Identity() if encoder is None else encoder
        self.network = perceptron(*widths, k * y_dim, generator=generator)
        self.region, self._centred = Region.given(region, y_dim), centres is not None
        self.register_buffer("savings", torch.zeros(k), persistent=False)
        if centres is None:
            self._last.bias.data.add_(self.region.spread(torch.tensor(0.5)))
            return
        if centres.shape != self.shape:
            raise ValueError(f"centres must have shape {self.shape}, got {tuple(centres.shape)}")
        check_finite("centres", centres)
        if not self.region.fixed:
            self.region.assign(Region.around(centres), fixed=False)
        self._last.weight.data.mul_(0.1)
        self._begin_at(centres.detach())

    @property
    def _last(self) -> Any:
        return self.network[-1]

    def _begin_at(self, centres: Tensor) -> None:
        self._last.bias.data.copy_(self.region.standardise(centres).flatten())

    def fix_region(self, y: Tensor) -> None:
        """As training begins, fit the region to targets y, unless there is one already."""
        if torch.is_grad_enabled() and not self.region.fixed:
            centres = self.region.place(self._last.bias.detach().view(self.shape))
            self.region.fix(Region.fit(y, self.shape[1]))
            if self._centred:
                self._begin_at(centres)

    def _predict(self, x: Any) -> Tensor:
        check_inputs(x, nested=not isinstance(self.encoder, nn.Identity))
        # Under autocast, half precision could not hold an offset.
        outputs = self.network(self.encoder(x)).to(self._last.bias.dtype)
        self.region.fix_if_trained(outputs)
        return self.region.place(outputs.view(outputs.shape[0], *self.shape))

    def forward(self, x: Any, *, generator: Generator | None = None) -> Tensor:
        """Predict (B, K, D), with no graph in eval mode. `generator` is not used."""
        return self._predict(x) if self.training else self._predict(x).detach()

    def loss(
        self, x: Any, y: Tensor, *, generator: Generator | None = None, **options: Any
    ) -> Tensor:
        """Return :func:`oracle_cost`, with any of its keywords."""
        self.fix_region(y)
        predictions, cost = self._predict(x), options.get("cost", squared_distance)
        if not self._checked and self.region.fixed and has_values(y):
            self.region.check_targets(as_targets(y, predictions), cost)
            self._checked = True
        loss = oracle_cost(predictions, y, **options)
        # The transforms of torch.func wrap their tensors, and allow no running statistics.
        learns = self.training and loss.requires_grad and torch.func.debug_unwrap(loss) is loss
        if self._centred or not learns or self.shape[0] == 1:
            return loss
        return loss + self._revival(predictions, as_targets(y, predictions), cost)

    def _revival(self, predictions: Tensor, y: Tensor, cost: Cost) -> Tensor:
        """Return zero, with the gradient that dead heads would get by winning an equal share."""
        table = cost_table(predictions.detach(), y, cost).detach().flatten(0, 1)
        (rows, k), heads = table.shape, torch.arange(table.shape[1], device=table.device)
        dead = self.savings < _DEAD * self.savings.mean()
        two, order = table.topk(2, largest=False)
        saved = (two.diff() * (order[:, :1] == heads)).mean(0).nan_to_num(0, 0)
        self.savings.lerp_(saved.to(self.savings), 1 - math.exp(-rows / _MEMORY))
        nearest = table.topk(math.ceil(rows / k), 0, largest=False).indices
        costs = cost(predictions[nearest // y.shape[1], heads], y.flatten(0, 1)[nearest])
        pull = costs.where(dead, 0).sum() / rows
        return pull - pull.detach()
