"""Learning how likely each of the K predictions is to be the closest."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import special
from torch import Generator, Tensor, nn
from torch.nn import functional

from spenlib.estimators.network import TabularSPEN
from spenlib.estimators.ridge import fit_ridge
from spenlib.oracle import cost_table
from spenlib.training import train

# The gain in log-likelihood, odds of 20 to 1, at which the winner is taken to depend on the input.
_EVIDENCE = 3.0


class _Ranking(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, features: Tensor, winners: Tensor, *, generator: Generator | None) -> Tensor:
        return functional.cross_entropy(self.network(features), winners)


def _depends_on(features: Tensor, won: Tensor) -> bool:
    """Say whether features predict the one-hot winners (N, K) better than their shares do.

    Leaving one row out at a time tests this on all the rows; the held-out ones are too few.
    """
    rows, k = won.shape
    blind = float((won - won.mean(0)).square().sum()) * (rows / (rows - 1)) ** 2
    informed = float(fit_ridge(features, won).errors.square().sum())
    # The left side is about the gain in Gaussian log-likelihood, times `blind`.
    return rows * (k - 1) / 2 * (blind - informed) > _EVIDENCE * blind > 0


def _log_evidence(wins: np.ndarray) -> float:
    """Return the log probability of a run of winners, under a flat prior on the K chances."""
    return math.lgamma(len(wins)) + special.gammaln(wins + 1).sum() - math.lgamma((wins + 1).sum())


def fixed_chances(trained: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Return the posterior mean of K chances, given the wins on training and on held-out rows.

    The prior has three equal parts. The chances are equal, as under any symmetry; or they are
    unknown; or overfitting has changed them on the training rows, so that only the others count.
    """
    wins = trained + held
    evidence = [
        -wins.sum() * math.log(len(wins)),
        _log_evidence(wins),
        _log_evidence(trained) + _log_evidence(held),
    ]
    counts = np.stack([0 * wins, wins, held]) + 1
    return special.softmax(evidence) @ (counts / counts.sum(1, keepdims=True))


def _calibration(logits: Tensor, winners: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factor and the K biases that make logits fit the winners best."""
    shift = logits.new_zeros(logits.shape[1] + 1, requires_grad=True)
    search = torch.optim.LBFGS([shift], line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        search.zero_grad()
        fit = functional.cross_entropy(logits * shift[0].exp() + shift[1:], winners)
        # A prior that keeps a small validation set from moving much.
        loss = fit + 5 * shift.square().sum() / len(logits)
        loss.backward()
        return loss

    search.step(objective)
    return shift.data[0].exp(), shift.data[1:]


def fit_chances(
    model: TabularSPEN,
    data: Sequence[Tensor],
    held: Sequence[Tensor],
    steps: int,
    generator: Generator,
) -> None:
    """Fit the model's ranker: to fixed chances, unless the input is shown to matter."""
    with torch.no_grad():
        data, held = (
            (model.features(x), cost_table(model(x), y)[:, 0].argmin(1)) for x, y in (data, held)
        )
    features, winners = (torch.cat(parts) for parts in zip(data, held, strict=True))
    won = functional.one_hot(winners, model.k)
    weight, bias = (parameter.data for parameter in model.ranker[-1].parameters())
    if not _depends_on(features[:, : model.sizes["width"]], won.float()):
        wins = (part.sum(0).cpu().numpy() for part in won.tensor_split([len(data[0])]))
        weight.zero_()
        bias.copy_(torch.from_numpy(fixed_chances(*wins)).float().log())
        return
    train(
        _Ranking(model.ranker),
        data,
        steps=steps,
        batch_size=256,
        learning_rate=3e-3,
        validation=held,
        validate_every=math.ceil(steps / 40),
        generator=generator,
        progress=False,
    )
    factor, shift = _calibration(model.ranker(held[0]).detach(), held[1])
    weight.mul_(factor)
    bias.mul_(factor).add_(shift)
