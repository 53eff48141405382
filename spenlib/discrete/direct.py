"""The direct losses as users call them: checks and noise, then the estimator."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from spenlib.checks import check_count, check_finite, check_number, check_tensor
from spenlib.discrete.estimator import Problem, Result, mean_loss, oracle_loss, regrets
from spenlib.discrete.noise import perturb
from spenlib.discrete.structure import Argmax, Structure, as_structure, read_scores


def _check_epsilon(epsilon: float) -> float:
    if check_number("epsilon", epsilon) == 0:
        raise ValueError("epsilon must not be 0: the estimator divides by it")
    return float(epsilon)


def _pose(
    scores: Tensor,
    costs: Tensor,
    structure: Structure | Argmax,
    sigma: float | Tensor,
    samples: int,
    generator: Generator | None,
) -> Problem:
    """Check the arguments and draw the noise."""
    structure = as_structure(structure)
    structure.check(scores)
    check_tensor("costs", costs, floating=False)
    if costs.shape != scores.shape:
        raise ValueError(
            f"costs must have the shape of scores, {tuple(scores.shape)}, got {tuple(costs.shape)}"
        )
    plain, masks = read_scores(scores.detach())
    costs = costs.detach().to(plain)
    check_finite("costs", costs)
    sigma = sigma.to(plain) if isinstance(sigma, Tensor) else sigma
    perturbed, noise = perturb(plain, structure, sigma, samples, generator, copies=5)
    return Problem(scores, sigma, structure, plain, masks, perturbed, noise, costs)


def _stuck(problem: Problem, result: Result, k: int = 1) -> bool:
    """Say whether no solution changed, though some input has one cheaper than the best of its k."""
    if result.found.is_meta or not torch.equal(result.found, result.moved):
        return False
    regret, _ = regrets(problem, result.found)
    return bool(regret.unflatten(1, (-1, k)).amin(-1).any())


def _warn_stuck() -> None:
    warnings.warn(
        "no solution changed when the loss was added, so the gradient is zero. If this "
        "persists, raise |epsilon| or sigma, or leave epsilon out.",
        stacklevel=3,
    )


def direct_loss(
    scores: Tensor,
    costs: Tensor,
    structure: Structure | Argmax,
    sigma: float | Tensor = 1.0,
    epsilon: float | None = None,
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
    over the batch and the samples (Cohen Indelman and Hazan, 2021).

    By default each batch gets its own :math:`\epsilon`, from one more solve, for the cheapest
    solutions. It is about minus the lead of :math:`y^*` over them in score, divided by its excess
    in loss. Then some solution changes whenever the loss could be lower, on scores of any size,
    and scaling the costs scales the loss and its gradient and changes nothing else.

    Args:
        scores: :math:`\mu`, (B, ...). An entry of -inf is forbidden, and one with a mask such as
            -1e9 is avoided.
        costs: :math:`c`, shaped like `scores`. The loss of y is :math:`\langle c, y \rangle`.
        structure: A structure, or a function from scores (B, ...) to their 0/1 maximiser.
        sigma: The noise level: 0, a fixed number, or a (B,) tensor that may be learned.
        epsilon: A fixed value, in scores per unit of cost. Negative moves towards better
            structures, positive away from worse ones. If it changes no solution although the
            loss could be lower, the gradient is zero and a warning says so.
        samples: Noise draws for each batch item.
        generator: The source of the noise.
    """
    epsilon = None if epsilon is None else _check_epsilon(epsilon)
    problem = _pose(scores, costs, structure, sigma, samples, generator)
    result = mean_loss(problem, epsilon)
    if epsilon is not None and result.loss.requires_grad and _stuck(problem, result):
        _warn_stuck()
    return result.loss


