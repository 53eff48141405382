"""Where outputs live: a box, a product of simplices, or all of space around a Gaussian."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from spenlib.checks import check_count, check_items
from spenlib.continuous.landscape import Landscape

PerAxis = float | Sequence[float] | Tensor
"""One number for all D axes, or one for each."""
_MARGIN = 0.01


class _Affine(nn.Module):
    """A shift and a positive scale for each axis."""

    shift: Tensor
    scale: Tensor

    def __init__(self, shift: Tensor, scale: Tensor, requirement: str) -> None:
        super().__init__()
        if scale.ndim > 1 or not ((shift + scale).isfinite() & (scale > 0)).all():
            raise ValueError(requirement)
        self.register_buffer("shift", shift.expand_as(scale).clone())
        self.register_buffer("scale", scale)

    def check_dim(self, dim: int) -> None:
        """Refuse outputs of a size that this region does not describe."""
        if self.scale.numel() not in (1, dim):
            name = type(self).__name__
            raise ValueError(f"the {name} has {self.scale.numel()} axes, but outputs have {dim}")

    def _place(self, standard: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(standard), standard, self.scale.to(standard))


def _pair(first: PerAxis, second: PerAxis) -> Sequence[Tensor]:
    ends = [torch.as_tensor(end, dtype=torch.float64) for end in (first, second)]
    if len({end.numel() for end in ends} - {1}) > 1:
        raise ValueError(f"the two limits must have equal lengths, got {first} and {second}")
    return torch.broadcast_tensors(*ends)


class Gaussian(_Affine):
    """A region for starts when outputs are unbounded: N(mean, std²) on each axis."""

    def __init__(self, mean: PerAxis = 0.0, std: PerAxis = 1.0) -> None:
        shift, scale = _pair(mean, std)
        requirement = f"Gaussian needs a finite mean and a positive std, got {mean} and {std}"
        super().__init__(shift, scale.clone(), requirement)

    def from_unit(self, unit: Tensor) -> Tensor:
        """Map the unit cube onto the region, so that uniform points become Gaussian ones."""
        margin = torch.finfo(unit.dtype).eps
        return self._place(2**0.5 * torch.erfinv(2 * unit.clamp(margin, 1 - margin) - 1))


class Box(_Affine):
    """The box from `low` to `high`, which a sigmoid reaches from unconstrained logits.

    It is a region for starts, a domain for HMC, and the convex relaxation of binary labels.
    """

    def __init__(self, low: PerAxis = 0.0, high: PerAxis = 1.0) -> None:
        lower, upper = _pair(low, high)
        super().__init__(lower, upper - lower, f"Box needs finite low < high, got {low} and {high}")

    def from_unit(self, unit: Tensor) -> Tensor:
        """Map the unit cube onto the box."""
        return self._place(unit)

    def to_unit(self, y: Tensor) -> Tensor:
        """Map the box onto the unit cube."""
        return (y - self.shift.to(y)) / self.scale.to(y)

    def holds(self, y: Tensor) -> Tensor:
        """Say, for each coordinate, whether it lies in the box, up to rounding."""
        self.check_dim(y.shape[-1])
        return ~((self.to_unit(y) - 0.5).abs() > 0.5 + 1e-4)

    def interior(self, y: Tensor) -> Tensor:
        """Move points just inside the box, to where the sigmoid still has a slope."""
        return self._place(self.to_unit(y).clamp(_MARGIN, 1 - _MARGIN))

    def constrain(self, logits: Tensor) -> Tensor:
        """Map logits into the box."""
        return self._place(logits.sigmoid())

    def unconstrain(self, y: Tensor) -> Tensor:
        """Map points of the box to finite logits."""
        return self.to_unit(y).logit(torch.finfo(y.dtype).eps)

    def round(self, y: Tensor) -> Tensor:
        """Move each point to the nearest corner."""
        return self._place((self.to_unit(y) > 0.5).to(y.dtype))

    def pull_back(self, landscape: Landscape, like: Tensor, *, density: bool = False) -> Landscape:
        """Return `landscape` as a function of logits.

        With `density`, the sigmoid's log-Jacobian is subtracted, so that logits drawn from the
        new Gibbs distribution map to draws from the old one.
        """
        low, width = self.shift.to(like), self.scale.to(like)

        def energy(logits: Tensor) -> Tensor:
            value = landscape.energy(torch.addcmul(low, logits.sigmoid(), width))
            if density:
                log_jacobian = (logits - 2 * functional.softplus(logits)).sum(-1)
                value = value - log_jacobian
            return value

        def gradient(logits: Tensor) -> Tensor:
            unit = logits.sigmoid()
            rest = 1 - unit
            slope = landscape.gradient(torch.addcmul(low, unit, width)) * (unit * rest * width)
            return slope + (unit - rest) if density else slope

        return Landscape(energy, gradient)


class Simplex(nn.Module):
    """The convex relaxation of labels with `classes` values each, reached by a softmax.

    An output of size D holds D / `classes` labels, one after another.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = check_count("classes", classes, 2)

    def holds(self, y: Tensor) -> Tensor:
        """Say, for each coordinate, whether it can be the weight of a class."""
        if y.shape[-1] % self.classes:
            raise ValueError(
                f"outputs of size {y.shape[-1]} do not divide into {self.classes} classes"
            )
        return y >= 0

    def interior(self, y: Tensor) -> Tensor:
        """Lift weights to where the softmax still has a slope."""
        return y.clamp(min=_MARGIN)

    def _labels(self, y: Tensor) -> Tensor:
        return y.unflatten(-1, (-1, self.classes))

    def constrain(self, logits: Tensor) -> Tensor:
        """Map logits to probabilities."""
        return self._labels(logits).softmax(-1).flatten(-2)

    def unconstrain(self, y: Tensor) -> Tensor:
        """Map positive weights, normalised or not, to logits."""
        return y.log()

    def round(self, y: Tensor) -> Tensor:
        """Replace each label's probabilities by the one-hot code of the likeliest class."""
        labels = self._labels(y)
        return torch.zeros_like(labels).scatter_(-1, labels.argmax(-1, True), 1).flatten(-2)

    def pull_back(self, landscape: Landscape, like: Tensor) -> Landscape:
        """Return `landscape` as a function of logits."""

        def gradient(logits: Tensor) -> Tensor:
            y = self.constrain(logits)
            weighted = self._labels(y * landscape.gradient(y))
            return (weighted - self._labels(y) * weighted.sum(-1, keepdim=True)).flatten(-2)

        return Landscape(lambda logits: landscape.energy(self.constrain(logits)), gradient)


def check_start(start: Tensor, domain: Box | None) -> None:
    """Refuse chains that begin outside their box."""
    if domain is not None:
        if not isinstance(domain, Box):
            raise TypeError(f"domain must be a Box or None, got {domain!r}")
        check_items(~domain.holds(start), "start lies outside the domain")


Region = Box | Gaussian


def region_for(region: Region | None, dim: int) -> Region:
    """Return `region` once checked against `dim`, or the unit box."""
    if region is None:
        return Box()
    region.check_dim(dim)
    return region
