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
        return copy.deepcopy(model, computed)
