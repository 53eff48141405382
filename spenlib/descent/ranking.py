"""The term of the loss that teaches an energy to order answers, and not only to lead to them."""

import torch
from torch import Tensor
from torch.nn import functional

from spenlib.checks import widen
from spenlib.energies.domains import Box, Simplex
from spenlib.energies.landscape import Landscape
from spenlib.oracle import Cost, squared_distance


def ranking_loss(
    landscape: Landscape, domain: Box | Simplex, ends: Tensor, y: Tensor, cost: Cost
) -> Tensor:
    """Return the cross-entropy of each target against the wrong ends, with -E as the logits.

    Args:
        landscape: The energy, over outputs.
        domain: Rounds the ends. A target that is not one of its corners adds nothing.
        ends: The model's predictions, (B, K, D). One is wrong if it rounds to none of the targets.
        y: Targets, (B, M, D).
        cost: The cost beside which the term stands, and whose units it takes.
    """
    ends, y, box = ends.detach(), y.detach(), domain.box
    corners = domain.round(torch.cat([y.to(ends), ends], 1))
    sizes = [y.shape[1], ends.shape[1]]
    targets, answers = corners.split(sizes, 1)
    wrong = (answers[:, None] != targets[:, :, None]).any(-1).all(1, keepdim=True)
    is_label = box.standardise(y.to(ends)).isclose(box.standardise(targets), atol=1e-4).all(-1)

    of_targets, of_answers = widen(landscape.energy(corners)).split(sizes, 1)
    excess = (of_targets[:, :, None] - of_answers[:, None]).where(wrong, -torch.inf)
    entropy = functional.pad(excess, (1, 0)).logsumexp(-1)

    return _unit(domain, targets, cost) * entropy.where(is_label, 0).mean()


def _unit(domain: Box | Simplex, y: Tensor, cost: Cost) -> Tensor:
    """Return how many times steeper the cost is than squared distance in the unit box.

    Both are measured from the middle of the domain to a point half way to the targets.
    """
    y, box = widen(y), domain.box
    middle = domain.constrain(torch.zeros_like(y))
    fall = (cost(middle, y) - cost((middle + y) / 2, y)).detach().mean()
    return fall.abs() / (
        0.75 * squared_distance(box.standardise(middle), box.standardise(y)).mean()
    )
