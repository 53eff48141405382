"""The direct losses as users call them: checks and noise, then the estimator."""

import math
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Generator, Tensor, nn

from spenlib.checks import (
    check_count,
    check_finite,
    check_number,
    check_tensor,
    has_values,
    is_tracing,
    widen,
)
from spenlib.direct.estimator import (
    Problem,
    Result,
    mean_loss,
    oracle_loss,
    regrets,
    with_candidates,
)
from spenlib.direct.losses import AnyLoss, F1Loss, Loss
from spenlib.direct.noise import perturb
from spenlib.structures.masks import check_scores, read_scores
from spenlib.structures.structure import Argmax, Structure, as_structure


def _check_epsilon(epsilon: float, *, oracle: bool = False) -> float:
    if check_number("epsilon", epsilon) == 0:
        raise ValueError("epsilon must not be 0: the estimator divides by it")
    if oracle and epsilon > 0:
        raise ValueError(f"epsilon must be negative for the Oracle-K loss, got {epsilon}")
    return float(epsilon)


def _read_costs(
    costs: Tensor | Loss, like: Tensor, whose: str, epsilon: float | None
) -> Tensor | Loss:
    """Check costs against one set of scores (B, ...)."""
    if isinstance(costs, Tensor | F1Loss):
        name, given = ("costs", costs) if isinstance(costs, Tensor) else ("truth", costs.truth)
        if given.shape != like.shape:
            sets = whose == "scores" and given.shape == like.shape[:1] + like.shape[2:]
            raise ValueError(
                f"{name} must have the shape of {whose}, {tuple(like.shape)}, got "
                f"{tuple(given.shape)}{'. For K score sets, use oracle_direct_loss' * sets}"
            )
    elif isinstance(costs, type) or not isinstance(costs, Loss):
        raise TypeError(
            "costs must be a torch.Tensor, or a loss object that can be called and has an argmax "
            f"method, such as F1Loss(truth) or AnyLoss(function), got {type(costs).__name__}"
        )
    if not isinstance(costs, Tensor):
        return costs
    costs = costs.detach().to(like)
    largest = max(abs(end.item()) for end in costs.aminmax()) if has_values(costs) else 0.0
    if not largest * abs(epsilon or 1) <= torch.finfo(costs.dtype).max:
        check_finite("costs", costs)
        raise ValueError(
            f"epsilon times the costs must fit in {costs.dtype}, got {epsilon:g} and {largest:g}"
        )
    return costs


def _pose(
    scores: Tensor,
    costs: Tensor | Loss,
    structure: Structure | Argmax,
    sigma: float | Tensor,
    epsilon: float | None,
    samples: int,
    generator: Generator | None,
    *,
    oracle: bool = False,
) -> Problem:
    """Check the arguments and draw the noise. For the `oracle`, scores are (B, K, ...)."""
    structure, k = as_structure(structure), 1
    if oracle:
        check_tensor("scores", scores, "B, K, N, ...")
        for one in scores.unbind(1):
            structure.check(one)
        check_scores(scores.detach())
        batch, k = scores.shape[:2]
        if isinstance(sigma, Tensor) and sigma.ndim:
            if sigma.shape not in ((batch,), (batch, k)):
                raise ValueError(
                    f"sigma must have shape ({batch},) or ({batch}, {k}), got {tuple(sigma.shape)}"
                )
            sigma = sigma.reshape(batch, -1).expand(batch, k).flatten()
        scores = scores.flatten(0, 1)
    else:
        structure.check(scores)
    detached = scores.detach()
    plain, like = read_scores(detached), widen(detached)
    one, whose = (like[::k], "one score set") if oracle else (like, "scores")
    costs = _read_costs(costs, one, whose, epsilon)
    if k > 1 and isinstance(costs, Tensor):
        costs = costs.repeat_interleave(k, 0)
    sigma = sigma.to(like) if isinstance(sigma, Tensor) else sigma
    perturbed, noise = perturb(plain, like, structure, sigma, samples, generator, copies=5, k=k)
    # The gradient passes straight through this clamp. With the clamp's own derivative, a road that
    # noise makes free is never blamed, and the regret on a grid doubled, from 8-10% to 16-24%.
    perturbed = structure.clamp(perturbed)
    problem = Problem(scores, sigma, structure, plain, like, perturbed, noise, costs, k)
    return with_candidates(problem, costs) if isinstance(costs, AnyLoss) else problem


