"""The mathematics of direct loss: tensors to tensors, with no checks and no random draws.

S counts the noise draws and B the batch items. The axes after those are the structure's own.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spenlib.checks import has_values, is_tracing
from spenlib.direct.losses import AnyLoss, Candidates, Loss, loss_argmax, loss_values
from spenlib.structures.masks import SINGLE, masks_in
from spenlib.structures.structure import Structure, across_sets

# Any factor above 1 carries a solution past its tie.
_OVERSHOOT = 1.5
# A regret counts for at most this many medians, or one closed road with a cost of 1e9 would make
# epsilon too small to change any other solution. Ordinary regrets seldom reach it.
_OUTLIER = 10.0
# With a structure's usual `epsilon_shares`, the step goes to the best candidate whatever the loss,
# and more candidates do worse. These are Binary's. They raised a tagger's F1 by 6 points at k = 16
# and by 13 at k = 64, and cost up to 4% on the worst edge of a matching or a path.
_CANDIDATE_SHARES = 0.25, 0.25


class Problem(NamedTuple):
    """The user's `scores` and `sigma`, which get the gradients, and what the solver works on.

    `plain` is the scores with their masks clamped, and `like` has the dtype of solutions. They and
    linear `costs` are (B, ...), and `perturbed` and `noise` are (S, B, ...). Each `k` items in a
    row are the score sets of one input. An :class:`AnyLoss` is maximised only among its
    `candidates`.
    """

    scores: Tensor
    sigma: float | Tensor
    structure: Structure
    plain: Tensor
    like: Tensor
    perturbed: Tensor
    noise: Tensor | None
    costs: Tensor | Loss
    k: int
    candidates: Candidates | None = None

    def solve(self, scores: Tensor) -> Tensor:
        """Maximise scores (R, B, ...)."""
        return across_sets(partial(self.structure.solve_like, like=self.like), scores, self.k)

    def augmented(self, scores: Tensor, epsilon: float | Tensor) -> Tensor:
        """Maximise scores (R, B, ...) plus `epsilon` times the loss."""
        if isinstance(self.costs, Tensor):
            return self.solve(scores + epsilon * self.costs)
        if self.candidates is not None:
            return self.candidates.argmax(scores, epsilon)
        if not (epsilon := float(epsilon)):
            return self.solve(scores)
        fixed: Any = {"epsilon": epsilon, "structure": self.structure, "dtype": self.like.dtype}
        return across_sets(partial(loss_argmax, self.costs, **fixed), scores, self.k)

    def losses(self, solutions: Tensor) -> Tensor:
        """Return the losses of solutions (R, B, ...), as (R, B)."""
        if isinstance(self.costs, Tensor):
            return dot(solutions, self.costs)
        return across_sets(partial(loss_values, self.costs), solutions, self.k)


def with_candidates(problem: Problem, loss: AnyLoss) -> Problem:
    """Rank the solutions and find their losses once, for all the maximisations of one step."""
    structure, like = problem.structure, problem.like

    def rank(sets: Tensor) -> Tensor:
        return torch.stack([loss.best(one, structure) for one in sets])

    scores = problem.perturbed if structure.takes_doubles else problem.perturbed.to(like)
    solutions = across_sets(rank, scores, problem.k).to(like).movedim(2, 0)
    losses = problem.losses(solutions.flatten(0, 1)).view(solutions.shape[:3])
    return problem._replace(candidates=Candidates(solutions, losses))


class Result(NamedTuple):
    """A loss with its gradient, and the y*, y(epsilon) and epsilon that it came from."""

    loss: Tensor
    found: Tensor
    moved: Tensor
    epsilon: float | Tensor


class _Estimated(torch.autograd.Function):
    """A value whose derivatives for scores and sigma are given."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, sigma: Any, parts: tuple[Tensor, Tensor, Any]) -> Tensor:
        value, ctx.for_scores, ctx.for_sigma = parts
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        for_sigma = None if ctx.for_sigma is None else ctx.for_sigma * upstream
        return ctx.for_scores * upstream, for_sigma, None


def _total(values: Tensor) -> Tensor:
    """Sum (S, B, ...) over the structure's axes."""
    return values.sum(tuple(range(2, values.ndim))) if values.ndim > 2 else values


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Return the inner products over the structure's axes, (S, B). Autocast leaves them alone."""
    return _total(first * second)


def _lead(terms: Tensor) -> Tensor:
    """Return how far one solution's value is above another's, or 0 if that is just round-off."""
    lead = _total(terms).clone()
    return lead.mul_(lead > torch.finfo(lead.dtype).eps * _total(terms.abs_()))


def _barrier(problem: Problem) -> Tensor | float:
    """Return scores that keep -inf, and otherwise only make a mask outweigh all costs of size 1."""
    plain = problem.plain
    if has_values(plain) and float(plain.amin()) > SINGLE:
        return 0.0
    depths = -2.0 * plain[0].numel() * masks_in(plain)
    return depths.masked_fill(plain.isneginf(), -math.inf).to(problem.like)


