"""Calling a user's forward model or constraint, whichever kind of array it was written for."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spenlib.descent.constraints import MET, Linearised, violations_of
from spenlib.energies.jacobians import times
from spenlib.energies.residual import ResidualEnergy
from spenlib.estimators.inverse.model import InverseModel

Function = Callable[..., Tensor]
# The steps of central differences, in standard deviations. The forward model's is the cube root of
# single precision, since a simulator that takes doubles may not deliver them. A violation has a
# kink at zero, which a step must not straddle before the constraint is met.
_FORWARD_STEP, _CONSTRAINT_STEP = 5e-3, MET / 10


def doubles(values: Any) -> Tensor:
    """Copy an array, a list or a tensor into a tensor of double precision."""
    values = values.numpy(force=True) if isinstance(values, Tensor) else values
    return torch.from_numpy(np.array(values, np.float64, order="C"))


def _call(function: Callable[..., Any], dtype: torch.dtype | None, *arguments: Tensor) -> Tensor:
    """Call a function on tensors of `dtype` or, if that is None, on arrays."""
    copies = map(torch.clone, arguments)  # The function may write to them.
    with np.errstate(all="ignore"):
        result = function(*(one.to(dtype) if dtype else one.detach().numpy() for one in copies))
    values = result if isinstance(result, Tensor) else torch.tensor(np.ascontiguousarray(result))
    values = values[..., None] if values.ndim < arguments[-1].ndim else values
    return values.double() if values.is_floating_point() else values


def _by_differences(call: Function, model: InverseModel, step: float, *arguments: Tensor) -> Tensor:
    """Call a function, and give it a gradient in its last argument by central differences."""
    at, y = functools.partial(call, *arguments[:-1]), arguments[-1]
    values = at(point := y.detach())
    # The caller refuses a result of the wrong shape or type.
    if not (y.requires_grad and values.is_floating_point() and values.shape[:-1] == y.shape[:-1]):
        return values
    # A simulator may fail beyond the bounds, so no step leaves them.
    (low, high), steps = model.bounds, step * model.y_axes.scale(point)
    below = (point - steps).maximum(low.minimum(point))
    above = (point + steps).minimum(high.maximum(point))
    axes = torch.eye(y.shape[-1], dtype=torch.bool)
    rises = [at(above.where(axis, point)) - at(below.where(axis, point)) for axis in axes]
    slopes = torch.stack(rises, -1) / (above - below)[..., None, :]
    return values + times(slopes.nan_to_num(0, 0, 0), y - point)


@torch.enable_grad()
def _has_gradient(call: Function, *sample: Tensor) -> bool:
    """Say whether autograd follows the last argument, as it does not through `round` or NumPy."""
    values = call(*sample[:-1], y := sample[-1].clone().requires_grad_())
    if not values.requires_grad:
        return False
    (slopes,) = torch.autograd.grad(values.square().nansum(), y, materialize_grads=True)
    # A violation is rightly flat wherever it is zero.
    return bool(slopes.any() or not values.any())


def _differentiable(
    name: str, function: Any, model: InverseModel, step: float, *sample: Tensor
) -> Function:
    """Return `function` as one of double-precision tensors, with a gradient in the last of them.

    Args:
        name: What to call it in an error.
        function: Takes tensors of double or of single precision, or else NumPy arrays.
        model: Knows the designs' axes and bounds.
        step: That of the differences, if the function has no gradient of its own.
        *sample: Arguments on which to find out which kind it takes.
    """
    if not callable(function):
        raise TypeError(f"{name} must be a function or a module, got {function!r}")
    failures = []
    for dtype in (torch.float64, torch.float32, None):
        own = function
        if isinstance(function, nn.Module):
            own = copy.deepcopy(function).to("cpu", dtype).eval().requires_grad_(False)
        try:
            exact = _has_gradient(call := functools.partial(_call, own, dtype), *sample)
            return call if exact else functools.partial(_by_differences, call, model, step)
        except Exception as error:  # Code for arrays may fail on a tensor in any way.
            failures.append(error)
    raise ValueError(
        f"{name} must take a batch, here designs of shape {tuple(sample[-1].shape)}, as tensors or "
        f"as NumPy arrays. It failed on tensors ({failures[0]!r}) and on arrays ({failures[-1]!r})."
    ) from failures[-1]


def read_forward(forward: Any, model: InverseModel) -> Function:
    """Return a user's forward model as a map from tensors (N, D) to (N, P), in the user's units."""
    function = _differentiable("forward", forward, model, _FORWARD_STEP, model.sample())
    # The residuals from zero are the outcomes, with their shape checked.
    zero = model.bounds.new_zeros(1, model.outcomes.shape[1])
    return lambda y: ResidualEnergy(function).residuals(zero, y[None])[0]


def read_constraint(
    constraint: Any, model: InverseModel, outcomes: Tensor
) -> Callable[[Tensor], Linearised]:
    """Return a function from the rows (M,) of standard designs (M, 1, D) to their constraint.

    The search asks only about those rows of the outcomes (N, P) that are still unsolved. But a
    constraint that holds data for each row fails on any other number, so it is always given all.
    """
    sample, place = model.sample(), model.y_axes.place

    def tried(x: Tensor) -> Function:
        y = sample.expand(len(x), -1, -1)
        function = _differentiable("constraint", constraint, model, _CONSTRAINT_STEP, x, y)
        violations_of(function, x, lambda y: y)(y)
        return function

    try:
        function = tried(outcomes[:1].expand(len(outcomes) + len(sample), -1))
        return lambda rows: violations_of(function, outcomes[rows], place)
    except ValueError:
        function = tried(outcomes)

    def with_every_row(rows: Tensor, y: Tensor) -> Tensor:
        slots = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
        table = sample[0].repeat(len(outcomes), int(slots.max()) + 1, 1)
        return function(outcomes, table.index_put((rows, slots), y[:, 0]))[rows, slots][:, None]

    return lambda rows: violations_of(with_every_row, rows, place)
