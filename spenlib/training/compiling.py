"""Running a function of tensors as one compiled graph.

The function is first run for a *record*: every PyTorch call that it makes, the tensors that it
captures besides its arguments (weights, optimizer state, a closure's constants), and its random
draws. The record names the graph, so equal work is compiled once in a process and changed work
never meets an old graph. Those tensors and draws become inputs of the graph, so the same
generator gives the same noise as without compiling.
"""

import contextlib
import functools
import gc
import os
import pickle
import random
import shlex
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor
from torch.overrides import TorchFunctionMode

from spenlib.checks import TRACING
from spenlib.training.batches import map_tensors
from spenlib.training.decompositions import DECOMPOSITIONS

_PLACE = torch.empty(0)
_DRAWS = {torch.rand, torch.randn, torch.randint, torch.randperm}
_READS = {Tensor.numpy, Tensor.tolist, Tensor.__array__}
_NO_READING = (
    "compile=True needs code that reads no tensor's value, as `if`, .item() and NumPy do. "
    "Use torch.where, or compile=False."
)
_OPTIONS: dict[str, Any] = {
    # With vectors longer than an axis, the backend starts its threads inside the innermost loop.
    "cpp.enable_loop_tail_vec": False,
    "pattern_matcher": False,  # It would join a bias to its product, and not to what follows.
    "fallback_random": True,  # Dropout draws as it does uncompiled.
    "cpp.enable_floating_point_contract_flag": "fast",  # Fused multiply-add.
}
# Up to this many bytes, intermediate tensors share one allocation. The C library would get a larger
# one from the system anew at every call.
_POOL = 2**25
# The limit for one run, which is also torch.compile's.
_MOST_GRAPHS = 8


class _Graph(NamedTuple):
    """A compiled function of flat tensors.

    Attributes:
        form: The nesting of its result.
        constants: The captured tensors, by position, whose values are built into it.
    """

    run: Callable[..., Sequence[Tensor]]
    form: Any
    constants: dict[int, Tensor]


_GRAPHS: dict[Hashable, _Graph] = {}


def _refill(value: Any, tensors: Iterable[Tensor]) -> Any:
    """Put `tensors`, in order, in the places of those in `value`."""
    supply = iter(tensors)
    return map_tensors(lambda _: next(supply), value)


