"""What an optimizer moves when there is a domain, a constraint or an energy of the user's own."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spenlib.descent.constraints import Constraint, Projection, joined, violations_of
from spenlib.descent.gauss_newton import GaussNewton
from spenlib.descent.optimizers import LineSearch, MirrorDescent
from spenlib.descent.walls import Walls
from spenlib.energies.autodiff import landscape_of, track_statistics
from spenlib.energies.domains import Box, Domain, Periodic, Simplex
from spenlib.energies.jacobians import outside_inference
from spenlib.energies.landscape import Landscape
from spenlib.energies.regions import Region
from spenlib.training.batches import map_tensors

Units = tuple[Tensor, Tensor] | None
# The default steps suit a unit bowl over the unit square, whose typical slope is this.
_BOWL_SLOPE = 0.4
# An energy's slope is measured at so many points of the region.
_PROBES = 16


class Coordinates(NamedTuple):
    """Coordinates u, where ``shift + scale * u`` is an output or, in a box or simplex, its logits.

    Attributes:
        domain: What holds the outputs, if anything does.
        units: The shift and the scale, or None if they are 0 and 1.
        extent: The length in u of the region or, where there is none, of the starts.
        mirror: Whether slopes are taken with respect to the outputs, and not to their logits.
    """

    domain: Domain | Walls | None
    units: Units = None
    extent: Tensor | float = 1.0
    mirror: bool = False

    def read(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the shift and the scale."""
        return self.units or (like.new_zeros(()), like.new_ones(()))

    def place(self, u: Tensor) -> Tensor:
        """Map these coordinates to outputs."""
        u = u if self.units is None else torch.addcmul(*self.units, u)
        return u if self.domain is None else self.domain.constrain(u)

    def standardise(self, y: Tensor) -> Tensor:
        """Map starts to these coordinates."""
        if isinstance(self.domain, Box | Simplex):
            inside = self.domain.interior(y.detach(), self.read(y)[1] ** 2)
            # A learned start that drifts to the edge keeps its gradient, so that it can come back.
            y = self.domain.unconstrain(inside + (y - y.detach()))
        return y if self.units is None else (y - self.units[0]) / self.units[1]

    def pull_back(self, landscape: Landscape, like: Tensor) -> Landscape:
        """Return `landscape` as a function of these coordinates."""
        if self.mirror and isinstance(self.domain, Box | Simplex):
            box, constrain = self.domain.box, self.domain.constrain
            inner = landscape if box.identity else landscape.after(*box.read(like))
            landscape = inner.at(lambda logits: box.standardise(constrain(logits)))
        elif self.domain is not None:
            landscape = self.domain.pull_back(landscape, like)
        return landscape if self.units is None else landscape.after(*self.units)

    def projection(self, constraint: Constraint | None, x: Any, u: Tensor) -> Projection | None:
        """Return the projection onto a user's constraint and any walls, for starts u."""
        parts = []
        if isinstance(self.domain, Walls):
            unscale = map_tensors(outside_inference, self._replace(domain=None)).place
            parts.append(violations_of(self.domain.violations, None, unscale))
        if constraint is not None:
            x, usable = map_tensors(outside_inference, (x, self))
            parts.append(violations_of(constraint, x, usable.place))
        if not parts:
            return None
        period = None
        if isinstance(self.domain, Periodic):
            period = torch.atleast_2d(self.domain.box.read(u)[1] / self.read(u)[1])[..., None, :]
        return Projection(functools.reduce(joined, parts), period, self.extent)

    def finish(self, projection: Projection, constraint: Constraint, x: Any, u: Tensor) -> Tensor:
        """Project points to full precision, and warn of any that still break the constraint."""
        judged = u = projection.finish(u)
        shift, scale = self.read(u)
        if isinstance(self.domain, Box | Simplex):
            # In logits, the domain's edge is never near, so the outputs themselves are judged.
            box = self.domain.box
            judged, (shift, scale) = box.standardise(self.place(u)), box.read(u)
            x = map_tensors(outside_inference, x)
            projection = Projection(violations_of(constraint, x, box.place))
        rounding = 4 * torch.finfo(u.dtype).eps * (judged + shift / scale).abs().amax(-1)
        projection.warn_if_unmet(judged, rounding)
        return u


