"""An energy with its input held fixed. The only place that chooses how to differentiate one."""

import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from spenlib.checks import autocasting, check_tensor

Energy = Callable[[Tensor, Tensor], Tensor]
"""Maps x (B, ...) and y (B, K, D) to energies (B, K). Lower is better."""


class Landscape(NamedTuple):
    """The energy of a batch of inputs, as a function of y (B, K, D) alone.

    Attributes:
        energy: Maps y to (B, K).
        gradient: Maps y to the energy's gradient, (B, K, D).
    """

    energy: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor], Tensor]

    def after(self, shift: Tensor, scale: Tensor) -> "Landscape":
        """Return ``energy(shift + scale * u)`` as a landscape over u."""
        return Landscape(
            lambda u: self.energy(shift + scale * u),
            lambda u: scale * self.gradient(shift + scale * u),
        )


class ClosedFormEnergy(nn.Module):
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


def has_closed_form(energy: Energy) -> TypeGuard[ClosedFormEnergy]:
    """Say whether calling `energy` is the same as using its closed form."""
    # PyTorch has no public way to ask for hooks, and to skip one would give a wrong energy.
    return (
        isinstance(energy, ClosedFormEnergy)
        and type(energy).forward is ClosedFormEnergy.forward
        and not (energy._forward_hooks or energy._forward_pre_hooks)
    )


def landscape_of(energy: Energy, x: Tensor, y: Tensor) -> Landscape:
    """Check that x and y suit any energy, and fix its input.

    The gradient works in every grad mode, and keeps a graph only where grad is enabled.
    """
    if has_closed_form(energy):
        check_pair(x, y, energy.y_dim)
        return energy.condition(x)
    check_pair(x, y)
    if torch.compiler.is_dynamo_compiling():
        value = _evaluator(energy, x)
        return Landscape(value, torch.func.grad(lambda y: value(y).sum()))
    if x.is_inference():
        with torch.inference_mode(False):
            x = x.clone()
    value = _evaluator(energy, x)

    def gradient(y: Tensor) -> Tensor:
        keep_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            if not (keep_graph and y.requires_grad):
                y = y.detach().clone().requires_grad_()
            total, slope = value(y).sum(), None
            if total.requires_grad:
                (slope,) = torch.autograd.grad(total, y, create_graph=keep_graph, allow_unused=True)
        if slope is None:
            raise ValueError("the energy has no gradient in y: it detaches y or does not use it")
        return slope

    if torch.compiler.is_exporting():
        # Export loses track of the tensors that autograd saves, but can follow a traced copy.
        from torch.fx.experimental.proxy_tensor import make_fx

        return Landscape(value, lambda y: make_fx(gradient)(y)(y))
    return Landscape(value, gradient)


def _norms(energy: Energy) -> list[nn.Module]:
    """Return the layers of batch normalisation that are in training mode."""
    modules = energy.modules() if isinstance(energy, nn.Module) else []
    return [one for one in modules if getattr(one, "track_running_stats", 0) and one.training]


def track_statistics(energy: Energy, x: Tensor, y: Tensor) -> None:
    """Let any batch normalisation in the energy update its running statistics, once, on `y`."""
    if not has_closed_form(energy) and _norms(energy):
        with torch.no_grad():
            energy(x, y)


def _evaluator(energy: Energy, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a user's energy as a function of y.

    Batch normalisation keeps its running statistics. Those of the batch would make one output's
    energy depend on the others, and on the step of the descent, which eval mode cannot repeat.
    """
    norms = _norms(energy)

    def value(y: Tensor) -> Tensor:
        try:
            for norm in norms:
                norm.eval()
            energies = energy(x, y)
        finally:
            for norm in norms:
                norm.train()
        if not isinstance(energies, Tensor) or energies.shape != y.shape[:2]:
            came = tuple(energies.shape) if isinstance(energies, Tensor) else type(energies)
            raise ValueError(
                f"the energy must return shape (B, K) = {tuple(y.shape[:2])} for y of shape "
                f"{tuple(y.shape)}, got {came}"
            )
        return energies.to(torch.promote_types(energies.dtype, y.dtype))

    return value


def check_curvature(landscape: Landscape, y: Tensor) -> None:
    """Say what is wrong if the energy cannot be trained through its own gradient near `y`."""
    y = y.detach().requires_grad_()
    slope = landscape.gradient(y)
    advice = "Write it from simple, smooth operations; for a distance, subtract, square and sum."
    curvature = torch.zeros_like(y)
    try:
        if slope.requires_grad:
            (curvature,) = torch.autograd.grad(
                slope, y, slope.detach(), retain_graph=True, materialize_grads=True
            )
    except NotImplementedError as error:
        raise ValueError(
            f"end-to-end training needs the energy's second derivative in y, but {error} {advice}"
        ) from None
    if not curvature.isfinite().all():
        raise ValueError(f"the energy's second derivative in y is not finite at a start. {advice}")
    # A slope that changes from place to place has curvature, whether or not autograd finds any.
    elsewhere = (landscape.gradient(y.detach() + shift) for shift in (-1, 1))
    if slope.any() and not curvature.any() and any((slope != other).any() for other in elsewhere):
        warnings.warn(
            "autograd finds no second derivative in y: the energy is piecewise linear, as with "
            "ReLU or abs, or has a backward pass that cannot be differentiated. End-to-end "
            "training cannot shape it fully. Use smooth operations such as softplus.",
            stacklevel=2,
        )
