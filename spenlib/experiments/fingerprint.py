"""A digest of an object and of all the code and data that it reaches, equal across processes.

The user's own code is followed through globals, imports, defaults, closures and attributes.
An installed package stands for itself, by name and version.
"""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import io
import logging
import random
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from types import CodeType, FunctionType, GetSetDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_INSTALLED = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
_ATOMS = (type(None), type(...), type(NotImplemented), bool, int, float, complex, str)
# These hold nothing that a result can depend on.
_INERT = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
# `from random import gauss` binds one of these, whose state differs in every process.
_GLOBAL_GENERATORS = (random.seed.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
# Python fills these in on first use, or they say only where the class was written.
_CLASS_NOISE = {
    "__annotations__", "__dict__", "__firstlineno__", "__slotnames__", "__weakref__", "_abc_impl",
}  # fmt: skip
# Not the file or the line numbers, which differ with every run of a notebook's cell.
_CODE_FIELDS = (
    "co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_argcount",
    "co_kwonlyargcount", "co_exceptiontable",
)  # fmt: skip
# For each module, its spec, which a reload replaces, and its file's digest.
_IMPORTED: dict[str, tuple[object, str | None]] = {}


class OpaqueError(TypeError):
    """An object whose state cannot be read, so that a change to it cannot be seen."""


def file_digest(path: str) -> str | None:
    """Return the digest of a file's contents, or None if it cannot be read."""
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None


@functools.cache
def _is_own(name: str, file: str | None) -> bool:
    """Tell the user's code from installed code. Code typed into a notebook has no file."""
    if name == "spenlib.experiments.clusters":  # a recipe, whose globals invite changes
        return True
    if name.partition(".")[0] in ("spenlib", *sys.builtin_module_names):
        return False
    return file is None or not any(Path(file).is_relative_to(root) for root in _INSTALLED)


def _owns(namespace: Mapping[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    # A compiled submodule has no file either, but its package does.
    return _is_own(name, file or _namespace(name.partition(".")[0]).get("__file__"))


def own_files() -> dict[str, tuple[str, str | None]]:
    """Return each of the user's imported modules, with its file and that file's digest.

    The digest is the first one seen since the import, because a later edit does not reach memory.
    """
    files = {}
    for name in sys.modules.copy().keys() - {"__main__", "__mp_main__"}:
        space = _namespace(name)
        spec, file = space.get("__spec__"), space.get("__file__")
        if spec and file and _owns(space):
            if name not in _IMPORTED or _IMPORTED[name][0] is not spec:
                _IMPORTED[name] = spec, file_digest(file)
            files[name] = file, _IMPORTED[name][1]
    return files


def _namespace(module: str | None) -> dict[str, Any]:
    return getattr(sys.modules.get(str(module)), "__dict__", {})


def _installed(module: str | None, name: str) -> list[Any]:
    version = _namespace(str(module).partition(".")[0]).get("__version__")
    return [module, name, str(version), file_digest(_namespace(module).get("__file__") or "")]


def _own_imports(name: str, members: tuple[str, ...]) -> Iterator[ModuleType]:
    """Import what an import statement would, if it is the user's, and yield each module."""
    parts = name.split(".")
    packages = [".".join(parts[: end + 1]) for end in range(len(parts))]
    # A failure is the trial's to report, if it ever gets to that statement.
    with contextlib.suppress(Exception):
        spec = importlib.util.find_spec(parts[0])
        if spec and _is_own(parts[0], spec.origin if spec.has_location else None):
            __import__(name, fromlist=members)
            yield from (sys.modules[package] for package in packages)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class Fingerprint:
    """What can be reached from `root`.

    Attributes:
        digest: Changes whenever any of it does.
        variables: The variables of the user's modules and classes among it, by module and name.
    """

    def __init__(self, root: object) -> None:
        # Each object is kept beside its digest, so that no other can take its id.
        self._seen: dict[int, tuple[object, str]] = {}
        self._modules: dict[str, ModuleType] = {}
        self._words: set[str] = set()
        self._depth = 0
        self.variables: dict[tuple[str, str], Any] = {}
        try:
            digests = [self._digest(root)]
            while reached := sorted(self._attributes()):
                digests += [self._digest([key, self._variable(*key)]) for key in reached]
        except RuntimeError as error:
            raise OpaqueError(f"an object that cannot be read ({error})") from None
        self.digest = self._digest(digests)

    def _attributes(self) -> Iterator[tuple[str, str]]:
        """Yield the module attributes that some reached code names, and that are yet to be read."""
        any_name = not self._words.isdisjoint({"getattr", "vars", "__dict__"})
        for module_name, module in self._modules.items():
            for name in vars(module):
                wanted = (any_name or name in self._words) and not name.startswith("__")
                if wanted and (module_name, name) not in self.variables:
                    yield module_name, name

    def _variable(self, module: str, name: str) -> Any:
        return self.variables.setdefault((module, name), vars(self._modules[module])[name])

    def _digest(self, value: Any) -> str:
        if type(value) in _ATOMS:
            return repr(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"cycle to {self._depth}"
            self._depth += 1
            text = ",".join([type(value).__name__, *map(self._digest, self._parts(value))])
            self._depth -= 1
            self._seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        """Return the objects that determine `value`."""
        if type(value) in (list, tuple):
            return value
        if isinstance(value, Set) and not hasattr(value, "mapping"):
            return sorted(self._digest(item) for item in sorted(value, key=repr))
        if isinstance(value, _INERT) or any(value is one for one in _GLOBAL_GENERATORS):
            return []
        match value:
            case io.IOBase() if value.closed or not value.readable():
                return []
            case CodeType():
                self._words.update(value.co_names)
                return [getattr(value, field) for field in _CODE_FIELDS]
            case FunctionType():
                return self._function(value)
            case ModuleType() if _owns(vars(value)):
                self._modules[value.__name__] = value
                return [value.__name__]
            case ModuleType():
                return _installed(value.__name__, "")
            case type():
                return self._class(value)
            case MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [value.fget, value.fset]
            case torch.Tensor():
                dense = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
                data = dense.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
                return [str(value.dtype), *value.shape, value.requires_grad, data.numpy().tobytes()]
            case re.Pattern():
                return [value.pattern, value.flags]
            case np.ufunc() | GetSetDescriptorType():
                return [value.__name__]
            case staticmethod() | classmethod():
                return [value.__func__]
        return self._state(value)

    def _state(self, value: Any) -> list[Any]:
        """Take any other object apart as pickle does."""
        kind = type(value)
        attributes = getattr(value, "__dict__", {})
        if "py_func" in attributes:  # Numba's dispatcher also holds what earlier calls compiled.
            return [kind, value.py_func]
        if isinstance(value, Mapping) and kind.__module__ in ("builtins", "weakref"):
            return list(value.items())
        if kind.__name__ in ("dict_keys", "dict_values", "dict_items"):
            return list(value)
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            raise OpaqueError(f"an object of type {kind.__module__}.{kind.__qualname__}") from None
        if isinstance(reduced, str):
            name = _installed(getattr(value, "__module__", None), reduced)
            return [*name, attributes.get("__wrapped__")]
        return [kind, *reduced[1:3], *(list(items or ()) for items in reduced[3:5])]

    def _class(self, kind: type) -> list[Any]:
        module, name = kind.__module__, kind.__qualname__
        home = {"__name__": module} | _namespace(module)
        # A class that a package makes to order, as make_dataclass does, is not in that package.
        made = "__module__" in vars(kind) and name.split(".")[0] not in home
        if not (made or _owns(home)):
            return _installed(module, name)
        members = {key: value for key, value in vars(kind).items() if key not in _CLASS_NOISE}
        for key, value in members.items():
            if home.get(name) is kind and key[0] != "_" and not hasattr(type(value), "__get__"):
                self.variables[module, f"{name}.{key}"] = value
        return [name, type(kind), kind.__bases__, members]

    def _function(self, function: FunctionType) -> list[Any]:
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                cells.append(cell.cell_contents)
        space = function.__globals__
        if not _owns(space):
            # A decorator from a package keeps the user's function in its closure.
            return [*_installed(space.get("__name__"), function.__qualname__), cells]
        ops = list(_instructions(function.__code__))
        names = {op.argval for op in ops if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        if not names.isdisjoint({"globals", "eval", "exec"}):
            names = {name for name in space if not name.startswith("__")}
        used = {name: space[name] for name in sorted(names & space.keys())}
        home = space.get("__name__", "")
        if _namespace(home) is space:
            self.variables |= {(home, name): value for name, value in used.items()}
        imported: list[ModuleType] = []
        for index, op in enumerate(ops):
            if op.opname == "IMPORT_NAME":
                level, members = ops[index - 2].argval, ops[index - 1].argval
                with contextlib.suppress(ImportError):
                    name = importlib.util.resolve_name(
                        "." * level + op.argval, space.get("__package__")
                    )
                    imported += _own_imports(name, members or ())
        defaults = [function.__defaults__, function.__kwdefaults__]
        return [function.__code__, *defaults, vars(function), cells, used, imported]
