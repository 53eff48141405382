"""Faster routes for two shapes of matrix product. The speed chapter shows what each one earns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The number of multiplications from which oneDNN repays its cost of entry.
_LARGE = 2**22
# Fewer images would not go to oneDNN, and a height of one would hide their layout from it.
_IMAGES = torch.Size([16, 2])
# A product is thin if one of its three sides is no longer than this.
_THIN = 4


def dense(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``rows @ matrix + bias``."""
    # An exported graph serves batches of every size.
    large = not torch.compiler.is_exporting() and rows.shape[0] * matrix.numel() >= _LARGE
    if (
        not (large and rows.is_cpu and rows.dtype == torch.float32)
        or rows.shape[0] % _IMAGES.numel()
    ):
        return rows.mm(matrix) if bias is None else bias.addmm(rows, matrix)
    # As a 1 x 1 convolution the product goes to oneDNN, which uses the widest vector instructions
    # on every make of CPU. The usual route, MKL, does not.
    images = rows.reshape(*_IMAGES, -1, rows.shape[1]).permute(0, 3, 1, 2)
    mapped = functional.conv2d(images, matrix.T.contiguous()[:, :, None, None], bias)
    return mapped.permute(0, 2, 3, 1).flatten(0, 2)


def _is_thin(left: Tensor, right: Tensor) -> bool:
    return min(*left.shape[-2:], right.shape[-1]) <= _THIN


def _product(left: Tensor, right: Tensor) -> Any:
    if not _is_thin(left, right):
        return NotImplemented
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def _product_plus(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    return (
        NotImplemented
        if factors
        else bias + (_product(left, right) if _is_thin(left, right) else left @ right)
    )


THIN_PRODUCTS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.default: _product,
    torch.ops.aten.bmm.default: _product,
    torch.ops.aten.addmm.default: _product_plus,
    torch.ops.aten.baddbmm.default: _product_plus,
}
"""Thin products as multiplications and sums, which a compiler can fuse with their neighbours."""
