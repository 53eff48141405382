"""Batched Hamiltonian Monte Carlo for the Gibbs distribution of a conditional energy."""

import math
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from spenlib.checks import (
    check_count,
    check_fits,
    check_items,
    check_number,
    check_positive,
    check_tensor,
)
from spenlib.continuous.adaptation import StepSizeAdapter
from spenlib.continuous.domains import Box, check_start
from spenlib.continuous.integrator import PhasePoint, leapfrog
from spenlib.continuous.landscape import Energy, Landscape, landscape_of
from spenlib.randomness import normal, uniform

_DIVERGENCE = 1000.0


@dataclass(frozen=True)
class HMCInfo:
    """Diagnostics of a run of :func:`sample_hmc`.

    Attributes:
        acceptance: Each chain's share of accepted proposals after warm-up, (B, K).
        divergences: Each chain's number of proposals after warm-up whose total energy was not
            finite or rose by more than 1,000, (B, K). In few dimensions, 75% acceptance takes
            steps near the leapfrog's limit of stability, so some are normal. Those that remain
            at ``target_acceptance=0.95`` point to the energy.
        warmup_divergences: The same count during warm-up.
        step_size: Each chain's step size after warm-up, (B, K).
    """

    acceptance: Tensor
    divergences: Tensor
    warmup_divergences: Tensor
    step_size: Tensor
    _draws: Tensor = field(repr=False)

    def rhat(self) -> Tensor:
        """Return ArviZ's rank-normalised split R-hat over each input's K chains, (B, D)."""
        return self._statistic("rhat", chains=2)

    def ess(self) -> Tensor:
        """Return ArviZ's bulk effective sample size over each input's K chains, (B, D)."""
        return self._statistic("ess", chains=1)

    def _statistic(self, name: str, chains: int) -> Tensor:
        from arviz_stats.base import array_stats

        draws = self._draws
        check_count(f"for {name}, draws", len(draws), 4)
        check_count(f"for {name}, the number of chains", draws.shape[2], chains)
        values = draws.permute(1, 3, 2, 0).cpu().double().numpy()
        return torch.as_tensor(getattr(array_stats, name)(values), device=draws.device)


class ChainState(NamedTuple):
    """Positions (B, K, D), with their energies (B, K) and gradients (B, K, D)."""

    position: Tensor
    energy: Tensor
    gradient: Tensor


def transition(
    landscape: Landscape,
    state: ChainState,
    step_size: Tensor,
    steps: int,
    generator: Generator | None,
) -> tuple[ChainState, Tensor, Tensor]:
    """Make one HMC move in every chain, each at its own step size (B, K).

    Returns:
        The new state, whether each proposal was accepted, and the log of its Metropolis ratio.
    """
    momentum = normal(state.position.shape, state.position, generator)
    jitter, threshold = uniform((2, *step_size.shape), momentum, generator).unbind()
    # A varying step size stops a trajectory from returning to its start time after time.
    step_size = (step_size * (jitter + 0.5))[..., None].expand_as(momentum).contiguous()
    start = PhasePoint(state.position, momentum, state.gradient)
    end = leapfrog(landscape.gradient, start, step_size, steps)
    energy = landscape.energy(end.position)
    released = ((momentum - end.momentum) * (momentum + end.momentum)).sum(-1)
    # `energy * 0` is NaN unless the energy is finite, and every NaN becomes a rejection.
    log_ratio = (state.energy - energy).add_(released, alpha=0.5).add_(energy, alpha=0)
    log_ratio = log_ratio.nan_to_num_(-math.inf, math.inf, -math.inf)
    accepted = threshold.log() < log_ratio
    moved = accepted[..., None]
    state = ChainState(
        end.position.where(moved, state.position),
        energy.where(accepted, state.energy),
        end.gradient.where(moved, state.gradient),
    )
    return state, accepted, log_ratio


