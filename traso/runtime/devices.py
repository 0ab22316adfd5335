"""Devices, what they can do, and the one for a model, which may use something that a GPU lacks."""

import logging
import os
import warnings
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import nn

from traso.data.images import Images
from traso.errors import InputError, check_choice, first_line, is_out_of_memory
from traso.models.examination import output_widths
from traso.runtime.team import Team

log = logging.getLogger(__name__)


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
    """The device of that name. "auto" is the first of CUDA, MPS and the CPU that works."""
    if name == "auto":
        if problem := _cuda_problem():
            _warn_once(f"The GPU is left unused, since torch cannot run on it: {problem}.")
        elif torch.cuda.device_count():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    kind, _, number = name.partition(":")
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    check_choice(kind, ("auto", *counts), "device")
    if not (number or "0").isdecimal() or int(number or 0) >= counts.get(kind, 0):
        raise InputError(f"This machine has no device {name!r}. Use `device` cpu, or leave it out.")
    if kind == "cuda" and (problem := _cuda_problem(int(number) if number else None)):
        raise InputError(
            f"torch cannot run on {name}: {problem}. Use `device` cpu, or install a torch that suits the GPU's driver."
        )
    return torch.device(kind, int(number)) if number and kind != "cpu" else torch.device(kind)


def _cuda_problem(index: int | None = None) -> str | None:
    """Why a GPU cannot be used. `device_count` asks NVML, which counts one whatever its driver, or its age."""
    if not torch.cuda.device_count():
        return None
    # Each process of torchrun has a GPU of its own, and must leave nothing on another's.
    if index is None and (rank := int(os.environ.get("LOCAL_RANK", 0))) < torch.cuda.device_count():
        index = rank or None
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device="cuda" if index is None else f"cuda:{index}")
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return first_line(error.__cause__ or error).partition(". ")[0].rstrip(".")
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def device_for(model: nn.Module, images: Images, name: str) -> torch.device:
    """The device of that name. For "auto" it is the CPU, if the model runs only there."""
    device, cpu = choose_device(name), torch.device("cpu")
    # A model that fails everywhere is no matter of devices, and is refused when it is examined.
    if device == cpu or not (problem := _failure(model, images, device)) or _failure(model, images, cpu):
        return device
    if name != "auto":
        raise InputError(f"The model runs on the CPU, but fails on {name}: {problem}. Use `device` cpu.")
    log.warning("The model runs on the CPU, since it fails on %s: %s.", device.type, problem)
    return cpu


def _failure(model: nn.Module, images: Images, device: torch.device) -> str | None:
    try:
        output_widths(model, images[:2].read(device))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return first_line(error.__cause__ or error).partition(". ")[0].rstrip(".!")
    return None