def regrets(problem: Problem, found: Tensor) -> tuple[Tensor, Tensor]:
    """Return how `found` exceeds the cheapest solution that avoids masks: in loss, and by entry."""
    costs, barrier = problem.costs, _barrier(problem)
    if isinstance(costs, Tensor):
        # Solvers have absolute tolerances, so they get costs of size 1.
        unit = costs / costs.abs().amax().clamp(min=torch.finfo(costs.dtype).tiny)
        difference = found - problem.solve((barrier - unit)[None])
        return _lead(costs * difference), difference
    losses = problem.losses(found)
    size = float(losses.abs().amax()) or 1.0
    cheapest = problem.augmented((barrier + torch.zeros_like(problem.like))[None], -1 / size)
    regret = losses - problem.losses(cheapest)
    return regret.where(regret > torch.finfo(regret.dtype).eps * losses.abs(), 0), found - cheapest


def _oracle_weights(values: Tensor, k: int, relax: float) -> Tensor:
    """Give the least of each k `values` (S, B) all the weight but `relax`, which all k share."""
    groups = values.unflatten(1, (-1, k))
    least = groups.argmin(-1, keepdim=True)
    return torch.full_like(groups, relax / k).scatter_(-1, least, 1 - relax + relax / k).flatten(1)


def _choose_epsilon(problem: Problem, found: Tensor, relax: float) -> Tensor:
    """Return an epsilon that changes many of the wrong solutions, and at least one; else 0.

    A solution ties with the cheapest at -epsilon = its lead in score / its regret. As differences
    between two solutions, neither of these sees a shift that changes no decision.
    """
    regret, difference = regrets(problem, found)
    wrong = regret > 0
    weights = _oracle_weights(regret, problem.k, relax) * wrong if problem.k > 1 else wrong
    wrong = weights > 0
    # Both solutions avoid a score of -inf, so there the product is NaN and stands for 0.
    terms = (problem.perturbed * difference).nan_to_num_(0)
    plain = (difference * problem.plain).nan_to_num_(0)
    by_noise, lead = _total(terms) - _total(plain), _lead(terms)
    capped = regret.minimum(_OUTLIER * regret.where(wrong, math.nan).nanmedian())
    parts = torch.stack([lead, by_noise, capped, torch.ones_like(lead)]) * weights
    leads, noise_leads, excess, count = parts.sum((1, 2)).unbind()
    listed = problem.candidates is not None
    share, noise_share = _CANDIDATE_SHARES if listed else problem.structure.epsilon_shares
    pull = share * leads + noise_share * noise_leads.clamp(min=0)
    # Tied scores give no scale. Any epsilon breaks the tie, unless the scores' size swallows it.
    pull = pull.where(pull > 0, plain.abs_().amax().clamp(min=1) * count)
    easiest = (lead / regret).where(wrong & (regret == capped), math.inf).amin()
    size = torch.maximum(pull / excess, _OVERSHOOT * easiest)
    return (-size.clamp(max=torch.finfo(size.dtype).max / lead.numel())).where(count > 0, 0)


def _solve_twice(
    problem: Problem, epsilon: float | None, relax: float = 0.0
) -> tuple[Tensor, Tensor, float | Tensor]:
    """Return y* and y(epsilon), both (S, B, ...), and epsilon."""
    scores, costs = problem.perturbed, problem.costs
    if epsilon is None or not isinstance(costs, Tensor):
        listed = problem.candidates
        found = problem.solve(scores) if listed is None else listed.solutions[0]
        chosen = _choose_epsilon(problem, found, relax) if epsilon is None else epsilon
        return found, problem.augmented(scores, chosen), chosen
    both = torch.cat([scores, scores])
    both[scores.shape[0] :].add_(costs, alpha=epsilon)
    found, moved = problem.solve(both).chunk(2)
    return found, moved, epsilon


def _attach(problem: Problem, value: Tensor, change: Tensor, divisor: float | Tensor) -> Tensor:
    """Give `value` the gradients that follow from ``change / divisor``."""
    scores, sigma, for_sigma = problem.scores, problem.sigma, None
    if is_tracing():  # A graph cannot raise an error, but a loss of NaN stops the training.
        value = value.where((scores < math.inf).all(), math.nan)
    factor = (1 / divisor).where(divisor != 0, 0) if isinstance(divisor, Tensor) else 1 / divisor
    if isinstance(sigma, Tensor) and sigma.requires_grad and problem.noise is not None:
        for_sigma = dot(change, problem.noise).sum_to_size(sigma.shape) * factor
    loss: Tensor = _Estimated.apply(scores, sigma, (value, change.sum(0).mul_(factor), for_sigma))
    return loss


def mean_loss(problem: Problem, epsilon: float | None) -> Result:
    """Estimate the gradient of the mean loss. With no `epsilon`, choose one."""
    found, moved, used = _solve_twice(problem, epsilon)
    losses, change = problem.losses(found), moved - found
    loss = _attach(problem, losses.mean(), change, used * losses.numel())
    return Result(loss, found, moved, used)


def oracle_loss(problem: Problem, epsilon: float | None, relax: float) -> Result:
    """Estimate the gradient of the Oracle-K loss. With no `epsilon`, choose one."""
    found, moved, used = _solve_twice(problem, epsilon, relax)
    scores, losses, k = problem.perturbed.nan_to_num(neginf=0), problem.losses(found), problem.k
    drops = dot(scores, found - moved) - used * problem.losses(moved)
    weights = _oracle_weights(drops, k, relax).to(found)
    change = (moved - found) * weights.view(*weights.shape, *[1] * (found.ndim - 2))
    best = losses.unflatten(1, (-1, k)).amin(-1)
    loss = _attach(problem, best.mean().lerp(losses.mean(), relax), change, used * best.numel())
    return Result(loss, found, found + change, used)
