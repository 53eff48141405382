"""A GPU that is not there: tensors stay on the CPU, and a tag on their storage says otherwise.

Every torch call is checked against the device's rules. Autograd's own backward pass is not, and
neither is whether the device has a kernel for the call.
"""

import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
# These read only the shape or the type of their other arguments, or copy across devices.
FOLLOW_FIRST = {
    "_has_compatible_shallow_copy_type", "copy_", "expand_as", "new_tensor",
    "reshape_as", "view_as",
}  # fmt: skip
WAITS = {"__bool__", "__float__", "__int__", "item", "tolist"}


class DeviceError(Exception):
    """A call that the real device would refuse or get wrong."""


class DeviceGenerator(torch.Generator):
    """A generator that claims to be on a device."""

    device = None


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def storage(tensor):
    tensor = torch.func.debug_unwrap(tensor)
    return tensor if tensor.is_sparse else tensor.untyped_storage()


def is_tagged(tensor):
    return getattr(storage(tensor), "on_pretend_device", False)


class PretendDevice(TorchFunctionMode):
    """Within this context, the device "cuda" or "mps" seems to exist."""

    def __init__(self, kind):
        super().__init__()
        self.device, self.mps = torch.device(kind, 0), kind == "mps"
        self.unread_sources = []

    def generator(self, seed):
        generator = DeviceGenerator().manual_seed(seed)
        generator.device = self.device
        return generator

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if any(source() is None for source in self.unread_sources):
            self.unread_sources.clear()
            raise DeviceError("a temporary was freed before a non-blocking copy had read it")
        if name in ("__get__", "__set__"):
            return self.attribute(func, args)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move(name, args, kwargs)
        if name == "__deepcopy__":
            return self.place(func(*args, **kwargs), is_tagged(args[0]))
        if func is torch.autograd.grad:
            gradients = func(*args, **kwargs)
            pairs = zip(gradients, tensors_in(args[1]), strict=True)
            return tuple(self.place(g, is_tagged(x)) if g is not None else g for g, x in pairs)
        inputs = list(tensors_in([args, kwargs]))
        on_device = self.where(name, args, kwargs, inputs)
        generator = kwargs.get("generator")
        if generator is not None and self.is_device(generator.device) != on_device:
            raise DeviceError(f"{name} got a generator on {generator.device}, unlike its result")
        if on_device and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise DeviceError(f"a tensor on {self.device} has no NumPy view; copy it to the CPU")
        if on_device and name in WAITS:
            self.unread_sources.clear()
        if name == "copy_":
            self.note_copy(args[1], on_device, kwargs.get("non_blocking", args[2:] == (True,)))
        result = func(*args, **kwargs)
        if name in ("as_tensor", "asarray"):
            return self.place(result, on_device)
        hosts = {id(storage(tensor)) for tensor in inputs if not is_tagged(tensor)}
        for tensor in tensors_in(result) if on_device else ():
            if id(storage(tensor)) not in hosts:
                self.tag(tensor, name)
        return result

    def is_device(self, device):
        return isinstance(device, int) or torch.device(device).type == self.device.type

    def where(self, name, args, kwargs, inputs):
        """Return whether the result is on the device, and refuse a mix that CUDA would."""
        if kwargs.get("device") is not None:
            on_device = self.is_device(kwargs["device"])
            if on_device:
                kwargs["device"] = CPU
            return on_device
        if name in ("tensor", "as_tensor", "asarray") or name in FOLLOW_FIRST:
            return isinstance(args[0], Tensor) and is_tagged(args[0])
        if name in ("__getitem__", "__setitem__", "index_put", "index_put_"):
            indices = [index for index in tensors_in(args[1]) if index.ndim]
            if not is_tagged(args[0]) and any(map(is_tagged, indices)):
                raise DeviceError(f"a CPU tensor was indexed by one on {self.device}")
            if name == "__getitem__" or not indices:  # Assigning to a slice is a copy.
                return is_tagged(args[0])
            inputs = list(tensors_in([args[0], args[2]]))
        if name == "backward" or not any(map(is_tagged, inputs)):
            return False
        written = inputs[0] if name.endswith("_") and not name.startswith("_") else None
        for tensor in inputs:
            if not is_tagged(tensor) and (tensor.ndim or tensor is written):
                raise DeviceError(f"{name} mixes {self.device} and a CPU tensor {(*tensor.shape,)}")
        return True

    def tag(self, tensor, name):
        if self.mps and tensor.dtype in (torch.float64, torch.complex128):
            raise DeviceError(f"{name} made a {tensor.dtype} tensor, and MPS has no float64")
        storage(tensor).on_pretend_device = True
        return tensor

    def place(self, tensor, on_device):
        """Return `tensor` if it is in the right place, and otherwise a copy that is."""
        if is_tagged(tensor) != on_device:
            tensor = tensor.clone()
        return self.tag(tensor, "a copy") if on_device else tensor

    def note_copy(self, source, on_device, non_blocking):
        if self.mps and non_blocking and on_device and not is_tagged(source):
            self.unread_sources.append(weakref.ref(storage(source)))
        elif is_tagged(source) and not on_device and not non_blocking:
            self.unread_sources.clear()

    def move(self, name, args, kwargs):
        source, *rest = args
        on_device = {"cpu": False, "cuda": True}.get(name, is_tagged(source))
        dtype, flags = kwargs.pop("dtype", None), []
        for item in [*rest, kwargs.pop("device", None), kwargs.pop("other", None)]:
            if isinstance(item, Tensor):
                on_device, dtype = is_tagged(item), item.dtype
            elif isinstance(item, torch.dtype):
                dtype = item
            elif isinstance(item, bool):
                flags.append(item)
            elif item is not None:
                on_device = self.is_device(item)
        kwargs |= dict(zip(("non_blocking", "copy"), flags, strict=False))
        self.note_copy(source, on_device, kwargs.get("non_blocking"))
        return self.place(source.to(dtype=dtype or source.dtype, **kwargs), on_device)

    def attribute(self, func, args):
        name, result = getattr(func.__self__, "__name__", ""), func(*args)
        if func.__name__ == "__set__" or not is_tagged(args[0]):
            return result
        if name == "grad" and result is not None:
            return self.tag(result, name)
        answers = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return answers.get(name, result)
