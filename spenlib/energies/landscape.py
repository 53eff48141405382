"""What an energy is, and its landscape: the energy with its input held fixed."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor, nn
from torch.nn import functional

from spenlib.checks import autocasting, check_count, check_positive, check_tensor
from spenlib.energies.products import LARGE, large_product
from spenlib.energies.regions import Region

Energy = Callable[[Tensor, Tensor], Tensor]
"""Maps x (B, ...) and y (B, K, D) to energies (B, K). Lower is better."""
Expansion = tuple[Tensor, Tensor]
"""A gradient (B, K, D), and a positive semi-definite stand-in for the Hessian (B, K, D, D)."""


class Landscape(NamedTuple):
    """The energy of a batch of inputs, as a function of y (B, K, D) alone.

    Attributes:
        energy: Maps y to (B, K).
        gradient: Maps y to the energy's gradient, (B, K, D).
        expansion: For :class:`GaussNewton`, if any curvature is known: maps y to the gradient and
            that curvature, (B, K, D, D).
        projection: If there is a constraint, moves y to the nearest point that meets it.
        sparse: If it is known, the same landscape for outputs of zeros and ones, each given by the
            positions of its L ones, (B, K, L).
    """

    energy: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor], Tensor]
    expansion: Callable[[Tensor], Expansion] | None = None
    projection: Any = None
    sparse: Any = None

    def allowed(self, origin: Tensor, y: Tensor) -> Tensor:
        """Return the end of the step from `origin` to y, projected if there is a constraint."""
        return y if self.projection is None else self.projection(self.projection.slide(origin, y))

    def expand(self, y: Tensor) -> Expansion:
        """Return the gradient and the known curvature, which may be none."""
        if self.expansion is None:
            return self.gradient(y), y.new_zeros(*y.shape, y.shape[-1])
        return self.expansion(y)

    def through(
        self, place: Callable[[Tensor], Tensor], pull: Callable[[Tensor, Tensor], Tensor]
    ) -> "Landscape":
        """Return ``energy(place(u))`` as a landscape over u, by the chain rule.

        Args:
            place: Maps u to y.
            pull: Maps y, and slopes (..., B, K, D) with respect to it, to slopes with respect to u.
        """

        def gradient(u: Tensor) -> Tensor:
            return pull(y := place(u), self.gradient(y))

        def expansion(u: Tensor) -> Expansion:
            slope, curvature = self.expand(y := place(u))
            half = pull(y, curvature.movedim(-2, 0)).transpose(0, -1)
            return pull(y, slope), pull(y, half).movedim(0, -2)

        return Landscape(lambda u: self.energy(place(u)), gradient, expansion)

    def at(self, place: Callable[[Tensor], Tensor]) -> "Landscape":
        """Return the landscape read at ``place(y)``, for a map whose slope is taken to be one."""
        return self.through(place, lambda y, slope: slope)

    def after(self, shift: Tensor, scale: Tensor) -> "Landscape":
        """Return ``energy(shift + scale * u)`` as a landscape over u."""
        return self.through(lambda u: shift + scale * u, lambda y, slope: scale * slope)


class Summand(nn.Module):
    """An energy that can be added to any other, and multiplied by a positive number."""

    def __add__(self, other: Energy) -> "Summand":
        return _sum((1.0, self), (1.0, other)) if callable(other) else NotImplemented

    def __radd__(self, other: Any) -> "Summand":
        # The built-in `sum` begins at 0.
        return self if other == 0 else self + other

    def __mul__(self, weight: float) -> "Summand":
        return _sum((check_positive("an energy's weight", weight), self))

    __rmul__ = __mul__


def _sum(*terms: tuple[float, Energy]) -> Summand:
    from spenlib.energies.autodiff import EnergySum  # It is a Summand itself.

    return EnergySum(*terms)


class ClosedFormEnergy(Summand):
    """An energy that does its work on x once and knows its own gradient in y.

    A subclass defines :meth:`condition`. It must be deterministic and treat the K outputs
    independently.

    Args:
        y_dim: The size D of an output.
    """

    def __init__(self, y_dim: int) -> None:
        super().__init__()
        self.y_dim = y_dim

    def condition(self, x: Tensor) -> Landscape:
        """Do the work that depends on x alone."""
        raise NotImplementedError

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the energies (B, K) of outputs y (B, K, D) for inputs x (B, ...)."""
        check_pair(x, y, self.y_dim)
        return self.condition(x).energy(y)


