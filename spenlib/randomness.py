"""Random draws and layer initialisation that touch only the generator they are given.

A draw is made on the generator's device and then moved, so a CPU generator gives the same numbers
for inputs on any device. A generator on the inputs' own device saves the copy.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor, nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def _draw(
    sampler: Callable[..., Tensor], shape: Sequence[int], like: Tensor, generator: Generator | None
) -> Tensor:
    device = like.device if generator is None else generator.device
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    # Even `generator=None` would stop an exported graph from taking batches of any size.
    source = {} if generator is None else {"generator": generator}
    values = sampler(shape, device=device, dtype=dtype, **source)
    # Only CUDA has read the source by the time a non-blocking copy returns. MPS reads it later,
    # when this temporary may be gone: https://github.com/pytorch/pytorch/issues/139550
    overlap = device.type == "cpu" and like.device.type == "cuda"
    return values.to(like.device, like.dtype, non_blocking=overlap)


def uniform(shape: Sequence[int], like: Tensor, generator: Generator | None) -> Tensor:
    """Draw from U(0, 1), with the dtype and device of `like`."""
    return _draw(torch.rand, shape, like, generator)


def normal(shape: Sequence[int], like: Tensor, generator: Generator | None) -> Tensor:
    """Draw from N(0, 1), with the dtype and device of `like`."""
    return _draw(torch.randn, shape, like, generator)


def gumbel(shape: Sequence[int], like: Tensor, generator: Generator | None) -> Tensor:
    """Draw finite standard Gumbel noise, with the dtype and device of `like`."""

    def sampler(*args: Any, **options: Any) -> Tensor:
        # The logarithms come before any cast to half precision, which would round up to 1.
        unit = torch.rand(*args, **options)
        return unit.clamp_(min=torch.finfo(unit.dtype).eps / 4).log_().neg_().log_().neg_()

    return _draw(sampler, shape, like, generator)


def integers(high: int, count: int, generator: Generator | None) -> Tensor:
    """Draw `count` indices below `high`, with replacement, on the CPU."""
    device = "cpu" if generator is None else generator.device
    return torch.randint(high, (count,), generator=generator, device=device).cpu()


def permutation(count: int, generator: Generator | None) -> Tensor:
    """Draw an order of `count` indices, on the CPU."""
    device = "cpu" if generator is None else generator.device
    return torch.randperm(count, generator=generator, device=device).cpu()


def seeded(seed: int) -> Generator:
    """Make a CPU generator from a seed."""
    return Generator().manual_seed(seed)


def layer(kind: type[Layer], *args: Any, generator: Generator | None, **options: Any) -> Layer:
    """Make a linear or convolutional layer with PyTorch's usual initial distribution."""
    options["device"] = "meta"
    module = kind(*args, **options)
    bound = module.weight.shape[1:].numel() ** -0.5
    for name, shell in list(module.named_parameters()):
        values = uniform(shell.shape, torch.empty(0), generator)
        setattr(module, name, nn.Parameter((2 * values - 1) * bound))
    return module


def perceptron(
    *widths: int, activation: type[nn.Module] = nn.SiLU, generator: Generator | None = None
) -> nn.Sequential:
    """Make linear layers of the given widths, with an activation between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):
        layers += [layer(nn.Linear, inputs, outputs, generator=generator), activation()]
    return nn.Sequential(*layers[:-1])
