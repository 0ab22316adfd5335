"""Settings of torch that have no public reader or switch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import overrides
from torch.utils._device import DeviceContext

_OPERATIONS = ("conv", "rnn", "matmul")


def has_native_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Compute float32 in full. cuDNN uses TF32 by default, and a user's program may have lowered the others."""
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    backends = [
        backend
        for backend in (("mkldnn", "cuda") if device.type == "cuda" else ("mkldnn",))
        if any(read(backend, operation) not in ("none", "ieee") for operation in _OPERATIONS)
    ]
    # A switch that is not set reads as the one above it. So they are changed from the top, and only where they
    # still differ: putting back an inherited value would cut a switch off from the caller's later settings.
    switches = [("generic", "all")] if backends and read("generic", "all") != "none" else []
    switches += [(backend, operation) for backend in backends for operation in ("all", *_OPERATIONS)]
    with ExitStack() as undo:
        for switch in switches:
            if (before := read(*switch)) != "ieee":
                undo.callback(write, *switch, before)
                write(*switch, "ieee")
        yield


@contextmanager
def without_default_device() -> Iterator[None]:
    """Take the default device off torch's stack of modes. Setting the CPU would slow calls, and move GPU tensors."""

    def replace_modes(modes: list[overrides.TorchFunctionMode]) -> None:
        for _ in overrides._get_current_function_mode_stack():
            overrides._pop_mode()
        for mode in modes:
            overrides._push_mode(mode)

    before = overrides._get_current_function_mode_stack()
    replace_modes([mode for mode in before if not isinstance(mode, DeviceContext)])
    try:
        yield
    finally:
        replace_modes(before)
