"""Operations on short axes, rewritten so that the compiler can fuse and vectorise them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# An axis is thin if it is no longer than this.
_THIN = 4


def _product(left: Tensor, right: Tensor) -> Any:
    """Write a matrix product with a thin side as multiplications and sums."""
    if min(*left.shape[-2:], right.shape[-1]) > _THIN:
        return NotImplemented
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def _product_plus(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    # The product is rewritten in its turn, and the compiler joins the bias to what follows.
    return NotImplemented if factors else bias + left @ right


def _clone(tensor: Tensor, memory_format: Any = None) -> Any:
    """Make the compiler obey ``contiguous``. It must store whatever `as_strided` reads."""
    if memory_format != torch.contiguous_format:
        return NotImplemented
    copy = tensor.to(memory_format=memory_format, copy=True)
    return copy.as_strided(copy.shape, copy.stride())


def _batch_last(tensor: Tensor) -> Tensor:
    """Return a copy with its four axes reversed in memory, and none of them repeated."""
    once = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return once.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)


def _difference(left: Any, right: Any, alpha: float = 1) -> Any:
    """Take a table of differences (B, M, K, D) along the batch, where D is too short to serve."""
    tables = all(getattr(one, "ndim", 0) == 4 and one.is_cpu for one in (left, right))
    if not tables or left.shape[-1] > _THIN:
        return NotImplemented
    table = _batch_last(left).add(_batch_last(right), alpha=-alpha)
    # What follows may rely on the usual layout. The compiler leaves this copy out.
    shape = torch.broadcast_shapes(left.shape, right.shape)
    return table.expand(shape).to(memory_format=torch.contiguous_format, copy=True)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.default: _product,
    torch.ops.aten.bmm.default: _product,
    torch.ops.aten.addmm.default: _product_plus,
    torch.ops.aten.baddbmm.default: _product_plus,
    torch.ops.aten.clone.default: _clone,
    torch.ops.aten.sub.Tensor: _difference,
}
