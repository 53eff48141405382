"""Choosing k of N candidates, and its simplest case, one."""

import torch
from torch import Tensor

from spenlib.checks import check_count, check_items
from spenlib.discrete.structure import Structure


class TopK(Structure):
    """Choose the `k` highest scores along the last axis of (B, ..., N)."""

    axes = "B, N, ..."

    def __init__(self, k: int) -> None:
        self.k = check_count("k", k)

    def check(self, scores: Tensor) -> None:
        """Also refuse fewer than k candidates."""
        super().check(scores)
        if self.k > scores.shape[-1]:
            raise ValueError(f"k={self.k} is above the number of candidates, {scores.shape[-1]}")

    def most_ones(self, shape: torch.Size) -> int:
        """Count the choices along one axis only, since each is made apart from the others."""
        return self.k

    def solve(self, scores: Tensor) -> Tensor:
        """Mark the k best candidates."""
        best = scores.topk(self.k, sorted=False) if self.k > 1 else scores.max(-1, keepdim=True)
        check_items(
            best.values.isneginf().transpose(0, 1),
            f"no feasible solution: fewer than {self.k} candidate(s) score above -inf",
        )
        return torch.zeros_like(scores).scatter_(-1, best.indices, 1)


class Categorical(TopK):
    """Choose one class along the last axis of (B, ..., C). Other axes hold independent labels."""

    def __init__(self) -> None:
        super().__init__(1)