def _stuck(problem: Problem, result: Result) -> bool:
    """Say whether no solution changed, though some input has one cheaper than the best of its k."""
    if not has_values(result.found) or not torch.equal(result.found, result.moved):
        return False
    regret, _ = regrets(problem, result.found)
    return bool(regret.unflatten(1, (-1, problem.k)).amin(-1).any())


def _warn_stuck() -> None:
    warnings.warn(
        "no solution changed when the loss was added, so the gradient is zero. If this "
        "persists, raise |epsilon| or sigma, or leave epsilon out.",
        stacklevel=3,
    )


def direct_loss(
    scores: Tensor,
    costs: Tensor | Loss,
    structure: Structure | Argmax,
    sigma: float | Tensor = 1.0,
    epsilon: float | None = None,
    samples: int = 1,
    *,
    generator: Generator | None = None,
) -> Tensor:
    r"""Return the mean loss of perturbed predictions, with the direct-loss gradient.

    With the structure's noise :math:`\gamma`, let :math:`y^*` maximise
    :math:`\langle \mu + \sigma\gamma, y \rangle` and let :math:`y(\epsilon)` maximise that plus
    :math:`\epsilon \ell(y)`. The backward pass gives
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
        costs: :math:`c`, shaped like `scores`, for the loss :math:`\ell(y) = \langle c, y \rangle`.
            Or a :class:`Loss` that is not linear, such as :class:`F1Loss` or :class:`AnyLoss`.
        structure: A structure, or a function from scores (B, ...) to their 0/1 maximiser. The
            function gets scores of either sign. If it takes no negative cost, like Dijkstra's
            algorithm, make it the ``argmax`` of a :class:`Structure` with ``max_score = 0``.
        sigma: The noise level: 0, a fixed number, or a (B,) tensor that may be learned.
        epsilon: A fixed value, in scores per unit of cost. Negative moves towards better
            structures, positive away from worse ones. If it changes no solution although the
            loss could be lower, the gradient is zero and a warning says so.
        samples: Noise draws for each batch item.
        generator: The source of the noise.
    """
    epsilon = None if epsilon is None else _check_epsilon(epsilon)
    problem = _pose(scores, costs, structure, sigma, epsilon, samples, generator)
    result = mean_loss(problem, epsilon)
    if epsilon is not None and result.loss.requires_grad and _stuck(problem, result):
        _warn_stuck()
    return result.loss


