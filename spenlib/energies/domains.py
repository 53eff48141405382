"""Where outputs live: a box, simplices, circles, or all of space around a Gaussian."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spenlib.checks import check_count, check_items, widen
from spenlib.energies.landscape import Landscape
from spenlib.energies.regions import Region

PerAxis = float | Sequence[float] | Tensor
"""One number for all D axes, or one for each."""
# How far inside a domain starts are kept, as a share of their region.
_MARGIN = 0.01
# An angle this share of a turn before the seam is on it, and is written as the low end.
_SEAM = 4e-6


def _pair(first: PerAxis, second: PerAxis) -> Sequence[Tensor]:
    ends = [torch.as_tensor(end, device="cpu", dtype=torch.float64) for end in (first, second)]
    if len({end.numel() for end in ends} - {1}) > 1 or max(end.ndim for end in ends) > 1:
        raise ValueError(f"the two limits must have equal lengths, got {first} and {second}")
    return torch.broadcast_tensors(*ends)


class Gaussian(Region):
    """A region for outputs that are unbounded: N(mean, std²) on each axis."""

    def __init__(self, mean: PerAxis = 0.0, std: PerAxis = 1.0) -> None:
        shift, scale = _pair(mean, std)
        if not ((shift + scale).isfinite() & (scale > 0)).all():
            raise ValueError(
                f"Gaussian needs a finite mean and a positive std, got {mean} and {std}"
            )
        super().__init__(shift, scale, gaussian=True, fixed=True)


class Box(Region):
    """The box from `low` to `high`, which a sigmoid reaches from unconstrained logits.

    It is a region, a domain for descent or HMC, and the convex relaxation of binary labels.
    """

    classes = 2

    def __init__(self, low: PerAxis = 0.0, high: PerAxis = 1.0) -> None:
        lower, upper = _pair(low, high)
        if not ((upper - lower).isfinite() & (lower < upper)).all():
            raise ValueError(f"Box needs finite low < high, got {low} and {high}")
        super().__init__(lower, upper - lower, fixed=True)

    @property
    def box(self) -> "Box":
        """The least box that holds the domain."""
        return self

    def holds(self, y: Tensor) -> Tensor:
        """Say, for each coordinate, whether it lies in the box, up to rounding."""
        rounding = 1e-4 + torch.finfo(y.dtype).eps * y.abs() / self.read(y)[1]
        return ~((self.standardise(y) - 0.5).abs() > 0.5 + rounding)

    def interior(self, y: Tensor, share: Tensor) -> Tensor:
        """Move points just inside, where the sigmoid has a slope. Their region is this `share`."""
        margin = _MARGIN * share.clamp(max=1)
        return self.place(self.standardise(y).clamp(margin, 1 - margin))

    def constrain(self, logits: Tensor) -> Tensor:
        """Map logits into the box."""
        return self.place(logits.sigmoid())

    def unconstrain(self, y: Tensor) -> Tensor:
        """Map points of the box to finite logits."""
        return self.standardise(y).logit(torch.finfo(y.dtype).eps)

    def round(self, y: Tensor) -> Tensor:
        """Move each point to the nearest corner."""
        return self.corner(self.labels(y), y)

    def labels(self, y: Tensor) -> Tensor:
        """Return 0 for each coordinate that is nearer `low`, and 1 for the others."""
        return (self.standardise(y) > 0.5).long()

    def corner(self, labels: Tensor, like: Tensor) -> Tensor:
        """Return the outputs that have these labels."""
        return self.place(labels.to(like.dtype))

    def by_class(self, slope: Tensor) -> Tensor:
        """Split a slope (..., D) into the rise toward `low` and `high`, up to a constant."""
        return torch.stack([torch.zeros_like(slope), slope * self.read(slope)[1]], -1)

    def check_labels(self, y: Tensor) -> None:
        """Refuse targets outside the box."""
        check_items(~self.holds(y), "y must lie in the domain, from low to high, but does not")

    def pull_back(self, landscape: Landscape, like: Tensor) -> Landscape:
        """Return `landscape` as a function of logits."""
        inner = landscape if self.identity else landscape.after(*self.read(like))
        return inner.through(torch.sigmoid, lambda unit, slope: slope * (unit * (1 - unit)))


class Simplex(nn.Module):
    """The convex relaxation of labels with `classes` values each, reached by a softmax.

    An output of size D holds D / `classes` labels, one after another.
    """

    box = Box()

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = check_count("classes", classes, 2)

    def check_dim(self, dim: int) -> None:
        """Refuse outputs that are not a whole number of labels."""
        if dim % self.classes:
            raise ValueError(f"outputs of size {dim} do not divide into {self.classes} classes")

    def holds(self, y: Tensor) -> Tensor:
        """Say, for each coordinate, whether it can be the weight of a class."""
        return y >= 0

    def interior(self, y: Tensor, share: Tensor) -> Tensor:
        """Lift weights to where the softmax still has a slope."""
        return y.clamp(min=_MARGIN)

    def check_labels(self, y: Tensor) -> None:
        """Refuse targets whose labels are neither one-hot nor probabilities."""
        weights = widen(self.by_class(y))
        # The sum may be off by the rounding of half precision.
        bad = (weights < 0).any(-1) | ((weights.sum(-1) - 1).abs() > 2**-7)
        problem = f"each run of {self.classes} entries of y must be one-hot, or sum to 1"
        check_items(bad, f"{problem} with none negative, but one does not")

    def by_class(self, y: Tensor) -> Tensor:
        """Split outputs, or slopes, from (..., D) into (..., labels, classes)."""
        return y.unflatten(-1, (-1, self.classes))

    def constrain(self, logits: Tensor) -> Tensor:
        """Map logits to probabilities."""
        # Along a short last axis, PyTorch's softmax is several times slower on a CPU.
        return self.by_class(logits).movedim(-1, 0).softmax(0).movedim(0, -1).flatten(-2)

    def unconstrain(self, y: Tensor) -> Tensor:
        """Map positive weights, normalised or not, to logits."""
        return y.log()

    def round(self, y: Tensor) -> Tensor:
        """Replace each label's probabilities by the one-hot code of the likeliest class."""
        return self.corner(self.labels(y), y)

    def labels(self, y: Tensor) -> Tensor:
        """Return the likeliest class of each label, as integers (..., D / classes)."""
        return self.by_class(y).argmax(-1)

    def corner(self, labels: Tensor, like: Tensor) -> Tensor:
        """Return the one-hot outputs that have these labels."""
        zeros = like.new_zeros(*labels.shape, self.classes)
        return zeros.scatter_(-1, labels[..., None], 1).flatten(-2)

    def pull_back(self, landscape: Landscape, like: Tensor) -> Landscape:
        """Return `landscape` as a function of logits."""

        def pull(y: Tensor, slope: Tensor) -> Tensor:
            weighted = self.by_class(y * slope)
            return (weighted - self.by_class(y) * weighted.sum(-1, keepdim=True)).flatten(-2)

        return landscape.through(self.constrain, pull)


