"""The units of the outputs. Models learn in standard units, so that the user's do not matter."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from spenlib.checks import has_values

# Fewer targets than this say too little about their range.
_ENOUGH_TARGETS = 16
# The most targets that are read, and the share at each end that may be outliers.
_SAMPLE, _TAIL = 2**16, 0.005
# A model that misses its targets by this many units would need thousands of steps to arrive.
_FAR = 5.0
# Targets within this share of a unit are finer than the steps of training can resolve.
_FINE = 0.02


class Units(nn.Module):
    """A shift and a positive scale for each axis: ``y = shift + scale * standard``.

    Attributes:
        given: Whether a user or a saved state chose them, as opposed to a default.
    """

    parts: Tensor

    def __init__(self, shift: Any = 0.0, scale: Any = 1.0, *, given: bool = True) -> None:
        super().__init__()
        self.register_buffer("parts", torch.empty(0, dtype=torch.float32))
        self.assign(shift, scale)
        self.given = given

    def assign(self, shift: Any, scale: Any) -> None:
        """Replace the shift and the scale."""
        ends = (torch.as_tensor(end, dtype=torch.float64, device="cpu") for end in (shift, scale))
        exact = self.exact = torch.stack(torch.broadcast_tensors(*ends))
        self.numbers = exact.tolist()
        self.identity = bool((exact[0] == 0).all() and (exact[1] == 1).all())
        # Some devices have no float64, so each number is kept as a float32 and its remainder.
        self.parts = torch.stack([exact.float(), (exact - exact.float()).float()]).to(self.parts)

    def read(self, like: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the shift and the scale, typed like `like`, or else in float64 on the CPU."""
        if like is None or like.is_cpu:
            both = self.exact.to(dtype=None if like is None else like.dtype)
        else:
            both = self.parts.to(like).sum(0)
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

    def check_dim(self, dim: int) -> None:
        """Refuse outputs of a size that these units do not describe."""
        if (axes := self.exact[0].numel()) not in (1, dim):
            raise ValueError(f"the {type(self).__name__} has {axes} axes, but outputs have {dim}")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}shift" in state:  # As version 0.1 saved a region.
            self.assign(state.pop(f"{prefix}shift"), state.pop(f"{prefix}scale"))
            state[f"{prefix}parts"] = self.parts
        if f"{prefix}parts" in state:
            self.assign(*state[f"{prefix}parts"].cpu().double().sum(0))
            self.given = True
        super()._load_from_state_dict(state, prefix, *rest)


class Placed(nn.Module):
    """A module that works in the units of a `region`, which may be settled after it is made."""

    region: Any
    initial: Tensor

    def _witness(self) -> Tensor:
        """Return weights that any training changes."""
        return torch.empty(0)

    def _mark_untrained(self) -> None:
        self.register_buffer("initial", self._witness().detach().clone(), persistent=False)

    def is_free(self) -> bool:
        """Say whether the region may still change: nobody gave it, and nothing was learned."""
        if self.region.given or not has_values(self.initial):
            return False
        return not len(self.initial) or torch.equal(self.initial, self._witness())

    def adopt(self, region: Units) -> None:
        """Take a copy of `region`, if free to."""
        if self.is_free():
            held, self.region = self.region.parts, copy.deepcopy(region)
            self.region.parts = held
            self.region.assign(*region.exact)
            self.region.given = False

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Version 0.1 saved an energy with no region, and its weights in the user's units.
        weights = [prefix + name in state for name, _ in self.named_parameters()]
        if weights and all(weights) and f"{prefix}region.shift" not in state:
            state.setdefault(f"{prefix}region.parts", Units().parts)
        super()._load_from_state_dict(state, prefix, *rest)


def target_range(y: Any, dim: int) -> tuple[Tensor, Tensor] | None:
    """Return limits (D,) that hold all but a few of the targets (..., D), if there are enough."""
    if not isinstance(y, Tensor) or y.ndim < 2 or y.shape[-1] != dim or not has_values(y):
        return None
    rows = y.detach()[:: max(y.numel() // dim // _SAMPLE, 1)].reshape(-1, dim).cpu().double()
    if len(rows) < _ENOUGH_TARGETS:
        return None
    ordered, tail = rows.sort(0).values, int(_TAIL * len(rows))
    return ordered[tail], ordered[-1 - tail]


def check_reach(units: Units, predictions: Tensor, y: Tensor, advice: str) -> None:
    """Refuse targets (B, M, D) on so different a scale that training would not reach them."""
    scale = units.read(predictions)[1]
    misses = ((predictions.detach()[:, None] - y[:, :, None]) / scale).abs().amax(-1).amin(-1)
    miss, limits = float(misses.median()), target_range(y, y.shape[-1])
    extent = float(((limits[1] - limits[0]) / units.read()[1]).max()) if limits else 0
    if miss > _FAR or (not units.given and 0 < extent < min(_FINE, miss / _FAR)):
        raise ValueError(
            f"the targets run from {y.min():.6g} to {y.max():.6g}, but the model's predictions run "
            f"from {predictions.min():.6g} to {predictions.max():.6g}. {advice}"
        )
