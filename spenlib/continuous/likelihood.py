"""Stochastic maximum likelihood with persistent HMC chains."""

import torch
from torch import Generator, Tensor, nn

from spenlib.checks import check_count, check_fits, check_items, check_positive, check_tensor
from spenlib.continuous.domains import Box, check_start
from spenlib.continuous.hmc import HMCInfo, run_chains
from spenlib.continuous.landscape import Energy, landscape_of
from spenlib.oracle import as_targets


class StochasticMLE(nn.Module):
    r"""Fits an energy by conditional maximum likelihood, with samples in place of the normaliser.

    The gradient of :meth:`loss` estimates that of the negative log likelihood,
    :math:`\nabla E_x(y^*) - \mathbb{E}_{y \sim p(y \mid x)} \nabla E_x(y)`. Every training input
    keeps its own chains and step sizes from one visit to the next, so train on
    ``(x, y, torch.arange(len(x)))``.

    Args:
        energy: Any energy. If it is a module, its parameters are trained.
        start: Where each of N training inputs' K chains begin, (N, K, D).
        domain: A box to sample on. Without one, the energy must grow away from the data.
        draws: Trajectories kept at each visit.
        warmup: Trajectories run before those, while step sizes adapt to 75% acceptance.
        steps: Leapfrog steps in a trajectory.
        step_size: The initial leapfrog step size.

    Attributes:
        info: The sampler's diagnostics for the latest batch.
    """

    chains: Tensor
    step_sizes: Tensor

    def __init__(
        self,
        energy: Energy,
        start: Tensor,
        *,
        domain: Box | None = None,
        draws: int = 10,
        warmup: int = 25,
        steps: int = 5,
        step_size: float = 0.1,
    ) -> None:
        super().__init__()
        check_tensor("start", start, "N, K, D")
        check_fits("the chains", start.numel() * start.itemsize, start.device)
        check_start(start, domain)
        self.energy, self.domain = energy, domain
        self.draws, self.warmup = check_count("draws", draws), check_count("warmup", warmup, 0)
        self.steps = check_count("steps", steps)
        self.info: HMCInfo | None = None
        self.register_buffer("chains", start.detach().clone(memory_format=torch.contiguous_format))
        check_positive("step_size", step_size)
        self.register_buffer("step_sizes", start.new_full(start.shape[:2], step_size))

    def loss(
        self, x: Tensor, y: Tensor, rows: Tensor, *, generator: Generator | None = None
    ) -> Tensor:
        """Return the targets' mean energy less the samples'. Only its gradient is meaningful.

        Args:
            x: Inputs, (B, ...).
            y: Targets, (B, D) or (B, M, D).
            rows: Each input's position in the training set, (B,). In training mode, the chains
                of these rows advance.
            generator: The source of all randomness.
        """
        check_tensor("rows", rows, "B", floating=False)
        count = len(self.chains)
        check_items((rows < 0) | (rows >= count), f"rows must be from 0 to {count - 1}")
        start = self.chains[rows]
        y = as_targets(y, start).to(start.dtype)
        # No sample can balance a target outside the box. A stray tail does no harm; more would.
        if self.domain is not None and not y.is_meta:
            outside = int((~self.domain.holds(y).all(-1)).sum())
            if outside > 3 + 0.1 * y.shape[:2].numel():
                raise ValueError(f"{outside} targets in the batch lie outside the domain; widen it")
        draws, self.info = run_chains(
            self.energy,
            x,
            start,
            draws=self.draws,
            warmup=self.warmup,
            steps=self.steps,
            step_size=self.step_sizes[rows],
            target_acceptance=0.75,
            domain=self.domain,
            generator=generator,
        )
        if self.training:
            self.chains[rows], self.step_sizes[rows] = draws[-1], self.info.step_size
        energy = landscape_of(self.energy, x, y).energy
        return energy(y).mean() - energy(draws.transpose(0, 1).flatten(1, 2)).mean()
