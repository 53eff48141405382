"""Multiple choice learning: one network with K heads."""

from collections.abc import Sequence
from typing import Any

from torch import Generator, Tensor, nn

from spenlib.checks import check_count, check_finite, check_fits, check_tensor
from spenlib.oracle import oracle_cost
from spenlib.randomness import perceptron


class KHeads(nn.Module):
    """A perceptron that outputs K predictions directly, trained on the Oracle-K cost.

    Args:
        x_dim: The size of an input, or of the encoder's output.
        y_dim: The size D of an output.
        k: The number of heads.
        hidden: The widths of the hidden layers, or one width for two layers.
        centres: Where the heads begin, (K, D). Heads that begin far from the data never win.
        encoder: A module applied to x first.
        generator: The source of the initial weights.
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        k: int,
        hidden: int | Sequence[int] = 64,
        *,
        centres: Tensor | None = None,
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
        if centres is not None:
            if centres.shape != self.shape:
                raise ValueError(
                    f"centres must have shape {self.shape}, got {tuple(centres.shape)}"
                )
            weight, bias = self.network[-1].parameters()
            weight.data.mul_(0.1)
            bias.data.copy_(centres.detach().flatten())

    def _predict(self, x: Tensor) -> Tensor:
        check_tensor("x", x)
        check_finite("x", x)
        return self.network(self.encoder(x)).view(len(x), *self.shape)

    def forward(self, x: Tensor, *, generator: Generator | None = None) -> Tensor:
        """Predict (B, K, D), with no graph in eval mode. `generator` is not used."""
        return self._predict(x) if self.training else self._predict(x).detach()

    def loss(
        self, x: Tensor, y: Tensor, *, generator: Generator | None = None, **options: Any
    ) -> Tensor:
        """Return :func:`oracle_cost`, with any of its keywords."""
        return oracle_cost(self._predict(x), y, **options)