class BuiltInEnergy(ClosedFormEnergy):
    """An energy whose weights act on y in the standard units of its region.

    Attributes:
        built_in_weight: How many times steeper it is than the energies that the default steps
            suit. A weighted sum has another, and an energy of the user's own has none.
    """

    built_in_weight = 1.0

    def __init__(self, y_dim: int, region: Region | None) -> None:
        super().__init__(check_count("y_dim", y_dim))
        self.region = Region.given(region, y_dim)

    def standard(self, x: Tensor) -> Landscape:
        """Return the landscape over y in standard units, up to a constant."""
        raise NotImplementedError

    def condition(self, x: Tensor) -> Landscape:
        """Do the work that depends on x alone."""
        standard = self.standard(x)
        if self.region.identity:
            return standard
        shift, scale = self.region.read(next(self.parameters()))
        # With this term, a density in standard units is still one in the user's.
        log_volume = scale.log().expand(self.y_dim).sum()
        return Landscape(
            lambda y: standard.energy((y - shift) / scale) + log_volume,
            lambda y: standard.gradient((y - shift) / scale) / scale,
        )


def regions_in(energy: Energy, dim: int | None) -> list[Region]:
    """Return the regions of the built-in energies that `energy` holds for outputs of this size."""
    if isinstance(energy, BuiltInEnergy):
        return [energy.region]
    parts = energy.modules() if isinstance(energy, nn.Module) else []
    built_in = [part for part in parts if isinstance(part, BuiltInEnergy)]
    return [part.region for part in built_in if dim in (None, part.y_dim)]


def is_unchanged(energy: Any, kind: type[nn.Module]) -> bool:
    """Say whether calling `energy` runs the ``forward`` of this `kind`, and nothing else."""
    # PyTorch has no public way to ask for hooks, and to skip one would give a wrong energy.
    return (
        isinstance(energy, kind)
        and type(energy).forward is kind.forward
        and not (energy._forward_hooks or energy._forward_pre_hooks)
    )


def is_built_in(energy: Energy) -> TypeGuard[BuiltInEnergy]:
    """Say whether `energy` is one of the library's, with its formula unchanged."""
    condition = getattr(type(energy), "condition", None)
    return condition is BuiltInEnergy.condition and is_unchanged(energy, ClosedFormEnergy)


def check_pair(x: Tensor, y: Tensor, y_dim: int | None = None) -> None:
    """Refuse inputs and outputs that do not belong together."""
    check_tensor("x", x, floating=False)
    check_tensor("y", y, "B, K, D")
    if x.shape[0] != y.shape[0]:
        raise ValueError(f"x has {len(x)} batch items but y has {len(y)}")
    if y_dim not in (None, y.shape[-1]):
        raise ValueError(f"the energy has y_dim={y_dim}, but y has shape {tuple(y.shape)}")
    if y_dim and x.is_floating_point() and x.dtype != y.dtype and not autocasting(x):
        raise TypeError(f"x is {x.dtype} but y is {y.dtype}; convert one of them with .to()")


def check_suits(x: Tensor, size: int, weight: Tensor) -> None:
    """Require inputs (B, size) of the same type and device as an energy's weight."""
    if x.shape[1:] != (size,):
        raise ValueError(f"x must have shape (B, {size}), got {tuple(x.shape)}")
    if x.device != weight.device or (x.dtype != weight.dtype and not autocasting(x)):
        raise TypeError(
            f"x is {x.dtype} on {x.device}, but the energy is {weight.dtype} on {weight.device}; "
            "convert one of them with .to()"
        )


def apply_layer(linear: nn.Linear, x: Tensor) -> Tensor:
    """Apply an energy's layer to inputs, naming any mismatch."""
    check_suits(x, linear.in_features, linear.weight)
    return functional.linear(x, linear.weight, linear.bias)


def product(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``rows @ matrix + bias``."""
    if isinstance(count := rows.shape[0], int) and count * matrix.numel() >= LARGE:
        return large_product(rows, matrix, bias)
    return rows.mm(matrix) if bias is None else bias.addmm(rows, matrix)
