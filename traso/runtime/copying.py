"""Copies of a user's model, so that the original comes back as it went in."""

import copy
from typing import TypeVar

import torch
from torch import nn

from traso.errors import blame_input

M = TypeVar("M", bound=nn.Module)


def copy_model(model: M) -> M:
    # deepcopy refuses computed tensors, which weight_norm, pruning and saved features leave on a module.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if torch.is_tensor(value) and not value.is_leaf
    }
    with blame_input("Cannot copy the model"):
        copied = copy.deepcopy(model, computed)
    # TorchScript copies a weight by an operation, whose result is no leaf.
    for weight in copied.parameters():
        if not weight.is_leaf:
            weight.detach_().requires_grad_()
    return copied