class Periodic(nn.Module):
    """The domain of angles: each axis wraps around from `high` to `low`.

    A descent passes freely through the seam, so the energy should be periodic too. A model with
    this domain trains on :meth:`cost`, unless it is given another.
    """

    def __init__(self, low: PerAxis = -math.pi, high: PerAxis = math.pi) -> None:
        super().__init__()
        self.box = Box(low, high)

    def check_dim(self, dim: int) -> None:
        """Refuse outputs of a size that the limits do not describe."""
        self.box.check_dim(dim)

    def holds(self, y: Tensor) -> Tensor:
        """Say, for each coordinate, whether it is an angle, as any finite number is."""
        return y.isfinite()

    def constrain(self, y: Tensor) -> Tensor:
        """Wrap points into one period."""
        turns = (self.box.standardise(y) + _SEAM) % 1 - _SEAM
        return self.box.place(turns - turns.detach().clamp(max=0))

    def cost(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return the squared distance the short way round, from two (..., D) tensors to (...)."""
        offset = widen(predictions) - targets
        period = self.box.read(offset)[1]
        return (offset - period * (offset / period).round()).square().sum(-1)

    def pull_back(self, landscape: Landscape, like: Tensor) -> Landscape:
        """Return `landscape` as a function of points that are not yet wrapped."""
        return landscape.at(self.constrain)


def check_start(start: Tensor, domain: Box | None) -> None:
    """Refuse chains that begin outside their box."""
    if domain is not None:
        if not isinstance(domain, Box):
            raise TypeError(f"domain must be a Box or None, got {domain!r}")
        domain.check_dim(start.shape[-1])
        check_items(~domain.holds(start), "start lies outside the domain")


Domain = Box | Simplex | Periodic
