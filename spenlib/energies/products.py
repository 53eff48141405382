"""A faster route for large matrix products. The speed chapter shows what it earns."""

import torch
from torch import Tensor
from torch.nn import functional

LARGE = 2**22
"""The number of multiplications from which oneDNN repays its cost of entry."""


def large_product(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Return ``rows @ matrix + bias``."""
    if not rows.is_cpu or rows.dtype != torch.float32:
        return functional.linear(rows, matrix.T, bias)
    if bias is None and len(rows) < matrix.shape[1]:
        # oneDNN repacks the second factor at every call, so that should be the smaller one.
        return large_product(matrix.T, rows.T, None).T
    # As a 1 x 1 convolution the product goes to oneDNN, which uses the widest vector instructions
    # on every make of CPU. The usual route, MKL, does not. A dilation changes nothing in such a
    # convolution, but without one PyTorch would hand a single image back to MKL.
    image = rows.reshape(1, -1, 1, rows.shape[1]).permute(0, 3, 1, 2)
    mapped = functional.conv2d(image, matrix.T.contiguous()[:, :, None, None], bias, dilation=2)
    return mapped.permute(0, 2, 3, 1).flatten(0, 2)