def oracle_direct_loss(
    scores: Tensor,
    costs: Tensor | Loss,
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
    gradient of :func:`direct_loss`. To predict with the trained sets, use :func:`distinct_argmax`.

    Args:
        scores: K score sets for each input, (B, K, ...).
        costs: The costs that they share, (B, ...), or a :class:`Loss`.
        structure: Any structure or argmax function. It sees one score set at a time, (B, ...), so
            it may hold data for each input.
        sigma: A number, or a tensor (B,) or (B, K) that may be learned.
        epsilon: A negative number. By default it is chosen as in :func:`direct_loss`.
        samples: Noise draws for each score set.
        relax: The weight moved from the best set to the mean of all K, as in :func:`oracle_cost`.
        generator: The source of the noise.
    """
    epsilon = None if epsilon is None else _check_epsilon(epsilon, oracle=True)
    check_number("relax", relax, 0, 1)
    problem = _pose(scores, costs, structure, sigma, epsilon, samples, generator, oracle=True)
    result = oracle_loss(problem, epsilon, relax)
    if epsilon is not None and result.loss.requires_grad and _stuck(problem, result):
        _warn_stuck()
    return result.loss


class DirectLoss(nn.Module):
    """:func:`direct_loss` with a network for sigma and an epsilon that adapts.

    By default epsilon is chosen for each batch, as in :func:`direct_loss`. One that is given can
    only grow: in training mode, when the loss could be lower but changes no solution in the batch,
    it grows and the batch is tried again with new noise, a bounded number of times.

    Args:
        structure: A structure or an argmax function. If it holds a batch's own data, such as
            lengths, set the attribute ``structure`` anew for each batch.
        sigma: A number, or a module such as :class:`NoiseScale` from inputs to (B,).
        epsilon: The initial epsilon, in scores per unit of cost.
        samples: Noise draws for each batch item.
        growth: The factor by which a given epsilon grows. At 1 it stays fixed.
        max_growth: The most that it may grow in all, as a factor.
        retries: The most extra tries for one batch.
    """

    _oracle = False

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
        self._epsilon = -1.0 if epsilon is None else _check_epsilon(epsilon, oracle=self._oracle)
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
        """The latest epsilon. Setting it counts as giving it, which the state dict also saves."""
        return self._epsilon

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._epsilon, self._given = _check_epsilon(value, oracle=self._oracle), True

    def get_extra_state(self) -> Tensor:
        """Put epsilon, its limit and whether it was given in the state dict.

        They go as the bits of doubles, since files need a tensor and MPS has no double.
        """
        return torch.from_numpy(np.array([self._epsilon, self.limit, self._given]).view(np.int64))

    def set_extra_state(self, state: Tensor) -> None:
        """Take them from a state dict."""
        self._epsilon, self.limit, given = state.numpy(force=True).view(np.float64).tolist()
        self._given = bool(given)

    def forward(
        self,
        scores: Tensor,
        costs: Tensor | Loss,
        x: Tensor | None = None,
        *,
        generator: Generator | None = None,
    ) -> Tensor:
        """Return the loss. `x` is the input of the sigma network, if there is one."""
        return self._adapt(mean_loss, scores, costs, x, generator)

    def _adapt(
        self,
        estimate: Callable[[Problem, float | None], Result],
        scores: Tensor,
        costs: Tensor | Loss,
        x: Tensor | None,
        generator: Generator | None,
    ) -> Tensor:
        sigma = self.sigma
        if isinstance(sigma, nn.Module):
            if x is None:
                raise ValueError("x is needed, because sigma is a network")
            sigma = sigma(x)
        for _ in range(self.retries + 1):
            epsilon = self._epsilon if self._given else None
            arguments = self.structure, sigma, epsilon, self.samples, generator
            problem = _pose(scores, costs, *arguments, oracle=self._oracle)
            result = estimate(problem, epsilon)
            if not self._given:
                # A batch with no regret chooses no epsilon, and a graph cannot report its own.
                if has_values(scores):
                    self._epsilon = float(result.epsilon) or self._epsilon
                break
            size = abs(self._epsilon)
            may_grow = self.training and self.growth > 1 and size < self.limit
            if may_grow and is_tracing():
                raise ValueError(
                    "a compiled step cannot grow epsilon: pass growth=1, or no epsilon"
                )
            if not (may_grow and _stuck(problem, result)):
                break
            self._epsilon = math.copysign(min(size * self.growth, self.limit), self._epsilon)
        self._latest[:] = [] if is_tracing() else [result.found, result.moved]
        return result.loss


class OracleDirectLoss(DirectLoss):
    """:func:`oracle_direct_loss` as a module, with the arguments of :class:`DirectLoss`.

    A network for sigma may return (B,) or (B, K). A given epsilon must be negative.
    """

    _oracle = True

    def forward(
        self,
        scores: Tensor,
        costs: Tensor | Loss,
        x: Tensor | None = None,
        *,
        relax: float = 0.0,
        generator: Generator | None = None,
    ) -> Tensor:
        """Return the Oracle-K loss of scores (B, K, ...). `x` is the input of the sigma network."""
        estimate = partial(oracle_loss, relax=check_number("relax", relax, 0, 1))
        return self._adapt(estimate, scores, costs, x, generator)
