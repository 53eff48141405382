"""The search on Sudoku: descents, annealing, and the 20 best distinct answers."""

from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn.functional import embedding_bag, one_hot

import spenlib as sl
from benchmarks.harness import Case, Work
from notebooks.support.puzzles import sudoku

ANSWERS, CLUE_WEIGHT, DECAY = 20, 4.0, 0.8


@torch.no_grad()
def plain(W: Tensor, x: Tensor, starts: int, steps: int, sparse: bool, g: Generator) -> Tensor:
    """The same steps in plain PyTorch. It reads the curvature from W, and energies from slopes."""
    scores, batch, where = CLUE_WEIGHT * x.view(-1, 1, 81, 9), len(x), {"device": x.device}

    def slopes_at(y: Tensor) -> Tensor:
        return (y.flatten(2) @ W).view(y.shape) - scores

    def slopes_of(labels: Tensor) -> Tensor:
        if not sparse:
            return slopes_at(one_hot(labels, 9).float())
        rows = embedding_bag((9 * cell + labels).view(-1, 81), W, mode="sum")
        return rows.view(*labels.shape, 9) - scores

    z = torch.rand(batch, starts, 81, 9, generator=g, **where).log()  # type: ignore[call-overload]
    for _ in range(12):
        z = DECAY * z - slopes_at(z.movedim(-1, 0).softmax(0).movedim(0, -1))
    blocks = W.view(81, 9, 81, 9).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    own = blocks.diagonal(dim1=1, dim2=2)
    curvature, cell = (own[..., None] + own[:, None]) / 2 - blocks, torch.arange(81).to(x.device)
    labels = z.argmax(-1)
    slopes = slopes_of(labels)
    share, gaps, seen = x.new_ones(batch, starts, 1), x.new_zeros(batch, starts, 1), []
    for step in range(steps):
        energies = (slopes + curvature[cell, labels]).movedim(-1, 0).contiguous()
        if step == 10:
            gaps = energies.topk(2, 0, largest=False).values.diff(dim=0)[0].flatten(1).sort().values
            gaps = gaps[:, 40::81, None]
        temperature = gaps / 4 * 0.25 ** (step / steps) + 1e-30
        sums = ((energies.amin(0) - energies) / temperature).clamp(min=-50).exp().cumsum(0)
        noise = torch.rand(labels.shape, generator=g, device=x.device)
        new = (sums[:-1] <= noise / share * sums[-1]).sum(0).where(noise < share, labels)
        after = slopes_of(new)
        uphill = (energies.gather(0, new[None]) - energies.gather(0, labels[None]))[0].relu()
        both = slopes + after
        rise = (both.gather(-1, new[..., None]) - both.gather(-1, labels[..., None]))[..., 0] / 2
        taken = (rise - 2 * uphill).sum(-1, keepdim=True) <= temperature
        share = torch.where(taken, 1.5 * share, share / 2).clamp(1 / 81, 1)
        labels, slopes = new.where(taken, labels), after.where(taken[..., None], slopes)
        if step % 5 == 4:
            seen.append((labels, (slopes - scores).gather(-1, labels[..., None]).sum((2, 3)) / 2))
    labels, energies = (torch.cat(part, 1) for part in zip(*seen, strict=True))
    hashes, order = (labels * torch.randint(2**62, (81,)).to(x.device)).sum(-1).sort()
    energies = energies.gather(1, order).where(
        hashes.diff(prepend=hashes[:, :1] - 1) != 0, torch.inf
    )
    best = order.gather(1, energies.topk(ANSWERS, largest=False).indices)
    return one_hot(labels.take_along_dim(best[..., None], 1), 9).flatten(2).float()


def case(puzzles: int, starts: int, steps: int, device: str = "cpu") -> Case:
    """Return both sides, with the true rules as the weights, and a check that they solve."""
    puzzle, g = sudoku(0), torch.Generator(device).manual_seed(0)
    x = puzzle.test["36 clues"][:puzzles]
    energy = sl.PairwiseEnergy(729, puzzle.rules.clash.long())
    energy.weight.data[1], energy.log_input_weight.data = 1, torch.tensor(CLUE_WEIGHT).log()
    parts = energy, sl.UniformStarts(4, 729), sl.MirrorDescent(decay=DECAY)
    model = sl.RandomizedSPEN(*parts, domain=sl.Simplex(9)).to(device).eval()
    options: Any = {"starts": starts, "steps": steps, "generator": g, "progress": False}
    there, W = x.to(device), energy.matrix().detach()
    # On a CPU the peer too works on one puzzle at a time, which stays in the cache.
    pieces = there.split(1 if device == "cpu" else puzzles)
    ours: dict[str, Work] = {
        "eager": lambda: model.search(there, ANSWERS, **options)[0],
        "compiled": lambda: model.search(there, ANSWERS, compile=True, **options)[0],
    }

    def peer(sparse: bool) -> Tensor:
        return torch.cat([plain(W, one, starts, steps, sparse, g) for one in pieces])

    peers: dict[str, Work] = {
        "plain PyTorch": lambda: peer(False),
        "tuned PyTorch": lambda: peer(True),
    }

    def check() -> None:
        for work in (ours | peers).values():
            found: Any = work()
            assert puzzle.valid(x, found.cpu())[:, 0].float().mean() >= 0.75

    return ours, peers, check
