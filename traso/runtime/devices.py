"""Devices and what they can do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from traso.errors import InputError, check_choice
from traso.runtime.team import Team


@dataclass(frozen=True)
class RuntimeOptions:
    device: str = "auto"
    precision: str = "auto"  # of the search for examples; verdicts are always float32
    batch_size: int | None = None
    compile: bool | None = None  # None: where it pays. False also turns CUDA graphs off
    team: Team = field(default_factory=Team)

    def __post_init__(self) -> None:
        check_choice(self.precision, ("auto", "float32", "bfloat16"), "precision")
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"The batch size must be at least 1, got {self.batch_size}.")


def choose_device(name: str) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        return torch.device(next(kind for kind, count in counts.items() if count))
    kind, _, number = name.partition(":")
    check_choice(kind, ("auto", *counts), "device")
    if not (number or "0").isdecimal() or int(number or 0) >= counts.get(kind, 0):
        raise InputError(f"This machine has no device {name!r}. Use --device cpu, or leave it out.")
    return torch.device(kind, int(number)) if number and kind != "cpu" else torch.device(kind)


def has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """cuDNN uses TF32 by default, and a user's program may have lowered the precision of the others."""
    backends: Any = torch.backends
    switches = [backends.cudnn.conv, backends.cuda.matmul] if device.type == "cuda" else []
    # Left as they are, these compute in float32, and most passes are spared the change.
    switches += [own for own in (backends.mkldnn.conv, backends.mkldnn.matmul) if own.fp32_precision != "none"]
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
