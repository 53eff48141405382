"""Continuous relaxations of matching and top-k, the alternatives to a direct loss."""

import torch
from torch import Generator, Tensor

from spenlib.checks import (
    check_count,
    check_finite,
    check_fits,
    check_number,
    check_positive,
    check_tensor,
)
from spenlib.discrete.topk import TopK
from spenlib.randomness import gumbel


def _noisy(
    scores: Tensor, axes: str, sigma: float, samples: int, generator: Generator | None
) -> Tensor:
    """Return `samples` copies of the scores with Gumbel noise, (S, B, ...)."""
    check_tensor("scores", scores, axes)
    check_finite("scores", scores)
    shape = (check_count("samples", samples), *scores.shape)
    size = samples * scores.numel() * scores.itemsize
    check_fits(f"samples={samples} of scores shaped {tuple(scores.shape)}", size, scores.device)
    # Half precision cannot tell the sums of these methods apart.
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if check_number("sigma", sigma, 0) == 0:
        return scores.expand(shape)
    return scores.add(gumbel(shape, scores, generator), alpha=sigma)


def gumbel_sinkhorn(
    scores: Tensor,
    *,
    temperature: float = 1.0,
    iterations: int = 10,
    sigma: float = 1.0,
    samples: int = 1,
    generator: Generator | None = None,
) -> Tensor:
    """Relax the matching of scores (B, N, N) by normalising rows and columns in turn.

    This is the method of Mena et al. (2018). It returns nearly doubly stochastic matrices,
    (samples, B, N, N), after adding Gumbel noise of scale `sigma`.
    """
    logits = _noisy(scores, "B, N, N", sigma, samples, generator)
    if scores.shape[1] != scores.shape[2]:
        raise ValueError(f"scores must be square, got shape {tuple(scores.shape)}")
    logits = logits / check_positive("temperature", temperature)
    for _ in range(check_count("iterations", iterations)):
        logits = logits.log_softmax(-1).log_softmax(-2)
    return logits.exp().to(scores.dtype)


def neural_sort(
    scores: Tensor,
    k: int,
    *,
    temperature: float = 1.0,
    sigma: float = 0.0,
    samples: int = 1,
    generator: Generator | None = None,
) -> Tensor:
    r"""Relax the first `k` rows of the matrix that sorts scores (B, N) from high to low.

    Row i is the softmax over j of :math:`((N + 1 - 2i) s_j - \sum_l |s_j - s_l|) / \tau`
    (Grover et al., 2019). A positive `sigma` adds Gumbel noise, which gives the stochastic
    variant. Returns (samples, B, k, N).
    """
    noisy = _noisy(scores, "B, N", sigma, samples, generator)
    TopK(k).check(scores)
    size = noisy.numel() * scores.shape[1] * scores.itemsize
    check_fits(f"comparing all pairs of {scores.shape[1]} candidates", size, scores.device)
    spread = (noisy[..., None] - noisy[..., None, :]).abs().sum(-1)
    ranks = scores.shape[1] - 1 - 2 * torch.arange(k, device=scores.device)
    logits = ranks[:, None] * noisy[..., None, :] - spread[..., None, :]
    return (logits / check_positive("temperature", temperature)).softmax(-1).to(scores.dtype)


def relaxed_subsample(
    scores: Tensor,
    k: int,
    *,
    temperature: float = 1.0,
    sigma: float = 1.0,
    samples: int = 1,
    generator: Generator | None = None,
) -> Tensor:
    """Relax drawing `k` of N candidates without replacement, from scores (B, N).

    This is RelaxSubSample (Xie and Ermon, 2019): k softmaxes of the noisy scores, each of which
    lowers the score of what it took. Returns weights that sum to k, (samples, B, N).
    """
    keys = _noisy(scores, "B, N", sigma, samples, generator)
    TopK(k).check(scores)
    check_positive("temperature", temperature)
    total = torch.zeros_like(keys)
    for _ in range(k):
        taken = (keys / temperature).softmax(-1)
        total = total + taken
        keys = keys + (1 - taken).clamp(min=torch.finfo(keys.dtype).tiny).log()
    return total.to(scores.dtype)
