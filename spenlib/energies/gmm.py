"""The Gaussian mixture energy of Belanger and McCallum (2017), with its gradient in closed form."""

import math

import torch
from torch import Generator, Tensor, nn

from spenlib.checks import check_count, check_fits, check_positive
from spenlib.energies.landscape import BuiltInEnergy, Landscape, apply_layer
from spenlib.energies.regions import Region
from spenlib.randomness import layer


class GMMEnergy(BuiltInEnergy):
    r"""The negative log density of an equally weighted mixture of spherical Gaussians.

    .. math:: m_i &= A_i x + b_i \\ E &= -\log \tfrac1C \textstyle\sum_i N(y; m_i, \sigma_i^2 I)

    Components that coincide never part again, so the biases start far apart, along the diagonal
    of `region`.

    Args:
        x_dim: The size of an input.
        y_dim: The size of an output.
        components: Their number, C.
        sigma: The initial standard deviation, in the region's units.
        region: Where outputs lie. See :class:`RandomizedSPEN` for the default.
        generator: The source of the initial weights.
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        components: int = 2,
        *,
        sigma: float = 0.2,
        region: Region | None = None,
        generator: Generator | None = None,
    ) -> None:
        super().__init__(y_dim, region)
        outputs = check_count("components", components) * y_dim
        check_fits("the energy's weights", 4 * check_count("x_dim", x_dim) * outputs)
        self.means = layer(nn.Linear, x_dim, outputs, generator=generator)
        self.log_sigma = nn.Parameter(
            torch.full((components,), math.log(check_positive("sigma", sigma)))
        )
        diagonal = ((torch.arange(components) + 0.5) / components)[:, None].expand(-1, y_dim)
        with torch.no_grad():
            self.means.weight.mul_(0.01)
            self.means.bias.copy_(self.region.spread(diagonal).flatten())

    def standard(self, x: Tensor) -> Landscape:
        """Compute the components' means."""
        # Axes (C, D, K, B): the short axes come first so that every kernel runs along the batch.
        means = apply_layer(self.means, x).T.contiguous().view(-1, self.y_dim, 1, x.shape[0])
        log_sigma = self.log_sigma.view(-1, 1, 1, 1)
        self.region.fix_if_trained(means, log_sigma)
        precision = (-2 * log_sigma).exp()
        constant = self.y_dim * math.log(2 * math.pi) / 2 + math.log(len(means))
        log_height = -self.y_dim * log_sigma - constant

        def components(y: Tensor) -> tuple[Tensor, Tensor]:
            offset = y.permute(2, 1, 0).contiguous() - means
            slope = offset * precision
            return torch.add(log_height, (offset * slope).sum(1, keepdim=True), alpha=-0.5), slope

        def energy(y: Tensor) -> Tensor:
            return -components(y)[0].logsumexp(0)[0].T

        def gradient(y: Tensor) -> Tensor:
            log_density, slope = components(y)
            return (log_density.softmax(0) * slope).sum(0).permute(2, 1, 0)

        return Landscape(energy, gradient)
