"""A faster route for large matrix products. The speed chapter shows what it earns."""

import torch
from torch import Tensor
from torch.nn import functional

LARGE = 2**22
"""The number of multiplications from which oneDNN repays its cost of entry."""
# Fewer images would not go to oneDNN, and a height of one would hide their layout from it.
_IMAGES = torch.Size([16, 2])


def large_product(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Return ``rows @ matrix + bias``."""
    if not rows.is_cpu or rows.dtype != torch.float32 or rows.shape[0] % _IMAGES.numel():
        return functional.linear(rows, matrix.T, bias)
    # As a 1 x 1 convolution the product goes to oneDNN, which uses the widest vector instructions
    # on every make of CPU. The usual route, MKL, does not.
    images = rows.reshape(*_IMAGES, -1, rows.shape[1]).permute(0, 3, 1, 2)
    mapped = functional.conv2d(images, matrix.T.contiguous()[:, :, None, None], bias)
    return mapped.permute(0, 2, 3, 1).flatten(0, 2)
