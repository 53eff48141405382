"""The log partition function of a chain and its marginals, as a CRF needs them at each update."""

import warnings

import torch
import torch_struct
from torch import Tensor

import spenlib as sl
from benchmarks.harness import Case
from spenlib.randomness import seeded


def case(batch: int, length: int, classes: int) -> Case:
    """Random scores on sentences of different lengths, beside torch-struct's ``partition``."""
    warnings.filterwarnings("ignore", ".*does not define `arg_constraints`")
    g = seeded(0)
    unary = torch.randn(batch, length, classes, generator=g)
    pairs = torch.randn(batch, length - 1, classes, classes, generator=g)
    lengths = torch.linspace(length, length / 2, batch).long()
    packed, edges = sl.Chain.pack(unary, pairs).requires_grad_(), pairs + unary[:, 1:, None]
    edges[:, 0] += unary[:, 0, :, None]
    # torch-struct puts the later label first.
    edges = edges.mT.contiguous().requires_grad_()

    def ours() -> tuple[Tensor, Tensor]:
        value = sl.Chain(lengths).log_partition(packed)
        return value, torch.autograd.grad(value.sum(), packed)[0][:, 1:, 1:]

    def peer() -> tuple[Tensor, Tensor]:
        value = torch_struct.LinearChainCRF(edges, lengths).partition
        return value, torch.autograd.grad(value.sum(), edges)[0].mT

    def check() -> None:
        torch.testing.assert_close(ours(), peer(), atol=1e-4, rtol=1e-4)

    return {"log_partition": ours}, {"torch-struct": peer}, check
