"""The perceptron energies of Belanger and McCallum (2017), with their gradients in closed form."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from spenlib.checks import check_choice, check_count, check_fits, check_positive
from spenlib.energies.landscape import BuiltInEnergy, Landscape, apply_layer, product
from spenlib.energies.local import LocalTerm
from spenlib.energies.regions import MANY_AXES, Region
from spenlib.randomness import layer, normal, uniform

# Each activation, and its derivative, which overwrites its argument where it may: on large
# batches, fresh memory costs more than the arithmetic.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "softplus": (functional.softplus, lambda v: v.sigmoid() if v.requires_grad else v.sigmoid_()),
    "relu": (torch.relu, lambda v: v.detach().gt_(0)),
}
_LOCAL = 128


class _TwoLayerEnergy(BuiltInEnergy):
    """Two hidden layers over y. Subclasses say how the first layer depends on x.

    Attributes:
        features: The size of what the first layer sees of x.
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        hidden: int,
        activation: str,
        local: int | None,
        region: Region | None,
        generator: Generator | None,
    ) -> None:
        super().__init__(y_dim, region)
        self.hidden = check_count("hidden", hidden)
        self.activation = check_choice("activation", activation, _ACTIVATIONS)
        local = check_count("local", _LOCAL * (y_dim > MANY_AXES) if local is None else local, 0)
        self.features = local or x_dim
        size = hidden * (hidden + self.features + y_dim) + local * (x_dim + y_dim)
        check_fits("the energy's weights", 4 * size)
        middle = float(self.region.spread(torch.tensor(0.5)))
        self.local = LocalTerm(x_dim, local, y_dim, middle, generator) if local else None
        self.second = layer(nn.Linear, hidden, hidden, generator=generator)
        self.output = layer(nn.Linear, hidden, 1, bias=False, generator=generator)

    def _initial_first_layer(self, sharpness: float, generator: Generator | None) -> Tensor:
        """Return weights over biases, (D + 1, H), with each unit's kink inside the region."""
        like = self.second.weight
        directions = functional.normalize(normal((self.hidden, self.y_dim), like, generator))
        weight = check_positive("sharpness", sharpness) * directions
        kinks = self.region.spread(uniform(weight.shape, like, generator))
        kinks = kinks if self.local is None else kinks - self.local.middle
        return torch.cat([weight.T, -(weight * kinks).sum(-1)[None]])

    def _first_layer(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first layer's weights and its bias."""
        raise NotImplementedError

    def standard(self, x: Tensor) -> Landscape:
        """Compute the first layer, and the centre of any local term."""
        if self.local is None:
            return self._landscape(*self._first_layer(x))
        features = self.local.features(x)
        return self.local.added_to(self._landscape(*self._first_layer(features)), features)

    def _landscape(self, weight: Tensor, bias: Tensor) -> Landscape:
        """Build the landscape from the first layer's weights, (B, D, H) or (D, H), and its bias."""
        second, second_bias, output = self.second.weight, self.second.bias, self.output.weight[0]
        activate, slope_of = _ACTIVATIONS[self.activation]
        # Transposes, and the two top layers joined, are made once for all the steps of a descent.
        back, folded, forth = weight.mT, second * output[:, None], second.T
        self.region.fix_if_trained(weight, bias, forth, output)

        def layers(y: Tensor) -> tuple[Tensor, Tensor]:
            first = bias.baddbmm(y, weight) if weight.ndim == 3 else y @ weight + bias
            first = first.flatten(0, 1)
            return first, product(activate(first), forth, second_bias)

        def energy(y: Tensor) -> Tensor:
            return (activate(layers(y)[1]) @ output).view(y.shape[:2])

        def gradient(y: Tensor) -> Tensor:
            # Back-propagation by hand, from the output through both layers to y.
            first, top = layers(y)
            signal = product(slope_of(top), folded)
            signal = (
                signal * slope_of(first) if signal.requires_grad else signal.mul_(slope_of(first))
            )
            return signal.view(*y.shape[:2], -1) @ back

        return Landscape(energy, gradient)


class MLPEnergy(_TwoLayerEnergy):
    r"""A perceptron on x and y concatenated, or on y alone if `x_dim` is 0.

    .. math:: h &= g(A_1 y + C x + b_1) \\ E_x(y) &= a_3^\top g(A_2 h + b_2)

    Args:
        x_dim: The size of an input. With 0, only the length of x is used.
        y_dim: The size of an output.
        hidden: The width of both hidden layers.
        activation: g: ``"softplus"``, or ``"relu"``, which suits likelihood training only.
        sharpness: The initial slope of each first-layer unit across `region`. Curvature grows with
            its square, so a sharper energy needs smaller initial descent steps.
        local: The hidden width of a perceptron μ(x), which adds the term ½|y - μ(x)|² and whose
            hidden layer takes the place of x above. Without it the energy can push y along only
            `hidden` directions. By default it is 128 if `y_dim` is over 16, and otherwise 0.
        region: Where outputs lie, and so where the units' kinks start. See
            :class:`RandomizedSPEN` for the default.
        generator: The source of the initial weights.
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        hidden: int = 32,
        *,
        activation: str = "softplus",
        sharpness: float = 8.0,
        local: int | None = None,
        region: Region | None = None,
        generator: Generator | None = None,
    ) -> None:
        x_dim = check_count("x_dim", x_dim, 0)
        super().__init__(x_dim, y_dim, hidden, activation, local, region, generator)
        self.first = nn.Parameter(self._initial_first_layer(sharpness, generator))
        self.inputs = (
            layer(nn.Linear, self.features, hidden, bias=False, generator=generator)
            if x_dim
            else None
        )

    def _first_layer(self, features: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = self.first.split(self.y_dim)
        if self.inputs is not None:
            bias = bias + apply_layer(self.inputs, features)[:, None]
        return weight, bias


class HyperEnergy(_TwoLayerEnergy):
    r"""A perceptron on y whose first layer is an affine function of x: a hypernetwork.

    .. math:: h &= g(A_1(x)\, y + b_1(x)) \\ E_x(y) &= a_3^\top g(A_2 h + b_2)

    The arguments are those of :class:`MLPEnergy`, with `x_dim` at least 1.
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        hidden: int = 32,
        *,
        activation: str = "softplus",
        sharpness: float = 8.0,
        local: int | None = None,
        region: Region | None = None,
        generator: Generator | None = None,
    ) -> None:
        x_dim = check_count("x_dim", x_dim)
        super().__init__(x_dim, y_dim, hidden, activation, local, region, generator)
        check_fits("the energy's weights", 4 * self.features * (y_dim + 1) * hidden)
        self.hyper = layer(nn.Linear, self.features, (y_dim + 1) * hidden, generator=generator)
        with torch.no_grad():
            self.hyper.weight.mul_(0.1)
            self.hyper.bias.copy_(self._initial_first_layer(sharpness, generator).flatten())

    def _first_layer(self, features: Tensor) -> tuple[Tensor, Tensor]:
        if self.local is not None:
            # A weight is a sum over the features, so one update would move it too far.
            features = features / self.features**0.5
        first = apply_layer(self.hyper, features).unflatten(1, (self.y_dim + 1, self.hidden))
        weight, bias = first.split(self.y_dim, 1)
        return weight.contiguous(), bias.contiguous()
