"""The region of a model's outputs. Models learn in its units, so that the user's do not matter.

Each part that works in those units holds a :class:`Region`. One that is given is *fixed* from the
start. The others wait, and are fixed when training begins. A fixed region never changes.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from spenlib.checks import check_finite, check_tensor, has_values, on_gradient, widen
from spenlib.oracle import Cost

# The share of targets at each end of an axis that a fitted region does not stretch for.
_TAIL = 0.01
# These two decide only when to warn. From 8 normal targets, a standard deviation is known to about
# a quarter of itself. Adam's usual step of 0.01 is too coarse for targets within that share.
_FEWEST_TARGETS, _FINEST = 8, 0.01
# Among more axes than this, nearly all of a box is far from every target. The draws then keep to
# so many principal axes, which is enough for 256 stratified starts.
# The book compares the two kinds of start at 32 and at 392 axes.
MANY_AXES, _PRINCIPAL = 16, 8
_ADVICE = "Build the model with a `region`, such as Box(low, high), that suits its predictions."


class Region(nn.Module):
    """A box or a Gaussian, with the units that it defines: ``y = shift + scale * standard``.

    In standard units the box is the unit cube, and the Gaussian is the standard normal.

    Attributes:
        exact: The shift and the scale, in double precision on the CPU.
        principal: For a box fitted to many axes, the directions along which starts are drawn,
            (8, D) in standard units. Otherwise None.
        identity: Whether the shift and the scale are 0 and 1, so that there is nothing to compute.
        fitted: Whether it has just been fitted to targets.
        by_user: Whether it was given to the part that holds them.
        packed: All of the state, as a buffer that follows the model to its device.
    """

    packed: Tensor
    principal: Tensor | None = None
    fitted = by_user = False

    def __init__(
        self, shift: Any = 0.0, scale: Any = 1.0, *, gaussian: bool = False, fixed: bool = False
    ) -> None:
        super().__init__()
        with torch.inference_mode(False):
            ends = (torch.as_tensor(e, dtype=torch.float64, device="cpu") for e in (shift, scale))
            self.exact = torch.stack(torch.broadcast_tensors(*ends))
            self.identity = bool((self.exact[0] == 0).all() and (self.exact[1] == 1).all())
            self.gaussian, self._fixed = gaussian, fixed
            self.register_buffer("packed", self._pack(fixed), persistent=False)

    @staticmethod
    def given(region: "Region | None", dim: int) -> "Region":
        """Return a checked copy of a user's `region` or, for None, a unit box that waits."""
        if not isinstance(region, Region | None):
            raise TypeError(f"region must be a Box or a Gaussian, got {region!r}")
        copy = Region().with_room_for(dim)
        if region is not None:
            region.check_dim(dim)
            copy.assign(region, fixed=region.fixed)
            copy.by_user = True
        return copy

    def with_room_for(self, dim: int) -> "Region":
        """Give a waiting region's buffer its final shape, which an average of the weights needs."""
        if not self.fixed:
            rows = 4 + _PRINCIPAL * (dim > MANY_AXES)
            self.packed = _padded(self.packed[:, :4, :1], rows).repeat(1, 1, dim)
        return self

    @staticmethod
    def around(points: Tensor) -> "Region":
        """Return the box within two standard deviations of the mean of points (..., D).

        The points are winsorised first. An axis that does not vary is as wide as the widest, and
        if none varies, the box has width 1.
        """
        rows = widen(points.detach().cpu() * 1.0).flatten(0, -2)
        tail = int(_TAIL * len(rows))
        rows = rows.clamp(*(rows.kthvalue(rank, 0).values for rank in (1 + tail, len(rows) - tail)))
        std, mean = (part.double() for part in torch.std_mean(rows, 0, correction=0))
        width = 4 * std * (std > torch.finfo(rows.dtype).eps * mean.abs())
        width = width.where(width > 0, width.max() or 1.0)
        region = Region(mean - width / 2, width)
        if rows.shape[1] > MANY_AXES and std.any():
            region.principal = 4 * _principal_axes(rows) / width
        return region

    @staticmethod
    def fit(y: Tensor | None, dim: int | None) -> "Region":
        """Return the box around the first targets (B, ..., D) or, with none, the unit box."""
        if y is None:
            return Region()
        check_tensor("y", y, floating=False)
        if y.ndim not in (2, 3) or dim not in (None, y.shape[-1]) or not y.numel():
            size = dim or "D"
            raise ValueError(f"y must have shape (B, {size}) or (B, M, {size}), got {(*y.shape,)}")
        if y.is_meta:
            return Region()
        check_finite("y", y)
        if len(rows := y.flatten(0, -2)) < _FEWEST_TARGETS or (rows == rows[0]).all():
            _warn(f"the first {len(rows)} target(s) are too few or too alike to fit a region to")
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            _warn("each process fits a region to its own targets")
        region = Region.around(y)
        region.fitted = True
        return region

    @property
    def fixed(self) -> bool:
        """Whether the region is settled for good."""
        # A copy of a model, such as an AveragedModel, is sent the buffers of the one that trains.
        # To read one would make a GPU wait, so there it must first have been written to.
        if self._fixed or not has_values(packed := self.packed):
            return self._fixed
        if (packed.is_cpu or packed._version) and packed[0, 2, 0]:
            self.set_extra_state(packed)
        return self._fixed

    def fix(self, other: "Region") -> None:
        """Become `other` for good, unless this region is fixed already."""
        if not self.fixed:
            self.assign(other, fixed=True)

    def fix_if_trained(self, *weights: Tensor) -> None:
        """Stay as it is for good if a gradient reaches these tensors, as in a user's own loop."""
        for weight in () if self.fixed else weights:
            on_gradient(weight, lambda: self.fix(self))

    def assign(self, other: "Region", *, fixed: bool) -> None:
        """Become the same region as `other`."""
        self.exact, self.identity, self.gaussian = other.exact, other.identity, other.gaussian
        self._fixed, self.fitted, self.principal = fixed, other.fitted, other.principal
        with torch.inference_mode(False):
            state = self._pack(fixed).to(self.packed)
            state = _padded(state, self.packed.shape[1])
            self.packed = torch.broadcast_tensors(state, self.packed[:, :1])[0].contiguous()

    def read(self, like: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the shift and the scale, typed like `like`, or else in float64 on the CPU."""
        if like is None or like.is_cpu:
            both = self.exact.to(dtype=None if like is None else like.dtype)
        else:
            both = self.packed[:, :2, : self.exact[0].numel()].to(like).sum(0)
        return both[0], both[1]

    def place(self, standard: Tensor) -> Tensor:
        """Map standard units to the user's."""
        if self.identity:
            return standard
        shift, scale = self.read(standard)
        return torch.addcmul(shift, scale, standard)

    def standardise(self, y: Tensor) -> Tensor:
        """Map the user's units to standard ones."""
        if self.identity:
            return y
        shift, scale = self.read(y)
        return (y - shift) / scale

    def spread(self, unit: Tensor) -> Tensor:
        """Turn uniform points of the unit cube into draws from the region, in standard units."""
        if not self.gaussian:
            return unit
        margin = torch.finfo(unit.dtype).eps
        return 2**0.5 * torch.erfinv(2 * unit.clamp(margin, 1 - margin) - 1)

    def starts_at(self, unit: Tensor) -> Tensor:
        """Like :meth:`spread`, but with any principal axes in place of the cube's first ones."""
        if self.principal is None:
            return self.spread(unit)
        axes = self.packed[0, 4:].to(unit)
        return 0.5 + (unit[..., : len(axes)] - 0.5) @ axes

    def from_unit(self, unit: Tensor) -> Tensor:
        """Turn uniform points of the unit cube into starts, in the user's units."""
        return self.place(self.starts_at(unit))

    def corners(self) -> Tensor:
        """Return the region's least and greatest point, (2, D or 1), on the CPU."""
        return self.place(self.spread(torch.arange(2, dtype=torch.float64, device="cpu")[:, None]))

    def check_dim(self, dim: int) -> None:
        """Refuse outputs of a size that this region does not describe."""
        if (axes := self.exact[0].numel()) not in (1, dim):
            raise ValueError(f"the {type(self).__name__} has {axes} axes, but outputs have {dim}")

    @torch.no_grad()
    def check_targets(self, y: Tensor, cost: Cost) -> None:
        """Warn if training in this region is unlikely to reach targets (B, M, D)."""
        y = widen(y)
        if cost(y, y).abs().mean() > _FINEST * cost(y.roll(1, 0), y).abs().mean():
            if self.fitted:
                _warn("the region is fitted to the targets, but the cost is not zero at them")
            return
        rows, (low, high) = y.flatten(0, -2).cpu().double(), self.corners()
        lower, median, upper = (rows.kthvalue(len(rows) * n // 4 + 1, 0).values for n in (1, 2, 3))
        far = ((median - median.clamp(low, high)).abs() / (high - low)).max() > 1
        if far or 0 < ((upper - lower) / self.read()[1]).max() < _FINEST:
            _warn(
                f"the middle half of the targets lies in {lower.min():.6g} to {upper.max():.6g}, "
                f"which is {'far from' if far else 'a tiny part of'} the model's region, "
                f"{low.min():.6g} to {high.max():.6g}"
            )

    def get_extra_state(self) -> Tensor:
        """Put the shift, the scale, both flags and any principal axes in the state dict."""
        return self._pack(self.fixed)

    def _pack(self, fixed: bool) -> Tensor:
        """Return each number as a float32 and its remainder, since some devices have no float64."""
        flags = [torch.full_like(self.exact[0], flag) for flag in (fixed, self.gaussian)]
        numbers = torch.stack([*self.exact, *flags]).view(4, -1)
        numbers = numbers if self.principal is None else torch.cat([numbers, self.principal])
        return torch.stack([numbers.float(), (numbers - numbers.float()).float()])

    def set_extra_state(self, state: Tensor) -> None:
        """Take them from a state dict."""
        (shift, scale, fixed, gaussian), principal = state.cpu().double().sum(0).tensor_split([4])
        region = Region(shift, scale, gaussian=bool(gaussian.all()))
        region.principal = principal if principal.any() else None
        self.assign(region, fixed=bool(fixed.all()))


def _padded(table: Tensor, rows: int) -> Tensor:
    """Add rows of zeros to (..., R, D) until it has at least so many."""
    return nn.functional.pad(table, (0, 0, 0, max(0, rows - table.shape[-2])))


def _principal_axes(rows: Tensor) -> Tensor:
    """Return the leading axes of points (N, D), each as long as its standard deviation."""
    from sklearn.decomposition import PCA  # It is slow to import, and seldom needed.

    centred = (rows - rows.mean(0)).numpy()
    pca = PCA(min(_PRINCIPAL, len(rows)), random_state=0).fit(centred)
    axes = pca.components_ * pca.explained_variance_[:, None] ** 0.5
    return _padded(torch.from_numpy(axes).double(), _PRINCIPAL)


def _warn(problem: str) -> None:
    warnings.warn(f"{problem}. {_ADVICE}", stacklevel=4)
