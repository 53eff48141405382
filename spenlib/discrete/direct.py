"""The direct-loss gradient estimator, for one structured prediction or the best of K."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn

from spenlib.checks import check_count, check_finite, check_number, check_tensor
from spenlib.discrete.noise import perturb
from spenlib.discrete.structure import Argmax, Structure, as_structure


class _Estimated(torch.autograd.Function):
    """A value whose derivatives for scores and sigma are given, up to a shared factor."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, sigma: Any, value: Tensor, slopes: Any) -> Tensor:
        ctx.slopes = slopes
        return value.to(scores.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor, for_scores, for_sigma = ctx.slopes
        scale = upstream.to(for_scores.dtype) * factor
        return for_scores * scale, None if for_sigma is None else for_sigma * scale, None, None


class _Solved(NamedTuple):
    """Perturbed scores and their maximisers, (2, S, B, N): without the loss, then with it."""

    scores: Tensor
    solutions: Tensor
    noise: Tensor | None
    losses: Tensor


def _check_epsilon(epsilon: float) -> float:
    if check_number("epsilon", epsilon) == 0:
        raise ValueError("epsilon must not be 0: the estimator divides by it")
    return float(epsilon)


def _solve_twice(
    scores: Tensor,
    costs: Tensor,
    structure: Structure | Argmax,
    sigma: float | Tensor,
    epsilon: float,
    samples: int,
    generator: Generator | None,
) -> _Solved:
    """Maximise the perturbed scores without and with the loss, under the same noise."""
    structure = as_structure(structure)
    structure.check(scores)
    check_tensor("costs", costs, floating=False)
    if costs.shape != scores.shape:
        raise ValueError(
            f"costs must have the shape of scores, {tuple(scores.shape)}, got {tuple(costs.shape)}"
        )
    _check_epsilon(epsilon)
    both, noise = perturb(scores, structure, sigma, samples, generator, out_sets=2)
    costs = costs.detach().to(both)
    check_finite("costs", costs)
    torch.add(both[0], costs, alpha=epsilon, out=both[1])
    flat = (*both.shape[:3], -1)
    solutions = structure.solve(both.flatten(0, 1)).reshape(flat)
    losses = torch.linalg.vecdot(solutions[0], costs.reshape(flat[2:]))
    return _Solved(both.view(flat), solutions, noise, losses)


def _attach(
    scores: Tensor, sigma: float | Tensor, value: Tensor, change: Tensor, noise: Any, factor: float
) -> Tensor:
    """Give `value` the gradients that follow from ``change = y(epsilon) - y*``, (S, B, N)."""
    for_sigma = None
    if isinstance(sigma, Tensor) and sigma.requires_grad:
        along_noise = torch.linalg.vecdot(change, noise.view_as(change))
        for_sigma = along_noise.sum_to_size(sigma.shape).to(sigma.device)
    for_scores = (change.sum(0) if len(change) > 1 else change[0]).view(scores.shape)
    loss: Tensor = _Estimated.apply(scores, sigma, value, (factor, for_scores, for_sigma))
    return loss


def _stuck(
    changed: Tensor, losses: Tensor, scores: Tensor, costs: Tensor, structure: Structure | Argmax
) -> bool:
    """Say whether no solution changed although one of `losses` (S, B) could be lower."""
    if changed.is_meta or changed.any() or (losses.max() <= 0 and costs.min() >= 0):
        return False
    costs = costs.detach().to(losses)
    best = as_structure(structure).solve((-costs).masked_fill(scores.isneginf(), -math.inf)[None])
    least = (best * costs).view(len(costs), -1).sum(1)
    return bool((losses - least > 1e-5 * least.abs()).any())


def _warn_stuck() -> None:
    warnings.warn(
        "no solution changed when the loss was added, so the gradient is zero. If this "
        "persists, raise |epsilon| or sigma, or let DirectLoss adapt epsilon.",
        stacklevel=3,
    )


def _direct_loss(
    scores: Tensor,
    costs: Tensor,
    structure: Structure | Argmax,
    sigma: float | Tensor,
    epsilon: float,
    samples: int,
    generator: Generator | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean loss, then whether each solution changed and its loss, both (S, B)."""
    solved = _solve_twice(scores, costs, structure, sigma, epsilon, samples, generator)
    change = solved.solutions[1].sub_(solved.solutions[0])
    factor = 1 / (epsilon * solved.losses.numel())
    loss = _attach(scores, sigma, solved.losses.mean(), change, solved.noise, factor)
    return loss, torch.linalg.vector_norm(change, dim=-1), solved.losses


def direct_loss(
    scores: Tensor,
    costs: Tensor,
    structure: Structure | Argmax,
    sigma: float | Tensor = 1.0,
    epsilon: float = -1.0,
    samples: int = 1,
    *,
    generator: Generator | None = None,
) -> Tensor:
    r"""Return the mean loss of perturbed predictions, with the direct-loss gradient.

    With standard Gumbel noise :math:`\gamma`, let :math:`y^*` maximise
    :math:`\langle \mu + \sigma\gamma, y \rangle` and let :math:`y(\epsilon)` maximise that plus
    :math:`\epsilon \langle c, y \rangle`. The backward pass gives
    :math:`(y(\epsilon) - y^*) / \epsilon` for :math:`\mu` and
    :math:`\langle \gamma, y(\epsilon) - y^* \rangle / \epsilon` for :math:`\sigma`, averaged
    over the batch and the samples (Cohen Indelman and Hazan, 2021). If the loss could be lower but
    changes no solution, the gradient is zero and a warning says so.

    Args:
        scores: :math:`\mu`, (B, ...). An entry of -inf is forbidden.
        costs: :math:`c`, shaped like `scores`. The loss of y is :math:`\langle c, y \rangle`.
        structure: A structure, or a function from scores (B, ...) to their 0/1 maximiser.
        sigma: The noise level: 0, a fixed number, or a (B,) tensor that may be learned.
        epsilon: Negative moves towards better structures, positive away from worse ones.
        samples: Noise draws for each batch item.
        generator: The source of the noise.
    """
    loss, changed, losses = _direct_loss(
        scores, costs, structure, sigma, epsilon, samples, generator
    )
    if loss.requires_grad and _stuck(changed, losses, scores, costs, structure):
        _warn_stuck()
    return loss


def oracle_direct_loss(
    scores: Tensor,
    costs: Tensor,
    structure: Structure | Argmax,
    sigma: float | Tensor = 1.0,
    epsilon: float = -1.0,
    samples: int = 1,
    *,
    relax: float = 0.0,
    generator: Generator | None = None,
) -> Tensor:
    r"""Return the mean Oracle-K loss of K perturbed score sets, with the direct-loss gradient.

    Adding :math:`\epsilon \min_k \ell(y_k)` to the sum of the K scores changes one prediction
    only: the one whose maximum drops least when the loss is added to it. That set alone gets the
    gradient of :func:`direct_loss`.

    Args:
        scores: K score sets for each input, (B, K, ...).
        costs: The costs that they share, (B, ...).
        structure: Any structure or argmax function. It sees a batch of B * K score sets.
        sigma: A number, or a tensor (B,) or (B, K) that may be learned.
        epsilon: Must be negative.
        samples: Noise draws for each score set.
        relax: The weight moved from the best set to the mean of all K, as in :func:`oracle_cost`.
        generator: The source of the noise.
    """
    check_tensor("scores", scores, "B, K, N, ...")
    check_tensor("costs", costs, floating=False)
    batch, k, *rest = scores.shape
    if costs.shape != (batch, *rest):
        raise ValueError(f"costs must have shape {(batch, *rest)}, got {tuple(costs.shape)}")
    if _check_epsilon(epsilon) > 0:
        raise ValueError(f"epsilon must be negative for the Oracle-K loss, got {epsilon}")
    check_number("relax", relax, 0, 1)
    if isinstance(sigma, Tensor) and sigma.ndim:
        if sigma.shape not in ((batch,), (batch, k)):
            raise ValueError(
                f"sigma must have shape ({batch},) or ({batch}, {k}), got {tuple(sigma.shape)}"
            )
        sigma = sigma.reshape(batch, -1).expand(batch, k).flatten()
    scores, costs = scores.flatten(0, 1), costs.repeat_interleave(k, 0)
    try:
        solved = _solve_twice(scores, costs, structure, sigma, epsilon, samples, generator)
    except ValueError as error:
        error.add_note(f"Item i above is score set i % {k} of input i // {k}.")
        raise
    maxima = torch.linalg.vecdot(solved.scores.nan_to_num_(neginf=0), solved.solutions)
    chosen = (maxima[0] - maxima[1]).view(-1, batch, k).argmin(-1, keepdim=True)
    losses = solved.losses.view(-1, batch, k)
    weights = torch.full_like(losses, relax / k).scatter_(-1, chosen, 1 - relax + relax / k)
    change = (solved.solutions[1] - solved.solutions[0]) * weights.view(len(weights), -1, 1)
    best = losses.amin(-1).repeat_interleave(k, 1)
    if scores.requires_grad and _stuck(change, best, scores, costs, structure):
        _warn_stuck()
    value = torch.lerp(losses.amin(-1).mean(), losses.mean(), relax)
    return _attach(scores, sigma, value, change, solved.noise, 1 / (epsilon * chosen.numel()))


class DirectLoss(nn.Module):
    """:func:`direct_loss` with a network for sigma and an epsilon that adapts.

    In training mode, when the loss could be lower but changes no solution in the batch, epsilon
    grows and the batch is tried again with new noise, a bounded number of times.

    Args:
        structure: A structure or an argmax function.
        sigma: A number, or a module such as :class:`NoiseScale` from inputs to (B,).
        epsilon: The initial epsilon.
        samples: Noise draws for each batch item.
        growth: The factor by which epsilon grows. At 1 it stays fixed.
        max_growth: The most that epsilon may grow in all, as a factor.
        retries: The most extra tries for one batch.

    Attributes:
        epsilon: The current epsilon, saved with the module's state.
        changed: The share of solutions that the loss changed in the latest call. At 0 the
            gradient was zero.
    """

    def __init__(
        self,
        structure: Structure | Argmax,
        sigma: float | nn.Module = 1.0,
        epsilon: float = -1.0,
        samples: int = 1,
        *,
        growth: float = 1.1,
        max_growth: float = 100.0,
        retries: int = 2,
    ) -> None:
        super().__init__()
        self.structure, self.samples = as_structure(structure), check_count("samples", samples)
        self.sigma = sigma if isinstance(sigma, nn.Module) else check_number("sigma", sigma, 0)
        self.epsilon = _check_epsilon(epsilon)
        self.limit = abs(epsilon) * check_number("max_growth", max_growth, 1)
        self.growth = check_number("growth", growth, 1)
        self.retries = check_count("retries", retries, 0)
        self.changed = math.nan

    def get_extra_state(self) -> float:
        """Put epsilon in the state dict."""
        return self.epsilon

    def set_extra_state(self, state: float) -> None:
        """Take epsilon from a state dict."""
        self.epsilon = state

    def forward(
        self,
        scores: Tensor,
        costs: Tensor,
        x: Tensor | None = None,
        *,
        generator: Generator | None = None,
    ) -> Tensor:
        """Return the loss. `x` is the input of the sigma network, if there is one."""
        sigma = self.sigma
        if isinstance(sigma, nn.Module):
            if x is None:
                raise ValueError("x is needed, because sigma is a network")
            sigma = sigma(x)
        for _ in range(self.retries + 1):
            loss, changed, losses = _direct_loss(
                scores, costs, self.structure, sigma, self.epsilon, self.samples, generator
            )
            self.changed = int(changed.count_nonzero()) / changed.numel()
            grown = math.copysign(min(abs(self.epsilon) * self.growth, self.limit), self.epsilon)
            may_grow = self.training and grown != self.epsilon
            if not (may_grow and _stuck(changed, losses, scores, costs, self.structure)):
                break
            self.epsilon = grown
        return loss