class _Record(TorchFunctionMode):
    """Notes what a function does. :meth:`undo` takes back what it changed."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[Hashable] = []
        self.captured: list[tuple[Tensor, Tensor]] = []
        self.draws: list[Callable[[], Tensor]] = []
        self.noise: list[Tensor] = []
        # Holding each tensor keeps its id from being used again.
        self.known = {id(one): (index, one) for index, one in enumerate(arguments)}

    def _name(self, value: Any, *, made: bool = False) -> Hashable:
        if isinstance(value, Tensor):
            if id(value) not in self.known:
                self.known[id(value)] = len(self.known), value
                if not made:
                    self.captured.append((value, value.detach().clone()))
                    self.calls.append(_kind(value))
            return Tensor, self.known[id(value)][0]
        if isinstance(value, list | tuple):
            return tuple([self._name(item, made=made) for item in value])
        if isinstance(value, np.ndarray):
            return value.shape, value.tobytes()
        return Generator if isinstance(value, Generator) else repr(value)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _READS:  # The tracer would not notice these, and would freeze their values.
            raise ValueError(f"{_NO_READING} It called Tensor.{function.__name__}.")
        self.calls.append((function, self._name(args), *kwargs, self._name([*kwargs.values()])))
        if function in _DRAWS:
            self.draws.append(functools.partial(function, *args, **kwargs))
            given = kwargs.get("generator")
            spare = Generator(kwargs.get("device") or "cpu" if given is None else given.device)
            result = function(*args, **kwargs | {"generator": spare})
            self.noise.append(result.clone())
        elif kwargs.get("generator") is not None:
            raise ValueError(
                f"compile=True cannot give a generator to {function.__name__}; "
                "draw with torch.rand, randn, randint or randperm"
            )
        else:
            result = function(*args, **kwargs)
        if isinstance(result, Tensor | tuple | list):
            self._name(result, made=True)
        return result

    @torch.no_grad()
    def undo(self) -> None:
        for tensor, before in self.captured:
            if not torch.equal(tensor, before):
                tensor.copy_(before)


class _GivenNoise(TorchFunctionMode):
    """Answers each random draw with the next of the given tensors."""

    def __init__(self, noise: Sequence[Tensor]) -> None:
        super().__init__()
        self.noise = iter(noise)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _DRAWS and (noise := next(self.noise, None)) is not None:
            # The caller may write to it, and PyTorch 2.11 can miscompile such a write to an input.
            return noise.clone()
        return function(*args, **kwargs or {})


def _kind(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


@contextlib.contextmanager
def _rehearsal(record: _Record) -> Iterator[None]:
    """Run code with its value checks off, and leave no trace of it."""
    token = TRACING.set(True)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        TRACING.reset(token)
        record.undo()


def _recorded(function: Callable[..., Any], arguments: Sequence[Tensor]) -> _Record:
    record = _Record(arguments)
    with _rehearsal(record), record:
        function(*arguments)
    return record


def _foreign_generators() -> dict[int, bytes]:
    """Return the state of every random generator of NumPy or Python that exists."""
    kinds = {random.Random, *np.random.BitGenerator.__subclasses__()}
    return {id(one): pickle.dumps(one) for one in gc.get_objects() if type(one) in kinds}


def _check_repeats(record: _Record, rehearse: Callable[[], _Record]) -> None:
    """Refuse work that is not the same the next time, since a graph would freeze the first."""
    before, again, after = _foreign_generators(), rehearse(), _foreign_generators()
    if any(before.get(key, state) != state for key, state in after.items()):
        raise ValueError(
            "compile=True cannot repeat draws from NumPy or from Python's random module. Draw "
            "with torch.rand, randn, randint or randperm, or use compile=False."
        )
    values = zip(record.captured, again.captured, strict=False)
    same = (a.allclose(b, rtol=0, atol=0, equal_nan=True) for (_, a), (_, b) in values)
    if record.calls != again.calls or not all(same):
        raise ValueError(
            "compile=True needs code that does the same at every call, but a Python value that it "
            "uses changes, as a counter does. Keep that value in a buffer and update it in place, "
            "or use compile=False."
        )


@contextlib.contextmanager
def _quoted() -> Iterator[None]:
    """Quote PyTorch's own folder, which before 2.14 reaches the linker split at any space."""
    from torch.utils import cpp_extension

    folder = cpp_extension.TORCH_LIB_PATH
    splits = os.name == "posix" and torch.__version__ < "2.14"
    cpp_extension.TORCH_LIB_PATH = shlex.quote(folder) if splits else folder
    try:
        yield
    finally:
        cpp_extension.TORCH_LIB_PATH = folder


def _compile(function: Callable[..., Any], arguments: Sequence[Tensor], record: _Record) -> _Graph:
    """Compile `function` as a graph of its arguments, its noise and what it captures."""
    # torch.compile runs this same backend, behind guards that the record makes needless and that
    # would add a third to the time of a small step.
    from torch._inductor import compile as inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    form, outputs = None, list[Tensor]()

    def whole(*_: Tensor) -> list[Tensor]:
        nonlocal form
        with _GivenNoise(record.noise):
            result = function(*arguments)
        map_tensors(outputs.append, result)
        form = map_tensors(lambda _: _PLACE, result)
        return outputs

    inputs = [*arguments, *record.noise, *(tensor for tensor, _ in record.captured)]
    try:
        with _rehearsal(record):
            graph = make_fx(whole, DECOMPOSITIONS)(*inputs)
    except RuntimeError as error:
        raise ValueError(f"{_NO_READING} PyTorch says: {str(error).splitlines()[0]}") from error
    # A tensor that is made anew at each call, as by from_numpy, is not the one that was recorded.
    slots = graph.graph.find_nodes(op="placeholder")[len(inputs) - len(record.captured) :]
    constants = {
        at: value
        for at, (_, value) in enumerate(record.captured)
        if not slots[at].users and any(value.shape == one.shape for one in graph.buffers())
    }
    for node in graph.graph.nodes:
        node.meta.clear()  # The backend works out the shapes again, and refuses a second opinion.
    pooled = sum(one.numel() * one.itemsize for _, one in record.known.values()) <= _POOL
    # A wrapper in C++ leaves no Python between kernels. On a GPU it would need the CUDA toolkit,
    # and a replayed graph has no Python in it anyway.
    on_cpu = inputs[0].is_cpu
    options = _OPTIONS | {"cpp_wrapper": on_cpu, "memory_planning": on_cpu and pooled}
    try:
        # The graph already holds autocast's casts.
        with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False), _quoted():
            run = inductor(graph, [tensor.detach() for tensor in inputs], options)
    except RuntimeError as error:
        if "No working C++ compiler" not in str(error):
            raise
        raise RuntimeError(
            "compile=True needs a C++ compiler, and PyTorch found none. Install g++ or clang++, "
            "or name yours in the variable CXX. compile=False needs none."
        ) from None
    return _Graph(run, form, constants)


