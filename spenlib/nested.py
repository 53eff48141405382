"""Tensors inside tuples, lists and dictionaries."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to every tensor, and keep the rest as it is."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def refill(value: Any, tensors: Iterable[Tensor]) -> Any:
    """Put `tensors`, in order, in the places of those in `value`."""
    supply = iter(tensors)
    return map_tensors(lambda _: next(supply), value)


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield all that `value` holds, each with a name for messages."""
    if isinstance(value, Tensor) or not isinstance(value, (list, tuple, Mapping)):
        yield name, value
        return
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from leaves(f"{name}[{key!r}]", item)