def coordinates_for(model: Any, x: Tensor, start: Tensor) -> tuple[Coordinates, Landscape]:
    """Return the coordinates in which a SPEN descends for encoded x, and the landscape over y."""
    energy, optimizer, domain = model.energy, model.optimizer, model.domain
    if model.training and torch.is_grad_enabled():
        track_statistics(energy, x, start)
    region = model.region
    landscape = _landscape(model, region, x, start)
    if isinstance(optimizer, GaussNewton) and isinstance(domain, Box | Simplex):
        domain = Walls(domain)
    units = _units(region, domain, start) if region else None
    standard = Coordinates(domain, units, mirror=isinstance(optimizer, MirrorDescent))
    coordinates = standard._replace(units=_step_units(model, standard, landscape, start))
    if model.domain is None and region is None:
        size = start.detach().abs().amax((1, 2), keepdim=True)
        extent = size.where(size > 0, 1) / coordinates.read(start)[1]
    else:
        extent = standard.read(start)[1] / coordinates.read(start)[1]
    return coordinates._replace(extent=torch.atleast_1d(extent).amin(-1, keepdim=True)), landscape


def _step_units(model: Any, standard: Coordinates, landscape: Landscape, like: Tensor) -> Units:
    """Return the units in which the optimizer's step sizes are meant."""
    optimizer, weight = model.optimizer, getattr(model.energy, "built_in_weight", 0)
    if isinstance(kept := getattr(optimizer, "units", None), Region) and kept.fixed:
        return None if kept.identity else kept.read(like)
    if not getattr(optimizer, "default_step", False):
        # A step size that is given for a user's own energy is in the user's own units.
        return standard.units if weight else None
    region = model.region or getattr(model.starts, "region", None)
    # The default step suits a built-in energy of weight 1. A Gauss-Newton step suits any.
    if weight == 1 or isinstance(optimizer, GaussNewton) or not isinstance(region, Region):
        return standard.units
    shift, scale = standard.read(like)
    if weight:
        return shift, scale / weight**0.5
    steepness = _steepness(standard, region, landscape, like)
    learns = model.has_begun and torch.is_grad_enabled() and not isinstance(optimizer, LineSearch)
    if not learns or like.is_meta:
        return shift, scale / steepness.sqrt()
    # The step sizes are learned in these units, so the optimizer keeps them.
    optimizer.units.fix(Region(shift.cpu(), (scale / steepness.median().sqrt()).cpu()))
    return optimizer.units.read(like)


def _landscape(model: Any, region: Region | None, x: Tensor, start: Tensor) -> Landscape:
    """Return the energy's landscape, as it will be once every part has the model's region."""
    waiting = [one for one in model.energy_regions() if not one.fixed]
    if region is None or region.identity or not waiting:
        return landscape_of(model.energy, x, start)

    @contextlib.contextmanager
    def lent() -> Iterator[None]:
        try:
            for one in waiting:
                one.fix(region)
            yield
        finally:
            for one in waiting:
                one.assign(Region(), fixed=False)

    inner = lent()(landscape_of)(model.energy, x, start)
    return Landscape(lent()(inner.energy), lent()(inner.gradient), lent()(inner.expand))


def _units(region: Region, domain: Any, like: Tensor) -> Units:
    """Return the region's units or, in a box, the scale of logits that moves y as they would."""
    if not isinstance(domain, Box):
        return None if region.identity or isinstance(domain, Simplex) else region.read(like)
    if region.identity and domain.identity:
        return None
    middle = domain.standardise(region.place(region.spread(like.new_full((), 0.5))))
    share = region.read(like)[1] / domain.read(like)[1]
    # The sigmoid's slope is a quarter in the middle of the domain, and less elsewhere.
    slope = (middle * (1 - middle)).maximum(share / 4)
    return like.new_zeros(()), (share / slope / 4).clamp(max=1)


@torch.no_grad()
def _steepness(
    coordinates: Coordinates, region: Region, landscape: Landscape, like: Tensor
) -> Tensor:
    """Return each input's median slope across the region, over that of a unit bowl, (B, 1, 1)."""
    batch, _, dim = like.shape
    # A Kronecker sequence fills the unit cube evenly, with no random numbers.
    points, axes = (torch.arange(n, device=like.device).float() + 1 for n in (_PROBES, dim))
    unit = (points[:, None] * 2 ** (axes / (dim + 1)) % 1).to(like).expand(batch, -1, -1)
    probes = coordinates.standardise(region.from_unit(unit)).contiguous()
    slopes = coordinates.pull_back(landscape, like).gradient(probes).abs().amax(-1, keepdim=True)
    median = slopes.nanmedian(1, keepdim=True).values
    return (median / _BOWL_SLOPE).where((median > 0) & median.isfinite(), 1)
