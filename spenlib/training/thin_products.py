"""Thin matrix products as multiplications and sums, which a compiler can fuse with others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A product is thin if one of its three sides is no longer than this.
_THIN = 4


def _product(left: Tensor, right: Tensor) -> Any:
    if min(*left.shape[-2:], right.shape[-1]) > _THIN:
        return NotImplemented
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def _product_plus(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    # The product is rewritten in its turn, and the compiler joins the bias to what follows.
    return NotImplemented if factors else bias + left @ right


THIN_PRODUCTS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.default: _product,
    torch.ops.aten.bmm.default: _product,
    torch.ops.aten.addmm.default: _product_plus,
    torch.ops.aten.baddbmm.default: _product_plus,
}