def run_chains(
    energy: Energy,
    x: Tensor,
    start: Tensor,
    *,
    draws: int,
    warmup: int,
    steps: int,
    step_size: Tensor,
    target_acceptance: float,
    domain: Box | None,
    generator: Generator | None,
) -> tuple[Tensor, HMCInfo]:
    """Do the work of :func:`sample_hmc` on checked arguments, never waiting for the device."""
    size = (draws * start.numel()) * start.itemsize
    check_fits(f"draws={draws} for starts of shape {tuple(start.shape)}", size, start.device)
    with torch.no_grad():
        landscape = landscape_of(energy, x, start)
        if domain is not None:
            landscape = domain.pull_back(landscape, start, density=True)
            start = domain.unconstrain(start)
        # A chain that starts where the energy is not finite accepts the first point where it is.
        state = ChainState(
            start.detach().contiguous(),
            landscape.energy(start).nan_to_num(math.inf, math.inf, math.inf),
            landscape.gradient(start).nan_to_num(0, 0, 0),
        )
        adapter = StepSizeAdapter(step_size, target_acceptance)
        kept = start.new_empty(draws, *start.shape)
        accepts, early, late = torch.zeros(3, *step_size.shape, dtype=torch.long, device=x.device)
        with torch.inference_mode():
            for index in range(-warmup, draws):
                state, accepted, log_ratio = transition(
                    landscape, state, step_size, steps, generator
                )
                (early if index < 0 else late).add_(log_ratio < -_DIVERGENCE)
                # A step size depends on where its chain has just been, which would bias the
                # first draws. The last moves of warm-up, at a fixed step size, forget that.
                if index < -min(warmup // 3, 50):
                    step_size = adapter.update(log_ratio.clamp(-20, 0).exp_())
                elif index >= 0:
                    accepts.add_(accepted)
                    kept[index] = state.position
        if domain is not None:
            kept = domain.constrain(kept)
    return kept, HMCInfo((accepts / draws).to(start.dtype), late, early, step_size.clone(), kept)


def sample_hmc(
    energy: Energy,
    x: Tensor,
    start: Tensor,
    draws: int = 10,
    warmup: int = 25,
    *,
    steps: int = 5,
    step_size: float | Tensor = 0.1,
    target_acceptance: float = 0.75,
    domain: Box | None = None,
    generator: Generator | None = None,
) -> tuple[Tensor, HMCInfo]:
    r"""Draw from :math:`p(y \mid x) \propto e^{-E_x(y)}`, with K chains for each input.

    Every chain accepts, rejects and adapts on its own. A proposal whose energy is not finite is
    rejected. A warning names any chain that never moved in ten or more draws, or always diverged.

    Args:
        energy: Any callable from x (B, ...) and y (B, K, D) to (B, K).
        x: Inputs, (B, ...).
        start: Where the chains begin, (B, K, D).
        draws: The number of trajectories kept.
        warmup: The number of earlier trajectories. Step sizes adapt in all but the last few.
        steps: Leapfrog steps in a trajectory.
        step_size: The initial step size: a number, or one for each chain, (B, K). Each
            trajectory uses between half and one and a half times the chain's step size.
        target_acceptance: The acceptance rate that warm-up aims at.
        domain: A box to sample on, through a sigmoid. By default y is unconstrained.
        generator: The source of all randomness.

    Returns:
        The draws, (draws, B, K, D), and their diagnostics.
    """
    check_tensor("start", start, "B, K, D")
    if isinstance(step_size, Tensor) and step_size.ndim:
        if step_size.shape != start.shape[:2]:
            raise ValueError(
                f"step_size must have shape {tuple(start.shape[:2])}, got {tuple(step_size.shape)}"
            )
        check_items(~(step_size.isfinite() & (step_size > 0)), "step_size must be positive")
    else:
        step_size = start.new_full(start.shape[:2], check_positive("step_size", float(step_size)))
    check_start(start, domain)
    kept, info = run_chains(
        energy,
        x,
        start,
        draws=check_count("draws", draws),
        warmup=check_count("warmup", warmup, 0),
        steps=check_count("steps", steps),
        step_size=step_size.detach().to(start),
        target_acceptance=check_number("target_acceptance", target_acceptance, 0, 1, open=True),
        domain=domain,
        generator=generator,
    )
    # A healthy chain can reject a few proposals in a row, but not diverge every time.
    still = (info.acceptance == 0) & (
        (info.warmup_divergences + info.divergences == warmup + draws) | (draws >= 10)
    )
    if not start.is_meta and len(frozen := still.nonzero()):
        warnings.warn(
            f"{len(frozen)} of {info.acceptance.numel()} chains never moved after warm-up; the "
            f"first is chain {int(frozen[0, 1])} of batch item {int(frozen[0, 0])}. Check that "
            "the energy is finite at its start, or lengthen the warm-up.",
            stacklevel=2,
        )
    return kept, info
