"""The coordinates that an optimizer moves, in which one step size suits outputs of any scale."""

from typing import Any

import torch
from torch import Tensor, nn

from spenlib.continuous.domains import Box, Periodic, Region, Simplex
from spenlib.continuous.landscape import Landscape
from spenlib.randomness import seeded, uniform
from spenlib.units import Units

Domain = Box | Simplex | Periodic | None
# The slopes across a region for which the default step neither stalls nor overshoots. Any other
# is brought to that of a unit bowl over the unit square.
_USUAL_SLOPES, _BOWL_SLOPE = (0.02, 10.0), 0.4


class Coordinates(nn.Module):
    """Standard units of a region or, within a domain, logits scaled to that region.

    Attributes:
        units: Map the coordinates to outputs or, within a domain, to logits.
        gain: The factor by which the optimizer sees the energy multiplied.
    """

    gain: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.units, self.unmeasured, self.rescaled = Units(given=False), False, False
        self.register_buffer("gain", torch.ones(()))

    def follow(self, region: Region, domain: Domain, *, measure: bool) -> None:
        """Take the units of `region`. With `measure`, the first call will set the gain."""
        if self.units.given or isinstance(domain, Simplex):
            return
        shift, scale = region.read()
        if isinstance(domain, Box):
            middle = domain.standardise(region.from_unit(torch.full_like(shift, 0.5)))
            share = scale / domain.read()[1]
            # The sigmoid's slope is a quarter in the middle of the domain, and less elsewhere.
            slope = (middle * (1 - middle)).maximum(share / 4)
            shift, scale = torch.zeros_like(shift), (share / slope / 4).clamp(max=1)
        self.units.assign(shift, scale)
        self.unmeasured = measure and not region.identity

    def enter(self, y: Tensor, domain: Domain) -> Tensor:
        """Map starts to these coordinates."""
        if isinstance(domain, Box | Simplex):
            inside = domain.interior(y.detach(), self.units.read(y)[1] ** 2)
            # A learned start that drifts to the edge keeps its gradient, so that it can come back.
            y = domain.unconstrain(inside + (y - y.detach()))
        return self.units.standardise(y)

    def leave(self, u: Tensor, domain: Domain) -> Tensor:
        """Map these coordinates to outputs."""
        return self.units.place(u) if domain is None else domain.constrain(self.units.place(u))

    def resolution(self, like: Tensor) -> Tensor:
        """Return the least move that outputs of this dtype can show, given their offset."""
        shift, scale = self.units.read(like)
        return torch.finfo(like.dtype).eps * (1 + (shift / scale).abs().max())

    def pull_back(self, landscape: Landscape, domain: Domain, like: Tensor) -> Landscape:
        """Return `landscape` as a function of these coordinates."""
        if domain is not None:
            landscape = domain.pull_back(landscape, like)
        if self.units.identity and not self.rescaled:
            return landscape
        return landscape.after(*self.units.read(like), self.gain.to(like))

    @torch.no_grad()
    def measure(self, landscape: Landscape, region: Region, domain: Domain, like: Tensor) -> None:
        """Find the energy's own unit: it may be a pure number, a squared distance or another."""
        probes = self.enter(region.from_unit(uniform(like.shape, like, seeded(0))), domain)
        slopes = self.pull_back(landscape, domain, like).gradient(probes)
        slope = float(slopes.abs().amax(-1).nanmedian())
        if 0 < slope < _USUAL_SLOPES[0] or _USUAL_SLOPES[1] < slope < torch.inf:
            with torch.inference_mode(False):
                self.gain, self.rescaled = self.gain * (_BOWL_SLOPE / slope), True
        self.unmeasured = False

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}gain" in state:
            self.rescaled, self.unmeasured = bool(state[f"{prefix}gain"] != 1), False
        super()._load_from_state_dict(state, prefix, *rest)
