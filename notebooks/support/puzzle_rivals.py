"""The rivals on puzzles. Both are told which labels the clues fix."""

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

import spenlib as sl
from spenlib.randomness import gumbel, layer, perceptron


class Autoregressive(nn.Module):
    """Predicts each label from the clues and the labels before it, with two hidden layers."""

    def __init__(self, dim: int, classes: int, width: int, generator: Generator) -> None:
        super().__init__()
        self.domain, self.length = sl.Simplex(classes), dim // classes
        self.clues = layer(nn.Linear, dim, width, generator=generator)
        self.earlier = layer(nn.Linear, dim, width, bias=False, generator=generator)
        self.position = nn.Parameter(torch.zeros(self.length, width))
        self.hidden = nn.Sequential(nn.SiLU(), perceptron(width, width, generator=generator))
        self.output = layer(nn.Linear, width, dim, generator=generator)

    def _embedded(self, labels: Tensor, at: slice) -> Tensor:
        first_rows = self.domain.classes * torch.arange(self.length, device=labels.device)[at]
        return functional.embedding(labels + first_rows, self.earlier.weight.T.contiguous())

    def _log_chances(self, x: Tensor, sums: Tensor, at: slice) -> Tensor:
        """Map the first layer's sums (B, n, T, width) for T positions to (B, n, T, C)."""
        hidden = functional.silu(self.hidden(sums + self.position[at]))
        weight = self.output.weight.view(self.length, self.domain.classes, -1)[at]
        logits = torch.einsum("bnth,tch->bntc", hidden, weight)
        logits = logits + self.domain.by_class(self.output.bias)[at]
        given = self.domain.by_class(x)[:, None, at]
        return logits.masked_fill(given < given.amax(-1, keepdim=True), -1e4).log_softmax(-1)

    def loss(self, x: Tensor, y: Tensor, generator: Generator) -> Tensor:
        """Return the negative log-likelihood."""
        each = self._embedded(self.domain.labels(y), slice(None))
        sums = self.clues(x)[:, None] + each.cumsum(1) - each
        return -(self._log_chances(x, sums[:, None], slice(None)).flatten(1) * y).sum(1).mean()

    @torch.no_grad()
    def decode(self, x: Tensor, width: int, generator: Generator | None = None) -> Tensor:
        """Draw so many samples or, with no generator, keep a beam of that width, best first."""
        sums = self.clues(x)[:, None, None].expand(-1, width if generator else 1, -1, -1)
        scores = sums.new_zeros(sums.shape[:2])
        labels = scores.long()[..., None][..., :0]
        for at in (slice(index, index + 1) for index in range(self.length)):
            chances = self._log_chances(x, sums, at)[:, :, 0]
            if generator:
                chosen = (chances + gumbel(chances.shape, chances, generator)).argmax(-1)
            else:
                totals = (scores[..., None] + chances).flatten(1)
                scores, best = totals.topk(min(width, totals.shape[1]))
                rows = torch.arange(len(x), device=x.device)[:, None], best // chances.shape[-1]
                sums, labels, chosen = sums[rows], labels[rows], best % chances.shape[-1]
            labels = torch.cat([labels, chosen[..., None]], -1)
            sums = sums + self._embedded(chosen[..., None], at)
        return self.domain.corner(labels, x)


def rounded_heads(model: sl.KHeads, classes: int, x: Tensor) -> Tensor:
    """Round each head's scores to labels, with the clues forced."""
    return sl.Simplex(classes).round(model(x) + 1e4 * x[:, None])