def oracle_direct_loss(
    scores: Tensor,
    costs: Tensor,
    structure: Structure | Argmax,
    sigma: float | Tensor = 1.0,
    epsilon: float | None = None,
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
        epsilon: A negative number. By default it is chosen as in :func:`direct_loss`.
        samples: Noise draws for each score set.
        relax: The weight moved from the best set to the mean of all K, as in :func:`oracle_cost`.
        generator: The source of the noise.
    """
    check_tensor("scores", scores, "B, K, N, ...")
    check_tensor("costs", costs, floating=False)
    batch, k, *rest = scores.shape
    if costs.shape != (batch, *rest):
        raise ValueError(f"costs must have shape {(batch, *rest)}, got {tuple(costs.shape)}")
    if epsilon is not None and (epsilon := _check_epsilon(epsilon)) > 0:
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
        problem = _pose(scores, costs, structure, sigma, samples, generator)
        result = oracle_loss(problem, epsilon, k, relax)
    except ValueError as error:
        error.add_note(f"Item i above is score set i % {k} of input i // {k}.")
        raise
    if epsilon is not None and result.loss.requires_grad and _stuck(problem, result, k):
        _warn_stuck()
    return result.loss


class DirectLoss(nn.Module):
    """:func:`direct_loss` with a network for sigma and an epsilon that adapts.

    By default epsilon is chosen for each batch, as in :func:`direct_loss`. One that is given can
    only grow: in training mode, when the loss could be lower but changes no solution in the batch,
    it grows and the batch is tried again with new noise, a bounded number of times.

    Args:
        structure: A structure or an argmax function.
        sigma: A number, or a module such as :class:`NoiseScale` from inputs to (B,).
        epsilon: The initial epsilon, in scores per unit of cost.
        samples: Noise draws for each batch item.
        growth: The factor by which a given epsilon grows. At 1 it stays fixed.
        max_growth: The most that it may grow in all, as a factor.
        retries: The most extra tries for one batch.
    """

    def __init__(
        self,
        structure: Structure | Argmax,
        sigma: float | nn.Module = 1.0,
        epsilon: float | None = None,
        samples: int = 1,
        *,
        growth: float = 1.1,
        max_growth: float = 100.0,
        retries: int = 2,
    ) -> None:
        super().__init__()
        accepted = as_structure(structure)
        self.structure = structure if isinstance(structure, Structure) else accepted
        self.sigma = sigma if isinstance(sigma, nn.Module) else check_number("sigma", sigma, 0)
        self.samples = check_count("samples", samples)
        self._given = epsilon is not None
        self._epsilon = -1.0 if epsilon is None else _check_epsilon(epsilon)
        self.limit = abs(self._epsilon) * check_number("max_growth", max_growth, 1)
        self.growth = check_number("growth", growth, 1)
        self.retries = check_count("retries", retries, 0)
        self._latest: list[Tensor] = []

    @property
    def changed(self) -> float:
        """The share of solutions that changed in the latest call. At 0 the gradient was zero."""
        if not self._latest:
            return math.nan
        found, moved = self._latest
        differ = (found != moved).reshape(*found.shape[:2], -1).any(-1)
        return int(differ.sum()) / differ.numel()

    @property
    def epsilon(self) -> float:
        """The latest epsilon, saved with the module's state. Setting it counts as giving it."""
        return self._epsilon

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._epsilon, self._given = _check_epsilon(value), True

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A module pickled by version 0.1 has epsilon as a plain attribute.
        if "epsilon" in state:
            state |= {"_epsilon": state.pop("epsilon"), "_given": True, "_latest": []}
        super().__setstate__(state)

    def get_extra_state(self) -> Tensor:
        """Put the bits of epsilon in the state dict: files need a tensor, and MPS has no double."""
        return torch.tensor(np.float64(self._epsilon).view(np.int64))

    def set_extra_state(self, state: Tensor | float) -> None:
        """Take epsilon from a state dict. Those of version 0.1 hold it as a number."""
        bits = isinstance(state, Tensor) and not state.is_floating_point()
        self._epsilon = float(np.int64(int(state)).view(np.float64) if bits else state)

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
            problem = _pose(scores, costs, self.structure, sigma, self.samples, generator)
            result = mean_loss(problem, self._epsilon if self._given else None)
            if not self._given:
                # A batch with no regret chooses no epsilon.
                self._epsilon = float(result.epsilon) or self._epsilon
                break
            size = abs(self._epsilon)
            may_grow = self.training and self.growth > 1 and size < self.limit
            if not (may_grow and _stuck(problem, result)):
                break
            self._epsilon = math.copysign(min(size * self.growth, self.limit), self._epsilon)
        self._latest[:] = result.found, result.moved
        return result.loss