def _laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())


def _replayed(graph: Callable[..., Any], fixed: Sequence[Tensor]) -> Callable[..., Any]:
    """Run `graph` as usual once, then as a CUDA graph on copies of its changing inputs."""
    replay, slots, outputs = torch.cuda.CUDAGraph(), list[Tensor](), list[Tensor]()

    def run(*inputs: Tensor) -> Any:
        if not slots:
            slots.extend(tensor.to(inputs[0].device, copy=True) for tensor in inputs)
            return graph(*slots, *fixed)
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        if not outputs:
            # PyTorch's own stream for recording belongs to whichever card first needed one.
            with torch.cuda.graph(replay, stream=torch.cuda.Stream(slots[0].device)):
                outputs.extend(graph(*slots, *fixed))
        replay.replay()
        return [tensor.clone() for tensor in outputs]

    return run


class Compiler:
    """Runs functions as graphs, for the length of one run of training or sampling.

    Args:
        sample: Run once for the record, in place of each function, to save time. It must capture
            the tensors that they capture, and call all code that may differ from run to run.
    """

    def __init__(self, sample: Callable[[], Any] | None = None) -> None:
        self.bound: dict[Hashable, Callable[[list[Tensor]], Any]] = {}
        self.sample, self.compiled = sample, 0
        self.record = None if sample is None else _recorded(sample, [])
        if self.record:
            self.record.draws, self.record.noise = [], []

    def __call__(self, name: Hashable, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return ``function(*arguments)``. Arguments and result are tensors, nested or not.

        The function may change the tensors that it captures, in place. Within a run, `name` must
        tell it from any other that takes arguments of the same shapes.
        """
        tensors: list[Tensor] = []
        map_tensors(tensors.append, arguments)
        kind = name, *[(tensor.shape, tensor.dtype) for tensor in tensors]
        if (bound := self.bound.get(kind)) is None:
            bound = self.bound[kind] = self._bind(
                kind, lambda *given: function(*_refill(arguments, given)), tensors
            )
        return bound(tensors)

    def _bind(
        self, kind: tuple[Hashable, ...], function: Callable[..., Any], tensors: Sequence[Tensor]
    ) -> Callable[[list[Tensor]], Any]:
        def copies() -> list[Tensor]:
            # Tracing tells tensors apart by identity, so none may be one that is also captured.
            return [one.detach().clone() for one in tensors]

        def rehearse() -> _Record:
            return _recorded(self.sample, []) if self.sample else _recorded(function, copies())

        record, device = self.record or rehearse(), tensors[0].device
        precision = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        strides = [one.stride() for one in copies()]
        # A record of the function itself says more than its name.
        name = kind if self.record else kind[1:]
        key = name, *strides, device, precision, torch.get_num_threads(), *record.calls
        fixed, draws = [tensor.detach() for tensor, _ in record.captured], record.draws
        graph = _GRAPHS.get(key)
        if not (graph and all(torch.equal(fixed[at], old) for at, old in graph.constants.items())):
            self.compiled += 1
            if self.compiled > _MOST_GRAPHS:
                raise ValueError(
                    f"compile=True has made {_MOST_GRAPHS} graphs in this run, because the shapes "
                    "of the batches or the loss_options keep changing. Pad the batches, pass what "
                    "changes as a number or a tensor, or use compile=False."
                )
            _check_repeats(record, rehearse)
            graph = _GRAPHS[key] = _compile(function, copies(), record)
        call = graph.run
        run = _replayed(call, fixed) if device.type == "cuda" else lambda *a: call(*a, *fixed)
        return lambda given: _refill(
            graph.form, run(*map(_laid_out, given, strides), *[draw() for draw in draws])
        )
