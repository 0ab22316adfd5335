"""A stand-in for an Apple GPU. It computes on the CPU, and refuses what MPS refuses.

A tensor is on it if its storage is marked, so views, parameters and copies follow as they do on a real device.
"""

from contextlib import contextmanager
from functools import cache

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

MPS = torch.device("mps", 0)
# These take tensors of two devices.
_CROSSING = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "__set__", "expand_as", "view_as"}
_OF_AUTOGRAD = {"backward", "grad", "register_hook"}
_POOLING = {"adaptive_avg_pool1d": 1, "adaptive_avg_pool2d": 2}


def is_on_device(tensor):
    with torch._C.DisableTorchFunction():
        return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "on_stand_in")


def _mark(tensor):
    if tensor.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    tensor.untyped_storage().on_stand_in = True
    return tensor


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, onto):
        return _mark(tensor.clone()) if onto else tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clone(), None


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu", "type_as") and isinstance(args[0], Tensor):
            return self._move(name, *args, **kwargs)
        if name == "numpy" and kwargs.get("force"):
            return function(*args, **kwargs).copy()
        if name in _OF_AUTOGRAD or name == "_parse_to":
            return self._of_autograd(name, function(*args, **kwargs), args)
        given = list(_tensors((*args, *kwargs.values())))
        there = [tensor for tensor in given if is_on_device(tensor)]
        if (device := kwargs.get("device")) is not None:
            onto, kwargs = torch.device(device).type == "mps", kwargs | {"device": "cpu"}
        elif not there or name in _CROSSING:
            return function(*args, **kwargs)
        else:
            onto = True
            self._check(name, args, kwargs, given, there)
        if onto and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'mps' device type for generator but found 'cpu'")
        self.operations += onto
        result = function(*args, **kwargs)
        if device is not None and any(result is tensor and is_on_device(tensor) != onto for tensor in given):
            return _Move.apply(result, onto)
        for tensor in _tensors([result]) if onto else ():
            _mark(tensor)
        return result

    def _check(self, name, args, kwargs, given, there):
        if name in ("__array__", "numpy"):
            raise TypeError("can't convert mps:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name in ("__getitem__", "__setitem__"):
            # Indices may be on the CPU, and a slice may be filled from either device.
            indices = list(_tensors(args[1:2]))
            if not is_on_device(args[0]) and any(is_on_device(index) and index.ndim for index in indices):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            given = [args[0], *_tensors(args[2:])] if any(index.ndim for index in indices) else []
        if any(tensor.ndim and not is_on_device(tensor) for tensor in given) and any(map(is_on_device, given)):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found mps:0 and cpu!")
        if name in _POOLING:
            wanted = args[1] if len(args) > 1 else kwargs["output_size"]
            wanted = [wanted] * _POOLING[name] if isinstance(wanted, int) else wanted
            sides = list(zip(args[0].shape[-len(wanted) :], wanted, strict=True))
            if any(has % wants for has, wants in sides) and any(wants % has for has, wants in sides):
                raise NotImplementedError("Adaptive pool MPS: input sizes must be divisible by output sizes.")

    def _attribute(self, getter, tensor):
        value, name = getter(tensor), getattr(getter.__self__, "__name__", "")
        if name not in ("device", "is_cpu", "is_mps", "grad") or not is_on_device(tensor):
            return value
        if name == "grad":
            return value if value is None else _mark(value)
        return {"device": MPS, "is_cpu": False, "is_mps": True}[name]

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        onto = was = is_on_device(tensor)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args or ["cpu"] * (name == "cpu"), **kwargs)
        if device is not None:
            onto = is_on_device(args[0]) if args and isinstance(args[0], Tensor) else device.type == "mps"
        if non_blocking and onto != was:
            raise RuntimeError("MPS may go on reading a non-blocking copy's source after it is freed.")
        result = tensor.to(dtype=dtype, copy=copy, memory_format=layout or torch.preserve_format)
        return _Move.apply(result, onto) if onto != was else _mark(result) if onto else result

    def _of_autograd(self, name, result, args):
        if name != "grad":
            return result
        # A gradient can be the very tensor that was passed back, or be shared by inputs on two devices.
        pairs = zip(result, _tensors(args[1:2]), strict=True)
        return tuple(slope if slope is None else _Move.apply(slope, is_on_device(own)) for slope, own in pairs)


@contextmanager
def on_a_mac():
    """Inside, the stand-in is the machine's GPU, and so the default device of every step."""
    stream = torch.Generator()
    with pytest.MonkeyPatch.context() as patch, StandIn() as device:
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        patch.setattr(torch.backends.mps, "is_available", cache(lambda: True))
        patch.setattr(torch.mps, "get_rng_state", stream.get_state)
        patch.setattr(torch.mps, "set_rng_state", stream.set_state)
        patch.setattr(torch.mps, "manual_seed", stream.manual_seed)
        yield device
