"""The energies of Belanger and McCallum (2017), each with its gradient in closed form."""

import math

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from spenlib.checks import check_choice, check_count, check_fits, check_positive
from spenlib.continuous.domains import Region, region_for
from spenlib.continuous.landscape import ClosedFormEnergy, Landscape
from spenlib.randomness import layer, normal, uniform


def _affine(linear: nn.Linear, x: Tensor) -> Tensor:
    """Apply a layer to inputs, naming any mismatch."""
    if x.shape[1:] != (linear.in_features,):
        raise ValueError(f"x must have shape (B, {linear.in_features}), got {tuple(x.shape)}")
    weight = linear.weight
    if (x.dtype, x.device) != (weight.dtype, weight.device):
        raise TypeError(
            f"x is {x.dtype} on {x.device}, but the energy is {weight.dtype} on {weight.device}; "
            "convert one of them with .to()"
        )
    return functional.linear(x, weight, linear.bias)


def _dense(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a linear layer to a matrix."""
    large = rows.numel() * len(weight) >= 2**23 and len(rows) % 16 == 0
    if not (large and rows.is_cpu and rows.dtype == torch.float32):
        return functional.linear(rows, weight, bias)
    # As a 1 x 1 convolution of 16 images the product goes to oneDNN, which uses the widest vector
    # instructions on every make of CPU. The usual route, MKL, does not.
    images = rows.reshape(16, 1, -1, rows.shape[1]).permute(0, 3, 1, 2)
    mapped = functional.conv2d(images, weight[:, :, None, None], bias)
    return mapped.permute(0, 2, 3, 1).reshape(len(rows), -1)


_where_positive = torch.ops.aten.threshold_backward.default


class GMMEnergy(ClosedFormEnergy):
    r"""The negative log density of an equally weighted mixture of spherical Gaussians.

    .. math:: E_x(y) = -\log \frac{1}{C} \sum_{i=1}^C N(y;\ A_i x + b_i,\ \sigma_i^2 I)

    Components that coincide never part again, so the biases start far apart, along the diagonal
    of `region`.

    Args:
        x_dim: The size of an input.
        y_dim: The size of an output.
        components: C.
        sigma: The initial standard deviation.
        region: Where outputs lie. The unit box by default.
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
        super().__init__(check_count("y_dim", y_dim))
        outputs = check_count("components", components) * y_dim
        check_fits("the energy's weights", 4 * check_count("x_dim", x_dim) * outputs)
        self.means = layer(nn.Linear, x_dim, outputs, generator=generator)
        self.log_sigma = nn.Parameter(
            torch.full((components,), math.log(check_positive("sigma", sigma)))
        )
        diagonal = ((torch.arange(components) + 0.5) / components)[:, None].expand(-1, y_dim)
        with torch.no_grad():
            self.means.weight.mul_(0.01)
            self.means.bias.copy_(region_for(region, y_dim).from_unit(diagonal).flatten())

    def condition(self, x: Tensor) -> Landscape:
        """Compute the components' means."""
        # Axes (C, D, K, B): the short axes come first so that every kernel runs along the batch.
        means = _affine(self.means, x).T.contiguous().view(-1, self.y_dim, 1, len(x))
        log_sigma = self.log_sigma.view(-1, 1, 1, 1)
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


class _TwoLayerEnergy(ClosedFormEnergy):
    """Two hidden layers over y. Subclasses say how the first layer depends on x."""

    def __init__(
        self, x_size: int, y_dim: int, hidden: int, activation: str, generator: Generator | None
    ) -> None:
        super().__init__(check_count("y_dim", y_dim))
        self.hidden = check_count("hidden", hidden)
        self.activation = check_choice("activation", activation, ("softplus", "relu"))
        check_fits("the energy's weights", 4 * hidden * (hidden + x_size + y_dim))
        self.second = layer(nn.Linear, hidden, hidden, generator=generator)
        self.output = layer(nn.Linear, hidden, 1, bias=False, generator=generator)

    def _initial_first_layer(
        self, sharpness: float, region: Region | None, generator: Generator | None
    ) -> Tensor:
        """Return weights over biases, (D + 1, H), with each unit's kink inside the region."""
        region, like = region_for(region, self.y_dim), self.second.weight
        directions = functional.normalize(normal((self.hidden, self.y_dim), like, generator))
        weight = check_positive("sharpness", sharpness) * directions / region.scale.to(like)
        kinks = region.from_unit(uniform(weight.shape, like, generator))
        return torch.cat([weight.T, -(weight * kinks).sum(-1)[None]])

    def _landscape(self, weight: Tensor, bias: Tensor) -> Landscape:
        """Build the landscape from first-layer weights (B, D, H) or (D, H), and bias (B, 1, H)."""
        second, second_bias, output = self.second.weight, self.second.bias, self.output.weight[0]
        back, folded, zero = weight.mT, second.T * output, output.new_zeros(())
        batched, smooth = weight.ndim == 3, self.activation == "softplus"
        activate = functional.softplus if smooth else torch.relu_

        def layers(y: Tensor) -> tuple[Tensor, Tensor]:
            first = torch.baddbmm(bias, y, weight) if batched else (y @ weight).add_(bias)
            first = first.view(-1, self.hidden)
            return first, _dense(activate(first), second, second_bias)

        def pull(signal: Tensor, y: Tensor) -> Tensor:
            signal = signal.view(len(y), -1, self.hidden)
            return torch.bmm(signal, back) if batched else signal @ back

        def energy(y: Tensor) -> Tensor:
            return torch.mv(activate(layers(y)[1]), output).view(y.shape[:2])

        def gradient(y: Tensor) -> Tensor:
            first, top = layers(y)
            if smooth:
                inner = first.sigmoid() if first.requires_grad else first.sigmoid_()
                return pull(_dense(top.sigmoid_(), folded).mul_(inner), y)
            return pull(_where_positive(_dense(top.detach().gt_(zero), folded), first, 0), y)

        def expansion(y: Tensor) -> tuple[Tensor, Tensor]:
            first, top = layers(y)
            inner, outer = first.sigmoid(), top.sigmoid_()
            signal = _dense(outer, folded) * inner
            with torch.no_grad():
                # The derivative of `signal` along each axis of y in turn.
                bend_inner = torch.addcmul(signal, signal, inner, value=-1)
                bend_outer = torch.addcmul(outer, outer, outer, value=-1)
                rows = []
                for axis in weight.split(1, -2):
                    moved = (inner.view(len(y), -1, self.hidden) * axis).view_as(inner)
                    change = _dense(_dense(moved, second).mul_(bend_outer), folded).mul_(inner)
                    change = change.view(len(y), -1, self.hidden)
                    rows.append(pull(change.addcmul_(bend_inner.view_as(change), axis), y))
            return pull(signal, y), torch.stack(rows, -2)

        # A Hessian costs a pass for each axis, which pays in few dimensions only.
        return Landscape(energy, gradient, expansion if smooth and self.y_dim <= 3 else None)


class MLPEnergy(_TwoLayerEnergy):
    r"""A perceptron on x and y concatenated, or on y alone if `x_dim` is 0.

    .. math:: E_x(y) = a_3^\top g(A_2\, g(A_1 y + C x + b_1) + b_2)

    Args:
        x_dim: The size of an input. With 0, only the length of x is used.
        y_dim: The size of an output.
        hidden: The width of both hidden layers.
        activation: g: ``"softplus"``, or ``"relu"``, which suits likelihood training only.
        sharpness: The initial slope of each first-layer unit across `region`. Curvature grows with
            its square, so a sharper energy needs smaller initial descent steps.
        region: Where outputs lie, and so where the units' kinks start. The unit box by default.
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
        region: Region | None = None,
        generator: Generator | None = None,
    ) -> None:
        super().__init__(check_count("x_dim", x_dim, 0), y_dim, hidden, activation, generator)
        self.first = nn.Parameter(self._initial_first_layer(sharpness, region, generator))
        self.inputs = (
            layer(nn.Linear, x_dim, hidden, bias=False, generator=generator) if x_dim else None
        )

    def condition(self, x: Tensor) -> Landscape:
        """Compute the first layer's bias."""
        weight, bias = self.first.split(self.y_dim)
        if self.inputs is not None:
            bias = bias + _affine(self.inputs, x)[:, None]
        return self._landscape(weight, bias)


class HyperEnergy(_TwoLayerEnergy):
    r"""A perceptron on y whose first layer is an affine function of x: a hypernetwork.

    .. math:: E_x(y) = a_3^\top g(A_2\, g(A_1(x)\, y + b_1(x)) + b_2)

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
        region: Region | None = None,
        generator: Generator | None = None,
    ) -> None:
        x_size = check_count("x_dim", x_dim) * (check_count("y_dim", y_dim) + 1)
        super().__init__(x_size, y_dim, hidden, activation, generator)
        self.hyper = layer(nn.Linear, x_dim, (y_dim + 1) * hidden, generator=generator)
        with torch.no_grad():
            self.hyper.weight.mul_(0.1)
            self.hyper.bias.copy_(self._initial_first_layer(sharpness, region, generator).flatten())

    def condition(self, x: Tensor) -> Landscape:
        """Compute the first layer's weights and bias."""
        first = _affine(self.hyper, x).view(len(x), self.y_dim + 1, self.hidden)
        weight, bias = first.split(self.y_dim, 1)
        return self._landscape(weight.contiguous(), bias.contiguous())
