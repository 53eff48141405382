"""The loop that draws noise, advances HMC chains and keeps their path."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from spenlib.continuous.adaptation import Tuning
from spenlib.continuous.kernel import ChainState, Noise, advance
from spenlib.continuous.landscape import Landscape
from spenlib.randomness import normal, uniform

# Numbers drawn at once: enough to spread the cost of a call, and few enough to stay in cache.
_BLOCK = 2**18
# A rise in total energy that only an unstable trajectory makes.
_DIVERGENCE = 1000.0


class Trace(NamedTuple):
    """What a stretch of moves leaves behind. N counts the moves, or those that are kept.

    Attributes:
        position: (N, B, K, D).
        energy: (N, B, K).
        gradient: (N, B, K, D), or empty if it was not asked for.
        log_ratio: The log Metropolis ratio of every move, (N, B, K).
        accepted: Whether it was accepted, (N, B, K).
    """

    position: Tensor
    energy: Tensor
    gradient: Tensor
    log_ratio: Tensor
    accepted: Tensor


def diverged(log_ratio: Tensor) -> Tensor:
    """Say which trajectories were unstable, or ended at no finite energy."""
    return log_ratio < -_DIVERGENCE


def draw_noise(
    moves: int, like: Tensor, jitter: float, generator: Generator | None
) -> Iterator[Noise]:
    """Yield the noise for chains `like` (B, K, D) in blocks, with the moves on a first axis."""
    block = max(1, _BLOCK // like.numel())
    for done in range(0, moves, block):
        count = min(block, moves - done)
        momentum = normal((count, *like.shape), like, generator)
        place, threshold = uniform((2, count, *like.shape[:2]), like, generator)
        yield Noise(momentum, 1 - jitter + 2 * jitter * place, threshold.log())


@dataclass
class Chains:
    """K chains for each of B inputs, as they stand between moves.

    Attributes:
        rounding: The relative precision of the energy.
        jitter: How far a move's step size may be from the chain's, as a share of it.
        moves: The number made so far.
        divergences: How many of them diverged, (B, K).
    """

    landscape: Landscape
    state: ChainState
    tuning: Tuning
    steps: int
    generator: Generator | None
    rounding: float
    jitter: float = 0.5
    moves: int = 0
    divergences: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.divergences = torch.zeros_like(self.state.energy, dtype=torch.long)

    def run(self, moves: int, *, every: int = 1, gradients: bool = False) -> Trace:
        """Make `moves` moves, and keep the last state and each `every`-th before it."""
        positions, energies, slopes, ratios, thresholds = [], [], [], [], []
        # On small tensors autograd's bookkeeping takes a seventh of the time, even under no_grad.
        with torch.inference_mode():
            for block in draw_noise(moves, self.state.position, self.jitter, self.generator):
                thresholds.append(block.threshold)
                for noise in map(Noise, *block):
                    self.state, self.tuning, log_ratio = advance(
                        self.landscape, self.steps, self.state, self.tuning, noise
                    )
                    ratios.append(log_ratio)
                    if (moves - len(ratios)) % every == 0:
                        positions.append(self.state.position)
                        energies.append(self.state.energy)
                        slopes.append(self.state.gradient if gradients else log_ratio[:0])
        log_ratio = torch.stack(ratios)
        self.moves += moves
        self.divergences = self.divergences + diverged(log_ratio).sum(0)
        kept = torch.stack(positions), torch.stack(energies), torch.stack(slopes)
        return Trace(*kept, log_ratio, torch.cat(thresholds) < log_ratio)

    def skip(self, moves: int) -> None:
        """Make `moves` moves, if any, and keep nothing."""
        if moves:
            self.run(moves, every=moves)
