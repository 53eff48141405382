"""An update of the weights that runs as one compiled graph."""

import functools
import numbers
from collections.abc import Hashable, Mapping
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor

from spenlib.training.batches import Batch
from spenlib.training.compiling import Compiler
from spenlib.training.update import Update


class CompiledUpdate(Update):
    """Runs the first step as it is written, so that it can check the arguments, and no other."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.compiler = Compiler()
        self.first_options: Mapping[str, Any] | None = None
        self.samplers = [part for part in self.model.modules() if hasattr(part, "compile_moves")]

    def _report(self, batch: Batch, options: Mapping[str, Any]) -> Tensor:
        if self.first_options is None:
            report = super()._report(batch, options)
            self.first_options, self.numbers = options, self._plain_numbers()
            return report
        if self.samplers:
            return self._with_compiled_moves(batch, options)
        # A number that is being annealed becomes a tensor, so that one graph serves all its values.
        options = {
            name: self.usual.new_tensor(value)
            if isinstance(value, float) and value and value != self.first_options.get(name)
            else value
            for name, value in options.items()
        }
        report, *gradients = self.compiler(_label((batch, options)), self._whole, batch, options)
        self._check_numbers()
        for parameter, gradient in zip(self.with_gradient, gradients, strict=False):
            parameter.grad = gradient
        return report

    def _with_compiled_moves(self, batch: Batch, options: Mapping[str, Any]) -> Tensor:
        """Compile only the moves of HMC, which take nearly all of such a model's time."""
        try:
            for sampler in self.samplers:
                sampler.compile_moves = True
            return super()._report(batch, options)
        finally:
            for sampler in self.samplers:
                sampler.compile_moves = False

    def _whole(self, batch: Batch, options: Mapping[str, Any]) -> list[Tensor]:
        """Run the step to be compiled, and refuse any effect that a graph would not repeat."""
        before = dict(self.model.named_buffers())
        result = self._step(batch, options)
        self._check_numbers()
        for name, buffer in self.model.named_buffers():
            if buffer is not before.get(name):
                raise ValueError(
                    f"compile=True cannot follow the buffer {name!r}, which is reassigned: "
                    "update it in place, with copy_"
                )
        return result

    def _plain_numbers(self) -> list[tuple[str, dict[Any, Any], Any, Any]]:
        """Return the Python numbers in modules and their dictionaries, which graphs freeze."""
        found = []
        for module in self.model.modules():
            holders = {type(module).__name__: vars(module)}
            for name, value in vars(module).items():
                if isinstance(value, dict | SimpleNamespace):
                    holders[name] = value if isinstance(value, dict) else vars(value)
            for name, holder in holders.items():
                plain = [item for item in holder.items() if isinstance(item[1], numbers.Number)]
                found += [(name, holder, key, value) for key, value in plain]
        return found

    def _check_numbers(self) -> None:
        for name, holder, key, value in self.numbers:
            if (now := holder.get(key)) is not value and now != value:
                raise ValueError(
                    f"compile=True cannot follow {name}.{key}, a Python number that changes during "
                    "training. Keep it in a buffer and update that in place, pass it through "
                    "loss_options, or use compile=False."
                )


def _label(value: Any, enclosed: bool = False) -> Hashable:
    """Return a key for all in `value` but its tensors. Functions made anew may be the same."""
    if isinstance(value, Tensor):
        return _by_identity(value) if enclosed else Tensor
    if isinstance(value, (list, tuple)):
        return tuple([_label(item, enclosed) for item in value])
    if isinstance(value, dict):
        return _label([*value.items()], enclosed)
    if isinstance(value, functools.partial):
        return _label([value.func, value.args, value.keywords], True)
    if isinstance(value, FunctionType) and not enclosed:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, _label([cells, value.__defaults__, value.__kwdefaults__], True)
    return value if isinstance(value, Hashable) else _by_identity(value)


def _by_identity(value: Any) -> Hashable:
    """Return a key that compares `value` by identity and keeps it alive, as a bound method does."""
    return MethodType(id, value)
