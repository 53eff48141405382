"""Faster routes for two shapes of matrix product. The speed chapter shows what each one earns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The number of multiplications from which oneDNN repays its cost of entry.
_LARGE = 2**22
# A product is thin if one of its three sides is no longer than this.
_THIN = 4


def dense(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a linear layer to (B, K, H)."""
    # An exported graph serves batches of every size.
    suits = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.compiler.is_exporting()
    if not (suits and inputs.numel() * len(weight) >= _LARGE):
        return functional.linear(inputs, weight, bias)
    # As a 1 x 1 convolution the product goes to oneDNN, which uses the widest vector instructions
    # on every make of CPU. The usual route, MKL, does not.
    images = inputs[:, None].permute(0, 3, 1, 2)
    return functional.conv2d(images, weight[:, :, None, None], bias).permute(0, 2, 3, 1)[:, 0]


def _product(left: Tensor, right: Tensor) -> Any:
    if min(*left.shape[-2:], right.shape[-1]) > _THIN:
        return NotImplemented
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def _product_plus(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    product = NotImplemented if factors else _product(left, right)
    return product if product is NotImplemented else bias + product


THIN_PRODUCTS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.default: _product,
    torch.ops.aten.bmm.default: _product,
    torch.ops.aten.addmm.default: _product_plus,
    torch.ops.aten.baddbmm.default: _product_plus,
}
"""Thin products as multiplications and sums, which a compiler can fuse with their neighbours."""
