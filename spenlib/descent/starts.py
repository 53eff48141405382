"""Where the K descents begin: independently, one to a cell, or at learned points."""

import torch
from torch import Generator, Tensor, nn

from spenlib.checks import check_count, check_fits, check_number
from spenlib.energies.regions import Region
from spenlib.randomness import uniform


class Starts(nn.Module):
    """Maps inputs (B, ...) to K starting points each, (B, K, D).

    Args:
        k: The number of predictions.
        dim: The size D of an output.
        region: A :class:`Box`, or a :class:`Gaussian` for unbounded outputs. See
            :class:`RandomizedSPEN` for the default.
    """

    def __init__(self, k: int, dim: int, *, region: Region | None = None) -> None:
        super().__init__()
        self.k, self.dim = check_count("k", k), check_count("dim", dim)
        check_fits(f"k={k} starts of size {dim}", 4 * self.k * self.dim)
        self.region = Region.given(region, dim)

    def fix_region(self, region: Region) -> None:
        """Take a model's region for good. Until they have one, starts lie in the unit cube."""
        self.region.fix(region)

    def _shape(self, x: Tensor) -> tuple[int, int, int]:
        size = 4 * x.shape[0] * self.k * self.dim
        check_fits(f"k={self.k} starts for each input", size, x.device)
        return x.shape[0], self.k, self.dim

    def _unit(self, x: Tensor, generator: Generator | None) -> Tensor:
        like = x if x.is_floating_point() else torch.empty(0, device=x.device)
        return uniform(self._shape(x), like, generator)


class UniformStarts(Starts):
    """K independent draws from the region: the starts of Belanger and McCallum (2017).

    In a region that was fitted to over 16 axes, they are uniform along its principal axes instead.
    """

    def forward(self, x: Tensor, *, generator: Generator | None = None) -> Tensor:
        """Draw starts (B, K, D)."""
        return self.region.from_unit(self._unit(x, generator))


def _cells(k: int, dim: int) -> tuple[Tensor, Tensor]:
    """Cut the unit cube into k boxes of equal volume. Returns their corners and sides, (k, D)."""
    corner, side = torch.zeros(k, dim), torch.ones(k, dim)
    index = torch.arange(k)
    rank, count = index, torch.full((k,), k)
    # Every cell follows its own branch of the bisection, always across the longest side.
    for _ in range((k - 1).bit_length()):
        axis, lower = side.argmax(1), count // 2
        upper = rank >= lower
        part = torch.where(upper, count - lower, lower)
        corner[index, axis] += upper * side[index, axis] * lower / count
        side[index, axis] *= part / count
        rank, count = rank - upper * lower, part
    return corner, side


class StratifiedStarts(Starts):
    """One random start in each of K fixed cells of equal probability.

    K cells can divide only about log2(K) axes. Along each of the others, the starts take one of
    K slices each, in a random order (a Latin hypercube).

    Args:
        k: The number of predictions.
        dim: The size D of an output.
        region: A :class:`Box` or a :class:`Gaussian`.
        jitter: The central share of each side of a cell in which its start falls. At 1 the starts
            cover the region uniformly. Below 1 they keep apart, which leaves an energy room for a
            ridge between two cells.
    """

    corner: Tensor
    side: Tensor

    def __init__(
        self, k: int, dim: int, *, region: Region | None = None, jitter: float = 0.5
    ) -> None:
        super().__init__(k, dim, region=region)
        corner, side = _cells(k, dim)
        self.divided = int((side < 1).any(0).sum())
        margin = (1 - check_number("jitter", jitter, 0, 1)) / 2
        self.register_buffer("corner", corner + margin * side)
        self.register_buffer("side", jitter * side)

    def forward(self, x: Tensor, *, generator: Generator | None = None) -> Tensor:
        """Draw starts (B, K, D); start k always lies in cell k."""
        unit = self._unit(x, generator)
        unit = torch.addcmul(self.corner.to(unit), unit, self.side.to(unit))
        if self.divided < self.dim:
            divided, rest = unit.tensor_split([self.divided], -1)
            slices = uniform(rest.shape, rest, generator).argsort(1)
            unit = torch.cat([divided, (rest + slices) / self.k], -1)
        return self.region.from_unit(unit)


class LearnedStarts(Starts):
    """K trainable starts, which make the predictor deterministic. They learn in the region's units.

    Args:
        k: The number of predictions.
        dim: The size D of an output.
        region: Where they begin, as one draw of :class:`StratifiedStarts`.
        x_dim: If given, each start also moves with a learned linear function of x (B, x_dim).
            By default all inputs share the starts.
        generator: The source of that first draw.
    """

    def __init__(
        self,
        k: int,
        dim: int,
        *,
        region: Region | None = None,
        x_dim: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        super().__init__(k, dim, region=region)
        unit = StratifiedStarts(k, dim)(torch.empty(1), generator=generator)[0]
        self.points = nn.Parameter(self.region.starts_at(unit))
        self.weight = None
        if x_dim is not None:
            self.weight = nn.Parameter(torch.zeros(k, dim, check_count("x_dim", x_dim)))

    def fix_region(self, region: Region) -> None:
        """Also spread the points, which are still in the unit cube, over that region."""
        super().fix_region(region)
        self.points.data.copy_(self.region.starts_at(self.points.detach()))

    def forward(self, x: Tensor, *, generator: Generator | None = None) -> Tensor:
        """Return the starts, (B, K, D)."""
        points = self.points.to(x.dtype if x.is_floating_point() else None).expand(self._shape(x))
        if self.weight is not None:
            points = points + nn.functional.linear(x, self.weight.flatten(0, 1)).view_as(points)
        self.region.fix_if_trained(points)
        return self.region.place(points)
