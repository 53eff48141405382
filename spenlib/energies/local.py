"""The local term of an energy over many axes: a bowl around one guess for each input."""

from torch import Generator, Tensor, nn
from torch.nn import functional

from spenlib.energies.landscape import Landscape, apply_layer
from spenlib.randomness import layer


class LocalTerm(nn.Module):
    """½|y - μ(x)|², where μ is a perceptron with one hidden layer that begins near `middle`."""

    def __init__(
        self, x_dim: int, width: int, y_dim: int, middle: float, generator: Generator | None
    ) -> None:
        super().__init__()
        self.middle = middle
        self.inputs = layer(nn.Linear, x_dim, width, generator=generator) if x_dim else None
        self.centre = layer(nn.Linear, width, y_dim, generator=generator)
        self.centre.weight.data.mul_(0.1)

    def features(self, x: Tensor) -> Tensor:
        """Return the hidden layer, (B, width)."""
        if self.inputs is None:
            return self.centre.weight.new_zeros(x.shape[0], self.centre.in_features)
        return functional.silu(apply_layer(self.inputs, x))

    def added_to(self, landscape: Landscape, features: Tensor) -> Landscape:
        """Return this term plus `landscape`, which is shown y less the middle of the region."""
        centre = self.centre(features)[:, None]

        # Hundreds of inputs that share an offset would make every update a jump for a first layer.
        def energy(y: Tensor) -> Tensor:
            offset = y - self.middle
            return landscape.energy(offset) + (offset - centre).square().sum(-1) / 2

        def gradient(y: Tensor) -> Tensor:
            offset = y - self.middle
            return landscape.gradient(offset) + (offset - centre)

        return Landscape(energy, gradient)
