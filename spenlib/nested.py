"""Tensors inside tuples, lists and dictionaries."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import FunctionType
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


def label_of(value: Any, enclosed: bool = False) -> Hashable:
    """Return a key for all in `value` but its tensors. Functions made anew may be the same."""
    if isinstance(value, Tensor):
        return _Same(value) if enclosed else Tensor
    if isinstance(value, (list, tuple)):
        return tuple([label_of(item, enclosed) for item in value])
    if isinstance(value, dict):
        return label_of([*value.items()], enclosed)
    if isinstance(value, functools.partial):
        return label_of([value.func, value.args, value.keywords], True)
    if isinstance(value, FunctionType) and not enclosed:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, label_of([cells, value.__defaults__, value.__kwdefaults__], True)
    return value if isinstance(value, Hashable) else _Same(value)


class _Same:
    """Compares an object by identity, and keeps it so that no other takes its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: Any) -> bool:
        return self.value is getattr(other, "value", None)
